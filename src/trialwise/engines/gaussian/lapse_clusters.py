"""A check for a mode of the paths that the Gaussian approximation cannot reach.

The likelihood of a lapse does not depend on the paths, so it does not attract them. A run of fast guesses can
therefore stay a run of lapses, although a path that dips there would explain it far better.
"""

import math

import numpy as np

from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.gaussian.approximation import Approximation

CLUSTER_LAPSE_RATE = 0.5  # the alternative to the model's rate, within a cluster
# A cluster's log likelihood ratio counts once it exceeds the log number of trials by this many nats.
CHANCE_MARGIN = 5.0


def estimate_cluster_error(approximation: Approximation) -> float:
    """Return the nats that paths might gain on the densest cluster of lapses; 0 if chance explains it."""
    bound, statics = approximation.model.bound, approximation.statics
    rate = float(statics["lapse"][0])
    if not 0 < rate < CLUSTER_LAPSE_RATE:
        return 0.0
    means = np.clip(approximation.path_means, *approximation.model.predictors.bounds)
    latents = Latents(statics, dict(zip(bound.latent_paths, means.T[:, None], strict=True)))
    lapses = bound.likelihood.compute_lapse_probability(bound.evaluate_parameters(latents), statics)
    lapses = lapses[0, bound.likelihood.observed]
    log_ratios = lapses * math.log(CLUSTER_LAPSE_RATE / rate)
    log_ratios += (1 - lapses) * math.log((1 - CLUSTER_LAPSE_RATE) / (1 - rate))
    cumulative = np.concatenate([[0], np.cumsum(log_ratios)])
    max_log_ratio = float((cumulative - np.minimum.accumulate(cumulative)).max())
    return max(max_log_ratio - math.log(len(lapses)) - CHANCE_MARGIN, 0.0)
