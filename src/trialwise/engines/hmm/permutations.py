"""Renumbering the hidden states, as maps of the static parameters' normal scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.transitions.hidden_states import format_state_level
from trialwise.dynamics.transitions.markov_chain import MarkovChain, compute_simplex
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.models.binding import BoundModel
from trialwise.priors import Prior

# The scores of fractions that round to 0 or 1 are clipped here.
_MAX_SCORE = 30.0
_PROBE_COUNT = 3
_TOLERANCE = 1e-6  # in nats, for each trial


def group_state_parameters(bound: BoundModel) -> list[list[str]]:
    """Return the static parameters that every state has, each as its names in the order of the states."""
    (path,) = bound.latent_paths.values()
    levels = [format_state_level(path.name, state) for state in range(path.space.state_count or 0)]
    groups: dict[object, dict[int, str]] = {}
    for record in bound.static_parameters.values():
        for state, level in enumerate(levels):
            if level in record.levels:
                other_levels = tuple(other for other in record.levels if other != level)
                groups.setdefault((record.owner, record.attribute, other_levels), {})[state] = record.name
    return [[names[k] for k in range(len(levels))] for names in groups.values() if len(names) == len(levels)]


@dataclass(frozen=True, eq=False)
class StatePermutations:
    """Maps that renumber the states, under each of which state `orders[map, k]` becomes state k.

    Most parameters are only exchanged. A row's stick-breaking fractions are recomputed for each order of its
    destinations, and appended to the scores. Every map is then a selection from that extended vector.

    Attributes
    ----------
    orders
        (map, state). The first is the identity.
    sources
        (map, parameter) indices into the extended vector.
    fraction_indices, fraction_priors
        The (state, fraction) indices of the fractions among the parameters, and one row's priors.
    """

    orders: Array
    sources: Array
    fraction_indices: Array
    fraction_priors: Sequence[Prior]

    @staticmethod
    def from_likelihood(likelihood: HiddenMarkovLikelihood) -> StatePermutations:
        """Return the maps that move inferred parameters onto inferred ones, whatever their priors."""
        bound, count = likelihood.bound, likelihood.state_count
        path, kernel = likelihood.transitions.path, likelihood.transitions.kernel
        indices = {name: index for index, name in enumerate(bound.priors)}
        is_free = isinstance(kernel, MarkovChain)
        fraction_names = kernel.destination_settings if isinstance(kernel, MarkovChain) else ((),) * count
        fraction_indices = np.array(
            [[indices[name] for name in names] for names in fraction_names], dtype=int
        )
        ranks = list(permutations(range(fraction_indices.shape[1] + 1)))
        shape = (count, len(ranks), fraction_indices.shape[1])
        appended = len(indices) + np.arange(math.prod(shape)).reshape(shape)
        groups = group_state_parameters(bound)
        is_ordered = any(record.role == "gap" for record in bound.static_parameters.values())
        orders, sources = list[tuple[int, ...]](), list[Array]()
        for order in [tuple(range(count))] if is_ordered else permutations(range(count)):
            if (settings := kernel.map_settings(order)) is None:
                continue
            names = {path.settings[new]: path.settings[old] for new, old in settings.items()}
            names |= {group[k]: group[order[k]] for group in groups for k in range(count)}
            if any(bound.fixed_values.get(new) != bound.fixed_values.get(old) for new, old in names.items()):
                continue
            source = np.array([indices[names.get(name, name)] for name in indices], dtype=int)
            for new, old in enumerate(order if is_free and orders else ()):
                rank = tuple(state - (state > old) for state in order if state != old)
                source[fraction_indices[new]] = appended[old, ranks.index(rank)]
            orders.append(order)
            sources.append(source)
        priors = kernel.destination_priors if isinstance(kernel, MarkovChain) else ()
        return StatePermutations(np.array(orders), np.array(sources), fraction_indices, priors)

    @property
    def size(self) -> int:
        return len(self.orders)

    def select_symmetries(self, likelihood: HiddenMarkovLikelihood, scores: Array) -> StatePermutations:
        """Return the maps that preserve the likelihood at the first few `scores`, where it is positive.

        All maps preserve the distribution of the scores, so unequal priors show as a different likelihood.
        """
        if self.size == 1:
            return self
        is_symmetry = np.ones(self.size, dtype=bool)
        for copies in self.compute_copies(scores[:_PROBE_COUNT]):
            expected = likelihood.compute_pointwise_log_likelihood(copies[:1])
            for index in np.flatnonzero(is_symmetry)[1:]:
                terms = likelihood.compute_pointwise_log_likelihood(copies[index, None])
                is_symmetry[index] = np.allclose(terms, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
        return replace(self, orders=self.orders[is_symmetry], sources=self.sources[is_symmetry])

    def compute_copies(self, scores: Array) -> Array:
        """Return the (draw, map, parameter) images of (draw, parameter) `scores`."""
        return self._extend_scores(scores).take(self.sources, axis=1)

    def apply_maps(self, scores: Array, maps: Array) -> Array:
        """Return the image of each row of `scores` under the map whose index is in `maps`."""
        return np.take_along_axis(self._extend_scores(scores), self.sources[maps], axis=1)

    @cached_property
    def _fraction_cases(self) -> list[tuple[Array, Array, Array]]:
        """For each fraction, the distinct cases among all orders of a row's destinations.

        A case is the (case,) destination, and the (destination, case) mask of those that are still open. The
        third array has the case of each order.
        """
        ranks = np.array(list(permutations(range(len(self.fraction_priors) + 1))))
        cases = []
        for position in range(len(self.fraction_priors)):
            keys = np.column_stack([ranks[:, position], np.argsort(ranks, axis=1) >= position])
            distinct, inverse = np.unique(keys, axis=0, return_inverse=True)
            cases.append((distinct[:, 0], distinct[:, 1:].T.astype(float), inverse.ravel()))
        return cases

    def _extend_scores(self, scores: Array) -> Array:
        if self.size == 1 or not self.fraction_priors or not len(scores):
            return np.pad(scores, [(0, 0), (0, max(self.sources.max(initial=0) + 1 - scores.shape[1], 0))])
        row_scores = np.clip(scores[:, self.fraction_indices], -_MAX_SCORE, _MAX_SCORE)
        fractions = [prior.from_score(row_scores[..., k]) for k, prior in enumerate(self.fraction_priors)]
        probabilities = np.maximum(np.stack(compute_simplex(fractions), axis=-1), 1e-300)
        appended = [
            prior.score(probabilities[..., destinations] / (probabilities @ masks))[..., inverse]
            for prior, (destinations, masks, inverse) in zip(
                self.fraction_priors, self._fraction_cases, strict=True
            )
        ]
        clipped = np.clip(np.stack(appended, axis=-1), -_MAX_SCORE, _MAX_SCORE)
        return np.hstack([scores, clipped.reshape(len(scores), -1)])
