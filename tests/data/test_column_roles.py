"""Columns, events and timeouts are recognised by their values, on tables laid out as other software does."""

import numpy as np
import pandas as pd
import pytest

from trialwise.data.read import read
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.suggestions import suggest_options
from trialwise.errors import InputError

TRIAL_COUNT = 60


@pytest.fixture(params=[0, 1])
def truth(request):
    """Trials in milliseconds. Every tenth one timed out at 2,000 ms, and is logged as an error."""
    rng = np.random.default_rng(request.param)
    is_missed = np.arange(TRIAL_COUNT) % 10 == 7
    return pd.DataFrame(
        {
            "rt": np.where(
                is_missed, 2000 + rng.integers(0, 9, TRIAL_COUNT), rng.integers(300, 1200, TRIAL_COUNT)
            ),
            "correct": np.where(is_missed, 0, rng.random(TRIAL_COUNT) < 0.8),
            "key": pd.Series(rng.choice(["f", "j"], TRIAL_COUNT)).mask(is_missed),
            "other_rt": rng.integers(300, 3000, TRIAL_COUNT),
            "missed": is_missed,
        }
    )


def assert_suggestion_reads(table, truth):
    (suggestion,) = suggest_options(Rows(table))
    trials = read(table, **suggestion.options)
    np.testing.assert_allclose(trials["rt"], truth["rt"].mask(truth["missed"]) / 1000)
    np.testing.assert_array_equal(trials["correct"], truth["correct"].mask(truth["missed"]))


def interleave_events(*events):
    return pd.concat([pd.DataFrame(event, index=range(TRIAL_COUNT)) for event in events]).sort_index(
        kind="stable"
    )


@pytest.mark.parametrize(
    "make_marker",
    [
        lambda truth: {"Response": truth["key"]},
        lambda truth: {"keyPressed": truth["key"].fillna("timeout")},
        lambda truth: {"resp": truth["key"].map({"f": 1, "j": 2}).fillna(0)},
        lambda truth: {"timed_out": truth["missed"]},
    ],
)
def test_marked_timeouts_are_missed_without_options(truth, make_marker):
    table = truth[["rt", "correct"]].assign(**make_marker(truth))
    np.testing.assert_array_equal(read(table)["missed"], truth["missed"])
    assert not read(table, missed="")["missed"].any()


def test_unmarked_timeouts_stop_reading(truth):
    table = truth[["rt", "correct"]]
    with pytest.raises(InputError, match="6 slowest responses are all errors"):
        read(table)
    assert_suggestion_reads(table, truth)
    np.testing.assert_array_equal(read(table, missed="rt > 1900")["missed"], truth["missed"])


def test_fast_errors_without_a_key_give_both_readings(truth):
    table = truth[["correct", "key"]].assign(rt=truth["other_rt"].mask(truth["missed"], truth["rt"] - 1500))
    assert [suggestion.trials["missed"].sum() for suggestion in suggest_options(Rows(table))] == [6, 0]


@pytest.mark.parametrize("seed", range(20))
def test_slow_errors_are_not_timeouts(seed):
    rng = np.random.default_rng(seed)
    correct = rng.random(300) < 0.7
    table = pd.DataFrame({"rt": rng.lognormal(np.where(correct, -0.6, -0.2), 0.3), "correct": correct})
    assert not read(table.assign(response=rng.integers(0, 3, 300)))["missed"].any()


@pytest.mark.parametrize(
    "make_distractors",
    [
        lambda truth: {"time": truth["rt"].cumsum(), "avg_rt": truth["other_rt"]},
        lambda truth: {"rt": truth["rt"].cumsum()},
        lambda truth: {"rt": 500},
        lambda truth: {"confidence_rt": truth["other_rt"], "prev_correct": truth["correct"].shift()},
        lambda truth: {"Cue.RT": truth["other_rt"], "Cue.ACC": 0, "Cue.RESP": "{SPACE}"},
        lambda truth: {"probe_rt_s": truth["rt"] / 1000},
    ],
)
def test_distracting_columns_are_not_chosen(truth, make_distractors):
    columns = {"Probe.RT": truth["rt"], "Probe.ACC": truth["correct"], "Probe.RESP": truth["key"]}
    table = pd.DataFrame(make_distractors(truth) | columns)
    assert_suggestion_reads(table, truth)
    if "rt" in table:
        with pytest.raises(InputError, match=r"'Probe\.RT' looks like a response time"):
            read(table)


def test_two_scored_components_give_both_readings(truth):
    first = {"first.rt": truth["rt"], "first.corr": truth["correct"], "first.keys": truth["key"]}
    table = pd.DataFrame(
        first | {"second.rt": truth["other_rt"], "second.corr": np.arange(TRIAL_COUNT) % 4 > 0}
    )
    assert [suggestion.options for suggestion in suggest_options(Rows(table))] == [
        {"rt": "first.rt", "correct": "first.corr"},
        {"rt": "second.rt", "correct": "second.corr"},
    ]


def test_event_log_of_unknown_software(truth):
    table = interleave_events(
        {"event": "fixation_cross", "rt": 500, "correct": 0},
        {"event": "probe", "rt": truth["rt"], "correct": truth["correct"], "key": truth["key"]},
        {"event": "outcome"},
    )
    with pytest.raises(InputError, match="logs an event"):
        read(table)
    assert_suggestion_reads(table, truth)


def test_no_go_trials_are_not_events(truth):
    is_go = np.arange(TRIAL_COUNT) % 2 == 0
    table = pd.DataFrame({"trial_type": np.where(is_go, "go", "NoGo"), "rt": truth["other_rt"].where(is_go)})
    np.testing.assert_array_equal(read(table)["missed"], ~is_go)


@pytest.mark.parametrize(
    ("zone", "response", "timeout", "other"),
    [
        ("Zone Type", "response_keyboard_single", "timelimit_screen", "timelimit_screen"),
        ("Response Type", "response", "timedOut", "continue"),
    ],
)
def test_gorilla_screens_and_time_limits(truth, zone, response, timeout, other):
    answer = {"Reaction Time": truth["rt"], "Response": truth["key"], "Correct": truth["correct"]}
    table = interleave_events(
        {"Screen": "fixation", zone: other, "Reaction Time": 500.2, "Correct": 0},
        {"Screen": "arrows", zone: np.where(truth["missed"], timeout, response), **answer},
        {
            "Screen": "rating",
            zone: response,
            "Reaction Time": truth["other_rt"],
            "Response": "3",
            "Correct": 0,
        },
    )
    assert_suggestion_reads(table.assign(**{"Participant Private ID": 1}), truth)


def test_lab_js_timeouts_have_no_score(truth):
    table = interleave_events(
        {"sender": "Fixation", "duration": 500.1, "ended_on": "timeout"},
        {
            "sender": "Stimulus",
            "duration": truth["rt"],
            "ended_on": np.where(truth["missed"], "timeout", "response"),
            "response": truth["key"],
            "correct": truth["correct"].mask(truth["missed"]),
        },
    )
    assert_suggestion_reads(table, truth)


def test_inquisit_instructions_and_practice(truth):
    table = pd.concat(
        [
            pd.DataFrame(
                {
                    "blockcode": "intro",
                    "trialcode": "instructions",
                    "response": 57,
                    "correct": 0,
                    "latency": [4000, 5200, 3100],
                }
            ),
            pd.DataFrame(
                {
                    "blockcode": "practice",
                    "trialcode": "word",
                    "response": 18,
                    "correct": 1,
                    "latency": [900, 800],
                }
            ),
            pd.DataFrame(
                {
                    "blockcode": "test",
                    "trialcode": "word",
                    "response": truth["key"].map({"f": 18, "j": 23}).fillna(0),
                    "correct": truth["correct"],
                    "latency": truth["rt"],
                }
            ),
        ]
    )
    assert_suggestion_reads(table, truth)


@pytest.mark.parametrize(
    ("name", "ids", "subject_counts"),
    [
        ("Pigeon", [7, 9, 12], [3]),
        ("who", ["pp01", "pp02", "pp03"], [3]),
        ("koehenkilo", ["AB", "CD", "EF"], [3, 1]),
        ("block", [1, 2, 3], [1]),
    ],
)
def test_column_that_separates_individuals(truth, name, ids, subject_counts):
    table = pd.DataFrame(
        {name: np.repeat(ids, 20), "trial": np.arange(TRIAL_COUNT) % 20, "rt": truth["other_rt"]}
    )
    assert [len(suggestion.trials.subjects) for suggestion in suggest_options(Rows(table))] == subject_counts
    if subject_counts != [1]:
        with pytest.raises(InputError, match=f"`subject={name!r}`"):
            read(table)


@pytest.mark.parametrize("name", ["Part", "s"])
def test_abbreviation_that_may_mean_participant_shows_both_readings(truth, name):
    table = pd.DataFrame({name: np.repeat([1, 2, 3], 20), "rt": truth["other_rt"]})
    assert [len(suggestion.trials.subjects) for suggestion in suggest_options(Rows(table))] == [3, 1]
    with pytest.raises(InputError, match=f"grouped by the values of column {name!r}"):
        read(table)
    assert read(table.assign(**{name: [1, 2] * 30})).subjects == ["1"]


def test_stimulus_named_like_an_individual_is_not_a_subject(truth):
    table = pd.DataFrame({"animal": np.tile(["cat", "dog", "cow"], 20), "rt": truth["other_rt"]})
    assert read(table).subjects == ["1"]


def test_psychopy_trials_in_consecutive_loops(truth):
    table = pd.DataFrame({"key.keys": truth["key"], "key.corr": truth["correct"], "key.rt": truth["rt"]})
    table = table.assign(
        **{"first.thisN": pd.Series(range(35)), "second.thisN": pd.Series(range(25), range(35, 60))}
    )
    practice = pd.DataFrame({"trials.thisN": [0, 1, 2], "key.keys": "f", "key.corr": 1, "key.rt": 900})
    assert_suggestion_reads(pd.concat([practice, table]), truth)


def test_e_prime_rows_of_other_procedures_are_not_missed_trials(truth):
    table = interleave_events(
        {
            "Stim.RT": truth["rt"].mask(truth["missed"], 0),
            "Stim.ACC": truth["correct"],
            "Stim.RESP": truth["key"],
        },
        {"Stim.RT": "NULL", "Stim.ACC": "NULL", "Stim.RESP": "NULL"},
    )
    assert_suggestion_reads(table.assign(ExperimentName="flanker", Subject=1), truth)


def test_gorilla_tasks_are_joined_only_on_request(truth):
    columns = {"Zone Type": "response_keyboard", "Reaction Time": truth["rt"], "Response": truth["key"]}
    table = pd.DataFrame(
        columns | {"Correct": truth["correct"], "Task Name": ["stroop"] * 40 + ["simon"] * 20}
    )
    assert [len(suggestion.trials) for suggestion in suggest_options(Rows(table))] == [60, 40, 20]


def make_jspsych_log(*events):
    table = interleave_events(*events).reset_index(drop=True)
    return table.assign(trial_type="html-keyboard-response", trial_index=table.index, time_elapsed=0)


@pytest.mark.parametrize(
    "make_event",
    [
        lambda truth: {"task": "fixation", "correct": 0},
        lambda truth: {"task": "feedback", "correct": truth["correct"]},
        lambda truth: {
            "task": "confidence",
            "correct": truth["correct"],
            "rt": truth["other_rt"],
            "response": "4",
        },
        lambda truth: {"task": "choice", "correct": 0, "stimulus": '<div style="font-size:60px;">+</div>'},
    ],
)
def test_jspsych_events_that_have_a_score_are_not_trials(truth, make_event):
    trial = {"task": "choice", "stimulus": "a.png", "rt": truth["rt"].mask(truth["missed"])}
    table = make_jspsych_log(
        trial | {"response": truth["key"], "correct": truth["correct"]}, make_event(truth)
    )
    with pytest.raises(InputError, match="logs an event") as error:
        read(table)
    assert '"' not in error.value.solutions[0]["where"]
    assert_suggestion_reads(table, truth)


def test_inquisit_instructions_that_are_scored_correct_are_not_trials(truth):
    instructions = {"trialcode": "instructions", "response": 57, "correct": 1, "latency": truth["other_rt"]}
    trial = {"trialcode": "congruent", "response": np.where(truth["missed"], 0, 30), "latency": truth["rt"]}
    assert_suggestion_reads(interleave_events(instructions, trial | {"correct": truth["correct"]}), truth)


def make_correct_key_table(truth, keys):
    sides = np.arange(TRIAL_COUNT) % 2
    responses = pd.Series(np.take(keys, np.where(truth["correct"], sides, 1 - sides)))
    table = pd.DataFrame({"rt": truth["rt"], "response": responses}).mask(truth["missed"])
    return table.assign(correct=np.take(keys, sides), side=sides)


@pytest.mark.parametrize("keys", [["left", "right"], [1, 2]])
def test_column_named_correct_may_hold_the_correct_key(truth, keys):
    table = make_correct_key_table(truth, keys)
    with pytest.raises(InputError, match="seem to be the correct response"):
        read(table)
    assert_suggestion_reads(table, truth)


@pytest.mark.parametrize("keys", [[0, 1], ["no", "yes"]])
def test_correct_keys_that_resemble_scores_are_ambiguous(truth, keys):
    table = make_correct_key_table(truth, keys)
    with pytest.raises(InputError, match="seem to be the correct response") as error:
        read(table)
    assert error.value.solutions == [{"correct": "response == correct"}, {"correct": "correct"}]
    scores = truth["correct"].mask(truth["missed"])
    np.testing.assert_array_equal(read(table.assign(correct=scores))["correct"], scores)


def test_timestamps_are_not_response_times(truth):
    onsets = 3000 * np.arange(TRIAL_COUNT)
    timestamps = (onsets + truth["rt"]).mask(truth["missed"])
    table = pd.DataFrame({"stim_onset": onsets, "response_time": timestamps, "correct": truth["correct"]})
    with pytest.raises(InputError, match="timestamps"):
        read(table, rt="response_time")
    assert_suggestion_reads(table, truth)


def test_zero_may_mark_a_missed_trial_between_signed_choices(truth):
    choices = truth["key"].map({"f": -1, "j": 1}).fillna(0)
    suggestions = suggest_options(Rows(pd.DataFrame({"rt": truth["other_rt"], "choice": choices})))
    assert [suggestion.options["missing"] for suggestion in suggestions] == [["choice=-1"], ["choice=0"]]
    np.testing.assert_array_equal(suggestions[1].trials["missed"], truth["missed"])


def test_column_named_result_may_hold_the_score(truth):
    results = truth["correct"].map({0: "incorrect", 1: "correct"}).mask(truth["missed"], "miss")
    assert_suggestion_reads(pd.DataFrame({"rt": truth["rt"].mask(truth["missed"]), "result": results}), truth)


def test_column_named_code_separates_subjects(truth):
    table = truth[["other_rt", "correct"]].assign(code=np.repeat(["AB12", "CD34"], TRIAL_COUNT // 2))
    (suggestion,) = suggest_options(Rows(table))
    assert suggestion.options["subject"] == "code"
