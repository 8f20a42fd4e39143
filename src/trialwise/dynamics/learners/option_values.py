"""The base class of learners that hold a value for each option and learn it from rewards."""

import math
from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import ParameterSpec
from trialwise.dynamics.learners.base import Learner
from trialwise.dynamics.learners.feedback import (
    encode_offered_options,
    get_reward_range,
    list_response_outputs,
    read_reward_matrix,
    select_chosen,
    tabulate_response_outputs,
)
from trialwise.dynamics.learners.kernel_utils import compile_inline_kernel, copy_contiguous
from trialwise.dynamics.learners.rule import OutputIndices
from trialwise.dynamics.learners.settings import RATE_PARAMETER
from trialwise.errors import InputError
from trialwise.priors import Normal

# The arguments of `_run_delta_rule` from `states` to `decay`, with which every kernel begins.
type KernelArrays = tuple[Array, Array, Array, Array, Array, Array, Array, Array]
type FeedbackMode = Literal["chosen", "all"] | None


class RewardLearner(Learner):
    """A value for each option, learnt from rewards. `Learner` describes the remaining parameters.

    Without `Trials.options`, the options are the responses themselves. A missing reward causes no update.
    The outputs are `value[<response>]`, the value before the trial of the option that the response would
    select, and the `chosen_value` and its `prediction_error`. Two responses also have `difference`: the value
    of the correct or upper response minus that of the other.

    Parameters
    ----------
    initial
        Every option's initial value, in units of reward. The default is the midpoint of the rewards' range.
    decay
        Forgetting: the fraction of its gap to `initial` that each unchosen value closes after a trial.
    feedback
        Whether the "chosen" option or "all" offered options are updated. By default, all whose rewards are
        recorded.

    Attributes
    ----------
    auxiliary
        The name of a second quantity that each option has. The state holds all values, then all of these,
        and the setting `initial_<auxiliary>` is their initial value.
    """

    hindsight: ClassVar = ("prediction_error", "chosen_value")
    auxiliary: ClassVar[str | None] = None

    # Subclasses declare these as their last fields, since inherited fields would come first.
    initial: ParameterSpec | None
    feedback: FeedbackMode
    decay: ParameterSpec | None

    def __post_init__(self) -> None:
        if self.feedback not in ("chosen", "all", None):
            raise InputError(
                f'{type(self).__name__}: `feedback` must be "chosen", "all" or None; got {self.feedback!r}.'
            )

    def settings(self, trials: Trials) -> dict[str, Parameter]:
        low, high = get_reward_range(trials, type(self).__name__)
        initial = Parameter(Normal((low + high) / 2, high - low), value=(low + high) / 2)
        return {"initial": initial} | ({} if self.decay is None else {"decay": RATE_PARAMETER})

    def outputs(self, trials: Trials) -> tuple[str, ...]:
        return list_response_outputs(trials, self.auxiliary)

    def columns(self, trials: Trials) -> dict[str, Array]:
        if self.feedback == "all" and len(trials.rewards) < 2:
            raise InputError(
                f'{type(self).__name__}(feedback="all") needs one `reward` column for each response.'
            )
        return {"options": encode_offered_options(trials), "rewards": read_reward_matrix(trials)}

    def start(self, columns: Arrays, settings: Arrays) -> Array:
        names = ["initial"] if self.auxiliary is None else ["initial", f"initial_{self.auxiliary}"]
        initial = np.column_stack(np.broadcast_arrays(*(settings[name] for name in names)))
        return np.repeat(initial, columns["options"].max() + 1, axis=1)

    @abstractmethod
    def run_kernel(self, arrays: KernelArrays, settings: Arrays) -> None:
        """Call the compiled loop with `arrays`, followed by its own (batch or 1, trial or 1) `settings`."""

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
        response_count = options.shape[1]
        if columns["rewards"].shape[1] > 1 and self.feedback != "chosen":
            rewards = columns["rewards"][None]
        else:
            is_chosen = response[..., None] == np.arange(response_count)
            rewards = np.where(is_chosen, feedback["reward"][..., None], np.nan)
        quantity_count = 1 if self.auxiliary is None else 2
        out = np.empty((quantity_count * response_count, len(states), len(state_indices)))
        settings = {name: copy_contiguous(values) for name, values in settings.items()}
        forgetting = settings["initial"], settings.get("decay", np.zeros((1, 1)))
        self.run_kernel(
            (states, state_indices, options, response, copy_contiguous(rewards), out, *forgetting), settings
        )
        outputs = tabulate_response_outputs(out, response_count, requested, self.hindsight)
        if not requested.keys().isdisjoint(self.hindsight):
            chosen_value = select_chosen(out[:response_count], response)
            outputs |= {"chosen_value": chosen_value, "prediction_error": feedback["reward"] - chosen_value}
        return {name: outputs[name] for name in requested}


@compile_inline_kernel
def get_reward(rewards: Array, b: int, t: int, k: int) -> float:
    """Return the reward that response `k`'s option is seen to pay on trial `t`; NaN if it is not seen."""
    return rewards[b * (len(rewards) > 1), t, k]


@compile_inline_kernel
def forget_unchosen(
    states: Array, b: int, s: int, option_count: int, chosen_option: int, initial: float, decay: float
) -> None:
    """Move every value of state `s`, except that of `chosen_option`, toward `initial`."""
    if decay != 0:
        for option in range(option_count):
            if option != chosen_option:
                states[b, s, option] += decay * (initial - states[b, s, option])


@compile_inline_kernel
def get_chosen_option(options: Array, t: int, response: float) -> int:
    """Return the option that `response` selects on trial `t`, or -1 if there was no response."""
    return -1 if math.isnan(response) else options[t, int(response)]
