"""The null distribution of the test of change: trial orders that differ from the real one only in time.

Each trial keeps its outcome, covariates and history (lags and learners' outputs). Time columns stay in
position. Trials move in short segments, which preserves sequential effects that the model does not contain.
"""

from itertools import pairwise

import numpy as np
import pandas as pd

from trialwise.analysis.conditions import encode_level_combinations, get_condition_columns, is_discrete
from trialwise.analysis.time_dependence import find_time_columns, find_time_regressors
from trialwise.arrays import Array
from trialwise.data.permuted_trials import PermutedTrials
from trialwise.data.trials import Trials
from trialwise.models.binding import BoundModel

MAX_SEGMENT_LENGTH = 12
# The ratio of the maximum to the minimum length of a segment.
SEGMENT_LENGTH_RATIO = 3
# Short series get shorter segments, so that there are enough to permute.
MIN_SEGMENT_COUNT = 20
# The z-score of a condition's repetition rate beyond which it is blocked (above) or alternating (below).
SERIAL_DEPENDENCE_Z = 3.5
# A column is recognised as a lagged response up to this lag, from values that occur on this many trials.
MAX_HISTORY_LAG = 10
MIN_HISTORY_TRIALS = 20

_POSITION_COLUMNS = ("subject", "row", "trial", "session", "file")


def _reorder_trials(bound: BoundModel, order: Array) -> PermutedTrials:
    """Return the trials in `order`, with the counters and the time columns left in position."""
    trials = bound.trials
    reordered = trials.take(order)
    frame = reordered.frame.assign(
        **{name: trials.frame[name] for name in _POSITION_COLUMNS if name in trials}
    )
    table = reordered.table.copy()
    for name in find_time_columns(bound):
        table[name] = trials.table[name]
    fields = vars(reordered) | {"frame": frame, "table": table}
    return PermutedTrials(**fields, source=trials, source_indices=order)


def _sample_segment_order(
    bound: BoundModel, strata: Array, segments: Array, rng: np.random.Generator
) -> Array:
    """Permute the scored trials' `segments` within their `strata`. Other trials stay in position."""
    scored = np.flatnonzero(bound.likelihood.scored)
    order = np.arange(len(bound.trials))
    keys = rng.random(segments.max() + 1)[segments[scored]]
    order[scored[np.argsort(strata[scored], kind="stable")]] = scored[np.lexsort([keys, strata[scored]])]
    return order


def _find_conditions(bound: BoundModel) -> list[Array]:
    """Return the model's discrete covariates that are not derived from time, and so move with their trial."""
    trials = bound.trials
    time_codes = [pd.factorize(trials.table[name])[0] for name in find_time_columns(bound)]
    # An observation model's inputs have no metadata, so they are matched with the time columns by value.
    time_inputs = [
        name
        for name, values in bound.model.observation.inputs(trials).items()
        if any(np.array_equal(pd.factorize(values)[0], codes) for codes in time_codes)
    ]
    excluded = {*time_inputs, *find_time_regressors(bound)}
    return [
        values
        for name, values in get_condition_columns(bound).items()
        if is_discrete(values) and name not in excluded and not _records_history(bound, values)
    ]


def _records_history(bound: BoundModel, values: Array) -> bool:
    """Return whether a column is a lagged response that was computed before reading, rather than a condition.

    Two of its values then always follow different responses.
    """
    responses = bound.model.observation.outcomes(bound.trials).get("response")
    if responses is None:
        return False
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    for lag in range(1, min(MAX_HISTORY_LAG, len(codes) - 1) + 1):
        is_known = np.isfinite(responses[:-lag])
        counts = np.zeros((codes.max() + 1, bound.model.observation.responses(bound.trials)))
        np.add.at(counts, (codes[lag:][is_known], responses[:-lag][is_known].astype(int)), 1)
        is_determined = (np.count_nonzero(counts, axis=1) == 1) & (counts.max(axis=1) >= MIN_HISTORY_TRIALS)
        if len(set(counts[is_determined].argmax(axis=1))) > 1:
            return True
    return False


def _compute_repetition_z_score(values: Array) -> float:
    """The z-score of how often consecutive values are equal, against a random order."""
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    fractions = np.bincount(codes) / len(codes)
    expected = fractions @ fractions
    variance = expected + expected**2 - 2 * (fractions**3).sum()
    repeats = np.count_nonzero(np.diff(codes) == 0)
    return float((repeats - expected * (len(codes) - 1)) / np.sqrt(max(float(variance) * len(codes), 1.0)))


def find_strata(bound: BoundModel) -> Array:
    """An integer for each trial, equal for trials in the same level of all the model's blocked conditions.

    A path can follow a blocked condition's effect on another parameter, so such blocks stay in position.
    """
    blocked = [
        values
        for values in _find_conditions(bound)
        if _compute_repetition_z_score(values) > SERIAL_DEPENDENCE_Z
    ]
    return encode_level_combinations(blocked, len(bound.trials))


def find_segments(bound: BoundModel, strata: Array) -> Array:
    """An integer for each trial, equal for consecutive trials that move together.

    A segment ends at a typical trial: its time is in the middle half, and it and the trial before have the
    modal response. Every segment then follows a typical trial in any order, so the segments are
    exchangeable even if errors or slow responses affect the next trials.
    """
    trial_count = len(bound.trials)
    is_typical = np.ones(trial_count, dtype=bool)
    for name, values in bound.model.observation.outcomes(bound.trials).items():
        if name != "response":
            is_typical &= pd.Series(values).rank(pct=True).between(0.25, 0.75).to_numpy()
    # Without times, the sequential effect that a path could follow is the repetition of choices.
    is_untimed_choice = not bound.model.observation.timed and bound.trials.coding.kind == "choice"
    for name in ("choice",) if is_untimed_choice else ("correct", "choice"):
        if name in bound.trials:
            is_modal = _mask_modal_value(bound.trials[name])
            is_typical &= is_modal & np.append(True, is_modal[:-1])
            break
    can_end = np.ones(trial_count, dtype=bool)
    for values in _find_conditions(bound):
        if _compute_repetition_z_score(values) < -SERIAL_DEPENDENCE_Z:
            can_end = _mask_modal_value(values)  # keeps an alternating design in phase
            break
    max_length = int(np.clip(trial_count // MIN_SEGMENT_COUNT, 1, MAX_SEGMENT_LENGTH))
    min_length = max_length / SEGMENT_LENGTH_RATIO
    segments = np.zeros(trial_count, dtype=int)
    length = 0
    for previous, current in pairwise(range(trial_count)):
        length += 1
        is_complete = length >= max_length or (length >= min_length and is_typical[previous])
        has_ended = (is_complete and can_end[previous]) or strata[current] != strata[previous]
        segments[current] = segments[previous] + has_ended
        if has_ended:
            length = 0
    return segments


def _mask_modal_value(values: Array) -> Array:
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    return codes == np.bincount(codes).argmax()


def permute_trials(bound: BoundModel, strata: Array, segments: Array, rng: np.random.Generator) -> Trials:
    """Sample trials from the null distribution: `segments` are permuted within `strata`."""
    return _reorder_trials(bound, _sample_segment_order(bound, strata, segments, rng))
