"""Importance samples of the static parameters, and the error of the evidence that they give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.inference.target import Target, sum_terms
from trialwise.inference.weights import (
    compute_effective_sample_size,
    draw_systematic_indices,
    estimate_pareto_k,
)
from trialwise.priors import normal_log_density

# Per-trial likelihoods are kept for at most this many draws and (draw, trial) cells.
MAX_PREDICTIVE_DRAWS, MAX_PREDICTIVE_CELLS = 512, 2**24
# A tail's mean is infinite from a Pareto shape of 1. Bounded weights never have that shape for long.
MAX_PARETO_K = 0.85


@dataclass(frozen=True)
class ImportanceSample:
    """Draws of normal scores, with what it takes to weight them. The first draws are a sample of their own.

    Attributes
    ----------
    scores
        The (draw, static parameter) draws.
    log_proposal, log_likelihood
        The (draw,) log densities.
    predictive
        The (draw, trial) log likelihood of the first draws.
    replicate_error
        An error in nats that these draws cannot show, and that independent replicates did.
    """

    scores: Array
    log_proposal: Array
    log_likelihood: Array
    predictive: Array
    replicate_error: float = 0.0

    @cached_property
    def log_weights(self) -> Array:
        return normal_log_density(self.scores).sum(axis=1) + self.log_likelihood - self.log_proposal

    @cached_property
    def log_evidence(self) -> float:
        return float(np.logaddexp.reduce(self.log_weights) - math.log(len(self.scores)))

    @cached_property
    def weights(self) -> Array:
        return special.softmax(self.log_weights)

    @cached_property
    def effective_size(self) -> float:
        return compute_effective_sample_size(self.log_weights)

    @property
    def efficiency(self) -> float:
        """The effective fraction of the draws."""
        return self.effective_size / len(self.scores)

    @cached_property
    def pareto_k(self) -> float:
        return estimate_pareto_k(self.log_weights)

    @property
    def sampling_error(self) -> float:
        """The standard error of `log_evidence`, were the draws independent; stratified ones do better."""
        return math.sqrt(max(1 / self.effective_size - 1 / len(self.scores), 0))

    @property
    def tail_error(self) -> float:
        """The fraction of the evidence that weights above the largest one drawn would add.

        One such weight is expected. In a Pareto tail of shape k it exceeds the largest by k / (1 - k) of it.
        """
        if not math.isfinite(self.log_evidence):
            return math.inf
        shape = min(max(self.pareto_k, 0), MAX_PARETO_K)
        return float(self.weights.max() - 1 / len(self.scores)) * shape / (1 - shape)

    @property
    def error_components(self) -> dict[str, float]:
        """The parts of `error`, by source."""
        return {"sampling": self.sampling_error, "tail": self.tail_error, "replicates": self.replicate_error}

    @property
    def error(self) -> float:
        return math.hypot(*self.error_components.values())

    def resample_indices(self, count: int, rng: np.random.Generator) -> Array:
        """Return the indices of `count` equally weighted draws."""
        return rng.permutation(draw_systematic_indices(self.weights, count, rng))

    def append_draws(self, other: ImportanceSample) -> ImportanceSample:
        """Return this sample followed by `other`, which comes from the same proposal."""
        names = ("scores", "log_proposal", "log_likelihood", "predictive")
        arrays: dict = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        arrays["predictive"] = arrays["predictive"][: count_predictive_draws(self.predictive.shape[1])]
        return replace(self, **arrays)


def interleave_samples(samples: Sequence[ImportanceSample]) -> ImportanceSample:
    """Merge samples in proportion to their sizes, so that the first draws represent all of them."""
    ranks = np.concatenate([(np.arange(len(sample.scores)) + 0.5) / len(sample.scores) for sample in samples])
    order = np.argsort(ranks, kind="stable")
    scores, log_proposal, log_likelihood = (
        np.concatenate([getattr(sample, name) for sample in samples])[order]
        for name in ("scores", "log_proposal", "log_likelihood")
    )
    rows = [row for s in samples for row in (*s.predictive, *[None] * (len(s.scores) - len(s.predictive)))]
    kept_count = count_predictive_draws(samples[0].predictive.shape[1])
    return ImportanceSample(
        scores, log_proposal, log_likelihood, np.array([rows[k] for k in order[:kept_count]])
    )


def count_predictive_draws(trial_count: int) -> int:
    """Return the number of draws whose per-trial likelihoods are kept."""
    return min(MAX_PREDICTIVE_DRAWS, max(MAX_PREDICTIVE_CELLS // trial_count, 1))


def evaluate_draws(target: Target, scores: Array, log_proposal: Array) -> ImportanceSample:
    """Return the sample of these draws, whose proposal has the (draw,) log density `log_proposal`."""
    totals, predictive = [], []
    remaining = count_predictive_draws(target.trial_count)
    for terms in target.iterate_terms(scores):
        totals.append(sum_terms(terms))
        if remaining > 0:
            predictive.append(np.maximum(terms[:remaining], -1e38).astype(np.float32))
        remaining -= len(terms)
    return ImportanceSample(scores, log_proposal, np.concatenate(totals), np.concatenate(predictive))
