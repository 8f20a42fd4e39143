"""Flags for data that a model cannot describe, and validation of the row order."""

from collections.abc import Iterator

import numpy as np

from trialwise.analysis.separation import flag_separable_choices
from trialwise.analysis.time_dependence import uses_row_order
from trialwise.arrays import Array
from trialwise.data.diagnostics import is_sorted_by_rt
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.results.flags import Flag

MIN_TRIALS = 20
MAX_LISTED_TRIALS = 10
# A time is a guess below this many seconds, unless the task is so fast that it exceeds a third of the median.
MAX_ANTICIPATION_SECONDS = 0.15
# A slower time is a guess if its logarithm lies FENCE_DISTANCE * (median - 10% quantile) below the 10%
# quantile, and the next longer time is at least MIN_GAP_RATIO times as long.
FENCE_DISTANCE = 1.25
MIN_GAP_RATIO = 1.15
# The fraction of sessions that may have a single trial without a flag.
MAX_SINGLE_TRIAL_FRACTION = 0.25


def require_chronological_order(trials: Trials, required_by: str) -> None:
    """Raise `InputError` if one subject's rows are sorted by RT. `required_by` goes in the message."""
    if is_sorted_by_rt(trials):
        raise InputError(
            f"The rows of subject {trials.subjects[0]} are sorted by response time, and {required_by} uses "
            "their order. Put the rows in running order, or name a trial counter with `trial`."
        )


def validate_row_order(bound: BoundModel) -> None:
    """Raise `InputError` if the rows are sorted by response time and the model uses their order."""
    if is_sorted_by_rt(bound.trials) and uses_row_order(bound):
        require_chronological_order(bound.trials, "the model")


def find_response_flags(bound: BoundModel) -> list[Flag]:
    """Return the flags `one-response`, `separable`, `fast-guesses` and `short-sessions`, where they apply."""
    return [
        *_flag_one_response(bound),
        *flag_separable_choices(bound),
        *_flag_fast_guesses(bound),
        *_flag_short_sessions(bound),
    ]


def _flag_short_sessions(bound: BoundModel) -> Iterator[Flag]:
    lengths = np.bincount(bound.trials.session_starts().cumsum())
    count = np.count_nonzero(lengths == 1)
    if len(lengths) > 1 and count > MAX_SINGLE_TRIAL_FRACTION * len(lengths) and uses_row_order(bound):
        yield Flag("short-sessions", "", f"{count:,} of {len(lengths):,} sessions have only one trial.")


def _flag_one_response(bound: BoundModel) -> Iterator[Flag]:
    responses = bound.model.observation.outcomes(bound.trials).get("response")
    if responses is None:
        return
    observed = bound.likelihood.scored & np.isfinite(responses)  # a withheld response has a code too
    if np.ptp(responses[observed]) == 0:
        names = [name for name in ("threshold", "bias") if name in bound.parameters]
        parameters = " and ".join(names) if len(names) > 1 else "the parameters that govern the choice"
        detail = f"All {observed.sum():,} scored responses are the same, so {parameters} rest on the priors."
        yield Flag("one-response", "", detail)


def find_fast_guesses(rts: Array) -> Array:
    """Return a mask of the `rts` (seconds) that lie far below the leading edge of the others."""
    if len(rts) < MIN_TRIALS:
        return rts < min(MAX_ANTICIPATION_SECONDS, np.median(rts) / 3)
    sorted_rts = np.sort(rts)
    low, median = np.quantile(sorted_rts, [0.1, 0.5])
    fence = low * (low / median) ** FENCE_DISTANCE
    is_separated = (sorted_rts[:-1] < fence) & (sorted_rts[1:] > MIN_GAP_RATIO * sorted_rts[:-1])
    slowest_guess = sorted_rts[:-1][is_separated].max(initial=0)
    return (rts <= slowest_guess) | (rts < min(MAX_ANTICIPATION_SECONDS, median / 3))


def _flag_fast_guesses(bound: BoundModel) -> Iterator[Flag]:
    trials = bound.trials
    if not bound.model.observation.timed or bound.has_lapses:
        return
    observed = np.flatnonzero(bound.likelihood.observed)
    guesses = observed[find_fast_guesses(trials["rt"][observed])]
    if not len(guesses):
        return
    files = trials["file"] if "file" in trials else np.full(len(trials), "")
    locations = []
    for index in guesses[:MAX_LISTED_TRIALS]:
        location = trials.locator.describe_row(files[index], int(trials["row"][index]))
        source = f" of {files[index]}" if files[index] else ""
        locations.append(f"{location}{source} ({trials['rt'][index]:.3f} s)")
    if len(guesses) > MAX_LISTED_TRIALS:
        locations.append(f"and {len(guesses) - MAX_LISTED_TRIALS:,} more")
    yield Flag(
        "fast-guesses",
        "",
        f"The model has no lapses, and these responses are far faster than the rest: {', '.join(locations)}.",
    )
