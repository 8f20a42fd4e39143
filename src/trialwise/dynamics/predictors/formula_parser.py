"""Resolution of the columns and lags that a formula names."""

import builtins
import keyword
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from trialwise.data.cells import convert_to_floats, format_cell
from trialwise.data.expressions import find_column, require_column
from trialwise.data.permuted_trials import PermutedTrials
from trialwise.data.tokens import Token, tokenize
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import (
    OUTCOME_COLUMNS,
    build_covariate_table,
    get_likelihood_mask,
    raise_for_invalid_trials,
    raise_for_missing_values,
    raise_for_outcome_leakage,
)
from trialwise.dynamics.core.design_columns import SourceColumn
from trialwise.dynamics.predictors.mixed_formula import find_clause_indices
from trialwise.errors import InputError

_PLACEHOLDER_PATTERN = re.compile(r"column_\d+_")
_LAG_ARGUMENTS_PATTERN = re.compile(
    r"(?:,\s*(?P<lag>[1-9]\d*)\s*)?"
    r"""(?:,\s*fill\s*=\s*(?:(?P<string>"[^"]*"|'[^']*')|(?P<number>-?\d*\.?\d+))\s*)?"""
)


@dataclass(frozen=True)
class ParsedFormula:
    """A formula in which each column, lagged or not, is replaced by a placeholder.

    Attributes
    ----------
    text
        The formula for formulaic, to which a name with dots or spaces would mean something else.
    sources
        The column that each placeholder stands for.
    error_label
        The original formula, as error messages cite it.
    """

    text: str
    sources: dict[str, SourceColumn]
    error_label: str

    def restore_column_names(self, text: str) -> str:
        """Replace the placeholders in `text` by the names of their columns."""
        labels = {placeholder: _format_source(source) for placeholder, source in self.sources.items()}
        return _PLACEHOLDER_PATTERN.sub(lambda match: labels.get(match[0], match[0]), text)

    def find_sources(self, term: str) -> tuple[SourceColumn, ...]:
        """Return the columns that `term`, a part of `text`, reads."""
        placeholders = dict.fromkeys(token.text for token in tokenize(term))
        return tuple(self.sources[name] for name in placeholders if name in self.sources)


def parse_formula(
    formula: str, trials: Trials, *, coerces_fills: bool = True
) -> tuple[ParsedFormula, pd.DataFrame]:
    """Resolve the columns of a formula in one subject's trials.

    Missing values are detected here, before a comparison in the formula can turn them into 0.

    Parameters
    ----------
    formula
        The right-hand side of a formula.
    trials
        One subject's trials.
    coerces_fills
        Whether to convert each lagged column and its fill value to one type.

    Returns
    -------
    parsed : ParsedFormula
    columns : DataFrame
        One row for each trial, and one column for each placeholder.

    Raises
    ------
    InputError
        If a column is unknown, is the current trial's response, or is missing on a scored trial.
    """
    from formulaic.transforms import TRANSFORMS

    error_label = f"the formula {formula!r}"
    if find_clause_indices(tokenize(formula)):
        raise InputError(
            f"In {error_label}, a clause such as (1 | subject) says what varies between subjects. Only a fit "
            "with `pool=True` takes one."
        )
    table = build_covariate_table(trials)
    reserved_names = {*TRANSFORMS, *keyword.kwlist, *dir(builtins)}

    def is_column(token: Token) -> bool:
        if token.name is None or token.kind == "column_call":
            return False
        if token.is_function or token.is_keyword_argument:
            return False
        is_reserved = token.name.split(".")[0] in reserved_names
        return not is_reserved or find_column(table.columns, token.name) is not None

    columns: dict[SourceColumn, pd.Series] = {}
    parts = []
    tokens = iter(tokenize(formula))
    for token in tokens:
        if token.text == "lag" and (token.is_function or token.is_keyword_argument):
            name, lag, fill, last_token = _parse_lag_call(tokens, error_label)
            source = SourceColumn(require_column(table.columns, name), lag)
            if source.name in OUTCOME_COLUMNS and source.name not in trials:
                raise InputError(
                    f"In {error_label}, lag({source.name}) is no recorded response of these trials. Name it "
                    f"with `{source.name}`. To simulate it, the observation model must generate it."
                )
            values = _compute_lagged_values(trials, table[source.name], source)
            if coerces_fills and fill is not None:
                values, fill = _coerce_fill(values, table[source.name], source, fill)
            columns[source] = _fill_lagged_values(trials, values, source, fill)
        elif token.name is not None and is_column(token):
            last_token = token
            source = SourceColumn(require_column(table.columns, token.name))
            columns[source] = values = table[source.name]
            raise_for_outcome_leakage(trials, source.name, values, error_label)
            raise_for_missing_values(trials, source.name, values.isna().to_numpy(), error_label)
        else:
            parts += [token.text, token.whitespace]
            continue
        parts += [f"column_{list(columns).index(source)}_", last_token.whitespace]
    sources = {f"column_{index}_": source for index, source in enumerate(columns)}
    frame = pd.DataFrame({name: columns[source] for name, source in sources.items()}, table.index)
    return ParsedFormula("".join(parts), sources, error_label), frame


def _parse_lag_call(tokens: Iterator[Token], error_label: str) -> tuple[str, int, str | float | None, Token]:
    """Consume the `tokens` after "lag", and return the column, the lag, the fill value and the last token."""
    call = []
    for token in tokens:
        call.append(token)
        if token.text == ")":
            break
    match call:
        case [Token(text="("), Token(name=str(name)) as column, *arguments, Token(text=")") as last_token]:
            text = "".join(token.text + token.whitespace for token in arguments)
            if column.kind != "column_call" and (match := _LAG_ARGUMENTS_PATTERN.fullmatch(text)):
                fill: str | float | None = None
                if match["string"]:
                    fill = match["string"][1:-1]
                elif match["number"]:
                    fill = float(match["number"])
                return name, int(match["lag"] or 1), fill, last_token
    raise InputError(f"In {error_label}, write lag(column), lag(column, 2) or lag(column, fill=0).")


def _format_source(source: SourceColumn, *extra_arguments: str) -> str:
    if source.lag == 0:
        return source.name
    lag_arguments = [str(source.lag)] if source.lag > 1 else []
    return f"lag({', '.join([source.name, *lag_arguments, *extra_arguments])})"


def _compute_lagged_values(trials: Trials, values: pd.Series, source: SourceColumn) -> pd.Series:
    """Return `values` from `source.lag` trials earlier in the same session."""
    if isinstance(trials, PermutedTrials):
        unpermuted = build_covariate_table(trials.source)[source.name]
        lagged = _compute_lagged_values(trials.source, unpermuted, source)
        return lagged.iloc[trials.source_indices].reset_index(drop=True)
    sessions = trials.session_starts().cumsum()
    index = pd.MultiIndex.from_arrays([sessions, trials["trial"]])
    lagged_index = pd.MultiIndex.from_arrays([sessions, trials["trial"] - source.lag])
    if sessions[-1] and not lagged_index.isin(index).any():
        raise InputError(
            f"For subject {trials.subjects[0]}, {_format_source(source)} has no value: no session has "
            f"more than {source.lag} trial{'s' * (source.lag > 1)}. Check the column that `session` names."
        )
    values = values.astype(float if values.dtype.kind in "biuf" else object)
    return values.set_axis(index).reindex(lagged_index).reset_index(drop=True)


def _coerce_fill(
    lagged: pd.Series, column: pd.Series, source: SourceColumn, fill: str | float
) -> tuple[pd.Series, str | float]:
    """Return the `lagged` values of `column`, and `fill`, in one type. Otherwise `fill` would be a new level.

    A quoted `fill` makes a factor, and a number makes a numeric covariate unless `column` is a categorical.
    """
    levels = {format_cell(value): value for value in column.dropna().unique()}
    is_level = isinstance(column.dtype, pd.CategoricalDtype) and format_cell(fill) in levels
    if is_level or isinstance(fill, str):
        return lagged.astype(object), levels.get(format_cell(fill), fill)
    numbers = pd.Series(convert_to_floats(lagged))
    if (is_text := numbers.isna() & lagged.notna()).any():
        label = lagged[is_text].iloc[0]
        raise InputError(
            f"{source.name!r} has text such as {label!r}, so its lag is a factor, and the number "
            f"{format_cell(fill)} cannot fill it. Give a level: {_format_source(source, f'fill={label!r}')}."
        )
    return numbers, fill


def _fill_lagged_values(
    trials: Trials, lagged: pd.Series, source: SourceColumn, fill: str | float | None
) -> pd.Series:
    """Return `lagged` with `fill` for its missing values. Raises if one is needed and `fill` is None."""
    if fill is not None:
        return lagged.fillna(fill)
    raise_for_invalid_trials(
        trials,
        lagged.isna().to_numpy() & get_likelihood_mask(trials),
        lambda _: (
            f"{_format_source(source)} has no earlier value. "
            f"Give a fill value: {_format_source(source, 'fill=...')}."
        ),
    )
    return lagged
