"""The posterior of random-effects model selection without the variational approximation.

Sequential Monte Carlo over subjects, with the frequencies integrated out: a particle holds the number of
subjects assigned to each model so far. Tied evidence leaves the weights equal, so it returns the prior.
"""

from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array

# Particles times subjects times models, which bounds the time to about a second until the minimum applies.
MAX_OPERATIONS = 20_000_000
MIN_PARTICLES = 200
MAX_PARTICLES = 20_000
# A Gibbs sweep follows each growth of the subjects by this factor, so all sweeps cost three passes.
SWEEP_GROWTH = 1.5


@dataclass(frozen=True)
class FrequencySample:
    """`frequencies` are equally weighted (model, draw); `attributions` are (model, subject)."""

    frequencies: Array
    attributions: Array
    log_evidence: float

    def compute_exceedance(self, family_codes: Array) -> Array:
        """The probability that each family is the most frequent, from each model's family index."""
        totals = np.zeros((family_codes.max() + 1, self.frequencies.shape[1]))
        np.add.at(totals, family_codes, self.frequencies)
        return np.bincount(totals.argmax(axis=0), minlength=len(totals)) / totals.shape[1]


def sample_frequencies(log_evidence: Array, prior: Array) -> FrequencySample:
    """Sample the frequencies, given (model, subject) log evidences and Dirichlet prior counts.

    The seed is fixed and the inputs are sorted, so the order of models and subjects does not matter.
    """
    max_log_evidence = log_evidence.max(axis=0)
    likelihood = np.exp(log_evidence - max_log_evidence)
    rng = np.random.default_rng(0)
    model_order = np.lexsort([likelihood.sum(axis=1).round(6), prior])
    subject_order = np.lexsort(likelihood[model_order].round(6))[rng.permutation(len(max_log_evidence))]
    frequencies, relative_log_evidence = _run_subject_smc(
        likelihood[np.ix_(model_order, subject_order)], prior[model_order], rng
    )
    frequencies = frequencies[np.argsort(model_order)]
    attributions = np.column_stack(
        [column * (frequencies @ (1 / (column @ frequencies))) for column in likelihood.T]
    )
    return FrequencySample(
        frequencies,
        attributions / frequencies.shape[1],
        relative_log_evidence + float(max_log_evidence.sum()),
    )


def _run_subject_smc(likelihood: Array, prior: Array, rng: np.random.Generator) -> tuple[Array, float]:
    """Draws of the frequencies, and the log evidence."""
    particle_count = int(np.clip(MAX_OPERATIONS // likelihood.size, MIN_PARTICLES, MAX_PARTICLES))
    particle_indices = np.arange(particle_count)
    prior_counts = np.repeat(prior[:, None], particle_count, axis=1)
    counts = prior_counts.copy()
    log_evidence = 0.0
    next_sweep = 2.0
    for index, column in enumerate(likelihood.T):
        cumulative = np.cumsum(column @ counts)
        log_evidence += float(np.log(cumulative[-1] / particle_count / (prior.sum() + index)))
        # Systematic resampling keeps every particle once where the weights are equal.
        positions = (particle_indices + rng.random()) * (cumulative[-1] / particle_count)
        counts = counts[:, np.searchsorted(cumulative, positions)]
        counts[_sample_model_indices(column[:, None] * counts, rng), particle_indices] += 1
        if index + 1 >= next_sweep:
            next_sweep = SWEEP_GROWTH * (index + 1)
            frequencies = rng.standard_gamma(counts)
            counts = prior_counts.copy()
            for earlier_column in likelihood.T[: index + 1]:
                counts[
                    _sample_model_indices(earlier_column[:, None] * frequencies, rng), particle_indices
                ] += 1
    frequencies = rng.standard_gamma(counts)
    return frequencies / frequencies.sum(axis=0), log_evidence


def _sample_model_indices(weights: Array, rng: np.random.Generator) -> Array:
    """One model for each column of (model, particle) weights."""
    cumulative = np.cumsum(weights, axis=0)
    return np.count_nonzero(cumulative[:-1] <= rng.random(weights.shape[1]) * cumulative[-1], axis=0)
