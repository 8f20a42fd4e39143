"""Simulating a new design from a subject's posterior."""

from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.arrays import Array, split_draws
from trialwise.data.cells import format_values
from trialwise.data.trials import Trials
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.experimental_designs import convert_to_design
from trialwise.models.simulation import simulate_responses
from trialwise.models.simulation_table import build_simulation_table


def predict_design(
    fitted: BoundModel, latents: Latents, design: Trials, draw_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return `draw_count` simulations of one subject's `design`, numbered from 1 in the column "draw".

    `latents` are joint posterior draws of `fitted`. A path has its posterior value at the design's trial
    numbers, and follows its transition beyond the last fitted trial. Learners start afresh.
    """
    bound = _bind_with_fitted_coding(fitted, _recode_design(design, fitted))
    tables = []
    for indices in split_draws(draw_count, max(len(design), len(fitted.trials))):
        draws = latents.take_draws(indices)
        paths = {
            name: _extend_path(path, draws, fitted.trials["trial"], bound.trials["trial"], rng)
            for name, path in bound.latent_paths.items()
        }
        simulated = simulate_responses(bound, Latents(draws.statics, paths), rng, len(indices))
        tables.append(build_simulation_table(bound, simulated, indices + 1))
    table = pd.concat(tables, ignore_index=True).drop(columns=["draw", "model"], errors="ignore")
    return table.rename(columns={"subject": "draw"})


def _recode_design(design: Trials, bound: BoundModel) -> Trials:
    """Return `design` without outcomes, and with the response codes and time limits of `bound`."""
    fitted = bound.trials
    is_choice_coded = (getattr(bound.model.observation, "coding", None) or fitted.coding.kind) == "choice"
    required_roles = ["cue", "congruent", *(["stimulus"] if is_choice_coded else [])]
    if missing := [role for role in required_roles if role in fitted and role not in design]:
        raise InputError(
            f"The fit used `{missing[0]}`, and `design` has no column of that name. Add one, or pass "
            "`tw.read(...)` with the options of the fit."
        )
    frame = design.frame.assign(subject=fitted.subjects[0])
    levels = fitted.coding.levels
    if levels and design.coding.levels != levels:
        if unknown := [level for level in design.coding.levels if level not in levels]:
            raise InputError(
                f"`design` has the stimulus {unknown[0]!r}; the fit has {format_values(levels)}."
            )
        codes = {float(code): float(levels.index(level)) for code, level in enumerate(design.coding.levels)}
        frame = frame.assign(
            **{name: frame[name].map(codes) for name in ("stimulus", "choice") if name in frame}
        )
    deadline = design.coding.deadline or (None if "deadline" in design else fitted.coding.deadline)
    return convert_to_design(replace(design, frame=frame, coding=replace(fitted.coding, deadline=deadline)))


def _bind_with_fitted_coding(fitted: BoundModel, design: Trials) -> BoundModel:
    """Bind the model to `design` with the levels, centres, scales and knots of the fit."""
    state = fitted.model.design_state
    if state.is_legacy and fitted.design:
        raise InputError(
            "Release 0.1.0 did not store this fit's coding of covariates. Fit it again to predict."
        )
    if not state.shared:
        state = replace(state, shared={}, subjects=[fitted.trials], is_single_subject=True)
    bound = bind_model(fitted.model.with_design_state(state), design, fitted.time_scale)
    known = {*fitted.priors, *fitted.fixed_values, *fitted.latent_paths}
    if unknown := [name for name in (*bound.priors, *bound.latent_paths) if name not in known]:
        raise InputError(
            f"`design` needs {format_values(unknown)}, which the fit to subject {fitted.trials.subjects[0]} "
            "did not estimate. Use only levels that the subject had."
        )
    return bound


def _extend_path(
    path: LatentPath, draws: Latents, fitted_numbers: Array, numbers: Array, rng: np.random.Generator
) -> Array:
    """Return (draw, trial) values of `path`, which is bound to the design, at the trial `numbers`."""
    posterior = draws.latent_paths[path.name]
    values = posterior[:, np.maximum(np.searchsorted(fitted_numbers, numbers, side="right") - 1, 0)]
    first = np.searchsorted(numbers, fitted_numbers[-1], side="right")
    if first < len(numbers):
        rows = np.r_[first, first : len(numbers)]  # row 0 stands for the last fitted trial
        step_counts = path.step_counts[rows]
        if not first or numbers[first - 1] < fitted_numbers[-1]:
            step_counts[1] = min(step_counts[1], 1) * (numbers[first] - fitted_numbers[-1])
        future = replace(
            path,
            step_counts=step_counts,
            reset_probabilities=path.reset_probabilities[rows],
            context=None if path.context is None else path.context[rows],
        )
        values[:, first:] = future.sample(draws.statics, rng, len(values), posterior[:, -1])[:, 1:]
    return values
