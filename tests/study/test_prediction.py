"""`predict`, `loo` and the predictive draws for ArviZ."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw

QUIET = {"jobs": 1, "progress": False}


def fit_gaussian(table, mean, sd=0.5):
    return tw.fit(table, {"m": tw.Model(tw.Gaussian("y"), mean=mean, sd=sd)}, **QUIET)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x, kind = rng.normal(10, 2, 240), rng.choice(["a", "b", "c"], 240)
    y = 0.4 * (x - 10) + (kind == "c") + rng.normal(0, 0.5, 240)
    return pd.DataFrame({"subject": np.repeat(["p", "q"], 120), "x": x, "kind": kind, "y": y})


@pytest.fixture(scope="module")
def walk():
    y = np.linspace(-1, 1, 60) + np.random.default_rng(0).normal(0, 0.5, 60)
    mean = tw.RandomWalk(tw.LogNormal(np.log(0.1), 0.01), bounds=(-10, 10))
    return fit_gaussian(pd.DataFrame({"y": y}), mean)["1", "m"]


@pytest.mark.parametrize("formula", ["scale(x) + kind", "poly(x, 2) + kind", "s(x) + kind"])
def test_a_subset_of_the_design_keeps_the_fitted_coding(table, formula):
    rows = table[table["subject"] == "p"]
    fit = fit_gaussian(rows, tw.Regression(formula))["p", "m"]
    indices = np.flatnonzero((rows["kind"] == "c") & (rows["x"] > 11))
    predicted = fit.predict(rows.iloc[indices][["x", "kind"]], draws=5)
    assert predicted["draw"].tolist() == np.repeat(np.arange(1, 6), len(indices)).tolist()
    np.testing.assert_allclose(predicted["mean"], fit.posterior.paths["mean"][:5, indices].ravel(), atol=1e-5)


def test_a_study_predicts_each_subject_and_refuses_new_levels(table):
    study = fit_gaussian(table, tw.Regression("x + kind"))
    predicted = study.predict(pd.DataFrame({"x": [20.0], "kind": ["c"]}), draws=500)
    for subject, rows in table.groupby("subject"):
        covariates = np.column_stack([pd.get_dummies(rows["kind"]), rows["x"]]).astype(float)
        expected = np.linalg.lstsq(covariates, rows["y"])[0] @ [0, 0, 1, 20]
        outcomes = predicted.loc[predicted["subject"] == subject, "y"]
        assert outcomes.mean() == pytest.approx(expected, abs=0.2) and 0.45 < outcomes.std() < 0.7
    own_rows = pd.DataFrame({"subject": ["q", "q"], "x": [1.0, 2.0], "kind": ["a", "b"]})
    assert study.predict(own_rows, draws=1)["subject"].tolist() == ["q", "q"]
    assert len(study.predict(draws=2)) == 2 * len(table)
    with pytest.raises(tw.InputError, match="'d'"):
        study.predict(pd.DataFrame({"x": [1.0], "kind": ["d"]}))


def test_a_path_is_posterior_within_the_data_and_diffuses_beyond(walk):
    predicted = walk.predict(pd.DataFrame({"trial": [5, 60, 85, 160]}), draws=500)
    means = predicted.pivot(index="draw", columns="trial", values="mean")
    np.testing.assert_allclose(means[[5, 60]], walk.posterior.paths["mean"][:, [4, 59]], atol=1e-6)
    np.testing.assert_allclose(means[[85, 160]].sub(means[60], axis=0).std(), [0.5, 1.0], rtol=0.16)
    later = walk.predict(pd.DataFrame({"trial": [160]}), draws=500)["mean"]
    assert np.std(later - walk.posterior.paths["mean"][:, 59]) == pytest.approx(1.0, rel=0.16)


def test_a_design_with_one_stimulus_keeps_the_response_codes():
    design = pd.DataFrame({"stimulus": ["left", "right"] * 100})
    values = {"drift": 2.5, "threshold": 1.5, "nondecision": 0.3}
    table = tw.simulate(tw.Model(tw.Diffusion("choice")), design=design, values=values, seed=0)
    study = tw.fit(table, "stationary", upper="right", **QUIET)
    for side in ("left", "right"):
        predicted = study.predict(pd.DataFrame({"stimulus": [side] * 10}), draws=30)
        assert (predicted["choice"] == side).mean() > 0.85


def test_loo_matches_the_closed_form_and_arviz(table):
    y = table["y"].to_numpy()[:40]
    study = fit_gaussian(pd.DataFrame({"y": y}), tw.Normal(0, 1), sd=1.0)
    expected = stats.norm.logpdf(y, (y.sum() - y) / 40, np.sqrt(1 + 1 / 40)).sum()
    row = study.loo.iloc[0]
    assert row["elpd_loo"] == pytest.approx(expected, abs=0.25)
    assert row["unreliable_trials"] == 0 and row["trials"] == 40
    by_arviz = az.loo(study["1", "m"].to_datatree(), reff=1.0)
    np.testing.assert_allclose([row["elpd_loo"], row["p_loo"]], [by_arviz.elpd, by_arviz.p], atol=1e-4)


def test_arviz_counts_repeated_draws_once_and_gets_predictive_draws(walk):
    tree = walk.to_datatree()
    distinct_count = len(np.unique(tree.posterior["mean.sigma"]))
    assert distinct_count < 250
    assert az.ess(tree, var_names="mean.sigma")["mean.sigma"] < 2 * distinct_count
    residuals = tree.posterior_predictive["y"] - tree.posterior["mean"]
    assert float(residuals.std()) == pytest.approx(0.5, abs=0.02)
    assert set(tree.posterior_predictive.data_vars) == set(tree.observed_data.data_vars)


@pytest.mark.parametrize(
    "name", ["rl-softmax", "hgf", "stationary; drift ~ lag(correct, fill=1)", "two-state", "trend"]
)
def test_models_with_history_predict_their_own_design(name):
    table = tw.simulate(name, trials=60, seed=3)
    study = tw.fit(tw.read(table, **table.attrs["columns"]), name, accuracy=1.0, **QUIET)
    outcome = "choice" if "choice" in table else "correct"
    for design in (None, table.drop(columns=outcome)[:20]):
        predicted = study.predict(design, draws=3)
        assert len(predicted) == 3 * (60 if design is None else 20) and predicted[outcome].notna().all()
