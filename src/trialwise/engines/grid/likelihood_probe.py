"""The log likelihood at a mode and four neighbours, on grids that differ in their node counts."""

from functools import lru_cache, partial

import numpy as np

from trialwise.arrays import Array
from trialwise.discretization.convergence import compute_log_likelihood_discrepancy
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.layout import Grid
from trialwise.engines.grid.pilot import PilotMarginals
from trialwise.inference.modes import Mode

# Of the points; the mode has the index 0. The last two neighbours mirror the first two.
NEIGHBOUR_INDICES, MIRRORED_INDICES = (1, 2), (3, 4)
OPPOSITE_INDICES = (2, 4)

type NodeCounts = dict[str, int]


class LikelihoodProbe:
    """Compares pairs of grids whose windows lose under `max_loss` nats. Each pass is computed once."""

    def __init__(self, marginals: PilotMarginals, mode: Mode, max_loss: float) -> None:
        self.marginals, self.mode, self.max_loss = marginals, mode, max_loss
        # Along the direction in which all scores rise, a step's scale and its tails can cancel.
        signs = np.array([[1], [-1]]) ** (1 + np.arange(len(mode.point)))
        steps = signs @ np.linalg.cholesky(mode.covariance).T
        self._points = np.vstack([mode.point, mode.point + steps, mode.point - steps])
        self._log_likelihood_cache: dict[tuple[int, ...], Array] = {}
        # The neighbours reuse the likelihood tables of the two grids that are being compared.
        self._get_filter = lru_cache(maxsize=2)(partial(_build_filter, marginals, max_loss))

    def build_grid(self, counts: NodeCounts) -> Grid:
        return self.marginals.build_grid(counts, self.max_loss)

    def measure_change(self, counts: NodeCounts, finer: NodeCounts, point_index: int = 0) -> float:
        """Return the log likelihood on `finer` minus that on `counts`, over trials where both are finite."""
        terms = [self._compute_log_likelihood(sizes, point_index) for sizes in (counts, finer)]
        is_finite = np.isfinite(terms).all(axis=0)
        return float(np.sum(terms[1][is_finite] - terms[0][is_finite]))

    def measure_discrepancy(self, counts: NodeCounts, finer: NodeCounts, point_index: int = 0) -> float:
        """Return the magnitude of the change at one point, in which segments of trials cannot cancel."""
        return compute_log_likelihood_discrepancy(
            self._compute_log_likelihood(counts, point_index),
            self._compute_log_likelihood(finer, point_index),
        )

    def measure_ratio_discrepancy(self, counts: NodeCounts, finer: NodeCounts, point_index: int) -> float:
        """Return the discrepancy of the log likelihood ratio of a neighbour to the mode."""
        with np.errstate(invalid="ignore"):
            first, second = (
                self._compute_log_likelihood(sizes, point_index) - self._compute_log_likelihood(sizes)
                for sizes in (counts, finer)
            )
        return compute_log_likelihood_discrepancy(first, second)

    def _compute_log_likelihood(self, counts: NodeCounts, point_index: int = 0) -> Array:
        sizes = tuple(counts[name] for name in self.marginals.node_mappings)
        if (key := (point_index, *sizes)) not in self._log_likelihood_cache:
            self._log_likelihood_cache[key] = self._get_filter(sizes).compute_pointwise_log_likelihood(
                self._points[point_index, None]
            )[0]
        return self._log_likelihood_cache[key]


def _build_filter(marginals: PilotMarginals, max_loss: float, sizes: tuple[int, ...]) -> GridFilter:
    counts = dict(zip(marginals.node_mappings, sizes, strict=True))
    return GridFilter(marginals.bound, marginals.build_grid(counts, max_loss))
