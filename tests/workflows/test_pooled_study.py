"""Pooling through `fit`, the output directory and the command line, and its invalid requests."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import trialwise as tw
from trialwise.cli import app
from trialwise.errors import InputError
from trialwise.workflows import hierarchical_fit

OPTIONS = {"pool": True, "draws": 20, "jobs": 1, "progress": False, "pictures": False}


def build_frame():
    rng = np.random.default_rng(0)
    subject = np.arange(4).repeat(30)
    columns = {
        "subject": subject,
        "rt": 0.3 + 0.02 * subject + rng.gamma(2, 0.15, 120),
        "correct": rng.random(120) < 0.8,
    }
    between = {"group": np.where(subject < 2, "old", "young"), "age": np.array([70, 61, 25, 32])[subject]}
    return pd.DataFrame(
        columns | between | {"c": np.tile(["a", "b", "c"], 40), "x": rng.normal(0, 1 + subject)}
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tw.fit(
        build_frame(), "stationary", between="group", out=tmp_path_factory.mktemp("pooled"), **OPTIONS
    )


def test_tables_have_shrunken_estimates_and_unpooled_evidence(study):
    population, parameters = (
        pd.read_csv(study.folder / f"{name}.csv") for name in ("population", "parameters")
    )
    assert list(population)[:7] == ["model", "parameter", "mean", "sd", "q05", "q95", "p_positive"]
    assert list(population["parameter"][:3]) == ["drift", "sd(drift)", "drift ~ group[young vs old]"]
    assert parameters["sd"].sum() < 0.97 * study.unpooled.parameters["sd"].sum()
    fit = study["0", "stationary"]
    assert fit.posterior.trajectories["drift"].mean[0] == pytest.approx(parameters["mean"][0])
    assert fit.posterior.log_evidence == study.unpooled["0", "stationary"].log_evidence
    assert {subject_fit.provenance.time_scale for subject_fit in study} == {build_frame()["rt"].median()}
    evidence = pd.read_csv(study.folder / "population_evidence.csv")
    assert evidence["unpooled"][0] == pytest.approx(study.evidence["log_evidence"].sum())


def test_pooled_study_is_saved_loaded_and_resumed(study, tmp_path, monkeypatch):
    study.save(tmp_path, pictures=False)
    monkeypatch.setattr(hierarchical_fit, "fit_pooled_model", None)
    for reloaded in (
        tw.load(tmp_path),
        tw.fit(build_frame(), "stationary", between="group", out=tmp_path, **OPTIONS),
    ):
        assert reloaded.population.equals(study.population) and reloaded.parameters.equals(study.parameters)
        assert reloaded.unpooled.parameters.equals(study.unpooled.parameters)
    with pytest.raises(InputError, match=r"results of `pool=True` `between=\['group'\]`"):
        tw.fit(build_frame(), "stationary", between="age", out=tmp_path, **OPTIONS)
    assert tw.load(tmp_path).population.equals(study.population)
    unpooled = tw.fit(build_frame(), "stationary", out=tmp_path, overwrite=True, **OPTIONS | {"pool": False})
    assert not (tmp_path / "population.csv").exists() and not list(tmp_path.glob("pooled/fits/*"))
    with pytest.raises(InputError, match="not pooled"):
        _ = unpooled.population


def test_command_pools_subjects_with_different_covariates_and_missing_level(tmp_path):
    build_frame().query("subject != 1 or c != 'c'").to_csv(tmp_path / "in.csv", index=False)
    arguments = (
        "--model stationary --formula drift~x+c --pool --between age --draws 20 --jobs 1 --no-pictures"
    )
    result = CliRunner().invoke(
        app, ["fit", str(tmp_path / "in.csv"), *arguments.split(), "--out", str(tmp_path / "out")]
    )
    assert result.exit_code == 0 and "drift.c[c vs a] ~ age" in result.output
    parameters = tw.load(tmp_path / "out").parameters
    assert list(parameters.query("parameter == 'drift.c[c vs a]'")["subject"]) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (None, {"between": "group", "pool": False}, "needs `pool=True`"),
        (None, {"between": "gruop"}, "gruop"),
        (None, {"between": "c"}, "changes within subject 0.*`formulas`"),
        (None, {"between": "C(age)"}, "at least 5 subjects"),
        (lambda f: f.query("subject == 0"), {}, "at least 2 subjects"),
        (
            lambda f: f.assign(age=f["age"].where(f["subject"] != 2)),
            {"between": "age"},
            "subject 2 has no value",
        ),
        (
            lambda f: f.assign(age=f["age"].astype(str).replace("25", "25y")),
            {"between": "age"},
            "subject 2 has '25y'",
        ),
        (
            lambda f: f.query("subject < 2").assign(x=lambda f: f["x"].where(f.index != 40)),
            {"formulas": "drift ~ x"},
            "got 1. Subjects left out: 1.*'x' is missing",
        ),
        (lambda f: f.assign(site=1), {"between": "site"}, "every subject has the value 1"),
        (lambda f: f.assign(site=f["subject"] // 2), {"between": ["group", "site"]}, "rank-deficient"),
        (None, {"formulas": "threshold ~ x + (1 | c)"}, "Random effects of items"),
        (None, {"formulas": "threshold ~ x + (1 | subject)", "pool": False}, "Only a fit with `pool=True`"),
        (None, {"formulas": "threshold ~ x * group", "pool": False}, "put it in a formula and pass `pool"),
        (None, {"formulas": "threshold ~ group * age"}, "at least 5 subjects"),
        (None, {"correlations": False, "pool": False}, "needs `pool=True`"),
        (None, {"population_priors": {"drfit": tw.Normal()}}, r"'drfit', which no model has.*sd\(drift\)"),
        (None, {"population_priors": {"drift": 1.0}}, "must map rows of population.csv to priors"),
        (None, {"formulas": "drift ~ I(x - np.mean(x))"}, "other values than within each subject"),
    ],
)
def test_invalid_requests_fail_before_any_fit(transform, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tw.fit(
            transform(build_frame()) if transform else build_frame(),
            "stationary",
            out=tmp_path / "out",
            **OPTIONS | options,
        )
    assert not (tmp_path / "out").exists()


def test_model_without_static_parameters_is_rejected():
    with pytest.raises(InputError, match="nothing to pool"):
        tw.fit(build_frame(), tw.Model(tw.Diffusion(), drift=1.0, threshold=1.0, nondecision=0.2), **OPTIONS)
