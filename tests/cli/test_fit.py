"""fit, simulate and demo, as users type them."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import trialwise as tw


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_help_and_version_do_not_import_numpy():
    script = "import atexit, sys; atexit.register(lambda: print('numpy' in sys.modules))"
    script += "; import trialwise.cli as c; c.main()"
    for option, expected in ("--help", "simulate"), ("--version", tw.__version__):
        output = subprocess.run([sys.executable, "-c", script, option], capture_output=True, text=True).stdout
        assert expected in output and output.endswith("False\n")


@pytest.mark.parametrize(("command", "argument"), [("fit", "DATA"), ("check", "DATA"), ("group", "EVIDENCE")])
def test_help_describes_arguments_without_python_types(run_command, command, argument):
    output = run_command(f"{command} --help").out
    assert f"{argument} is " in output and "<" not in output


def test_simulate_prints_the_command_that_fits_its_file(run_command):
    output = run_command(
        "simulate --model rl-diffusion --trials 50 --set nondecision=0.25 --out 'my data.csv'"
    ).out
    assert (pd.read_csv("my data.csv")["nondecision"] == 0.25).all()
    output = run_command(output.split("  trialwise ")[1] + " --interval 0.95 --no-report --no-shuffle").out
    assert "coded by accuracy" in output and "Log marginal likelihood" in output
    assert {"evidence.csv", "parameters.csv", "fits/1__rl-diffusion.nc", "pictures/1.png"} < set(
        read_files("fitted")
    )
    assert {"q025", "q975"} < set(pd.read_csv("fitted/trajectories.csv"))


def test_fit_prints_remedies_and_exits_with_1_after_a_failure(run_command):
    table = tw.simulate("stationary", 2, 100, values={"lapse": 0.3, "nondecision": 0.5, "threshold": 1})
    table.loc[table["subject"] == 2, ["rt", "correct"]] = None
    table.to_csv("data.csv", index=False)
    output = run_command(
        "fit data.csv --model stationary --out out --no-pictures --no-report --no-shuffle", status=1
    ).out
    assert "many-lapses: Look at the flagged trials" in output
    assert "stationary, subject 2: Subject 2 has no trial" in output
    assert len(tw.load("out")) == 1


VALID_CSV = "rt,correct\n" + "".join(
    f"{0.501 + index / 50:.3f},{int(index % 3 != 1)}\n" for index in range(15)
)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (VALID_CSV, "--rt time", "no column 'time'"),
        (VALID_CSV + "slow,1\n", "", "slow"),
        (VALID_CSV + "-0.4,1\n", "", "not a possible time"),
        (VALID_CSV + "0.4,2\n", "", "line 17"),
        ("", "", "empty"),
        (VALID_CSV, "--model levi", "presets"),
        (VALID_CSV, "--model bounds.py:m", "bounds.py, line 2: RandomWalk"),
        (VALID_CSV, "--model bounds.py", "bounds.py:name"),
        (VALID_CSV, "--engine magic", "no engine"),
        (VALID_CSV, "--time-scale 600", "in seconds"),
        ("rt,key\n0.5,f\n0.6,j\n", "", "or name the responses with --choice"),
        (VALID_CSV, "--accuracy 0", "accuracy"),
        (VALID_CSV, "--out data.csv", "--out"),
        (VALID_CSV, "--out bounds.py", "Cannot write"),
    ],
)
def test_invalid_input_prints_the_cause_and_changes_no_file(run_command, text, options, message):
    Path("data.csv").write_text(text)
    Path("bounds.py").write_text(
        "import trialwise as tw\nm = tw.Model(tw.Diffusion(), drift=tw.RandomWalk(bounds=(2, 1)))"
    )
    Path("out").mkdir()
    Path("out/evidence.csv").write_text("earlier")
    before = read_files(".")
    error = run_command(f"fit data.csv --model stationary --out out --overwrite {options}", status=2).err
    cause, _, suggested_commands = error.rstrip().partition("\n\n")
    assert cause.startswith("Error: ") and "\n" not in cause and message in cause
    assert not suggested_commands or "trialwise check data.csv" in suggested_commands
    assert not re.search(r"`\w+[`=]", cause)  # Python argument names are translated
    assert read_files(".") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set drift", "a name and a number"),
        ("--subject 3", "--subjects"),
        ("--design s.csv", "is an input"),
        ("--out s.xlsx", "Name it s.csv"),
    ],
)
def test_invalid_simulate_options_keep_the_existing_file(run_command, options, message):
    Path("s.csv").write_text(VALID_CSV)
    assert message in run_command(f"simulate --model levy --trials 5 --out s.csv {options}", status=2).err
    assert Path("s.csv").read_text() == VALID_CSV


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_fit_resumes_after_sigint_and_sigkill(run_command):
    run_command("simulate --model stationary --subjects 10 --trials 40 --out data.csv")
    command = "fit data.csv --model stationary --no-pictures --no-report --no-shuffle --jobs 1 --out"
    run_command(f"{command} uninterrupted")
    saved_count = 0
    for signal_number, status in (signal.SIGINT, 130), (signal.SIGKILL, -9):
        # A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
        script = (
            "import signal; signal.signal(2, signal.default_int_handler); import trialwise.cli as c; c.main()"
        )
        arguments = [sys.executable, "-c", script, *command.split(), "resumed"]
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        while len(list(Path().glob("resumed/fits/*.nc"))) <= saved_count and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1] and process.returncode == status
        saved_count = len(tw.load("resumed"))
    assert 1 < saved_count < 10
    run_command(f"{command} resumed")
    assert read_files("resumed") == read_files("uninterrupted")


def test_demo_selects_the_stationary_model_for_the_stationary_subject(run_command, monkeypatch):
    monkeypatch.setattr("trialwise.workflows.demo.TRIAL_COUNT", 60)
    monkeypatch.setattr("trialwise.workflows.demo.MODEL_NAMES", ("regime", "stationary"))
    assert "switching" in run_command("demo --jobs 1").out
    assert "pictures/steady.png" in read_files("trialwise-demo")
    assert tw.load("trialwise-demo").evidence["probability"].iloc[-1] > 0.5


def test_demo_data_does_not_replace_a_users_file(run_command):
    Path("dots.csv").write_text("rt\n0.5\n")
    assert "dots.csv" in run_command("demo --data dots.csv", status=2).err
    assert Path("dots.csv").read_text() == "rt\n0.5\n"


@pytest.mark.parametrize("jobs", [1, 2])
def test_verbose_prints_engine_records_with_subject_and_model(run_command, jobs):
    run_command("simulate --model stationary --subjects 2 --trials 30 --seed 0 --out data.csv")
    Path("walk.py").write_text(
        "import trialwise as tw\n"
        "walk = tw.Model(tw.Diffusion(), drift=tw.RandomWalk(), threshold=1.5, nondecision=0.05)"
    )
    command = (
        f"fit data.csv --model walk.py:walk --draws 20 --no-pictures --no-report --no-shuffle --jobs {jobs}"
    )
    lines = run_command(f"{command} --out verbose --verbose").err.splitlines()
    labels = {line.partition(": ")[0] for line in lines if not line.endswith(" left")}
    assert labels == {"subject 1, model walk", "subject 2, model walk"}
    assert "model walk" not in run_command(f"{command} --out quiet").err
