"""Each program's export is read correctly with the options that `check` suggests."""

import json

import numpy as np
import pytest

from trialwise.data.read import read
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.suggestions import suggest_options
from trialwise.errors import InputError

PSYCHOPY = """\
\ufefftrials_prac.thisN,blocks.thisN,trials.thisN,go.keys,go.rt,key.keys,key.corr,key.rt,participant,
,,,space,4.2,,,,p1,
0,,,,,left,1,0.9,p1,
,0,0,,,left,1,0.5,p1,
,0,1,,,None,0,,p1,
,0,,,,,,,p1,
,1,0,,,right,0,0.7,p1,
"""
PSYCHOPY_LISTS = """trials.thisN,corrAns,resp.keys,resp.rt
,,,
0,left,['left'],[0.5]
1,left,[],[]
2,left,['right'],[0.7]
"""
JSPSYCH_CSV = """"rt","stimulus","response","trial_type","trial_index","time_elapsed","task","correct"
"2100","<p style=""a:1; b:2"">Press, then go</p>"," ","html-keyboard-response","0","1","",""
"null","+","null","html-keyboard-response","1","2","fixation",""
"500","a.png","f","image-keyboard-response","2","3","response","true"
"null","b.png","null","image-keyboard-response","3","4","response","false"
"700","c.png","j","image-keyboard-response","4","5","response","false"
"""
JSPSYCH_6 = json.dumps(
    [
        {"trial_type": "html", "trial_index": 0, "time_elapsed": 1} | row
        for row in [
            {"rt": 2100, "key_press": 32, "responses": {"age": [1], "name": "\ud83d"}},
            {"rt": 900, "key_press": 70, "correct_response": 70, "phase": "practice"},
            {"rt": 500, "key_press": 70, "correct_response": 70},
            {"rt": -1, "key_press": -1, "correct_response": 74},
            {"rt": 700, "key_press": 70, "correct_response": 74},
        ]
    ]
)
OPENSESAME = """acc,avg_rt,correct,practice,response,response_time,subject_nr
100,900,1,yes,z,900,4
100,500,1,no,z,500,4
50,1250,0,no,None,2001,4
33,1066,0,no,m,700,4
"""
BIDS = """onset\tduration\ttrial_type\tresponse_time\taccuracy
0\t1\tcue\tn/a\tn/a
1\t1\ttarget\t0.5\t1
2\t1\tmissed\tn/a\tn/a
3\t1\tcue\tn/a\tn/a
4\t1\ttarget\t0.7\t0
"""
# Only the trials with a response were scored.
UNSCORED = [
    {"trial_type": "html", "trial_index": 0, "time_elapsed": 1} | row
    for row in [
        {"rt": 2100},
        {"task": "fixation", "rt": None},
        {"task": "trial", "rt": 500, "correct": True},
        {"task": "trial", "rt": None, "correct": None},
        {"task": "trial", "rt": 700, "correct": False},
    ]
]
OSWEB = json.dumps(
    {
        "context": {"browser": "Firefox"},
        "data": [
            {"correct": 1, "response": "z", "response_time": 500},
            {"correct": 0, "response": None, "response_time": 2001},
            {"correct": 0, "response": "m", "response_time": 700},
        ],
    }
)
HSSM = "rt,response,correct,participant_id\n0.5,1,1,0\n-999,-1,0,0\n0.7,-1,0,0\n"


@pytest.mark.parametrize(
    ("name", "text"),
    {
        "psychopy.csv": PSYCHOPY,
        "lists.csv": PSYCHOPY_LISTS,
        "jspsych.csv": JSPSYCH_CSV,
        "jspsych.json": JSPSYCH_6,
        "opensesame.csv": OPENSESAME,
        "resaved.csv": OPENSESAME.replace("None", ""),
        "osweb.json": OSWEB,
        "jatos_results.txt": OSWEB,
        "sub-1_task-a_events.tsv": BIDS,
        "hssm.csv": HSSM,
    }.items(),
    ids=lambda value: value[:14],
)
def test_suggested_options_read_hit_miss_and_error(tmp_path, name, text):
    (path := tmp_path / name).write_text(text, encoding="utf-8")
    trials = read(path, **suggest_options(Rows(path))[0].options)
    np.testing.assert_array_equal(trials["rt"], [0.5, np.nan, 0.7])
    np.testing.assert_array_equal(trials["correct"], [1, np.nan, 0])


def test_instruction_rows_are_not_missed_trials(read_text):
    options = {"rt": "key.rt", "correct": "key.corr"}
    assert read_text(PSYCHOPY, **options)["row"].tolist() == [1, 2, 3, 5]
    assert read_text(PSYCHOPY, where="trials_prac.thisN != 0", **options)["row"].tolist() == [2, 3, 5]
    with pytest.raises(InputError, match="Say which rows are trials"):
        read_text(PSYCHOPY, rt="key.rt", choice="key.keys", upper="left")


def test_a_missed_trial_without_a_score_keeps_its_index(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([*UNSCORED, UNSCORED[2]]))
    with pytest.raises(InputError, match=r"record 4.*`where=\"task == 'trial'\"`"):
        read(path)
    assert read(path, **suggest_options(Rows(path))[0].options)["missed"].tolist() == [
        False,
        True,
        False,
        False,
    ]
    assert read(path, where="present(correct)")["row"].tolist() == [2, 4, 5]


@pytest.mark.parametrize("form", ["{}\n{}\n", "[{}, {}]"])
def test_runs_in_one_json_file_are_distinct_subjects(read_text, form):
    text = form.format(*(json.dumps([{"rt": rt, "correct": True}] * 5) for rt in (500, 700)))
    with pytest.raises(InputError, match="`subject='run_id'`"):
        read_text(text, "jatos.txt")
    trials = read_text(text, "jatos.txt", subject="run_id")
    assert trials.frame.groupby("subject")["rt"].mean().to_dict() == {"1": 0.5, "2": 0.7}


def test_subject_column_joins_files(tmp_path):
    for name in ("a1", "a2", "b1", "b2"):
        (tmp_path / f"{name}.csv").write_text("Participant Private ID,rt\n" + f"{name[0]},0.5\n" * 5)
    with pytest.raises(InputError, match="2 subjects in 4 files"):
        read(tmp_path)
    assert read(tmp_path, **suggest_options(Rows(tmp_path))[0].options).subjects == ["a", "b"]
    assert read(tmp_path, subject="").subjects == ["a1", "a2", "b1", "b2"]


@pytest.mark.parametrize(
    ("name", "subjects", "count", "first_time"),
    [
        ("bandit.csv", 27, 6464, 1.2441),
        ("cavanagh.csv", 14, 3988, 1.21),
        ("colour.csv", 14, 10752, 0.8018),
        ("lexical.csv", 11, 35200, 0.847),
        ("prevalence.csv", 12, 14400, 1.5195),
        ("three_choice.csv", 40, 30403, 0.7588),
        ("phase_transition", 11, 7513, 0.221),
        ("raw/fastdm.dat", 1, 200, 0.654),
        ("raw/jspsych_iat.json", 1, 24, None),
        ("raw/opensesame_lexical.csv", 1, 6, None),
        ("raw/psychopy_dots.csv", 1, 120, None),
        ("raw/sub-01_task-flankertask_run-01_events.tsv", 1, 24, 1.095),
    ],
)
def test_public_data(shared, name, subjects, count, first_time):
    path = shared / "data" / name
    trials = read(path, **suggest_options(Rows(path))[0].options)
    assert (len(trials.subjects), len(trials)) == (subjects, count)
    assert 0.3 < np.nanmedian(trials["rt"]) < 2
    assert first_time is None or trials["rt"][0] == pytest.approx(first_time, abs=1e-4)
