"""Responses and their rewards, recorded or simulated."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.learners.columns import read_label_column, read_numeric_column
from trialwise.errors import InputError


def get_response_labels(trials: Trials) -> tuple[str, ...]:
    """Return the label of each response code."""
    if trials.coding.kind != "choice":
        return ("error", "correct")
    return trials.coding.levels or ("0", "1")


def _order_by_response_code(columns: tuple[str, ...]) -> tuple[str, ...]:
    # The first of two columns belongs to the correct or upper response, whose code is 1.
    return columns[::-1] if len(columns) == 2 else columns


def encode_offered_options(trials: Trials) -> Array:
    """Return the (trial, response) index of the option that each response would select."""
    response_count = len(get_response_labels(trials))
    if trials.coding.kind == "accuracy" and len(trials.coding.levels) > 2:
        raise InputError(
            f"Among {len(trials.coding.levels)} responses, right or wrong does not tell a learner what was "
            "chosen. Use a model of the choices, such as LinearBallistic or Softmax."
        )
    if trials.options:
        labels = pd.concat(
            [read_label_column(trials, name) for name in _order_by_response_code(trials.options)]
        )
        return pd.factorize(labels)[0].reshape(-1, len(trials)).T.copy()
    options = np.tile(np.arange(response_count), (len(trials), 1))
    if trials.coding.kind == "accuracy" and "stimulus" in trials:
        options[trials["stimulus"] == 0] = 1, 0  # the correct response changes with the stimulus
    return options


def read_reward_matrix(trials: Trials) -> Array:
    """Return the (trial, response) rewards, or (trial, 1) if only the chosen option's reward is recorded."""
    columns = [read_numeric_column(trials, name) for name in _order_by_response_code(trials.rewards)]
    return np.column_stack(columns or [np.full(len(trials), np.nan)])


def get_reward_range(trials: Trials, learner_type: str) -> tuple[float, float]:
    """Return the minimum and maximum reward. A constant reward is paired with 0, and a constant 0 with 1."""
    rewards = read_reward_matrix(trials)
    if np.isnan(rewards).all():
        raise InputError(
            f"Subject {trials['subject'][0]}: {learner_type} needs rewards, and the data have none. "
            "Name their column with `reward`, once for the chosen option or once for each response."
        )
    low, high = float(np.nanmin(rewards)), float(np.nanmax(rewards))
    if low < high:
        return low, high
    return (min(low, 0.0), max(high, 0.0)) if low else (0.0, 1.0)


def list_response_outputs(trials: Trials, auxiliary: str | None = None) -> tuple[str, ...]:
    """Return "difference" for two responses, then `value[<response>]` and `<auxiliary>[<response>]`."""
    labels = get_response_labels(trials)
    quantities = ["value"] if auxiliary is None else ["value", auxiliary]
    names = tuple(f"{quantity}[{label}]" for quantity in quantities for label in labels)
    return ("difference", *names) if len(labels) == 2 else names


def tabulate_response_outputs(
    rows: Array, response_count: int, requested: Mapping[str, int], excluded: Collection[str]
) -> dict[str, Array]:
    """Return the `requested` outputs of `list_response_outputs`, from its (name, batch, trial) `rows`.

    `rows` lacks the difference. Names in `excluded` are skipped.
    """
    first_row = 1 if response_count == 2 else 0
    return {
        name: rows[1] - rows[0] if name == "difference" else rows[index - first_row]
        for name, index in requested.items()
        if name not in excluded
    }


def select_chosen(values: Array, response: Array) -> Array:
    """Return the (batch, trial) entries of (response, batch, trial) `values` at `response`; NaN if missed."""
    return np.select([response == code for code in range(len(values))], list(values), np.nan)


@dataclass(frozen=True, eq=False)
class Feedback:
    """One subject's responses and rewards.

    Attributes
    ----------
    trials
        The subject's trials.
    response, reward
        The (trial,) recorded response codes and their rewards; NaN where there was none.
    reward_matrix
        The result of `read_reward_matrix`.
    state_group_codes
        (trial,) integers, equal for trials that update the same learner state between two resets.
    """

    trials: Trials
    response: Array
    reward: Array
    reward_matrix: Array
    state_group_codes: Array

    @staticmethod
    def from_trials(trials: Trials, state_indices: Array, reset_mask: Array) -> Feedback:
        """Read the feedback of a learner with these (trial,) `state_indices` and `reset_mask`."""
        column = "choice" if trials.coding.kind == "choice" else "correct"
        response = np.array(trials[column] if column in trials else np.full(len(trials), np.nan), dtype=float)
        reward_matrix = read_reward_matrix(trials)
        if reward_matrix.shape[1] == 1:
            reward = reward_matrix[:, 0]
        else:
            reward = _select_chosen_rewards(reward_matrix, np.arange(len(trials)), response)
        state_group_codes = np.cumsum(reset_mask) * (state_indices.max() + 1) + state_indices
        return Feedback(trials, response, reward, reward_matrix, state_group_codes)

    def get_recorded_feedback(self, start: int, stop: int) -> dict[str, Array]:
        """Return the recorded "response" and "reward", each of shape (1, stop - start)."""
        return {"response": self.response[None, start:stop], "reward": self.reward[None, start:stop]}

    def sample_rewards(self, t: int, response: Array, rng: np.random.Generator) -> Array:
        """Return the (batch,) rewards of the simulated (batch,) `response` codes on trial `t`."""
        if not self.trials.rewards:
            return np.full(len(response), np.nan)
        if len(self.trials.rewards) > 1:
            return _select_chosen_rewards(self.reward_matrix, t, response)
        rewards, offsets, sizes = self._reward_pools
        codes = np.nan_to_num(response).astype(np.intp)
        sampled = rewards[offsets[t, codes] + rng.integers(sizes[t, codes])]
        sampled = np.where(np.isnan(response), np.nan, sampled)
        return np.where(response == self.response[t], self.reward[t], sampled)

    @cached_property
    def _reward_pools(self) -> tuple[Array, Array, Array]:
        """An array of rewards, and the (trial, response) offset and size of the pool to sample from.

        One reward column does not record counterfactual rewards. They are sampled from the first non-empty
        pool of recorded trials: the same option and state group, the same correctness, or all trials.
        """
        recorded = np.flatnonzero(np.isfinite(self.response) & np.isfinite(self.reward))
        if not recorded.size:
            raise InputError(
                "A simulated learner needs the reward of whatever it chooses. Give the design one `reward` "
                "column for each response."
            )
        options = encode_offered_options(self.trials)
        codes = np.arange(options.shape[1])
        correctness = np.zeros_like(options)
        if self.trials.coding.kind == "accuracy":
            correctness[:] = codes
        elif self.trials.coding.kind == "choice" and "stimulus" in self.trials:
            correctness[:] = codes == self.trials["stimulus"][:, None]
        option_in_group = self.state_group_codes[:, None] * (options.max() + 1) + options
        pools: list[Array] = []
        offsets = np.zeros_like(options)
        sizes = np.zeros_like(options)
        for keys in (option_in_group, correctness, np.zeros_like(options)):
            recorded_keys = keys[recorded, self.response[recorded].astype(np.intp)]
            order = np.argsort(recorded_keys, kind="stable")
            low, high = (np.searchsorted(recorded_keys[order], keys, side) for side in ("left", "right"))
            offsets = np.where(sizes > 0, offsets, len(pools) * len(recorded) + low)
            sizes = np.where(sizes > 0, sizes, high - low)
            pools.append(self.reward[recorded][order])
        return np.concatenate(pools), offsets, sizes


def _select_chosen_rewards(reward_matrix: Array, t: Array | int, response: Array) -> Array:
    codes = np.minimum(np.nan_to_num(response), reward_matrix.shape[1] - 1).astype(np.intp)
    return np.where(np.isnan(response), np.nan, reward_matrix[t, codes])
