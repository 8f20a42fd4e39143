"""An infinite iterator computed in worker processes, so that an accelerator does not wait for its input."""

import itertools
import os
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import loky

from trialwise.execution.local_pool import LocalProcessPool

_PENDING_ITEMS_PER_WORKER = 2


def prefetch_in_workers[Item](create_iterator: Callable[[int], Iterator[Item]]) -> Generator[Item]:
    """Yield items that are computed ahead of time, on all cores but one.

    Parameters
    ----------
    create_iterator : callable
        Each worker calls it once, with its process ID. It must return an infinite iterator.

    Yields
    ------
    Item
        The items of all workers' iterators, interleaved. Closing the generator stops the workers.
    """
    pool = LocalProcessPool(max(loky.cpu_count() - 1, 1), {"JAX_PLATFORMS": "cpu"})
    with tempfile.TemporaryDirectory() as directory, closing(pool):
        factory_path = Path(directory, "factory")
        factory_path.write_bytes(cloudpickle.dumps(create_iterator))
        pending: deque[Future] = deque()
        for index in itertools.count():
            pending.append(pool.submit(_write_next_item, factory_path, Path(directory, str(index))))
            if len(pending) > _PENDING_ITEMS_PER_WORKER * pool.size:
                item_path = pending.popleft().result()
                with item_path.open("rb") as stream:  # Windows cannot delete a file that is memory-mapped
                    item = pickle.load(stream)
                item_path.unlink()
                yield item


@cache
def _load_iterator(factory_path: Path) -> Iterator[Any]:
    return cloudpickle.loads(factory_path.read_bytes())(os.getpid())


def _write_next_item(factory_path: Path, item_path: Path) -> Path:
    # A pipe would transfer the arrays more slowly than an accelerator consumes them.
    with item_path.open("wb") as stream:
        pickle.dump(next(_load_iterator(factory_path)), stream, pickle.HIGHEST_PROTOCOL)
    return item_path
