"""Stepping a batch of particles through the trials, for the particle filter, forecasts and simulation.

`TrialStepper` defines what the model does on one trial: `initialize`, then `predict` and `update` in turn.
`run_trials` is the loop, and a `TrialHandler` supplies what differs between its uses: whether outcomes are
scored or sampled, and when particles are resampled.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from trialwise.arrays import MAX_BATCH_CELLS, Array, Arrays, split_draws
from trialwise.dynamics.core.expressions import LatentPathNode, Latents, TrialExpression
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.learners.binding import BoundLearner, LearnerOutputNode
from trialwise.models.binding import BoundModel

# For each learner a (particle or 1, level, size) array, or None before the first trial.
type LearnerStates = Mapping[BoundLearner, Array | None]


@dataclass(frozen=True, eq=False)
class DrawTable:
    """Draws of what is constant while stepping, and a cache of the expressions that they determine.

    `draws` holds the static parameters and any paths that are known on all trials.
    """

    draws: Latents
    first_trial_index: int
    trial_count: int
    _tables: dict[TrialExpression, Array] = field(default_factory=dict)

    def get_trial_values(self, expression: TrialExpression, trial_index: int) -> Array:
        """Return the (draw or 1,) values of `expression` on one trial."""
        if expression not in self._tables:
            self._tables[expression] = self._compute_table(expression)
        table = self._tables[expression]
        return table[:, 0 if table.shape[1] == 1 else trial_index - self.first_trial_index]

    def _compute_table(self, expression: TrialExpression) -> Array:
        draw_count = max(map(len, [*self.draws.statics.values(), *self.draws.latent_paths.values()]))
        batches = split_draws(draw_count, self.trial_count)
        if len(batches) == 1 or not (expression.statics or expression.latent_paths):
            return self._drop_past_trials(expression.evaluate(self.draws))
        return np.vstack(
            [self._drop_past_trials(expression.evaluate(self.draws.take_draws(batch))) for batch in batches]
        )

    def _drop_past_trials(self, values: Array) -> Array:
        if values.shape[1] == 1 or not self.first_trial_index:
            return values
        return values[:, self.first_trial_index :].copy()  # a view would keep the past trials in memory


@dataclass(frozen=True, eq=False)
class DrawAssignment:
    """The (particle,) `indices` of each particle's draw in `table`."""

    table: DrawTable
    indices: Array

    @cached_property
    def statics(self) -> Arrays:
        """The (particle or 1,) values of the static parameters."""
        return _take_rows(self.table.draws.statics, self.indices)


@dataclass(frozen=True, eq=False)
class ParticleState:
    """A batch of particles on one trial. An array with one row holds for all particles.

    Attributes
    ----------
    trial_index
        The trial that was last predicted; before any prediction, the trial before the first.
    assignment
        Each particle's static parameters and known paths.
    path_values
        The (particle,) value of each stepped path.
    learner_states
        The learners' states: before the trial after `predict`, and after it after `update`.
    learner_outputs
        The learners' (particle, 1) outputs on the trial, by name.
    pending_states
        Between `predict` and `update`, the states that follow from the trial's recorded feedback.
    """

    trial_index: int
    assignment: DrawAssignment
    path_values: Arrays
    learner_states: LearnerStates
    learner_outputs: dict[BoundLearner, Arrays] = field(default_factory=dict)
    pending_states: LearnerStates = field(default_factory=dict)

    @property
    def particle_count(self) -> int:
        return len(self.assignment.indices)

    @cached_property
    def latents(self) -> Latents:
        """The particles' values as a batch with one trial."""
        paths = {name: values[:, None] for name, values in self.path_values.items()}
        return Latents(self.assignment.statics, paths, self.learner_outputs)

    def select_particles(self, indices: Array, *, within_draws: bool = False) -> ParticleState:
        """Return the particles at `indices`. `within_draws` states that every position keeps its draw."""
        assignment = self.assignment
        if not within_draws:
            assignment = DrawAssignment(assignment.table, assignment.indices[indices])
        return ParticleState(
            self.trial_index,
            assignment,
            {name: values[indices] for name, values in self.path_values.items()},
            _take_learner_rows(self.learner_states, indices),
            {learner: _take_rows(outputs, indices) for learner, outputs in self.learner_outputs.items()},
            _take_learner_rows(self.pending_states, indices),
        )


@dataclass(frozen=True, eq=False)
class TrialStepper:
    """The model's operations on one trial. Each returns a new state, so that a caller may branch.

    Attributes
    ----------
    bound
        The model and its trials.
    learners
        The learners of which each particle has a state, in the order of `bound.learners`. The outputs of the
        others are computed for all trials at once, from the recorded feedback.
    reports_outputs
        Whether to compute all reported outputs of `learners`, or only those that parameters read.
    """

    bound: BoundModel
    learners: Sequence[BoundLearner]
    reports_outputs: bool = False

    def initialize(
        self,
        draws: Latents,
        draw_indices: Array,
        first_trial_index: int = 0,
        past_paths: Arrays | None = None,
    ) -> ParticleState:
        """Create the particles before a trial.

        Parameters
        ----------
        draws
            (draw or 1,) static parameters, and the (draw or 1, trial) paths that are known and not stepped.
        draw_indices
            (particle,) indices into `draws`.
        first_trial_index
            The trial that is predicted first. Learners run through the recorded trials before it.
        past_paths
            If `first_trial_index` is above 0, each path's (particle, first_trial_index) values.
        """
        trial_count = len(self.bound.trials)
        assignment = DrawAssignment(DrawTable(draws, first_trial_index, trial_count), draw_indices)
        past_paths = past_paths or {}
        learner_states: dict[BoundLearner, Array | None] = dict.fromkeys(self.learners)
        if first_trial_index and self.learners:
            past = Latents(assignment.statics, pad_paths(past_paths, trial_count))
            for learner in self.learners:
                settings = {name: expression.evaluate(past) for name, expression in learner.settings.items()}
                learner_states[learner] = learner.advance_states(None, 0, first_trial_index, settings)[0]
        path_values = {name: path[:, -1] for name, path in past_paths.items()}
        return ParticleState(first_trial_index - 1, assignment, path_values, learner_states)

    def predict(
        self, state: ParticleState, rng: np.random.Generator, proposed_values: Arrays | None = None
    ) -> ParticleState:
        """Advance to the next trial: sample the paths' transitions, and compute the learners' outputs.

        The paths in `proposed_values` take those (particle,) values instead of being sampled.
        """
        path_values = dict(proposed_values or {})
        for name, path in self.bound.latent_paths.items():
            if name not in path_values and name not in state.assignment.table.draws.latent_paths:
                path_values[name] = _sample_next_values(path, state, rng)
        pending_states: dict[BoundLearner, Array] = {}
        predicted = ParticleState(
            state.trial_index + 1, state.assignment, path_values, state.learner_states, {}, pending_states
        )
        # One call gives the outputs, which do not depend on the trial's feedback, and the next states.
        for learner in self.learners:
            pending_states[learner], predicted.learner_outputs[learner] = self._run_learner(
                learner, predicted
            )
        return predicted

    def update(self, state: ParticleState, feedback: Arrays | None = None) -> ParticleState:
        """Complete the predicted trial: update the learners' states.

        `feedback` holds a (particle, 1) "response" and "reward" that replace the recorded ones.
        """
        if not self.learners:
            return state
        if feedback is None:
            return replace(state, learner_states=state.pending_states, pending_states={})
        learner_states: dict[BoundLearner, Array] = {}
        learner_outputs: dict[BoundLearner, Arrays] = {}
        for learner in self.learners:
            learner_states[learner], learner_outputs[learner] = self._run_learner(learner, state, feedback)
        return ParticleState(
            state.trial_index, state.assignment, state.path_values, learner_states, learner_outputs
        )

    def evaluate(self, state: ParticleState, expressions: Mapping[str, TrialExpression]) -> dict[str, Array]:
        """Return the (particle or 1, 1) values of `expressions` on the predicted trial."""
        table = state.assignment.table

        def evaluate_leaf(leaf: TrialExpression) -> Array:
            is_stepped = isinstance(leaf, LearnerOutputNode) and leaf.learner in state.learner_states
            if is_stepped or not state.path_values.keys().isdisjoint(leaf.latent_paths):
                values = leaf.evaluate(state.latents)
                return values if values.shape[1] == 1 else values[:, state.trial_index, None]
            values = table.get_trial_values(leaf, state.trial_index)
            return (values if len(values) == 1 else values.take(state.assignment.indices))[:, None]

        return {name: node.evaluate_from_leaves(evaluate_leaf) for name, node in expressions.items()}

    def evaluate_per_particle(
        self, state: ParticleState, expressions: Mapping[str, TrialExpression]
    ) -> dict[str, Array]:
        """Like `evaluate`, with every array broadcast to (particle, 1)."""
        shape = (state.particle_count, 1)
        return {
            name: values if values.shape == shape else np.broadcast_to(values, shape)
            for name, values in self.evaluate(state, expressions).items()
        }

    def _run_learner(
        self, learner: BoundLearner, state: ParticleState, feedback: Arrays | None = None
    ) -> tuple[Array, dict[str, Array]]:
        return learner.advance_states(
            state.learner_states[learner],
            state.trial_index,
            state.trial_index + 1,
            self.evaluate_per_particle(state, learner.settings),
            learner.reported_outputs if self.reports_outputs else None,
            feedback,
        )


class TrialHandler(ABC):
    """What `run_trials` does with each trial."""

    def propose_paths(self, trial_index: int) -> Arrays:
        """Return the (particle,) values of the paths that the handler samples itself."""
        return {}

    @abstractmethod
    def observe_trial(self, state: ParticleState) -> Arrays | None:
        """Score or sample the predicted trial. Return the feedback for `TrialStepper.update`."""

    def finish_trial(self, state: ParticleState) -> ParticleState:
        """Return the particles from which the next trial is predicted, for example after resampling."""
        return state


def run_trials(
    stepper: TrialStepper, handler: TrialHandler, state: ParticleState, stop: int, rng: np.random.Generator
) -> ParticleState:
    """Step `state` through the trials before index `stop`, and return the state after the last of them."""
    for trial_index in range(state.trial_index + 1, stop):
        state = stepper.predict(state, rng, handler.propose_paths(trial_index))
        feedback = handler.observe_trial(state)
        state = handler.finish_trial(stepper.update(state, feedback))
    return state


def get_path_dependent_learners(bound: BoundModel) -> list[BoundLearner]:
    """Return the learners with a setting that depends on a path, whose states differ between particles."""
    return [
        learner
        for learner in bound.learners.values()
        if any(expression.latent_paths for expression in learner.settings.values())
    ]


def supports_stepping(bound: BoundModel) -> bool:
    """Return whether the expressions read paths only elementwise or through learners."""
    return all(
        isinstance(leaf, LatentPathNode | LearnerOutputNode)
        for expression in bound.reported_expressions.values()
        for leaf in expression.iterate_leaves()
        if leaf.latent_paths
    )


def pad_paths(paths: Arrays, trial_count: int) -> dict[str, Array]:
    """Extend (batch, trial) `paths` to `trial_count` trials by repeating their last values."""
    return {
        name: np.pad(path, [(0, 0), (0, trial_count - path.shape[1])], "edge") for name, path in paths.items()
    }


def _sample_next_values(path: LatentPath, state: ParticleState, rng: np.random.Generator) -> Array:
    """Sample each particle's value of `path` on the trial after `state`."""
    trial_index = state.trial_index + 1
    space, size = path.space, state.particle_count
    if trial_index == 0:
        return space.sample_values(space.start, rng, size)
    values = state.path_values[path.name]
    context = 0.0 if path.context is None else path.context[trial_index]
    settings = path.get_settings(state.assignment.statics, context)
    # A long gap in the trial numbers is crossed in batches of steps, which bounds the memory.
    step_count = int(path.step_counts[trial_index])
    max_steps = max(MAX_BATCH_CELLS // size, 1)
    for first_step in range(0, step_count, max_steps):
        batch_steps = min(max_steps, step_count - first_step)
        values = path.transition.sample_steps(values, batch_steps, settings, space, rng)[:, -1]
    if reset_probability := path.reset_probabilities[trial_index]:
        is_reset = rng.random(size) < reset_probability
        values = np.where(is_reset, space.sample_values(space.landing, rng, size), values)
    return values


def _take_rows(arrays: Arrays, indices: Array) -> dict[str, Array]:
    return {name: values if len(values) == 1 else values[indices] for name, values in arrays.items()}


def _take_learner_rows(learner_states: LearnerStates, indices: Array) -> LearnerStates:
    return {
        learner: states if states is None or len(states) == 1 else states[indices]
        for learner, states in learner_states.items()
    }
