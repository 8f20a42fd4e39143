"""The map from normal scores to the static parameters, with the chain rule through it."""

from collections.abc import Callable

import numba
import numpy as np

from trialwise.arrays import Array
from trialwise.models.binding import BoundModel

MAX_SCORE = 8.0
KNOT_SPACING = 1 / 64
# In normal scores. Piecewise cubics reach it at a fraction of the cost of an inverse beta function.
INTERPOLATION_TOLERANCE = 3e-6
PROBE_TOLERANCE = 1e-5  # in prior SDs
SCORE_STEP = 1e-6
PROBE_COUNT, MAX_PROBE_SCORE = 16, 5.0


def draw_probe_scores(dimension: int) -> Array:
    """Return fixed (probe, `dimension`) scores from all over the prior, at which to test a structure."""
    scores = np.random.default_rng(0).uniform(-1, 1, (PROBE_COUNT, dimension))
    return scores * np.linspace(1, MAX_PROBE_SCORE, PROBE_COUNT)[:, None]


def compute_values(bound: BoundModel, scores: Array) -> Array:
    """Return the (draw, prior) inferred static parameters at `scores`."""
    statics = bound.compute_statics(scores)
    return np.column_stack([statics[name] for name in bound.priors])


class ScoreMap:
    """`compute_values` of `bound`, with derivatives.

    Usually that applies each prior's `from_score` and a linear map, and piecewise cubics replace it. Any
    other map, such as that of a pooled refit, is evaluated directly and differentiated numerically.
    """

    def __init__(self, bound: BoundModel) -> None:
        self._bound = bound
        self._priors = priors = list(bound.priors.values())
        knots = np.arange(-MAX_SCORE - KNOT_SPACING, MAX_SCORE + 2.5 * KNOT_SPACING, KNOT_SPACING)
        self._supports = np.array([prior.support for prior in priors], dtype=float)
        basis = np.vstack([np.zeros(len(priors)), np.eye(len(priors))])
        images = bound.compute_parameters(dict(zip(bound.priors, basis.T, strict=True)))
        self._offset, *rows = np.column_stack([images[name] for name in bound.priors])
        self._matrix = np.array(rows) - self._offset
        probes = draw_probe_scores(len(priors))
        with np.errstate(all="ignore"):
            self._cubics = np.array([_fit_cubics(prior.from_score(knots)) for prior in priors])
            expected = compute_values(bound, probes)
            errors = np.abs(self._interpolate(probes)[0] - expected)
            self._is_interpolated = bool((errors < PROBE_TOLERANCE * expected.std(axis=0)).all())

    def compute_statics(self, scores: Array) -> dict[str, Array]:
        """Return `BoundModel.compute_statics`, to within `INTERPOLATION_TOLERANCE`."""
        if not self._is_interpolated:
            return self._bound.compute_statics(scores)
        values = self._interpolate(scores)[0]
        fixed = {name: np.array([value]) for name, value in self._bound.fixed_values.items()}
        return fixed | dict(zip(self._bound.priors, values.T.copy(), strict=True))

    def evaluate(self, scores: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the (draw, prior) values, and the map from a gradient by them to one by the `scores`."""
        if self._is_interpolated:
            values, slopes = self._interpolate(scores)
            rows = np.flatnonzero(np.isnan(slopes.sum(axis=1)))
        else:
            values, slopes, rows = np.empty_like(scores), np.zeros_like(scores), np.arange(len(scores))
        if not len(rows):
            return values, lambda gradient: gradient @ self._matrix.T * slopes
        dimension = scores.shape[1]
        points = scores[rows, None] + SCORE_STEP * np.eye(dimension + 1, dimension, -1)
        results = compute_values(self._bound, points.reshape(-1, dimension)).reshape(points.shape)
        values[rows], jacobians = results[:, 0], (results[:, 1:] - results[:, :1]) / SCORE_STEP

        def pull_back(gradient: Array) -> Array:
            by_score = gradient @ self._matrix.T * slopes
            by_score[rows] = np.einsum("dsv,dv->ds", jacobians, gradient[rows])
            return by_score

        return values, pull_back

    def _interpolate(self, scores: Array) -> tuple[Array, Array]:
        """Return the values, and the derivatives of the independent coordinates by their scores.

        A score without an accurate cubic gets its exact value, and the derivative NaN.
        """
        coordinates, slopes = np.empty(scores.shape), np.empty(scores.shape)
        _evaluate_cubics(
            np.array(scores, float, order="C"), self._cubics, self._supports, coordinates, slopes
        )
        is_missing = np.isnan(coordinates)
        for k in np.flatnonzero(is_missing.any(axis=0)):
            coordinates[is_missing[:, k], k] = self._priors[k].from_score(scores[is_missing[:, k], k])
        return coordinates @ self._matrix + self._offset, slopes


def _fit_cubics(values: Array) -> Array:
    """Return the (interval, power) coefficients through four knots each; NaN where they are inaccurate."""
    first, second, third, fourth = (np.diff(values, order) for order in range(1, 5))
    count = len(fourth)
    value, first, second, third = values[1 : count + 1], first[1 : count + 1], second[:count], third[:count]
    cubics = np.column_stack([value, first - second / 2 - third / 6, second / 2, third / 6])
    # The error is at most 3/128 of the fourth difference, of which rounding makes a part.
    errors = 3 / 128 * np.abs(fourth) - 4 * np.spacing(np.abs(value))
    cubics[~(errors <= INTERPOLATION_TOLERANCE * np.abs(first) / KNOT_SPACING)] = np.nan
    return cubics


@numba.njit(cache=True, error_model="numpy")
def _evaluate_cubics(scores: Array, cubics: Array, supports: Array, values: Array, slopes: Array) -> None:
    for draw in range(scores.shape[0]):
        for k in range(scores.shape[1]):
            position = (scores[draw, k] + MAX_SCORE) / KNOT_SPACING
            values[draw, k] = slopes[draw, k] = np.nan
            if not 0 <= position < cubics.shape[1]:
                continue
            interval = int(position)
            x, cubic = position - interval, cubics[k, interval]
            value = ((cubic[3] * x + cubic[2]) * x + cubic[1]) * x + cubic[0]
            if not np.isnan(value):
                values[draw, k] = min(max(value, supports[k, 0]), supports[k, 1])
                slopes[draw, k] = ((3 * cubic[3] * x + 2 * cubic[2]) * x + cubic[1]) / KNOT_SPACING
