"""Ratios of normalising constants by bridge sampling (Meng and Wong, 1996)."""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from trialwise.arrays import Array
from trialwise.hierarchical.hamiltonian import ChainDraws, estimate_relative_variance
from trialwise.hierarchical.specification import Estimate

_MAX_LOG_RATIO = 1e12
_BRACKET_MARGIN = 50.0


def estimate_log_ratio(at_numerator_draws: Array, at_denominator_draws: Array) -> Estimate:
    """Return log(Z1 / Z2), from the (draw, chain) values of log(density 1 / density 2) at draws of each.

    The error is that of Frühwirth-Schnatter (2004). Without overlap it is about 1, whatever the value.
    """
    count_ratio = math.log(at_numerator_draws.size / at_denominator_draws.size)
    first, second = (
        np.clip(values, -_MAX_LOG_RATIO, _MAX_LOG_RATIO) + count_ratio
        for values in (at_numerator_draws, at_denominator_draws)
    )

    def compute_log_terms(log_ratio: float) -> tuple[Array, Array]:
        return special.log_expit(log_ratio - first), special.log_expit(second - log_ratio)

    def compute_imbalance(log_ratio: float) -> float:
        first_terms, second_terms = compute_log_terms(log_ratio)
        return float(special.logsumexp(first_terms) - special.logsumexp(second_terms))

    limits = [first.min(), np.median(first), second.max()]
    log_ratio = optimize.brentq(
        compute_imbalance, min(limits) - _BRACKET_MARGIN, max(limits) + _BRACKET_MARGIN, xtol=1e-4
    )
    log_terms = compute_log_terms(log_ratio)
    variance = sum(estimate_relative_variance(np.exp(terms - terms.max())) for terms in log_terms)
    # The terms sum to the expected number of draws in the overlap, which bounds the precision.
    overlap_variance = math.exp(min(-special.logsumexp(log_terms[0]), 50)) - 1 / first.size - 1 / second.size
    return Estimate(log_ratio, math.sqrt(max(variance, overlap_variance)))


def estimate_log_integral(
    compute_log_density: Callable[[Array], Array], draws: ChainDraws, rng: np.random.Generator
) -> Estimate:
    """Return the log integral of a density, given `draws` from it.

    Each half of the chains is bridged to a normal distribution that was fitted to the other half.
    """
    _, chain_count, dimension = draws.positions.shape
    if not dimension:
        return Estimate(float(draws.log_densities[0, 0]), 0.0)
    halves = [draws.take_draws(slice(None), slice(first, chain_count, 2)) for first in range(2)]
    at_posterior, at_proposal = [], []
    for fitted, evaluated in (halves, halves[::-1]):
        proposal = fitted.fit_gaussian()
        at_posterior.append(evaluated.log_densities - proposal.log_density(evaluated.positions))
        noise = rng.standard_normal((draws.log_densities.size, dimension))
        positions = proposal.mean + noise @ proposal.root.T
        at_proposal.append(compute_log_density(positions) - proposal.log_density(positions))
    return estimate_log_ratio(np.hstack(at_posterior), np.array(at_proposal).T)
