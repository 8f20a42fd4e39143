"""Combining the posteriors of independent likelihood blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialwise.inference.importance import ImportanceSample, count_predictive_draws, evaluate_draws
from trialwise.inference.target import Target
from trialwise.models.binding import BoundModel
from trialwise.priors import normal_log_density

# Diagnostics are stored as JSON, which has no infinity.
MAX_REPORTED_PARETO_K = 99.0


@dataclass(frozen=True)
class BlockPosterior:
    """The importance `sample` of the model `bound`, and its variational `free_energy` if it has one."""

    bound: BoundModel
    sample: ImportanceSample
    free_energy: float | None


def merge_block_samples(
    bound: BoundModel, target: Target, blocks: Sequence[BlockPosterior], rng: np.random.Generator
) -> ImportanceSample:
    """Return the joint sample of `bound`, whose likelihood `target` is the product of the `blocks`' ones.

    The variance of a product of weights grows with each block. Each block is therefore resampled first, and
    the joint posterior serves as the proposal.
    """
    draw_count = min(len(block.sample.scores) for block in blocks)
    column_indices = {name: index for index, name in enumerate(bound.priors)}
    scores = np.empty((draw_count, len(bound.priors)))
    log_likelihood = np.zeros(draw_count)
    for block in blocks:
        rows = block.sample.resample_indices(draw_count, rng)
        scores[:, [column_indices[name] for name in block.bound.priors]] = block.sample.scores[rows]
        log_likelihood += block.sample.log_likelihood[rows]
    log_evidence = sum(block.sample.log_evidence for block in blocks)
    log_proposal = normal_log_density(scores).sum(axis=1) + log_likelihood - log_evidence
    predictive_rows = slice(count_predictive_draws(target.trial_count))
    predictive = evaluate_draws(target, scores[predictive_rows], log_proposal[predictive_rows]).predictive
    return ImportanceSample(scores, log_proposal, log_likelihood, predictive)


def merge_block_diagnostics(blocks: Sequence[BlockPosterior]) -> dict[str, Any]:
    """Return the worst sampling diagnostics of `blocks`, and their errors added in quadrature."""
    samples = [block.sample for block in blocks]
    return {
        "effective_size": min(sample.effective_size for sample in samples),
        "pareto_k": min(max(sample.pareto_k for sample in samples), MAX_REPORTED_PARETO_K),
        "errors": {
            name: math.hypot(*(sample.error_components[name] for sample in samples))
            for name in samples[0].error_components
        },
    }
