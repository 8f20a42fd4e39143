"""The noise's factor of a variational posterior."""

import math
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.priors import Prior

# The nodes cover the prior between these normal scores, within these log ratios of the residuals' size.
PRIOR_SCORE_RANGE = (-9.0, 9.0)
MAX_LOG_RATIO_BELOW = 16
MAX_LOG_RATIO_ABOVE = 8
MIN_SD = 1e-300
# The spacing of the nodes, in posterior SDs of the log SD.
NODE_SPACING = 0.7
MIN_NODE_COUNT = 200
# Nodes whose log weight is further below the maximum are dropped.
MAX_LOG_WEIGHT_DROP = 45


@dataclass(frozen=True)
class NoisePosterior:
    """q(precision), as `weights` on the nodes `precisions`.

    Given n residuals whose expected squares sum to R, the best q is proportional to
    prior(precision) precision^(n/2) exp(-precision R / 2). That is a Gamma under a Gamma prior. A sum over
    nodes gives it to rounding error under that prior and any other. `log_normaliser` is the log of that sum.
    """

    precisions: Array
    weights: Array
    log_normaliser: float

    @property
    def mean_precision(self) -> float:
        return float(self.weights @ self.precisions)

    @property
    def mean_log_precision(self) -> float:
        return float(self.weights @ np.log(self.precisions))

    @property
    def gamma_parameters(self) -> tuple[float, float]:
        """The shape and rate of the Gamma with this mean and variance."""
        rate = self.mean_precision / float(self.weights @ np.square(self.precisions - self.mean_precision))
        return rate * self.mean_precision, rate


class NoisePrior:
    """The prior of the residuals' SD, on nodes that are fine enough for `residual_count` residuals."""

    def __init__(self, sd: Prior | float, residual_count: int, initial_sd: float) -> None:
        if isinstance(sd, Prior):
            # Vague priors are truncated far from `initial_sd`, an estimate of the residuals' SD.
            prior_range = np.log(np.maximum(sd.from_score(np.array(PRIOR_SCORE_RANGE)), MIN_SD))
            centre = np.clip(math.log(initial_sd), *prior_range)
            low, high = np.clip(prior_range, centre - MAX_LOG_RATIO_BELOW, centre + MAX_LOG_RATIO_ABOVE)
            node_count = max(
                math.ceil((high - low) * math.sqrt(2 * residual_count) / NODE_SPACING), MIN_NODE_COUNT
            )
            spacing = (high - low) / node_count
            self.log_sd = low + spacing * (np.arange(node_count) + 0.5)
            self.log_mass = sd.log_density(np.exp(self.log_sd)) + self.log_sd + math.log(spacing)
        else:
            self.log_sd = np.log([sd])
            self.log_mass = np.zeros(1)
        self.precisions = np.exp(-2 * self.log_sd)

    def compute_posterior(self, residual_count: float, square_sum: float) -> NoisePosterior:
        """Return q(precision) given `residual_count` residuals whose expected squares sum to `square_sum`."""
        log_weights = self.log_mass - residual_count * self.log_sd - 0.5 * square_sum * self.precisions
        max_log_weight = log_weights.max()
        is_kept = log_weights > max_log_weight - MAX_LOG_WEIGHT_DROP
        weights = np.exp(log_weights[is_kept] - max_log_weight)
        total = weights.sum()
        return NoisePosterior(self.precisions[is_kept], weights / total, max_log_weight + math.log(total))
