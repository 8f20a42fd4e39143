"""Summaries of the trials, and warnings about duplicated, extra or misordered rows."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, format_values
from trialwise.data.expressions import evaluate_predicate, format_column, format_membership
from trialwise.data.levels import Factor, encode_levels
from trialwise.data.reading.column_names import NO_RESPONSE, PRACTICE
from trialwise.data.reading.row_filters import get_practice_filters
from trialwise.data.reading.shell import format_options
from trialwise.data.trials import Trials

_MIN_TRIALS = 20
_MAX_LEVELS = 12
_LEVEL_SAMPLE_SIZE = 1000
_MAX_LISTED_SUBJECTS = 5
_MIN_MISSED_ROWS = 3
_MIN_MINORITY_TRIALS = 5
# The slowest time is a time limit if it is this much more frequent than any time above this fraction of it,
_TIMEOUT_EXCESS_RATIO = 3
_NEARBY_TIME_FRACTION = 0.8
# and if at most this fraction of the trials has it.
_MAX_TIMEOUT_FRACTION = 1 / 3
# Times are sorted if they depart from a random order by this many SDs, and beyond one of these fractions.
_SORTED_Z_SCORE = 5
_MIN_NET_STEP_FRACTION = 0.85  # a Bayesian observer without noise reaches 0.7, as repeats speed it up
_MAX_REVERSAL_FRACTION = 0.25
_SESSION_PATTERN = re.compile(r"sess(ion)?[ _.]?(id|n|nr|no|num|number|index)?")
# Columns that should rise through an experiment.
_CHRONOLOGY_PATTERN = re.compile(
    r"bl(oc)?k|sess|run|day|phase|stage|part|half|prac|tutorial|file|date|count|\.this|row|^trial$"
)


def summarize_subjects(trials: Trials) -> pd.DataFrame:
    """Summarize each subject's trials.

    Parameters
    ----------
    trials
        The result of `read`.

    Returns
    -------
    DataFrame
        One row for each subject. The columns are the counts `trials`, `missed`, `ignored` and `gaps`, the
        proportion `accuracy` or `upper`, and the `fastest`, `median` and `slowest` time in seconds.
        Those that do not apply are omitted.
    """
    frame = trials.frame
    subjects = frame.groupby("subject", sort=False)
    scored = frame[frame["scored"]].groupby("subject", sort=False)
    missed_counts = (frame["missed"] & frame["scored"]).groupby(frame["subject"], sort=False).sum()
    summary = pd.DataFrame({"trials": subjects.size(), "missed": missed_counts})
    for name, count in {"ignored": subjects["scored"].sum(), "gaps": subjects["trial"].max()}.items():
        if (difference := (count - summary["trials"]).abs()).any():
            summary[name] = difference
    if "correct" in trials:
        summary["accuracy"] = scored["correct"].mean()
    elif "choice" in trials and len(trials.coding.levels) == 2:
        summary["upper"] = scored["choice"].mean()
    if "rt" in trials:
        summary[["fastest", "median", "slowest"]] = scored["rt"].agg(["min", "median", "max"])
    return summary


def describe_excluded_rows(trials: Trials) -> Iterator[str]:
    """Yield the indices of the excluded rows, in one line for each file, subject and reason."""
    left_out = trials.left_out
    keys = [name for name in left_out if name != "row"]
    columns = {name: column.to_numpy(dtype=object) for name, column in left_out[keys].items()}
    row_indices = left_out["row"].to_numpy()
    for group in sorted(left_out.groupby(keys).indices.values(), key=lambda indices: indices[0]):
        first = {name: column[group[0]] for name, column in columns.items()}
        rows = row_indices[group]
        breaks = np.flatnonzero(np.diff(rows) != 1)
        spans = zip(rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)], strict=True)
        source_labels = [first.get("file"), first.get("subject") and f"subject {first['subject']}"]
        numbers = ", ".join(str(start) if start == stop else f"{start}-{stop}" for start, stop in spans)
        yield f"{', '.join(filter(None, source_labels))}: {first['reason']}: {numbers}".removeprefix(": ")


@dataclass(frozen=True)
class DataWarning:
    """A suspect feature of the trials, which becomes a flag on the fits.

    Attributes
    ----------
    flag
        The name of the flag.
    about
        The column concerned, or "".
    subjects
        The subjects concerned.
    text
        The message. As the remedy of a flag, it names command-line options.
    stored_text
        Replaces `text` in stored results, if `text` quotes cells of a column that is not stored.
    """

    flag: str
    about: str
    subjects: Collection[str]
    text: str
    stored_text: str = ""


def list_warning_messages(trials: Trials) -> list[str]:
    """Return the text of every warning about `trials`. None of them prevents a fit."""
    has_response = trials.frame["scored"] & ~trials.frame["missed"]
    counts = has_response.groupby(trials.frame["subject"], sort=False).sum()
    unscored_subjects = counts.index[counts == 0].to_numpy()
    texts = (
        [f"No scored response from {_format_subjects(unscored_subjects)}."] if len(unscored_subjects) else []
    )
    return [*texts, *_describe_unused_sessions(trials), *(item.text for item in find_data_warnings(trials))]


def _describe_unused_sessions(trials: Trials) -> Iterator[str]:
    """Warn of a column that is named like a session and varies within a subject, if `session` is not set."""
    if "session" in trials:
        return
    for name in trials.table.columns.difference(list(trials.conditions)):
        is_session_name = _SESSION_PATTERN.fullmatch(name.casefold())
        if is_session_name and trials.table[name].groupby(trials["subject"]).nunique().max() > 1:
            yield (
                f"The column {name!r} does not mark the sessions, so trajectories, hidden states and lags "
                f"continue from one session into the next. Add {format_options({'session': name})}."
            )


def find_data_warnings(trials: Trials) -> list[DataWarning]:
    """Return the warnings about `trials` that become flags on the fits."""
    subject_codes, subject_names = pd.factorize(trials.frame["subject"])
    subject_names = np.asarray(subject_names)
    warnings = []
    if similar_labels := _find_similar_labels(subject_names):
        text = (
            f"The ids {format_values(similar_labels)} are different people. "
            "If they are one, spell them alike."
        )
        warnings.append(DataWarning("similar-labels", "subject", similar_labels, text))
    factors = {name: factor for name, column in trials.table.items() if (factor := _encode_factor(column))}
    return [
        *warnings,
        *_detect_duplicate_data(trials, subject_codes, subject_names),
        *_detect_scored_timeouts(trials),
        *_detect_extra_rows(trials, factors),
        *_detect_row_order_problems(trials, subject_codes, subject_names, factors),
    ]


def is_sorted_by_rt(trials: Trials) -> bool:
    """Return whether one subject's rows are sorted by response time, overall or within groups."""
    return "rt" in trials and bool(_detect_sorted_times(np.zeros(len(trials), dtype=int), trials["rt"])[0])


def _get_subjects(trials: Trials, mask: Array) -> Array:
    return pd.unique(trials["subject"][mask])


def _encode_factor(column: pd.Series) -> Factor | None:
    """Return the coding of `column`, or None unless it has 1 to `_MAX_LEVELS` levels."""
    stride = max(len(column) // _LEVEL_SAMPLE_SIZE, 1)
    samples = (column.iloc[:_LEVEL_SAMPLE_SIZE], column.iloc[::stride])
    if any(sample.nunique() > _MAX_LEVELS for sample in samples):
        return None
    factor = encode_levels(column)
    return factor if 1 <= len(factor.levels) <= _MAX_LEVELS else None


def _find_similar_labels(words: Iterable[str]) -> list[str]:
    """Return the labels that differ only in letter case, or as 7, 07 and 7.0 do."""
    spellings = pd.Series([word for word in words if len(word) > 1 or word.isdigit()], dtype=object)
    keys = spellings.map(lambda word: re.sub(r"^0*(\d+)(\.0)?$", r"\1", word.casefold()))
    return spellings[keys.duplicated(keep=False)].tolist()


def _detect_duplicate_data(
    trials: Trials, subject_codes: Array, subject_names: Array
) -> Iterator[DataWarning]:
    """Detect identical response times in two files or subjects, as in a file that was saved twice."""
    if "rt" not in trials:
        return
    if "file" in trials:
        file_codes, file_names = pd.factorize(trials.frame["file"])
    else:
        file_codes, file_names = np.zeros_like(subject_codes), [""]
    statistics = (
        trials.frame["rt"].groupby([subject_codes, file_codes]).agg(["count", "sum", "std", "first", "last"])
    )
    statistics = statistics[(statistics["count"] >= _MIN_TRIALS) & (statistics["std"] > 0)]
    if len(duplicates := statistics.index[statistics.duplicated(keep=False)]):
        locations = [
            file_names[file_code] if len(file_names) > 1 else f"subject {subject_names[subject_code]}"
            for subject_code, file_code in duplicates
        ]
        text = f"The same response times occur twice, in {format_values(locations)}. Leave out the copy."
        yield DataWarning(
            "duplicate-data", "", {subject_names[subject_code] for subject_code, _ in duplicates}, text
        )


def _detect_scored_timeouts(trials: Trials) -> Iterator[DataWarning]:
    """Detect a point mass at the slowest time: many programs log a timeout as a slow error."""
    times = trials["rt"][trials["scored"] & np.isfinite(trials["rt"])] if "rt" in trials else np.zeros(0)
    max_rt = times.max(initial=0)
    nearby_counts = np.unique(
        times[(times < max_rt) & (times > _NEARBY_TIME_FRACTION * max_rt)], return_counts=True
    )[1]
    count = (times == max_rt).sum()
    if _TIMEOUT_EXCESS_RATIO * nearby_counts.max(initial=1) <= count < _MAX_TIMEOUT_FRACTION * len(times):
        text = (
            f"{count:,} responses take exactly {max_rt:g} s, and none takes longer. If that is the time "
            f"limit, they are missed trials: add --deadline {max_rt:g}."
        )
        yield DataWarning("scored-timeouts", "", _get_subjects(trials, trials["rt"] == max_rt), text)


def _detect_extra_rows(trials: Trials, factors: dict[str, Factor]) -> Iterator[DataWarning]:
    """Detect practice and event rows among the trials, and levels with two spellings."""
    terms = get_practice_filters(trials.table[list(factors)])
    loops = [name for name in trials.table if name.endswith(".thisN") and PRACTICE.search(name)]
    terms += [f"not present({format_column(name)})" for name in loops if trials.table[name].count()]
    if terms:
        condition = " and ".join(terms)
        is_practice = ~evaluate_predicate(trials.table, condition) & trials["scored"]
        if is_practice.any():
            remedy = format_options({"where": condition})
            text = f"Practice seems to be among the trials. To leave it out, add {remedy}."
            yield DataWarning("extra-rows", "practice", _get_subjects(trials, is_practice), text)
    for name, (codes, levels) in factors.items():
        if similar_labels := _find_similar_labels(levels):
            subjects = _get_subjects(
                trials, np.isin(codes, [levels.index(label) for label in similar_labels])
            )
            text = (
                f"In {name!r}, {format_values(similar_labels)} are different levels. "
                "If they are one, spell them alike."
            )
            stored_text = f"Levels of {name!r} differ only in spelling; `trialwise check` lists them."
            yield DataWarning("similar-labels", name, subjects, text, stored_text)
        if name.casefold() not in ("trial_type", "task", "event", "event_type", "type"):
            continue
        for code, level in enumerate(levels):
            missed = trials["missed"][codes == code]
            if len(missed) >= _MIN_MISSED_ROWS and missed.all() and not NO_RESPONSE.search(level):
                remedy = format_options({"where": format_membership(name, [level], negate=True)})
                text = (
                    f"No row with {name} {level!r} has a response. They count as missed trials; if they are "
                    f"not trials, add {remedy}."
                )
                yield DataWarning("extra-rows", name, _get_subjects(trials, codes == code), text)


def _detect_row_order_problems(
    trials: Trials, subject_codes: Array, subject_names: Array, factors: dict[str, Factor]
) -> Iterator[DataWarning]:
    remedy = (
        "The order of trials is what is modelled: put the rows in running order, "
        "or name a counter with --trial."
    )
    if "rt" in trials and len(
        sorted_subjects := subject_names[_detect_sorted_times(subject_codes, trials["rt"])]
    ):
        text = f"The rows of {_format_subjects(sorted_subjects)} look sorted by response time. {remedy}"
        yield DataWarning("sorted-rows", "rt", sorted_subjects, text)
    if "session" in trials:
        numbers = convert_to_floats(trials.frame["session"])
        is_decreasing = (numbers[1:] < numbers[:-1]) & (np.diff(subject_codes) == 0)
        if len(unordered := subject_names[np.unique(subject_codes[1:][is_decreasing])]):
            text = (
                f"The sessions of {_format_subjects(unordered)} do not come in the order of their numbers. "
                "Trials are taken in the order of the rows, and of the files' names."
            )
            yield DataWarning("row-order", "session", unordered, text)
    outcomes = [name for name in ("correct", "choice", "stimulus", "cue") if name in trials]
    candidates = {name: factor for name in outcomes if (factor := _encode_factor(trials.frame[name]))}
    for name, factor in factors.items():
        if name in trials.conditions or not (
            name in candidates or _CHRONOLOGY_PATTERN.search(name.casefold())
        ):
            candidates[name] = factor
    for name, factor in candidates.items():
        if len(sorted_subjects := subject_names[_detect_grouped_levels(subject_codes, factor)]):
            text = (
                f"The rows of {_format_subjects(sorted_subjects)} look sorted by {name!r}, "
                f"unless it was run in blocks. {remedy}"
            )
            yield DataWarning("row-order", name, sorted_subjects, text)
    for name, column in trials.table.items():
        if re.fullmatch(r"trial[ _.]?(n|nr|no|num|number|index)?", name.casefold()):
            counter = pd.DataFrame({"subject": subject_codes, "number": convert_to_floats(column)}).dropna()
            unordered_subjects = counter["subject"][counter.groupby("subject")["number"].diff() < 0].unique()
            if len(unordered_subjects) and not counter.duplicated().any():
                text = (
                    f"Column {name!r} is out of order. If it gives the running order, add "
                    f"{format_options({'trial': name})}."
                )
                yield DataWarning("row-order", name, subject_names[unordered_subjects], text)


def _format_subjects(names: Array) -> str:
    noun = "subjects" if len(names) > 1 else "subject"
    return f"{noun} {format_values(names, _MAX_LISTED_SUBJECTS)}"


def _detect_sorted_times(subject_codes: Array, times: Array) -> Array:
    """Return for each subject whether `times` are monotonic for long runs, as if sorted within groups.

    In a random order half of the n steps rise, with variance (n + 2) / 12, and two thirds of the m pairs of
    steps reverse direction, with variance about 8 m / 45. The reversals reveal a sort by signed times.
    """
    subject_count = subject_codes.max() + 1
    subject_codes, times = subject_codes[np.isfinite(times)], times[np.isfinite(times)]
    steps = np.sign(np.diff(times)) * (np.diff(subject_codes) == 0)
    net_steps, step_counts = (
        np.bincount(subject_codes[1:], weights, subject_count) for weights in (steps, np.abs(steps))
    )
    subject_codes, steps = subject_codes[1:][steps != 0], steps[steps != 0]
    is_pair = np.diff(subject_codes) == 0
    pair_counts, reversal_counts = (
        np.bincount(subject_codes[1:], weights, subject_count)
        for weights in (is_pair, is_pair & (np.diff(steps) != 0))
    )
    net_sds = np.sqrt((step_counts + 2) / 3)
    min_net_steps = np.maximum(_MIN_NET_STEP_FRACTION * step_counts, _SORTED_Z_SCORE * net_sds)
    reversal_sds = np.sqrt(8 * pair_counts / 45)
    max_reversals = np.minimum(
        _MAX_REVERSAL_FRACTION * pair_counts, 2 * pair_counts / 3 - _SORTED_Z_SCORE * reversal_sds
    )
    return (np.abs(net_steps) > min_net_steps) | (reversal_counts < max_reversals)


def _detect_grouped_levels(subject_codes: Array, factor: Factor) -> Array:
    """Return for each subject whether every level of `factor` forms one contiguous run."""
    subject_count = subject_codes.max() + 1
    codes, levels = factor
    subject_codes, codes = subject_codes[codes >= 0], codes[codes >= 0]
    if len(levels) < 2:
        return np.zeros(subject_count, dtype=bool)
    cell_codes = subject_codes * len(levels) + codes
    level_counts = np.bincount(cell_codes, minlength=subject_count * len(levels)).reshape(subject_count, -1)
    run_counts = np.bincount(
        subject_codes[np.append(True, np.diff(cell_codes) != 0)], minlength=subject_count
    )
    trial_counts = level_counts.sum(axis=1)
    return (
        (run_counts == (level_counts > 0).sum(axis=1))
        & (trial_counts >= _MIN_TRIALS)
        & (trial_counts - level_counts.max(axis=1) >= _MIN_MINORITY_TRIALS)
    )
