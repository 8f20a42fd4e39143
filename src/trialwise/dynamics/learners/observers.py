"""The Bayesian observers of Daunizeau et al. (2010), which learn the probability of a binary stimulus."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import DataNode, TrialExpression
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import ParameterSpec, Term
from trialwise.dynamics.learners import observer_kernels
from trialwise.dynamics.learners.base import Learner
from trialwise.dynamics.learners.columns import read_numeric_column
from trialwise.dynamics.learners.kernel_utils import allocate_outputs, copy_contiguous
from trialwise.dynamics.learners.rule import OutputIndices
from trialwise.dynamics.learners.settings import build_scale_parameter
from trialwise.errors import InputError

MIN_TRIALS_PER_CUE = 10
LOG_VARIANCE_SD = 2  # of the default priors
DEFAULT_SIGNAL_SD = math.exp(-2)
# The initial belief of a volatile observer about the log variance of the steps.
INITIAL_LOG_VOLATILITY = -2.0
INITIAL_VOLATILITY_UNCERTAINTY = 1.0


def read_binary_stimuli(trials: Trials, component: object) -> Array:
    """Return each trial's category: 0, 1, or NaN if unknown. Errors name the class of `component`."""
    subject = trials["subject"][0]
    class_name = type(component).__name__
    if "stimulus" not in trials:
        raise InputError(
            f"Subject {subject}: {class_name} needs to know which of two stimuli was shown, and the data "
            "have no stimulus column. Name it with `stimulus`."
        )
    if len(trials.coding.levels) > 2:
        raise InputError(
            f"Subject {subject}: {class_name} needs two stimuli and two responses, and the data have "
            f"{', '.join(trials.coding.levels)}. Divide them in two, with an expression for `stimulus`."
        )
    return np.asarray(trials["stimulus"], dtype=float)


@dataclass(frozen=True, kw_only=True)
class Observer(Learner):
    """The base class of the three observers. `observer_kernels` has their equations.

    The outputs refer to category 1. `prediction` and its `log_odds` precede the stimulus. The others follow
    it: `recognition` (the probability that it was shown; for noisy stimuli only), `prediction_error`
    (recognition minus prediction), and the mean (`association`) and variance (`uncertainty`) of the belief
    about the log odds. `Learner` describes the remaining parameters.

    Parameters
    ----------
    converged
        Whether each update is solved exactly. Otherwise it is one Newton step, which can overshoot.
    signal
        The column of sensory signals, for noisy stimuli. With None, stimuli are unambiguous.
    signal_sd, signal_means
        The SD of the normally distributed signal, and its mean in each category.
    """

    responsive: ClassVar = False
    kind: ClassVar[int]
    typical_log_omega: ClassVar[float] = 0.0

    name: str = "observer"
    converged: bool = True
    signal: str | None = None
    signal_sd: ParameterSpec = DEFAULT_SIGNAL_SD
    signal_means: tuple[float, float] = (-1.0, 1.0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "signal_means", tuple(self.signal_means))
        if len(set(self.signal_means)) != 2 or self.signal_sd == 0:
            raise InputError(
                f"{type(self).__name__} needs two different `signal_means` and a `signal_sd` above 0; "
                f"got {self.signal_means} and {self.signal_sd}."
            )

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        return {} if self.signal is None else {"signal_sd": build_scale_parameter(-2, LOG_VARIANCE_SD)}

    def outputs(self, trials: Trials) -> tuple[str, ...]:
        names: tuple[str, ...] = observer_kernels.BELIEF_OUTPUT_NAMES
        if self.kind == observer_kernels.VOLATILE:
            names = observer_kernels.OUTPUT_NAMES
        return tuple(name for name in names if self.signal or name != "recognition")

    def columns(self, trials: Trials) -> dict[str, Array]:
        subject = trials["subject"][0]
        if self.signal is None:
            stimuli = read_binary_stimuli(trials, self)
            evidence = np.inf * (stimuli - 0.5)
        else:
            stimuli = read_numeric_column(trials, self.signal)
            mean_0, mean_1 = self.signal_means
            evidence = (mean_1 - mean_0) * (stimuli - (mean_0 + mean_1) / 2)
        if len(np.unique(stimuli[~np.isnan(stimuli)])) < 2:
            raise InputError(
                f"Subject {subject}: the {self.signal or 'stimulus'} is the same on every trial, so an "
                "observer has nothing to learn. Check `stimulus`, or drop the subject with `where`."
            )
        if self.state is None and "cue" in trials:
            counts = trials.frame["cue"].value_counts()
            if counts.min() < MIN_TRIALS_PER_CUE:
                raise InputError(
                    f"Subject {subject}: the cue '{counts.idxmin()}' has too few trials to learn from "
                    f"({counts.min()}, and an observer needs {MIN_TRIALS_PER_CUE}). "
                    "Check `cue`, or leave those trials out with `where`."
                )
        return {"evidence": evidence}

    def start(self, columns: Arrays, settings: Arrays) -> Array:
        variance = settings["variance"]
        initial = [0.5, 0.0, math.nan, INITIAL_LOG_VOLATILITY, INITIAL_VOLATILITY_UNCERTAINTY]
        state = np.tile(initial, (len(variance), 1))  # the columns are p, m, v, mh and vh
        state[:, 2] = variance
        return state

    def run(
        self,
        states: Array,
        state_indices: Array,
        columns: Arrays,
        feedback: Arrays,
        settings: Arrays,
        requested: OutputIndices,
    ) -> dict[str, Array]:
        evidence = columns["evidence"][None]
        if self.signal is not None:
            evidence = evidence / np.square(settings["signal_sd"])
        omega = settings.get("volatility", settings["variance"])
        kernel_rows = {name: observer_kernels.OUTPUT_NAMES.index(name) for name in requested}
        output_indices, buffer, outputs = allocate_outputs(kernel_rows, len(states), len(state_indices))
        observer_kernels.run_observer(
            self.kind,
            self.converged,
            states,
            state_indices,
            copy_contiguous(evidence),
            copy_contiguous(omega),
            output_indices,
            buffer,
        )
        return outputs


@dataclass(frozen=True)
class StaticObserver(Observer):
    """An observer that models the log odds of the stimulus as constant. See also `Observer`.

    Parameters
    ----------
    variance
        The variance of its initial belief about the log odds.
    """

    kind: ClassVar = observer_kernels.STATIC

    variance: ParameterSpec | None = None

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        return {"variance": build_scale_parameter(0, LOG_VARIANCE_SD)} | super().settings(trials)


@dataclass(frozen=True)
class DynamicObserver(Observer):
    """An observer that models the log odds of the stimulus as a random walk. See also `Observer`.

    Parameters
    ----------
    volatility
        The variance of one trial's step.
    variance
        The variance of its initial belief about the log odds.
    """

    kind: ClassVar = observer_kernels.DYNAMIC
    typical_log_omega: ClassVar = -1.0

    volatility: ParameterSpec | None = None
    variance: ParameterSpec = 1.0

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        settings = {
            "volatility": build_scale_parameter(self.typical_log_omega, LOG_VARIANCE_SD),
            "variance": build_scale_parameter(0, LOG_VARIANCE_SD),
        }
        return settings | super().settings(trials)


@dataclass(frozen=True)
class VolatileObserver(DynamicObserver):
    """A dynamic observer that also models the log variance of the steps as a random walk.

    Its belief about the log variance has the mean `log_volatility` and the variance `volatility_uncertainty`,
    which start at -2 and 1. Both are outputs. See also `Observer`.

    Parameters
    ----------
    volatility
        The variance of one trial's step in the log variance.
    variance
        The variance of its initial belief about the log odds.
    """

    kind: ClassVar = observer_kernels.VOLATILE
    typical_log_omega: ClassVar = -3.0


@dataclass(frozen=True)
class Recognition(Term):
    """P(category 1 | stimulus): the `recognition` of the model's noisy observer, or else the category."""

    def bind(self, scope: BindingContext) -> TrialExpression:
        noisy_observers = [
            bound for bound in scope.learners.values() if getattr(bound.learner, "signal", None)
        ]
        if len(noisy_observers) > 1:
            raise InputError(
                f'Several observers have a `signal`. Select one: {scope.name}=observer["recognition"].'
            )
        if noisy_observers:
            return noisy_observers[0].use_output("recognition")
        return DataNode(np.nan_to_num(read_binary_stimuli(scope.trials, self), nan=0.5))
