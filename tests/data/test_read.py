import numpy as np
import pandas as pd
import pytest

from trialwise.data.coding_summary import describe_coding
from trialwise.data.read import read
from trialwise.errors import InputError

NAN = np.nan
TIMES = np.random.default_rng(0).lognormal(-0.5, 0.3, 200)


def read_columns(options=None, **columns):
    return read(pd.DataFrame(columns), **options or {})


def assert_equal(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "values", [[1, 0], [True, False], ["TRUE", " false"], ["Correct", "error"], ["1.0", "0.0"]]
)
def test_correctness_spellings_are_parsed(values):
    assert_equal(read_columns(correct=values)["correct"], [1, 0])


def test_choice_and_stimulus_give_correctness():
    trials = read_columns(
        {"choice": "key", "upper": "F"}, key=["f", "j", "None", "F"], stimulus=["f", "f", "j", "j"]
    )
    assert (trials.coding.kind, trials.coding.levels) == ("choice", ("j", "f"))
    assert_equal(trials["choice"], [1, 0, NAN, 1])
    assert_equal(trials["correct"], [1, 0, NAN, 0])
    assert "f is the upper bound" in describe_coding(trials)


def test_option_overrides_default_column():
    trials = read_columns({"rt": "late", "correct": "not correct"}, rt=[1, 1], late=[2, 3], correct=[1, 0])
    assert trials.frame[["rt", "correct"]].to_numpy().tolist() == [[2, 0], [3, 1]]


def test_conventions_of_hddm_and_hssm():
    for subject, lower in [("subj_idx", 0), ("participant_id", -1)]:
        trials = read_columns(rt=[0.5, 0.6], response=[1, lower], **{subject: [3, 4]})
        assert (trials.subjects, trials["choice"].tolist()) == (["3", "4"], [1, 0])


def test_sign_of_time_gives_choice():
    trials = read_columns({"signed_rt": True}, rt=[-512, 640, None])
    assert_equal(trials["rt"], [0.512, 0.64, NAN])
    assert_equal(trials["choice"], [0, 1, NAN])


def test_signed_time_of_minus_one_is_valid_among_rounded_times():
    trials = read_columns({"signed_rt": True}, rt=[*TIMES.round(2), -1])
    assert (trials["rt"][-1], trials["choice"][-1]) == (1, 0)
    assert "exactly -1" in describe_coding(trials)


@pytest.mark.parametrize(
    ("times", "options", "factor"),
    [
        (TIMES * 1000, {}, 1e-3),
        (np.append(TIMES * 1000, [3] * 40).round(), {}, 1e-3),
        (np.append(TIMES, [600, 0.0001]), {}, 1),
        (TIMES * 30, {}, 1),
        (TIMES * 200, {"rt_unit": "ms"}, 1e-3),
        (TIMES * 200, {"rt_unit": "s"}, 1),
    ],
)
def test_times_are_converted_to_seconds(times, options, factor):
    assert_equal(read_columns(options, rt=times)["rt"], times * factor)


def test_missed_and_ignored_trials_keep_their_index():
    trials = read_columns(
        {"missing": -1, "deadline": 2, "ignore": "block == 0", "where": "block < 9"},
        rt=[0.5, -1, 0.6, 2.5, 0.7, 0.8],
        correct=[1, -1, 1, 1, None, 0],
        block=[0, 1, 9, 1, 1, 1],
    )
    assert trials["row"].tolist() == [0, 1, 3, 4, 5]
    assert trials["missed"].tolist() == [False, True, True, True, False]
    assert trials["scored"].tolist() == [False, True, True, True, True]
    assert_equal(trials["rt"], [0.5, NAN, NAN, NAN, 0.8])
    assert trials.left_out[["row", "reason"]].to_numpy().tolist() == [[2, "not selected by --where"]]


def test_missing_value_satisfies_inequality_filter():
    assert read_columns({"where": "phase != 'practice'"}, rt=[1, 2], phase=["practice", None])[
        "row"
    ].tolist() == [1]


def test_blank_row_in_outcome_only_table_is_missed_trial(read_text):
    assert read_text("rt,correct\n0.5,1\n,\n0.6,0\n,\n,\n")["missed"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("numbers", "sessions", "rows", "expected"),
    [
        ([5, 6, 9, 10], "aaaa", [0, 1, 2, 3], [1, 2, 5, 6]),
        ([3, 1, 0, 2], "aaaa", [2, 1, 3, 0], [1, 2, 3, 4]),
        ([1, 2, 1, 3], "aaaa", [0, 1, 2, 3], [1, 2, 3, 5]),
        ([2, 2, 1, 1], "baba", [3, 1, 2, 0], [1, 2, 3, 4]),
    ],
)
def test_trial_numbers_give_order_and_gaps(numbers, sessions, rows, expected):
    trials = read_columns({"trial": "n", "session": "s"}, rt=[1, 2, 3, 4], n=numbers, s=list(sessions))
    assert (trials["row"].tolist(), trials["trial"].tolist()) == (rows, expected)
    assert trials.table["n"].tolist() == [numbers[row] for row in rows]


def test_ids_stay_as_typed_and_levels_ignore_case(read_text):
    text = "subject,rt,tone\nNA,1,High\n1e3,1,high\n007,1,high\nZoe\u0308,1,low\nZoë,1,low\n"
    trials = read_text(text, cue="tone", condition="tone")
    assert trials.subjects == ["NA", "1e3", "007", "Zoë"]
    assert trials["cue"].tolist() == trials.table["tone"].tolist() == ["high"] * 3 + ["low"] * 2
    assert read_text(text, where="subject != 'NA'").subjects == ["1e3", "007", "Zoë"]


def test_options_and_rewards():
    options = {"option": ["a", "b"], "reward": "pay / 10"}
    trials = read_columns(options, correct=[1, 0], a=[1, 2], b=[3, 4], pay=[5, 20])
    assert (trials.options, trials.table[trials.rewards[0]].tolist()) == (("a", "b"), [0.5, 2])
    assert "a for correct, b for error" in describe_coding(trials)


@pytest.mark.parametrize("outcomes", [{}, {"rt": None, "correct": None}])
def test_a_design_has_no_outcomes(outcomes):
    trials = read_columns({"stimulus": "s", "deadline": 2}, s=["a", "c", "b"], **outcomes)
    assert (trials.coding.kind, trials["stimulus"].tolist()) == ("none", [0, 2, 1])
    assert "rt" not in trials and not trials["missed"].any()
    assert "a, b, c" in describe_coding(trials)


def test_counts_and_choices_need_no_times():
    assert read_columns(year=[1, 2], events=[0, 4]).table["events"].tolist() == [0, 4]
    assert_equal(read_columns(choice=[3, 1, None, 2], block=1)["choice"], [2, 0, NAN, 1])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"rt": [1]}, {"correct": "corect"}, "`correct`: There is no column 'corect'"),
        ({"rt": ["1", "slow"]}, {}, r"row 1 .*column 'rt': 'slow' is not a time"),
        ({"rt": [1, np.inf]}, {}, "not a time"),
        ({"rt": [1, -1]}, {}, r"-1 is not a possible time.*add `missing=\['rt=-1'\]`"),
        ({"rt": [1, 0]}, {}, "0 is not a possible time"),
        ({"rt": [*TIMES, -1]}, {"signed_rt": True}, "-1 looks like a code"),
        ({"rt": [*TIMES.round(3), -1, -1, -1]}, {"signed_rt": True}, "-1 looks like a code"),
        ({"rt": [*(TIMES * 1000).round(), -1]}, {"signed_rt": True}, "-1 looks like a code"),
        ({"rt": [*TIMES, 999]}, {}, "999 looks like a code"),
        ({"rt": [*(TIMES * 1000).round(), 9999, 9999]}, {}, "9999 looks like a code"),
        ({"rt": TIMES * 200}, {}, "unit in doubt"),
        ({"rt": TIMES}, {"rt_unit": "ms"}, "too short for milliseconds"),
        ({"rt": [*TIMES, *TIMES[:6] * 1000]}, {}, "row 200 .*mixed"),
        ({"rt": [*TIMES * 1000, *TIMES[:6]]}, {}, "row 200 .*mixed"),
        ({"rt": ["988", "1,095"]}, {}, "decimal or group thousands"),
        ({"rt": ["988", "1 095"]}, {}, "between thousands"),
        ({"rt": ["988", "1.095", "700"]}, {}, "mixed"),
        ({"rt": TIMES}, {"deadline": 1500}, "`deadline=1.5`"),
        ({"correct": [1, 2]}, {}, "`correct='correct == 1'` or `correct='correct == 2'`"),
        ({"correct": [1, -1]}, {}, "Say which value is correct"),
        ({"correct": [1, 0, 2]}, {}, r"`missing=\['correct=2'\]`"),
        ({"choice": [1, 2], "rt": [1, 2]}, {}, "Say which is the upper bound"),
        ({"choice": [0, 1, -1]}, {}, r"`missing=\['choice=-1'\]`"),
        ({"choice": list("ffjjx")}, {"upper": "f"}, "row 4 .*'x' is one value too many"),
        ({"choice": list("fj")}, {"upper": "k"}, "`upper` is 'k'"),
        ({"choice": [0, 1], "stimulus": list("ab")}, {}, "are not the responses"),
        ({"correct": [0, 1], "s": [1, 1]}, {"stimulus": "s"}, "tells two stimuli apart"),
        ({"rt": [1, 2, 0], "correct": [1, 0, 0]}, {"missing": 0}, "`missing='rt=0'`"),
        ({"rt": [1, 2, -1], "response": [1, -1, 1]}, {"missing": -1}, "blank one of the two responses"),
        ({"rt": TIMES, "participant": [1, 2] * 100}, {}, "`subject='participant'`"),
        ({"rt": [1, 2], "subject": ["a", None]}, {}, "`subject` is blank"),
        ({"rt": [1, 2], "n": [1, 1]}, {"trial": "n"}, "trial number repeats"),
        ({"rt": [1, 2]}, {"where": "rt > 5"}, "no row satisfies"),
        ({"rt": [1], "correct": [1]}, {"signed_rt": True, "correct": "correct"}, "sign is the response"),
        ({"correct": [1], "a": [1]}, {"option": "a"}, "once for each of 2"),
        ({"correct": [1], "a": ["win"]}, {"reward": "a"}, "'win' is not a reward"),
    ],
)
def test_ambiguous_input_raises_with_remedy(columns, options, message):
    with pytest.raises(InputError, match=message) as error:
        read_columns(options, **columns)
    assert "--" not in str(error.value)


def test_a_message_names_the_line_of_the_file(read_text):
    with pytest.raises(InputError, match=r"trials.csv, line 7, column 'rt'"):
        read_text('My study\n\nrt,note\n0.5,"two\nlines"\n\nslow,x\n')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subject": ["group", "id"]}, "`subject` must be a string.*got list"),
        ({"where": pd.Series([True, False])}, "`where` must be a string.*got Series"),
        ({"deadline": 0}, "positive number"),
        ({"where": "id = 7"}, "Write =="),
        ({"where": "id != 007"}, "Put quotes"),
    ],
)
def test_invalid_options_raise_with_hint(options, message):
    with pytest.raises(InputError, match=message):
        read(pd.DataFrame({"id": "007", "rt": [0.5, 0.6]}), **options)
