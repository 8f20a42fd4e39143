"""The published models on simulated data, against the values of `brute_force.py`. Needs no public data."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialwise as tw

DIRECTORY = Path(__file__).parent
REFERENCE = pd.read_csv(DIRECTORY / "simulated_values.csv", index_col=["model", "quantity"]).sort_index()
STATICS = runpy.run_path(str(DIRECTORY / "brute_force.py"))["STATICS"]
DIFFUSION_MODELS = ["random-walk", "mixture", "levy", "regime"]
ACCURACY = 0.1


def fit_model(model, file_name):
    (fit,) = tw.fit(tw.read(DIRECTORY / file_name), model, accuracy=ACCURACY, jobs=1, progress=False)
    return fit


def assert_log_evidence_matches(fit, expected):
    assert fit.error < 1.5 * ACCURACY
    tolerance = 4 * np.hypot(fit.error, expected["error"]) + 0.05
    assert fit.log_evidence == pytest.approx(expected["value"], abs=tolerance)


@pytest.mark.parametrize("preset", DIFFUSION_MODELS)
def test_likelihood_at_fixed_static_parameters(preset):
    model = tw.preset(preset, as_published=True)
    for name in REFERENCE.loc[preset].index.intersection(STATICS):
        path, setting = name.split(".")
        _, value = STATICS[name]
        model = model.replace(**{path: replace(model.parameters[path], **{setting: value})})
    fit = fit_model(model, "simulated_diffusion.csv")
    assert_log_evidence_matches(fit, REFERENCE.loc[preset, "log_likelihood"])


@pytest.mark.parametrize("preset", DIFFUSION_MODELS)
def test_diffusion_evidence_and_posterior_means(preset):
    fit = fit_model(tw.preset(preset, as_published=True), "simulated_diffusion.csv")
    assert_log_evidence_matches(fit, REFERENCE.loc[preset, "log_evidence"])
    expected = REFERENCE.loc[preset].dropna(subset="sd")
    last_trial = fit.trajectories.groupby("parameter").tail(1)
    means = pd.concat([fit.parameters, last_trial]).set_index("parameter")["mean"]
    z_scores = (means[expected.index] - expected["value"]) / expected["sd"]
    assert (z_scores.abs() < 0.5).all(), z_scores


@pytest.mark.parametrize("preset", ["observer-static", "observer-dynamic"])
def test_observer_evidence(preset):
    fit = fit_model(tw.preset(preset, as_published=True), "simulated_observer.csv")
    assert_log_evidence_matches(fit, REFERENCE.loc[preset, "log_evidence"])
