import re

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.data.coding_summary import describe_coding
from trialwise.data.diagnostics import list_warning_messages
from trialwise.models.experimental_designs import read_design
from trialwise.storage.trial_encoding import compute_trials_digest

NAN = np.nan
GO_NOGO = pd.DataFrame({"rt": [400, NAN, NAN, 350, 900], "kind": ["go", "No-Go", "go", "nogo", "go"]})
TIMED = pd.DataFrame({"rt": [400, 900, NAN, 650], "correct": [1, 1, NAN, 0], "limit": [800, 800, 500, NAN]})


def assert_columns_equal(trials, **expected):
    for name, values in expected.items():
        np.testing.assert_array_equal(trials[name], values, err_msg=name)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (GO_NOGO, {"stimulus": "kind"}),
        (GO_NOGO, {"stimulus": "kind == 'go'"}),
        (GO_NOGO.assign(correct=[1, 1, 0, 0, 1]), {}),
        (GO_NOGO.assign(response=[1, 1, 0, 0, 1]), {"stimulus": "kind"}),
        (GO_NOGO.fillna(0), {"stimulus": "kind", "missing": "rt=0"}),
        (GO_NOGO.fillna(1000), {"stimulus": "kind", "deadline": 1}),
        (
            GO_NOGO.fillna(1000).assign(key=["b", "None", "None", "b", "b"]),
            {"stimulus": "kind", "choice": "key"},
        ),
    ],
)
def test_go_nogo_codings_give_the_same_trials(table, options):
    trials = tw.read(table, go_nogo=True, **options)
    assert_columns_equal(
        trials,
        rt=[0.4, NAN, NAN, 0.35, 0.9],
        choice=[1, 0, 0, 1, 1],
        stimulus=[1, 0, 1, 0, 1],
        correct=[1, 1, 0, 0, 1],
        missed=False,
    )
    assert "Withheld responses, which have no time: 2" in describe_coding(trials)
    assert not list_warning_messages(trials)


def test_perfectly_withheld_trials_are_not_taken_for_events():
    table = pd.DataFrame({"trial_type": ["press", "wait"] * 20, "rt": [0.4, NAN] * 20})
    assert len(tw.read(table, go_nogo=True, stimulus="trial_type == 'press'")) == 40


def test_deadline_column_follows_its_unit_and_censors_late_responses():
    trials = tw.read(TIMED, deadline="limit")
    assert_columns_equal(
        trials, deadline=[0.8, 0.8, 0.5, np.inf], missed=[0, 1, 1, 0], correct=[1, NAN, NAN, 0]
    )
    assert trials.frame.equals(tw.read(TIMED, deadline="limit / 1000").frame)
    assert "count as missed: 1" in describe_coding(trials)


@pytest.mark.parametrize("truncate", ["0.4,0.9", " 0.4, 0.9", (0.4, 0.9), np.array([0.4, 0.9])])
def test_truncation_includes_its_limits(truncate):
    assert tw.read(TIMED, truncate=truncate).coding.truncation == (0.4, 0.9)


def test_time_outside_the_truncation_names_its_line_and_a_remedy(tmp_path):
    TIMED.to_csv(path := tmp_path / "trials.csv", index=False)
    with pytest.raises(tw.InputError, match=r"line 3, column 'rt': 0.9 s is outside `truncate`") as error:
        tw.read(path, truncate="0.25,0.8")
    remedy = re.search(r"`ignore='(.*)'`", str(error.value))[1]
    assert_columns_equal(tw.read(path, truncate="0.25,0.8", ignore=remedy), scored=[1, 0, 1, 1])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TIMED, {"truncate": "250,1500"}, "truncate='0.25,1.5'"),
        (TIMED, {"truncate": "250,"}, "truncate='0.25,inf'"),
        (TIMED, {"truncate": (1.5, 0.25)}, "lowest and the highest"),
        (TIMED, {"truncate": 1.5}, "lowest and the highest"),
        (TIMED, {"truncate": "0,25,1,5"}, "lowest and the highest"),
        (TIMED, {"deadline": "-1"}, "positive number"),
        (TIMED, {"deadline": "absent"}, "`deadline`.*absent"),
        (
            TIMED.assign(limit=[800, 800, NAN, 800], block=1),
            {"deadline": "limit"},
            "no response and no deadline",
        ),
        (TIMED.assign(limit=[800, 0, 800, 800]), {"deadline": "limit"}, "'0' is not a positive"),
        (TIMED.assign(limit=[800, 0.8, 800, 800]), {"deadline": "limit"}, "seem to be mixed"),
        (GO_NOGO.assign(stimulus=list("xoxox")), {"go_nogo": True}, "true on go trials"),
        (GO_NOGO.assign(correct=1), {"go_nogo": True, "stimulus": "kind"}, "contradicts"),
        (GO_NOGO.assign(key=list("abbab")), {"go_nogo": True, "choice": "key"}, "allows one"),
        (GO_NOGO.rename(columns={"rt": "latency"}), {"go_nogo": True}, "no column 'rt'"),
    ],
)
def test_bad_input_names_the_cause(table, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.read(table, **options)


def test_each_option_changes_the_digest():
    options = [{}, {"truncate": (0.2, 2)}, {"truncate": (0.2, None)}, {"deadline": "limit"}, {"deadline": 2}]
    assert len({compute_trials_digest(tw.read(TIMED, **option)) for option in options}) == len(options)


def test_go_nogo_trials_can_be_read_as_a_design():
    design = read_design(GO_NOGO, go_nogo=True, stimulus="kind")
    assert design.coding.go_nogo
    assert "rt" not in design


def test_correct_trials_without_a_time_suggest_go_nogo():
    table = pd.DataFrame({"rt": [0.4, np.nan, 0.5, np.nan, 0.45, 0.6], "correct": [1, 1, 0, 0, 1, 1]})
    assert "count as missed: 1. If they were withheld" in " ".join(tw.read(table).notes)
    assert not tw.read(table, go_nogo=True).notes
    assert not tw.read(table.drop(index=1)).notes
