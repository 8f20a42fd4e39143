"""The interface of observation models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.time_limits import find_scorable_timeouts
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.errors import InputError
from trialwise.observations.density_quadrature import integrate_density

OUTCOME_DESCRIPTIONS = {"rt": "response times", "correct": "correctness", "choice": "choices"}


class ObservationModel(ABC):
    """The distribution of one trial's outcomes, given that trial's parameters.

    Methods are called on batches: the arrays in `data` and `parameters` broadcast against each other, and so
    does the result. `data` holds the inputs and, for densities, the outcomes of trials that have them. A
    `timed` model names its outcomes "rt", in seconds, and "response" (0, 1, ...). The likelihood adds lapses,
    missed trials and coarse clocks to it.

    Subclasses are frozen dataclasses, so that a fit can store them.
    """

    # The parameter that is the SD of `residuals`.
    noise_parameter: ClassVar[str] = "sd"
    # Whether `log_survival` accepts an array of deadlines. Otherwise it is called for each distinct one.
    accepts_deadline_arrays: ClassVar[bool] = False

    @property
    def accepts_single_precision(self) -> bool:
        """Whether `log_density` and `factors` are faster, and accurate, with float32 parameters."""
        return False

    @property
    @abstractmethod
    def timed(self) -> bool:
        """Whether it describes response times. A subclass sets `timed = True` or `timed = False`."""

    @abstractmethod
    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        """Declare the parameters.

        Parameters
        ----------
        trials
            One subject's trials, or a design without outcomes.
        time_scale
            The typical response time in seconds, which the default priors should follow.

        Returns
        -------
        dict of str to Parameter
            The range and default prior of each parameter.
        """

    @abstractmethod
    def outcomes(self, trials: Trials) -> dict[str, Array]:
        """Return the scored variables of `trials`, as (trial,) floats that are NaN where unobserved."""

    def inputs(self, trials: Trials) -> dict[str, Array]:
        """Return the design variables of `trials` that the density reads, each of shape (trial,)."""
        return {}

    @abstractmethod
    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        """Draw outcomes.

        Parameters
        ----------
        data
            The `inputs`.
        parameters
            The value of each parameter.
        rng
            The source of all random numbers.

        Returns
        -------
        dict of str to ndarray
            One array for each of the `outcomes`, with the broadcast shape of `data` and `parameters`.
        """

    def format_outcome_columns(self, trials: Trials, outcomes: Arrays) -> dict[str, Array]:
        """Return sampled `outcomes` as table columns, with names and values that `read` detects."""
        return dict(outcomes)

    def describe_scored_variables(self, trials: Trials) -> str:
        """Name the scored variables. Evidence is compared only between models that return the same text."""
        return " and ".join(self.outcomes(trials))

    def responses(self, trials: Trials) -> int:
        """Return the number of possible responses, over which a lapse is uniform; 1 if only rt is scored."""
        return 2

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        """Compute log p(outcomes | parameters). Every engine but the neural one requires it.

        Parameters
        ----------
        data
            The `inputs` and `outcomes`.
        parameters
            The value of each parameter.

        Returns
        -------
        ndarray
            The log density, per second for "rt", with the broadcast shape of `data` and `parameters`.
        """
        raise NotImplementedError

    def log_survival(self, deadline: Any, data: Arrays, parameters: Arrays) -> Array:
        """Compute log P(rt > deadline | parameters). Without it, `log_density` is integrated numerically.

        Parameters
        ----------
        deadline
            The finite time limit, in seconds: a float or, if `accepts_deadline_arrays`, also an array that
            broadcasts with `data`.
        data
            The `inputs`.
        parameters
            The value of each parameter.

        Returns
        -------
        ndarray
            The log probability, summed over responses. It broadcasts with `data` and `parameters`.
        """
        raise NotImplementedError

    def log_cdf(self, data: Arrays, parameters: Arrays) -> Array:
        """Compute the log probability of the response `data["response"]` by the time `data["rt"]`.

        Go/no-go trials require it. The default integrates `log_density` numerically.

        Parameters
        ----------
        data
            The `inputs` and `outcomes`. "rt" is positive, and may be infinite.
        parameters
            The value of each parameter.

        Returns
        -------
        ndarray
            The log integral of the density up to "rt", with the broadcast shape of `data` and `parameters`.
        """
        return integrate_density(self.log_density, data, parameters)

    def factors(self, data: Arrays, parameters: Arrays) -> Sequence[Array]:
        """Return terms that sum to `log_density`. The grid is much faster if none depends on three paths."""
        return [self.log_density(data, parameters)]

    def residuals(self, data: Arrays, parameters: Arrays) -> Array:
        """Return the continuous outcome minus its expectation, if that is normal with SD `noise_parameter`.

        Variational Laplace requires it, and also `log_odds` if a response is scored.
        """
        raise NotImplementedError

    def log_odds(self, data: Arrays, parameters: Arrays) -> Array:
        """Return the log odds of the observed one of two responses. `residuals` are conditional on it."""
        raise NotImplementedError

    def get_validated_outcomes(self, trials: Trials) -> dict[str, Array]:
        """Return `outcomes`. Raise `InputError` if they contradict `timed`, `responses` or the deadline."""
        outcomes = self.outcomes(trials)
        name = type(self).__name__
        if self.timed != ("rt" in outcomes):
            raise InputError(
                f"{name} has timed = {self.timed}, and scores {', '.join(outcomes)}. "
                'A model is timed exactly when one of its outcomes is named "rt".'
            )
        if not self.timed:
            return outcomes
        if set(outcomes) != ({"rt", "response"} if self.responses(trials) > 1 else {"rt"}):
            raise InputError(
                f"{name} scores {', '.join(outcomes)}, and its `responses` gives {self.responses(trials)}. "
                'A timed model scores "rt" and "response", or else "rt" alone with 1 response.'
            )
        has_censored_trials = (trials["scored"] & trials["missed"] & find_scorable_timeouts(trials)).any()
        has_survival = self.implements_method("log_survival") or self.implements_method("log_density")
        if has_censored_trials and not has_survival:
            raise InputError(
                f"{name} has no log_survival, so it cannot score the trials past the deadline. "
                "Implement it, or omit `deadline`."
            )
        return outcomes

    def implements_method(self, method: str) -> bool:
        """Return whether this model overrides the optional `method`."""
        return getattr(type(self), method) is not getattr(ObservationModel, method)


def require_outcome_column(trials: Trials, column: str, model: ObservationModel) -> Array:
    """Return the `column` "rt", "correct" or "choice" as floats. Raise `InputError` if it is missing."""
    if column not in trials:
        accepts_choices = column == "correct" and getattr(model, "coding", "") is None
        alternative = ", or name the responses with `choice`" if accepts_choices else ""
        raise InputError(
            f"{type(model).__name__} needs a column of {OUTCOME_DESCRIPTIONS[column]}, and the data have "
            f"none. Name it with `{column}`{alternative}."
        )
    return np.asarray(trials[column], dtype=float)
