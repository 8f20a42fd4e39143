"""Sending a user's own components to workers that cannot import them."""

import pickle
from functools import lru_cache
from typing import Any

import cloudpickle

from trialwise.models.code_fingerprint import find_user_modules


class PickledByValue[Value]:
    """A value that travels with the code of the user's classes and functions. It never reaches a disk."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self._payload = b""

    def __getstate__(self) -> bytes:
        self._payload = self._payload or _pickle_by_value(self.value)
        return self._payload

    def __setstate__(self, packed: bytes) -> None:
        self.value, self._payload = _unpickle_cached(packed), packed


def _pickle_by_value(value: Any) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in find_user_modules(value) if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


# Unpacking once keeps a user's Numba functions from compiling anew for each task.
_unpickle_cached = lru_cache(maxsize=64)(pickle.loads)
