"""Saving and loading."""

import json
import shutil

import h5py
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import trialwise as tw
from trialwise.storage.checksums import make_trailer


def test_saved_study_round_trips(study, models, tmp_path):
    study.save(tmp_path, pictures=False, shuffle=False, report=False)
    loaded = tw.load(tmp_path)
    for name in ("evidence", "parameters", "trajectories"):
        assert_frame_equal(getattr(loaded, name), getattr(study, name))
    fit = loaded[2, "fixed"]
    assert fit.model == models["fixed"]
    assert (fit.provenance.seed, fit.options.accuracy) == (1, 0.2)
    assert fit.provenance.version.startswith(tw.__version__)


def test_user_defined_model_is_inert_until_supplied(table, user_model_path):
    out = user_model_path.parent / "out"
    tw.fit(
        table[table["subject"] == 1],
        f"{user_model_path}:level",
        out=out,
        pictures=False,
        shuffle=False,
        report=False,
    )
    fit = tw.load(out)["1", "level"]
    assert fit.is_inert and len(fit.trajectories) == 60 and fit.posterior.sample.predictive.shape[1] == 60
    assert "log_likelihood" not in fit.to_datatree()
    with pytest.raises(tw.InputError, match=r"Level.*models="):
        _ = fit.bound
    assert list(tw.load(out, models=f"{user_model_path}:level")["1", "level"].bound.priors) == ["level"]
    with pytest.raises(tw.InputError, match="not the one"):
        _ = tw.load(out, models={"level": "stationary"})["1", "level"].bound


def test_stored_formula_is_not_executed(table, tmp_path):
    trials = table[table["subject"] == 1].assign(x=np.tile(["a/b", "c"], 30))
    tw.fit(
        trials,
        "stationary",
        formulas="drift ~ C(x)",
        out=tmp_path,
        pictures=False,
        shuffle=False,
        report=False,
    )
    fit = tw.load(tmp_path)["1", "stationary"]
    assert np.array_equal(fit.design["drift.x[c vs a/b]"], np.tile([0, 1], 30))
    assert list(fit.bound.priors) == list(fit.posterior.statics)

    marker_path = tmp_path / "ran"
    path = fit.path
    with h5py.File(path, "r+") as file:
        code = json.dumps(f"C(x) + I(open('{marker_path}', 'w'))")
        file.attrs["provenance"] = file.attrs["provenance"].replace('"C(x)"', code)
    path.write_bytes(path.read_bytes() + make_trailer(path.read_bytes()))
    fit = tw.load(tmp_path)["1", "stationary"]
    assert fit.is_inert and "posterior" in fit.to_datatree()
    with pytest.raises(tw.InputError, match="formula"):
        _ = fit.bound
    assert not marker_path.exists()


def test_subject_and_model_names_are_escaped_in_paths_and_tables(table, tmp_path):
    names = ["../up", "Ann", "ann", "=1+1"]
    trials = table.iloc[:80].assign(subject=np.repeat(names, 20))
    study = tw.fit(
        trials, {"../m": tw.Model(tw.Diffusion(), nondecision=0.2)}, out=tmp_path / "o", jobs=1, report=False
    )
    assert [path.name for path in tmp_path.iterdir()] == ["o"]
    assert (
        len({path.name.lower() for path in [*tmp_path.glob("o/fits/*"), *tmp_path.glob("o/pictures/*")]}) == 8
    )
    assert tw.load(study.folder).subjects == names
    assert "\n'=1+1," in (study.folder / "trajectories.csv").read_text()


def test_load_reports_empty_newer_and_corrupt_directories(study, tmp_path):
    with pytest.raises(tw.InputError, match="no fits"):
        tw.load(tmp_path)
    directory = shutil.copytree(study.folder, tmp_path / "out")
    with h5py.File(directory / "fits/1__free.nc", "r+") as file:
        file.attrs["trialwise_format"] = 99
    with pytest.raises(tw.InputError, match="format 99"):
        tw.load(directory)
    (directory / "fits/1__free.nc").write_text("text")
    with pytest.raises(tw.InputError, match="damaged"):
        tw.load(directory)


def test_unknown_subject_or_model_error_lists_the_valid_names(study):
    with pytest.raises(tw.InputError, match="no subject '9'"):
        study["9", "free"]
    with pytest.raises(tw.InputError, match="free, fixed"):
        study["1", "levy"]
