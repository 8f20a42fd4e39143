"""A particle filter for the exact model, twisted by its Gaussian approximation (Vihola et al., 2020).

Its likelihood is unbiased whatever the approximation: bounds, resets and the observation model are exact.
Particles move through a block of trials between resamplings, so the likelihood is evaluated on large arrays.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays, retain_heap_pages
from trialwise.dynamics.core.expressions import LatentPathNode, Latents, TrialExpression
from trialwise.engines.gaussian import kalman, twisted_kernels
from trialwise.engines.gaussian.approximation import Approximation
from trialwise.inference.weights import draw_systematic_indices
from trialwise.vector_math import exp_array

NOISE_POOL_SIZE = 2**16
MAX_PARTICLE_COUNT = NOISE_POOL_SIZE // 2
# A block ends once its sites' misfits add up to this, or it has this many (trial, particle) cells or trials.
MAX_BLOCK_MISFIT = 0.5
MAX_BLOCK_CELLS, MAX_BLOCK_TRIALS = 2**15, 256
RESET_MISFIT = 0.1  # what an uncertain reset adds to the misfit
RESAMPLING_THRESHOLD = 0.6  # of the effective fraction of the particles


@cache
def _build_noise_pool() -> Array:
    """Return the normal quantiles in a fixed random order. A random offset into them gives normal draws."""
    levels = (np.arange(NOISE_POOL_SIZE) + 0.5) / NOISE_POOL_SIZE
    return np.random.default_rng(0).permutation(special.ndtri(levels))


@dataclass(frozen=True)
class FilterRun:
    """The result of one filter.

    Attributes
    ----------
    terms
        (block,) values whose sum is the logarithm of an unbiased estimate of the likelihood.
    seed
        The seed of the particles' random numbers.
    stops, lineages
        Posterior draws: draw d was particle `lineages[k, d]` on the trials from `stops[k - 1]` to `stops[k]`.
    """

    terms: Array
    seed: int
    stops: list[int]
    lineages: Array


def split_into_blocks(approximation: Approximation, particle_count: int) -> Array:
    """Return the index after the last trial of each block."""
    resets = approximation.model.resets
    misfits = np.nan_to_num(approximation.misfits)
    np.add.at(misfits, resets.trials, RESET_MISFIT * resets.is_uncertain)
    max_length = min(max(MAX_BLOCK_CELLS // particle_count, 1), MAX_BLOCK_TRIALS)
    blocks = np.floor(np.cumsum(np.clip(misfits / MAX_BLOCK_MISFIT, 1 / max_length, 1)))
    return np.append(np.flatnonzero(np.diff(blocks)) + 1, len(blocks))


class TwistedFilter:
    """The filter at one draw of `statics`, over the blocks that end at `block_stops`.

    The twist has the sites of `approximation`, raised to `power`.
    """

    def __init__(
        self, approximation: Approximation, statics: Arrays, block_stops: Array, power: float
    ) -> None:
        self._model, self._block_stops = approximation.model, block_stops
        bound = self._model.bound
        self._dynamics, projections, self.linearization = approximation.build_linear_model(statics)
        # The forward pass limits negative curvatures, without which the twist need not be integrable.
        self.record = kalman.allocate_record(len(bound.trials), projections, self._dynamics)
        kalman.run_forward_pass(self._dynamics, projections, self.record)
        projections = projections._replace(
            slopes=power * projections.slopes, curvatures=power * self.record.curvatures
        )
        self._twist = twisted_kernels.compute_twist(self._dynamics, projections, block_stops)
        latents = Latents(statics)
        self._leaf_values = {
            leaf: leaf.evaluate(latents).T
            for expression in bound.parameters.values()
            for leaf in expression.iterate_leaves()
            if not leaf.latent_paths
        }
        self._log_gains, self._log_floors = (
            np.array(values[0]) for values in bound.likelihood.mixture.compute_coefficients(statics)
        )

    def run(self, particle_count: int, draw_count: int, rng: np.random.Generator) -> FilterRun:
        """Estimate the likelihood, and select `draw_count` lineages."""
        retain_heap_pages()
        seed, indices = int(rng.integers(2**40, 2**62)), np.arange(particle_count)
        states = np.zeros((len(self._model.bound.latent_paths), particle_count))
        log_weights, weights = np.zeros(particle_count), np.ones(particle_count)
        terms, stops, parents = np.zeros(len(self._block_stops)), [], []
        first = 0
        for block, stop in enumerate(self._block_stops.tolist()):
            if weights.sum() ** 2 < RESAMPLING_THRESHOLD * particle_count * (weights @ weights):
                selected = draw_systematic_indices(weights, particle_count, rng)
                states = states.take(selected, axis=1)
                log_weights = -twisted_kernels.compute_log_twist(self._twist.block_rows[block - 1], states)
                stops.append(first)
                parents.append(selected.astype(np.uint16))
            paths, log_ratios = self._propagate(seed, indices, first, stop, states)
            log_weights += log_ratios
            self._add_log_likelihood(log_weights, paths, slice(first, stop))
            twisted = log_weights + twisted_kernels.compute_log_twist(self._twist.block_rows[block], states)
            peak = twisted.max()
            if not peak > twisted_kernels.MIN_LOG_LIKELIHOOD / 2:
                terms[block] = -math.inf
                break
            weights = exp_array(twisted - peak)
            terms[block] = peak + math.log(weights.sum() / particle_count)
            log_weights -= terms[block]
            first = stop
        # Stratified over all particles, so that the first few lineages seldom repeat one.
        final_particles = rng.permutation(draw_systematic_indices(weights, particle_count, rng))
        lineages = [np.resize(final_particles, draw_count)]
        for selected in reversed(parents):
            lineages.append(selected[lineages[-1]])
        return FilterRun(terms, seed, [*stops, first], np.array(lineages[::-1], dtype=np.uint16))

    def replay_paths(self, run: FilterRun, draw_indices: Array) -> Array:
        """Return the (path, draw, trial) values of the lineages of `run` at `draw_indices`."""
        states = np.zeros((len(self._model.bound.latent_paths), len(draw_indices)))
        paths = np.empty((len(states), run.stops[-1], len(draw_indices)))
        lineages = run.lineages[:, draw_indices].astype(np.int64, order="C")
        for indices, first, stop in zip(lineages, [0, *run.stops], run.stops, strict=False):
            paths[:, first:stop] = self._propagate(run.seed, indices, first, stop, states)[0]
        return paths.mT

    def _propagate(
        self, seed: int, indices: Array, first: int, stop: int, states: Array
    ) -> tuple[Array, Array]:
        model = self._model
        return twisted_kernels.propagate_particles(
            self._dynamics,
            model.resets.distributions,
            model.predictors.bounds,
            self._twist,
            _build_noise_pool(),
            seed,
            indices,
            first,
            stop,
            states,
        )

    def _add_log_likelihood(self, log_weights: Array, paths: Array, trials: slice) -> None:
        """Add the likelihood of `trials`, given their (path, trial, particle) `paths`."""
        bound = self._model.bound
        likelihood, path_values = bound.likelihood, dict(zip(bound.latent_paths, paths, strict=True))

        def evaluate_leaf(leaf: TrialExpression) -> Array:
            if isinstance(leaf, LatentPathNode):
                return path_values[leaf.name]
            values = self._leaf_values[leaf]
            return values if len(values) == 1 else values[trials]

        parameters = {
            name: node.evaluate_from_leaves(evaluate_leaf) for name, node in bound.parameters.items()
        }
        for function, mask in (
            (likelihood.log_density, likelihood.observed[trials]),
            (likelihood.log_survival, likelihood.censored[trials]),
        ):
            if count := int(np.count_nonzero(mask)):
                rows = slice(None) if count == len(mask) else mask
                terms = function(
                    {name: column[trials][rows, None] for name, column in likelihood.data.items()},
                    {
                        name: values if len(values) == 1 else values[rows]
                        for name, values in parameters.items()
                    },
                )
                if terms.shape != (count, len(log_weights)):
                    terms = np.broadcast_to(terms, (count, len(log_weights))).copy()
                twisted_kernels.add_log_likelihood(
                    log_weights, terms, self._log_gains[trials][rows], self._log_floors[trials][rows]
                )
