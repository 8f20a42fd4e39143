import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model

HGF = tw.HierarchicalGaussianFilter
DIVERGING_VALUES = {"hgf.omega2": 2.0, "hgf.omega3": 2.0}


def run_reference(stimuli, omega2, omega3, kappa=1.0):
    """The equations of Mathys et al. (2011), in precisions. Return the log odds and final validity."""
    mu2, mu3, pi2, pi3, is_valid, log_odds = 0.0 * (omega2 + omega3), 1.0, 10.0, 1.0, True, []
    with np.errstate(all="ignore"):
        for stimulus in stimuli:
            log_odds.append(mu2)
            p, v = special.expit(mu2), np.exp(kappa * mu3 + omega2)
            predicted_pi2, predicted_pi3 = 1 / (1 / pi2 + v), 1 / (1 / pi3 + np.exp(omega3))
            pi2 = predicted_pi2 + p * (1 - p)
            d2, w = (stimulus - p) / pi2, v * predicted_pi2
            e2 = (1 / pi2 + d2**2) * predicted_pi2 - 1
            pi3 = predicted_pi3 + kappa**2 * w * (w + (2 * w - 1) * e2) / 2
            mu2, mu3, is_valid = mu2 + d2, mu3 + kappa * w * e2 / (2 * pi3), is_valid & (pi3 > 0)
    return np.array(log_odds), is_valid


def compute_series(learner, trials, coding="choice"):
    bound = bind_model(tw.Model(tw.Softmax(coding, learner=learner), sensitivity=2.0), trials)
    statics = bound.compute_statics(np.zeros((1, 0)))
    series = {name: node.evaluate(Latents(statics))[0] for name, node in bound.components.items()}
    return series | {"log_likelihood": bound.log_likelihood(statics)[0]}


@pytest.fixture(scope="module")
def table():
    values = {"hgf.omega2": -2.0, "hgf.omega3": -4.0, "sensitivity": 2.0}
    return tw.simulate("hgf", trials=100, values=values, seed=0)[["trial", "stimulus", "choice"]].astype(int)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(-8, 1), st.floats(-8, 1), st.floats(0.2, 1.5))
def test_three_levels_match_the_reference(table, omega2, omega3, kappa):
    expected, is_valid = run_reference(table["stimulus"], omega2, omega3, kappa)
    series = compute_series(HGF(3, omega2, omega3, kappa), tw.read(table))
    if is_valid:
        np.testing.assert_allclose(series["hgf.log_odds"], expected, rtol=1e-6, atol=1e-8)
        choice_terms = special.log_expit(2 * expected * (2 * table["choice"] - 1))
        np.testing.assert_allclose(series["log_likelihood"], choice_terms, rtol=1e-6, atol=1e-8)
    else:
        assert np.isnan(series["log_likelihood"][-1])


def test_two_levels_give_the_surprise_that_pyhgf_publishes(shared):
    trials = tw.read(shared / "data" / "hgf.csv", stimulus="outcome", choice="choice")
    surprise = compute_series(HGF(2, omega2=-4.0, variance2=1.0), trials)["hgf.surprise"]
    assert surprise.sum() == pytest.approx(207.24, abs=0.005)


def test_three_levels_give_the_surprise_that_pyhgf_computes(shared):
    """The value is that of pyhgf 0.3.2 in benchmarks/learners.py."""
    trials = tw.read(shared / "data" / "hgf.csv", stimulus="outcome", choice="choice")
    surprise = compute_series(HGF(3, -3.0, -6.0), trials)["hgf.surprise"]
    assert surprise.sum() == pytest.approx(204.523, abs=0.002)


def test_accuracy_coding_has_the_same_likelihood(table):
    by_choice, by_accuracy = (
        compute_series(HGF(2, -2.0), tw.read(table), coding)["log_likelihood"]
        for coding in ("choice", "accuracy")
    )
    np.testing.assert_allclose(by_accuracy, by_choice)


@pytest.mark.parametrize("sensitivity", [2.0, tw.RandomWalk(1e-4, start=2.0, bounds=(1.9, 2.1))])
def test_evidence_counts_negative_precisions_as_likelihood_zero(table, sensitivity):
    learner = HGF(3, tw.Normal(-2, 1), tw.Normal(0, 2))
    model = tw.Model(tw.Softmax("choice", learner=learner), sensitivity=sensitivity)
    scores = stats.norm.ppf((np.arange(300) + 0.5) / 300)
    omega2, omega3 = (values.ravel() for values in np.meshgrid(scores - 2, 2 * scores))
    log_odds, is_valid = run_reference(table["stimulus"], omega2, omega3)
    terms = special.log_expit(2 * log_odds[:, is_valid].T * (2 * table["choice"].to_numpy() - 1))
    expected = special.logsumexp(terms.sum(axis=1)) - np.log(len(omega2))
    assert 0.2 < is_valid.mean() < 0.8

    bound = bind_model(model, tw.read(table))
    posterior = run_inference(bound, InferenceOptions(), np.random.default_rng(0))
    assert posterior.error < 0.2
    assert posterior.log_evidence == pytest.approx(expected, abs=4 * posterior.error + 0.05)
    assert np.isfinite(posterior.paths["hgf.log_volatility"]).all()


@pytest.mark.parametrize("threshold", [1.5, tw.RandomWalk(0.05)])
def test_lapses_do_not_rescue_a_diverged_filter(table, threshold):
    """The filter diverges on the last trial alone, which a lapse would explain at little cost."""
    length = next(n for n in range(2, 100) if not run_reference(table["stimulus"][:n], -1.0, 0.0)[1])
    trials = tw.read(table[:length].assign(rt=np.linspace(0.5, 0.9, length)))
    drift = 0.0 * HGF(3, -1.0, tw.Uniform(-3, 0))["log_odds"]
    model = tw.Model(tw.Diffusion("choice"), drift=drift, threshold=threshold, nondecision=0.3, lapse=0.5)
    posterior = run_inference(bind_model(model, trials), InferenceOptions(), np.random.default_rng(0))
    assert run_reference(table["stimulus"][:length], -1.0, posterior.statics["hgf.omega3"])[1].all()


def test_simulation_replaces_diverging_prior_draws_and_refuses_diverging_values():
    assert tw.simulate("hgf", subjects=25, trials=100, seed=0).notna().all(axis=None)
    with pytest.raises(tw.InputError, match="'hgf' become impossible"):
        tw.simulate("hgf", trials=100, values=DIVERGING_VALUES, seed=0)


def test_a_blank_stimulus_changes_no_belief(table):
    blanked = table.astype({"stimulus": float, "choice": float})
    blanked.loc[10, ["stimulus", "choice"]] = np.nan
    series, expected = (
        compute_series(HGF(3, -2.0, -4.0), tw.read(rows))["hgf.association"]
        for rows in (blanked, table.drop(index=10))
    )
    np.testing.assert_allclose(np.delete(series, 10), expected)


def test_invalid_arguments_are_refused():
    with pytest.raises(tw.InputError, match="`levels` must be 2 or 3"):
        HGF(4)
    with pytest.raises(tw.InputError, match="`omega3` needs `levels=3`"):
        HGF(2, omega3=-2.0)
    with pytest.raises(tw.InputError, match="no stimulus column"):
        tw.fit(pd.DataFrame({"choice": [0, 1] * 20}), "hgf", jobs=1, progress=False)


@pytest.mark.slow
def test_presets_are_calibrated_and_recognised():
    from trialwise.models.experimental_designs import build_sequence_design

    design = build_sequence_design(200, np.random.default_rng(0)).table
    design = design.assign(reward_1=design["stimulus"], reward_0=1 - design["stimulus"])
    design = tw.read(design, rt="", correct="", choice="", reward=["reward_1", "reward_0"])
    validation = tw.validate("hgf", 150, 200, jobs=1, progress=False)
    print(validation.calibration)
    assert validation.failures.empty and validation.calibration["p_value"].min() > 1e-4
    evidence = tw.validate(
        {"hgf": "hgf", "rl": "rl-softmax"}, 30, design=design, jobs=1, progress=False
    ).evidence
    recovery = evidence.pivot_table("probability", "model", "fitted")
    print(recovery)
    assert (np.diag(recovery) > 0.6).all()


def test_fixed_settings_that_diverge_are_named_as_the_cause():
    table = tw.simulate("hgf", trials=60, seed=0)
    model = tw.Model(tw.Softmax("choice", learner=HGF(omega2=2.0, omega3=4.0)))
    with pytest.raises(tw.FitError, match=r"learner 'hgf' become impossible by the trial on row \d"):
        tw.fit(table, model, jobs=1, progress=False)
