import json
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model


def infer_posterior(model, trials, seed=0):
    return run_inference(bind_model(model, trials), InferenceOptions(draws=100), np.random.default_rng(seed))


def test_posteriors_and_free_energies_match_toolbox(reference_directory):
    reference = json.loads((reference_directory / "observer_cases.json").read_text())
    tolerance = reference["about"]["agreement"]["suggested_tolerance"]
    for case in reference["cases"]:
        priors = case["priors"]
        expected = case["inversion"]
        omega, cost, sensitivity = map(
            tw.LogNormal, priors["mu0"], np.sqrt(np.diag(priors["S0"])), strict=True
        )
        observer = tw.DynamicObserver(omega, case["parameters"]["v_start"], converged=False, signal="u")
        if case["model"] == "static":
            observer = tw.StaticObserver(omega, converged=False, signal="u")
        model = tw.preset("observer-static", as_published=True).replace(
            prediction=observer,
            time_cost=cost,
            sensitivity=sensitivity,
            sd=tw.GammaPrecision(priors["a0"], priors["b0"]),
        )
        data = pd.DataFrame({"rt": case["y"], "correct": 1, "stimulus": case["x"], "u": case["u"]})
        result = tw.variational_laplace(data, model)
        sds = np.sqrt(np.diag(expected["S"]))
        shape, rate = result.precision["sd"]
        assert result.free_energy == pytest.approx(expected["F"], abs=tolerance["F"])
        assert np.abs(result.mean - expected["mu"]).max() < tolerance["mu"]
        assert (
            np.abs((result.covariance.to_numpy() - expected["S"]) / np.outer(sds, sds)).max()
            < tolerance["S_scaled"]
        )
        assert shape == pytest.approx(expected["a"], abs=tolerance["a"])
        assert rate == pytest.approx(expected["b"], rel=tolerance["b_relative"])


def test_linear_model_with_known_noise_is_exact():
    y = np.random.default_rng(0).normal(0.7, 0.5, 30)
    model = tw.Model(tw.Gaussian(), mean=tw.Normal(1, 2), sd=0.5)
    result = tw.variational_laplace(pd.DataFrame({"y": y}), model)
    precision = 1 / 4 + 30 / 0.25
    assert result.free_energy == pytest.approx(
        stats.multivariate_normal(np.ones(30), 4 + 0.25 * np.eye(30)).logpdf(y)
    )
    assert result.mean["mean"] == pytest.approx((1 / 4 + y.sum() / 0.25) / precision)
    assert result.covariance.loc["mean", "mean"] == pytest.approx(1 / precision)


@pytest.mark.parametrize("sd", [tw.LogNormal(0, 1), tw.Uniform(0.1, 0.6), tw.LogNormal(-0.7, 0.001)])
def test_free_energy_matches_quadrature_for_any_noise_prior(sd):
    y = np.random.default_rng(0).normal(0, 0.5, 40)
    likelihoods = stats.norm.logpdf(y[:, None], 0, sd.quantile((np.arange(20_000) + 0.5) / 20_000)).sum(
        axis=0
    )
    result = tw.variational_laplace(pd.DataFrame({"y": y}), tw.Model(tw.Gaussian(), mean=0.0, sd=sd))
    assert result.free_energy == pytest.approx(np.log(np.exp(likelihoods).mean()), abs=1e-3)


def test_parameters_are_recovered_with_lapses_and_outlier():
    truth = {
        "observer.volatility": 0.3,
        "time_cost": 0.2,
        "sensitivity": 8,
        "nondecision": 0.3,
        "determinism": 14,
    }
    data = tw.simulate("observer-dynamic", 1, 600, values=truth | {"sd": 0.05}, seed=1)
    data.loc[7, "rt"] = 300
    trials = tw.read(data)
    model = tw.preset("observer-dynamic")
    result = tw.variational_laplace(trials, model)
    posterior = infer_posterior(model, trials)
    errors = (result.mean - np.log(pd.Series(truth))) / pd.Series(
        np.diag(result.covariance), result.mean.index
    ) ** 0.5
    assert errors.abs().max() < 3.5
    assert posterior.free_energy == pytest.approx(result.free_energy, abs=0.05)
    # With 600 trials the posterior is nearly normal.
    assert result.free_energy == pytest.approx(posterior.log_evidence, abs=0.7)
    assert posterior.trajectories["lapse"].mean[7] > 0.99


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("stationary", "Diffusion has no Gaussian residuals"),
        ("random-walk", "random paths"),
        (tw.Model(tw.Gaussian("rt"), sd=tw.By("stimulus")), "sd is not one constant"),
    ],
)
def test_unsupported_model_raises_with_reason(model, reason):
    with pytest.raises(tw.InputError, match=reason):
        tw.variational_laplace(tw.simulate("observer-dynamic", 1, 40), model)


@pytest.mark.parametrize(
    "subjects", [["7", "10"], pytest.param([str(k) for k in range(1, 13)], marks=pytest.mark.slow)]
)
def test_evidence_of_real_data_matches_quadrature(shared, reference_directory, subjects):
    columns = {"subject": "sub", "stimulus": "target", "correct": "not error"}
    trials = dict(tw.read(shared / "data" / "prevalence.csv", **columns).by_subject())
    reference = pd.read_csv(reference_directory / "observer_evidence.csv", dtype={"subject": str})
    for row in reference[reference["subject"].isin(subjects)].itertuples():
        result = infer_posterior(tw.preset(row.model, as_published=True), trials[row.subject])
        assert result.log_evidence == pytest.approx(row.log_evidence, abs=0.25)
        assert "inseparable:time_cost~sensitivity" in map(str, result.flags)


@dataclass(frozen=True)
class LocationScale(tw.ObservationModel):
    timed = False
    noise_parameter: ClassVar = "scale"

    def parameters(self, trials, time_scale):
        return {"location": tw.Parameter(tw.Normal(1, 2)), "scale": tw.Parameter(tw.LogNormal(0, 1))}

    def outcomes(self, trials):
        return {"y": trials.table["y"].to_numpy()}

    def sample(self, data, parameters, rng):
        return {"y": rng.normal(parameters["location"], parameters["scale"])}

    def residuals(self, data, parameters):
        return data["y"] - parameters["location"]


def test_observation_model_declares_its_noise_parameter():
    data = pd.DataFrame({"y": np.random.default_rng(0).normal(0.7, 0.5, 30)})
    renamed = tw.variational_laplace(data, tw.Model(LocationScale()))
    expected = tw.variational_laplace(
        data, tw.Model(tw.Gaussian(), mean=tw.Normal(1, 2), sd=tw.LogNormal(0, 1))
    )
    assert renamed.free_energy == pytest.approx(expected.free_energy, abs=1e-3)
    assert renamed.precision["scale"] == pytest.approx(expected.precision["sd"], rel=1e-3)
