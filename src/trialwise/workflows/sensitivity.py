"""`sensitivity`: how the posterior and the ranking of models change when the priors are scaled."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from trialwise.analysis.sensitivity.prior_scaling import PriorScaling, collect_priors, matches_prior_name
from trialwise.analysis.sensitivity.reweighting import (
    SensitivityEstimate,
    reweight_posterior,
    was_sampled_under_model_priors,
)
from trialwise.data.cells import format_values
from trialwise.engines.registry import get_refit_engine
from trialwise.errors import FailedFitWarning, InputError
from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner
from trialwise.fitting.task import FitTask
from trialwise.study.fit import Fit
from trialwise.study.sensitivity_result import Sensitivity
from trialwise.study.study import Study

MAX_SCALE_FACTOR = 100
_MAX_LISTED_NAMES = 30
_KEY_COLUMNS = ["subject", "model", "factor"]


def sensitivity(
    fits: Study | Fit,
    factors: float | Sequence[float] = (0.5, 2),
    parameters: str | Sequence[str] = (),
    *,
    starts: bool = False,
    refit: bool = False,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> Sensitivity:
    """Repeat a study, or one fit, with priors of other widths.

    Each fit's draws are reweighted. Where the importance weights collapse, the model is refitted.

    Parameters
    ----------
    fits : Study or Fit
        Unpooled fits.
    factors : float or sequence of float
        The multipliers of the priors' widths, from 0.01 to 100.
    parameters : str or sequence of str
        The priors to scale, such as "drift.sigma", or "sigma" for every step size. By default, all.
    starts : bool
        Also scale the priors of each path's first value and its value after a jump. Bounds never change.
    refit : bool
        Refit even where reweighting is accurate.
    jobs, scheduler, progress
        As for `fit`.

    Returns
    -------
    Sensitivity

    Warns
    -----
    FailedFitWarning
        If some factor has no result for some fit.
    """
    if not isinstance(fits, Study | Fit):
        raise InputError(
            f"`fits` must be a Study or a Fit, from tw.fit or tw.load; got {type(fits).__name__}."
        )
    patterns = (parameters,) if isinstance(parameters, str) else tuple(parameters)
    scalings = [PriorScaling(factor, patterns, starts) for factor in _validate_factors(factors)]
    builder = _SensitivityBuilder()
    for fit in _iterate_fits(fits):
        builder.add_priors(fit, scalings)
    builder.require_changed_priors(patterns)
    pending, cpu_seconds = [], 0.0
    for fit in _iterate_fits(fits):
        for scaling in _reweight_fit(fit, scalings, refit, builder):
            pending.append((fit.subject, fit.name, scaling))
            cpu_seconds += get_refit_engine(fit.engine).estimate_cpu_seconds(fit.bound)
    refits = (
        _ScaledRefit.from_fit(_get_fit(fits, subject, name), scaling) for subject, name, scaling in pending
    )
    with TaskRunner(jobs, scheduler, seconds=cpu_seconds, show_progress=progress) as runner:
        for scaled_refit, result in runner.map(_run_scaled_refit, refits, len(pending), "Refitting"):
            fit = _get_fit(fits, scaled_refit.subject, scaled_refit.model_name)
            if isinstance(result, TaskFailure):
                builder.add_failure(fit, scaled_refit.factor, result.message)
            else:
                builder.add_estimate(fit, scaled_refit.factor, result, "refitted")
    if builder.failure_messages:
        warnings.warn(
            f"Missing results: {len(builder.failure_messages)}. {builder.failure_messages[0]}",
            FailedFitWarning,
            stacklevel=2,
        )
    all_factors = [scaling.factor for scaling in scalings]
    if isinstance(fits, Fit):
        return builder.build_result([fits.subject], [fits.name], all_factors)
    return builder.build_result(fits.subjects, fits.models, all_factors)


def _iterate_fits(fits: Study | Fit) -> Iterator[Fit]:
    return iter([fits] if isinstance(fits, Fit) else fits)


def _get_fit(fits: Study | Fit, subject: str, model_name: str) -> Fit:
    return fits if isinstance(fits, Fit) else fits[subject, model_name]


def _validate_factors(factors: Any) -> list[float]:
    """Return the distinct factors and 1, in ascending order."""
    values = {
        float(factor) if isinstance(factor, Real) else math.nan
        for factor in np.atleast_1d(np.array(factors, dtype=object))
    }
    if values <= {1} or not all(1 / MAX_SCALE_FACTOR <= value <= MAX_SCALE_FACTOR for value in values):
        raise InputError(
            f"`factors` must be numbers from {1 / MAX_SCALE_FACTOR} to {MAX_SCALE_FACTOR} other than 1, "
            f"such as (0.5, 2); got {factors!r}."
        )
    return sorted({1.0, *values})


def _reweight_fit(
    fit: Fit, scalings: list[PriorScaling], always_refit: bool, builder: _SensitivityBuilder
) -> list[PriorScaling]:
    """Add the estimates that reweighting gives to `builder`, and return the scalings that need a refit."""
    if fit.record.has_evidence and not was_sampled_under_model_priors(fit.bound, fit.posterior.sample):
        raise InputError("A pooled fit takes its priors from the population. Pass study.unpooled instead.")
    unresolved = []
    for scaling in scalings:
        changes = scaling.compute_scaled_priors(fit.bound)
        estimate = None
        if not (always_refit and changes):
            estimate = reweight_posterior(fit.bound, fit.posterior, changes, fit.options.accuracy)
        if estimate is not None:
            builder.add_estimate(fit, scaling.factor, estimate, "reweighted" if changes else "unchanged")
        elif fit.record.has_evidence:
            unresolved.append(scaling)
        else:
            reason = f"The {fit.engine} engine supports only the priors of its training."
            builder.add_failure(fit, scaling.factor, reason)
    return unresolved


@dataclass(frozen=True)
class _ScaledRefit:
    subject: str
    model_name: str
    factor: float
    task: FitTask

    @staticmethod
    def from_fit(fit: Fit, scaling: PriorScaling) -> _ScaledRefit:
        task = FitTask.from_stored_fit(fit.model, fit.summary, fit.provenance, repr(scaling.factor))
        return _ScaledRefit(fit.subject, fit.name, scaling.factor, replace(task, adjust_priors=scaling.apply))


def _run_scaled_refit(refit: _ScaledRefit) -> SensitivityEstimate:
    return SensitivityEstimate.from_posterior(*refit.task.run())


class _SensitivityBuilder:
    """Accumulates table rows as estimates arrive, so that no path stays in memory."""

    def __init__(self) -> None:
        self.evidence_rows: list[tuple] = []
        self.parameter_rows: list[tuple] = []
        self.prior_rows: list[tuple] = []
        self.start_prior_names: set[str] = set()
        self.failure_messages: list[str] = []

    def add_priors(self, fit: Fit, scalings: list[PriorScaling]) -> None:
        priors = collect_priors(fit.bound)
        self.start_prior_names |= priors.keys() & {f"{name}.start" for name in fit.bound.latent_paths}
        for scaling in scalings:
            changes = scaling.compute_scaled_priors(fit.bound)
            self.prior_rows += [
                (fit.subject, fit.name, scaling.factor, name, repr(changes.get(name, prior)), name in changes)
                for name, prior in priors.items()
            ]

    def require_changed_priors(self, patterns: Sequence[str]) -> None:
        names = list(dict.fromkeys(name for *_, name, _, _ in self.prior_rows))
        for pattern in patterns:
            if not any(matches_prior_name(name, pattern) for name in names):
                raise InputError(
                    f"No model has a prior named {pattern!r}. "
                    f"Choose from {format_values(names, _MAX_LISTED_NAMES)}."
                )
        if not any(changed for *_, changed in self.prior_rows):
            raise InputError(
                "No prior would change. Pass other `parameters` or `factors`, "
                "or `starts=True` to scale the priors of the paths' first values."
            )

    def add_estimate(self, fit: Fit, factor: float, estimate: SensitivityEstimate, method: str) -> None:
        key = (fit.subject, fit.name, factor)
        self.evidence_rows.append(
            (*key, estimate.log_evidence, estimate.error, estimate.log_probability, method)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            for name, statistics in estimate.statics.items():
                original_mean, original_sd = fit.summary.parameters[name][:2]
                shift = np.divide(statistics[0] - original_mean, original_sd)
                self.parameter_rows.append((*key, name, "static", *statistics, shift))
            for name, path in estimate.paths.items():
                original = fit.summary.trajectories[name]
                shift = np.sqrt(np.nanmean((path - original.mean) ** 2) / np.nanmean(original.sd**2))
                statistics = [float(np.nanmean(path)), math.nan, math.nan, math.nan]
                self.parameter_rows.append((*key, name, "path", *statistics, shift))

    def add_failure(self, fit: Fit, factor: float, reason: str) -> None:
        self.failure_messages.append(
            f"Model {fit.name!r}, subject {fit.subject}, factor {factor:g}: {reason}"
        )

    def build_result(self, subjects: list[str], models: list[str], factors: list[float]) -> Sensitivity:
        index = pd.MultiIndex.from_product([subjects, models, factors], names=_KEY_COLUMNS)
        # "probability" holds unnormalised log probabilities until they are normalised over the models.
        evidence = pd.DataFrame(
            self.evidence_rows, columns=[*_KEY_COLUMNS, "log_evidence", "error", "probability", "method"]
        )
        evidence = evidence.set_index(_KEY_COLUMNS).reindex(index).fillna({"method": "missing"})
        log_probabilities = evidence["probability"].to_numpy(dtype=float).reshape(index.levshape)
        with np.errstate(invalid="ignore"):
            log_totals = np.logaddexp.reduce(log_probabilities, axis=1, keepdims=True)
            evidence["probability"] = np.exp(log_probabilities - log_totals).ravel()
        columns = [*_KEY_COLUMNS, "parameter", "kind", "mean", "sd", "q05", "q95", "shift"]
        parameters = pd.DataFrame(self.parameter_rows, columns=columns)
        positions = index.get_indexer(pd.MultiIndex.from_frame(parameters[_KEY_COLUMNS]))
        return Sensitivity(
            evidence.reset_index(),
            parameters.iloc[np.argsort(positions, kind="stable")].reset_index(drop=True),
            pd.DataFrame(self.prior_rows, columns=[*_KEY_COLUMNS, "parameter", "prior", "changed"]),
            frozenset(self.start_prior_names),
        )
