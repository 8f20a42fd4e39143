"""Sampling paths and outcomes from a bound model."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.learners.binding import BoundLearner
from trialwise.models import clock
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.history import SimulatedHistory, find_outcome_readers
from trialwise.models.prior_sampling import sample_prior_latents
from trialwise.models.recorded_outcomes import OutcomeSampler, find_unrecorded_times
from trialwise.models.stepping import ParticleState, TrialHandler, TrialStepper, run_trials


@dataclass(frozen=True)
class Simulation:
    """A batch of simulated subjects. `statics` have shape (batch,), and all other arrays (batch, trial).

    Attributes
    ----------
    statics, latent_paths, parameters
        The true values, by name.
    outcomes
        The recorded outcomes; NaN on missed trials.
    lapse_mask
        Which trials were lapses.
    rewards
        If the design has one column of the chosen option's reward, its values for the simulated choices.
    components
        The model's components, if they depend on the simulated responses through a learner or a lag.
    """

    statics: Arrays
    latent_paths: Arrays
    parameters: Arrays
    outcomes: Arrays
    lapse_mask: Array
    rewards: Arrays = field(default_factory=dict)
    components: Arrays = field(default_factory=dict)


def simulate_from_prior(
    bound: BoundModel, rng: np.random.Generator, size: int, fixed_statics: Arrays | None = None
) -> Simulation:
    """Simulate `size` subjects from the prior. `fixed_statics` holds (size or 1,) values that replace it."""
    return simulate_responses(bound, sample_prior_latents(bound, rng, size, fixed_statics), rng, size)


def simulate_responses(
    bound: BoundModel, latents: Latents, rng: np.random.Generator, size: int
) -> Simulation:
    """Simulate the outcomes of `size` subjects, given their static parameters and paths in `latents`."""
    if readers := find_outcome_readers(bound):
        bound = bind_model(bound.model, bound.trials, bound.time_scale, simulates_history=True)
    if readers or any(learner.feedback for learner in bound.learners.values()):
        return _simulate_sequentially(bound, latents, SimulatedHistory(bound, readers, size), rng, size)
    shape = (size, len(bound.trials))
    parameters = {
        name: np.broadcast_to(values, shape) for name, values in bound.evaluate_parameters(latents).items()
    }
    inputs = bound.model.observation.inputs(bound.trials)
    outcomes, lapse_mask = sample_outcomes(bound, inputs, parameters, latents, rng)
    return Simulation(latents.statics, latents.latent_paths, parameters, outcomes, lapse_mask)


def sample_outcomes(
    bound: BoundModel,
    inputs: Arrays,
    parameters: Arrays,
    latents: Latents,
    rng: np.random.Generator,
    window: slice = slice(None),
) -> tuple[dict[str, Array], Array]:
    """Sample outcomes as they would be recorded: with lapses, time limits and the clock's rounding.

    Parameters
    ----------
    bound
        The model and its trials.
    inputs, parameters
        The observation model's (trial,) inputs and (batch, trial) parameters, on the trials in `window`.
    latents
        Holds the lapse and omission rates.
    rng
        The random number generator.
    window
        The trials to sample.

    Returns
    -------
    outcomes : dict of str to ndarray
        (batch, trial) values; NaN on missed trials. A withheld response has a code and no time.
    lapse_mask : ndarray
        (batch, trial) booleans.
    """
    trials, observation = bound.trials, bound.model.observation
    sampler = OutcomeSampler(observation, bound.time_scale, bound.response_count)
    lapse_rate = latents.statics["lapse"][:, None]
    if not observation.timed:
        return sampler.sample_with_lapses(inputs, parameters, lapse_rate, rng)
    limits = bound.response_window.select_trials(window)
    if trials.coding.truncation:
        outcomes, lapse_mask = sampler.sample_truncated(inputs, parameters, lapse_rate, limits, rng)
    else:
        outcomes, lapse_mask = sampler.sample_with_lapses(inputs, parameters, lapse_rate, rng)
    has_no_time = find_unrecorded_times(outcomes, limits)
    if bound.omissions and np.isfinite(limits.deadline).any():
        omission_rates = bound.omissions.select_trials(window).get_rates(latents.statics)
        has_no_time |= rng.random(has_no_time.shape) < omission_rates
    if has_no_time.any():
        blanks = {} if limits.withheld_code is None else {"response": limits.withheld_code}
        outcomes = {
            name: np.where(has_no_time, blanks.get(name, np.nan), values) for name, values in outcomes.items()
        }
    if clock.TICK_COLUMN in trials:
        ticks, offsets = trials[clock.TICK_COLUMN][window], trials[clock.OFFSET_COLUMN][window]
        outcomes["rt"] = clock.round_times(outcomes["rt"], ticks, offsets)
    return outcomes, lapse_mask


class TrialSample(NamedTuple):
    """One simulated trial, as (particle, 1) arrays."""

    parameters: Arrays
    outcomes: Arrays
    lapse_mask: Array


class TrialSampler(TrialHandler):
    """Steps through trials without observing them: learners receive feedback on sampled responses."""

    def __init__(self, stepper: TrialStepper, rng: np.random.Generator) -> None:
        self._stepper = stepper
        self._rng = rng
        self._inputs = stepper.bound.model.observation.inputs(stepper.bound.trials)
        self._reward_source = next(
            (learner.feedback for learner in stepper.learners if learner.feedback), None
        )

    def sample_trial(self, state: ParticleState) -> TrialSample:
        """Sample the outcomes of the predicted trial, once for each particle."""
        bound = self._stepper.bound
        window = slice(state.trial_index, state.trial_index + 1)
        inputs = {name: column[window] for name, column in self._inputs.items()}
        parameters = self._stepper.evaluate_per_particle(state, bound.parameters)
        outcomes, lapse_mask = sample_outcomes(bound, inputs, parameters, state.latents, self._rng, window)
        return TrialSample(parameters, outcomes, lapse_mask)

    def observe_trial(self, state: ParticleState) -> Arrays | None:
        if self._reward_source is None:
            return None
        return self._sample_feedback(state, self.sample_trial(state))

    def _sample_feedback(self, state: ParticleState, sample: TrialSample) -> Arrays:
        assert self._reward_source is not None
        response = sample.outcomes.get("response")
        if response is None:
            response = np.full((state.particle_count, 1), np.nan)
        reward = self._reward_source.sample_rewards(state.trial_index, response[:, 0], self._rng)
        return {"response": response, "reward": reward[:, None]}


class _RecordingSampler(TrialSampler):
    """A `TrialSampler` that keeps every trial's sample, reward and learner outputs, and its history."""

    def __init__(
        self, stepper: TrialStepper, history: SimulatedHistory, rng: np.random.Generator, size: int
    ) -> None:
        super().__init__(stepper, rng)
        self._history = history
        shape = (size, len(stepper.bound.trials))
        self.samples: list[TrialSample] = []
        self.rewards = np.empty(shape)
        self.learner_outputs: dict[BoundLearner, dict[str, Array]] = {
            learner: {name: np.empty(shape) for name in learner.reported_outputs}
            for learner in stepper.learners
        }

    def observe_trial(self, state: ParticleState) -> Arrays | None:
        self.samples.append(self.sample_trial(state))
        self._history.record_outcomes(state.trial_index, self.samples[-1].outcomes)
        if self._reward_source is None:
            return None
        feedback = self._sample_feedback(state, self.samples[-1])
        self.rewards[:, state.trial_index] = feedback["reward"][:, 0]
        return feedback

    def finish_trial(self, state: ParticleState) -> ParticleState:
        for learner, outputs in self.learner_outputs.items():
            for name, values in outputs.items():
                values[:, state.trial_index] = state.learner_outputs[learner][name][:, 0]
        if state.trial_index + 1 < len(self._stepper.bound.trials):
            self._history.update_regressors(state.trial_index + 1)
        return state


def _simulate_sequentially(
    bound: BoundModel, latents: Latents, history: SimulatedHistory, rng: np.random.Generator, size: int
) -> Simulation:
    """Simulate trial by trial, since each response changes the learners' states and the lagged regressors."""
    statics, paths = latents.statics, latents.latent_paths
    stepper = TrialStepper(bound, list(bound.learners.values()), reports_outputs=True)
    sampler = _RecordingSampler(stepper, history, rng, size)
    state = stepper.initialize(Latents(statics, paths, history.changes), np.arange(size))
    run_trials(stepper, sampler, state, len(bound.trials), rng)
    simulated = Latents(statics, paths, {**history.changes, **sampler.learner_outputs})
    has_feedback = any(learner.feedback for learner in stepper.learners)
    return Simulation(
        statics=statics,
        latent_paths=paths,
        parameters=_join_trials([sample.parameters for sample in sampler.samples]),
        outcomes=_join_trials([sample.outcomes for sample in sampler.samples]),
        lapse_mask=np.hstack([sample.lapse_mask for sample in sampler.samples]),
        rewards={bound.trials.rewards[0]: sampler.rewards}
        if has_feedback and len(bound.trials.rewards) == 1
        else {},
        components={name: expression.evaluate(simulated) for name, expression in bound.components.items()},
    )


def _join_trials(trials: list[Arrays]) -> dict[str, Array]:
    return {name: np.hstack([trial[name] for trial in trials]) for name in trials[0]}
