"""A check for posterior mass beyond the draws of the static parameters.

The approximation ignores the paths' bounds. Where a constant moves a path onto a bound, it can understate the
likelihood by many nats, so that no draw, and no filter of the correction, reaches that region.
"""

import logging
import math
from dataclasses import replace

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.gaussian.approximation import Approximation
from trialwise.engines.gaussian.filter_bank import FilterBank
from trialwise.inference.importance import ImportanceSample

logger = logging.getLogger(__name__)

# In posterior SDs. The sites follow a ridge in steps, and filters run where the draws are sparse.
OFFSET_STEP, MIN_FILTER_OFFSET, MAX_OFFSET = 1.0, 3.0, 10.0
SWEEPS_PER_STEP = 3
MAX_DROP = 3.0  # nats below the centre's log posterior, at which a scan ends
MIN_UNDERSTATEMENT = 1.0  # nats; a smaller one may be a filter's noise


def estimate_ridge_error(bank: FilterBank, sample: ImportanceSample, rng: np.random.Generator) -> float:
    """Return the nats that the evidence might gain beyond `sample`, along the ridge of any one constant."""
    bound = bank.approximation.model.bound
    settings = {name for path in bound.latent_paths.values() for name in path.settings.values()}
    indices = [index for index, name in enumerate(bound.priors) if name not in settings]
    if not indices or bank.approximation.has_fixed_sites:
        return 0.0
    centre = sample.weights @ sample.scores
    covariance = (sample.scores - centre).T * sample.weights @ (sample.scores - centre)
    ridges = covariance[indices] / np.sqrt(np.diag(covariance))[indices, None]
    baseline = _estimate_log_posteriors(bank, bank.approximation, centre, rng)
    log_mass = max(_scan_ridge(bank, centre, ridge, baseline, rng) for ridge in (*ridges, *-ridges))
    logger.info("The mass beyond the draws has a log ratio of %+.1f to that of the draws", log_mass)
    return float(np.logaddexp(0, log_mass))


def _scan_ridge(
    bank: FilterBank, centre: Array, ridge: Array, baseline: Array, rng: np.random.Generator
) -> float:
    """Return the highest log posterior at `centre` + offset * `ridge` that the approximation understates.

    It is relative to the `baseline` at `centre`, and -inf if there is no such point.
    """
    approximation, peak = bank.approximation, -math.inf
    for offset in np.arange(OFFSET_STEP, MAX_OFFSET, OFFSET_STEP):
        scores = centre + offset * ridge
        statics = approximation.model.bound.compute_statics(scores[None])
        approximation = approximation.refine(statics, SWEEPS_PER_STEP)
        if offset >= MIN_FILTER_OFFSET:
            exact, approximate = _estimate_log_posteriors(bank, approximation, scores, rng) - baseline
            if exact > approximate + MIN_UNDERSTATEMENT and math.isfinite(exact):
                peak = max(peak, exact)
            if not exact > -MAX_DROP:
                break
    return peak


def _estimate_log_posteriors(
    bank: FilterBank, refined: Approximation, scores: Array, rng: np.random.Generator
) -> Array:
    """Return the exact log posterior by a filter that `refined` twists, and the approximate one of `bank`."""
    exact = replace(bank, approximation=refined).run_filter(scores, 0, rng).terms.sum()
    approximate = bank.approximation.compute_pointwise_log_likelihood(scores[None]).sum()
    return np.array([exact, approximate]) - 0.5 * scores @ scores
