"""The tutorial's data: a simulated random-dot motion experiment, in the form of a raw export."""

import math

import numpy as np
import pandas as pd

from trialwise.arrays import Array

GROUP_SIZE = 4
BLOCK_COUNT = 4
BLOCK_LENGTH = 50
PRACTICE_TRIAL_COUNT = 10
DEADLINE_MS = 2500

# Population means. The threshold is that of the first trial, and falls log-linearly to the last.
THRESHOLDS = {"young": 1.7, "older": 2.3}
FINAL_THRESHOLD_RATIO = 0.6
EASY_DRIFT = 2.2
HARD_DRIFT_EFFECT = -1.1
NONDECISION = 0.33

# SDs between subjects; those of the threshold are on the log scale.
_THRESHOLD_SD = 0.08
_THRESHOLD_CHANGE_SD = 0.1
_DRIFT_SD = 0.25
_DRIFT_EFFECT_SD = 0.12
_NONDECISION_SD = 0.03
_STEP_SECONDS = 0.0005


def simulate_raw_export(seed: int = 0) -> pd.DataFrame:
    """Return one row for each trial, with practice trials, times in milliseconds and blanks for misses."""
    rng = np.random.default_rng(seed)
    groups = list(THRESHOLDS) * GROUP_SIZE
    tables = [_simulate_subject(f"p{number:02}", group, rng) for number, group in enumerate(groups, 1)]
    return pd.concat(tables, ignore_index=True)


def _simulate_subject(subject: str, group: str, rng: np.random.Generator) -> pd.DataFrame:
    block_lengths = [PRACTICE_TRIAL_COUNT] + [BLOCK_LENGTH] * BLOCK_COUNT
    block = np.repeat(np.arange(len(block_lengths)), block_lengths)
    is_hard = np.concatenate([rng.permutation(length) % 2 == 1 for length in block_lengths])
    is_leftward = rng.random(len(block)) < 0.5
    drift = rng.normal(EASY_DRIFT, _DRIFT_SD) + is_hard * rng.normal(HARD_DRIFT_EFFECT, _DRIFT_EFFECT_SD)
    log_change = rng.normal(math.log(FINAL_THRESHOLD_RATIO), _THRESHOLD_CHANGE_SD)
    log_deviation = rng.normal(0, _THRESHOLD_SD) + np.linspace(0, log_change, len(block))
    decision_time, is_correct = _simulate_decisions(drift, THRESHOLDS[group] * np.exp(log_deviation), rng)
    rt_ms = np.round(1000 * (decision_time + rng.normal(NONDECISION, _NONDECISION_SD)))
    is_missed = rt_ms >= DEADLINE_MS
    return pd.DataFrame(
        {
            "participant": subject,
            "group": group,
            "phase": np.where(block == 0, "practice", "test"),
            "block": block,
            "difficulty": np.where(is_hard, "hard", "easy"),
            "direction": np.where(is_leftward, "left", "right"),
            "key": pd.Series(np.where(is_leftward == is_correct, "left", "right")).mask(is_missed),
            "accuracy": (is_correct & ~is_missed).astype(int),
            "rt_ms": pd.Series(rt_ms).mask(is_missed).astype("Int64"),
        }
    )


def _simulate_decisions(drift: Array, threshold: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return each trial's decision time in seconds (infinite past the deadline), and whether it is correct.

    Euler steps consume a fixed number of random values, unlike the rejection sampler of `simulate`. A
    difference in rounding between processors therefore cannot shift the random stream.
    """
    noise = rng.standard_normal((len(drift), round(DEADLINE_MS / 1000 / _STEP_SECONDS)))
    evidence = np.cumsum(drift[:, None] * _STEP_SECONDS + math.sqrt(_STEP_SECONDS) * noise, axis=1)
    has_crossed = np.abs(evidence) >= threshold[:, None] / 2
    step = has_crossed.argmax(axis=1)
    decision_time = np.where(has_crossed.any(axis=1), (step + 1) * _STEP_SECONDS, np.inf)
    return decision_time, evidence[np.arange(len(drift)), step] > 0
