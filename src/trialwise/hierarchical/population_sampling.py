"""Long chains on a population whose sites are final, and their correction for the exact likelihoods."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.hierarchical.bridge_sampling import estimate_log_integral
from trialwise.hierarchical.expectation_propagation import SiteApproximation
from trialwise.hierarchical.hamiltonian import (
    CHAIN_COUNT,
    compute_effective_sizes,
    estimate_relative_variance,
)
from trialwise.hierarchical.linear_mixed_model import PopulationDraws
from trialwise.hierarchical.specification import Estimate

# The chains grow until this fraction of the requested draws is effective, up to a factor.
MIN_EFFECTIVE_FRACTION = 0.6
MAX_THINNING = 8


@dataclass(frozen=True, eq=False)
class PopulationCorrection:
    """The comparison of all subjects' likelihoods with their sites, in draws of the population.

    Attributes
    ----------
    log_weights : ndarray of shape (chain * draw,)
        The importance weights of the populations.
    influences : ndarray
        As in `SiteCorrection`, for the draws of all subjects.
    coverage : float
        As in `SiteCorrection`, averaged over subjects.
    """

    log_weights: Array
    influences: Array
    coverage: float

    @staticmethod
    def from_populations(
        approximation: SiteApproximation, populations: PopulationDraws
    ) -> PopulationCorrection:
        log_weights, influences, coverages = np.zeros(len(populations.effects)), [], []
        for subject, context in zip(
            approximation.iterate_subjects(populations), approximation.contexts, strict=True
        ):
            correction = subject.compute_correction(context)
            log_weights += correction.log_ratios
            influences.append(correction.influences)
            coverages.append(correction.coverage)
        return PopulationCorrection(log_weights, np.concatenate(influences), float(np.mean(coverages)))

    @property
    def log_mean_weight(self) -> Estimate:
        """Its error is that of the populations' draws, without that of the subjects'."""
        return estimate_log_mean(split_chains(self.log_weights))

    @property
    def truncated_weights(self) -> Array:
        """The normalised weights, capped so that one noisy weight cannot dominate (Ionides, 2008)."""
        weights = np.minimum(special.softmax(self.log_weights), len(self.log_weights) ** -0.5)
        return weights / weights.sum()


class PopulationSample:
    """At least `draw_count` draws of the population of `approximation`.

    Attributes
    ----------
    draws : ChainDraws
        All iterations of the chains.
    positions : ndarray of shape (chain * draw, dimension)
        The thinned draws of the hyperparameters.
    populations : PopulationDraws
        With a draw of the effects for each of them.
    correction : PopulationCorrection
    """

    def __init__(self, approximation: SiteApproximation, draw_count: int) -> None:
        self.approximation = approximation
        mixed_model, sampler, rng = approximation.mixed_model, approximation.sampler, approximation.rng
        density = mixed_model.compute_log_density_and_gradient
        iteration_count = max(math.ceil(draw_count / CHAIN_COUNT), 4)
        self.draws = sampler.draw_chains(density, iteration_count, rng)
        thinning = 1
        while thinning < MAX_THINNING:
            effective_size = compute_effective_sizes(self.draws.positions).min(initial=math.inf)
            if effective_size >= MIN_EFFECTIVE_FRACTION * draw_count:
                break
            self.draws = self.draws.append_draws(sampler.draw_chains(density, iteration_count, rng))
            thinning += 1
        self.positions = self.draws.take_draws(slice(None, None, thinning)).flat_positions
        self.populations = mixed_model.draw_populations(self.positions, rng)
        self.correction = PopulationCorrection.from_populations(approximation, self.populations)

    @cached_property
    def site_log_evidence(self) -> Estimate:
        """The log evidence if the sites were the likelihoods."""
        approximation = self.approximation
        return estimate_log_integral(
            approximation.mixed_model.compute_log_density, self.draws, approximation.rng
        )

    @property
    def log_evidence(self) -> Estimate:
        estimate = self.site_log_evidence.add(self.correction.log_mean_weight)
        batches = [subject.last_batch for subject in self.approximation.subjects]
        engine_errors = [sum(batch.bias for batch in batches), *(batch.error for batch in batches)]
        return estimate.add_errors(float(np.linalg.norm(self.correction.influences)), *engine_errors)


def estimate_log_mean(log_values: Array) -> Estimate:
    """Return the log of the mean of exp(`log_values`), which have the shape (draw, chain)."""
    values = np.exp(log_values - log_values.max())
    return Estimate(
        float(log_values.max() + np.log(values.mean())), math.sqrt(estimate_relative_variance(values))
    )


def split_chains(values: Array) -> Array:
    """Reshape the first axis of `values` from (chain * draw) to (draw, chain)."""
    return values.reshape(CHAIN_COUNT, -1, *values.shape[1:]).swapaxes(0, 1)
