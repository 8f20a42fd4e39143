"""The hierarchical Gaussian filter (Mathys et al., 2011) for a binary input."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import ParameterSpec
from trialwise.dynamics.learners.base import Learner
from trialwise.dynamics.learners.feedback import get_response_labels
from trialwise.dynamics.learners.kernel_utils import (
    allocate_outputs,
    compile_kernel,
    copy_contiguous,
    get_broadcast_element,
)
from trialwise.dynamics.learners.observers import read_binary_stimuli
from trialwise.dynamics.learners.rule import OutputIndices
from trialwise.dynamics.learners.settings import build_scale_parameter
from trialwise.errors import InputError
from trialwise.priors import HalfNormal, Normal

# The kernel's outputs in its order, apart from the responses' two values, which follow "difference".
_LEADING_OUTPUTS = ("prediction", "log_odds", "difference")
_BELIEF_OUTPUTS = ("prediction_error", "surprise", "association", "uncertainty")
_VOLATILITY_OUTPUTS = ("log_volatility", "volatility_uncertainty")
_OUTPUT_COUNT = len(_LEADING_OUTPUTS) + 2 + len(_BELIEF_OUTPUTS) + len(_VOLATILITY_OUTPUTS)
_TONIC_VOLATILITY_SD = 4.0
# Larger beliefs count as diverged. Their squares would overflow the single precision of stored paths.
_MAX_BELIEF = 1e15


@dataclass(frozen=True)
class HierarchicalGaussianFilter(Learner):
    """An observer of a binary stimulus, whose log odds (level 2) walk with a volatility (level 3) that walks.

    The defaults are those of the HGF toolbox. Outputs refer to category 1. `prediction`, its `log_odds`, and
    each response's `value[<response>]`, whose `difference` is the log odds of the correct or upper response,
    precede the stimulus. The others follow it: `prediction_error`, `surprise` in nats, level 2's mean
    `association` and variance `uncertainty`, and level 3's `log_volatility` and `volatility_uncertainty`.

    Settings under which a precision turns negative have the likelihood 0. A blank stimulus changes no belief.
    `Learner` describes the remaining parameters.

    Parameters
    ----------
    levels
        2 or 3. With 2, the variance of a step in the log odds is exp(`omega2`).
    omega2, omega3
        The tonic log volatility of levels 2 and 3.
    kappa
        The coupling: with 3 levels, a step's variance is exp(`kappa` * level 3's mean + `omega2`).
    mean2, variance2, mean3, variance3
        The initial beliefs.
    """

    responsive: ClassVar = False
    can_diverge: ClassVar = True

    levels: Literal[2, 3] = 3
    omega2: ParameterSpec | None = None
    omega3: ParameterSpec | None = None
    kappa: ParameterSpec = 1.0
    mean2: ParameterSpec = 0.0
    variance2: ParameterSpec = 0.1
    mean3: ParameterSpec = 1.0
    variance3: ParameterSpec = 1.0
    name: str = field(default="hgf", kw_only=True)

    def __post_init__(self) -> None:
        if self.levels not in (2, 3):
            raise InputError(f"HierarchicalGaussianFilter: `levels` must be 2 or 3; got {self.levels!r}.")
        for name in ("omega3", "kappa", "mean3", "variance3"):
            if self.levels == 2 and getattr(self, name) != getattr(type(self), name):
                raise InputError(f"HierarchicalGaussianFilter: `{name}` needs `levels=3`.")

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        steps = {"sigma": HalfNormal(0.1)}
        settings = {
            "omega2": Parameter(Normal(-3, _TONIC_VOLATILITY_SD), settings=steps),
            "mean2": Parameter(Normal(0, 1)),
            "variance2": build_scale_parameter(math.log(0.1), 1),
        }
        if self.levels == 3:
            settings |= {
                "omega3": Parameter(Normal(-6, _TONIC_VOLATILITY_SD), settings=steps),
                "kappa": build_scale_parameter(0, 0.5),
                "mean3": Parameter(Normal(1, 1)),
                "variance3": build_scale_parameter(0, 1),
            }
        return settings

    def outputs(self, trials: Trials) -> tuple[str, ...]:
        values = [f"value[{label}]" for label in get_response_labels(trials)]
        volatility = _VOLATILITY_OUTPUTS if self.levels == 3 else ()
        return (*_LEADING_OUTPUTS, *values, *_BELIEF_OUTPUTS, *volatility)

    def get_value_range(self, trials: Trials) -> float:
        return 1.0

    def columns(self, trials: Trials) -> dict[str, Array]:
        stimuli = read_binary_stimuli(trials, self)
        # Under accuracy coding, the response with code 1 is category 0 wherever that is the stimulus.
        is_reversed = (stimuli == 0) & (trials.coding.kind != "choice")
        return {"stimulus": copy_contiguous(stimuli), "sign": np.where(is_reversed, -1.0, 1.0)}

    def start(self, columns: Arrays, settings: Arrays) -> Array:
        names = ["mean2", "variance2", "mean3", "variance3"][: 2 * (self.levels - 1)]
        return np.column_stack(np.broadcast_arrays(*(settings[name] for name in names)))

    def run(
        self,
        states: Array,
        state_indices: Array,
        columns: Arrays,
        feedback: Arrays,
        settings: Arrays,
        requested: OutputIndices,
    ) -> dict[str, Array]:
        output_indices, buffer, outputs = allocate_outputs(requested, len(states), len(state_indices))
        unused = np.zeros((1, 1))
        _run_filter(
            states,
            state_indices,
            columns["stimulus"],
            columns["sign"],
            copy_contiguous(settings["omega2"]),
            copy_contiguous(np.exp(settings.get("omega3", unused))),
            copy_contiguous(settings.get("kappa", unused)),
            "surprise" in requested,
            output_indices,
            buffer,
        )
        return outputs


@compile_kernel
def _run_filter(
    states: Array,
    state_indices: Array,
    stimuli: Array,
    signs: Array,
    omega2: Array,
    step_variance3: Array,
    kappa: Array,
    computes_surprise: bool,
    output_indices: Array,
    out: Array,
) -> None:
    has_level3 = states.shape[2] == 4
    outputs = np.zeros(_OUTPUT_COUNT)
    for b in range(len(states)):
        for t, s in enumerate(state_indices):
            log_odds = mean2 = states[b, s, 0]
            variance2 = states[b, s, 1]
            mean3, variance3 = (states[b, s, 2], states[b, s, 3]) if has_level3 else (0.0, 1.0)
            prediction = 1 / (1 + math.exp(-log_odds))
            error = surprise = 0.0
            if not math.isnan(stimuli[t]):
                error = stimuli[t] - prediction
                coupling = get_broadcast_element(kappa, b, t)
                step_variance2 = math.exp(coupling * mean3 + get_broadcast_element(omega2, b, t))
                predicted_precision2 = 1 / (variance2 + step_variance2)
                variance2 = 1 / (predicted_precision2 + prediction * (1 - prediction))
                step2 = error * variance2
                mean2 += step2
                if has_level3:
                    weight = step_variance2 * predicted_precision2
                    volatility_error = (variance2 + step2 * step2) * predicted_precision2 - 1
                    precision3 = 1 / (variance3 + get_broadcast_element(step_variance3, b, t))
                    precision3 += coupling**2 * weight * (weight + (2 * weight - 1) * volatility_error) / 2
                    variance3 = 1 / precision3
                    mean3 += coupling * weight * volatility_error * variance3 / 2
                if computes_surprise:
                    against = log_odds * (1 - 2 * stimuli[t])
                    surprise = max(against, 0.0) + math.log1p(math.exp(-abs(against)))
            if variance3 >= 0 and abs(mean2) + variance2 + abs(mean3) + variance3 < _MAX_BELIEF:
                difference = signs[t] * log_odds
                outputs[0], outputs[1], outputs[2] = prediction, log_odds, difference
                outputs[3], outputs[4] = -difference / 2, difference / 2
                outputs[5], outputs[6], outputs[7], outputs[8] = error, surprise, mean2, variance2
                outputs[9], outputs[10] = mean3, variance3
            else:
                outputs[:] = mean2 = math.nan  # the mean carries the failure to all later trials
            states[b, s, 0], states[b, s, 1] = mean2, variance2
            if has_level3:
                states[b, s, 2], states[b, s, 3] = mean3, variance3
            for row in range(len(output_indices)):
                out[row, b, t] = outputs[output_indices[row]]
