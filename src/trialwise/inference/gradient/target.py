"""A likelihood with its gradient, and the symmetry of its posterior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from trialwise.arrays import Array

# A diverging trajectory is stopped at this many prior SDs.
MAX_SCORE = 1e3


class Symmetry(Protocol):
    """A finite group of maps of the scores, which preserve both the prior N(0, I) and the likelihood."""

    @property
    def size(self) -> int:
        """The number of maps."""

    def compute_copies(self, scores: Array) -> Array:
        """Return the (draw, map, parameter) images of `scores`. The first map is the identity."""

    def apply_maps(self, scores: Array, maps: Array) -> Array:
        """Return the image of each row of `scores` under the map whose index is in `maps`."""


class Particles(NamedTuple):
    """(particle, parameter) `scores`, with the `log_likelihood` and its `gradient` there."""

    scores: Array
    log_likelihood: Array
    gradient: Array

    @property
    def log_posterior(self) -> Array:
        """The log posterior density, up to a constant."""
        return self.log_likelihood - 0.5 * np.square(self.scores).sum(axis=1)

    @property
    def posterior_gradient(self) -> Array:
        return self.gradient - self.scores

    def take_rows(self, rows: Array) -> Particles:
        return Particles(*(values[rows] for values in self))

    @staticmethod
    def concatenate(parts: list[Particles]) -> Particles:
        return Particles(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class GradientTarget:
    """A posterior over normal scores, whose prior is N(0, I).

    Attributes
    ----------
    compute_gradient
        Maps (draw, parameter) scores to the (draw,) log likelihood and its (draw, parameter) gradient.
    """

    compute_gradient: Callable[[Array], tuple[Array, Array]]

    def evaluate(self, scores: Array) -> Particles:
        """Return the particles at `scores`. Where the likelihood is undefined, it is 0 and has no slope."""
        is_valid = (np.abs(scores) < MAX_SCORE).all(axis=1)
        scores = np.where(is_valid[:, None], scores, 0.0)
        log_likelihood, gradient = self.compute_gradient(scores)
        is_valid &= np.isfinite(log_likelihood) & np.isfinite(gradient).all(axis=1)
        return Particles(
            scores, np.where(is_valid, log_likelihood, -np.inf), np.where(is_valid[:, None], gradient, 0.0)
        )
