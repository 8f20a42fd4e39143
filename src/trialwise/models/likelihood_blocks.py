"""Splitting a bound model into blocks of trials that share no inferred parameter."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import InseparableError, TrialSubset
from trialwise.dynamics.core.static_parameters import CUE_COLUMN
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.likelihood import Likelihood
from trialwise.models.omissions import Omissions


@dataclass(frozen=True, eq=False, kw_only=True)
class LikelihoodBlock(BoundModel):
    """A bound model restricted to some trials, with the inferred parameters that only those depend on."""

    block_likelihood: Likelihood

    @cached_property
    def likelihood(self) -> Likelihood:
        return self.block_likelihood


def find_likelihood_blocks(bound: BoundModel) -> dict[str, BoundModel]:
    """Split `bound` into independent blocks, one for each cue.

    Returns
    -------
    dict of str to BoundModel
        The blocks by label. Their priors partition those of `bound`, and their likelihoods multiply to its
        likelihood. It is empty unless every inferred parameter belongs to one cue, and the expression graph
        of each cue's trials contains no other cue's parameter or learner state.

    Raises
    ------
    InputError
        If a block has no scored trial, or too little data for a learner.
    """
    if CUE_COLUMN not in bound.trials or not bound.priors or bound.latent_paths or bound.transforms:
        return {}
    trial_indices = {str(cue): rows for cue, rows in bound.trials.frame.groupby(CUE_COLUMN).indices.items()}
    prior_names: dict[str, list[str]] = {label: [] for label in trial_indices}
    for name in bound.priors:
        record = bound.static_parameters[name]
        if record.attribute is not None or not record.levels or record.levels[-1].label not in prior_names:
            return {}
        prior_names[record.levels[-1].label].append(name)
    try:
        blocks = {
            label: _build_block(bound, rows, prior_names[label]) for label, rows in trial_indices.items()
        }
    except InseparableError:
        return {}
    for label, block in blocks.items():
        if not block.likelihood.observed.any():
            raise InputError(f"Cue '{label}': subject {block.trials.subjects[0]} has no trial to score.")
        try:
            for learner in block.learners.values():
                learner.learner.columns(learner.trials)
        except InputError as error:
            raise InputError(f"Cue '{label}': {error}") from None
    return blocks


def _build_block(bound: BoundModel, indices: Array, prior_names: list[str]) -> BoundModel:
    """Restrict `bound` to the trials at `indices`, which may depend on no unknown but `prior_names`."""
    subset = TrialSubset(np.asarray(indices))
    parameters = {name: node.select_trials(subset) for name, node in bound.parameters.items()}
    used_names = set[str]().union(*(node.statics for node in parameters.values()))
    omissions = None
    if bound.omissions is not None:
        used_codes, codes = np.unique(bound.omissions.index[indices], return_inverse=True)
        omissions = Omissions(tuple(bound.omissions.names[code] for code in used_codes), codes)
        used_names.update(omissions.names)
    if not used_names & bound.priors.keys() <= set(prior_names):
        raise InseparableError
    likelihood = bound.likelihood.select_trials(indices)
    values = {field.name: getattr(bound, field.name) for field in fields(BoundModel)}
    values |= {
        "trials": bound.trials.take(indices),
        "priors": {name: bound.priors[name] for name in prior_names},
        "parameters": parameters,
        "components": {},
        "design": {name: column[indices] for name, column in bound.design.items()},
        "learners": {
            name: subset.cache[learner] for name, learner in bound.learners.items() if learner in subset.cache
        },
        "omissions": omissions,
    }
    mixture = replace(likelihood.mixture, omissions=omissions)
    return LikelihoodBlock(**values, block_likelihood=replace(likelihood, mixture=mixture))
