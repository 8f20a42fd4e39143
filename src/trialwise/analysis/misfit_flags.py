"""The flag for a fit that misses many of its posterior predictive checks."""

from contextlib import suppress

import numpy as np

from trialwise.analysis.draw_summaries import QuantityDraws, compute_nan_mean
from trialwise.analysis.measures import compute_measures, compute_observed_measures
from trialwise.analysis.predictive import Replicates, stack_batches
from trialwise.arrays import split_draws
from trialwise.dynamics.core.expressions import Latents
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.simulation import sample_outcomes
from trialwise.results.flags import Flag
from trialwise.results.posterior import Posterior

REPLICATE_COUNT = 40
# A statistic is missed outside the central 90% of a normal fitted to the replicates. The statistics are
# correlated, so a true model sometimes misses many of them narrowly; one miss must also be extreme.
MISS_Z_SCORE = 1.645
EXTREME_Z_SCORE = 3.5
MAX_MISSED_FRACTION = 0.25


def find_misfit_flags(bound: BoundModel, posterior: Posterior, rng: np.random.Generator) -> list[Flag]:
    """Compare the statistics of `check_conditions` and `check_quantile_probability` with replicates."""
    if not (posterior.paths and bound.model.observation.implements_method("sample")):
        return []
    fixed_values = {name: np.array([value]) for name, value in bound.fixed_values.items()}
    paths = {
        name: posterior.get_latent_path(name)[:REPLICATE_COUNT].astype(float) for name in bound.latent_paths
    }
    latents = Latents(fixed_values | posterior.statics, paths)
    statistics = stack_batches(
        _compute_statistics(_draw_replicates(bound, latents.take_draws(indices), len(indices), rng))
        for indices in split_draws(REPLICATE_COUNT, len(bound.trials))
    )
    checks = [check for check in statistics.values() if len(check.keys)]
    if not checks:
        return []
    simulated = np.hstack([check.values for check in checks])
    observed = np.hstack([check.observed for check in checks if check.observed is not None])[0]
    mean = compute_nan_mean(simulated, 0)
    sd = np.sqrt(compute_nan_mean(np.square(simulated - mean), 0))
    z_scores = np.abs(observed - mean)[sd > 0] / sd[sd > 0]
    missed_count = np.count_nonzero(z_scores > MISS_Z_SCORE)
    if missed_count <= MAX_MISSED_FRACTION * len(z_scores) or z_scores.max() < EXTREME_Z_SCORE:
        return []
    detail = (
        f"Simulations from the fit miss {missed_count} of {len(z_scores)} statistics of the data, "
        f"one by {z_scores.max():.1f} SDs."
    )
    return [Flag("misfit", "", detail)]


def _compute_statistics(replicates: Replicates) -> dict[str, QuantityDraws]:
    statistics = {"conditions": replicates.compute_condition_statistics()}
    with suppress(InputError):  # it needs both times and responses
        statistics["quantile_probability"] = replicates.compute_quantile_probability()
    return statistics


def _draw_replicates(
    bound: BoundModel, latents: Latents, draw_count: int, rng: np.random.Generator
) -> Replicates:
    """Simulate each trial given its recorded history, which avoids a learner's loop over trials."""
    shape = draw_count, len(bound.trials)
    parameters = {
        name: np.broadcast_to(value, shape) for name, value in bound.evaluate_parameters(latents).items()
    }
    inputs = bound.model.observation.inputs(bound.trials)
    simulated = compute_measures(bound, sample_outcomes(bound, inputs, parameters, latents, rng)[0])
    stacked = {
        name: np.vstack([data, simulated[name]]) for name, data in compute_observed_measures(bound).items()
    }
    return Replicates(bound.trials, stacked)
