"""The occupancy of hidden states, and psychometric curves within them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from trialwise._arguments import convert_to_list
from trialwise.analysis.conditions import (
    GroupingColumns,
    encode_condition_levels,
    find_usable_conditions,
    iterate_condition_masks,
)
from trialwise.analysis.draw_summaries import QuantityDraws, divide_or_nan
from trialwise.analysis.time_dependence import find_time_regressors
from trialwise.arrays import Array, split_draws
from trialwise.data.cells import convert_to_floats
from trialwise.data.expressions import evaluate_nullable_expression
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.dynamics.core.expressions import Latents
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.simulation import sample_outcomes
from trialwise.observations.choice_models import ChoiceModel

# The name of the only curve of a model without hidden states.
ALL_TRIALS = "all trials"
CURVE_BIN_COUNT = 9
# A point of a curve needs this many trials, in expectation.
MIN_POINT_TRIALS = 5


def get_state_counts(bound: BoundModel) -> dict[str, int]:
    """Return the number of states of each discrete latent path."""
    return {name: count for name, path in bound.latent_paths.items() if (count := path.space.state_count)}


def compute_state_occupancy(bound: BoundModel, latents: Latents, by: GroupingColumns = None) -> QuantityDraws:
    """Compute each draw's fraction of scored trials in each state: overall, and at each level of `by`."""
    masks = {
        (condition, level): mask & bound.likelihood.scored
        for columns in ([], by)
        for condition, level, mask in iterate_condition_masks(bound.trials, columns)
    }
    entries = (
        ((f"{chain}[{state}]", *key), (latents.latent_paths[chain][:, mask] == state).mean(axis=1))
        for chain, state_count in get_state_counts(bound).items()
        for key, mask in masks.items()
        for state in range(state_count if mask.any() else 0)
    )
    return QuantityDraws.from_entries(("state", "condition", "level"), entries)


def list_curve_columns(bound: BoundModel) -> list[str]:
    """Return the columns that the model's predictors read on the current trial, except those of time."""
    if not isinstance(bound.model.observation, ChoiceModel):
        return []
    time_regressors = find_time_regressors(bound)
    sources = [
        source
        for name, column in bound.design_columns.items()
        if name not in time_regressors and column.kind != "counter"
        for source in column.sources
    ]
    return list(dict.fromkeys(source.name for source in sources if not source.lag))


def compute_psychometric_curves(
    bound: BoundModel, latents: Latents, draw_count: int, rng: np.random.Generator, by: GroupingColumns = None
) -> pd.DataFrame:
    """Compare the proportion of upper responses with simulations, at each level of a column in each state.

    Each joint draw assigns the trials to states, and simulates them once, given their recorded history.

    Parameters
    ----------
    bound, latents
        The model, and its joint posterior draws.
    draw_count
        The number of draws to use.
    rng
        The random number generator.
    by
        Columns or expressions. By default `list_curve_columns` or, without any, the declared conditions.

    Returns
    -------
    DataFrame
        The columns state, column, level, value (the mean of a numeric column), response (the label of the
        upper one), trials (their expected number), and those of `QuantityDraws.summarize`.
    """
    trials, observation = bound.trials, bound.model.observation
    if not isinstance(observation, ChoiceModel):
        raise InputError(f"A psychometric curve needs responses, and {type(observation).__name__} has none.")
    if by is None:
        by = list_curve_columns(bound) or find_usable_conditions(trials)[0]
    if not (columns := convert_to_list(by)):
        raise InputError("The model has no regressor to plot the responses against. Name a column with `by`.")
    labels = observation.get_response_labels(trials)
    recorded = observation.outcomes(trials)["response"]
    is_scored = bound.likelihood.scored & np.isfinite(recorded)
    level_indicators, level_table = _encode_curve_levels(bound, columns, is_scored)

    def count_by_level(mask: Array) -> Array:
        return mask[:, is_scored].astype(np.float32) @ level_indicators

    batches: dict[str, list[Array]] = {}
    for indices in split_draws(draw_count, len(trials)):
        batch = latents.take_draws(indices)
        simulated = _simulate_responses_given_history(bound, batch, len(indices), rng)
        is_upper = [responses == len(labels) - 1 for responses in (recorded, simulated)]
        for state, mask in _iterate_state_masks(bound, batch, simulated.shape):
            masks = mask, mask & is_upper[0], mask & np.isfinite(simulated), mask & is_upper[1]
            batches.setdefault(state, []).append(np.array(list(map(count_by_level, masks)), dtype=float))
    tables = []
    for state, state_batches in batches.items():
        count, upper_count, simulated_count, simulated_upper_count = np.hstack(state_batches)
        keys = level_table.assign(response=labels[-1], trials=count.mean(axis=0))
        keys.insert(0, "state", state)
        proportions = divide_or_nan(simulated_upper_count, simulated_count), divide_or_nan(upper_count, count)
        tables.append(QuantityDraws(keys, *proportions).summarize())
    table = pd.concat(tables)
    return table[table["trials"] >= MIN_POINT_TRIALS].reset_index(drop=True)


def _encode_curve_levels(bound: BoundModel, columns: list[str], mask: Array) -> tuple[Array, pd.DataFrame]:
    """Return (trial in `mask`, level) indicators for all `columns`, and a table of those levels."""
    covariates = build_covariate_table(bound.trials)
    indicators, rows = [], []
    for column in columns:
        codes, labels = encode_condition_levels(bound.trials, column, CURVE_BIN_COUNT)
        values = pd.Series(convert_to_floats(evaluate_nullable_expression(covariates, column)))
        means = values.groupby(codes).mean()
        indicators.append(codes[mask, None] == np.arange(len(labels)))
        rows += [(column, label, means.get(code, np.nan)) for code, label in enumerate(labels)]
    return np.hstack(indicators, dtype=np.float32), pd.DataFrame(rows, columns=["column", "level", "value"])


def _simulate_responses_given_history(
    bound: BoundModel, latents: Latents, draw_count: int, rng: np.random.Generator
) -> Array:
    shape = draw_count, len(bound.trials)
    parameters = {
        name: np.broadcast_to(values, shape) for name, values in bound.evaluate_parameters(latents).items()
    }
    inputs = bound.model.observation.inputs(bound.trials)
    return sample_outcomes(bound, inputs, parameters, latents, rng)[0]["response"]


def _iterate_state_masks(
    bound: BoundModel, latents: Latents, shape: tuple[int, ...]
) -> Iterator[tuple[str, Array]]:
    """Yield the name and (draw, trial) mask of each state, or of `ALL_TRIALS` if the model has none."""
    state_counts = get_state_counts(bound)
    for chain, state_count in state_counts.items():
        for state in range(state_count):
            yield f"{chain}[{state}]", latents.latent_paths[chain] == state
    if not state_counts:
        yield ALL_TRIALS, np.ones(shape, dtype=bool)
