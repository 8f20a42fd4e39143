"""The delta rule (Rescorla and Wagner, 1972): each value moves toward its reward."""

import math
from dataclasses import dataclass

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
from trialwise.dynamics.learners.settings import RATE_PARAMETER


@dataclass(frozen=True)
class DeltaRule(RewardLearner):
    """Each option's value moves toward its reward by `rate` times their difference, the prediction error.

    `RewardLearner` describes the outputs and the remaining parameters, such as forgetting by `decay`.

    Parameters
    ----------
    rate
        The learning rate, from 0 to 1.
    loss_rate
        A separate rate for negative prediction errors; `rate` then applies to positive ones.
    """

    rate: ParameterSpec | None = None
    loss_rate: ParameterSpec | None = None
    initial: ParameterSpec | None = None
    feedback: FeedbackMode = None
    decay: ParameterSpec | None = None

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        settings = {"rate": RATE_PARAMETER} | super().settings(trials)
        return settings | ({} if self.loss_rate is None else {"loss_rate": RATE_PARAMETER})

    def run_kernel(self, arrays: KernelArrays, settings: Arrays) -> None:
        _run_delta_rule(*arrays, settings["rate"], settings.get("loss_rate", settings["rate"]))


@compile_kernel
def _run_delta_rule(
    states: Array,
    state_indices: Array,
    options: Array,
    response: Array,
    rewards: Array,
    out: Array,
    initial: Array,
    decay: Array,
    gain_rate: Array,
    loss_rate: Array,
) -> None:
    response_count, option_count = options.shape[1], states.shape[2]
    for b in range(len(states)):
        for t, s in enumerate(state_indices):
            for k in range(response_count):
                out[k, b, t] = states[b, s, options[t, k]]
            for k in range(response_count):
                error = get_reward(rewards, b, t, k) - out[k, b, t]
                if not math.isnan(error):
                    rate = (
                        get_broadcast_element(gain_rate, b, t)
                        if error > 0
                        else get_broadcast_element(loss_rate, b, t)
                    )
                    states[b, s, options[t, k]] = out[k, b, t] + rate * error
            chosen = get_chosen_option(options, t, get_broadcast_element(response, b, t))
            target, fraction = get_broadcast_element(initial, b, t), get_broadcast_element(decay, b, t)
            forget_unchosen(states, b, s, option_count, chosen, target, fraction)
