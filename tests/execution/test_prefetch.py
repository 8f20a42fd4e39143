import os
import tempfile
from collections import defaultdict
from contextlib import closing
from itertools import count, islice

import numpy as np
import pytest

from trialwise.errors import InputError
from trialwise.execution.prefetch import prefetch_in_workers


def test_each_worker_advances_its_own_iterator_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def create_iterator(worker_id):
        return ({"worker": (worker_id, os.getpid()), "values": np.full(1000, k)} for k in count())

    values_by_worker = defaultdict(list)
    with closing(prefetch_in_workers(create_iterator)) as items:
        for item in islice(items, 30):
            values_by_worker[item["worker"]].append(item["values"].mean())

    assert os.getpid() not in {pid for _, pid in values_by_worker}
    assert len({worker_id for worker_id, _ in values_by_worker}) == len(values_by_worker)
    assert all(values == list(range(len(values))) for values in values_by_worker.values())
    assert not list(tmp_path.iterdir())


def test_iterator_error_reaches_caller():
    def create_iterator(worker_id):
        yield 1
        raise InputError("The simulator returned NaN.")

    with pytest.raises(InputError, match="returned NaN"):
        list(islice(prefetch_in_workers(create_iterator), 1000))
