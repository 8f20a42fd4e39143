"""The Kalman learner (Daw et al., 2006): a Bayesian who models each option's mean reward as a random walk."""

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
from trialwise.dynamics.learners.settings import build_scale_parameter

# The default prior median of log(diffusion_variance / observation_variance): a learning rate near 0.2.
TYPICAL_LOG_VARIANCE_RATIO = -3.0


@dataclass(frozen=True)
class KalmanLearner(RewardLearner):
    """A Kalman filter for each option, whose learning rate falls as its value becomes certain.

    With k = variance / (variance + observation_variance): value += k * prediction error, and
    variance *= 1 - k. Then every option's variance grows by `diffusion_variance`. `variance[<response>]` is
    an output. `RewardLearner` describes the others, and further parameters.

    Parameters
    ----------
    diffusion_variance
        The variance of one trial's step in an option's mean reward.
    initial_variance
        The variance of the initial belief about each option.
    observation_variance
        The variance of a reward about its mean. Values depend only on ratios of the variances, so this one
        is fixed by default, at the square of half the range of the rewards.
    """

    auxiliary: ClassVar = "variance"

    diffusion_variance: ParameterSpec | None = None
    initial_variance: ParameterSpec | None = None
    observation_variance: ParameterSpec | None = None
    initial: ParameterSpec | None = None
    feedback: FeedbackMode = None
    decay: ParameterSpec | None = None

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        settings = super().settings(trials)
        variance = (self.get_value_range(trials) / 2) ** 2
        return settings | {
            "diffusion_variance": build_scale_parameter(math.log(variance) + TYPICAL_LOG_VARIANCE_RATIO, 2),
            "initial_variance": build_scale_parameter(math.log(variance), 1.5),
            "observation_variance": replace(build_scale_parameter(math.log(variance), 1.5), value=variance),
        }

    def run_kernel(self, arrays: KernelArrays, settings: Arrays) -> None:
        _run_kalman_filter(*arrays, settings["diffusion_variance"], settings["observation_variance"])


@compile_kernel
def _run_kalman_filter(
    states: Array,
    state_indices: Array,
    options: Array,
    response: Array,
    rewards: Array,
    out: Array,
    initial: Array,
    decay: Array,
    diffusion_variance: Array,
    observation_variance: Array,
) -> None:
    response_count, option_count = options.shape[1], states.shape[2] // 2
    for b in range(len(states)):
        for t, s in enumerate(state_indices):
            for k in range(response_count):
                out[k, b, t] = states[b, s, options[t, k]]
                out[response_count + k, b, t] = states[b, s, option_count + options[t, k]]
            for k in range(response_count):
                value, variance = out[k, b, t], out[response_count + k, b, t]
                error = get_reward(rewards, b, t, k) - value
                if variance > 0 and not math.isnan(error):
                    gain = variance / (variance + get_broadcast_element(observation_variance, b, t))
                    states[b, s, options[t, k]] = value + gain * error
                    states[b, s, option_count + options[t, k]] = variance * (1 - gain)
            step_variance = get_broadcast_element(diffusion_variance, b, t)
            for option in range(option_count):
                states[b, s, option_count + option] += step_variance
            chosen = get_chosen_option(options, t, get_broadcast_element(response, b, t))
            target, fraction = get_broadcast_element(initial, b, t), get_broadcast_element(decay, b, t)
            forget_unchosen(states, b, s, option_count, chosen, target, fraction)
