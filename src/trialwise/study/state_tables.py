"""The default tables of state occupancy and psychometric curves of stored fits."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from trialwise.analysis import states
from trialwise.analysis.conditions import GroupingColumns
from trialwise.analysis.draw_summaries import QuantityDraws
from trialwise.errors import InputError
from trialwise.seeding import derive_rng
from trialwise.study.check_result import add_subject_and_model_columns
from trialwise.study.stored_fit import StoredFit

CURVE_DRAW_COUNT = 200


def has_hidden_states(fit: StoredFit) -> bool:
    """Return whether the fit has a chain of hidden states, and its model is loaded."""
    return not fit.is_inert and bool(states.get_state_counts(fit.bound))


def select_state_fit(ranked_fits: Iterable[StoredFit]) -> StoredFit:
    """Return the first of one subject's `ranked_fits` that has hidden states, or else the first."""
    fits = list(ranked_fits)
    return next(filter(has_hidden_states, fits), fits[0])


def compute_occupancy_draws(fit: StoredFit, by: GroupingColumns = None) -> QuantityDraws:
    """Return the draws of `states.compute_state_occupancy`."""
    return states.compute_state_occupancy(replace(fit.bound, trials=fit.trials), fit.latents, by)


def build_curve_table(fit: StoredFit, by: GroupingColumns = None) -> pd.DataFrame:
    """Return the table of `states.compute_psychometric_curves`, with the subject and the model."""
    rng = derive_rng(fit.provenance.seed, fit.subject, fit.name, "psychometric")
    bound = replace(fit.bound, trials=fit.trials)  # `by` may name a column that the fit lacks
    table = states.compute_psychometric_curves(bound, fit.latents, CURVE_DRAW_COUNT, rng, by)
    return add_subject_and_model_columns(table, fit.subject, fit.name)


def list_default_tables(fit: StoredFit) -> list[str]:
    """Return the kinds of check, "occupancy" and "psychometric", that a study writes for the fit's model."""
    if fit.is_inert:
        return []
    has_states = has_hidden_states(fit)
    has_curves = (has_states or not fit.model.observation.timed) and states.list_curve_columns(fit.bound)
    return [
        kind for kind, is_written in (("occupancy", has_states), ("psychometric", has_curves)) if is_written
    ]


def build_default_tables(fit: StoredFit) -> dict[str, pd.DataFrame]:
    """Return the non-empty tables of `list_default_tables`, by kind."""
    kinds, tables = list_default_tables(fit), {}
    if "occupancy" in kinds:
        table = compute_occupancy_draws(fit).summarize().drop(columns="p_positive")
        tables["occupancy"] = add_subject_and_model_columns(table, fit.subject, fit.name)
    if "psychometric" in kinds:
        with suppress(InputError):  # a factor may have too many levels to plot
            tables["psychometric"] = build_curve_table(fit)
    return {kind: table for kind, table in tables.items() if len(table)}
