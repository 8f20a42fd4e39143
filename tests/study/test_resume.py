"""A run resumes, and never reuses or deletes the results of another run without `overwrite`."""

import errno
import os
import shutil

import pytest

import trialwise as tw
from trialwise.storage.store import ResultStore
from trialwise.workflows import planning, subject_fit


@pytest.fixture
def directory(study, tmp_path):
    return shutil.copytree(study.folder, tmp_path / "out")


@pytest.fixture
def fit_again(table, models, directory):
    minimal = {"pictures": False, "shuffle": False, "report": False}

    def fit_again(trials=table, models=models, **changes):
        return tw.fit(trials, models, **{"seed": 1, "jobs": 1, "out": directory, **minimal, **changes})

    return fit_again


@pytest.fixture
def fitted_keys(monkeypatch):
    """The (subject, model) of each fit that is computed."""
    keys = []
    run_subject_fit = subject_fit.run_subject_fit
    monkeypatch.setattr(
        subject_fit,
        "run_subject_fit",
        lambda task: keys.append((task.subject, task.model_name)) or run_subject_fit(task),
    )
    return keys


def test_only_missing_and_corrupt_fits_are_recomputed(fit_again, directory, study, fitted_keys, read_files):
    (directory / "fits/1__free.nc").unlink()
    os.truncate(directory / "fits/3__fixed.nc", 5000)
    (directory / "fits/.trialwise-study-abc.partial").write_bytes(b"half")
    fit_again()
    assert fitted_keys == [("1", "free"), ("3", "fixed")]
    assert read_files(directory) == read_files(study.folder)


def test_run_resumes_after_a_full_disk(fit_again, directory, study, read_files, monkeypatch):
    def fail_when_disk_is_full(descriptor):
        if len(list(directory.glob("fits/*.nc"))) == 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for path in directory.glob("fits/3__*"):
        path.unlink()
    with monkeypatch.context() as patch, pytest.raises(tw.InputError, match="No space left"):
        patch.setattr(os, "fsync", fail_when_disk_is_full)
        fit_again()
    assert tw.load(directory).failures[["subject", "model"]].values.tolist() == [["3", "fixed"]]
    fit_again()
    assert read_files(directory) == read_files(study.folder)


@pytest.mark.parametrize("difference", ["data", "model", "seed", "options", "version", "leaves out"])
def test_conflicting_results_are_neither_reused_nor_modified(
    fit_again, directory, table, models, read_files, monkeypatch, difference
):
    changes = {
        "data": {"trials": table.assign(rt=table["rt"].mask(table.index == 100, 0.7))},
        "model": {"models": models | {"fixed": models["fixed"].replace(nondecision=0.29)}},
        "seed": {"seed": 2},
        "options": {"accuracy": 0.1},
        "leaves out": {"models": {"free": models["free"]}},
    }
    if difference == "version":
        monkeypatch.setattr(planning, "get_source_version", lambda: f"{tw.__version__}+other")
    before = read_files(directory)
    with pytest.raises(tw.InputError, match=f"{difference}.*`overwrite=True`"):
        fit_again(**changes.get(difference, {}))
    assert read_files(directory) == before


def test_overwrite_replaces_only_what_is_stale(fit_again, directory, table, models, fitted_keys):
    earlier = tw.load(directory)
    (directory / "notes.txt").write_text("mine")
    changed = table.assign(rt=table["rt"].mask(table.index == 100, 0.7))
    fit_again(changed, {"free": models["free"]}, overwrite=True)
    assert fitted_keys == [("2", "free")]
    assert len(tw.load(directory)) == 3
    assert (directory / "notes.txt").exists() and not (directory / "group.csv").exists()
    with pytest.raises(tw.InputError, match="replaced"):
        _ = earlier["2", "free"].parameters


def test_adding_a_model_fits_only_that_model(fit_again, models, fitted_keys):
    grown = fit_again(models=models | {"third": models["fixed"].replace(threshold=1.4)})
    assert {name for _, name in fitted_keys} == {"third"} and len(grown) == 9


def test_user_table_is_not_overwritten(fit_again, tmp_path):
    (tmp_path / "evidence.csv").write_text("mine")
    with pytest.raises(tw.InputError, match=r"evidence\.csv"):
        fit_again(out=tmp_path)
    assert (tmp_path / "evidence.csv").read_text() == "mine"


def test_concurrent_run_in_one_directory_is_rejected(fit_again, directory):
    with ResultStore(directory, "study").lock(), pytest.raises(tw.InputError, match="Another run"):
        fit_again()


def test_editing_user_code_makes_its_fits_stale(table, user_model_path, fitted_keys):
    def fit_user_model():
        tw.fit(
            table[table["subject"] == 1],
            f"{user_model_path}:level",
            out=user_model_path.parent / "o",
            pictures=False,
            shuffle=False,
            report=False,
        )

    fit_user_model()
    user_model_path.write_text("# A comment changes nothing.\n" + user_model_path.read_text())
    fit_user_model()
    assert len(fitted_keys) == 1
    user_model_path.write_text(user_model_path.read_text().replace("-0.5 *", "-0.6 *"))
    with pytest.raises(tw.InputError, match="differs in its model"):
        fit_user_model()
