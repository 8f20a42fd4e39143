"""The mixture of an observation model with lapses and omissions, which every likelihood-based engine uses.

With the lapse rate l, the omission rate o and the observation model's likelihood p, a scored trial has

    likelihood = (1 - o) ((1 - l) p + l p_lapse) + o [the trial was missed] = weight p + floor.

Compiled kernels receive `weight` and `floor` as arrays, and know nothing of lapses or omissions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.models.log_space import MIN_PROBABILITY, compute_log_sum_exp
from trialwise.models.omissions import Omissions
from trialwise.vector_math import log_mixture

MAX_OMISSION_RATE = 1 - 1e-16


class MixtureCoefficients(NamedTuple):
    """(batch, trial) arrays: a trial's log likelihood is logaddexp(log_weight + log p, log_floor)."""

    log_weights: Array
    log_floors: Array


@dataclass(frozen=True, eq=False)
class LapseMixture:
    """The mixture on one subject's trials. Its methods read the rates from `statics`, each of shape (batch,).

    Attributes
    ----------
    lapse_log_likelihood
        (trial,) log p_lapse; 0 on unscored trials.
    scored, censored
        (trial,) masks of the trials that enter the likelihood, and of the missed ones among them.
    omissions
        The omission rates; None if the model has none.
    """

    lapse_log_likelihood: Array
    scored: Array
    censored: Array
    omissions: Omissions | None

    def select_trials(self, trials: Array | slice) -> LapseMixture:
        """Return the mixture on the trials at these indices."""
        omissions = self.omissions and self.omissions.select_trials(trials)
        return LapseMixture(
            self.lapse_log_likelihood[trials], self.scored[trials], self.censored[trials], omissions
        )

    def compute_coefficients(self, statics: Arrays) -> MixtureCoefficients:
        """Return the weight and floor of each trial. They are 0 and 1 on unscored trials."""
        lapse_rate = statics["lapse"][:, None]
        with np.errstate(divide="ignore"):
            log_weights = np.log1p(-lapse_rate) + self.compute_log_non_omission(statics)
            log_floors = self._add_omissions(np.log(lapse_rate) + self.lapse_log_likelihood, statics)
        return MixtureCoefficients(
            np.where(self.scored, log_weights, -np.inf), np.where(self.scored, log_floors, 0.0)
        )

    def compute_log_likelihood(self, non_lapse_log_likelihood: Array, statics: Arrays) -> Array:
        """Return log(weight p + floor) as (batch, trial), from log p, without building the coefficients."""
        terms, lapse_rate = non_lapse_log_likelihood, statics["lapse"][:, None]
        if lapse_rate.any():
            # The lapse term bounds the sum from below, so the ratio to it may underflow without harm.
            terms = self.lapse_log_likelihood + log_mixture(terms - self.lapse_log_likelihood, lapse_rate)
        return self._add_omissions(terms, statics)

    def compute_lapse_probability(self, log_likelihood: Array, statics: Arrays) -> Array:
        """Return the (batch, trial) posterior probability of a lapse, from the mixture's `log_likelihood`."""
        log_ratio = self.lapse_log_likelihood + self.compute_log_non_omission(statics) - log_likelihood
        return statics["lapse"][:, None] * np.exp(log_ratio)

    def compute_log_non_omission(self, statics: Arrays) -> Array | float:
        """Return log(1 - o) on scored trials, and 0 on the others."""
        if self.omissions is None:
            return 0.0
        return np.log1p(-np.minimum(self.omissions.get_rates(statics), MAX_OMISSION_RATE)) * self.scored

    def _add_omissions(self, terms: Array, statics: Arrays) -> Array:
        if self.omissions is None:
            return terms
        terms = terms + self.compute_log_non_omission(statics)
        log_rates = np.log(np.maximum(self.omissions.get_rates(statics), MIN_PROBABILITY))
        log_rates = np.broadcast_to(log_rates, terms.shape)[:, self.censored]
        terms[:, self.censored] = compute_log_sum_exp([terms[:, self.censored], log_rates])
        return terms
