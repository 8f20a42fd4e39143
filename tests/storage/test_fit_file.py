import dataclasses
import io
import json
import shutil
import subprocess
from pathlib import PureWindowsPath

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import trialwise as tw
from trialwise.engines.exact import ExactEngine
from trialwise.storage.file_names import make_file_stem
from trialwise.storage.netcdf import encode_netcdf
from trialwise.storage.trial_encoding import compute_trials_digest, decode_trials, encode_trials


def assert_equal(actual, expected, name=""):
    if dataclasses.is_dataclass(expected):
        actual, expected = vars(actual), vars(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected), name
        for key in expected:
            assert_equal(actual[key], expected[key], key)
    elif name == "predictive":
        np.testing.assert_allclose(actual, expected, atol=1e-4)  # recomputed in double precision
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, err_msg=name)
    else:
        np.testing.assert_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize(
    "model",
    [
        tw.Model(tw.Diffusion()),
        tw.Model(tw.Diffusion(), drift=1.0, threshold=1.0, nondecision=0.2),
        tw.Model(tw.Diffusion(), drift=1.0 + tw.Shared("trial", tw.RandomWalk()), nondecision=0.2),
        tw.Model(tw.Diffusion(), drift=tw.By("kind"), threshold=1.2, nondecision=0.2),
        tw.Model(tw.Diffusion(), drift=tw.Regression("trial"), threshold=1.2, nondecision=0.2),
    ],
    ids=["constants", "known", "path", "levels", "continuous"],
)
def test_posterior_round_trips_through_the_fit_file(model, monkeypatch):
    posteriors = []
    infer = ExactEngine.infer_posterior
    monkeypatch.setattr(
        ExactEngine,
        "infer_posterior",
        lambda *arguments: posteriors.append(infer(*arguments)) or posteriors[0],
    )
    table = tw.simulate("stationary", 1, 30).assign(kind=["a/b", ".c%"] * 15)
    fit = tw.fit(table, model, draws=20)["1", "model"]
    assert set(posteriors[0].flags) <= set(fit.flags)
    assert_equal(fit.posterior, dataclasses.replace(posteriors[0], flags=fit.flags))
    draws = fit.to_datatree()["posterior"]
    np.testing.assert_allclose(draws["drift"].values.reshape(20, -1), posteriors[0].paths["drift"], rtol=1e-6)
    with xr.open_datatree(fit.path, engine="h5netcdf") as tree:
        assert tree["posterior"].sizes["draw"] == 20
        assert np.array_equal(tree["observed_data"]["rt"], table["rt"])


cells = st.sampled_from(
    [
        (st.floats(), float),
        (st.integers(-(2**63), 2**63 - 1), "int64"),
        (st.booleans(), bool),
        (st.integers(-9, 9) | st.none(), "Int64"),
        (st.text("aé ") | st.just(np.nan), "str"),
        (st.sampled_from([1, "1", 0.5, True]), object),
        (st.text() | st.just(np.nan), object),
        (st.sampled_from(["b", "a", np.nan]), pd.CategoricalDtype(["b", "a"], ordered=True)),
        (st.datetimes(), "datetime64[us]"),
    ]
)
columns = cells.flatmap(
    lambda kind: st.lists(kind[0], min_size=3, max_size=3).map(
        lambda values: pd.Series(values, dtype=kind[1])
    )
)
TRIALS = tw.read(
    pd.DataFrame({"rt": [0.5, np.nan, 0.7], "choice": ["l", None, "r"]}),
    upper="r",
    deadline=2,
    condition="rt",
)


@given(st.dictionaries(st.text(), columns, min_size=1, max_size=4))
def test_any_table_round_trips(table):
    trials = dataclasses.replace(TRIALS, table=pd.DataFrame(table))
    description, groups = encode_trials(trials)
    with h5py.File(io.BytesIO(encode_netcdf({}, groups))) as file:
        decoded = decode_trials(json.loads(json.dumps(description)), file)
    assert_frame_equal(decoded.table, trials.table, check_exact=True)
    assert_frame_equal(decoded.frame, trials.frame, check_exact=True)
    assert (decoded.coding, decoded.conditions) == (trials.coding, trials.conditions)
    assert compute_trials_digest(decoded) == compute_trials_digest(trials) != compute_trials_digest(TRIALS)


def test_digest_is_independent_of_other_subjects():
    def compute_first_digest(table):
        return compute_trials_digest(next(tw.read(table).by_subject())[1])

    first = pd.DataFrame({"subject": "a", "rt": [500, 600], "correct": [1, 0], "level": [1, 2]})
    later = pd.DataFrame({"subject": "b", "rt": [500, None], "correct": [1, None], "note": "tired"})
    assert (
        compute_first_digest(pd.concat([first, later]))
        == compute_first_digest(first)
        != compute_first_digest(first.assign(level=[2, 1]))
    )


names = st.text("aA_-.+/\\: é1", max_size=4) | st.sampled_from(["con", "NUL", "..", "x" * 300]) | st.text()


@given(st.sets(st.tuples(names, names), min_size=20))
def test_file_names_are_safe_and_distinct(pairs):
    stems = [make_file_stem(*pair) for pair in pairs]
    assert len({stem.lower() for stem in stems}) == len(pairs)
    for stem in stems:
        assert (
            PureWindowsPath(stem).parts == (stem,)
            and stem[0].isalnum()
            and stem.isascii()
            and len(stem) < 200
        )


def test_separators_in_names_do_not_collide():
    assert make_file_stem("a__b", "c") != make_file_stem("a", "b__c")
    assert make_file_stem("a_", "b") != make_file_stem("a", "_b")
    assert make_file_stem("007", "random-walk") == "007__random-walk"
    assert make_file_stem("con") != "con"


@pytest.mark.parametrize("formula", ["drift ~ C(kind)", "drift ~ coherence"])
def test_regression_is_not_stored_as_draws_by_trials(formula):
    trial_count, draw_count = 1000, 500
    table = tw.simulate("stationary", 1, trial_count)
    table = table.assign(kind=["a", "b"] * 500, coherence=np.random.default_rng(0).random(trial_count))
    fit = tw.fit(table, "stationary", formulas=formula, draws=draw_count, progress=False)["1", "stationary"]
    assert fit.path.stat().st_size < trial_count * draw_count
    assert fit.posterior.paths["drift"].shape == (draw_count, trial_count)
    np.testing.assert_allclose(
        fit.posterior.paths["drift"].mean(axis=0), fit.posterior.trajectories["drift"].mean, atol=1e-4
    )


@pytest.fixture(scope="module")
def regression_fit():
    table = tw.simulate("stationary", 1, 30).assign(**{"stimulus kind": ["é", "b/c"] * 15})
    study = tw.fit(table, "stationary", formulas="drift ~ `stimulus kind`", draws=20, progress=False)
    return study["1", "stationary"], table


def test_trials_and_design_are_netcdf_groups(regression_fit):
    fit, table = regression_fit
    with xr.open_datatree(fit.path, engine="h5netcdf") as tree:
        assert np.array_equal(tree["trials"]["rt"], table["rt"])
        assert tree["columns"]["stimulus_kind"].values.tolist() == table["stimulus kind"].tolist()
        stored = {variable.long_name: variable.values for variable in tree["design"].data_vars.values()}
    np.testing.assert_equal(stored, fit.bound.design)


def test_r_reads_the_trials(regression_fit):
    fit, table = regression_fit
    if not shutil.which("Rscript") or subprocess.run(["Rscript", "-e", "library(ncdf4)"]).returncode:
        pytest.skip("R and its package ncdf4 are not installed")
    script = (
        "file <- ncdf4::nc_open(commandArgs(TRUE)); values <- lapply(file$var, ncdf4::ncvar_get, nc = file);"
        "cat(sum(values[['trials/rt']]), values[['columns/stimulus_kind']][2])"
    )
    total, label = subprocess.check_output(["Rscript", "-e", script, fit.path], text=True).split()
    assert (float(total), label) == (pytest.approx(table["rt"].sum(), rel=1e-5), "b/c")
