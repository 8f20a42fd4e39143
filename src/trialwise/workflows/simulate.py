"""`simulate`: from a model to a table of trials, with the true parameter values."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise._arguments import validate_integer, validate_time_scale
from trialwise.arrays import Array
from trialwise.data import limits
from trialwise.data.cells import format_values
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models import simulation
from trialwise.models.binding import DEFAULT_TIME_SCALE, BoundModel, bind_model
from trialwise.models.formulas import with_formulas
from trialwise.models.model import Model
from trialwise.models.resolution import resolve_models
from trialwise.models.simulation_table import ROLE_COLUMNS, build_simulation_table
from trialwise.workflows.designs import resolve_designs


def simulate(
    model: Model | str,
    subjects: int | None = None,
    trials: int | None = None,
    *,
    design: Trials | Any = None,
    formulas: str | Sequence[str] = (),
    values: Mapping[str, float] | None = None,
    time_scale: float = DEFAULT_TIME_SCALE,
    as_published: bool = False,
    seed: int | None = None,
) -> pd.DataFrame:
    """Draw subjects from a model's prior. `read` and `fit` accept the table unchanged.

    Parameters
    ----------
    model : Model or str
        A model, a preset's name or "file.py:name".
    subjects : int, optional
        By default one, or as many as `design` has. They cycle through the design's subjects.
    trials : int, optional
        The number of trials of each subject; by default as many as `design` has.
    design : Trials, path, DataFrame or str, optional
        The experiment's columns, or one of the built-in designs "plain", "sequence", "cue-outcome", "bandit"
        and "conflict". By default, the first of those that has the columns that `model` needs.
    formulas : str or sequence of str
        Regressions to add to the model, as for `fit`.
    values : mapping of str to float, optional
        Static parameters to hold fixed, as in {"drift.sigma": 0.05, "nondecision": 0.3}.
    time_scale : float
        The typical response time that default priors scale with, in seconds.
    as_published : bool
        Use a preset exactly as its paper defines it.
    seed : int, optional
        By default a new one on every call.

    Returns
    -------
    pandas.DataFrame
        One row for each trial: subject, trial, the design's columns, the outcomes, and each parameter's true
        value. `attrs["statics"]` has the true static parameters, by name and subject; `attrs["columns"]` the
        arguments that `read` needs, if any; and `attrs["seed"]` the seed that was used.
    """
    (base_model,) = resolve_models([model], as_published).values()
    resolved_model = with_formulas(base_model, formulas)
    seed = draw_seed() if seed is None else validate_integer("seed", seed, 0, 2**64)
    rng = np.random.default_rng(seed)
    designs = resolve_designs([resolved_model], design, trials, rng)
    subject_count = (
        len(designs) if subjects is None else validate_integer("subjects", subjects, 1, limits.MAX_SUBJECTS)
    )
    if subject_count * max(map(len, designs)) > limits.MAX_ROWS:
        raise InputError(
            f"The table would exceed {limits.MAX_ROWS:,} rows. Request fewer `subjects` or `trials`."
        )
    tables, statics = [], []
    for design_index, subject_design in enumerate(designs[:subject_count]):
        subject_numbers = np.arange(design_index, subject_count, len(designs)) + 1
        bound, fixed_statics = _bind_with_fixed_values(
            resolved_model, subject_design, validate_time_scale(time_scale), values or {}
        )
        simulated = simulation.simulate_from_prior(bound, rng, len(subject_numbers), fixed_statics)
        tables.append(build_simulation_table(bound, simulated, subject_numbers))
        statics.append(pd.DataFrame(dict(simulated.statics), subject_numbers))
    table = pd.concat(tables).sort_values("subject", kind="stable", ignore_index=True)
    table.attrs["statics"] = _UncopiedDict(pd.concat(statics).sort_index().to_dict())
    table.attrs["columns"] = _get_read_arguments(designs[0], table)
    table.attrs["seed"] = seed
    return table


def draw_seed() -> int:
    """Return a seed from system entropy. It fits a signed 32-bit integer, so R can store it."""
    return secrets.randbits(31)


class _UncopiedDict(dict):
    """A dict that `deepcopy` shares: pandas deep-copies `attrs` in every operation, which is slow."""

    def __deepcopy__(self, memo: object) -> _UncopiedDict:
        return self


def _get_read_arguments(design: Trials, table: pd.DataFrame) -> dict[str, Any]:
    """Return the arguments of `read` for the columns whose roles it cannot infer from their names."""
    arguments: dict[str, Any] = {name: [name] for name in ROLE_COLUMNS if name in design}
    arguments |= {"option": list(design.options), "reward": list(design.rewards)}
    if design["trial"][-1] != len(design):
        arguments["trial"] = ["trial"]
    levels = design.coding.levels
    if design.coding.go_nogo:
        arguments["go_nogo"] = True
    elif len(levels) == 2 and levels != ("0", "1") and {"choice", "stimulus"} & set(table):
        arguments["upper"] = [levels[1]]
    if design.coding.deadline is not None:
        arguments["deadline"] = [f"{design.coding.deadline:g}"]
    if design.coding.truncation:
        arguments["truncate"] = ["{:g},{:g}".format(*design.coding.truncation)]
    return {name: values for name, values in arguments.items() if values}


def _bind_with_fixed_values(
    model: Model, design: Trials, time_scale: float | None, values: Mapping[str, float]
) -> tuple[BoundModel, dict[str, Array]]:
    """A value for one of the observation model's parameters replaces its whole specification."""
    bound = bind_model(model, design, time_scale)
    if constants := {name: value for name, value in values.items() if name in (*bound.declarations, "lapse")}:
        bound = bind_model(model.replace(**constants), design, time_scale)
    ranges = dict.fromkeys(bound.fixed_values, (-np.inf, np.inf)) | {
        name: prior.support for name, prior in bound.priors.items()
    }
    for path in bound.latent_paths.values():
        ranges |= {
            path.settings[setting]: interval
            for setting, interval in path.transition.limits.items()
            if setting in path.settings
        }
    fixed_statics = {name: value for name, value in values.items() if name not in constants}
    for name, value in fixed_statics.items():
        if name not in ranges:
            names = format_values(list(dict.fromkeys([*bound.declarations, *ranges])), 40)
            raise InputError(f"The model has no parameter {name!r} to set. It has {names}.")
        low, high = ranges[name]
        if not (np.isfinite(value) and low <= value <= high):
            raise InputError(f"{name} cannot be {value}. Give a number from {low:g} to {high:g}.")
    return bound, {name: np.array([float(value)]) for name, value in fixed_statics.items()}
