"""The covariates of a hidden chain's transition probabilities."""

import re
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.covariates import (
    BETWEEN_SUBJECT_HINT,
    compute_covariate_scale,
    find_source_columns,
    get_training_mask,
    raise_for_invalid_trials,
    read_numeric_covariate,
)
from trialwise.dynamics.core.design_columns import DesignColumn
from trialwise.dynamics.core.reference_points import ReferencePoint, build_mean_reference
from trialwise.errors import InputError
from trialwise.priors import Normal

# The prior SD of a slope, in log odds per typical change of its covariate.
SLOPE_PRIOR_SD = 5
_TOKEN_PATTERN = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|.""")
# A column's name, a call or a bracket.
_FACTOR_PATTERN = re.compile(r"`[^`]*`|[^\W\d][\w.]*|[\w.]*\(.*\)")
_FORMULA_CALL_PATTERN = re.compile(r"\b(lag|C|I|s|bs|poly|scale|center)\(")


@dataclass(frozen=True)
class SwitchingCovariate:
    """The centred (trial,) `values` of `column`, a slope's default prior, and a subject-specific centre."""

    column: str
    values: Array
    slope_prior: Normal
    reference_point: ReferencePoint


def split_operands(expression: str, operator: str) -> list[str]:
    """Split `expression` at each one-character `operator` outside brackets and quotes."""
    operands, depth = [""], 0
    for token in _TOKEN_PATTERN.findall(expression):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == operator and not depth:
            operands.append("")
        else:
            operands[-1] += token
    return [operand.strip() for operand in operands]


def split_summands(expression: str) -> list[str]:
    """Return the distinct summands of `expression`."""
    return list(dict.fromkeys(split_operands(expression, "+")))


def expand_formula_terms(formula: str) -> list[str]:
    """Return an expression for each term of `formula`, in which "a * b" is "a + b + a:b", as in R."""
    terms = []
    for summand in split_summands(formula):
        operands = split_operands(summand, "*")
        if all(_FACTOR_PATTERN.fullmatch(name) for part in operands for name in split_operands(part, ":")):
            products = [" * ".join(split_operands(part, ":")) for part in operands]
            sizes = range(1, len(products) + 1)
            terms += [" * ".join(subset) for size in sizes for subset in combinations(products, size)]
        elif summand != "1":
            terms.append(summand)
    return list(dict.fromkeys(terms))


def bind_switching_covariate(column: str, scope: BindingContext) -> SwitchingCovariate:
    """Read and centre `column`, and register it in the design of `scope`."""
    values = _read_covariate(scope.trials, column)
    training_values = values[get_training_mask(scope.trials)]
    shared_moments = scope.design_state.get_shared(
        f"switching {column}",
        scope.trials,
        partial(_read_covariate, column=column),
        partial(_compute_shared_moments, column),
    )
    centre, scale = shared_moments or (training_values.mean(), compute_covariate_scale(training_values))
    if not scale:
        raise InputError(
            f"{column!r} never varies for subject {scope.trials.subjects[0]}, so switching cannot "
            f"depend on it. Leave out the column, or the subject. {BETWEEN_SUBJECT_HINT}"
        )
    sources = find_source_columns(scope.trials, column)
    scope.register_design_column(column, values - centre, DesignColumn("regressor", column, sources))
    reference_point = {} if shared_moments else build_mean_reference(column, training_values)
    return SwitchingCovariate(column, values - centre, Normal(0, SLOPE_PRIOR_SD / scale), reference_point)


def _read_covariate(trials: Trials, column: str) -> Array:
    if column not in trials.table and (call := _FORMULA_CALL_PATTERN.search(column)):
        raise InputError(
            "A covariate of the switching of states is a numeric column or an expression, such as "
            f"kind == 'word', so {column!r} cannot use {call[1]}(). Add it to the data as a column."
        )
    values = read_numeric_covariate(trials, column, "the switching of states")
    raise_for_invalid_trials(
        trials,
        np.isnan(values),
        lambda _: f"{column!r} is missing. States switch on unscored trials too, so fill it in.",
    )
    return values


def _compute_shared_moments(column: str, subjects: list[Array]) -> tuple[float, float]:
    """Return the mean and scale of `column` over all subjects' trials."""
    if not any(map(compute_covariate_scale, subjects)):
        raise InputError(
            f"{column!r} never varies within a subject, so switching cannot depend on it. "
            + BETWEEN_SUBJECT_HINT
        )
    values = np.concatenate(subjects)
    return float(values.mean()), compute_covariate_scale(values)
