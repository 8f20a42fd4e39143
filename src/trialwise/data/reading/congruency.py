"""The congruency of a conflict task's trials."""

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import format_cell, format_values
from trialwise.data.reading.responses import encode_values, format_operand, get_levels
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments

_NEUTRAL = 0.5
_CONGRUENT_WORDS = "1 true yes congruent congr cong con c compatible comp kongruent kompatibel"
_INCONGRUENT_WORDS = (
    "0 false no incongruent incongr incong incon inc ic i incompatible incomp inkongruent inkompatibel"
)
_NEUTRAL_WORDS = "0.5 neutral neut neu"
_CODES = {
    **dict.fromkeys(_CONGRUENT_WORDS.split(), 1.0),
    **dict.fromkeys(_INCONGRUENT_WORDS.split(), 0.0),
    **dict.fromkeys(_NEUTRAL_WORDS.split(), _NEUTRAL),
}
_DESCRIPTION = "1/0, true/false or congruent/incongruent/neutral"


def read_congruency(rows: Rows, column: str) -> Array:
    """Return 1 for a congruent trial, 0 for an incongruent one, and NaN for a neutral one or a blank."""
    values = rows.evaluate(column, "`congruent`")
    levels = get_levels(values)
    codes = encode_values(values, {"-1": 0.0, "1": 1.0} if levels == ["-1", "1"] else _CODES)
    if (is_unknown := values.notna().to_numpy() & np.isnan(codes)).any():
        raise rows.make_error(
            is_unknown,
            column,
            f"{format_cell(values[is_unknown].iloc[0])[:40]!r} is not {_DESCRIPTION}; the column holds "
            f"{format_values(levels)}. {_suggest_expression(rows, column, values, levels)}",
        )
    codes[codes == _NEUTRAL] = np.nan
    if np.isnan(codes).all():
        message = f"every trial is neutral or blank. Name a column of {_DESCRIPTION} with `congruent`."
        raise rows.make_error(np.isnan(codes), column, message)
    return codes


def _suggest_expression(rows: Rows, column: str, values: pd.Series, levels: list[str]) -> str:
    operand = format_operand(rows, column)
    first, last = levels[0][:40], levels[-1][:40]
    if values.dtype == object:
        first, last = repr(first), repr(last)
    if len(levels) <= 2:
        example = format_arguments({"congruent": f"{operand} == {first}"})
        return f"Write what is true on congruent trials, as in {example}."
    example = format_arguments({"congruent": f"(1 + ({operand} == {last}) - ({operand} == {first})) / 2"})
    return (
        "Write an expression that is 1 on congruent trials, 0 on incongruent and 0.5 on neutral ones. "
        f"If {last} is congruent and {first} incongruent, that is {example}."
    )
