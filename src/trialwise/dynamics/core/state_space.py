"""The state space of a latent path."""

from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.priors import Prior


@dataclass(frozen=True)
class StateSpace:
    """The range of a latent path, and its initial and reset distributions.

    Attributes
    ----------
    bounds
        The minimum and maximum value.
    start
        The distribution of the first value, or that value.
    landing
        The distribution of the value after a jump or a reset at a change of session.
    geometric
        Whether a grid needs denser nodes at low values.
    state_count
        The number of states of a discrete path, whose values are 0, 1, ...; None for a continuous one.
    """

    bounds: tuple[float, float]
    start: Prior | float
    landing: Prior
    geometric: bool = False
    state_count: int | None = None

    def sample_values(self, source: Prior | float, rng: np.random.Generator, size: int) -> Array:
        """Draw (size,) values from `source`, a prior or a fixed value. Discrete states are rounded."""
        if not isinstance(source, Prior):
            return np.full(size, float(source))
        values = source.sample(rng, size)
        return values if self.state_count is None else np.rint(values)

    def compute_state_probabilities(self, source: Prior | float) -> Array:
        """Return the (state,) probabilities of a discrete path under `source`, a prior or a fixed state."""
        edges = np.arange((self.state_count or 0) + 1) - 0.5
        return np.diff(source.cdf(edges) if isinstance(source, Prior) else (edges > source).astype(float))
