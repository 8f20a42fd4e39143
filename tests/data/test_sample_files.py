"""`check`, and then the command that it suggests, on invented exports of many programs."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import trialwise as tw
from trialwise.cli import main
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.suggestions import suggest_options
from trialwise.errors import InputError

FILES = Path(__file__).parent / "files"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def enter_files_directory(monkeypatch):
    monkeypatch.chdir(FILES)


@pytest.fixture
def run_command(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(arguments)
        captured = capsys.readouterr()
        return exit_info.value.code, captured.out + captured.err

    return run_command


def read_as_suggested(name):
    (suggestion,) = suggest_options(Rows(name))
    return tw.read(name, **suggestion.options)


def find_statistics(output):
    """The summary's rows, without the subject."""
    return re.findall(r"(?: +\d+){2}(?: +\d\.\d{3}){4}$", output, re.MULTILINE)


def find_commands(output):
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  trialwise check")]


@pytest.mark.parametrize(
    "name",
    [
        "event_log.csv",
        "session_level_time.txt",
        "attention_checks.csv",
        "elapsed_time.csv",
        "clock_time.csv",
        "two_presses.csv",
        "packed.csv.gz",
        "wide.csv",
    ],
)
def test_file_gives_the_plain_trials(name):
    rt, correct = np.loadtxt("plain.csv", delimiter=",", skiprows=1, unpack=True)
    trials = read_as_suggested(name)
    np.testing.assert_allclose(trials["rt"], rt)
    np.testing.assert_array_equal(trials["correct"], correct)


# The accuracy is that of the trials with a response, pooled over subjects.
@pytest.mark.parametrize(
    ("name", "subject_count", "trial_count", "missed_count", "accuracy"),
    [
        ("gorilla.csv", 2, 80, 6, 64 / 74),
        ("eprime-two-objects.txt", 2, 80, 2, 66 / 78),
        ("eprime-fixation.txt", 2, 80, 2, 66 / 78),
        ("eprime-utf16.txt", 2, 80, 2, 66 / 78),
        ("opensesame-two-items.csv", 2, 80, 1, 66 / 79),
        ("timed_out_as_error.csv", 1, 40, 7, 31 / 33),
        ("timed_out_with_time.csv", 1, 40, 7, 31 / 33),
        ("inquisit.iqdat", 2, 80, 2, 65 / 78),
        ("inquisit-folder", 2, 80, 2, 65 / 78),
        ("psychopy-folder", 2, 80, 2, 66 / 78),
        ("animals.csv", 2, 80, 0, 75 / 80),
        ("jatos-append.txt", 2, 80, 2, 65 / 78),
        ("jatos-blocks.txt", 2, 80, 2, 65 / 78),
        ("jatos-components.txt", 2, 80, 2, 65 / 78),
        ("jatos-csv-runs.txt", 2, 80, 2, 65 / 78),
        ("jatos-export", 2, 80, 2, 65 / 78),
        ("pavlovia.csv", 1, 40, 0, 0.85),
        ("psychopy-np.csv", 1, 40, 0, 0.825),
        ("mean-row.csv", 1, 20, 0, 0.9),
        ("cp1252.csv", 2, 40, 0, 0.85),
        ("excel-unicode.txt", 2, 40, 0, 0.85),
        ("polish.csv", 2, 40, 0, 0.85),
        ("spss.sav", 2, 40, 0, 0.85),
        ("matlab.mat", 1, 40, 0, 0.85),
        ("two-sheets.xlsx", 2, 40, 0, 0.85),
        ("r-scale.rds", 2, 40, 0, 0.85),
        ("r-workspace.RData", 2, 40, 0, 0.85),
        ("qualtrics-2.csv", 2, 40, 0, 0.85),
        ("several_faults.csv", 1, 20, 2, 15 / 18),
    ],
)
def test_file_gives_expected_counts(name, subject_count, trial_count, missed_count, accuracy):
    trials = read_as_suggested(name)
    assert (len(trials.subjects), len(trials)) == (subject_count, trial_count)
    assert trials["missed"].sum() == missed_count
    assert np.nanmean(trials["correct"]) == pytest.approx(accuracy)
    assert 0.45 < np.nanmedian(trials["rt"]) < 0.8


@pytest.mark.parametrize(
    "name", ["gorilla.csv", "several_faults.csv", "hddm-flipped.csv", "bids-preemptive", "pavlovia.csv"]
)
def test_suggested_command_prints_the_same_summary(run_command, name):
    status, output = run_command("check", name)
    (command,) = find_commands(output)
    repeated_status, repeated_output = run_command(*command)
    assert (status, repeated_status) == (0, 0)
    assert output.endswith(repeated_output)


@pytest.mark.parametrize(
    "arguments",
    [
        ["gorilla.csv", "--rt", "Reaction Time"],
        ["event_log.csv", "--rt", "Reaction Time"],
        ["attention_checks.csv"],
        ["animals.csv"],
        ["jatos-append.txt"],
        ["jatos-csv-runs.txt"],
        ["hddm-flipped.csv"],
        ["several_faults.csv", "--rt", "RT_decision"],
        ["opensesame-two-items.csv", "--rt", "response_time_target"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_fit_stops_with_one_command_that_resolves_every_fault(run_command, tmp_path, arguments):
    status, output = run_command("fit", *arguments, "--model", "stationary", "--out", str(tmp_path / "out"))
    (command,) = find_commands(output)
    assert status == 2
    assert not (tmp_path / "out").exists()
    assert (
        find_statistics(run_command(*command)[1])
        == find_statistics(run_command("check", arguments[0])[1])
        != []
    )


def test_command_line_error_names_flags(run_command, tmp_path):
    _, output = run_command("fit", "animals.csv", "--model", "stationary", "--out", str(tmp_path / "out"))
    assert "Add --subject monkey, or --subject= if" in " ".join(output.split())


def test_python_error_notes_the_arguments():
    with pytest.raises(InputError) as error:
        tw.read("animals.csv")
    assert error.value.__notes__ == ["These arguments read the data: subject='monkey'"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("short-mid-number.csv", "line 41: 5 cells under 6"),
        ("short-middle.csv", "line 11: 3 cells under 5"),
        ("short-shifted.csv", "line 9: 5 cells under 6"),
        ("excel-errors.xlsx", "row 2 of the sheet (and 7 more), column 'rt': '#VALUE!' is not a time"),
        ("frames_log.txt", "E-Prime's log of a session, not a table of trials. Open the .edat file"),
    ],
)
def test_faulty_file_exits_with_its_cause(run_command, name, message):
    status, output = run_command("check", name)
    assert status == 2
    assert message in output
    assert not find_commands(output)


@pytest.mark.parametrize(
    ("name", "encoding"), [("cp1252.csv", "Windows-1252"), ("excel-unicode.txt", "UTF-16")]
)
def test_encoding_is_reported(name, encoding):
    trials = tw.read(name)
    assert trials.subjects == ["Zoé", "Jürgen"]
    assert f"Read as {encoding} text: {name}." in trials.notes


def test_preemptive_responses_keep_their_index_unscored():
    trials = read_as_suggested("bids-preemptive")
    assert (trials.coding.kind, len(trials)) == ("accuracy", 80)
    assert trials.table["response_time"][~trials["scored"]].tolist() == [-0.12, -0.31, -0.05]


def test_flipped_times_give_the_response_column():
    trials = read_as_suggested("hddm-flipped.csv")
    np.testing.assert_array_equal(trials["rt"], trials.table["rt"].abs())
    np.testing.assert_array_equal(trials["choice"], trials.table["response"])


def test_quotes_that_cmd_passes_on_are_stripped():
    assert tw.read("ids.csv", subject="'participant'").subjects == ["s01", "s02"]


def test_pre_precedes_post():
    files = read_as_suggested("bids-pre-post")["file"]
    assert ["ses-pre" in file for file in files] == [True] * 40 + [False] * 40


def test_empty_file_in_directory_is_noted():
    assert any("s03_task_2027-01-06.csv" in note for note in read_as_suggested("psychopy-folder").notes)


def test_counter_within_cue_keeps_row_order():
    trials = tw.read("counter_per_cue.csv", cue="pair", trial="trial")
    assert (trials["row"].tolist(), trials["trial"].tolist()) == (list(range(20)), list(range(1, 21)))
    with pytest.raises(InputError, match="within each value of 'pair'"):
        tw.read("counter_per_cue.csv", trial="trial")


def test_rl_softmax_fits_choices_without_times(tmp_path):
    for trials in (read_as_suggested("choices_only.csv"), tw.read("choices_only.csv", reward="outcome")):
        study = tw.fit(
            trials,
            "rl-softmax",
            jobs=1,
            out=tmp_path,
            overwrite=True,
            pictures=False,
            report=False,
            shuffle=False,
        )
        # Guessing scores 40 log(1/2) = -27.7, and these choices show no learning.
        assert -31 < study.evidence["log_evidence"].item() < -27
