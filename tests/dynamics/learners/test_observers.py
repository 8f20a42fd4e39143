import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model
from trialwise.observations.timed_decision import compute_optimal_time

STIMULI = np.random.default_rng(0).binomial(1, np.repeat([0.9, 0.1, 0.7, 0.5], 20))


def build_trials(stimulus=STIMULI, read=None, **columns):
    return tw.read(pd.DataFrame({"rt": 0.5, "correct": 1, "stimulus": stimulus} | columns), **(read or {}))


def compute_beliefs(observer, trials, **fixed_values):
    bound = bind_model(tw.Model(tw.TimedDecision(), prediction=observer, **fixed_values), trials)
    latents = Latents(bound.compute_statics(np.zeros((1, len(bound.priors)))))
    return {
        name.removeprefix("observer."): node.evaluate(latents)[0]
        for name, node in bound.reported_expressions.items()
    }


def compute_reference_beliefs(evidence, omega, kind):
    """One trial at a time, with a library's root finder and a search over a grid for the log volatility."""
    m, v = 0.0, omega if kind == "static" else 1.0
    mh, vh = -2.0, 1.0
    rows = []
    for ratio in evidence:
        m0, v0 = m, v
        w = v0 + {"static": 0, "dynamic": omega, "volatile": np.exp(mh)}[kind]
        m = brentq(lambda m, m0=m0, w=w, r=ratio: m - m0 - w * (expit(r + m) - expit(m)), m0 - w, m0 + w)
        v = 1 / (1 / w + expit(m) * expit(-m))
        if kind == "volatile":
            wh, change, h = vh + omega, (m - m0) ** 2 + v, mh
            for width in 30 * 0.002 ** np.arange(3):
                grid = h + np.linspace(-width, width, 2001)
                variance = v0 + np.exp(grid)
                h = grid[np.argmax(-((grid - mh) ** 2) / wh - np.log(variance) - change / variance)]
            mh, e = h, np.exp(h)
            vh = 1 / (1 / wh + e * v0 / (2 * (v0 + e) ** 2) + change * e * (e - v0) / (2 * (v0 + e) ** 3))
        rows.append([expit(m0), expit(ratio + m), m, v, mh, vh])
    names = [
        "prediction",
        "recognition",
        "association",
        "uncertainty",
        "log_volatility",
        "volatility_uncertainty",
    ]
    return dict(zip(names[: 6 if kind == "volatile" else 4], np.transpose(rows), strict=False))


def test_one_step_beliefs_and_times_match_toolbox(reference_directory):
    reference = json.loads((reference_directory / "observer_cases.json").read_text())
    tolerance = reference["about"]["agreement"]["suggested_tolerance"]
    for case in reference["cases"]:
        parameters = case["parameters"]
        options = {"converged": False, "signal": "u"}
        observer = tw.DynamicObserver(parameters["omega"], parameters["v_start"], **options)
        if case["model"] == "static":
            observer = tw.StaticObserver(parameters["omega"], **options)
        x = np.array(case["x"])
        actual = compute_beliefs(
            observer,
            build_trials(x, u=case["u"]),
            time_cost=parameters["lambda"],
            sensitivity=parameters["gamma"],
        )
        actual["rt"] = compute_optimal_time(x, actual)
        names = {"p": "prediction", "q": "recognition", "m": "association", "v": "uncertainty", "rt": "rt"}
        for symbol, name in names.items():
            np.testing.assert_allclose(
                actual[name], case["trajectory"][symbol], rtol=0, atol=tolerance[symbol]
            )


@settings(max_examples=15)
@given(st.sampled_from(["static", "dynamic"]), st.floats(-8, 5))
def test_converged_update_matches_root_finder(kind, log_omega):
    omega = np.exp(log_omega)
    actual = compute_beliefs(
        {"static": tw.StaticObserver, "dynamic": tw.DynamicObserver}[kind](omega), build_trials()
    )
    for name, values in compute_reference_beliefs(np.inf * (STIMULI - 0.5), omega, kind).items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(actual["prediction_error"], STIMULI - actual["prediction"])


@pytest.mark.parametrize("omega", [0.001, 0.05, 0.5])
def test_volatile_update_matches_grid_search(omega):
    actual = compute_beliefs(tw.VolatileObserver(omega), build_trials())
    for name, values in compute_reference_beliefs(np.inf * (STIMULI - 0.5), omega, "volatile").items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=1e-4)


def test_noisy_recognition_combines_signal_and_prediction():
    signal = 2.0 * STIMULI - 1 + np.random.default_rng(1).normal(0, 0.8, len(STIMULI))
    signal[15] = 0
    actual = compute_beliefs(tw.DynamicObserver(0.2, signal="u", signal_sd=0.8), build_trials(u=signal))
    for name, values in compute_reference_beliefs(2 * signal / 0.8**2, 0.2, "dynamic").items():
        np.testing.assert_allclose(actual[name], values, atol=1e-9)
    # A signal of 0 is uninformative, so the recognition equals the prediction.
    assert actual["prediction"][15] > 0.7
    assert actual["recognition"][15] == pytest.approx(actual["prediction"][15])


def test_cues_and_resets_have_separate_states():
    observer = tw.VolatileObserver(0.1)
    cue = np.arange(80) % 3 == 0
    cued = compute_beliefs(observer, build_trials(read={"cue": "c"}, c=cue))["association"]
    for subset in (cue, ~cue):
        np.testing.assert_allclose(
            cued[subset], compute_beliefs(observer, build_trials(STIMULI[subset]))["association"]
        )
    reset = compute_beliefs(tw.VolatileObserver(0.1, reset="block"), build_trials(block=np.arange(80) // 50))
    np.testing.assert_allclose(
        reset["association"][50:], compute_beliefs(observer, build_trials(STIMULI[50:]))["association"]
    )


def test_missing_stimulus_only_increases_uncertainty():
    is_missing = np.arange(80) == 30
    trials = build_trials(np.where(is_missing, np.nan, STIMULI), rt=np.where(is_missing, np.nan, 0.5))
    actual = compute_beliefs(tw.DynamicObserver(0.3), trials)
    assert actual["association"][30] == actual["association"][29]
    assert actual["uncertainty"][30] == pytest.approx(actual["uncertainty"][29] + 0.3)


def test_batched_evaluation_matches_unbatched_at_extreme_scores():
    bound = bind_model(tw.preset("observer-volatile"), build_trials())
    scores = np.linspace(-6, 4, 37)[:, None].repeat(len(bound.priors), axis=1)
    batched = bound.evaluate_parameters(Latents(bound.compute_statics(scores)))["prediction"]
    unbatched = [
        bound.evaluate_parameters(Latents(bound.compute_statics(row[None])))["prediction"][0]
        for row in scores
    ]
    assert np.isfinite(batched).all()
    np.testing.assert_allclose(batched, unbatched, atol=1e-6)


@pytest.mark.parametrize(
    ("columns", "read", "message"),
    [
        ({}, {"stimulus": ""}, "Subject a: .* no stimulus column.*`stimulus`"),
        ({"stimulus": [*STIMULI[:40], *[1] * 40]}, {}, "Subject b: the stimulus is the same on every trial"),
        ({"c": ["x"] * 77 + ["y"] * 3}, {"cue": "c"}, r"Subject b: the cue 'y' has too few trials .*\(3,"),
    ],
)
def test_invalid_stimuli_and_cues_raise_input_error(columns, read, message):
    trials = build_trials(read=read, **{"subject": np.repeat(["a", "b"], 40), **columns})
    with pytest.raises(tw.InputError, match=message):
        for _, subset in trials.by_subject():
            bind_model(tw.preset("observer-dynamic"), subset)
