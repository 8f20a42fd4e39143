"""A text summary of how the trials were coded."""

from collections.abc import Iterator

import numpy as np

from trialwise.data.cells import format_values
from trialwise.data.time_limits import (
    find_scorable_timeouts,
    find_withheld_responses,
    get_deadlines,
    has_deadline,
)
from trialwise.data.trials import Trials

_MAX_LISTED_LEVELS = 20


def describe_coding(trials: Trials, *, left_out: bool = True) -> str:
    """Describe how responses and times were coded.

    Parameters
    ----------
    trials
        The result of `read`.
    left_out
        Whether to count the excluded rows too.

    Returns
    -------
    str
        One statement on each line.
    """
    coding = trials.coding
    levels = coding.levels
    if coding.go_nogo:
        withheld_count = find_withheld_responses(trials).sum()
        lines = [
            f"Go/no-go: go is the upper bound. Withheld responses, which have no time: {withheld_count:,}."
        ]
    elif coding.kind == "accuracy":
        lines = ["Responses are coded by accuracy: correct is the upper bound, and error the lower."]
    elif coding.kind == "none":
        lines = ["No responses were read: no column of correctness or choices was named."]
    elif len(levels) == 2:
        lines = [f"Responses are coded by choice: {levels[1]} is the upper bound, and {levels[0]} the lower."]
    else:
        lines = [f"Responses are coded by choice, among {format_values(levels, _MAX_LISTED_LEVELS)}."]
    if "stimulus" in trials and coding.kind == "choice":
        lines.append("The stimulus says which response is correct.")
    elif "stimulus" in trials and len(levels) > 2:
        lines.append(f"The stimuli are {format_values(levels, _MAX_LISTED_LEVELS)}.")
    elif "stimulus" in trials:
        lines.append(f"The stimulus is coded 0 for {levels[0]} and 1 for {levels[1]}.")
    if "congruent" in trials:
        congruent, incongruent = ((trials["congruent"] == code).sum() for code in (1, 0))
        neutral = len(trials) - congruent - incongruent
        lines.append(f"Trials: {congruent:,} congruent, {incongruent:,} incongruent, {neutral:,} neutral.")
    pair = levels[::-1] if coding.kind == "choice" else ("correct", "error")
    responses = levels if len(levels) > 2 else pair
    for title, columns in {"Options": trials.options, "Rewards": trials.rewards}.items():
        if len(columns) > 1:
            pairs = [f"{column} for {response}" for column, response in zip(columns, responses, strict=True)]
            lines.append(f"{title}: {', '.join(pairs)}.")
        elif columns:
            lines.append(f"{title}: {columns[0]}, for the chosen option.")
    if "rt" not in trials:
        lines.append("No response times were read: no column of them was named.")
    lines += _describe_time_limits(trials)
    if left_out and len(trials.left_out):
        lines.append(f"Rows left out: {len(trials.left_out):,}; `trialwise check` lists them.")
    return "\n".join([*lines, *trials.notes])


def _describe_time_limits(trials: Trials) -> Iterator[str]:
    if has_deadline(trials):
        deadlines = get_deadlines(trials)
        shortest, longest = deadlines.min(), deadlines[np.isfinite(deadlines)].max(initial=0)
        limit = f"{shortest:g} s" if shortest == longest else f"{shortest:g} to {longest:g} s"
        if trials.coding.go_nogo:
            yield f"A response counts until the deadline of {limit}."
        else:
            yield f"Missed trials outlasted the deadline of {limit}."
    elif trials.coding.go_nogo:
        yield "No deadline was given, so a response counts until the time of each subject's slowest."
    if trials.coding.truncation:
        low, high = trials.coding.truncation
        yield f"Times outside {low:g} to {high:g} s were removed, and models are conditioned on that range."
        if count := (trials["scored"] & trials["missed"] & ~find_scorable_timeouts(trials)).sum():
            yield f"Missed trials with no deadline inside that range, which are not scored: {count:,}."
