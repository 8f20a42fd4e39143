"""Quasi-Newton ascents from many starts at once, and the distinct modes that they reach."""

import itertools
from collections.abc import Sequence

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.gradient.target import GradientTarget, Particles, Symmetry
from trialwise.inference.modes import Mode

MAX_ITERATIONS = 150
MAX_STEP = 1.0  # in prior SDs, for any one parameter
INITIAL_VARIANCE = 0.02
# An ascent stops when a step promises less than this many nats, or this fraction of its gap to the best.
TOLERANCE, RELATIVE_TOLERANCE = 1e-3, 1e-3
MIN_ITERATIONS = 20
BACKTRACKING_FACTOR, MIN_STEP_FRACTION = 0.3, 1e-6
HESSIAN_STEP = 1e-3  # in prior SDs; gradients may have single precision
MAX_CURVATURE = 1e10
# In nats below the best mode. A low mode may be wide, and still hold mass.
MAX_LOG_POSTERIOR_GAP = 30.0
# Ascents that end within this squared distance, in posterior SDs, have reached the same mode.
MIN_SQUARED_DISTANCE = 4.0


def ascend(target: GradientTarget, starts: Array, is_free: Array | bool = True) -> Particles:
    """Run BFGS from each row of `starts`, in the parameters where `is_free`, and return the end points."""
    current = target.evaluate(starts)
    covariances = INITIAL_VARIANCE * np.eye(starts.shape[1]) * np.broadcast_to(is_free, starts.shape)[:, None]
    fractions = np.ones(len(starts))
    active = np.flatnonzero(np.isfinite(current.log_likelihood))
    for iteration in range(MAX_ITERATIONS):
        gradients, values = current.posterior_gradient[active], current.log_posterior[active]
        steps = np.einsum("sij,sj->si", covariances[active], gradients)
        min_gains = TOLERANCE + RELATIVE_TOLERANCE * (current.log_posterior.max() - values)
        is_promising = ((steps * gradients).sum(axis=1) > 2 * min_gains) | (iteration < MIN_ITERATIONS)
        is_promising &= fractions[active] > MIN_STEP_FRACTION
        active, gradients, values, steps = (rows[is_promising] for rows in (active, gradients, values, steps))
        if not len(active):
            break
        steps *= (fractions[active] * MAX_STEP / np.maximum(np.abs(steps).max(axis=1), MAX_STEP))[:, None]
        candidates = target.evaluate(current.scores[active] + steps)
        is_gain = candidates.log_posterior > values
        fractions[active] = np.where(is_gain, 1.0, BACKTRACKING_FACTOR * fractions[active])
        moved, candidates = active[is_gain], candidates.take_rows(is_gain)
        changes = gradients[is_gain] - candidates.posterior_gradient
        covariances[moved] = _apply_inverse_update(covariances[moved], steps[is_gain], changes)
        for field, update in zip(current, candidates, strict=True):
            field[moved] = update
    return current


def _apply_inverse_update(covariances: Array, steps: Array, gradient_changes: Array) -> Array:
    """Return the inverse curvatures that agree with the last steps, where those were concave."""
    products = (steps * gradient_changes).sum(axis=1)
    scaled_steps = steps / np.where(products > 1e-12, products, np.inf)[:, None]
    predicted = np.einsum("sij,sj->si", covariances, gradient_changes)
    factors = (products + (predicted * gradient_changes).sum(axis=1))[:, None]
    half = scaled_steps[:, :, None] * (0.5 * factors * scaled_steps - predicted)[:, None]
    return covariances + half + half.mT


def select_modes(
    target: GradientTarget, ends: Particles, symmetry: Symmetry, known: Sequence[Mode] = ()
) -> list[Mode]:
    """Return the `known` modes and those `ends` that differ by more than a symmetry, by descending mass."""
    ends, modes = ends.take_rows(np.argsort(-ends.log_posterior)), list(known)
    highest = max([ends.log_posterior[0], *(mode.log_posterior for mode in known)])
    is_open, copies = (
        ends.log_posterior > highest - MAX_LOG_POSTERIOR_GAP,
        symmetry.compute_copies(ends.scores),
    )
    for mode_index in itertools.count():
        if not is_open.any():
            break
        if mode_index == len(modes):
            row = is_open.argmax()
            modes.append(build_mode(target, ends.scores[row], float(ends.log_posterior[row])))
        offsets = copies[is_open] - modes[mode_index].point
        distances = np.vecdot(offsets @ np.linalg.inv(modes[mode_index].covariance), offsets)
        is_open[is_open] = distances.min(axis=1) > MIN_SQUARED_DISTANCE
    return sorted(modes, key=lambda mode: -mode.log_mass)


def build_mode(
    target: GradientTarget, point: Array, log_posterior: float, is_free: Array | bool = True
) -> Mode:
    """Return the mode at `point`. The parameters that are not `is_free` keep the variance of the prior."""
    gradients = target.evaluate(point + HESSIAN_STEP * np.eye(len(point) + 1, len(point), -1)).gradient
    hessian = (gradients[0] - gradients[1:]) / HESSIAN_STEP * np.outer(is_free, is_free)
    eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
    curvatures = np.clip(1 + np.abs(eigenvalues), 1, MAX_CURVATURE)
    return Mode(point, log_posterior, eigenvectors / curvatures @ eigenvectors.T)
