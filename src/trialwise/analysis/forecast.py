"""Forecasts of a subject's last trials, each from earlier trials alone.

The model is fitted to the trials before them, which also set the time scale, the clock, the response limit
and the scaling of covariates. A particle filter propagates that fit's joint draws. When their effective
sample size falls too low, the model is refitted to the trials so far.
"""

import logging
import math
from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.analysis.draw_summaries import compute_nan_mean, compute_nan_quantiles
from trialwise.analysis.forecast_particles import WeightedParticles
from trialwise.analysis.measures import (
    BINARY_MEASURES,
    compute_measures,
    compute_observed_measures,
    get_primary_measure_names,
)
from trialwise.data.trials import Trials
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.models.recording import annotate_from_prefix
from trialwise.models.simulation import TrialSampler
from trialwise.models.stepping import ParticleState, TrialHandler, TrialStepper, pad_paths, run_trials

logger = logging.getLogger(__name__)

FORECAST_COLUMNS = ("row", "trial", "log_density", "rt_median", "rt_q05", "rt_q95", "p_correct", "ahead")
QUANTILE_LEVELS = {"median": 0.5, "q05": 0.05, "q95": 0.95}
MIN_TRAINING_TRIALS = 10
PARTICLE_COUNT = 2**15
LOOKAHEAD_PARTICLE_COUNT = 2**13
OUTCOME_DRAW_COUNT = 2**12
# The error of a prefix fit's evidence hardly affects the forecasts, so a low accuracy suffices.
PREFIX_FIT_OPTIONS = InferenceOptions(accuracy=0.4, draws=500)
# Refit when the effective number of static draws falls below this fraction of its value after the last fit,
REFIT_EFFECTIVE_FRACTION = 0.25
# or when one trial leaves fewer effective particles than this.
MIN_EFFECTIVE_PARTICLES = 32


def validate_forecast_length(trials: Trials, count: int, ahead: int) -> None:
    """Raise `InputError` unless `MIN_TRAINING_TRIALS` trials precede the first forecast's origin."""
    max_count = len(trials) - MIN_TRAINING_TRIALS - (ahead - 1)
    if count > max_count:
        horizon = f", {ahead:,} steps ahead" if ahead > 1 else ""
        remedy = f"Forecast at most {max_count:,}" if max_count > 0 else "Forecast fewer steps ahead"
        raise InputError(
            f"Subject {trials.subjects[0]} has {len(trials):,} trials, too few to forecast the last {count:,}"
            f"{horizon}: at least {MIN_TRAINING_TRIALS} must come before them. "
            f"{remedy}, or exclude that subject with `where`."
        )


def forecast_trials(
    model: Model,
    trials: Trials,
    count: int,
    rng: np.random.Generator,
    *,
    ahead: int = 1,
    time_scale: float | None = None,
    engine: str = "auto",
) -> pd.DataFrame:
    """Forecast the last trials of one subject.

    Parameters
    ----------
    model, trials
        The model, and one subject's trials.
    count
        The number of trials to forecast.
    rng
        The random number generator.
    ahead
        Each trial is forecast from the trials up to `ahead` before it.
    time_scale
        The priors' time scale in seconds; by default the median response time before the forecasts.
    engine
        The engine that fits the earlier trials.

    Returns
    -------
    pandas.DataFrame
        One row for each trial, with `FORECAST_COLUMNS`, summaries of the model's other measures, their
        observed values, and "pit", the probability integral transform of the primary measure.
    """
    validate_forecast_length(trials, count, ahead)
    stop = len(trials) - (ahead - 1)
    prefix_length = stop - count
    trials = annotate_from_prefix(trials, prefix_length)
    trials = replace(trials, frame=trials.frame.assign(held_out=np.arange(len(trials)) >= prefix_length))
    time_scale = bind_model(model, trials.take(np.arange(prefix_length)), time_scale).time_scale
    bound = bind_model(model, trials, time_scale)
    if ahead > 1:
        _require_multistep_support(bound)
    stepper = TrialStepper(bound, list(bound.learners.values()))
    forecaster = _Forecaster(stepper, ahead, stop, engine, rng)
    run_trials(stepper, forecaster, forecaster.initialize(prefix_length), stop, rng)
    table = pd.DataFrame(forecaster.rows)
    table = table.assign(row=trials["row"][-count:], trial=trials["trial"][-count:], ahead=ahead)
    table["log_density"] = table["log_density"].where(bound.likelihood.scored[-count:])
    return table.reindex(columns=list(dict.fromkeys([*FORECAST_COLUMNS, *table.columns])))


class _Forecaster(TrialHandler):
    """Appends a forecast to `rows` for each predicted trial, and then conditions on that trial."""

    _particles: WeightedParticles
    _log_evidence: float  # of the trials so far
    _log_density: float  # of the last trial, given the earlier ones
    _min_static_effective_size: float

    def __init__(
        self, stepper: TrialStepper, ahead: int, stop: int, engine: str, rng: np.random.Generator
    ) -> None:
        self._stepper = stepper
        self._ahead = ahead
        self._stop = stop
        self._engine = engine
        self._rng = rng
        self._sampler = TrialSampler(stepper, rng)
        self._observed_measures = compute_observed_measures(stepper.bound)
        self.rows: list[dict[str, float]] = []

    def initialize(self, prefix_length: int) -> ParticleState:
        self._refit(prefix_length)
        return self._resample_for_next_trial()

    def observe_trial(self, state: ParticleState) -> None:
        predicted = WeightedParticles(state, self._particles.weights)
        target = predicted if self._ahead == 1 else self._predict_ahead(predicted)
        row = self._summarize_prediction(target)
        self._particles, self._log_density = predicted.condition_on_trial(self._stepper)
        if self._ahead > 1:
            row["log_density"] = target.condition_on_trial(self._stepper)[1]
        self.rows.append(row)

    def finish_trial(self, state: ParticleState) -> ParticleState:
        particles = self._particles = WeightedParticles(state, self._particles.weights)
        prefix_length = state.trial_index + 1
        is_last = prefix_length == self._stop
        min_effective_size = min(MIN_EFFECTIVE_PARTICLES, state.particle_count / 2)
        is_degenerate = self._log_density == -math.inf or particles.effective_size < min_effective_size
        is_depleted = particles.static_effective_size < self._min_static_effective_size
        previous_log_evidence = self._log_evidence
        if is_degenerate or (is_depleted and not is_last):
            logger.info(
                "Refitting to %d trials, with %.1f effective particles and %.1f effective static draws",
                prefix_length,
                particles.effective_size,
                particles.static_effective_size,
            )
            self._refit(prefix_length)
        else:
            self._log_evidence += self._log_density
        if self._ahead == 1:
            # Far in the tail, the ratio of two evidences is a better estimate than the particles' average.
            log_ratio = self._log_evidence - previous_log_evidence
            self.rows[-1]["log_density"] = log_ratio if is_degenerate else self._log_density
        return state if is_last else self._resample_for_next_trial()

    def _refit(self, prefix_length: int) -> None:
        self._particles, self._log_evidence = _fit_prefix(
            self._stepper, prefix_length, self._engine, self._rng
        )
        self._min_static_effective_size = REFIT_EFFECTIVE_FRACTION * self._particles.static_effective_size

    def _resample_for_next_trial(self) -> ParticleState:
        if self._stepper.bound.latent_paths:
            self._particles = self._particles.resample(PARTICLE_COUNT, self._rng)
        return self._particles.state

    def _predict_ahead(self, predicted: WeightedParticles) -> WeightedParticles:
        """Predict the trial `ahead` - 1 after the predicted one, with the trials before it simulated."""
        target_index = predicted.state.trial_index + self._ahead - 1
        branch = predicted.resample(LOOKAHEAD_PARTICLE_COUNT, self._rng)
        state = self._stepper.update(branch.state, self._sampler.observe_trial(branch.state))
        state = run_trials(self._stepper, self._sampler, state, target_index, self._rng)
        return WeightedParticles(self._stepper.predict(state, self._rng), branch.weights)

    def _summarize_prediction(self, predicted: WeightedParticles) -> dict[str, float]:
        trial_index = predicted.state.trial_index
        outcomes = self._sampler.sample_trial(
            predicted.resample(OUTCOME_DRAW_COUNT, self._rng).state
        ).outcomes
        # An unscored trial has a forecast too, provided that its covariates are known.
        window = slice(trial_index, trial_index + 1)
        measures = compute_measures(self._stepper.bound, outcomes, window, include_unscored=True)
        row = {}
        for name, values in measures.items():
            if name in BINARY_MEASURES:
                row[f"p_{name}"] = float(compute_nan_mean(values[:, 0]))
            else:
                quantiles = compute_nan_quantiles(values.T, tuple(QUANTILE_LEVELS.values()))[0]
                row |= {f"{name}_{key}": value for key, value in zip(QUANTILE_LEVELS, quantiles, strict=True)}
            row[f"{name}_observed"] = self._observed_measures[name][0, trial_index]
        primary_name = next(filter(None, get_primary_measure_names(measures)))
        signs = np.sign(row[f"{primary_name}_observed"] - measures[primary_name][:, 0])
        # Ties, as between responses, are broken at random, which keeps the transform uniform.
        row["pit"] = float(compute_nan_mean((signs + 1) / 2 + (signs == 0) * (self._rng.random() - 0.5)))
        return row


def _fit_prefix(
    stepper: TrialStepper, prefix_length: int, engine: str, rng: np.random.Generator
) -> tuple[WeightedParticles, float]:
    """Return the particles given the first `prefix_length` trials, and those trials' log evidence."""
    full = stepper.bound
    prefix = bind_model(full.model, full.trials.take(np.arange(prefix_length)), full.time_scale)
    for name in (*full.priors, *full.latent_paths):
        if name not in prefix.priors and name not in prefix.latent_paths:
            raise InputError(
                f"Only the trials to be forecast have {name}, so the earlier ones cannot inform it. "
                "Forecast fewer trials, or describe that parameter without it."
            )
    posterior = run_inference(prefix, PREFIX_FIT_OPTIONS, rng, engine)
    if prefix.latent_paths:
        statics = posterior.statics
        weights = np.ones(len(posterior.get_latent_path(next(iter(prefix.latent_paths)))))
    else:
        has_weight = posterior.sample.weights > 0
        statics = {name: values[has_weight] for name, values in posterior.sample.values.items()}
        weights = posterior.sample.weights[has_weight]
    fixed_statics = {name: np.full(len(weights), value) for name, value in prefix.fixed_values.items()}
    paths = {name: posterior.get_latent_path(name).astype(float) for name in prefix.latent_paths}
    latents = Latents(fixed_statics | statics, paths)
    _require_no_lookahead(prefix, full, latents.take_draws(np.arange(2)))
    return WeightedParticles.from_posterior(stepper, latents, weights, prefix_length), posterior.log_evidence


def _require_no_lookahead(prefix: BoundModel, full: BoundModel, latents: Latents) -> None:
    """Verify that later trials change no earlier parameter. A user-defined term may read whole columns."""
    padded = Latents(latents.statics, pad_paths(latents.latent_paths, len(full.trials)))
    full_parameters = full.evaluate_parameters(padded)
    for name, values in prefix.evaluate_parameters(latents).items():
        if not np.allclose(values, full_parameters[name][:, : len(prefix.trials)], equal_nan=True):
            raise InputError(
                f"The model's {name} on earlier trials depends on later ones, as when a column is scaled "
                "over all trials. It cannot forecast; compute that column before fitting."
            )


def _require_multistep_support(bound: BoundModel) -> None:
    if any(column.max_lag > 0 for column in bound.design_columns.values()):
        raise InputError(
            "A model with lag() reads the preceding trials, so it forecasts only one step ahead."
        )
    if len(bound.trials.rewards) == 1 and any(learner.feedback for learner in bound.learners.values()):
        raise InputError(
            "To forecast several steps ahead, a learner needs the reward of every possible response. "
            "Give one `reward` column for each response, or forecast one step ahead."
        )
