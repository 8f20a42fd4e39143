"""Responses and stimuli, as codes."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype

from trialwise.arrays import Array
from trialwise.data.cells import factorize_labels, format_cell, format_values, natural_sort_key, parse_number
from trialwise.data.expressions import format_column, format_value
from trialwise.data.reading.column_names import NO_RESPONSE
from trialwise.data.reading.errors import Options, ReadError
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.errors import InputError

CORRECTNESS = {
    **dict.fromkeys(["1", "true", "t", "correct", "yes"], 1.0),
    **dict.fromkeys(["0", "false", "f", "error", "incorrect", "wrong", "no"], 0.0),
}
_TIMEOUT_WORD = re.compile(r"timed?[ _-]?out|no[ _-]?resp(onse)?|too[ _-]?(late|slow)", re.IGNORECASE)
ORDERED_PAIRS = (("0", "1"), ("-1", "1"), ("False", "True"))
"""Responses that name their own upper bound, the second."""


def _normalize_level(text: str) -> str:
    value = parse_number(text)
    return text.strip().casefold() if np.isnan(value) else format_cell(value)


def get_levels(values: pd.Series) -> list[str]:
    """The distinct values in natural order, whatever their letter case."""
    spellings = {
        _normalize_level(text): text for text in sorted(factorize_labels(values.drop_duplicates())[1]) if text
    }
    return sorted(spellings.values(), key=natural_sort_key)


def encode_values(values: pd.Series, codes: dict[str, float]) -> Array:
    """Each cell's code; NaN for blanks and for values that have none."""
    index, labels = factorize_labels(values)
    return np.array([codes.get(_normalize_level(text), np.nan) for text in labels], dtype=float)[index]


def encode_levels(values: pd.Series, levels: list[str]) -> Array:
    return encode_values(values, {_normalize_level(level): float(code) for code, level in enumerate(levels)})


def format_operand(rows: Rows, text: str) -> str:
    """Write a column or an expression as part of another expression."""
    return format_column(name) if (name := rows.find_column(text)) else f"({text})"


def format_comparison(rows: Rows, column: str, level: str) -> str:
    return f"{format_operand(rows, column)} == {format_value(level[:40])}"


def make_missing_remedy(rows: Rows, column: str, code: str) -> Options:
    return {"missing": [f"{column}={code}" if rows.find_column(column) else code]}


def is_no_response_label(text: str) -> bool:
    """Whether a cell is a usual word for a missed trial."""
    return bool(NO_RESPONSE.search(text)) or text.casefold() in ("-", "--", "none", "no", "nr", "[]")


def parse_correctness(values: pd.Series) -> Array:
    """Return 1 for correct, 0 for an error, and NaN for any other cell."""
    return encode_values(values, CORRECTNESS)


def read_correct(rows: Rows, column: str, values: pd.Series) -> Array:
    correct = parse_correctness(values)
    if not (is_unknown := values.notna().to_numpy() & np.isnan(correct)).any():
        return correct
    value, levels = format_cell(values[is_unknown].iloc[0])[:40], get_levels(values)
    if len(levels) > 2:
        remedy = make_missing_remedy(rows, column, value)
        advice = f"Correct it or, if it marks a missed trial, add {format_arguments(remedy)}."
        remedies = [remedy] if is_no_response_label(value) or _is_missing_code(value, levels) else []
    else:
        remedies = [{"correct": format_comparison(rows, column, level)} for level in levels]
        advice = f"Say which value is correct: {' or '.join(map(format_arguments, remedies))}."
    raise rows.make_error(
        is_unknown,
        column,
        f"{value!r} is not 1/0, true/false or correct/error; the column holds "
        f"{format_values(levels)}. {advice}",
        *remedies,
    )


def _make_extra_level_error(
    rows: Rows, column: str, values: pd.Series, levels: list[str], advice: str
) -> ReadError:
    codes = encode_levels(values, levels)
    rarest = int(np.argmin(np.bincount(codes[np.isfinite(codes)].astype(int))))
    level = levels[rarest][:40]
    remedy = make_missing_remedy(rows, column, level)
    return rows.make_error(
        codes == rarest,
        column,
        f"{level!r} is one value too many: there must be two, and the column holds {format_values(levels)}. "
        f"Correct it, or add {format_arguments(remedy)}{advice}.",
        *([remedy] if is_no_response_label(level) or _is_missing_code(level, levels) else []),
    )


def _move_upper_last(rows: Rows, column: str, levels: list[str], upper: str) -> list[str]:
    if _normalize_level(upper) not in map(_normalize_level, levels):
        raise InputError(
            f"{rows.title}: `upper` is {upper!r}, but {column!r} holds {format_values(levels)}. Name one."
        )
    return sorted(levels, key=lambda level: _normalize_level(level) == _normalize_level(upper))


def _is_missing_code(level: str, levels: list[str]) -> bool:
    """Whether this is a usual code, and lies apart from the responses (99 is also the key code of c)."""
    others = [parse_number(other) for other in levels if other != level]
    if parse_number(level) in (-1, -9, -10, -99, -999):
        return not any(other < 0 for other in others)
    return parse_number(level) in (99, 999) and all(other < 20 for other in others)


def _is_zero_rarest(values: pd.Series, levels: list[str]) -> bool:
    return bool(pd.Series(encode_levels(values, levels)).value_counts().idxmin() == levels.index("0"))


def read_choice(
    rows: Rows, column: str, values: pd.Series, upper: str | None, stimuli: list[str], needs_upper: bool
) -> tuple[Array, list[str]]:
    """The responses' codes and levels. `stimuli` may name a response that nobody gave."""
    levels = get_levels(values)
    if len(levels) > 2:
        if upper is not None:
            raise _make_extra_level_error(rows, column, values, levels, " if it marks a missed trial")
        for code in levels:
            if _is_missing_code(code, levels) or _TIMEOUT_WORD.fullmatch(code):
                remedy = make_missing_remedy(rows, column, code)
                remedies, advice = [remedy], f"Add {format_arguments(remedy)}"
                if levels == ["-1", "0", "1"] and _is_zero_rarest(values, levels):
                    remedies.append(make_missing_remedy(rows, column, "0"))
                    advice += f"; or, if 0 is that code, add {format_arguments(remedies[1])}"
                if not np.isnan(parse_number(code)):
                    example = format_arguments({"choice": f"{format_operand(rows, column)} + 2"})
                    advice += f"; or, if it is a response, renumber the responses, as in {example}"
                raise rows.make_error(
                    encode_levels(values, levels) == levels.index(code),
                    column,
                    f"among {format_values(levels)}, {code} looks like a code for a missed trial. {advice}.",
                    *remedies,
                )
        return encode_levels(values, levels), levels
    keys = set(map(_normalize_level, levels))
    pair = next((list(pair) for pair in ORDERED_PAIRS if keys <= set(map(_normalize_level, pair))), None)
    if len(stimuli) == 2 and keys < set(map(_normalize_level, stimuli)):
        levels = stimuli
    elif pair:
        levels = pair
    if upper is None and levels != pair and needs_upper:
        raise ReadError(
            f"{rows.title}, column {column!r}: the responses are {format_values(levels)}. "
            f"Say which is the upper bound, as in {format_arguments({'upper': levels[-1]})}.",
            {"upper": levels[-1]},
        )
    if upper is not None:
        levels = _move_upper_last(rows, column, levels, upper)
    levels = [f"not {levels[0]}", *levels] if len(levels) == 1 else levels
    return encode_levels(values, levels), levels


def match_stimulus(
    rows: Rows, column: str, values: pd.Series, levels: list[str], is_requested: bool
) -> Array | None:
    """For each trial, the code of the response that the stimulus calls for."""
    if is_bool_dtype(values) and len(levels) == 2 and set(levels) != {"False", "True"}:
        return values.to_numpy(dtype=float, na_value=np.nan)
    codes = encode_levels(values, levels)
    if not (is_unmatched := values.notna().to_numpy() & np.isnan(codes)).any():
        return codes
    stimuli = get_levels(values)
    if not is_requested and (len(stimuli) != 2 or len(levels) != 2):
        return None
    advice = "Name a column that holds the correct response"
    if len(levels) == 2:
        example = format_arguments({"stimulus": format_comparison(rows, column, stimuli[-1])})
        advice = f"Write what is true when {levels[1]!r} is the correct response, as in {example}"
    if not is_requested:
        advice += ", or use none with `stimulus=''`"
    raise rows.make_error(
        is_unmatched,
        column,
        f"the stimuli ({format_values(stimuli)}) are not the responses ({format_values(levels)}). {advice}.",
        *([] if is_requested else [{"stimulus": ""}]),
    )


def read_stimulus(
    rows: Rows, column: str, values: pd.Series, upper: str | None, is_requested: bool, is_design: bool
) -> tuple[Array | None, list[str]]:
    """Codes and levels of a stimulus that has no responses to be matched with. A design may have many."""
    levels = get_levels(values)
    if len(levels) == 2 or (len(levels) > 2 and is_design and is_requested and upper is None):
        levels = levels if upper is None else _move_upper_last(rows, column, levels, upper)
        return encode_levels(values, levels), levels
    if not is_requested:
        return None, []
    if len(levels) > 2:
        example = format_arguments({"stimulus": format_comparison(rows, column, levels[0])})
        raise _make_extra_level_error(
            rows, column, values, levels, f", or divide the stimuli in two: {example}"
        )
    raise InputError(
        f"{rows.title}, `stimulus`: {column!r} is {format_values(levels) or 'blank'} for every "
        "subject on every trial. Name a column that tells two stimuli apart."
    )


def complete_codes(codes: dict[str, Array]) -> None:
    """Of `correct`, `choice` and `stimulus` with two levels, any two give the third."""
    absent = [name for name in ("correct", "choice", "stimulus") if name not in codes]
    if len(absent) == 1:
        first, second = codes.values()
        codes[absent[0]] = 1 - np.abs(first - second)
