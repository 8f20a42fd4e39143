"""A mapping of draws in which large series are computed on access."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trialwise.arrays import Array


class LazyPaths(Mapping[str, Array]):
    """Each series' (draw, trial) array, or a function that computes it on every access.

    The coefficients of a regression on hidden states would otherwise take many times the memory of the
    states that determine them.
    """

    def __init__(self, sources: Mapping[str, Array | Callable[[], Array]]) -> None:
        self._sources = sources

    def __getitem__(self, name: str) -> Array:
        source = self._sources[name]
        return source() if callable(source) else source

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # the functions may refer to open studies
