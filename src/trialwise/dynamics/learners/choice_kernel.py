"""The choice kernel (Wilson and Collins, 2019): a tendency to repeat recent choices, whatever they paid."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import ParameterSpec
from trialwise.dynamics.learners.base import Learner
from trialwise.dynamics.learners.feedback import (
    encode_offered_options,
    list_response_outputs,
    select_chosen,
    tabulate_response_outputs,
)
from trialwise.dynamics.learners.kernel_utils import compile_kernel, copy_contiguous, get_broadcast_element
from trialwise.dynamics.learners.rule import OutputIndices
from trialwise.dynamics.learners.settings import RATE_PARAMETER
from trialwise.priors import Beta, HalfNormal, Normal


@dataclass(frozen=True)
class ChoiceKernel(Learner):
    """A trace of each option's recent choices: trace += `rate` * (chosen - trace), starting from 0.

    The outputs `value[<response>]`, `difference` and `chosen_value` are `weight` times the traces, so
    `DeltaRule() + ChoiceKernel()` adds them to the learnt values. A missed trial changes no trace.
    `Learner` describes the remaining parameters.

    Parameters
    ----------
    rate
        From 0 to 1. At 1, only the last choice counts, which is plain stickiness.
    weight
        In units of reward. A negative weight is a tendency to switch.
    """

    hindsight: ClassVar = ("chosen_value",)

    rate: ParameterSpec | None = None
    weight: ParameterSpec | None = None
    name: str = field(default="kernel", kw_only=True)

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        scale = self.get_value_range(trials) / 2
        return {
            "rate": replace(RATE_PARAMETER, prior=Beta(1, 1)),
            "weight": Parameter(Normal(0, scale), settings={"sigma": HalfNormal(0.05 * scale)}),
        }

    def outputs(self, trials: Trials) -> tuple[str, ...]:
        return list_response_outputs(trials)

    def columns(self, trials: Trials) -> dict[str, Array]:
        return {"options": encode_offered_options(trials)}

    def start(self, columns: Arrays, settings: Arrays) -> Array:
        return np.zeros((1, columns["options"].max() + 1))

    def run(
        self,
        states: Array,
        state_indices: Array,
        columns: Arrays,
        feedback: Arrays,
        settings: Arrays,
        requested: OutputIndices,
    ) -> dict[str, Array]:
        options, response = columns["options"], copy_contiguous(feedback["response"])
        values = np.empty((options.shape[1], len(states), len(state_indices)))
        _run_choice_kernel(
            states, state_indices, options, response, copy_contiguous(settings["rate"]), values
        )
        values *= settings["weight"]
        outputs = tabulate_response_outputs(values, len(values), requested, self.hindsight)
        if "chosen_value" in requested:
            outputs["chosen_value"] = select_chosen(values, response)
        return outputs


@compile_kernel
def _run_choice_kernel(
    states: Array, state_indices: Array, options: Array, response: Array, rate: Array, out: Array
) -> None:
    for b in range(len(states)):
        for t, s in enumerate(state_indices):
            for k in range(options.shape[1]):
                out[k, b, t] = states[b, s, options[t, k]]
            code = get_broadcast_element(response, b, t)
            if not math.isnan(code):
                fraction = get_broadcast_element(rate, b, t)
                for option in range(states.shape[2]):
                    states[b, s, option] *= 1 - fraction
                states[b, s, options[t, int(code)]] += fraction
