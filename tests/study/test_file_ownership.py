"""No command replaces or deletes a file that trialwise did not write."""

import json
import shutil
from pathlib import Path

import h5py
import pandas as pd
import pytest
from PIL import Image

import trialwise as tw
from trialwise.cli import main
from trialwise.storage.store import ResultStore
from trialwise.workflows import subject_fit

RELEASED = Path(__file__).parents[1] / "released"
MINIMAL = {"jobs": 1, "pictures": False, "shuffle": False, "report": False, "progress": False}


@pytest.fixture
def out(study, tmp_path):
    return shutil.copytree(study.folder, tmp_path / "out")


@pytest.fixture
def forbid_fitting(monkeypatch):
    monkeypatch.setattr(subject_fit, "run_subject_fit", lambda _: pytest.fail("a fit has started"))


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(line, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        error = capsys.readouterr().err
        assert exit_info.value.code == status, error
        return error

    return run_command


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("subject,note\n1,mine\n")


@pytest.mark.parametrize("has_study", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("evidence.csv", "group.csv", "trajectories.csv", "change.csv", "predictions.csv", "report.html"),
        *("population.csv", "study.json", "pictures/1.png", "pictures", "fits/1__free.nc", "fits/notes.nc"),
        "pooled/fits/1__free.nc",
    ],
)
def test_fit_refuses_a_user_file_before_any_work(
    name, has_study, table, models, out, tmp_path, read_files, forbid_fitting
):
    directory = out if has_study else tmp_path / "new"
    write_user_file(directory / name)
    before = read_files(directory)
    with pytest.raises(tw.InputError, match=Path(name).name):
        tw.fit(table, models, out=directory, overwrite=True, pool=True, forecast=3, jobs=1)
    assert read_files(directory) == before


def test_overwrite_keeps_user_files_that_the_run_does_not_need(table, models, out):
    names = ["group.csv", "cues.csv", "report.html", "change.csv", "pictures/1.png", "checks/forecast.json"]
    names += ["checks/change/1__free.json", ".lock", ".partial-notes/a.txt"]
    for name in names:
        write_user_file(out / name)
    assert len(tw.fit(table, {"fixed": models["fixed"]}, out=out, overwrite=True, **MINIMAL)) == 3
    assert {(out / name).read_text() for name in names} == {"subject,note\n1,mine\n"}


def test_overwrite_deletes_the_fits_of_an_interrupted_pooling(table, models, out):
    ResultStore(out, "study").write_bytes("pooled/fits/1__free.nc", (out / "fits/1__free.nc").read_bytes())
    tw.fit(table, {"fixed": models["fixed"]}, out=out, overwrite=True, **MINIMAL)
    assert not list(out.glob("pooled/fits/*"))


def test_overwrite_keeps_the_input(table, models, tmp_path):
    table.to_csv(path := tmp_path / "cues.csv", index=False)
    before = path.read_bytes()
    tw.fit(tw.read(path), {"fixed": models["fixed"]}, out=tmp_path, overwrite=True, **MINIMAL)
    assert path.read_bytes() == before


def test_own_output_is_kept_when_it_is_the_input(out, read_files, forbid_fitting):
    trials, before = tw.read(out / "parameters.csv", rt="", correct="", choice=""), read_files(out)
    with pytest.raises(tw.InputError, match=r"parameters\.csv: it is an input"):
        tw.fit(trials, tw.Model(tw.Gaussian("mean")), out=out, overwrite=True, **MINIMAL)
    assert read_files(out) == before


@pytest.mark.parametrize("kind", ["copy", "other HDF5", "annotated"])
def test_user_netcdf_files_are_kept(kind, table, models, out, read_files, forbid_fitting):
    if kind == "copy":
        shutil.copy(out / "fits/1__free.nc", out / "fits/backup.nc")
    elif kind == "annotated":
        with h5py.File(out / "fits/1__free.nc", "r+") as file:
            file.attrs["note"] = "mine"
    else:
        h5py.File(out / "fits/1__free.nc", "w").close()
    before = read_files(out)
    with pytest.raises(tw.InputError, match="Move or rename"):
        tw.fit(table, models, out=out, overwrite=True, **MINIMAL)
    assert read_files(out) == before


def test_save_and_report_refuse_user_files(study, out, tmp_path, read_files):
    for path in out / "report.html", tmp_path / "new/group.csv":
        write_user_file(path)
    before = read_files(tmp_path)
    with pytest.raises(tw.InputError, match=r"report\.html"):
        tw.load(out).report(jobs=1)
    with pytest.raises(tw.InputError, match=r"group\.csv"):
        study.save(tmp_path / "new", overwrite=True)
    assert read_files(tmp_path) == before


def test_sensitivity_replaces_only_its_own_files(study, tmp_path, read_files):
    result = tw.sensitivity(study["1", "fixed"], progress=False)
    result.save(tmp_path)
    result.save(tmp_path)
    write_user_file(tmp_path / "sensitivity_priors.csv")
    before = read_files(tmp_path)
    with pytest.raises(tw.InputError, match="has changed since"):
        result.save(tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("simulate --model stationary --trials 5 --out new/a.csv", "a.csv"),
        ("group out/evidence.csv --out new/a.csv", "a.csv"),
        ("group out/evidence.csv --out new/a.csv", "a_attributions.csv"),
        ("demo --out new --overwrite", "simulated.csv"),
        ("demo --out new --overwrite", "pictures/steady.png"),
        ("validate --model stationary --trials 9 --out new --overwrite", "recovery.csv"),
        ("validate --model stationary --trials 9 --out new --overwrite", "datasets/stationary__1.json"),
        ("train --model random-walk --minutes 9 --out new --overwrite", "network.npz"),
        ("train --model random-walk --minutes 9 --out new --overwrite", "exact.csv"),
    ],
)
def test_commands_refuse_user_files(line, name, out, run_command, read_files, forbid_fitting):
    if line.startswith("train"):
        pytest.importorskip("optax")
    write_user_file(Path("new", name))
    before = read_files(Path("new"))
    assert Path(name).name in run_command(line, status=2)
    assert read_files(Path("new")) == before


def test_simulate_and_group_replace_their_own_files(out, run_command):
    for trial_count in 5, 7:
        run_command(f"simulate --model stationary --trials {trial_count} --out a.csv")
        run_command("group out/evidence.csv --out b.csv")
        run_command("group out/evidence.csv --out out/group.csv")
    assert len(pd.read_csv("a.csv")) == 7
    assert "is an input" in run_command("simulate --model stationary --design a.csv --out a.csv", status=2)
    assert "another kind" in run_command("group out/evidence.csv --out out/parameters.csv", status=2)


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        *((name, "study") for name in ("study", "pooled", "learner", "observer")),
        ("validation", "validation"),
        ("network", "network"),
    ],
)
def test_every_released_file_is_recognised(name, owner):
    store = ResultStore(RELEASED / name, owner)
    paths = [path for path in store.directory.rglob("*") if path.is_file()]
    assert paths and [path for path in paths if not store.owns_file(path)] == []


def test_overwrite_replaces_a_format_1_study_and_keeps_user_files(table, models, tmp_path):
    out = shutil.copytree(RELEASED / "study", tmp_path / "out")
    (out / "pictures").mkdir()
    Image.new("RGB", (8, 8)).save(out / "pictures/1.png")
    with (out / "group.csv").open("a") as file:
        file.write("my note\n")
    tw.fit(table, {"fixed": models["fixed"]}, out=out, overwrite=True, **MINIMAL)
    assert tw.load(out).models == ["fixed"] and not (out / "predictions.csv").exists()
    assert not list(out.glob("checks/**/*.json"))
    assert (out / "pictures/1.png").exists() and (out / "group.csv").read_text().endswith("my note\n")


def test_format_1_validation_is_migrated_and_replaced(tmp_path):
    out = shutil.copytree(RELEASED / "validation", tmp_path / "out")
    assert tw.Validation.load(out).failures.empty
    with pytest.raises(tw.InputError, match="`overwrite=True`"):
        tw.validate("stationary", 1, 10, out=out, jobs=1, progress=False)
    tw.validate("stationary", 1, 10, out=out, overwrite=True, jobs=1, progress=False)
    assert [path.name for path in out.glob("datasets/*")] == ["stationary__1.json"]
    assert json.loads((out / "validation.json").read_text())["trialwise_format"] == 2


def test_format_1_manifest_is_migrated(tmp_path):
    released = tw.load(RELEASED / "pooled")
    released.save(tmp_path, pictures=False, shuffle=False, report=False)
    assert json.loads((tmp_path / "study.json").read_text())["trialwise_format"] == 2
    pd.testing.assert_frame_equal(tw.load(tmp_path).population, released.population)


def test_damaged_manifest_is_refused(out):
    path = out / "study.json"
    path.write_text(path.read_text().replace('"3"', '"7"'))
    with pytest.raises(tw.InputError, match=r"study\.json is damaged"):
        tw.load(out)


def test_damaged_check_result_is_computed_again(out):
    fit = tw.load(out)["1", "fixed"]
    expected = fit.forecast(2).table
    (path,) = out.glob("checks/forecast-2-1/*.json")
    intact = path.read_text()
    path.write_text(intact.replace(repr(float(expected["log_density"][0])), "99.0"))
    assert path.read_text() != intact
    pd.testing.assert_frame_equal(fit.forecast(2).table, expected)
    assert path.read_text() == intact
