from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import trialwise as tw
from trialwise.analysis import forecast_scores
from trialwise.analysis.forecast import forecast_trials
from trialwise.analysis.forecast_particles import WeightedParticles
from trialwise.dynamics.core.expressions import DataNode, Latents
from trialwise.dynamics.core.terms import Term
from trialwise.models import simulation
from trialwise.models.binding import bind_model
from trialwise.models.stepping import TrialStepper

NOISE_SD = 0.6
STEP_SD = 0.25
WALK_MODEL = tw.Model(tw.Gaussian(), mean=tw.RandomWalk(STEP_SD, start=tw.Normal(0, 1)), sd=NOISE_SD)


def read_measurements(y, **columns):
    return tw.read(pd.DataFrame({"subject": "s", "y": y, **columns}), trial="n" if "n" in columns else None)


def sample_walk(count, seed=0):
    rng = np.random.default_rng(seed)
    return np.cumsum(rng.normal(0, STEP_SD, count)) + rng.normal(0, NOISE_SD, count)


def run_kalman_filter(y, step=STEP_SD, numbers=None, ahead=1):
    """The mean and SD of each trial, given those up to `ahead` before it."""
    numbers = np.arange(len(y)) if numbers is None else numbers
    mean, variance = 0.0, 1.0
    filtered = []
    for value, steps in zip(y, np.diff(numbers, prepend=numbers[0]), strict=True):
        variance += steps * step**2
        if not np.isnan(value):
            gain = variance / (variance + NOISE_SD**2)
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
        filtered.append((mean, variance))
    means, variances = np.array([(0.0, 1.0)] * ahead + filtered[:-ahead]).T
    steps = np.concatenate([np.zeros(ahead), numbers[ahead:] - numbers[:-ahead]])
    return means, np.sqrt(variances + steps * step**2 + NOISE_SD**2)


@pytest.mark.parametrize("ahead", [1, 6])
def test_gaussian_walk_matches_the_kalman_filter(ahead):
    y = sample_walk(80)
    numbers = np.arange(1, 81) + 5 * (np.arange(80) > 65)
    y[70] = np.nan
    table = forecast_trials(
        WALK_MODEL, read_measurements(y, n=numbers), 30, np.random.default_rng(1), ahead=ahead
    )
    expected = stats.norm(*(moment[-30:] for moment in run_kalman_filter(y, numbers=numbers, ahead=ahead)))
    assert table["trial"].tolist() == list(numbers[-30:])
    # 500 draws start the filter, and 4,096 outcomes give the quantiles.
    np.testing.assert_allclose(table["log_density"], expected.logpdf(y[-30:]), atol=0.08)
    np.testing.assert_allclose(table["pit"], expected.cdf(y[-30:]), atol=0.04)
    for name, level in {"y_median": 0.5, "y_q05": 0.05, "y_q95": 0.95}.items():
        np.testing.assert_allclose(table[name], expected.ppf(level), atol=0.14)


def test_unknown_step_size_matches_quadrature():
    y = sample_walk(120, 2)
    steps = np.linspace(0.005, 1.2, 240)
    model = WALK_MODEL.replace(mean=tw.RandomWalk(tw.HalfNormal(0.3), start=tw.Normal(0, 1)))
    terms = np.array([stats.norm(*run_kalman_filter(y, step)).logpdf(y) for step in steps])
    evidences = special.logsumexp(terms.cumsum(axis=1) - steps[:, None] ** 2 / (2 * 0.3**2), axis=0)
    table = forecast_trials(model, read_measurements(y), 100, np.random.default_rng(1))
    np.testing.assert_allclose(table["log_density"], np.diff(evidences)[-100:], atol=0.1)
    assert table["log_density"].sum() == pytest.approx(evidences[-1] - evidences[19], abs=0.3)


def test_shift_in_the_mean_triggers_a_refit(caplog):
    caplog.set_level("INFO", "trialwise.analysis.forecast")
    y = np.random.default_rng(0).normal(np.repeat([0.0, 2.5], [30, 70]), NOISE_SD)
    model = tw.Model(tw.Gaussian(), mean=tw.Normal(0, 1), sd=NOISE_SD)
    table = forecast_trials(model, read_measurements(y), 80, np.random.default_rng(1))
    expected = stats.norm(*run_kalman_filter(y, step=0)).logpdf(y)[-80:]
    np.testing.assert_allclose(table["log_density"], expected, atol=0.1)
    assert any(message.startswith("Refitting to ") for message in caplog.messages)


def test_outlier_beyond_all_particles_has_the_exact_density():
    y = sample_walk(50)
    y[45] += 8
    table = forecast_trials(WALK_MODEL, read_measurements(y), 10, np.random.default_rng(1))
    expected = stats.norm(*run_kalman_filter(y)).logpdf(y)[-10:]
    assert expected.min() < -50
    np.testing.assert_allclose(table["log_density"], expected, atol=0.5)


@pytest.mark.parametrize(
    ("descriptions", "ahead"),
    [
        ({"drift": tw.Regression("x") + tw.RandomWalk(0.05)}, 1),
        ({"drift": tw.Regression("scale(x)"), "threshold": tw.By("kind")}, 3),
        ({"drift": tw.HiddenStates(2, "x", 0.1, 0.1, 1.0, -1.0).values(0.5, 3.0)}, 1),
    ],
)
def test_the_last_trial_changes_no_earlier_forecast(descriptions, ahead):
    model = tw.Model(tw.Diffusion(), **{"threshold": 1.5, "nondecision": 0.25, **descriptions})
    table = tw.simulate(tw.Model(tw.Diffusion(), drift=1.5, threshold=1.5, nondecision=0.3), 1, 60, seed=1)
    table = table.assign(x=np.random.default_rng(0).uniform(2, 3, 60), kind=["a", "b"] * 30)
    changed = table.copy()
    changed.loc[59, ["rt", "correct", "x"]] = [0.01 if table["rt"][59] > table["rt"].median() else 9, 0, -1.0]
    first, second = (
        forecast_trials(model, tw.read(variant), 6, np.random.default_rng(1), ahead=ahead)
        for variant in (table, changed)
    )
    pd.testing.assert_frame_equal(first[:-1], second[:-1], check_exact=True)
    assert first["log_density"][5] != second["log_density"][5]
    assert first[["log_density", "rt_median", "p_correct"]].notna().all(axis=None)


def test_forecast_is_independent_of_the_trials_outcome():
    y = sample_walk(40)
    first, second = (
        forecast_trials(WALK_MODEL, read_measurements(np.append(y, last)), 3, np.random.default_rng(1))
        for last in (-1, 1)
    )
    pd.testing.assert_frame_equal(
        first[["y_median", "y_q05"]], second[["y_median", "y_q05"]], check_exact=True
    )


def read_bandit_trials(rewards=("good", "bad")):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"subject": "s", "rt": rng.uniform(0.5, 1, 40), "correct": rng.integers(2, size=40)})
    return tw.read(table.assign(good=rng.normal(1, 1, 40), bad=rng.normal(0, 1, 40)), reward=rewards)


def build_learning_model(rate):
    drift = tw.ScaledValue(tw.DeltaRule(rate=rate, initial=0.0), gain=2.0)
    return tw.Model(tw.Diffusion(signed=False), drift=drift, threshold=1.5, nondecision=0.3)


def test_fixed_learner_forecast_equals_the_likelihood():
    trials = read_bandit_trials()
    bound = bind_model(build_learning_model(0.3), trials, 0.7)
    assert not bound.priors
    table = forecast_trials(build_learning_model(0.3), trials, 12, np.random.default_rng(1), time_scale=0.7)
    np.testing.assert_allclose(
        table["log_density"], bound.log_likelihood(bound.compute_statics(np.zeros((1, 0))))[0, -12:]
    )


@dataclass(frozen=True)
class LastResponseLearner(tw.Learner):
    def settings(self, trials):
        return {}

    def outputs(self, trials):
        return ("last",)

    def start(self, columns, settings):
        return np.zeros((1, 1))

    def predict(self, state, trial, settings):
        return {"last": state[:, 0]}

    def update(self, state, trial, settings):
        return np.nan_to_num(2 * trial["response"][:, None] - 1), {}


def test_multistep_forecast_ignores_intermediate_responses():
    trials = read_bandit_trials()
    model = build_learning_model(0.3).replace(drift=LastResponseLearner())
    flipped = replace(
        trials,
        frame=trials.frame.assign(
            correct=np.where(trials["trial"] == 39, 1 - trials["correct"], trials["correct"])
        ),
    )
    for ahead, is_equal in (1, False), (2, True):
        first, second = (
            forecast_trials(model, variant, 3, np.random.default_rng(1), ahead=ahead)
            for variant in (trials, flipped)
        )
        assert (first["log_density"][2] == second["log_density"][2]) == is_equal


def test_particles_from_a_prefix_continue_a_learner_with_a_random_rate():
    rate = tw.RandomWalk(0.1, start=tw.Uniform(0.1, 0.6), bounds=(0.01, 0.99))
    bound = bind_model(build_learning_model(rate), read_bandit_trials(), 0.7)
    rng = np.random.default_rng(0)
    simulated = simulation.simulate_from_prior(bound, rng, 5)
    paths = simulated.latent_paths
    stepper = TrialStepper(bound, list(bound.learners.values()))
    prefix = Latents(simulated.statics, {name: path[:, :20] for name, path in paths.items()})
    particles = WeightedParticles.from_posterior(stepper, prefix, np.ones(5), 20)
    state = particles.state
    for index in range(20, 40):
        state = stepper.predict(state, rng, {name: path[:, index] for name, path in paths.items()})
        particles = WeightedParticles(state, particles.weights).condition_on_trial(stepper)[0]
        state = stepper.update(state)
    expected = bound.log_likelihood(simulated.statics, paths)[:, 20:].sum(axis=1)
    np.testing.assert_allclose(particles.weights, special.softmax(expected), rtol=1e-6)


@dataclass(frozen=True)
class ColumnMeanTerm(Term):
    def bind(self, scope):
        return DataNode(np.full(1, scope.trials.table["x"].mean()))


@pytest.mark.parametrize(
    ("mean", "count", "ahead", "message"),
    [
        (0.0, 500, 1, "has 40 trials, too few to forecast the last 500.*at most 30"),
        (0.0, 5, 99, "fewer steps ahead"),
        (tw.By("half"), 20, 1, r"Only the trials to be forecast have mean\[b\]"),
        (tw.Regression("lag(x, fill=0)"), 5, 2, "only one step ahead"),
        (ColumnMeanTerm(), 5, 1, "depends on later ones"),
    ],
)
def test_unsupported_forecasts_raise_input_error(mean, count, ahead, message):
    trials = read_measurements(sample_walk(40), half=np.repeat(["a", "b"], 20), x=sample_walk(40, 1))
    with pytest.raises(tw.InputError, match=message):
        forecast_trials(
            tw.Model(tw.Gaussian(), mean=mean), trials, count, np.random.default_rng(0), ahead=ahead
        )


def test_scores_and_pit_histogram_match_hand_computed_values():
    pit = np.append((np.arange(100) + 0.5) / 100, np.nan)
    calibrated = pd.DataFrame({"subject": "a", "model": "right", "log_density": pit * 0 - 1, "pit": pit})
    table = pd.concat(
        [calibrated, calibrated.assign(model="vague", log_density=-1.5 + pit * 0, pit=0.41 + pit / 6)]
    )
    subject_scores = forecast_scores.compute_subject_scores(table)
    assert subject_scores[["trials", "coverage_50", "coverage_90"]].to_numpy().tolist() == [
        [100, 0.5, 0.9],
        [100, 1, 1],
    ]
    assert forecast_scores.compute_group_scores(subject_scores)["behind_best"].tolist() == [0, 0.5]
    histogram = forecast_scores.compute_pit_histogram(table).query("model == 'right'")
    assert (histogram["count"] == 10).all()
    assert (histogram["q05"][0], histogram["q95"][0]) == stats.binom.interval(0.9, 100, 0.1)
