"""Local optimisation of the log posterior, from many starts at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.inference.proposal import Proposal
from trialwise.inference.target import Target, sum_terms

MAX_ITERATIONS = 100
MAX_BACKTRACKS, BACKTRACK_FACTOR = 8, 3.0
MAX_STEP = 2.0  # in prior SDs, for any one parameter
# Starts are optimised together while their per-trial gradients have at most this many cells.
MAX_GRADIENT_CELLS = 2**21
# A start far below the best one stops once a step would close less than this fraction of the gap.
RELATIVE_TOLERANCE = 0.003
# Modes this many nats below the best one are discarded.
MAX_LOG_POSTERIOR_GAP = 20.0
PROBE_DISTANCE = 1.5  # in posterior SDs
# The fraction of a proposal that is divided equally among the modes, since their Laplace masses are rough.
UNIFORM_WEIGHT_FRACTION = 0.2


@dataclass(frozen=True)
class Mode:
    """A local maximum at `point`, its `log_posterior` up to a constant, and the local `covariance`."""

    point: Array
    log_posterior: float
    covariance: Array

    @property
    def log_mass(self) -> float:
        """The Laplace approximation of the mode's contribution to the log evidence."""
        return self.log_posterior + 0.5 * np.linalg.slogdet(self.covariance)[1]

    def compute_squared_distance(self, point: Array) -> float:
        """Return the squared Mahalanobis distance of `point` from this mode."""
        offset = point - self.point
        return float(offset @ np.linalg.solve(self.covariance, offset))


def find_modes(target: Target, starts: Array, tolerance: float, known: Sequence[Mode] = ()) -> list[Mode]:
    """Run a quasi-Newton ascent from each row of `starts`, until a step promises under `tolerance` nats.

    Returns the distinct modes, the `known` ones included, from the highest to the lowest.
    """
    modes = list(known)
    group_size = count_simultaneous_gradients(target)
    for first in range(0, len(starts), group_size):
        found = _run_quasi_newton_ascent(target, starts[first : first + group_size], tolerance, modes)
        modes = select_distinct_modes(modes + found)
    return modes


def count_simultaneous_gradients(target: Target) -> int:
    """Return the number of points that one call of `compute_derivatives` may receive."""
    return max(MAX_GRADIENT_CELLS // (target.trial_count * target.dimension), 1)


def _run_quasi_newton_ascent(
    target: Target, starts: Array, tolerance: float, known: Sequence[Mode]
) -> list[Mode]:
    """Optimise all starts in step, so that each call of the likelihood serves all of them."""
    points, terms = np.array(starts, dtype=float), target.compute_terms(starts)
    values = sum_terms(terms) - 0.5 * np.square(points).sum(axis=1)
    curvatures = np.tile(np.eye(target.dimension), (len(points), 1, 1))
    steps, gradients = np.zeros_like(points), np.zeros_like(points)
    is_distinct = np.isfinite(values)
    active = np.flatnonzero(is_distinct)
    for _ in range(MAX_ITERATIONS):
        if not len(active):
            break
        precisions = np.diagonal(curvatures[active], axis1=1, axis2=2)
        gradient, curvature = compute_derivatives(target, points[active], terms[active], precisions)
        curvature = _apply_secant_update(curvature, steps[active], gradients[active] - gradient)
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        best_value = max([values.max(), *(mode.log_posterior for mode in known)])
        min_gain = np.maximum(tolerance, RELATIVE_TOLERANCE * (best_value - values[active]))
        is_promising = (gradient * step).sum(axis=1) > 2 * min_gain
        step *= MAX_STEP / np.maximum(np.abs(step).max(axis=1, keepdims=True), MAX_STEP)
        curvatures[active], gradients[active], steps[active] = curvature, gradient, step
        active = _run_line_searches(target, active[is_promising], steps, points, terms, values)
        is_distinct[active] = ~_is_duplicate(active, points, values, curvatures, known)
        active = active[is_distinct[active]]
    covariances = np.linalg.inv(curvatures)
    return [Mode(points[k], float(values[k]), covariances[k]) for k in np.flatnonzero(is_distinct)]


def compute_derivatives(
    target: Target, points: Array, terms: Array, precisions: Array | float = 1.0
) -> tuple[Array, Array]:
    """Return the log posterior's gradients and curvatures at `points`, whose log likelihood is `terms`.

    The covariance of the trials' own gradients estimates the curvature (Berndt, Hall, Hall and Hausman), so
    it costs nothing beyond the gradient. `precisions` is the diagonal of an earlier estimate.
    """
    count, dimension = points.shape
    max_steps = target.max_relative_step / np.sqrt(np.broadcast_to(precisions, points.shape))
    steps = np.minimum(target.difference_step, max_steps)[..., None]
    offsets = steps * np.eye(dimension)
    slopes = target.compute_terms((points[:, None] + offsets).reshape(-1, dimension))
    slopes = slopes.reshape(count, dimension, -1)
    with np.errstate(invalid="ignore"):
        slopes -= terms[:, None]
        # At the edge of the support, only the backward difference exists.
        rows, columns = np.nonzero(~np.isfinite(slopes.sum(axis=2)))
        if len(rows):
            backward = terms[rows] - target.compute_terms(points[rows] - offsets[rows, columns])
            slopes[rows, columns] = np.nan_to_num(backward, posinf=0, neginf=0)
    slopes /= steps
    totals = slopes.sum(axis=2)
    slopes -= totals[..., None] / slopes.shape[2]
    return totals - points, _clip_curvatures(np.eye(dimension) + slopes @ slopes.mT)


def _apply_secant_update(curvatures: Array, steps: Array, gradient_changes: Array) -> Array:
    """Make each curvature agree with the last step (BFGS), which matters where the model misfits."""
    products = (steps * gradient_changes).sum(axis=1)
    is_concave = products > 0
    step, change = steps[is_concave, :, None], gradient_changes[is_concave, :, None]
    predicted = curvatures[is_concave] @ step
    observed_part = change @ change.mT / products[is_concave, None, None]
    curvatures[is_concave] += observed_part - predicted @ predicted.mT / (step.mT @ predicted)
    return _clip_curvatures(curvatures)


def _clip_curvatures(curvatures: Array) -> Array:
    """The prior alone gives a curvature of 1, and the upper bound keeps the matrix invertible."""
    eigenvalues, eigenvectors = np.linalg.eigh(curvatures)
    return eigenvectors * np.clip(eigenvalues, 1, 1e13)[:, None] @ eigenvectors.mT


def _run_line_searches(
    target: Target, indices: Array, steps: Array, points: Array, terms: Array, values: Array
) -> Array:
    """Backtrack each step until it gains, update the arrays in place, and return the indices that moved."""
    pending, remaining_count = indices, MAX_BACKTRACKS
    while len(pending) and remaining_count:
        count = min(target.count_lookahead_steps(len(pending)), remaining_count)
        trial_steps = steps[pending, None] / BACKTRACK_FACTOR ** np.arange(count)[:, None]
        trial_points = (points[pending, None] + trial_steps).reshape(-1, target.dimension)
        trial_terms = target.compute_terms(trial_points)
        trial_values = sum_terms(trial_terms) - 0.5 * np.square(trial_points).sum(axis=1)
        best = trial_values.reshape(-1, count).argmax(axis=1) + count * np.arange(len(pending))
        gains = trial_values[best] > values[pending]
        moved, pending, rows = pending[gains], pending[~gains], best[gains]
        steps[moved] = trial_points[rows] - points[moved]
        points[moved], terms[moved], values[moved] = trial_points[rows], trial_terms[rows], trial_values[rows]
        steps[pending] /= BACKTRACK_FACTOR**count
        remaining_count -= count
    return np.setdiff1d(indices, pending, assume_unique=True) if len(pending) else indices


def _is_duplicate(
    indices: Array, points: Array, values: Array, curvatures: Array, known: Sequence[Mode]
) -> Array:
    """Whether each of these points lies within one SD of a higher point or a higher known mode."""
    centres = np.array([*points, *(mode.point for mode in known)])
    centre_values = np.array([*values, *(mode.log_posterior for mode in known)])
    precisions = np.array([*curvatures, *(np.linalg.inv(mode.covariance) for mode in known)])
    offsets = points[indices] - centres[:, None]
    distances = (offsets @ precisions * offsets).sum(axis=2)
    return ((distances < 1) & (centre_values[:, None] > values[indices])).any(axis=0)


def select_distinct_modes(modes: Sequence[Mode]) -> list[Mode]:
    """Return the modes that are high enough to matter, each once, from the highest to the lowest."""
    selected: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: -mode.log_posterior):
        if selected and mode.log_posterior < selected[0].log_posterior - MAX_LOG_POSTERIOR_GAP:
            break
        if all(other.compute_squared_distance(mode.point) > 1 for other in selected):
            selected.append(mode)
    return selected


def calibrate_mode(target: Target, mode: Mode) -> Mode:
    """Correct a mode's centre and covariance by how far the posterior falls on each side of it."""
    variances, directions = np.linalg.eigh(mode.covariance)
    axes = (directions * np.sqrt(np.maximum(variances, 1e-14))).T
    probes = mode.point + PROBE_DISTANCE * np.concatenate([axes, -axes])
    drops = mode.log_posterior - target.compute_log_posterior(probes)
    forward_sd, backward_sd = (PROBE_DISTANCE / np.sqrt(2 * np.clip(drops, 0.25, 8))).reshape(2, -1, 1)
    scaled_axes = axes * (forward_sd + backward_sd) / 2
    # The mean of a split normal lies 0.8 of this difference from its mode; less allows for the probes' noise.
    centre = mode.point + (0.6 * (forward_sd - backward_sd) * axes).sum(axis=0)
    return Mode(centre, mode.log_posterior, scaled_axes.T @ scaled_axes)


def build_proposal(target: Target, modes: Sequence[Mode]) -> Proposal:
    """Return a mixture with one component for each mode, weighted by its Laplace approximation."""
    modes = [calibrate_mode(target, mode) for mode in modes]
    return Proposal(
        compute_mode_weights(np.array([mode.log_mass for mode in modes])),
        np.array([mode.point for mode in modes]),
        np.array([mode.covariance for mode in modes]),
    )


def compute_mode_weights(log_masses: Array) -> Array:
    """Return the mixture weights of modes with these rough log masses."""
    return (1 - UNIFORM_WEIGHT_FRACTION) * special.softmax(log_masses) + UNIFORM_WEIGHT_FRACTION / len(
        log_masses
    )
