"""Validation of arguments. Messages name the argument in backticks; the CLI shows its flag."""

import math
from collections.abc import Iterable
from numbers import Integral, Real

from trialwise.errors import InputError


def validate_integer(name: str, value: int, minimum: int, maximum: int) -> int:
    """Return `value` as an int. Raise `InputError`, naming the argument `name`, if it is out of range."""
    if not (isinstance(value, Integral) and minimum <= value <= maximum):
        raise InputError(f"`{name}` must be an integer from {minimum} to {maximum:,}; got {value!r}.")
    return int(value)


def validate_time_scale(time_scale: float | None) -> float | None:
    """Return `time_scale`, in seconds, as a float or None. Raise `InputError` unless positive and finite."""
    if time_scale is None:
        return None
    if not (isinstance(time_scale, Real) and 0 < time_scale < math.inf):
        raise InputError(f"`time_scale` must be a positive number of seconds; got {time_scale!r}.")
    return float(time_scale)


def convert_to_list(texts: str | Iterable[str]) -> list[str]:
    """Return an argument that takes one string or several as a list."""
    return [texts] if isinstance(texts, str) else list(texts)
