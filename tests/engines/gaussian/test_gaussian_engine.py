"""The Gaussian engine, against a Kalman filter, quadrature, the grid and published values."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import trialwise as tw
from trialwise.engines.gaussian import engine, filter_bank
from trialwise.engines.gaussian.approximation import StateSpaceModel
from trialwise.engines.gaussian.initialization import find_mode, initialize_approximation
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import get_exact_engine, run_inference
from trialwise.models.binding import bind_model

WIDE_SPACE = {"start": tw.Normal(0, 1), "bounds": (-40, 40)}
NAMES = ("Intercept", "a", "b")


def fit_model(model, trials, engine="gaussian", seed=0, **options):
    return run_inference(
        bind_model(model, trials), InferenceOptions(**options), np.random.default_rng(seed), engine
    )


def assert_evidence(result, expected, max_error, expected_error=0.0):
    assert result.error < max_error
    assert abs(result.log_evidence - expected) < 4 * math.hypot(result.error, expected_error) + 0.01


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def simulate_regression(seed, count=80, sd=0.5):
    """A table with gaps in its trial numbers, two blank outcomes, and weights that drift."""
    rng = np.random.default_rng(seed)
    regressors = np.column_stack([np.ones(count), rng.normal(size=(count, 2))])
    weights = rng.normal(size=3) + 0.1 * rng.normal(size=(count, 3)).cumsum(axis=0)
    y = np.vecdot(weights, regressors) + sd * rng.normal(size=count)
    y[[3, 4]] = np.nan
    trial = rng.choice([1, 1, 1, 4], count).cumsum()
    return pd.DataFrame({"trial": trial, "y": y, "a": regressors[:, 1], "b": regressors[:, 2]})


def run_kalman_filter(table, sigmas, sd, reversion=0.0, level=0.0, resets=()):
    """Return the log predictive densities, and the predicted, filtered and smoothed means and smoothed SDs.

    `resets` lists the (trial index, weight index) pairs that are redrawn from Normal(0, 1).
    """
    mean, covariance, history = np.zeros(3), np.eye(3), []
    terms = np.zeros(len(table))
    step_counts = np.diff(table["trial"], prepend=table["trial"].iloc[0])
    for t, (y, a, b) in enumerate(table[["y", "a", "b"]].to_numpy()):
        persistence = np.full(3, (1 - reversion) ** step_counts[t])
        for _ in range(step_counts[t]):
            mean = mean + reversion * (level - mean)
            covariance = (1 - reversion) ** 2 * covariance + np.diag(np.square(sigmas))
        for k in (k for index, k in resets if index == t):
            mean, covariance = mean.copy(), covariance.copy()
            mean[k] = covariance[k] = covariance[:, k] = persistence[k] = 0
            covariance[k, k] = 1
        predicted = mean, covariance
        if not np.isnan(y):
            row = np.array([1, a, b])
            variance, residual = row @ covariance @ row + sd**2, y - row @ mean
            terms[t] = -0.5 * (residual**2 / variance + math.log(2 * math.pi * variance))
            gain = covariance @ row / variance
            mean, covariance = mean + gain * residual, covariance - variance * np.outer(gain, gain)
        history.append((*predicted, mean, covariance, persistence))
    smoothed = [(mean, covariance)]
    for (_, _, mean, covariance, _), (next_mean, next_covariance, *_, persistence) in reversed(
        list(itertools.pairwise(history))
    ):
        gain = np.linalg.solve(next_covariance, persistence[:, None] * covariance).T
        smoothed.append(
            (
                mean + gain @ (smoothed[-1][0] - next_mean),
                covariance + gain @ (smoothed[-1][1] - next_covariance) @ gain.T,
            )
        )
    return (
        terms,
        np.array([row[0] for row in history]),
        np.array([row[2] for row in history]),
        np.array([mean for mean, _ in smoothed[::-1]]),
        np.sqrt([np.diag(covariance) for _, covariance in smoothed[::-1]]),
    )


def build_regression_model(transitions, sd):
    return tw.Model(
        tw.Gaussian(),
        mean=tw.Regression("a + b", coefficients=dict(zip(NAMES, transitions, strict=True))),
        sd=sd,
    )


@pytest.mark.parametrize("reversion", [0.0, 0.1])
def test_linear_gaussian_model_agrees_with_a_kalman_filter(reversion):
    table, sigmas = simulate_regression(0), (0.2, 0.05, 0.1)
    transitions = [
        tw.MeanReverting(sigma, reversion, 0.4, **WIDE_SPACE)
        if reversion
        else tw.RandomWalk(sigma, **WIDE_SPACE)
        for sigma in sigmas
    ]
    result = fit_model(build_regression_model(transitions, 0.5), tw.read(table, trial="trial"), "auto")
    terms, predicted, filtered, means, sds = run_kalman_filter(table, sigmas, 0.5, reversion, 0.4)

    assert result.engine == "gaussian"
    assert_evidence(result, terms.sum(), max_error=0.01)
    assert result.sample.predictive[0] == pytest.approx(terms, abs=0.03)
    for k, name in enumerate(NAMES):
        trajectory = result.trajectories[f"mean.{name}"]
        assert trajectory.predicted == pytest.approx(predicted[:, k], abs=0.02)
        assert trajectory.filtered == pytest.approx(filtered[:, k], abs=0.02)
        assert compute_rms((trajectory.mean - means[:, k]) / sds[:, k]) < 0.15
        assert compute_rms(trajectory.sd / sds[:, k] - 1) < 0.1


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    sigmas=st.tuples(*[st.sampled_from([0.0, 1e-4, 0.03, 0.2])] * 3),
    sd=st.sampled_from([0.2, 0.5, 1.0]),
)
def test_evidence_is_exact_for_any_linear_gaussian_model(seed, sigmas, sd):
    table = simulate_regression(seed, count=30, sd=sd)
    model = build_regression_model([tw.RandomWalk(sigma, **WIDE_SPACE) for sigma in sigmas], sd)
    expected = run_kalman_filter(table, sigmas, sd)[0].sum()
    assert_evidence(fit_model(model, tw.read(table, trial="trial"), draws=0), expected, max_error=0.02)


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_step_size_and_noise_agree_with_quadrature(seed):
    table = simulate_regression(seed, count=50)
    sigma_prior, sd_prior = tw.HalfNormal(0.3), tw.LogNormal(-0.7, 0.3)
    transitions = [tw.RandomWalk(sigma, **WIDE_SPACE) for sigma in (sigma_prior, 0.1, 0.1)]
    result = fit_model(
        build_regression_model(transitions, sd_prior), tw.read(table, trial="trial"), seed=seed
    )

    scores = np.array(list(itertools.product(np.linspace(-3.5, 3.5, 15), repeat=2)))
    values = np.column_stack([sigma_prior.from_score(scores[:, 0]), sd_prior.from_score(scores[:, 1])])
    log_likelihood = [run_kalman_filter(table, (sigma, 0.1, 0.1), sd)[0].sum() for sigma, sd in values]
    log_joint = log_likelihood + stats.norm.logpdf(scores).sum(axis=1) + 2 * math.log(0.5)
    assert_evidence(result, special.logsumexp(log_joint), max_error=0.12)
    for name, expected in zip(
        ("mean.Intercept.sigma", "sd"), special.softmax(log_joint) @ values, strict=True
    ):
        mean, sd, _ = result.sample.summarize_parameter(name, [0.5])
        assert abs(mean - expected) < 0.25 * sd


@pytest.mark.parametrize("seed", [3, 4])
def test_session_resets_agree_with_enumeration(seed):
    table = simulate_regression(seed, count=45).assign(trial=np.arange(45), session=np.arange(45) // 15)
    table.loc[30:, "y"] += 1.0
    model = build_regression_model([tw.RandomWalk(0.05, session_jump=0.3, **WIDE_SPACE)] * 3, 0.5)
    result = fit_model(model, tw.read(table, session="session"), seed=seed, accuracy=0.05)

    candidates, log_joint, means = list(itertools.product((15, 30), range(3))), [], []
    for pattern in itertools.product((0, 1), repeat=6):
        terms, *_, smoothed, _ = run_kalman_filter(
            table, [0.05] * 3, 0.5, resets=list(itertools.compress(candidates, pattern))
        )
        log_joint.append(terms.sum() + stats.bernoulli(0.3).logpmf(pattern).sum())
        means.append(smoothed[:, 0])
    assert_evidence(result, special.logsumexp(log_joint), max_error=0.06)
    trajectory = result.trajectories["mean.Intercept"]
    assert compute_rms((trajectory.mean - special.softmax(log_joint) @ means) / trajectory.sd) < 0.2


def simulate_choices(seed, count=150):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    log_odds = np.linspace(-1.5, 1.5, count) + x
    return pd.DataFrame({"x": x, "choice": (rng.logistic(size=count) < log_odds).astype(int)})


def build_bounded_case():
    """A walk that is often clipped, with a start that is not normal, gaps, and an inferred lapse rate."""
    walk = tw.RandomWalk(tw.HalfNormal(0.2), start=tw.Uniform(-0.6, 0.2), bounds=(-0.6, 0.6))
    model = tw.Model(
        tw.Logistic(), log_odds=tw.Regression("x", coefficients={"Intercept": walk}), lapse=tw.Beta(2, 20)
    )
    return (
        model,
        tw.read(simulate_choices(0).assign(trial=np.tile([1, 1, 5], 50).cumsum()), trial="trial"),
        "log_odds",
    )


def build_diffusion_case():
    """Three walks, a condition on one of them, two sessions, and trials past the deadline."""
    table = tw.simulate("stationary", trials=80, seed=5)[["rt", "correct"]]
    deadline = float(table["rt"].quantile(0.95))
    table = table.assign(session=np.arange(80) // 40, hard=np.arange(80) % 2)
    table.loc[table["rt"] > deadline, ["rt", "correct"]] = np.nan
    model = tw.preset("random-walk").replace(drift=tw.RandomWalk() + tw.Regression("hard"))
    return model, tw.read(table, session="session", deadline=deadline, rt_unit="s"), "threshold"


@pytest.mark.parametrize("build_case", [build_bounded_case, build_diffusion_case])
def test_evidence_and_trajectories_agree_with_the_grid(build_case):
    model, trials, name = build_case()
    result, grid = (fit_model(model, trials, engine_name) for engine_name in ("gaussian", "grid"))

    assert grid.error < 0.25
    assert_evidence(result, grid.log_evidence, max_error=0.25, expected_error=grid.error)
    assert set(result.trajectories) == set(grid.trajectories)
    actual, expected = result.trajectories[name], grid.trajectories[name]
    assert compute_rms((actual.mean - expected.mean) / expected.sd) < 0.35
    assert compute_rms(actual.sd / expected.sd - 1) < 0.25


@pytest.mark.parametrize(
    ("log2_sigmas", "expected", "expected_error"),
    [((-5.81, -8.28, -8.44), -6389.19, 0.01), ((-4, -4, -4), -6493.6, 0.3)],
)
def test_psytrack_likelihood_matches_the_corrected_reference(shared, log2_sigmas, expected, expected_error):
    trials = tw.read(shared / "data" / "rat.csv", choice="choice")
    walks = [tw.RandomWalk(2.0**value, start=tw.Normal(0, 16), session_jump=0) for value in log2_sigmas]
    regression = tw.Regression(
        "s1 + s2", coefficients=dict(zip(("Intercept", "s1", "s2"), walks, strict=True))
    )
    result = fit_model(tw.Model(tw.Logistic(), log_odds=regression), trials, draws=0)
    assert_evidence(result, expected, max_error=0.06, expected_error=expected_error)


DEGENERATE_COLUMNS = {
    "separable": lambda table: {"choice": (table["x"] > 0).astype(int), "z": np.cos(table.index)},
    "nearly collinear": lambda table: {"z": 2 * table["x"] + 1e-3 * np.cos(table.index)},
    "0 on all trials but one": lambda table: {"z": (table.index == 7).astype(float)},
    "sessions of one trial": lambda table: {"z": np.cos(table.index), "session": table.index},
}


@pytest.mark.parametrize("case", DEGENERATE_COLUMNS)
def test_degenerate_data_agree_with_draws_from_the_prior(case):
    table = simulate_choices(1, count=16)
    table = table.assign(**{"session": 1} | DEGENERATE_COLUMNS[case](table))
    walk = tw.RandomWalk(tw.HalfNormal(0.3), start=tw.Normal(0, 2))
    regression = tw.Regression("x + z", coefficients=dict.fromkeys(("Intercept", "x", "z"), walk))
    bound = bind_model(tw.Model(tw.Logistic(), log_odds=regression), tw.read(table, session="session"))
    result = run_inference(bound, InferenceOptions(), np.random.default_rng(0), "gaussian")

    rng, count = np.random.default_rng(1), 50_000
    statics = bound.compute_statics(rng.standard_normal((count, len(bound.priors))))
    paths = {name: path.sample(statics, rng, count) for name, path in bound.latent_paths.items()}
    likelihood = np.exp(bound.log_likelihood(statics, paths).sum(axis=1))
    reference_error = likelihood.std() / likelihood.mean() / math.sqrt(count)
    assert reference_error < 0.1
    assert_evidence(result, math.log(likelihood.mean()), max_error=0.25, expected_error=reference_error)
    assert all(np.isfinite(series.filtered + series.sd).all() for series in result.trajectories.values())


def test_poor_approximation_is_flagged_or_passed_to_the_next_engine(monkeypatch):
    monkeypatch.setattr(engine, "MAX_PARTICLE_STEPS", 1)
    monkeypatch.setattr(filter_bank, "MIN_PARTICLE_COUNT", 2)
    walk = tw.RandomWalk(0.3, bounds=(-0.3, 0.3))
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression("x", coefficients={"Intercept": walk, "x": walk}))
    trials = tw.read(simulate_choices(2))

    assert "inaccurate" in map(str, fit_model(model, trials, draws=0).flags)
    fallback = fit_model(model, trials, "auto", draws=0)
    assert fallback.engine == "grid" and fallback.error < 0.3


def build_race_model():
    return tw.Model(tw.LinearBallistic(), rate_correct=tw.RandomWalk(), threshold=tw.RandomWalk())


@pytest.mark.parametrize("seed", [0, 1])
def test_approximate_likelihood_has_no_false_maximum_far_from_the_mode(seed):
    values = {
        "rate_correct": 2.5,
        "rate_error": 1.5,
        "threshold": 0.8,
        "start_range": 0.5,
        "nondecision": 0.2,
    }
    table = tw.simulate(tw.Model(tw.LinearBallistic(), **values), trials=80, seed=seed)[["rt", "correct"]]
    bound, rng = bind_model(build_race_model(), tw.read(table, rt_unit="s")), np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        approximation, mode = find_mode(*initialize_approximation(StateSpaceModel(bound), rng))
        scores = np.vstack([mode.point, rng.standard_normal((100, len(mode.point)))])
        log_likelihood = approximation.compute_pointwise_log_likelihood(scores).sum(axis=1)
    log_posterior = log_likelihood - 0.5 * np.square(scores).sum(axis=1)
    assert log_posterior.max() < log_posterior[0] + 3


def test_run_of_fast_guesses_is_not_missed_in_silence():
    stationary = tw.Model(tw.Diffusion(), drift=2.0, threshold=1.4, nondecision=0.4)
    table = tw.simulate(stationary, trials=120, seed=1)[["rt", "correct"]]
    table.loc[60:67, "rt"] = np.linspace(0.12, 0.2, 8)
    trials, model = tw.read(table, rt_unit="s"), stationary.replace(nondecision=tw.RandomWalk())
    result, grid = (fit_model(model, trials, name, draws=0, accuracy=0.5) for name in ("gaussian", "grid"))
    difference = abs(result.log_evidence - grid.log_evidence)
    assert grid.error < 0.5
    assert difference < 3 * math.hypot(result.error, grid.error)
    assert difference < 2 or "inaccurate" in map(str, result.flags)


def test_memory_limit_drops_draws_but_not_their_summaries(monkeypatch):
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression("x", coefficients=tw.RandomWalk()))
    trials = tw.read(simulate_choices(3))
    complete = fit_model(model, trials)
    monkeypatch.setattr(engine, "MAX_PATH_CELLS", 3 * 150 * 40)
    limited = fit_model(model, trials)

    assert limited.log_evidence == complete.log_evidence
    assert np.array_equal(limited.paths["log_odds"], complete.paths["log_odds"][:40])
    assert np.array_equal(limited.statics["log_odds.x.sigma"], complete.statics["log_odds.x.sigma"][:40])
    for name, expected in complete.trajectories.items():
        actual = limited.trajectories[name]
        assert np.allclose([actual.mean, actual.sd], [expected.mean, expected.sd], atol=1e-4)
        assert compute_rms((actual.quantiles - expected.quantiles) / expected.sd) < 0.35


@pytest.mark.parametrize(("trial_count", "is_preferred"), [(3000, False), (6000, True)])
def test_auto_prefers_the_grid_for_short_series_of_response_times(trial_count, is_preferred):
    table = pd.DataFrame({"rt": np.random.default_rng(0).uniform(0.4, 0.9, trial_count), "correct": True})
    bound = bind_model(tw.preset("random-walk"), tw.read(table))
    assert (engine.get_grid_preference_reason(bound) is None) == is_preferred


@dataclass(frozen=True)
class RisingWalk(tw.RandomWalk):
    def sample_steps(self, previous, count, settings, space, rng):
        return np.maximum.accumulate(super().sample_steps(previous, count, settings, space, rng), axis=1)


@pytest.mark.parametrize(
    ("description", "reason"),
    [
        (tw.LevyFlight(), "LevyFlight is not"),
        (RisingWalk(), "RisingWalk is not"),
        (tw.Normal(0, 1), "no random path"),
    ],
)
def test_other_transitions_are_rejected(description, reason):
    bound = bind_model(tw.Model(tw.Logistic(), log_odds=description), tw.read(simulate_choices(4)))
    with pytest.raises(tw.InputError, match=reason):
        get_exact_engine("gaussian").validate_model(bound)


@pytest.mark.slow
@pytest.mark.parametrize("subject", ["3", "9", "13"])
def test_diffusion_evidence_agrees_with_the_grid_on_real_data(shared, subject):
    trials = dict(tw.read(shared / "data" / "colour.csv", subject="id").by_subject())[subject]
    result, grid = (
        fit_model(tw.preset("random-walk"), trials, name, draws=0) for name in ("gaussian", "grid")
    )
    assert grid.error < 0.4
    assert_evidence(result, grid.log_evidence, max_error=0.3, expected_error=grid.error)


@pytest.mark.slow
@pytest.mark.parametrize(("subject", "trial_count"), [("1", 80), ("2", 768)])
def test_race_evidence_agrees_with_the_grid_on_real_data(shared, subject, trial_count):
    trials = dict(tw.read(shared / "data" / "colour.csv", subject="id").by_subject())[subject]
    result, grid = (
        fit_model(build_race_model(), trials.take(np.arange(trial_count)), name, draws=0)
        for name in ("gaussian", "grid")
    )
    assert grid.error < 0.4
    assert_evidence(result, grid.log_evidence, max_error=1.0, expected_error=grid.error)


@pytest.mark.slow
def test_posterior_on_the_bound_of_a_path_is_flagged(shared):
    """This subject's threshold lies on its lower bound, at a non-decision time that no draw reaches."""
    trials = dict(tw.read(shared / "data" / "colour.csv", subject="id").by_subject())["1"]
    result = fit_model(build_race_model(), trials, draws=0)
    assert result.diagnostics["errors"]["ridges"] > 0.3
    assert "inaccurate" in map(str, result.flags)
