"""The column options, validated."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from trialwise.data.cells import format_cell, parse_number
from trialwise.data.reading.errors import Options
from trialwise.errors import InputError

COLUMN_OPTIONS = ("subject", "rt", "correct", "choice", "stimulus", "congruent", "cue", "session", "trial")
_PREDICATE_OPTIONS = ("where", "ignore", "missed")
REPEATED_COLUMN_OPTIONS = ("option", "reward", "condition")
_REPEATED_OPTIONS = (*REPEATED_COLUMN_OPTIONS, "missing", "table")


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read`. None leaves a column to its default, and "" says to use none."""

    subject: str | None = None
    rt: str | None = None
    correct: str | None = None
    choice: str | None = None
    upper: str | None = None
    signed_rt: bool = False
    stimulus: str | None = None
    congruent: str | None = None
    cue: str | None = None
    option: tuple[str, ...] = ()
    reward: tuple[str, ...] = ()
    session: str | None = None
    trial: str | None = None
    condition: tuple[str, ...] = ()
    rt_unit: str | None = None
    missing: tuple[str, ...] = ()
    missed: str | None = None
    deadline: float | str | None = None
    go_nogo: bool = False
    truncate: tuple[float, float] | None = None
    where: str | None = None
    ignore: str | None = None
    table: tuple[str, ...] = ()


def parse_options(arguments: Options) -> ReadOptions:
    """Validate the keyword arguments of `read`."""
    arguments = {name: _unwrap_single_value(name, value) for name, value in arguments.items()}
    for name in (*COLUMN_OPTIONS, *_PREDICATE_OPTIONS):
        if not isinstance(value := arguments.get(name), str | None):
            raise InputError(
                f"`{name}` must be a string with one column or expression; got {type(value).__name__}."
            )
    converted: Options = {name: _list_labels(arguments.get(name)) for name in _REPEATED_OPTIONS}
    if arguments.get("upper") is not None:
        converted["upper"] = format_cell(arguments["upper"])
    converted["deadline"] = _parse_deadline(arguments.get("deadline"))
    converted["truncate"] = _parse_truncation(arguments.get("truncate"))
    options = ReadOptions(**arguments | converted)
    if options.rt_unit not in (None, "s", "ms"):
        raise InputError(f"`rt_unit` must be 's' or 'ms'; got {options.rt_unit!r}.")
    if options.go_nogo and (options.signed_rt or options.upper is not None):
        raise InputError(
            "With `go_nogo=True` the upper bound is the go response. Drop `upper` and `signed_rt`."
        )
    if options.signed_rt and (options.correct or options.choice or options.upper is not None):
        raise InputError(
            "With `signed_rt=True` the sign is the response. Drop `correct`, `choice` and `upper`."
        )
    return options


def _unwrap_single_value(name: str, value: Any) -> Any:
    """`simulate` lists the values of every option, as a command line does."""
    is_single = name not in _REPEATED_OPTIONS and isinstance(value, list) and len(value) == 1
    return value[0] if is_single else value


def _parse_deadline(deadline: Any) -> float | str | None:
    """Return a number of seconds, a column or expression, or None."""
    if deadline is None:
        return None
    seconds = parse_number(deadline) if isinstance(deadline, str) else deadline
    if isinstance(deadline, str) and math.isnan(seconds):
        return deadline or None
    if isinstance(seconds, bool) or not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise InputError(f"`deadline` must be a positive number of seconds, or a column; got {deadline!r}.")
    return seconds if isinstance(seconds, int) else float(seconds)


def _parse_truncation(truncate: Any) -> tuple[float, float] | None:
    """Return (low, high) in seconds. An omitted limit is 0 or infinite."""
    if truncate is None:
        return None
    limits = truncate.split(",") if isinstance(truncate, str) else np.ravel(truncate).tolist()
    if len(limits) == 2:
        low, high = (
            default if limit is None or not str(limit).strip() else parse_number(str(limit))
            for limit, default in zip(limits, (0.0, math.inf), strict=True)
        )
        if 0 <= low < high:
            return (low, high) if low or high < math.inf else None
    raise InputError(
        "`truncate` must be the lowest and the highest time that were kept, in seconds, as in "
        f"`truncate='0.25,1.5'`; got {truncate!r}."
    )


def merge_options(options: Options, remedy: Options) -> Options:
    """Add `remedy` to `options`. Codes accumulate, conditions combine, and None removes an option."""
    merged = options | remedy
    if "missing" in remedy:
        merged["missing"] = list(dict.fromkeys([*_list_labels(options.get("missing")), *remedy["missing"]]))
    for name, operator in {"where": " and ", "ignore": " or "}.items():
        if options.get(name) and remedy.get(name) and remedy[name] not in options[name]:
            terms = options[name], remedy[name]
            merged[name] = operator.join(
                f"({term})" if " or " in term or "|" in term else term for term in terms
            )
        elif options.get(name):
            merged[name] = options[name]
    return {name: value for name, value in merged.items() if value is not None}


def _list_labels(values: Any) -> tuple[str, ...]:
    return () if values is None else tuple(map(format_cell, [values] if np.isscalar(values) else values))
