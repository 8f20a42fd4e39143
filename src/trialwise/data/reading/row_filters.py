"""Conditions for `where` that select the trials among a log's other rows."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, convert_to_text, format_cell
from trialwise.data.expressions import format_column, format_membership, format_value
from trialwise.data.reading import column_names as names
from trialwise.data.reading.column_roles import find_absent_keys, find_key_column
from trialwise.data.reading.responses import CORRECTNESS, get_levels, parse_correctness
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.software_formats import Software

_PRACTICE_FLAG = re.compile(r"(is_?)?(practi[cs]e|training|tutorial)(_?trial)?", re.IGNORECASE)
_PRACTICE_LEVEL = re.compile(r"(practi[cs]e|prac|training)([ _-]?(trials?|block|list|proc|phase|\d+))*", re.I)
_EVENT_LEVEL = re.compile(
    r"\b(fix|fixation|cross|instr\w*|feedback|iti|isi|blank|break|rest|pause|cue|mask|prime|begin|end|start"
    r"|continue|welcome|ready|onset|offset|trigger)\b"
)
# Software may score these screens by default, so a correct response does not make them trials.
_SCORED_EVENT_LEVEL = re.compile(r"(instructions?|confidence( rating)?)( (trial|screen|page|\d+))*")
_FIXATION_CROSS = re.compile(r"\s*(<[^>]*>\s*)*\+\s*(<[^>]*>\s*)*")
# Trials of these kinds have no response, or never a correct one.
_TRIAL_LEVEL = re.compile(rf"{names.NO_RESPONSE.pattern}|no ?go|stop|catch|error|incorrect|wrong")
_MAX_KINDS = 30
_MIN_EVENT_COUNT = 3
_EVENTS_PER_TRIAL = 0.8  # a kind of row without responses that is this frequent accompanies every trial


@dataclass(frozen=True)
class EventFilter:
    """`condition` selects the trials by the kind of event in `column`. It excludes the rows `is_event`."""

    column: str
    condition: str
    is_event: Array


def find_event_filter(
    rows: Rows, rt: str | None, correct: str | None, choice: str | None
) -> EventFilter | None:
    """Return a filter if the table logs fixations, feedback or other events in rows of their own."""
    if rows.software is Software.GORILLA:
        return _find_gorilla_filter(rows)
    outcomes = [name for text in (rt, correct, choice) for name in rows.find_columns_in(text)]
    if rows.software is Software.PSYCHOPY or not outcomes:
        return None
    candidates = [name for name in rows.table if name not in outcomes and _may_name_events(rows, name)]
    if not candidates:
        return None
    candidates.sort(key=lambda name: not names.has_role(name, names.EVENT_KIND))
    time_column = next(iter(rows.find_columns_in(rt)), None)
    is_timed = (
        np.abs(convert_to_floats(rows.table[time_column])) > 0 if time_column else np.full(len(rows), False)
    )
    has_response = rows.table[outcomes].notna().all(axis=1).to_numpy() & (is_timed | (time_column is None))
    if key := find_key_column(rows, time_column):
        has_response = has_response & ~find_absent_keys(rows, key)
    is_correct = parse_correctness(rows.evaluate(correct, "`correct`")) == 1 if correct else has_response
    if not has_response.any():
        return None
    for name in (name for name in candidates if name != key):
        column, is_kind = rows.table[name], names.has_role(name, names.EVENT_KIND)
        codes, levels = pd.factorize(column)
        events = []
        for code, level in enumerate(levels):
            words, is_level = names.split_words(level), codes == code
            is_event_name = _is_event_name(level)
            if has_response[is_level].any():
                is_event = is_kind and is_event_name and is_correct.any() and not is_correct[is_level].any()
                if is_kind and rows.software and _SCORED_EVENT_LEVEL.fullmatch(words):
                    is_event = has_response[~is_level].any()
            else:
                is_frequent = is_level.sum() >= _EVENTS_PER_TRIAL * has_response.sum()
                is_event = is_event_name or (is_kind and is_frequent)
            if is_event and not _TRIAL_LEVEL.search(words):
                events.append(level)
        if (is_event_row := column.isin(events).to_numpy()).sum() >= _MIN_EVENT_COUNT:
            condition = _format_exclusion(name, events)
            if (codes < 0).any() and not has_response[codes < 0].any():
                condition = f"present({format_column(name)}) and {condition}"
            return EventFilter(name, condition, is_event_row)
    return None


def _format_exclusion(name: str, levels: list[str]) -> str:
    """No quoting of a double quote suits every shell, so HTML is matched after its last attribute."""
    endings = {level: level.rpartition('"')[2] for level in levels if '"' in level}
    endings = {level: ending for level, ending in endings.items() if _is_event_name(ending.lstrip(">"))}
    terms = [f"not endswith({format_column(name)}, {format_value(ending)})" for ending in endings.values()]
    if others := [level for level in levels if level not in endings]:
        terms.append(format_membership(name, others, negate=True))
    return " and ".join(terms)


def _is_event_name(level: str) -> bool:
    return bool(_EVENT_LEVEL.search(names.split_words(level)) or _FIXATION_CROSS.fullmatch(level))


def _may_name_events(rows: Rows, name: str) -> bool:
    """Whether a column has a few text values, and its name or one of them suggests kinds of event."""
    if rows.table[name].dtype != object or len(levels := rows.cells[name].dropna().unique()) > _MAX_KINDS:
        return False
    has_event_level = any(_is_event_name(format_cell(level)) for level in levels)
    return has_event_level or names.has_role(name, names.EVENT_KIND)


def _find_gorilla_filter(rows: Rows) -> EventFilter | None:
    """Gorilla logs every screen. A trial is a first response on a scored screen, or that screen's timeout."""
    table = rows.table
    zone = next(name for name in table if names.has_role(name, "zone type|response type"))
    zones = convert_to_text(table[zone])
    is_response = np.array([text.startswith("response") for text in zones])
    if not is_response.any():
        return None
    correct = rows.find_column("Correct")
    is_scored = is_response & (convert_to_floats(table[correct]) == 1) if correct else is_response
    is_scored = is_scored if is_scored.any() else is_response
    screens = [name for name in table if names.has_role(name, "display|screen( name| number)?")]
    screen_levels = {name: get_levels(table[name][is_scored]) for name in screens}
    is_on_screen = {
        name: np.isin(convert_to_text(table[name]), levels)
        for name, levels in screen_levels.items()
        if not table[name][is_scored].hasnans
    }
    is_task_screen = np.logical_and.reduce([np.full(len(rows), True), *is_on_screen.values()])
    condition, is_selected = f"startswith({format_column(zone)}, 'response')", is_response
    timeout_kinds = {
        format_membership(zone, [kind]): zones == kind for kind in ("timelimit_screen", "timedOut")
    }
    if flag := rows.find_column("Timed Out"):
        timeout_kinds = {f"{format_column(flag)} == 1": convert_to_floats(table[flag]) == 1} | timeout_kinds
    for term, is_timeout in timeout_kinds.items():
        # A time limit on as many rows as the responses is a fixed duration.
        if 0 < (is_timeout & is_task_screen & ~is_response).sum() < _EVENTS_PER_TRIAL * is_response.sum():
            condition, is_selected = f"({condition} or {term})", is_selected | is_timeout
            break
    terms = [condition]
    for name, is_level in is_on_screen.items():
        if (is_selected & ~is_level).any():
            terms.append(format_membership(name, screen_levels[name]))
            is_selected = is_selected & is_level
    if (attempt := rows.find_column("Attempt")) and (
        is_repeat := convert_to_floats(table[attempt]) > 1
    ).any():
        terms.append(format_membership(attempt, get_levels(table[attempt][is_repeat]), negate=True))
        is_selected = is_selected & ~is_repeat
    return None if is_selected.all() else EventFilter(zone, " and ".join(terms), ~is_selected)


def find_unscored_trials(rows: Rows, is_scored: Array) -> tuple[Array, str]:
    """Return the unscored rows that look like missed trials, and a condition that includes them.

    jsPsych and lab.js may score only the trials that have a response. Their kind says what the others are.
    """
    table = rows.table
    for name in ("task", "test_part", "trial_type", "sender"):
        if name in table and not table.loc[is_scored, name].hasnans:
            kinds = list(map(format_cell, table.loc[is_scored, name].unique()))
            is_unscored = np.isin(convert_to_text(table[name]), kinds) & ~is_scored
            is_untimed = rows.software is Software.LAB_JS or (
                "rt" in table and not table["rt"][is_unscored].count()
            )
            # A fixation cross may share the trials' plugin, but it comes on every trial.
            if 0 < is_unscored.sum() < is_scored.sum() / 2 and is_untimed:
                return is_unscored, format_membership(name, kinds)
            break
    return np.full(len(table), False), ""


def get_software_filter(rows: Rows, rt: str | None, correct: str | None, choice: str | None) -> str:
    """Return a condition that selects the trials of PsychoPy, jsPsych, lab.js or BIDS, or ""."""
    table = rows.table
    # Of `response == correct_response`, the last column is filled on missed trials too.
    answer = [None, *rows.find_columns_in(correct or choice or rt)][-1]
    if rows.software is Software.PSYCHOPY and (outcome := next(iter(rows.find_columns_in(rt)), answer)):
        if loops := _find_trial_loops(table, outcome):
            condition = " or ".join(f"present({format_column(name)})" for name in loops)
            return f"({condition})" if len(loops) > 1 else condition
    elif rows.software in (Software.JSPSYCH, Software.LAB_JS) and answer:
        is_answered = table[answer].notna().to_numpy()
        if correct:
            return find_unscored_trials(rows, is_answered)[1] or f"present({format_column(answer)})"
        # The kind of row that most often has a response is the trial.
        kind = rows.find_column("task", "trial_type", "sender") or ""
        if kind and len(kinds := table.loc[is_answered, kind].mode()):
            return format_membership(kind, [format_cell(kinds.iloc[0])])
    elif rt and (kind := rows.find_column("trial_type") or "") and rows.find_column("onset"):
        timed_kinds = get_levels(table[kind][rows.evaluate(rt, "`rt`").notna()])
        others = [level for level in get_levels(table[kind]) if level not in timed_kinds]
        if others := [level for level in others if not names.NO_RESPONSE.search(level)]:
            return format_membership(kind, others, negate=True)
    return ""


def _find_trial_loops(table: pd.DataFrame, outcome: str) -> list[str]:
    """Return the counters of PsychoPy's loop with the most outcomes, and of other loops of similar length."""
    loops = [name for name in table if name.lower().endswith(".thisn") and not names.PRACTICE.search(name)]
    in_loop = {name: table[name].notna().to_numpy() for name in loops}
    is_uncovered = table[outcome].notna().to_numpy()
    counts = {name: (in_loop[name] & is_uncovered).sum() for name in loops}
    selected = []
    # Of two loops with the same outcomes, the outer one holds breaks too.
    for name in sorted(loops, key=lambda name: (-counts[name], in_loop[name].sum())):
        if 2 * (in_loop[name] & is_uncovered).sum() >= max(1, *counts.values()):
            selected.append(name)
            is_uncovered = is_uncovered & ~in_loop[name]
    return selected


def get_practice_filters(table: pd.DataFrame) -> list[str]:
    """Return conditions that exclude the rows which some column marks as practice."""
    terms = []
    for name, column in table.items():
        is_flag = _PRACTICE_FLAG.fullmatch(name)
        if is_numeric_dtype(column) and not is_flag:
            continue
        values = column.drop_duplicates()
        levels = get_levels(values) if column.iloc[:1000].nunique() <= 10 else []
        if is_flag:
            marks = [level for level in levels if CORRECTNESS.get(level.casefold()) == 1]
        else:
            marks = list(filter(_PRACTICE_LEVEL.fullmatch, levels))
        if marks and (len(marks) < len(levels) or values.hasnans):
            terms.append(format_membership(name, marks, negate=True))
    return terms
