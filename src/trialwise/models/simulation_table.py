"""Simulated subjects as a tidy table."""

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import Latents
from trialwise.models import simulation
from trialwise.models.binding import BoundModel

# Columns of a design that `read` would mistake for the simulated subject's.
_RESERVED_COLUMNS = {"subject", "subj_idx", "participant_id", "trial", "rt", "correct", "choice", "response"}
# Coded columns that are written under the name of their argument of `read`.
ROLE_COLUMNS = ("cue", "session", "congruent", "deadline")


def build_simulation_table(
    bound: BoundModel, simulated: simulation.Simulation, subjects: Array
) -> pd.DataFrame:
    """Return a row for each of `subjects` and trial: the design, the outcomes and the true parameters."""
    design = bound.trials
    rows = np.tile(np.arange(len(design)), len(subjects))
    columns = {"subject": subjects.repeat(len(design)), "trial": design["trial"][rows]}
    columns |= {
        name: column.array[rows]
        for name, column in design.table.items()
        if str(name).strip().lower() not in _RESERVED_COLUMNS
    }
    columns |= {name: design[name][rows] for name in ROLE_COLUMNS if name in design}
    if "stimulus" in design:
        labels = np.array([*design.coding.levels, None], dtype=object)
        columns["stimulus"] = labels[np.nan_to_num(design["stimulus"], nan=-1).astype(int)][rows]
    outcomes = bound.model.observation.format_outcome_columns(design, simulated.outcomes)
    true_values = {**simulated.parameters, **_evaluate_coefficients(bound, simulated)}
    columns |= {
        name: np.ravel(values) for name, values in {**true_values, **simulated.rewards, **outcomes}.items()
    }
    data_columns = [name for name in columns if name not in true_values]
    return pd.DataFrame(columns)[[*data_columns, *true_values]]


def _evaluate_coefficients(bound: BoundModel, simulated: simulation.Simulation) -> dict[str, Array]:
    """Return the (subject, trial) values of the coefficients that have trajectories, and of their states."""
    latents = Latents(simulated.statics, simulated.latent_paths)
    values = {
        name: simulated.components[name] if simulated.components else expression.evaluate(latents)
        for name, expression in bound.components.items()
        if name in bound.design_columns
    }
    if values:
        values |= {
            name: simulated.latent_paths[name].astype(int)
            for name, path in bound.latent_paths.items()
            if path.transition.is_discrete and name not in bound.trials.table
        }
    return {name: np.broadcast_to(value, simulated.lapse_mask.shape) for name, value in values.items()}
