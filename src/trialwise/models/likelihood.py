"""One subject's likelihood: which trials are scored, and by which term.

`mixture` adds lapses and omissions, `censoring` and `imputation` score trials without a time, and
`tick_quadrature` scores times on a coarse clock. `truncation` renormalises all of these.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.time_limits import DEADLINE_COLUMN
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models import censoring, lapses, tick_quadrature
from trialwise.models.clock import TICK_COLUMN
from trialwise.models.distinct_trials import find_distinct_trials, select_trial_parameters
from trialwise.models.imputation import Imputation, encode_rows, list_imputations
from trialwise.models.log_space import compute_log_sum_exp
from trialwise.models.mixture import LapseMixture
from trialwise.models.omissions import Omissions, find_censored_trials, has_omissions
from trialwise.models.response_window import build_response_window
from trialwise.models.truncation import Truncation, build_truncation_columns
from trialwise.observations.base import ObservationModel

# The phrases by which `Likelihood.comparability_key` names the assumptions about the data.
CLOCK_PHRASE = "in ticks of"
OMISSION_PHRASE = "omitted or"
WITHHELD_PHRASE = "withheld or"
TRUNCATION_PHRASE = "truncated to"

type TrialFunction = Callable[[Arrays, Arrays], Array]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The likelihood of one subject's trials, given each trial's parameters.

    Under truncation, every method but `compute_lapse_probability` takes "no lapse" to mean the renormalised
    term that `mixture` mixes with lapses.

    Attributes
    ----------
    observation
        The observation model.
    data
        Its inputs and outcomes, the time limits and the ticks of a coarse clock, each of shape (trial,).
    observed, censored
        (trial,) masks of the trials scored by their density, and by the probability of no response by their
        deadline. Others add nothing.
    mixture
        The lapses and omissions.
    comparability_key
        Names the variables and trials scored, the time limits and the clock. Evidence is comparable only
        between equal keys. It is stored with a fit, so its wording is fixed.
    node_count
        The number of nodes that average the density over a tick; 0 if times are exact.
    response_count
        The number of responses of a timed model; otherwise 0.
    data_codes, design_codes
        (trial,) integers, equal only for trials whose `data` are equal, or whose inputs and limits are.
    imputations
        The values over which blank inputs of censored trials are marginalised.
    truncation
        The renormalisation of truncated times, or None.
    """

    observation: ObservationModel
    data: dict[str, Array]
    observed: Array
    censored: Array
    mixture: LapseMixture
    comparability_key: str
    node_count: int
    response_count: int
    data_codes: Array
    design_codes: Array
    imputations: list[Imputation]
    truncation: Truncation | None

    @staticmethod
    def from_trials(
        observation: ObservationModel,
        trials: Trials,
        time_scale: float,
        omissions: Omissions | None,
        lapse_rate: float | None,
    ) -> Likelihood:
        """Build the likelihood of `trials`. `lapse_rate` is None if it is inferred.

        Raises `InputError` if no trial has an outcome to score.
        """
        outcomes = observation.get_validated_outcomes(trials)
        inputs = observation.inputs(trials)
        data = inputs | outcomes
        variables = observation.describe_scored_variables(trials)
        observed = trials["scored"] & np.isfinite(list(outcomes.values())).all(axis=0)
        if not observed.any():
            raise InputError(f"Subject {trials.subjects[0]} has no trial with a {variables} to score.")
        censored = find_censored_trials(trials) & observation.timed
        lapse_log_likelihood = np.zeros(len(trials))
        key_parts = [f"{variables} on {observed.sum()} trials"]
        digest = hashlib.sha256(np.packbits([observed, censored]).tobytes())
        node_count = response_count = 0
        design_codes, truncation = np.arange(len(trials)), None
        if observation.timed:
            response_count = observation.responses(trials)
            window = build_response_window(observation, trials)
            times = outcomes["rt"][observed]
            lapse_log_likelihood[observed] = lapses.compute_log_density(times, time_scale, response_count)
            lapse_log_likelihood[censored] = lapses.compute_log_no_response(
                window.deadline[censored], time_scale, response_count, window.withheld_code
            )
            if TICK_COLUMN in trials:
                data[TICK_COLUMN] = trials[TICK_COLUMN]
                max_tick = trials[TICK_COLUMN].max()
                node_count = tick_quadrature.count_quadrature_nodes(max_tick, time_scale)
                key_parts.append(f"{CLOCK_PHRASE} {1000 * max_tick:.3g} ms")
            limits = {censoring.DEADLINE_KEY: window.deadline}
            if window.withheld_code is not None:
                limits[censoring.WITHHELD_KEY] = window.withheld_code
            if censored.any():
                data |= limits
                key_parts.append(_describe_censoring(trials, window.deadline[censored]))
            if DEADLINE_COLUMN in trials and np.unique(window.deadline[censored]).size > 1:
                digest.update(window.deadline[censored].round(6).tobytes())
            if trials.coding.truncation:
                truncation = Truncation(observation, response_count, lapse_rate)
                data |= limits
                data |= build_truncation_columns(window, lapse_log_likelihood, time_scale, response_count)
                design_codes = encode_rows(
                    {**inputs, **limits, "low limit": window.low, "high limit": window.high}
                )
                key_parts.append("{} {:g} to {:g} s".format(TRUNCATION_PHRASE, *trials.coding.truncation))
        elif "response" in outcomes:
            lapse_log_likelihood[observed] = -np.log(observation.responses(trials))
        return Likelihood(
            observation=observation,
            data=data,
            observed=observed,
            censored=censored,
            mixture=LapseMixture(lapse_log_likelihood, observed | censored, censored, omissions),
            comparability_key=" ".join([*key_parts, f"#{digest.hexdigest()[:8]}"]),
            node_count=node_count,
            response_count=response_count,
            data_codes=encode_rows(data) if node_count or censored.any() else np.arange(len(trials)),
            design_codes=design_codes,
            imputations=list_imputations(inputs, observed, censored) if omissions else [],
            truncation=truncation,
        )

    @property
    def scored(self) -> Array:
        """The (trial,) mask of the trials that are observed or censored."""
        return self.observed | self.censored

    @cached_property
    def untruncated(self) -> Likelihood:
        """The likelihood before `truncation` renormalises it."""
        return replace(self, truncation=None)

    def select_trials(self, trials: Array | slice) -> Likelihood:
        """Return the likelihood of the trials at these indices."""
        return replace(
            self,
            data={name: column[trials] for name, column in self.data.items()},
            observed=self.observed[trials],
            censored=self.censored[trials],
            mixture=self.mixture.select_trials(trials),
            data_codes=self.data_codes[trials],
            design_codes=self.design_codes[trials],
        )

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        """Return the observation model's log density, averaged over the tick if the clock is coarse."""
        if self.truncation:
            return self._renormalize(self.untruncated.log_density(data, parameters), data, parameters)
        if self.node_count:
            return tick_quadrature.compute_average_log_density(
                self.observation, data, parameters, self.node_count
            )
        return self.observation.log_density(data, parameters)

    def factors(self, data: Arrays, parameters: Arrays) -> Sequence[Array]:
        """Return terms that sum to the log density at the exact time `data["rt"]`."""
        if self.truncation:
            return [self._renormalize(self.observation.log_density(data, parameters), data, parameters)]
        return self.observation.factors(data, parameters)

    def log_survival(self, data: Arrays, parameters: Arrays) -> Array:
        """Return log P(no response by the deadline), averaged over the `imputations` of blank inputs."""
        if self.truncation:
            return self._renormalize(self.untruncated.log_survival(data, parameters), data, parameters)
        if not self.imputations:
            return self._compute_log_survival(data, parameters)
        return compute_log_sum_exp(
            self._compute_log_survival(imputation.fill_blanks(data), parameters) + imputation.log_frequency
            for imputation in self.imputations
        )

    def compute_non_lapse_log_likelihood(self, parameters: Arrays) -> Array:
        """Return the (batch, trial) log likelihood given that no trial was a lapse or an omission.

        `parameters` broadcast to (batch, trial).
        """
        if self.truncation:
            terms = self.untruncated.compute_non_lapse_log_likelihood(parameters)
            mass = self._compute_remaining_mass(parameters)
            return np.where(self.scored, self.truncation.renormalize(terms, mass, self.data, parameters), 0.0)
        trial_count = len(self.observed)
        density_codes = self.data_codes if self.node_count else None
        if self.observed.all():
            log_density = self._evaluate_on_trials(self.log_density, self.observed, density_codes, parameters)
            return np.broadcast_to(log_density, (log_density.size // trial_count, trial_count))
        terms = np.zeros((max(len(values) for values in parameters.values()), trial_count))
        for function, mask, codes in (
            (self.log_density, self.observed, density_codes),
            (self.log_survival, self.censored, self.data_codes),
        ):
            if mask.any():
                terms[:, mask] = self._evaluate_on_trials(function, mask, codes, parameters)
        return terms

    def compute_pointwise_log_likelihood(self, parameters: Arrays, statics: Arrays) -> Array:
        """Return the (batch, trial) log likelihood, with the lapse and omission rates in `statics`."""
        return self.mixture.compute_log_likelihood(self.compute_non_lapse_log_likelihood(parameters), statics)

    def compute_lapse_probability(self, parameters: Arrays, statics: Arrays) -> Array:
        """Return the (batch, trial) probability of a lapse, given the trial's parameters and outcome."""
        log_likelihood = self.compute_pointwise_log_likelihood(parameters, statics)
        if self.truncation:
            log_likelihood = log_likelihood + np.log(self._compute_remaining_mass(parameters))
        return self.mixture.compute_lapse_probability(log_likelihood, statics)

    def _compute_log_survival(self, data: Arrays, parameters: Arrays) -> Array:
        return censoring.compute_log_no_response(
            self.observation, data[censoring.DEADLINE_KEY], self.response_count, data, parameters
        )

    def _renormalize(self, log_likelihood: Array, data: Arrays, parameters: Arrays) -> Array:
        assert self.truncation is not None
        mass = self.truncation.compute_remaining_mass(data, parameters)
        return self.truncation.renormalize(log_likelihood, mass, data, parameters)

    def _compute_remaining_mass(self, parameters: Arrays) -> Array:
        """The (batch, trial) probability that truncation does not remove a trial; 1 on unscored trials."""
        assert self.truncation is not None
        scored = self.scored
        mass = np.ones((max(len(values) for values in parameters.values()), len(scored)))
        if scored.any():
            function = self.truncation.compute_remaining_mass
            mass[:, scored] = self._evaluate_on_trials(function, scored, self.design_codes, parameters)
        return mass

    def _evaluate_on_trials(
        self, function: TrialFunction, mask: Array, codes: Array | None, parameters: Arrays
    ) -> Array:
        """Evaluate `function` on the trials in `mask`; once for equal `codes` and parameters."""
        data = self.data
        if not mask.all():
            indices = np.flatnonzero(mask)
            data = {name: column[indices] for name, column in data.items()}
            parameters = select_trial_parameters(parameters, indices)
        if codes is None or len(mask) == 1 or not (distinct := find_distinct_trials(codes[mask], parameters)):
            return function(data, parameters)
        first, inverse = distinct
        terms = function(
            {name: column[first] for name, column in data.items()}, select_trial_parameters(parameters, first)
        )
        return np.broadcast_to(terms, (*terms.shape[:-1], len(first))).take(inverse, axis=-1)


def _describe_censoring(trials: Trials, deadlines: Array) -> str:
    """The part of the comparability key for the censored trials, which have these `deadlines`."""
    cause = f"{OMISSION_PHRASE} past" if has_omissions(trials) else "past"
    cause = f"{WITHHELD_PHRASE} past" if trials.coding.go_nogo else cause
    limit = f"{deadlines[0]:g} s" if (deadlines == deadlines[0]).all() else "their deadlines"
    return f"and {len(deadlines)} {cause} {limit}"
