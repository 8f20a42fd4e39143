import numpy as np
import pandas as pd
import pytest

import trialwise as tw

MODELS = ["observer-static", "observer-dynamic"]
VOLATILITIES = [0.03, 0.2, 0.9]


@pytest.fixture(scope="module")
def data():
    published = tw.preset("observer-dynamic", as_published=True)
    values = {"time_cost": 0.03, "sensitivity": 5.0, "sd": 0.03}
    models = [published.replace(prediction=tw.DynamicObserver(omega), **values) for omega in VOLATILITIES]
    tables = [
        tw.simulate(model, 1, 200, design="cue-outcome", seed=index) for index, model in enumerate(models)
    ]
    return pd.concat(
        [table.assign(subject=index + 1) for index, table in enumerate(tables)], ignore_index=True
    )


@pytest.fixture(scope="module")
def directory(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("observers")
    tw.fit(tw.read(data, cue="cue"), MODELS, as_published=True, out=out, jobs=1, draws=200, progress=False)
    return out


def test_log_evidence_is_the_sum_over_separately_fitted_cues(data, directory):
    cues = pd.read_csv(directory / "cues.csv").pivot(
        index=["subject", "model"], columns="cue", values="log_evidence"
    )
    evidence = pd.read_csv(directory / "evidence.csv", index_col=["subject", "model"]).loc[cues.index]
    np.testing.assert_allclose(cues["1"] + cues["2"], evidence["log_evidence"], atol=1e-3)
    np.testing.assert_allclose(cues["(all)"], evidence["log_evidence"], atol=1e-3)
    np.testing.assert_allclose(evidence["free_energy"], evidence["log_evidence"], atol=1.5)
    (single_cue_fit,) = tw.fit(
        tw.read(data, where="subject == 2 and cue == 1"), MODELS[1], as_published=True, jobs=1
    )
    assert cues.loc[(2, MODELS[1]), "1"] == pytest.approx(single_cue_fit.log_evidence, abs=0.15)
    assert pd.read_csv(directory / "group.csv", index_col="model")["frequency"].idxmax() == MODELS[1]


def test_estimates_agree_across_cues(directory):
    row = pd.read_csv(directory / "cue_agreement.csv", index_col="parameter").loc["observer.volatility"]
    assert (row["scale"], row["subjects"]) == ("log", 3)
    assert row["correlation"] > 0.9
    assert row["between_sd"] == pytest.approx(np.log(VOLATILITIES).std(ddof=1), abs=0.4)
    assert "Agreement of the estimates across cues" in repr(tw.load(directory))


def test_observer_beliefs_have_posterior_uncertainty(data, directory):
    table = pd.read_csv(directory / "trajectories.csv").query("model == 'observer-dynamic'")
    names = {f"observer.{name}" for name in ("prediction", "prediction_error", "association", "uncertainty")}
    assert (table[table["parameter"].isin(names)].groupby("parameter")["sd"].median() > 0).sum() == 4
    prediction = table[table["parameter"] == "observer.prediction"].set_index("row").sort_index()
    assert ((prediction["mean"] - data["prediction"]).abs() <= 4 * prediction["sd"] + 1e-6).mean() > 0.95


def test_correlations_and_figures_are_written(directory):
    fit = tw.load(directory)["3", MODELS[1]]
    assert fit.correlations.loc["time_cost[1]", "sensitivity[1]"] < -0.9
    assert abs(fit.correlations.loc["time_cost[1]", "time_cost[2]"]) < 0.2
    assert len(pd.read_csv(directory / "correlations.csv")) == 6 * 28
    assert (
        len(list(directory.glob("pictures/observer/*.png"))) == 3
        and (directory / "cue_agreement.png").exists()
    )
    plotted = np.concatenate([line.get_ydata() for line in fit.plot_observer().axes[2].lines])
    np.testing.assert_allclose(
        np.sort(plotted), np.sort(fit.summary.trajectories["observer.association"].mean)
    )


def test_by_default_the_cues_share_their_parameters(data):
    study = tw.fit(tw.read(data, cue="cue", where="subject == 2"), MODELS[1], jobs=1, draws=100)
    assert "observer.volatility" in set(study.parameters["parameter"]) and study.cues.empty


def test_bias_loading_on_the_observer_is_recovered():
    values = {
        "bias.loading": 0.4,
        "bias.offset": 0.0,
        "observer.volatility": 0.2,
        "drift[0]": 2,
        "drift[1]": 2.5,
    }
    data = tw.simulate("observer-diffusion", 1, 400, values=values | {"threshold": 1.5, "nondecision": 0.3})
    constant = tw.Model(tw.Diffusion("choice"), drift=tw.By("stimulus"))
    study = tw.fit(data, {"observer": "observer-diffusion", "constant": constant}, jobs=1, draws=100)
    assert study["1", "observer"].log_evidence > study["1", "constant"].log_evidence + 10
    loading = study["1", "observer"].parameters.set_index("parameter").loc["bias.loading"]
    assert abs(loading["mean"] - 0.4) < 3.5 * loading["sd"]
