"""The likelihood of the static parameters, as the integrator sees it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialwise.arrays import Array, retain_heap_pages
from trialwise.models.binding import BoundModel
from trialwise.priors import Prior

# From (batch, static parameter) normal scores to the (batch, trial) log likelihood.
type PointwiseLogLikelihood = Callable[[Array], Array]

# A batch has about this many (draw, trial) cells, so that its temporary arrays stay in the cache.
BATCH_CELLS = 2**16
MAX_BATCH_SIZE = 256
# The `Target` settings for an observation model's density. Parts of that may be in single precision, which
# rounds the sum over trials to about 1e-4 nats.
DENSITY_STEPS: dict[str, Any] = {"difference_step": 2e-3, "max_relative_step": 5e-3}
SINGLE_PRECISION_OVERHEAD_CELLS = 2**13


@dataclass(frozen=True)
class Target:
    """A posterior over normal scores, whose prior is N(0, I).

    Attributes
    ----------
    pointwise
        The log likelihood of each trial, given the trials before it.
    priors
        The prior of each static parameter on its own scale, in the order of the scores.
    trial_count
        The number of columns that `pointwise` returns.
    difference_step
        The step of finite differences, in normal scores. It must exceed the rounding of `pointwise`.
    min_batch_size
        The minimum number of draws to pass to `pointwise` at once.
    max_relative_step
        A limit on `difference_step`, in conditional posterior SDs.
    call_overhead_cells
        The number of (draw, trial) cells that cost as much as calling `pointwise` at all.
    """

    compute_pointwise_log_likelihood: PointwiseLogLikelihood
    priors: Sequence[Prior]
    trial_count: int
    difference_step: float = 1e-5
    min_batch_size: int = 1
    max_relative_step: float = math.inf
    call_overhead_cells: int = 0

    @staticmethod
    def from_bound_model(bound: BoundModel, pointwise: PointwiseLogLikelihood, **settings: Any) -> Target:
        return Target(pointwise, list(bound.priors.values()), len(bound.trials), **settings)

    @property
    def dimension(self) -> int:
        return len(self.priors)

    def count_lookahead_steps(self, point_count: int) -> int:
        """Return how many steps of a search from `point_count` points to evaluate in one call."""
        return max(self.call_overhead_cells // (self.trial_count * point_count), 1)

    def iterate_terms(self, scores: Array) -> Iterator[Array]:
        """Yield the (draw, trial) log likelihood of consecutive batches of `scores`."""
        retain_heap_pages()
        batch_size = min(max(BATCH_CELLS // self.trial_count, self.min_batch_size), MAX_BATCH_SIZE)
        for first in range(0, len(scores), batch_size):
            yield self.compute_pointwise_log_likelihood(scores[first : first + batch_size])

    def compute_terms(self, scores: Array) -> Array:
        """Return the (draw, trial) log likelihood."""
        return np.concatenate(list(self.iterate_terms(scores)), dtype=float)

    def compute_log_posterior(self, scores: Array) -> Array:
        """Return the (draw,) log posterior up to a constant, and -inf where it is undefined."""
        log_likelihood = np.concatenate([sum_terms(terms) for terms in self.iterate_terms(scores)])
        return log_likelihood - 0.5 * np.square(scores).sum(axis=1)


def sum_terms(terms: Array) -> Array:
    """Return the (draw,) log likelihood from its (draw, trial) terms, and -inf where one is NaN."""
    totals = terms.sum(axis=1, dtype=float)
    return np.where(np.isnan(totals), -np.inf, totals)
