import ast
import inspect
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import trialwise as tw
from trialwise.engines.exact import ExactEngine
from trialwise.errors import FailedFitWarning
from trialwise.results.posterior import ModelProbability


def test_every_public_name_imports():
    stub = ast.parse(Path(tw.__file__).with_suffix(".pyi").read_text())
    names = [alias.name for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names]
    assert sorted(names) == tw.__all__
    assert all(getattr(tw, name).__name__ == name for name in names)


@pytest.mark.parametrize("name", tw.__all__)
def test_public_signatures_are_inspectable(name):
    value = getattr(tw, name)
    methods = [m for n, m in inspect.getmembers(value, inspect.isfunction) if not n.startswith("_")]
    for function in methods if inspect.isclass(value) else [value]:
        assert str(inspect.signature(function)).startswith("(")


def test_tables_have_documented_columns_and_join_to_input(study, table):
    assert ",".join(study.evidence).startswith("subject,model,log_evidence,error,probability,engine,flags")
    assert ",".join(study.parameters) == "subject,model,parameter,mean,sd,median,q05,q95,scale"
    paths = study.trajectories
    assert ",".join(paths) == "subject,model,row,trial,parameter,mean,sd,median,q05,q95,filtered,predicted"
    assert (table["subject"].astype(str).to_numpy()[paths["row"]] == paths["subject"]).all()
    assert (table["trial"].to_numpy()[paths["row"]] == paths["trial"]).all()
    first, second = study.evidence.iloc[0], study.evidence.iloc[1]
    assert first.probability == pytest.approx(1 / (1 + np.exp(second.log_evidence - first.log_evidence)))


@pytest.mark.parametrize("name", ["evidence", "parameters", "trajectories"])
def test_csv_files_match_tables(study, name):
    written = pd.read_csv(study.folder / f"{name}.csv", dtype={"subject": str, "flags": str})
    expected = getattr(study, name).replace("", np.nan)
    assert_frame_equal(written, expected, check_dtype=False, rtol=1e-6)


def test_group_table_sums_the_evidence(study):
    written = pd.read_csv(study.folder / "group.csv").set_index("model")
    summed = study.evidence.groupby("model")["log_evidence"].sum()[written.index]
    assert np.allclose(written["summed_log_evidence"], summed)
    assert np.allclose(written["log10_bayes_factor"], (summed - summed.max()) / np.log(10))
    assert written["count"].sum() == pytest.approx(3 + 2)


def test_user_model_matches_conjugate_posterior(table, user_model_path):
    subject_table = table[table["subject"] == 1]
    fit = tw.fit(subject_table, f"{user_model_path}:level", interval=0.95)[1, "level"]
    n, sd = len(subject_table), 0.25
    exact = stats.multivariate_normal(np.zeros(n), sd**2 * np.eye(n) + 1).logpdf(subject_table["rt"])
    assert fit.error < 0.05
    assert fit.log_evidence == pytest.approx(exact, abs=4 * fit.error)
    precision = 1 + n / sd**2
    posterior = stats.norm(subject_table["rt"].sum() / sd**2 / precision, precision**-0.5)
    quantiles = fit.parameters.iloc[0][["q025", "q05", "median", "q95", "q975"]].astype(float)
    assert np.allclose(quantiles, posterior.ppf([0.025, 0.05, 0.5, 0.95, 0.975]), atol=0.2 * posterior.std())


def test_fit_depends_on_seed_but_not_on_other_subjects_or_models(study, table, models):
    same_seed = tw.fit(table[table["subject"] == 2], {"fixed": models["fixed"]}, seed=1)
    assert same_seed["2", "fixed"].log_evidence == study["2", "fixed"].log_evidence
    other_seed = tw.fit(table[table["subject"] == 2], {"fixed": models["fixed"]}, seed=2)
    assert other_seed["2", "fixed"].log_evidence != study["2", "fixed"].log_evidence


def test_models_of_one_subject_share_time_scale(study, table):
    median = table.loc[table["subject"] == 3, "rt"].median()
    assert [fit.bound.time_scale for fit in study.fits("3")] == [median, median]


def test_failed_fit_does_not_affect_other_fits(table, user_model_path):
    corrupted = table.assign(rt=table["rt"].mask(table.index == 70, 10.0))
    corrupted.loc[corrupted["subject"] == 3, ["rt", "correct"]] = np.nan
    with pytest.warns(FailedFitWarning, match="too slow"):
        study = tw.fit(corrupted, {"a": f"{user_model_path}:level", "b": tw.Model(tw.Gaussian("rt"))}, jobs=1)
    assert list(study.records) == [("1", "a"), ("1", "b"), ("2", "b")]
    assert study.failures["subject"].tolist() == ["2", "3", "3"]
    assert "ZeroDivisionError" in study.failures["trace"][0]
    assert (study.evidence["flags"] == "failed").tolist() == [False, False, True, False, True, True]
    assert study.evidence["probability"].notna().tolist() == [True] * 2 + [False] * 4
    assert study.group().models["count"].sum() == pytest.approx(1 + 2)
    assert "too slow" in repr(study)


def test_fit_raises_if_every_fit_fails(table, user_model_path):
    with pytest.raises(tw.FitError, match="too slow"):
        tw.fit(table.assign(rt=table["rt"].mask(table["trial"] == 5, 10.0)), f"{user_model_path}:level")


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (["stationary", tw.Model(tw.Gaussian("rt"))], {}, "cannot be ranked"),
        ("levi", {}, "no model named 'levi'"),
        ([], {}, "no model to fit"),
        (["levy", "levy"], {}, "Two models"),
        ("nowhere.py:m", {}, "no file"),
        ([tw.Diffusion()], {}, "is not a model"),
        (tw.Model(tw.Diffusion(), threshold=tw.RandomWalk(bounds=(-1, 2))), {}, "impossible"),
        ("levy", {"engine": "laplace"}, "random paths"),
        ("stationary", {"formulas": "drift ~ absent"}, "no column 'absent'"),
        ("stationary", {"interval": 95}, "such as 0.95"),
        ("stationary", {"seed": -1}, "`seed`"),
        ("stationary", {"jobs": 0}, "`jobs`"),
        ("stationary", {"time_scale": 0}, "`time_scale`"),
    ],
)
def test_invalid_requests_fail_before_any_fit(table, tmp_path, models, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.fit(table, models, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_error_in_model_file_names_its_line(table, tmp_path):
    (tmp_path / "m.py").write_text("import trialwise as tw\nm = tw.Model(tw.Difusion())\n")
    with pytest.raises(tw.InputError, match=r"m\.py, line 2: AttributeError"):
        tw.fit(table, f"{tmp_path / 'm.py'}:m")


def test_engine_without_evidence_gives_model_probabilities(table, models, monkeypatch):
    def infer(engine, bound, *arguments):
        log_probability = float(np.log(0.2 if "nondecision" in bound.fixed_values else 0.8))
        probability = ModelProbability(log_probability, (log_probability, log_probability))
        posterior = exact(engine, bound, *arguments)
        return replace(posterior, log_evidence=np.nan, error=np.nan, model_probability=probability)

    exact = ExactEngine.infer_posterior
    monkeypatch.setattr(ExactEngine, "infer_posterior", infer)
    study = tw.fit(table[table["subject"] < 3], models, jobs=1)
    assert study.evidence["log_evidence"].isna().all()
    assert np.allclose(study.evidence["probability"], [0.8, 0.2] * 2)
    assert study.group().models["frequency"][0] > 0.5
    assert "0.800" in repr(study)


def test_several_files_are_named_in_the_tables(table, tmp_path):
    for name, rows in table[table["subject"] < 3].groupby("subject"):
        rows.drop(columns="subject").to_csv(tmp_path / f"p{name}.csv", index=False)
    study = tw.fit(tw.read(tmp_path), "stationary", jobs=1)
    for frame in study.evidence, study.parameters, study.trajectories:
        assert (frame["file"] == frame["subject"] + ".csv").all()


def test_fit_is_usable_after_study_is_released(table):
    fit = tw.fit(table[table["subject"] == 1], "stationary")["1", "stationary"]
    assert len(fit.posterior.statics["drift"]) == 500


def test_arviz_reads_the_datatree(study):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        az = pytest.importorskip("arviz")
    fit = study["1", "free"]
    tree = fit.to_datatree()
    data = az.from_datatree(tree) if az.__version__ < "1" else tree
    summary = az.summary(data, kind="stats", round_to=4)
    expected = fit.parameters.set_index("parameter")
    assert np.allclose(summary["mean"][expected.index], expected["mean"], atol=4 * expected["sd"] / 500**0.5)
    draw = {name: tree["posterior"][name].item(0, 7) for name in expected.index}
    fixed_fit = tw.fit(fit.trials, tw.Model(tw.Diffusion(), **draw))["1", "model"]
    assert tree["log_likelihood"]["rt"].values[0, 7].sum() == pytest.approx(fixed_fit.log_evidence)
    assert np.array_equal(tree["observed_data"]["rt"], fit.trials["rt"])
