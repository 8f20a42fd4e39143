"""The numerical interface of a learner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter

# Output names, each with its index in a learner's `outputs` followed by its `hindsight`.
type OutputIndices = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class LearningRule(ABC):
    """A state that each trial updates, and the outputs computed from it. `Learner` describes the fields.

    Attributes
    ----------
    responsive
        Whether responses and their rewards change the state. Simulation is faster if they do not.
    hindsight
        The names of the outputs of `update`. They depend on the trial's response, so they are reported and
        cannot drive a parameter.
    can_diverge
        Whether some settings lead to an impossible state, from which on all outputs are NaN. Those settings
        have the likelihood 0, and simulations from the prior draw again.
    """

    responsive: ClassVar[bool] = True
    hindsight: ClassVar[tuple[str, ...]] = ()
    can_diverge: ClassVar[bool] = False

    name: str = "learner"
    state: str | None = None
    reset: str | None = None

    @abstractmethod
    def settings(self, trials: Trials) -> dict[str, Parameter]:
        """Return the range and default prior of each setting, by the name of its field."""

    @abstractmethod
    def outputs(self, trials: Trials) -> tuple[str, ...]:
        """Return the names of the outputs of `predict`."""

    def columns(self, trials: Trials) -> dict[str, Array]:
        """Return the design variables that the learner reads, as arrays with one row per trial."""
        return {}

    @abstractmethod
    def start(self, columns: Arrays, settings: Arrays) -> Array:
        """Return the (batch or 1, size) initial state, from all rows of `columns` and (batch,) `settings`."""

    def predict(self, state: Array, trial: Arrays, settings: Arrays) -> Arrays:
        """Compute the outputs that are known before the trial's response.

        Parameters
        ----------
        state
            The (batch, size) state before the trial.
        trial
            The trial's row of each of `columns`, and its (batch,) "response" and "reward". Those two are NaN
            where there was none.
        settings
            The (batch,) value of each setting on this trial.

        Returns
        -------
        dict of str to ndarray
            A (batch,) array for each of `outputs`.
        """
        raise NotImplementedError

    def update(self, state: Array, trial: Arrays, settings: Arrays) -> tuple[Array, Arrays]:
        """Return the state after the trial and the `hindsight` outputs. The arguments are as in `predict`."""
        raise NotImplementedError

    def run(
        self,
        states: Array,
        state_indices: Array,
        columns: Arrays,
        feedback: Arrays,
        settings: Arrays,
        requested: OutputIndices,
    ) -> dict[str, Array]:
        """Update `states` in place over consecutive trials, and return the `requested` outputs.

        A subclass that overrides this method with a compiled loop needs no `predict` or `update`.

        Parameters
        ----------
        states
            The (batch, state, size) states.
        state_indices
            The (trial,) index of the state that each trial uses.
        columns
            These trials' rows of `columns`.
        feedback, settings
            "response" and "reward", and each setting. The arrays broadcast to (batch, trial).
        requested
            The outputs to compute.

        Returns
        -------
        dict of str to ndarray
            A (batch, trial) array for each of `requested`.
        """
        shape = (len(states), len(state_indices))
        feedback = {name: np.broadcast_to(values, shape) for name, values in feedback.items()}
        settings = {name: np.broadcast_to(values, shape) for name, values in settings.items()}
        outputs = {name: np.empty(shape) for name in requested}
        for t, state_index in enumerate(state_indices):
            trial = {name: rows[t] for name, rows in columns.items()}
            trial |= {name: values[:, t] for name, values in feedback.items()}
            trial_settings = {name: values[:, t] for name, values in settings.items()}
            predictions = self.predict(states[:, state_index], trial, trial_settings)
            state, hindsight = self.update(states[:, state_index].copy(), trial, trial_settings)
            for name, values in outputs.items():
                values[:, t] = predictions[name] if name in predictions else hindsight[name]
            states[:, state_index] = state
        return outputs
