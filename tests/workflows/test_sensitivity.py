"""`sensitivity`, against the closed forms of normal models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.errors import FailedFitWarning
from trialwise.plots.style import encode_png
from trialwise.results.posterior import ModelProbability

QUIET = {"jobs": 1, "progress": False}
TRIAL_COUNT = 25
NOISE = np.random.default_rng(0).standard_normal(TRIAL_COUNT)
NOISE -= NOISE.mean()


def build_model(mean):
    return tw.Model(tw.Gaussian(), mean=mean, sd=1.0)


def compute_log_evidence(y, covariance):
    return stats.multivariate_normal.logpdf(y, cov=covariance + np.eye(len(y)))


@pytest.fixture(scope="module")
def study():
    data = pd.DataFrame(
        {"subject": np.repeat(["=near", "$far$"], TRIAL_COUNT), "y": np.r_[NOISE + 0.3, NOISE + 2]}
    )
    models = {
        "broad": build_model(tw.Normal(0, 0.5)),
        "tight": build_model(tw.Normal(0, 0.1)),
        "null": build_model(0.0),
    }
    return tw.fit(data, models, **QUIET)


def test_reweighting_and_refitting_give_the_closed_form(study, tmp_path):
    result = tw.sensitivity(study, (0.5, 4), **QUIET)
    table = result.evidence.merge(result.parameters, how="left").set_index(["subject", "model", "factor"])
    for (subject, name, factor), row in table.iterrows():
        y = NOISE + {"=near": 0.3, "$far$": 2}[subject]
        variance = ({"broad": 0.5, "tight": 0.1, "null": 0}[name] * factor) ** 2
        assert row["error"] < 0.2
        assert row["log_evidence"] == pytest.approx(
            compute_log_evidence(y, variance), abs=3 * row["error"] + 1e-6
        )
        if variance:
            mean, original_mean = (y.sum() / (TRIAL_COUNT + 1 / v) for v in (variance, variance / factor**2))
            assert row["mean"] == pytest.approx(mean, abs=0.15 * row["sd"])
            assert row["shift"] == pytest.approx(
                (mean - original_mean) * (TRIAL_COUNT + factor**2 / variance) ** 0.5, 0.1, 0.15
            )
    assert table.loc[("=near", "broad", 4), "method"] == "reweighted"
    assert table.loc[("$far$", "tight", 4), "method"] == "refitted"
    assert table.loc[("=near", "null", 4), "method"] == "unchanged"
    fitted = table.xs(1, level="factor")["probability"]
    np.testing.assert_allclose(fitted, study.evidence["probability"])
    assert result.ranking.groupby("factor")["best_for"].sum().tolist() == [2, 2, 2]
    assert result.group(4).models["model"].tolist() == study.models
    assert "tight: mean" in repr(result)
    result.save(tmp_path)
    assert "'=near" in (tmp_path / "sensitivity_evidence.csv").read_text()
    assert (tmp_path / "sensitivity.png").exists()


def test_widening_a_range_that_truncates_the_posterior_refits():
    y = NOISE + 1
    fit = tw.fit(pd.DataFrame({"subject": "1", "y": y}), build_model(tw.Uniform(-1, 1)), **QUIET)[
        "1", "model"
    ]
    row = tw.sensitivity(fit, 3, **QUIET).evidence.iloc[1]
    assert max(row["error"], fit.error) < 0.05
    # All of the likelihood's mass is now inside the range, where half of it was.
    assert row["log_evidence"] - fit.log_evidence == pytest.approx(
        np.log(2 / 3), abs=3 * np.hypot(row["error"], fit.error)
    )
    assert row["method"] == "refitted"


def test_start_prior_changes_only_with_starts():
    y, walk = NOISE + 1, tw.RandomWalk(0.1, start=tw.Normal(0, 0.2))
    fit = tw.fit(pd.DataFrame({"subject": "1", "y": y}), build_model(walk), accuracy=0.05, **QUIET)[
        "1", "model"
    ]
    with pytest.raises(tw.InputError, match="starts=True"):
        tw.sensitivity(fit)
    result = tw.sensitivity(fit, 5, starts=True, **QUIET)
    steps = 0.01 * np.minimum.outer(np.arange(TRIAL_COUNT), np.arange(TRIAL_COUNT))
    expected = [compute_log_evidence(y, steps + start**2) for start in (0.2, 1)]
    np.testing.assert_allclose(result.evidence["log_evidence"], expected, atol=0.1)
    smoother = [
        (steps + start**2) @ np.linalg.inv(steps + start**2 + np.eye(TRIAL_COUNT)) for start in (0.2, 1)
    ]
    shift = np.sqrt(np.mean(((smoother[1] - smoother[0]) @ y) ** 2) / np.diag(smoother[0]).mean())
    assert result.parameters["shift"].tolist() == pytest.approx([0, shift], rel=0.05)
    assert "starts changed too" in repr(result)
    assert encode_png(result.plot())


def test_independent_cues_get_scaled_priors():
    data = pd.DataFrame(
        {"subject": "1", "y": np.r_[NOISE + 2, NOISE - 2], "cue": np.repeat(["a", "b"], TRIAL_COUNT)}
    )
    study = tw.fit(tw.read(data, cue="cue"), build_model(tw.ByCue(tw.Normal(0, 0.1))), **QUIET)
    row = tw.sensitivity(study, 4, refit=True, **QUIET).evidence.iloc[1]
    assert row["error"] < 0.1
    assert row["log_evidence"] == pytest.approx(
        2 * compute_log_evidence(NOISE + 2, 0.16), abs=3 * row["error"]
    )


def test_neural_fit_is_reweighted_and_never_refitted(study):
    fit = study["$far$", "tight"]
    fit.record = replace(fit.record, engine="neural", log_evidence=np.nan, members=(-1.0,))
    fit.posterior = replace(fit.posterior, log_evidence=np.nan, model_probability=ModelProbability(-1.0, ()))
    with pytest.warns(FailedFitWarning, match="priors of its training"):
        result = tw.sensitivity(fit, (1.01, 4), **QUIET)
    assert result.evidence["method"].tolist() == ["unchanged", "reweighted", "missing"]
    assert "1 missing" in repr(result)
    assert encode_png(result.plot())


def test_pooled_fits_are_refused():
    data = pd.DataFrame(
        {"subject": np.repeat(range(5), TRIAL_COUNT), "y": np.add.outer(np.arange(5) / 4, NOISE).ravel()}
    )
    pooled = tw.fit(data, build_model(tw.Normal(0, 1)), pool=True, draws=50, **QUIET)
    with pytest.raises(tw.InputError, match=r"study\.unpooled"):
        tw.sensitivity(pooled)
    assert len(tw.sensitivity(pooled.unpooled, 0.8, **QUIET).evidence) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"factors": value}, "`factors` must be") for value in (0, -2, 1, (), np.nan, "2", 1e6)]
    + [({"parameters": "sigma"}, "No model has a prior named 'sigma'. Choose from mean")],
)
def test_invalid_arguments_are_rejected(study, arguments, message):
    with pytest.raises(tw.InputError, match=message):
        tw.sensitivity(study, **arguments)
