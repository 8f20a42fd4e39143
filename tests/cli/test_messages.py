"""Argument names in messages become the running command's flags."""

import sys
import warnings

import pytest

from trialwise.errors import FitError, InputError

FIT = ["fit", "data.csv", "--model", "stationary", "--out", "results"]


@pytest.fixture
def run_with_reader(monkeypatch, run_command):
    """A function that runs a command with a replaced data reader, and returns its standard error."""

    def run_with_reader(read_trials, arguments=FIT, status=2):
        monkeypatch.setattr("trialwise.cli.columns.DataSource.read_trials", read_trials)
        return run_command(arguments, status).err

    return run_with_reader


def make_raiser(error):
    def raise_error(source):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`time_scale` must be positive; got -1.", "--time-scale must be positive; got -1."),
        ("Pass `overwrite=True`.", "Pass --overwrite."),
        ("Pass `pictures=False`.", "Pass --no-pictures."),
        ("`formulas` and `models`", "--formula and --model"),
        ('`engine="grid"` or `forecast=N` or `rt=...`', "--engine grid or --forecast N or --rt ..."),
        ("`keep=['age', 'test site']`", '--keep age --keep "test site"'),
        ('`where="`trial type` > 1"` and `seed`', "--where '`trial type` > 1' and --seed"),
        ("`trial type`rt`x y` and `difficulty`", "`trial type`rt`x y` and `difficulty`"),
        ("Run `trialwise check`; `minutes`", "Run `trialwise check`; `minutes`"),
    ],
)
def test_error_shows_flags_of_running_command(run_with_reader, message, expected):
    assert run_with_reader(make_raiser(InputError(message))) == f"Error: {expected}\n"


def test_backticked_column_named_like_an_argument_is_unchanged(run_with_reader):
    raise_error = make_raiser(InputError("`where` is invalid: `session` >"))
    output = run_with_reader(raise_error, [*FIT, "--where", "`session` >"])
    assert output == "Error: --where is invalid: `session` >\n"


@pytest.mark.filterwarnings("always")
def test_warnings_and_notes_show_flags(run_with_reader):
    def warn_and_fail(source):
        warnings.warn("Raise `draws`.", stacklevel=1)
        error = FitError("No fit.")
        error.add_note("Try `pool=True`.")
        raise error

    assert (
        run_with_reader(warn_and_fail, status=1) == "Warning: Raise --draws.\nError: No fit.\nTry --pool.\n"
    )


def test_integer_out_of_range_names_its_flag(run_command):
    error = run_command("simulate --model levy --out a.csv --seed -1", status=2).err
    assert error.startswith("Error: --seed must be an integer from 0 to ")


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("simulate", '`values={"drift.sigma": 0.05}`', "--set drift.sigma=0.05"),
        ("validate", "`fits` needs `formulas`", "--from needs --formula"),
        ("train", "`minutes` and `draws`", "--minutes and `draws`"),
    ],
)
def test_each_command_uses_its_own_flags(monkeypatch, run_command, command, message, expected):
    monkeypatch.setattr(
        sys.modules[f"trialwise.cli.{command}"], "load_design", make_raiser(InputError(message))
    )
    minutes = "--minutes 1" if command == "train" else ""
    assert (
        run_command(f"{command} --model levy --out a.csv {minutes}", status=2).err == f"Error: {expected}\n"
    )
