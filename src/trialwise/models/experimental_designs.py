"""Experimental designs: trials without outcomes, on which models are simulated."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import format_cell
from trialwise.data.expressions import find_column
from trialwise.data.read import read
from trialwise.data.trials import Coding, Trials
from trialwise.errors import InputError
from trialwise.models.binding import bind_model
from trialwise.models.model import Model

_OUTCOME_COLUMNS = ["rt", "correct", "choice"]
# After den Ouden et al. (2010): for one cue, each block's probability of stimulus 1 and its length.
_BLOCK_PROBABILITIES = (0.9, 0.1, 0.7, 0.3, 0.5, 0.1, 0.9, 0.5, 0.3, 0.7)
_BLOCK_LENGTHS = (25, 14, 14, 25, 14, 25, 14, 25, 14, 25)
_BANDIT_BLOCK_LENGTH = 40
_BANDIT_REWARD_PROBABILITIES = np.array([0.8, 0.2])


def _build_design(coding: Coding, roles: dict[str, Any], length: int, /, **columns: Array) -> Trials:
    table = pd.DataFrame({"subject": "1", "trial": np.arange(1, length + 1), **columns})
    frame = table[["subject", "trial"]].assign(row=np.arange(length), scored=True, missed=False)
    for name in ("stimulus", "congruent"):
        if name in table:
            frame[name] = table[name].astype(float)
    if "cue" in table:
        frame["cue"] = table["cue"].map(format_cell)
    return Trials(frame, table, coding, **roles)


def build_plain_design(length: int, rng: np.random.Generator | None = None) -> Trials:
    """Return `length` trials without stimuli or covariates."""
    return _build_design(Coding(), {}, length)


def _sample_association_blocks(length: int, rng: np.random.Generator, cue_count: int) -> pd.DataFrame:
    blocks: list[Array] = []
    while sum(map(len, blocks)) < length:
        block_index = len(blocks) % len(_BLOCK_LENGTHS)
        probability = _BLOCK_PROBABILITIES[block_index]
        block_length = _BLOCK_LENGTHS[block_index]
        stimuli = np.arange(block_length) < int(probability * block_length + 0.5)
        rows = [[1, stimulus, probability] for stimulus in stimuli]
        if cue_count == 2:  # the second cue predicts the opposite stimulus
            rows += [[2, not stimulus, 1 - probability] for stimulus in stimuli]
        blocks.append(rng.permutation(rows))
    table = pd.DataFrame(np.concatenate(blocks)[:length], columns=["cue", "stimulus", "stimulus_probability"])
    return table.astype({"cue": int, "stimulus": int})


def build_sequence_design(length: int, rng: np.random.Generator) -> Trials:
    """Return `length` trials of two stimuli, whose frequencies change from block to block."""
    columns = _sample_association_blocks(length, rng, cue_count=1).drop(columns="cue")
    return _build_design(Coding(levels=("0", "1")), {}, length, **columns)


def build_cue_outcome_design(length: int, rng: np.random.Generator) -> Trials:
    """Return `length` trials of two cues that predict opposite stimuli, with a strength for each block."""
    columns = _sample_association_blocks(length, rng, cue_count=2)
    return _build_design(Coding(levels=("0", "1")), {}, length, **columns)


def build_bandit_design(length: int, rng: np.random.Generator) -> Trials:
    """Return `length` trials with a new pair of options in each block, rewarded at rates of 80% and 20%."""
    block = np.arange(length) // _BANDIT_BLOCK_LENGTH
    roles = {"options": ("better", "worse"), "rewards": ("reward_better", "reward_worse")}
    payoffs = rng.binomial(1, _BANDIT_REWARD_PROBABILITIES[:, None], (2, length))
    rewards = dict(zip(roles["rewards"], payoffs, strict=True))
    return _build_design(Coding(), roles, length, better=2 * block + 1, worse=2 * block + 2, **rewards)


def build_conflict_design(length: int, rng: np.random.Generator) -> Trials:
    """Return `length` trials of two stimuli, half of them congruent, in random order."""
    congruent, stimulus = np.divmod(rng.permutation(length) % 4, 2)
    return _build_design(Coding(levels=("0", "1")), {}, length, stimulus=stimulus, congruent=congruent)


DESIGN_BUILDERS: dict[str, Callable[[int, np.random.Generator], Trials]] = {
    "plain": build_plain_design,
    "sequence": build_sequence_design,
    "cue-outcome": build_cue_outcome_design,
    "bandit": build_bandit_design,
    "conflict": build_conflict_design,
}


def apply_design_coding(design: Trials, models: list[Model]) -> Trials:
    """Return `design` coded by choice, if all `models` simulate choices by default."""
    if all(getattr(model.observation, "design_coding", None) == "choice" for model in models):
        return replace(design, coding=replace(design.coding, kind="choice"))
    return design


def build_simplest_design(models: list[Model], length: int, rng: np.random.Generator) -> Trials:
    """Return the first of `DESIGN_BUILDERS`' designs to which all `models` can be bound."""
    errors = []
    for build_design in DESIGN_BUILDERS.values():
        try:
            design = apply_design_coding(build_design(length, rng), models)
            for model in models:
                model.observation.inputs(bind_model(model, design).trials)
        except InputError as error:
            errors.append(error)
        else:
            return design
    raise errors[0]


def read_design(source: Any, **columns: Any) -> Trials:
    """Read a design, with the `columns` arguments of `read`. Named outcome columns are dropped."""
    trials = read(source, **{"rt": "", "correct": "", "choice": "", **columns})
    outcomes = [
        find_column(trials.table.columns, columns[name]) for name in _OUTCOME_COLUMNS if columns.get(name)
    ]
    return replace(trials, table=trials.table.drop(columns=list(set(filter(None, outcomes)))))


def convert_to_design(trials: Trials, length: int | None = None) -> Trials:
    """Return one subject's `trials` without their outcomes, truncated or repeated to `length`."""
    if length is not None and length > len(trials):
        if trials.session_starts().any():
            raise InputError(
                f"The design has {len(trials):,} trials in several sessions, and cannot be repeated to make "
                f"{length:,}. Ask for fewer trials, or lengthen the design."
            )
        repeat_indices, source_indices = np.divmod(np.arange(length), len(trials))
        numbers = trials["trial"][source_indices] + repeat_indices * trials["trial"][-1]
        trials = trials.take(source_indices)
        trials = replace(trials, frame=trials.frame.assign(trial=numbers))
    elif length is not None:
        trials = trials.take(np.arange(length))
    # A column of the chosen option's rewards can be interpreted only with the recorded choices.
    outcomes = ["rt"] if len(trials.rewards) == 1 else _OUTCOME_COLUMNS
    frame = trials.frame.drop(columns=outcomes, errors="ignore").assign(scored=True, missed=False)
    coding = replace(trials.coding, kind="accuracy") if trials.coding.kind == "none" else trials.coding
    return replace(trials, frame=frame, coding=coding)
