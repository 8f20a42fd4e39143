"""The whole grid engine, against exact Gaussian answers and on awkward data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import trialwise as tw
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import get_exact_engine, run_inference
from trialwise.models.binding import bind_model

PRESETS = ["random-walk", "mixture", "levy", "regime"]
PARAMETERS = ["drift", "threshold", "nondecision"]


def fit_on_grid(model, trials, seed=0, time_scale=None, **options):
    return run_inference(
        bind_model(model, trials, time_scale),
        InferenceOptions(**options),
        np.random.default_rng(seed),
        "grid",
    )


def run_kalman_smoother(y, sigma, noise, start_sd):
    """The log likelihood, and the predicted, filtered and smoothed (means, variances) of a random walk."""
    predicted, filtered, log_likelihood = [(0.0, start_sd**2)], [], 0.0
    for value in y:
        mean, variance = predicted[-1]
        if not np.isnan(value):
            log_likelihood += -0.5 * (value - mean) ** 2 / (variance + noise**2) - 0.5 * np.log(
                2 * np.pi * (variance + noise**2)
            )
            gain = variance / (variance + noise**2)
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
        filtered.append((mean, variance))
        predicted.append((mean, variance + sigma**2))
    smoothed = [filtered[-1]]
    for (mean, variance), (_, predicted_variance) in zip(filtered[-2::-1], predicted[-2:0:-1], strict=True):
        gain = variance / predicted_variance
        smoothed.append(
            (
                mean + gain * (smoothed[-1][0] - mean),
                variance + gain**2 * (smoothed[-1][1] - predicted_variance),
            )
        )
    return log_likelihood, np.transpose(predicted[:-1]), np.transpose(filtered), np.transpose(smoothed[::-1])


def simulate_walk(sigma, seed=0, count=150):
    rng = np.random.default_rng(seed)
    y = np.cumsum(rng.normal(0, sigma, count)) + rng.normal(0, 0.5, count)
    y[[7, 8, 60]] = np.nan
    return y, tw.read(pd.DataFrame({"y": y, "x": np.arange(count) % 2}))


@pytest.mark.parametrize("sigma", [0.003, 0.05, 0.3])
def test_a_gaussian_walk_agrees_with_the_kalman_smoother(sigma):
    y, trials = simulate_walk(sigma)
    model = tw.Model(
        tw.Gaussian(), mean=tw.RandomWalk(sigma, start=tw.Normal(0, 1), bounds=(-15, 15)), sd=0.5
    )
    result = fit_on_grid(model, trials, accuracy=0.01, draws=2000)
    log_likelihood, predicted, filtered, (mean, variance) = run_kalman_smoother(y, sigma, 0.5, 1)
    path, sd = result.trajectories["mean"], np.sqrt(variance)
    assert result.log_evidence == pytest.approx(log_likelihood, abs=0.02)
    assert np.abs((path.mean - mean) / sd).max() < 0.02
    assert path.sd == pytest.approx(sd, rel=0.02)
    assert np.abs((path.filtered - filtered[0]) / np.sqrt(filtered[1])).max() < 0.02
    assert np.abs((path.predicted - predicted[0]) / np.sqrt(predicted[1])).max() < 0.02
    assert np.abs((path.quantiles - mean) / sd - special.ndtri(result.levels)[:, None]).max() < 0.05
    # A mean over trials has the right spread only if the draws are whole paths.
    times = np.arange(len(y))
    prior, is_observed = 1 + sigma**2 * np.minimum.outer(times, times), ~np.isnan(y)
    covariance = prior - prior[:, is_observed] @ np.linalg.solve(
        prior[np.ix_(is_observed, is_observed)] + 0.25 * np.eye(is_observed.sum()), prior[is_observed]
    )
    assert result.paths["mean"][:, 20:70].mean(axis=1).std() == pytest.approx(
        np.sqrt(covariance[20:70, 20:70].mean()), rel=0.07
    )


def test_evidence_and_step_size_agree_with_quadrature_over_kalman_filters():
    y, trials = simulate_walk(0.15, seed=2)
    model = tw.Model(tw.Gaussian(), mean=tw.RandomWalk(tw.HalfNormal(0.1), start=tw.Normal(0, 1)), sd=0.5)
    result = fit_on_grid(model, trials, accuracy=0.05)
    sigmas = np.linspace(0, 0.5, 201)
    density = np.exp([run_kalman_smoother(y, sigma, 0.5, 1)[0] for sigma in sigmas]) * stats.halfnorm(
        scale=0.1
    ).pdf(sigmas)
    evidence = integrate.simpson(density, x=sigmas)
    assert result.log_evidence == pytest.approx(np.log(evidence), abs=3 * result.error)
    assert result.error < 0.05
    mean, sd, _ = result.sample.summarize_parameter("mean.sigma", [0.5])
    assert mean == pytest.approx(integrate.simpson(density * sigmas, x=sigmas) / evidence, abs=0.15 * sd)


def test_a_long_series_keeps_its_accuracy():
    y, trials = simulate_walk(0.05, seed=3, count=8000)
    path = tw.RandomWalk(tw.HalfNormal(0.1), start=tw.Normal(0, 1), bounds=(-30, 30))
    result = fit_on_grid(tw.Model(tw.Gaussian(), mean=path, sd=0.5), trials)
    sigmas = np.linspace(0.03, 0.07, 21)
    log_posterior = np.array([run_kalman_smoother(y, sigma, 0.5, 1)[0] for sigma in sigmas]) + stats.halfnorm(
        0, 0.1
    ).logpdf(sigmas)
    assert result.error < 0.25
    assert result.log_evidence == pytest.approx(
        special.logsumexp(log_posterior, b=0.002), abs=3 * result.error
    )
    mean, variance = run_kalman_smoother(y, special.softmax(log_posterior) @ sigmas, 0.5, 1)[3]
    assert np.abs((result.trajectories["mean"].mean - mean) / np.sqrt(variance)).mean() < 0.05


def test_a_path_with_an_offset_and_a_regression_has_the_gaussian_evidence():
    y, trials = simulate_walk(0.1, seed=4)
    y = y + 0.7 * (np.arange(len(y)) % 2)
    trials = replace(trials, table=trials.table.assign(y=y))
    path = tw.Shared("level", tw.RandomWalk(0.2, start=tw.Normal(0, 0.5)))
    model = tw.Model(tw.Gaussian(), mean=tw.By("x", tw.Normal(0, 1)) + 0.5 * path, sd=0.5)
    result = fit_on_grid(model, trials, accuracy=0.05)
    times, is_observed = np.arange(len(y)), ~np.isnan(y)
    prior = np.equal.outer(times % 2, times % 2) + 0.25 * (0.25 + 0.04 * np.minimum.outer(times, times))
    marginal = prior[np.ix_(is_observed, is_observed)] + 0.25 * np.eye(is_observed.sum())
    assert result.error < 0.2
    assert result.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=marginal).logpdf(y[is_observed]), abs=3 * result.error
    )
    gain = np.linalg.solve(marginal, prior[is_observed]).T
    mean, sd = gain @ y[is_observed], np.sqrt(np.diag(prior - gain @ prior[is_observed]))
    assert np.abs((result.trajectories["mean"].mean - mean) / sd).max() < 0.15
    assert result.trajectories["mean"].sd == pytest.approx(sd, rel=0.1)


def test_one_latent_path_feeds_two_parameters():
    path = tw.Shared("arousal", tw.RandomWalk(0.15))
    truth = tw.Model(tw.Diffusion(), drift=2 + 0.7 * path, threshold=1.5 + -0.15 * path, nondecision=0.3)
    table = tw.simulate(truth, 1, 400, seed=2)
    model = truth.replace(threshold=tw.Normal(1.5, 0.5) + tw.Normal(0, 0.2) * path)
    result = fit_on_grid(model, tw.read(table))
    loading, sd, _ = result.sample.summarize_parameter("threshold.loading", [0.5])
    assert loading == pytest.approx(-0.15, abs=3 * sd)
    assert sd < 0.1  # half of the prior SD
    assert result.paths["drift"] == pytest.approx(2 + 0.7 * result.get_latent_path("arousal"), abs=1e-5)
    assert np.corrcoef(result.trajectories["threshold"].mean, table["threshold"])[0, 1] > 0.8


def test_a_jump_is_found_on_its_trial():
    y = np.random.default_rng(0).normal(np.repeat([-1.5, 1.5], 30), 0.3)
    model = tw.Model(tw.Gaussian(), mean=tw.RegimeSwitching(0.02), sd=0.3)
    jumps = fit_on_grid(model, tw.read(pd.DataFrame({"y": y}))).trajectories["mean[jump]"].mean
    assert jumps[30] > 0.99
    assert np.delete(jumps, 30).max() < 0.3


@pytest.fixture(scope="module")
def table():
    drift = tw.RandomWalk(0.15, start=2.0, bounds=(0.5, 4))
    threshold = tw.RandomWalk(0.03, start=1.3, bounds=(0.9, 2))
    model = tw.Model(tw.Diffusion(), drift=drift, threshold=threshold, nondecision=0.3, lapse=0)
    return tw.simulate(model, 1, 200, seed=5)[["rt", "correct"]]


def add_outliers(table, rng):
    table = table.copy()
    outlier_rows = rng.choice(len(table), round(0.02 * len(table)) + 1, replace=False)
    table.iloc[outlier_rows, table.columns.get_loc("rt")] = [
        600,
        *rng.uniform(0.02, 0.15, len(outlier_rows) - 1),
    ]
    table.iloc[outlier_rows, table.columns.get_loc("correct")] = rng.integers(2, size=len(outlier_rows))
    return table, outlier_rows


def compute_mean_shifts(clean, contaminated):
    paths = [(clean.trajectories[name], contaminated.trajectories[name]) for name in PARAMETERS]
    return [np.mean(np.abs(first.mean - second.mean) / first.sd) for first, second in paths]


def test_fast_guesses_and_a_pause_are_classified_as_lapses(table):
    contaminated_table, outlier_rows = add_outliers(table, np.random.default_rng(0))
    clean, contaminated = (
        fit_on_grid(tw.preset("mixture"), tw.read(data)) for data in (table, contaminated_table)
    )
    assert max(compute_mean_shifts(clean, contaminated)) < 0.2
    assert contaminated.trajectories["lapse"].mean[outlier_rows].min() > 0.8


@pytest.mark.parametrize("preset", ["random-walk", "regime"])
def test_published_models_survive_guesses_and_a_pause(table, preset):
    contaminated_table, outlier_rows = add_outliers(table[:60], np.random.default_rng(0))
    result = fit_on_grid(tw.preset(preset, as_published=True), tw.read(contaminated_table), accuracy=0.5)
    assert np.isfinite(result.log_evidence)
    assert result.error < 1
    assert np.all(result.paths["nondecision"] < contaminated_table["rt"].to_numpy())
    assert result.trajectories["threshold"].mean[outlier_rows[0]] > 3


def test_slower_times_rescale_the_paths_and_shift_the_evidence_by_a_constant(table):
    fast, slow = (fit_on_grid(tw.preset("levy"), tw.read(table.assign(rt=k * table["rt"]))) for k in (1, 8))
    # Rounding changes which candidates are drawn, so the two fits differ like two seeds.
    assert max(fast.error, slow.error) < 0.15
    assert slow.log_evidence + len(table) * np.log(8) == pytest.approx(fast.log_evidence, abs=0.35)
    for name, factor in zip(PARAMETERS, (8**-0.5, 8**0.5, 8), strict=True):
        expected, actual = fast.trajectories[name], slow.trajectories[name]
        assert np.mean(np.abs(actual.mean / factor - expected.mean) / expected.sd) < 0.15


def test_perfect_and_below_chance_subjects_get_sensible_drifts(table):
    perfect = fit_on_grid(tw.preset("random-walk"), tw.read(table.assign(correct=1)))
    below_chance = fit_on_grid(tw.preset("random-walk"), tw.read(table.assign(correct=1 - table["correct"])))
    assert perfect.trajectories["drift"].quantiles[0].min() > 0.5
    assert below_chance.trajectories["drift"].mean.mean() < -1
    assert max(perfect.error, below_chance.error) < 0.3


@pytest.mark.parametrize("count", [1, 2])
def test_a_very_short_series_has_the_evidence_of_prior_draws(table, count):
    bound = bind_model(tw.preset("levy"), tw.read(table[:count]), 0.55)
    rng, size = np.random.default_rng(0), 200_000
    statics = bound.compute_statics(rng.standard_normal((size, len(bound.priors))))
    paths = {name: latent_path.sample(statics, rng, size) for name, latent_path in bound.latent_paths.items()}
    expected = special.logsumexp(bound.log_likelihood(statics, paths).sum(axis=1)) - np.log(size)
    assert run_inference(bound, InferenceOptions(accuracy=0.03), rng).log_evidence == pytest.approx(
        expected, abs=0.06
    )


def test_a_fourth_path_is_refused_with_the_reason(table):
    model = tw.preset("levy").replace(drift=tw.By("side", tw.RandomWalk()))
    with pytest.raises(tw.InputError, match="4 random paths"):
        get_exact_engine("grid").validate_model(
            bind_model(model, tw.read(table.assign(side=np.arange(len(table)) % 2)))
        )


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_outliers_hardly_move_the_paths_of_real_subjects(shared, preset):
    table = pd.read_csv(shared / "data" / "colour.csv").query(f"id == {1 + PRESETS.index(preset)}")[
        ["rt", "correct"]
    ]
    contaminated_table, outlier_rows = add_outliers(table, np.random.default_rng(1))
    blanked = table.astype(float)
    blanked.iloc[outlier_rows] = np.nan
    clean, contaminated, blanked_fit = (
        fit_on_grid(tw.preset(preset), tw.read(data)) for data in (table, contaminated_table, blanked)
    )
    shifts, shifts_from_blanked = (
        compute_mean_shifts(clean, contaminated),
        compute_mean_shifts(blanked_fit, contaminated),
    )
    print(
        preset,
        "mean shifts in posterior SDs:",
        np.round(shifts, 3),
        "from blanks:",
        np.round(shifts_from_blanked, 3),
    )
    assert np.mean(shifts) < 0.2
    # The lost trials alone can move one parameter by 0.2. What replaces them must add little to that.
    assert max(shifts_from_blanked) < 0.1


@pytest.mark.slow
def test_error_covers_the_bias_of_very_small_steps_on_a_long_series(shared):
    trials = tw.read(shared / "data" / "lexical.csv", subject="id", correct="acc", where="id == 1")
    grid, gaussian = (
        tw.fit(trials, "random-walk", engine=engine, jobs=1, progress=False)["1", "random-walk"]
        for engine in ("grid", "gaussian")
    )
    assert grid.error < 1.0 and gaussian.error < 0.3
    assert grid.log_evidence == pytest.approx(
        gaussian.log_evidence, abs=3 * np.hypot(grid.error, gaussian.error)
    )
