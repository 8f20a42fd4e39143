"""Hamiltonian Monte Carlo with many short chains, which are advanced and tuned together."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import fft

from trialwise.arrays import Array
from trialwise.errors import FitError
from trialwise.hierarchical.gaussian_sites import Gaussian
from trialwise.hierarchical.small_matrices import compute_matrix_power

# From (chain, dimension) positions to their log density and its gradient.
type DensityFunction = Callable[[Array], tuple[Array, Array]]

CHAIN_COUNT = 32
TARGET_ACCEPTANCE = 0.8
STEP_SIZE_GAIN = 1.5
# In posterior SDs. A quarter of a period makes successive draws of a normal distribution independent.
INTEGRATION_TIME = 2.0
MAX_LEAPFROG_STEPS = 24
# Each chain draws a factor of the step size from this range, so that it can leave a narrow region.
STEP_SIZE_JITTER = (0.4, 1.3)
# A chain whose log density is this many interquartile ranges below the median restarts during warm-up.
MAX_DENSITY_DEFICIT = 4.0


@dataclass(frozen=True, eq=False)
class ChainDraws:
    """The (draw, chain, dimension) `positions` and `gradients`, and the (draw, chain) `log_densities`."""

    positions: Array
    log_densities: Array
    gradients: Array

    @property
    def flat_positions(self) -> Array:
        """The (chain * draw, dimension) positions."""
        return self.positions.swapaxes(0, 1).reshape(self.log_densities.size, self.positions.shape[2])

    def append_draws(self, other: ChainDraws) -> ChainDraws:
        return ChainDraws(
            *(np.concatenate([getattr(self, name), getattr(other, name)]) for name in vars(self))
        )

    def take_draws(self, draws: slice, chains: slice = slice(None)) -> ChainDraws:
        return ChainDraws(*(values[draws, chains] for values in vars(self).values()))

    def fit_gaussian(self) -> Gaussian:
        """Return the normal distribution that is closest in Fisher divergence.

        Its covariance is the geometric mean of the draws' covariance and the inverse of their gradients'.
        Their sampling errors cancel, so it needs far fewer draws than either (Seyboldt et al., 2025).
        """
        count, dimension = self.log_densities.size, self.positions.shape[2]
        positions, gradients = self.positions.reshape(count, -1), self.gradients.reshape(count, -1)
        sds, gradient_sds = positions.std(axis=0) + 1e-12, gradients.std(axis=0) + 1e-12
        scales = np.sqrt(sds / gradient_sds)
        ridge = np.eye(dimension) * (dimension / count) ** 2
        covariance = np.atleast_2d(np.cov((positions / scales).T)) + ridge
        precision = np.atleast_2d(np.cov((gradients * scales).T)) + ridge
        root = np.linalg.cholesky(covariance)
        mean_covariance = root @ compute_matrix_power(root.T @ precision @ root, -0.5) @ root.T
        return Gaussian(positions.mean(axis=0), mean_covariance * np.outer(scales, scales))


@dataclass(eq=False)
class HamiltonianSampler:
    """The state of the chains. It can be carried from one density to a similar one.

    Attributes
    ----------
    positions : ndarray of shape (chain, dimension)
    metric_root : ndarray of shape (dimension, dimension)
        A root of the inverse mass matrix.
    step_size : float
    """

    positions: Array
    metric_root: Array
    step_size: float = 0.5

    @staticmethod
    def from_scale(dimension: int, scale: float, rng: np.random.Generator) -> HamiltonianSampler:
        """Return chains that start around 0, with the SD `scale`."""
        return HamiltonianSampler(
            scale * rng.standard_normal((CHAIN_COUNT, dimension)), scale * np.eye(dimension)
        )

    def warm_up(
        self, density: DensityFunction, windows: tuple[int, ...], rng: np.random.Generator
    ) -> ChainDraws:
        """Tune the step size throughout, and the metric after each of the `windows` of iterations.

        Returns the draws of the last window.
        """
        for iteration_count in windows:
            draws = self.draw_chains(density, iteration_count, rng, adapt=True)
            if not self.positions.size:
                continue
            last = draws.log_densities[-1]
            lower, median, upper = np.quantile(np.maximum(last, -1e300), [0.25, 0.5, 0.75])
            is_kept = last >= median - MAX_DENSITY_DEFICIT * max(upper - lower, 1)
            if not np.isfinite(last[is_kept]).all():
                raise FitError("The population's density is not finite. Check the priors of its SDs.")
            self.positions[~is_kept] = rng.choice(self.positions[is_kept], np.count_nonzero(~is_kept))
            kept = ChainDraws(*(values[iteration_count // 3 :, is_kept] for values in vars(draws).values()))
            self.metric_root = kept.fit_gaussian().root
        return draws

    def draw_chains(
        self, density: DensityFunction, iteration_count: int, rng: np.random.Generator, *, adapt: bool = False
    ) -> ChainDraws:
        """Advance every chain. With `adapt`, the step size changes, so the draws are only approximate."""
        states = []
        with np.errstate(all="ignore"):
            log_densities, gradients = density(self.positions)
            state = (self.positions, np.nan_to_num(log_densities, nan=-np.inf, neginf=-np.inf), gradients)
            for _ in range(iteration_count):
                if self.positions.size:
                    state, acceptance = self._advance_chains(density, state, rng)
                    if adapt:
                        self.step_size *= math.exp(STEP_SIZE_GAIN * (acceptance - TARGET_ACCEPTANCE))
                states.append(state)
        self.positions = state[0].copy()
        return ChainDraws(*(np.array(values) for values in zip(*states, strict=True)))

    def _advance_chains(
        self, density: DensityFunction, state: tuple[Array, Array, Array], rng: np.random.Generator
    ) -> tuple[tuple[Array, Array, Array], float]:
        """Return the next state, and the mean probability of acceptance."""
        positions, log_densities, gradients = state
        steps = self.step_size * rng.uniform(*STEP_SIZE_JITTER, (len(positions), 1))
        momenta = rng.standard_normal(positions.shape)
        energies = np.square(momenta).sum(axis=1) / 2 - log_densities
        for _ in range(min(math.ceil(INTEGRATION_TIME / self.step_size), MAX_LEAPFROG_STEPS)):
            momenta += steps / 2 * (gradients @ self.metric_root)
            positions = positions + steps * (momenta @ self.metric_root.T)
            log_densities, gradients = density(positions)
            momenta += steps / 2 * (gradients @ self.metric_root)
        changes = np.square(momenta).sum(axis=1) / 2 - log_densities - energies
        probabilities = np.where(np.isfinite(changes), np.exp(-np.maximum(changes, 0)), 0)
        is_rejected = rng.random(len(positions)) >= probabilities
        for proposed, current in zip((positions, log_densities, gradients), state, strict=True):
            proposed[is_rejected] = current[is_rejected]
        return (positions, log_densities, gradients), float(probabilities.mean())


def compute_effective_sizes(draws: Array) -> Array:
    """Return the effective sample size of each variable of (draw, chain, variable) `draws`.

    Autocovariances are taken around the mean of all chains, so chains that disagree lower the result. They
    are summed while consecutive pairs are positive (Geyer, 1992). The result is at most the number of draws.
    """
    draw_count, chain_count = draws.shape[:2]
    spectrum = fft.rfft(draws - draws.mean(axis=(0, 1)), 2 * draw_count, axis=0)
    autocovariances = fft.irfft(np.square(np.abs(spectrum)).sum(axis=1), axis=0)[: draw_count // 2 * 2]
    variances = autocovariances[0] + 1e-300
    pair_sums = (autocovariances[::2] + autocovariances[1::2]) / variances
    autocorrelation_times = 2 * np.minimum.accumulate(np.maximum(pair_sums, 0)).sum(axis=0) - 1
    return draw_count * chain_count / np.maximum(autocorrelation_times, 1)


def estimate_relative_variance(values: Array) -> float:
    """Return the squared relative error of the mean of positive (draw, chain) `values`."""
    effective_size = compute_effective_sizes(values[:, :, None])[0]
    return float(values.var() / (values.mean() ** 2 + 1e-300) / effective_size)
