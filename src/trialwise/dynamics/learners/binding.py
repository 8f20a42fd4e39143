"""A learner bound to one subject's trials, and the graph node of its outputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.permuted_trials import PermutedTrials
from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import InseparableError, Latents, TrialExpression, TrialSubset
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import ParameterSpec, Term
from trialwise.dynamics.learners.columns import compute_reset_mask, encode_state_indices
from trialwise.dynamics.learners.feedback import Feedback
from trialwise.dynamics.learners.rule import LearningRule
from trialwise.errors import InputError


@dataclass(frozen=True, eq=False)
class BoundLearner:
    """A learner with its data and settings. Its states are (batch, state, size) arrays.

    Attributes
    ----------
    learner
        The learning rule.
    trials
        The trials in the order in which they were presented.
    settings
        The expression of each setting.
    columns
        The result of `learner.columns`.
    state_indices
        The (trial,) index of the state that each trial uses.
    reset_mask
        The (trial,) mask of the trials before which all states are reinitialised.
    start_mask
        `reset_mask`, and the trials before which only the trial's own state is initialised.
    feedback
        The responses and rewards; None unless the learner is responsive.
    outputs, used_outputs
        The names of the outputs that may drive parameters, and of those that do.
    source_indices
        For permuted trials, the index in `trials` of each permuted trial.
    """

    learner: LearningRule
    trials: Trials
    settings: dict[str, TrialExpression]
    columns: dict[str, Array]
    state_indices: Array
    reset_mask: Array
    start_mask: Array
    feedback: Feedback | None
    outputs: tuple[str, ...]
    used_outputs: list[str] = field(default_factory=list)
    source_indices: Array | None = None

    @property
    def reported_outputs(self) -> tuple[str, ...]:
        return (*self.outputs, *self.learner.hindsight)

    def use_output(self, output: str | None) -> LearnerOutputNode:
        """Record that `output` (by default the first) drives a parameter, and return its node."""
        class_name = type(self.learner).__name__
        output = output or self.outputs[0]
        if output in self.learner.hindsight:
            raise InputError(
                f"{class_name}'s {output} depends on the trial's own response, so it cannot explain that "
                f"response. Use one of {', '.join(self.outputs)}."
            )
        if output not in self.outputs:
            raise InputError(
                f"{class_name} has no output {output!r} for these data. It has {', '.join(self.outputs)}."
            )
        if output not in self.used_outputs:
            self.used_outputs.append(output)
        return LearnerOutputNode(self, output)

    def compute_outputs(self, settings: Arrays, names: Collection[str]) -> dict[str, Array]:
        """Return the (batch, trial) outputs `names`, for `settings` that broadcast to that shape."""
        trial_count = len(self.state_indices)
        if self.source_indices is None:
            return self.advance_states(None, 0, trial_count, settings, names)[1]
        settings = _select_trials(settings, np.argsort(self.source_indices))
        outputs = self.advance_states(None, 0, trial_count, settings, names)[1]
        return {name: values[:, self.source_indices] for name, values in outputs.items()}

    def advance_states(
        self,
        states: Array | None,
        start: int,
        stop: int,
        settings: Arrays,
        output_names: Collection[str] | None = None,
        feedback: Arrays | None = None,
    ) -> tuple[Array, dict[str, Array]]:
        """Run the learner over the trials from `start` up to, and excluding, `stop`.

        Parameters
        ----------
        states
            The states before trial `start`, or None if `start` is 0. They are not modified.
        start, stop
            Trial indices.
        settings
            Arrays that broadcast to (batch, stop - start).
        output_names
            The outputs to compute; by default `used_outputs`.
        feedback
            "response" and "reward" arrays, shaped like `settings`, to use instead of the recorded ones.

        Returns
        -------
        states : ndarray
            The states after trial `stop` - 1.
        outputs : dict of str to ndarray
            A (batch, stop - start) array for each of `output_names`.
        """
        names = self.used_outputs if output_names is None else output_names
        requested = {name: self.reported_outputs.index(name) for name in names}
        if feedback is None:
            feedback = {} if self.feedback is None else self.feedback.get_recorded_feedback(start, stop)
        batch_size = max((len(values) for values in (*settings.values(), *feedback.values())), default=1)
        boundaries = [start, *(start + 1 + np.flatnonzero(self.start_mask[start + 1 : stop])), stop]
        segments = []
        for first, end in pairwise(boundaries):
            window = slice(first - start, end - start)
            segment_settings = _select_trials(settings, window)
            if states is None or self.reset_mask[first]:
                initial = self._compute_initial_state(segment_settings)
                states = np.empty((batch_size, self.state_indices.max() + 1, initial.shape[1]))
                states[:] = initial[:, None]
            else:
                if first == start:  # copy, so that the caller's array is not modified
                    states = np.repeat(states, batch_size if len(states) == 1 else 1, axis=0)
                if self.start_mask[first]:
                    states[:, self.state_indices[first]] = self._compute_initial_state(segment_settings)
            segments.append(
                self.learner.run(
                    states,
                    self.state_indices[first:end],
                    {name: rows[first:end] for name, rows in self.columns.items()},
                    _select_trials(feedback, window),
                    segment_settings,
                    requested,
                )
            )
        assert states is not None
        if len(segments) == 1:
            return states, segments[0]
        return states, {name: np.hstack([segment[name] for segment in segments]) for name in requested}

    def _compute_initial_state(self, settings: Arrays) -> Array:
        """Return the (batch or 1, size) initial state for the first trial of `settings`."""
        first_settings = {name: values[:, 0] for name, values in settings.items()}
        return np.atleast_2d(np.asarray(self.learner.start(self.columns, first_settings), dtype=float))

    def select_trials(self, subset: TrialSubset) -> BoundLearner:
        """Return this learner on `subset`. Raise `InseparableError` if other trials update its states."""
        if self in subset.cache:
            return subset.cache[self]
        indices, source_indices = subset.indices, None
        if self.source_indices is not None:
            indices, source_indices = np.unique(self.source_indices[indices], return_inverse=True)
        segment_indices = np.cumsum(self.reset_mask)
        state_groups = segment_indices * (self.state_indices.max() + 1) + self.state_indices
        if np.isin(state_groups, state_groups[indices]).sum() > len(indices):
            raise InseparableError
        trials = self.trials.take(indices)
        state_indices = np.unique(self.state_indices[indices], return_inverse=True)[1]
        reset_mask = np.diff(segment_indices[indices], prepend=0) != 0
        subset.cache[self] = replace(
            self,
            trials=trials,
            settings={name: node.select_trials(subset) for name, node in self.settings.items()},
            columns={name: rows[indices] for name, rows in self.columns.items()},
            state_indices=state_indices,
            reset_mask=reset_mask,
            start_mask=reset_mask | self.start_mask[indices],
            feedback=self.feedback and Feedback.from_trials(trials, state_indices, reset_mask),
            source_indices=source_indices,
        )
        return subset.cache[self]


def _select_trials(arrays: Arrays, trials: Array | slice) -> dict[str, Array]:
    """Index the trial axis of those (batch, trial or 1) `arrays` that have one."""
    return {name: values if values.shape[1] == 1 else values[:, trials] for name, values in arrays.items()}


@dataclass(frozen=True, eq=False)
class LearnerOutputNode(TrialExpression):
    """The output named `output` of `learner`. It is read from `Latents.cache` if present there."""

    learner: BoundLearner
    output: str

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        return tuple(self.learner.settings.values())

    @cached_property
    def latent_paths(self) -> Mapping[str, Array]:
        all_trials = np.ones(len(self.learner.state_indices), dtype=bool)
        return {name: all_trials for node in self.inputs for name in node.latent_paths}

    @cached_property
    def has_memory(self) -> bool:
        return bool(self.latent_paths)

    def evaluate(self, latents: Latents) -> Array:
        learner = self.learner
        if self.output not in latents.cache.get(learner, ()):
            settings = {name: node.evaluate(latents) for name, node in learner.settings.items()}
            is_used = self.output in learner.used_outputs
            names = learner.used_outputs if is_used else learner.reported_outputs
            latents.cache[learner] = learner.compute_outputs(settings, names)
        return latents.cache[learner][self.output]

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        return LearnerOutputNode(self.learner.select_trials(subset), self.output)


def declare_setting(
    scope: BindingContext, name: str, parameter: Parameter, description: ParameterSpec | None
) -> TrialExpression:
    """Bind a learner's setting `name`. One that is described by a term is bound once, and reported."""
    setting_scope = scope.for_owner(name)
    if not isinstance(description, Term):
        return setting_scope.bind_parameter(parameter, description)
    if name not in scope.components:
        scope.components[name] = setting_scope.bind_parameter(parameter, description)
    return scope.components[name]


def declare_learner(learner: LearningRule, trials: Trials, scope: BindingContext) -> None:
    """Add `learner`, its settings and its outputs to `scope`."""
    source_indices = None
    if isinstance(trials, PermutedTrials):
        source_indices = trials.source_indices
        trials = replace(trials.source, coding=trials.coding)
    columns = learner.columns(trials)
    settings = {
        name: declare_setting(scope, f"{learner.name}.{name}", parameter, getattr(learner, name))
        for name, parameter in learner.settings(trials).items()
    }
    state_indices = encode_state_indices(trials, learner.state)
    reset_mask = compute_reset_mask(trials, learner.reset)
    start_mask = reset_mask.copy()
    if any(scope.static_parameters[name].cue for node in settings.values() for name in node.statics):
        # Each state starts from the settings of its own first trial after a reset, and not another cue's.
        state_groups = np.column_stack([np.cumsum(reset_mask), state_indices])
        start_mask[np.unique(state_groups, axis=0, return_index=True)[1]] = True
    bound = BoundLearner(
        learner=learner,
        trials=trials,
        settings=settings,
        columns=columns,
        state_indices=state_indices,
        reset_mask=reset_mask,
        start_mask=start_mask,
        feedback=Feedback.from_trials(trials, state_indices, reset_mask) if learner.responsive else None,
        outputs=learner.outputs(trials),
        source_indices=source_indices,
    )
    scope.learners.setdefault(learner.name, bound)
    for output in bound.reported_outputs:
        scope.components[f"{learner.name}.{output}"] = LearnerOutputNode(bound, output)
