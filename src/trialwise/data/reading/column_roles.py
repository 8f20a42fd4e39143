"""Which columns hold the response time, the response and the subject, by their names and their values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, convert_to_text
from trialwise.data.expressions import format_column
from trialwise.data.reading import column_names as names
from trialwise.data.reading.column_names import find_stems, has_role, split_words
from trialwise.data.reading.errors import Options
from trialwise.data.reading.responses import CORRECTNESS, ORDERED_PAIRS, get_levels, parse_correctness
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.software_formats import RUN_COLUMN, Software

_MIN_SAMPLE_SIZE = 8
_MAX_REPEAT_FRACTION = 0.5  # of consecutive times; more marks a variable of the session or block
_MAX_RISING_FRACTION = 0.85  # more marks a clock or a counter; in random order it is 0.5
_PLAUSIBLE_MEDIANS = (0.05, 150_000)  # from fast in seconds to slow in milliseconds
_MAX_CHOICE_LEVELS = 10
_MIN_COVERAGE = 0.25  # a column on fewer rows than this fraction of another's does not hold the trials
_MIN_TRIALS_PER_SUBJECT = 5
_MIN_SESSION_LENGTH = 100
_MAX_INTERVAL_RATIO = 0.2  # of a response time to the clock's reading, at their medians
# A score of 0 or 1 is suspected to be the correct key if the responses agree with it this much more often
# than it is 1, and this many standard errors more often than by chance.
_MIN_AGREEMENT_EXCESS = 0.15
_MIN_AGREEMENT_Z_SCORE = 3
_SUBJECT_ID = re.compile(
    r"(p|pp|ppt|vp|sub|subj|subject|participant)[-_ ]?\d+|s[-_]?\d\d+|[0-9a-f]{24}", re.I
)


class Evidence(IntEnum):
    """How strongly a response column marks its rows as the trials of the task."""

    NONE = 0
    CHOICE = 1
    SCORE = 2


@dataclass(frozen=True)
class Response:
    """Options that read a response from `column`, which is filled on `row_count` rows with a time."""

    options: Options
    evidence: Evidence
    column: str
    row_count: int


def _convert_to_finite_floats(column: pd.Series) -> Array:
    """Return the cells as floats, with NaN for those that are no finite number."""
    return np.nan_to_num(convert_to_floats(column), nan=np.nan, posinf=np.nan, neginf=np.nan)


def _count_runs(codes: Array) -> int:
    return int(np.count_nonzero(np.diff(codes))) + 1


def is_response_time(column: pd.Series) -> bool:
    """Whether the values are mostly numbers of a plausible size that vary, and are not a clock."""
    numbers = _convert_to_finite_floats(column)
    times = numbers[numbers > 0] if (numbers > 0).any() else -numbers[numbers < 0]
    if not len(times) or np.isfinite(numbers).sum() < column.count() / 2:
        return False
    if not _PLAUSIBLE_MEDIANS[0] <= np.median(times) <= _PLAUSIBLE_MEDIANS[1]:
        return False
    steps = np.diff(times)
    return len(times) < _MIN_SAMPLE_SIZE or bool(
        (steps == 0).mean() < _MAX_REPEAT_FRACTION and (steps >= 0).mean() <= _MAX_RISING_FRACTION
    )


def rank_time_names(rows: Rows) -> dict[str, int]:
    """Return the columns that are named like a response time, with a rank from 0 for `rt`."""
    ranks = {}
    for name, column in rows.table.items():
        if names.DERIVED.search(split_words(name)):
            continue
        if name.casefold() == "rt" or (rows.software is Software.LAB_JS and name == "duration"):
            ranks[name] = 0
        elif stems := find_stems(name, names.RESPONSE_TIME):
            ranks[name] = 1 if "" in stems else 2
        elif has_role(name, names.WEAK_RESPONSE_TIME) or name.lower().endswith((".time", ".latency")):
            ranks[name] = 4 if has_role(name, "times?") else 3
        elif re.fullmatch(r"column\d+", name) and column.dtype == float:
            ranks[name] = 5
    return ranks


def _get_time_stems(name: str | None) -> frozenset[str]:
    if name is None:
        return frozenset()
    return find_stems(name, names.RESPONSE_TIME) or find_stems(name, names.WEAK_RESPONSE_TIME)


def is_paired(rt: str | None, name: str, role: str) -> bool:
    """Whether two columns come from one component, as `Stim.RT` and `Stim.ACC` do."""
    return bool(find_stems(name, role) & _get_time_stems(rt) - {""})


def _find_related(rows: Rows, rt: str | None, role: str, suffix: str = "(?!)") -> list[str]:
    """Return the columns named for `role` that may belong with the times `rt`, the likeliest first.

    Those are its component's, those without a component, and those that end in `suffix` and belong with no
    other time.
    """
    columns = [name for name in rows.table if name != rt and not names.DERIVED.search(split_words(name))]
    if role != names.CORRECT_KEY:
        columns = [name for name in columns if not has_role(name, names.CORRECT_KEY)]
    paired = [name for name in columns if is_paired(rt, name, role)]
    plain = sorted(
        (name for name in columns if has_role(name, role)), key=lambda name: _rank_role(name, role)
    )
    others = [name for name in columns if re.search(suffix, split_words(name))]
    times = list(rank_time_names(rows)) if others else []
    others = [name for name in others if not any(is_paired(time, name, role) for time in times)]
    others.sort(key=lambda name: (bool(names.AUXILIARY.search(split_words(name))), -rows.table[name].count()))
    return list(dict.fromkeys([*paired, *plain, *others]))


def _rank_role(name: str, role: str) -> int:
    """Return the index of the first alternative of `role` that the name matches."""
    alternatives = re.split(r"\|(?![^(]*\))", role)
    return next((index for index, pattern in enumerate(alternatives) if has_role(name, pattern)), 0)


def find_key_column(rows: Rows, rt: str | None) -> str | None:
    """Return the column that says which key or button the times `rt` belong to."""
    keys = [name for name in _find_related(rows, rt, names.KEY) if rows.table[name].count()]
    if keys and "" not in _get_time_stems(rt) and rt and not is_paired(rt, keys[0], names.KEY):
        # OpenSesame's `response` belongs with `response_time`, not with `response_time_target`.
        return None if any(rank <= 1 for rank in rank_time_names(rows).values()) else keys[0]
    return keys[0] if keys else None


def find_absent_keys(rows: Rows, key: str) -> Array:
    """Return the rows on which the column `key` records that no key was pressed."""
    codes, levels = pd.factorize(rows.table[key])
    words = convert_to_text(pd.Series(levels))
    absent_levels = [
        word.casefold() == "none" or (word == "0" and rows.software is Software.INQUISIT) for word in words
    ]
    return np.array([*absent_levels, True])[codes]


def _is_score(column: pd.Series, worst: float, allows_code: bool) -> bool:
    """Whether the values are correctness, perhaps with one code for a missed trial, and not all `worst`."""
    levels = get_levels(column)
    scores = [CORRECTNESS.get(level.casefold()) for level in levels]
    if allows_code and scores.count(None) == 1 and {0.0, 1.0} <= set(scores):
        return bool((convert_to_text(column) == levels[scores.index(None)]).mean() < _MIN_COVERAGE)
    is_never_correct = set(scores) == {worst} and column.count() >= _MIN_SAMPLE_SIZE
    return bool(levels) and None not in scores and not is_never_correct


def _has_other_values_than_scores(column: pd.Series) -> bool:
    """Whether more cells are not correctness than a code for missed trials explains."""
    return bool(np.isnan(parse_correctness(column.dropna())).sum() > _MIN_COVERAGE * column.count())


def _iterate_responses(rows: Rows, rt: str | None) -> Iterator[Response]:
    """Yield each way to read a response, the likeliest first, judged on the rows with a time and a key."""
    is_answered = np.full(len(rows), True)
    if rt:
        times = convert_to_floats(rows.table[rt])
        is_signed = len(np.unique(times[times < 0])) > 2
        is_answered = np.abs(times) > 0 if is_signed else times > 0
        if (key := find_key_column(rows, rt)) and (
            has_key := is_answered & ~find_absent_keys(rows, key)
        ).any():
            is_answered = has_key

    def get_values(name: str) -> pd.Series:
        return rows.table[name][is_answered]

    def make_score(expression: str, name: str) -> Response:
        return Response({"correct": expression}, Evidence.SCORE, name, get_values(name).count())

    for name in _find_related(rows, rt, names.SCORE, r" (acc|correct|corr)$|^correct trial$"):
        if _is_score(get_values(name), 0.0, allows_code=has_role(name, names.SCORE)):
            yield make_score(name, name)
    for name in _find_related(rows, rt, names.ERROR):
        if _is_score(get_values(name), 1.0, allows_code=False):
            yield make_score(f"not {format_column(name)}", name)
    for name in _find_related(rows, None, "trial type|outcome|feedback|result|status"):
        endings = {re.split(r"[_ -]", level)[-1].casefold() for level in get_levels(get_values(name))}
        if "correct" in endings and endings <= {"correct", "incorrect", "error"}:
            operand = format_column(name)
            yield make_score(f"not (endswith({operand}, 'incorrect') or endswith({operand}, 'error'))", name)
    answers = _find_related(rows, rt, names.CORRECT_KEY) or [
        name
        for name in rows.table
        if has_role(name, "correct") and _has_other_values_than_scores(get_values(name))
    ]
    unnamed = [name for name in rows.table if re.fullmatch(r"column\d+", name) and name != rt]
    unnamed = [name for name in unnamed if _is_score(get_values(name), np.nan, allows_code=False)]
    for name in _find_related(rows, rt, names.KEY, r" (keys|clicked name)$") + unnamed:
        levels = [level for level in get_levels(get_values(name)) if level != "None"]
        if answers and set(get_levels(get_values(answers[0]))) & set(levels):
            yield make_score(f"{format_column(name)} == {format_column(answers[0])}", answers[0])
        elif 2 <= len(levels) <= _MAX_CHOICE_LEVELS:
            upper = {"upper": levels[1]} if len(levels) == 2 and tuple(levels) not in ORDERED_PAIRS else {}
            yield Response({"choice": name, **upper}, Evidence.CHOICE, name, get_values(name).count())


def infer_responses(rows: Rows, rt: str | None) -> list[Response]:
    """Return the response that belongs with the times `rt`; or two, if both are plausible."""
    responses: list[Response] = []
    for response in _iterate_responses(rows, rt):
        if not responses and response.evidence is Evidence.SCORE and response.row_count >= len(rows) / 2:
            return [response]  # no other column can cover twice as many rows
        responses.append(response)
    scores = [response for response in responses if response.evidence is Evidence.SCORE]
    choices = [response for response in responses if response.evidence is Evidence.CHOICE]
    if not scores:
        return choices[:1]
    # A score on a few rows belongs to attention checks or practice.
    max_count = max(score.row_count for score in scores)
    best = next(score for score in scores if score.row_count >= max_count / 2)
    return [best, *(choice for choice in choices[:1] if best.row_count < _MIN_COVERAGE * choice.row_count)]


@dataclass(frozen=True)
class _TimeCandidate:
    name: str
    rank: int
    responses: list[Response]
    row_count: int

    @property
    def quality(self) -> tuple[bool, Evidence]:
        evidence = self.responses[0].evidence if self.responses else Evidence.NONE
        return not names.AUXILIARY.search(split_words(self.name)), evidence


def _are_same_times(first: pd.Series, second: pd.Series) -> bool:
    """Whether two columns agree wherever both have a time, up to their unit and rounding."""
    first_times, second_times = convert_to_floats(first), convert_to_floats(second)
    is_in_both = (first_times > 0) & (second_times > 0)
    ratios = first_times[is_in_both] / second_times[is_in_both]
    return bool(is_in_both.any() and np.allclose(ratios, np.median(ratios), rtol=0.02))


def infer_time_columns(rows: Rows) -> list[str]:
    """Return the column of response times; or several, if they are equally plausible."""
    ranks = {name: rank for name, rank in rank_time_names(rows).items() if rows.table[name].count()}
    valid = [name for name in ranks if is_response_time(rows.table[name])]
    # A design variable named `time` has a few values.
    valid = [name for name in valid if ranks[name] != 4 or _has_many_values(rows.table[name])]
    if not valid:
        # Reading then says what is wrong: text among the times, or rows that are sorted.
        named = [
            name
            for name, rank in ranks.items()
            if rank <= 1 or (rank <= 3 and rows.table[name].dtype == object)
        ]
        return sorted(named, key=ranks.__getitem__)[:1]
    if len(valid) == 1:
        return valid
    candidates = [
        _TimeCandidate(
            name,
            ranks[name],
            infer_responses(rows, name),
            int((convert_to_floats(rows.table[name]) > 0).sum()),
        )
        for name in valid
    ]
    eligible = [candidate for candidate in candidates if candidate.quality >= (True, Evidence.CHOICE)]
    min_count = _MIN_COVERAGE * max(candidate.row_count for candidate in eligible or candidates)
    candidates = [candidate for candidate in candidates if candidate.row_count >= min_count]
    best_quality = max(candidate.quality for candidate in candidates)
    candidates = [candidate for candidate in candidates if candidate.quality == best_quality]
    best, *alternatives = sorted(candidates, key=lambda candidate: (candidate.rank, -candidate.row_count))
    plausible = [best.name]
    for alternative in alternatives if best.rank else []:
        has_paired_response = any(
            is_paired(alternative.name, response.column, f"{names.SCORE}|{names.KEY}")
            for response in alternative.responses
        )
        is_duplicate = any(
            _are_same_times(rows.table[name], rows.table[alternative.name]) for name in plausible
        )
        if (alternative.rank == best.rank or has_paired_response) and not is_duplicate:
            plausible.append(alternative.name)
    return plausible


def _has_many_values(column: pd.Series) -> bool:
    return column.nunique() >= min(column.count() / 2, _MAX_CHOICE_LEVELS)


def validate_default_time(rows: Rows, rt: str) -> None:
    """Raise if the column `rt`, which no option named, holds no response times and another column does."""
    if len(rank_time_names(rows)) < 2 or rt in (columns := infer_time_columns(rows)):
        return
    column, other = rows.table[rt], rows.table[columns[0]] if columns else None
    if other is None or (is_response_time(column) and column.count() >= _MIN_COVERAGE * other.count()):
        return
    remedies = [{"rt": name} for name in columns]
    raise rows.make_error(
        column.notna().to_numpy(),
        rt,
        f"the values are constant, rising or mostly blank, while {columns[0]!r} looks like a response time. "
        f"Name the times: {format_arguments(remedies[0])} or {format_arguments({'rt': rt})}.",
        *remedies,
    )


def validate_not_timestamps(rows: Rows, rt: str) -> None:
    """Raise if the column `rt` holds clock readings, which follow those in a column of onsets."""
    times = _convert_to_finite_floats(rows.table[rt])
    steps = np.diff(times[times > 0])
    if len(steps) < _MIN_SAMPLE_SIZE or (steps > 0).mean() <= _MAX_RISING_FRACTION:
        return
    remedies = []
    for name, column in rows.table.items():
        if name != rt and names.ONSET.search(split_words(name)):
            intervals = (times - convert_to_floats(column))[times > 0]
            is_short = (intervals > 0) & (intervals < _MAX_INTERVAL_RATIO * np.median(times[times > 0]))
            if is_short.mean() > 0.5 and is_response_time(pd.Series(intervals)):
                remedies.append({"rt": f"{format_column(rt)} - {format_column(name)}"})
    if remedies:
        raise rows.make_error(
            times > 0,
            rt,
            "the values are timestamps, not response times. Subtract the stimulus onset: "
            f"{' or '.join(map(format_arguments, remedies))}.",
            *remedies,
        )


def _validate_not_correct_keys(rows: Rows, rt: str | None, correct: str) -> None:
    """Raise if the column `correct`, which no option named, seems to hold the correct response."""
    if (key := find_key_column(rows, rt)) is None:
        return
    is_answered = ~find_absent_keys(rows, key) & rows.table[correct].notna().to_numpy()
    answers, keys = rows.table[correct][is_answered], rows.table[key][is_answered]
    levels = get_levels(answers)
    if len(levels) < 2 or not set(levels) <= set(get_levels(keys)):
        return
    remedies = [{"correct": f"{format_column(key)} == {format_column(correct)}"}]
    if all(level.casefold() in CORRECTNESS for level in levels):
        scores = parse_correctness(answers)
        agreement = (scores == parse_correctness(keys)).mean()
        chance_limit = 0.5 + _MIN_AGREEMENT_Z_SCORE * 0.5 / np.sqrt(len(scores))
        # With accuracy coding, `response` repeats the score.
        if not max(scores.mean() + _MIN_AGREEMENT_EXCESS, chance_limit) < agreement < 1:
            return
        remedies.append({"correct": correct})
    elif not _has_other_values_than_scores(answers):
        return  # a score, with a code for missed trials
    raise rows.make_error(
        is_answered,
        correct,
        f"the values seem to be the correct response, as they match those of {key!r}. Name the score: "
        f"{' or '.join(map(format_arguments, remedies))}.",
        *remedies,
    )


def validate_default_score(rows: Rows, rt: str | None, correct: str) -> None:
    """Raise if the column `correct`, which no option named, scores other rows than the times `rt`."""
    _validate_not_correct_keys(rows, rt, correct)
    is_blank = rows.table[correct].isna().to_numpy()
    paired = [name for name in rows.table if is_paired(rt, name, names.SCORE)]
    if not paired and is_blank.mean() < 0.5:
        return
    responses = infer_responses(rows, rt)
    if not responses or [response.column for response in responses] == [correct]:
        return
    if responses[0].column in paired and rows.table[responses[0].column].equals(rows.table[correct]):
        return
    other = next(response for response in responses if response.column != correct)
    raise rows.make_error(
        is_blank if is_blank.any() else ~is_blank,
        correct,
        f"{other.column!r} fits the trials better than this column, which is filled on "
        f"{(~is_blank).sum():,} of {len(rows):,} rows. Name the response: {format_arguments(other.options)} "
        f"or {format_arguments({'correct': correct})}.",
        *(response.options for response in responses),
    )


def find_subject_columns(rows: Rows) -> list[str]:
    """Return the columns that may identify the subject, the likeliest first."""
    table = rows.table
    columns = names.find_subject_names(table.columns)
    for name, column in table.items():
        is_text = column.dtype == object and pd.notna(column.iloc[0])
        if names.may_name_individuals(name) or (is_text and _SUBJECT_ID.fullmatch(column.iloc[0])):
            codes, levels = pd.factorize(column)
            run_count = _count_runs(codes)
            run_length = len(rows) / run_count if (codes >= 0).all() else 0
            # A value that recurs after a short run is a blocked condition.
            is_per_session = run_length >= _MIN_SESSION_LENGTH or run_count <= len(rows.sources)
            is_grouped = run_count == len(levels) or (is_per_session and names.may_name_individuals(name))
            if is_grouped and run_length >= 2 * _MIN_TRIALS_PER_SUBJECT:
                columns.append(name)
    # One person may run several of JATOS's components, each with its own run.
    is_identified = any(not table[name].hasnans and table[name].nunique() > 1 for name in columns)
    runs = [name for name in table if split_words(name) == split_words(RUN_COLUMN) and not is_identified]
    return list(dict.fromkeys([*columns, *runs]))


def find_counter_grouping(rows: Rows) -> str | None:
    """Return a leading column of unknown meaning that changes exactly where the trial counter restarts."""
    counter = next((name for name in rows.table if has_role(name, names.TRIAL_COUNTER)), None)
    if counter is None:
        return None
    numbers = convert_to_floats(rows.table[counter])
    restarts = numbers[1:] < numbers[:-1]
    if not 0 < restarts.sum() < len(rows) / (2 * _MIN_TRIALS_PER_SUBJECT):
        return None
    for name in rows.table.columns[:2]:
        codes, levels = pd.factorize(rows.table[name])
        is_grouping = len(levels) == restarts.sum() + 1 and np.array_equal(np.diff(codes) != 0, restarts)
        if is_grouping and not names.DESIGN_VARIABLE.search(split_words(name)):
            return name
    return None


def find_ambiguous_grouping(rows: Rows) -> str | None:
    """Return a column that may or may not identify subjects by its name, if each value fills one long run."""
    for name, column in rows.table.items():
        if name.casefold() in names.AMBIGUOUS_SUBJECT_NAMES:
            codes, levels = pd.factorize(column)
            run_count = _count_runs(codes)
            if 1 < run_count == len(levels) <= len(rows) / (2 * _MIN_TRIALS_PER_SUBJECT):
                return name
    return None


def count_subjects_per_file(rows: Rows, name: str) -> int:
    """Return the most values that the column has in one file, or 0 if they are too many for subjects."""
    count = int(rows.table[name].groupby(rows.source_indices).nunique().max())
    return count if count <= max(len(rows) / _MIN_TRIALS_PER_SUBJECT, 1) else 0
