"""Adding sampled outcomes to a design, as the columns that `read` would give."""

from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.arrays import Array, Arrays
from trialwise.data.cells import parse_number
from trialwise.data.reading.responses import complete_codes
from trialwise.data.time_limits import encode_go_nogo
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.observations.base import ObservationModel


def get_choice_values(trials: Trials) -> Array:
    """Return the value that a table has for each choice code: numbers, if all labels are."""
    labels = trials.coding.levels or ("0", "1")
    numbers = np.array(list(map(parse_number, labels)))
    return numbers if np.isfinite(numbers).all() else np.array(labels, dtype=object)


def attach_outcomes(observation: ObservationModel, design: Trials, outcomes: Arrays) -> Trials:
    """Return `design` with the (1, trial) `outcomes` that `observation` sampled."""
    columns = observation.format_outcome_columns(design, outcomes)
    columns = {name: np.ravel(values) for name, values in columns.items()}
    missed = np.any([pd.isna(values) for values in columns.values()], axis=0)
    if has_choice_column := "choice" in columns:
        codes = pd.Index(design.coding.levels or ("0", "1")).get_indexer(columns["choice"])
        columns["choice"] = np.where(codes < 0, np.nan, codes)
    responses: dict[str, Array] = {
        name: columns.pop(name) for name in ("correct", "choice") if name in columns
    }
    if responses and "stimulus" in design:
        responses["stimulus"] = design["stimulus"]
        if len(design.coding.levels) <= 2:
            complete_codes(responses)
        elif "choice" in responses:
            responses["correct"] = np.where(missed, np.nan, responses["choice"] == design["stimulus"])
    coded = responses | ({"rt": columns.pop("rt")} if "rt" in columns else {})
    if design.coding.go_nogo and "rt" in coded:
        coded |= encode_go_nogo(np.isfinite(coded["rt"]), design)
        missed = np.zeros(len(design), dtype=bool)
    frame = design.frame.drop(columns=["correct", "choice"], errors="ignore").assign(**coded, missed=missed)
    # A formula prefers the table's columns to the coded ones, so those of an earlier recording are replaced.
    table_values: dict[str, Array] = {name: coded[name] for name in ("correct", "rt") if name in coded}
    if "choice" in coded:
        choices = pd.Series(coded["choice"]).map(dict(enumerate(get_choice_values(design))))
        table_values["choice"] = choices.to_numpy()
        if has_choice_column:
            columns["choice"] = table_values["choice"]
    columns |= {
        name: table_values[key] for name in design.table if (key := name.strip().lower()) in table_values
    }
    return replace(design, frame=frame, table=design.table.assign(**columns), choice_column="")


def add_placeholder_outcomes(observation: ObservationModel, trials: Trials, time_scale: float) -> Trials:
    """Return `trials` unchanged if they have outcomes, and otherwise with arbitrary but typical ones.

    A formula that reads lagged outcomes takes its levels and scales from them.
    """
    try:
        observation.outcomes(trials)
    except InputError:
        rng = np.random.default_rng(0)  # the same design must always bind to the same model
        shape = 1, len(trials)
        parameters = {
            name: np.full(shape, parameter.constant_prior.quantile(0.5))
            for name, parameter in observation.parameters(trials, time_scale).items()
        }
        outcomes = dict(observation.sample(observation.inputs(trials), parameters, rng))
        if "response" in outcomes:
            outcomes["response"] = rng.integers(observation.responses(trials), size=shape).astype(float)
        return attach_outcomes(observation, trials, outcomes)
    return trials
