"""The hybrid Pearce-Hall rule (Pearce and Hall, 1980; Li et al., 2011): surprise raises the learning rate."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import ParameterSpec
from trialwise.dynamics.learners.kernel_utils import compile_kernel, get_broadcast_element
from trialwise.dynamics.learners.option_values import (
    FeedbackMode,
    KernelArrays,
    RewardLearner,
    forget_unchosen,
    get_chosen_option,
    get_reward,
)
from trialwise.dynamics.learners.settings import RATE_PARAMETER, build_scale_parameter
from trialwise.priors import Beta


@dataclass(frozen=True)
class PearceHall(RewardLearner):
    """A delta rule whose rate is `rate` times the option's associability, which tracks its recent errors.

    With the prediction error delta: value += rate * associability * delta, and then
    associability += associability_rate * (|delta| / error_scale - associability).
    `associability[<response>]` is an output. `RewardLearner` describes the others, and further parameters.

    Parameters
    ----------
    rate
        The gain: the learning rate at an associability of 1.
    associability_rate
        The weight of the last error in the associability. At 0, this is the delta rule.
    initial_associability
        Every option's associability before learning.
    error_scale
        The error that corresponds to an associability of 1. The default is the range of the rewards, so
        that their units do not matter.
    """

    auxiliary: ClassVar = "associability"

    rate: ParameterSpec | None = None
    associability_rate: ParameterSpec | None = None
    initial_associability: ParameterSpec = 1.0
    error_scale: ParameterSpec | None = None
    initial: ParameterSpec | None = None
    feedback: FeedbackMode = None
    decay: ParameterSpec | None = None

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        fraction = replace(RATE_PARAMETER, prior=Beta(1, 1))
        reward_range = self.get_value_range(trials)
        return super().settings(trials) | {
            "rate": fraction,
            "associability_rate": RATE_PARAMETER,
            "initial_associability": fraction,
            "error_scale": replace(build_scale_parameter(math.log(reward_range), 1), value=reward_range),
        }

    def run_kernel(self, arrays: KernelArrays, settings: Arrays) -> None:
        _run_pearce_hall(*arrays, settings["rate"], settings["associability_rate"], settings["error_scale"])


@compile_kernel
def _run_pearce_hall(
    states: Array,
    state_indices: Array,
    options: Array,
    response: Array,
    rewards: Array,
    out: Array,
    initial: Array,
    decay: Array,
    rate: Array,
    associability_rate: Array,
    error_scale: Array,
) -> None:
    response_count, option_count = options.shape[1], states.shape[2] // 2
    for b in range(len(states)):
        for t, s in enumerate(state_indices):
            for k in range(response_count):
                out[k, b, t] = states[b, s, options[t, k]]
                out[response_count + k, b, t] = states[b, s, option_count + options[t, k]]
            for k in range(response_count):
                value, associability = out[k, b, t], out[response_count + k, b, t]
                error = get_reward(rewards, b, t, k) - value
                if not math.isnan(error):
                    states[b, s, options[t, k]] = (
                        value + get_broadcast_element(rate, b, t) * associability * error
                    )
                    gap = abs(error) / get_broadcast_element(error_scale, b, t) - associability
                    associability += get_broadcast_element(associability_rate, b, t) * gap
                    states[b, s, option_count + options[t, k]] = associability
            chosen = get_chosen_option(options, t, get_broadcast_element(response, b, t))
            target, fraction = get_broadcast_element(initial, b, t), get_broadcast_element(decay, b, t)
            forget_unchosen(states, b, s, option_count, chosen, target, fraction)
