"""Exchangeable states for engines that cannot sum over their permutations.

The posterior has one copy for each numbering of the states. Restricting the prior to ascending values of one
parameter leaves a single copy, and by symmetry does not change the evidence.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.predictors.design_matrix import INTERCEPT
from trialwise.dynamics.transitions.markov_chain import MarkovChain
from trialwise.engines.hmm.labels import MIN_ORDERING_DISTANCE
from trialwise.engines.hmm.permutations import group_state_parameters
from trialwise.engines.options import InferenceOptions
from trialwise.models.binding import BoundModel
from trialwise.priors import Prior
from trialwise.results.posterior import Posterior, StaticSample

type InferenceFunction = Callable[[BoundModel, InferenceOptions, np.random.Generator], Posterior]

# The pilot fit only has to show which parameter tells the states apart.
PILOT_ACCURACY = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class _OrderedModel(BoundModel):
    """`unordered`, with the normal scores in each of `column_groups` distributed as order statistics."""

    unordered: BoundModel
    column_groups: list[list[int]]

    def compute_statics(self, scores: Array, fixed: Arrays | None = None) -> dict[str, Array]:
        scores = scores.copy()
        for columns in self.column_groups:
            # The k-th smallest of independent uniforms is the next larger one times a uniform to the 1 / k.
            log_factors = special.log_ndtr(scores[:, columns]) / np.arange(1, len(columns) + 1)
            scores[:, columns] = special.ndtri_exp(np.cumsum(log_factors[:, ::-1], axis=1)[:, ::-1])
        return self.unordered.compute_statics(scores, fixed)

    def compute_log_prior(self, statics: Arrays) -> Array:
        return self.unordered.compute_log_prior(statics)


def infer_with_ordered_states(
    infer_posterior: InferenceFunction, bound: BoundModel, options: InferenceOptions, rng: np.random.Generator
) -> Posterior:
    """Run `infer_posterior`, with the states of each exchangeable chain in ascending order of a parameter."""
    if not (
        chains := list(filter(None, (_list_exchangeable_groups(bound, name) for name in bound.latent_paths)))
    ):
        return infer_posterior(bound, options, rng)
    keys = [groups[0] for groups in chains]
    if any(len(groups) > 1 for groups in chains):
        sample = infer_posterior(bound, replace(options, accuracy=PILOT_ACCURACY, draws=0), rng).sample
        # Of the parameters that separate all states, the first is taken.
        keys = [
            max(groups, key=lambda group: min(_compute_separation(sample, group), MIN_ORDERING_DISTANCE))
            for groups in chains
        ]
    ordered = _OrderedModel(
        **{field.name: getattr(bound, field.name) for field in fields(BoundModel)},
        unordered=bound,
        column_groups=[list(map(list(bound.priors).index, group)) for group in keys],
    )
    return infer_posterior(ordered, options, rng)


def _list_exchangeable_groups(bound: BoundModel, name: str) -> list[list[str]]:
    """Return the inferred parameters of the states of the path `name`, if their prior is exchangeable."""
    path = bound.latent_paths[name]
    if not (isinstance(path.transition, MarkovChain) and isinstance(path.space.start, Prior)):
        return []
    groups = group_state_parameters(replace(bound, latent_paths={name: path}))
    if any(len({member in bound.priors for member in group}) > 1 for group in groups) or any(
        record.role == "gap" and any(level.column == name for level in record.levels)
        for record in bound.static_parameters.values()
    ):
        return []
    # Under an exchangeable prior, scores that are equal between the states give equal values.
    checked_groups = [*groups, list(path.transition.leave_settings)]
    scores = dict(zip(bound.priors, np.linspace(0.3, 1.3, len(bound.priors)).tolist(), strict=True))
    scores |= {member: scores.get(group[0], 0.0) for group in checked_groups for member in group}
    statics = bound.compute_statics(np.array([[scores[key] for key in bound.priors]]))
    if not all(np.allclose([statics[key] for key in group], statics[group[0]]) for group in checked_groups):
        return []
    inferred = [group for group in groups if group[0] in bound.priors]
    return sorted(inferred, key=lambda group: bound.static_parameters[group[0]].attribute == INTERCEPT)


def _compute_separation(sample: StaticSample, group: list[str]) -> float:
    """Return the smallest gap between the sorted values of `group`, in its posterior SDs."""
    gaps = np.diff(np.sort([sample.values[name] for name in group], axis=0), axis=0)
    means = gaps @ sample.weights
    sds = np.sqrt(np.square(gaps - means[:, None]) @ sample.weights)
    return float((means / np.maximum(sds, np.finfo(float).tiny)).min())
