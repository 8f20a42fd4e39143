"""A fit, or a pooled study's hierarchy, as an xarray DataTree in ArviZ's layout."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from trialwise.analysis.leave_one_out import compute_scored_log_likelihood
from trialwise.arrays import Array, split_draws
from trialwise.data.trials import Trials
from trialwise.models.simulation import simulate_responses
from trialwise.seeding import derive_rng
from trialwise.storage import fit_file
from trialwise.storage.draw_encoding import DRAW_DIMENSIONS, escape_variable_name
from trialwise.storage.population_file import PopulationDraws
from trialwise.study.stored_fit import StoredFit

_CONSTANT_COLUMNS = ("row", "scored", "missed", "stimulus", "cue", "session")


def build_datatree(fit: StoredFit) -> xr.DataTree:
    """Return the groups that `Fit.to_datatree` describes."""
    trials = fit.summary.trials
    groups = fit_file.read_arviz_groups(fit.path)
    with fit_file.open_fit(fit.path) as file:
        paths = file.read_paths(lambda: fit.bound)
    for name, path in paths.items():
        variable_name = escape_variable_name(name)
        if variable_name not in groups["posterior"] and path.shape[1] > 1:
            groups["posterior"][variable_name] = (DRAW_DIMENSIONS, path[None])
    groups["constant_data"] = _build_constant_data(trials)
    groups = {name: group.assign_coords(trial=trials["trial"]) for name, group in groups.items()}
    if fit.has_density:
        outcome_name = str(next(iter(groups["observed_data"].data_vars)))
        groups["log_likelihood"] = _build_log_likelihood(fit, outcome_name)
    if not fit.is_inert and fit.model.observation.implements_method("sample"):
        groups["posterior_predictive"] = _build_posterior_predictive(fit)
    order = _group_repeated_draws(groups["posterior"])
    groups = {name: group.isel(draw=order, missing_dims="ignore") for name, group in groups.items()}
    return _assemble_datatree(groups, fit, {"subject": fit.subject, "log_evidence": fit.log_evidence})


def build_population_datatree(
    draws: PopulationDraws, fits: Sequence[StoredFit], log_evidence: float
) -> xr.DataTree:
    """Return the groups that `Study.to_datatree` describes. `fits` are the pooled subjects', in order."""
    variables = {name: values.to_numpy() for name, values in draws.quantities.items()}
    variables |= {f"{name}|subject": values for name, values in draws.subject_parameters.items()}
    posterior = xr.Dataset(
        {
            escape_variable_name(str(name)): (
                ("chain", "draw", "subject")[: values.ndim + 1],
                values.reshape(draws.chain_count, -1, *values.shape[1:]),
            )
            for name, values in variables.items()
        },
        {"subject": [fit.subject for fit in fits]},
    )
    observed = [fit_file.read_arviz_groups(fit.path)["observed_data"] for fit in fits]
    constants = [
        _build_constant_data(trials).assign(
            subject_index=("trial", np.full(len(trials), index)), trial_number=("trial", trials["trial"])
        )
        for index, trials in enumerate(fit.summary.trials for fit in fits)
    ]
    groups = {"posterior": posterior}
    for name, parts in {"observed_data": observed, "constant_data": constants}.items():
        stacked = xr.concat([part.drop_vars("trial", errors="ignore") for part in parts], "trial")
        groups[name] = stacked.rename_dims(trial="observation")
    return _assemble_datatree(groups, fits[0], {"log_evidence": log_evidence})


def _assemble_datatree(
    groups: Mapping[str, xr.Dataset], fit: StoredFit, attributes: Mapping[str, object]
) -> xr.DataTree:
    library = {"inference_library": "trialwise", "inference_library_version": fit.provenance.version}
    groups = {name: _add_draw_coordinates(group, library) for name, group in groups.items()}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs={"model": fit.name, **attributes}), **groups})


def _build_constant_data(trials: Trials) -> xr.Dataset:
    columns = {name: trials[name] for name in _CONSTANT_COLUMNS if name in trials}
    columns |= {escape_variable_name(name): trials.table[name].to_numpy() for name in trials.conditions}
    return xr.Dataset({name: ("trial", values) for name, values in columns.items()})


def _build_log_likelihood(fit: StoredFit, outcome_name: str) -> xr.Dataset:
    terms = compute_scored_log_likelihood(fit.bound, fit.latents, fit.draw_count)
    trial_numbers = fit.summary.trials["trial"][fit.bound.likelihood.scored]
    return xr.Dataset({outcome_name: (DRAW_DIMENSIONS, terms[None])}, {"trial": trial_numbers})


def _build_posterior_predictive(fit: StoredFit) -> xr.Dataset:
    """Simulate the outcomes once for each draw. Trials that were not scored are NaN."""
    rng = derive_rng(fit.provenance.seed, fit.subject, fit.name, "posterior predictive")
    latents, trials = fit.latents, fit.summary.trials
    batches = [
        simulate_responses(fit.bound, latents.take_draws(indices), rng, len(indices)).outcomes
        for indices in split_draws(fit.draw_count, len(trials))
    ]
    outcomes = {
        escape_variable_name(name): np.vstack([batch[name] for batch in batches]) for name in batches[0]
    }
    scored = fit.bound.likelihood.scored
    return xr.Dataset(
        {
            name: (DRAW_DIMENSIONS, np.where(scored, values, np.nan)[None])
            for name, values in outcomes.items()
        },
        {"trial": trials["trial"]},
    )


def _group_repeated_draws(posterior: xr.Dataset) -> Array:
    """Return an order in which draws with equal static parameters are adjacent.

    Resampling repeats draws. ArviZ finds the repeats as autocorrelation, and only then gives a true
    effective sample size.
    """
    statics = pd.DataFrame({name: values[0].data for name, values in posterior.items() if values.ndim == 2})
    if statics.empty:
        return np.arange(posterior.sizes.get("draw", 0))
    return np.argsort(statics.groupby(list(statics), sort=False).ngroup().to_numpy(), kind="stable")


def _add_draw_coordinates(group: xr.Dataset, attributes: Mapping[str, str]) -> xr.Dataset:
    coordinates = {name: np.arange(group.sizes[name]) for name in ("chain", "draw") if name in group.sizes}
    return group.assign_coords(coordinates).assign_attrs(attributes)
