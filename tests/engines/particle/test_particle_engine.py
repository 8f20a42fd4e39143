"""The particle engine, against Gaussian processes, plain Monte Carlo and the grid."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import trialwise as tw
from trialwise.dynamics.core.expressions import TrialExpression
from trialwise.dynamics.core.terms import Term
from trialwise.engines.options import InferenceOptions
from trialwise.engines.particle import engine
from trialwise.engines.particle.filtering import ParticleFilter
from trialwise.engines.registry import get_exact_engine, run_inference
from trialwise.errors import FitError, InputError
from trialwise.models.binding import bind_model

WIDE_SPACE = {"start": tw.Normal(0, 1), "bounds": (-8, 8)}


@pytest.fixture(autouse=True)
def lower_min_particle_steps(monkeypatch):
    monkeypatch.setattr(engine, "MIN_PARTICLE_STEPS", 1e6)


def fit_model(model, trials, engine="particle", seed=0, **options):
    return run_inference(
        bind_model(model, trials), InferenceOptions(**options), np.random.default_rng(seed), engine
    )


def compute_walk_covariance(count, sigma):
    return 1 + sigma**2 * np.minimum.outer(np.arange(count), np.arange(count))


def condition_process(prior, y, observed):
    """The mean and covariance of a Gaussian process, given the `observed` values with noise of SD 0.5."""
    gain = np.linalg.solve(
        prior[np.ix_(observed, observed)] + 0.25 * np.eye(observed.sum()), prior[observed]
    ).T
    return gain @ y[observed], prior - gain @ prior[observed]


def compute_log_evidence(prior, y):
    observed = ~np.isnan(y)
    return stats.multivariate_normal(
        cov=prior[np.ix_(observed, observed)] + 0.25 * np.eye(observed.sum())
    ).logpdf(y[observed])


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def build_condition_case(sigma, count=50, common=False):
    """A path for each of four conditions and, if `common`, a nearly collinear shared path."""
    condition = np.random.default_rng(1).integers(4, size=count)

    def compute_covariance(sigma):
        separate = compute_walk_covariance(count, sigma) * (condition == condition[:, None])
        return separate + compute_walk_covariance(count, 0.1) if common else separate

    y = np.random.default_rng(2).multivariate_normal(
        np.zeros(count), compute_covariance(0.2) + 0.25 * np.eye(count)
    )
    y[[5, 6, 40]] = np.nan
    mean = tw.By("c", tw.RandomWalk(sigma, **WIDE_SPACE))
    if common:
        mean += tw.Shared("all", tw.RandomWalk(0.1, **WIDE_SPACE))
    return (
        tw.Model(tw.Gaussian(), mean=mean, sd=0.5),
        tw.read(pd.DataFrame({"y": y, "c": condition})),
        y,
        compute_covariance,
    )


@pytest.mark.parametrize("common", [False, True])
def test_many_paths_agree_with_the_gaussian_process(common):
    model, trials, y, compute_covariance = build_condition_case(0.2, common=common)
    result = fit_model(model, trials, accuracy=0.1, draws=1000)
    prior = compute_covariance(0.2)
    observed = ~np.isnan(y)
    assert result.engine == "particle" and result.error < 0.1
    assert result.log_evidence == pytest.approx(compute_log_evidence(prior, y), abs=3 * result.error)
    path = result.trajectories["mean"]
    mean, smoothed = condition_process(prior, y, observed)
    sd = np.sqrt(np.diag(smoothed))
    assert compute_rms((path.mean - mean) / sd) < 0.12 and compute_rms(path.sd / sd - 1) < 0.07
    # A difference between trials has the correct SD only if the draws are whole paths.
    steps = np.diff(np.eye(len(y))[trials.table["c"] == 0], axis=0)
    assert (
        compute_rms(
            (result.paths["mean"] @ steps.T).std(axis=0) / np.sqrt(np.diag(steps @ smoothed @ steps.T)) - 1
        )
        < 0.07
    )
    times = np.arange(len(y))
    for estimate, lag in ((path.filtered, 0), (path.predicted, 1)):
        posteriors = [condition_process(prior, y, observed & (times <= t - lag)) for t in times]
        means, variances = np.transpose(
            [(moments[0][t], moments[1][t, t]) for t, moments in enumerate(posteriors)]
        )
        assert compute_rms((estimate - means) / np.sqrt(variances)) < 0.1
    predictive = np.nan_to_num(stats.norm(means, np.sqrt(variances + 0.25)).logpdf(y))
    assert compute_rms(result.sample.predictive.mean(axis=0) - predictive) < 0.06


def test_jitter_keeps_filtered_means_of_slow_paths_accurate():
    rng = np.random.default_rng(7)
    times = np.arange(200)
    condition = rng.integers(6, size=200)
    y = np.linspace(-1.5, 1.5, 6)[condition] + rng.normal(0, 0.5, 200)
    model = tw.Model(tw.Gaussian(), mean=tw.By("c", tw.RandomWalk(0.002, **WIDE_SPACE)), sd=0.5)
    bound = bind_model(model, tw.read(pd.DataFrame({"y": y, "c": condition})))
    filtered = (
        ParticleFilter(bound)
        .run(np.zeros((8, 0)), 1024, rng, compute_means=True)
        .means["mean"][:, 1]
        .mean(axis=0)
    )
    prior = compute_walk_covariance(200, 0.002) * (condition == condition[:, None])
    posteriors = {t: condition_process(prior, y, times <= t) for t in times[50::5]}
    errors = [
        (filtered[t] - mean[t]) / np.sqrt(covariance[t, t]) for t, (mean, covariance) in posteriors.items()
    ]
    assert compute_rms(errors) < 1  # without jitter, about 2


def test_the_step_size_agrees_with_quadrature(caplog):
    caplog.set_level("INFO", "trialwise.engines.particle")
    model, trials, y, compute_covariance = build_condition_case(tw.HalfNormal(0.3))
    result = fit_model(model, trials, accuracy=0.1, draws=100)
    sigmas = np.arange(0.005, 0.8, 0.01)
    log_weights = [compute_log_evidence(compute_covariance(sigma), y) for sigma in sigmas] + stats.halfnorm(
        scale=0.3
    ).logpdf(sigmas)
    assert result.error < 0.15
    assert result.log_evidence == pytest.approx(
        special.logsumexp(log_weights) + np.log(0.01), abs=3 * result.error
    )
    assert any(message.startswith("Relocation 1 with") for message in caplog.messages)
    assert any(
        message.startswith(f"Using {result.diagnostics['particles']} particles")
        for message in caplog.messages
    )
    mean, sd, _ = result.sample.summarize_parameter("mean.sigma", [0.5])
    assert mean == pytest.approx(
        special.softmax(log_weights) @ sigmas, abs=3 * sd / result.diagnostics["effective_size"] ** 0.5
    )


@dataclass(frozen=True)
class SampleOnlyWalk(tw.Transition):
    limits: ClassVar = {"sigma": (0.0, np.inf)}

    sigma: object = None

    def sample(self, previous, settings, space, rng):
        return previous + settings["sigma"] * rng.standard_normal(len(previous))


def test_sample_only_transition_with_trial_gaps_matches_quadrature():
    numbers = np.delete(np.arange(60), np.s_[20:35])
    y = np.cumsum(np.random.default_rng(3).normal(0, 0.2, 60))[numbers] + np.random.default_rng(4).normal(
        0, 0.5, 45
    )
    trials = tw.read(pd.DataFrame({"y": y, "n": numbers + 1}), trial="n")
    model = tw.Model(tw.Gaussian(), mean=SampleOnlyWalk(tw.HalfNormal(0.3), **WIDE_SPACE), sd=0.5)
    result = fit_model(model, trials, accuracy=0.1)
    sigmas = np.arange(0.005, 1, 0.01)
    priors = [compute_walk_covariance(60, sigma)[np.ix_(numbers, numbers)] for sigma in sigmas]
    log_weights = [compute_log_evidence(prior, y) for prior in priors] + stats.halfnorm(scale=0.3).logpdf(
        sigmas
    )
    assert result.engine == "particle" and result.error < 0.2
    assert result.log_evidence == pytest.approx(
        special.logsumexp(log_weights) + np.log(0.01), abs=3 * result.error
    )
    mean = special.softmax(log_weights) @ [condition_process(prior, y, np.isfinite(y))[0] for prior in priors]
    assert compute_rms((result.trajectories["mean"].mean - mean) / result.trajectories["mean"].sd) < 0.15


def test_path_dependent_learner_agrees_with_prior_sampling():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame({"correct": rng.random(25) < 0.8, "rt": 0.4 + rng.gamma(2, 0.2, 25)})
    frame["reward"] = (rng.random(25) < np.where(frame["correct"], 0.8, 0.2)) * 1.0
    learner = tw.DeltaRule(rate=tw.JumpingWalk(0.1, 0.1))
    model = tw.Model(
        tw.Diffusion(), drift=tw.ScaledValue(learner), threshold=tw.RandomWalk(0.05), nondecision=0.3
    )
    trials = tw.read(frame, reward="reward")
    result = fit_model(model, trials, accuracy=0.1)
    bound = bind_model(model, trials)
    count = 100_000
    statics = bound.compute_statics(rng.standard_normal((count, len(bound.priors))))
    paths = {name: path.sample(statics, rng, count) for name, path in bound.latent_paths.items()}
    log_weights = bound.log_likelihood(statics, paths).sum(axis=1)
    weights = special.softmax(log_weights)
    error = np.hypot(result.error, np.sqrt(weights @ weights))
    assert result.engine == "particle" and error < 0.12
    assert result.log_evidence == pytest.approx(special.logsumexp(log_weights) - np.log(count), abs=3 * error)
    for name, draws in paths.items():
        path = result.trajectories[name]
        assert compute_rms((path.mean - weights @ draws) / path.sd) < 0.2
    assert 0.05 < result.trajectories["learner.rate[jump]"].mean.mean() < 0.15


def read_irregular_trials():
    """Two sessions, with an anticipation, a pause, missed trials and a sudden slowing."""
    rng = np.random.default_rng(6)
    rt = 0.3 + rng.gamma(3, np.repeat([0.05, 0.2, 0.1], 30))
    rt[[10, 50, 70, 71]] = 0.05, 2.9, np.nan, np.nan
    frame = pd.DataFrame(
        {"rt": rt, "correct": rng.random(90) < 0.85, "day": np.arange(90) // 60, "x": rng.normal(size=90)}
    )
    return tw.read(frame, session="day", deadline=3.0)


STATES = tw.HiddenStates(2, "x")


@pytest.mark.parametrize(
    "model",
    [
        tw.preset("mixture"),
        tw.Model(tw.Diffusion(), drift=tw.Binned(30), threshold=STATES.values(1.0, 2.0), nondecision=0.3),
    ],
    ids=["mixture", "bins and states"],
)
def test_evidence_and_trajectories_agree_with_the_grid(model):
    particle, grid = (fit_model(model, read_irregular_trials(), name) for name in ("particle", "grid"))
    assert max(particle.error, grid.error) < 0.3
    assert particle.log_evidence == pytest.approx(
        grid.log_evidence, abs=3 * np.hypot(particle.error, grid.error)
    )
    assert particle.trajectories.keys() == grid.trajectories.keys()
    for name, expected in grid.trajectories.items():
        # Probabilities are compared as they are, and the rest in posterior SDs.
        scale = np.sqrt(np.mean(expected.sd**2)) + 1e-6 if np.isfinite(expected.sd).all() else 0.2
        assert compute_rms(particle.trajectories[name].mean - expected.mean) < 0.25 * scale, name
        if np.isfinite(expected.filtered).all():
            assert compute_rms(particle.trajectories[name].filtered - expected.filtered) < 0.25 * scale, name


def test_evidence_without_draws_is_reproducible_and_accurate():
    model, trials, y, compute_covariance = build_condition_case(0.2)
    first, second = (fit_model(model, trials, draws=0) for _ in range(2))
    assert first.log_evidence == second.log_evidence and not first.paths
    assert first.error < 0.3
    assert first.log_evidence == pytest.approx(
        compute_log_evidence(compute_covariance(0.2), y), abs=3 * first.error
    )


def test_too_few_particles_raise_the_inaccurate_flag(monkeypatch):
    monkeypatch.setattr(engine, "MAX_PARTICLE_STEPS", 1)
    y = np.repeat([0.0, 3.0], 20)
    model = tw.Model(tw.Gaussian(), mean=SampleOnlyWalk(0.08, **WIDE_SPACE), sd=0.5)
    result = fit_model(model, tw.read(pd.DataFrame({"y": y})), draws=0)
    assert "inaccurate" in map(str, result.flags)
    assert result.error < 100  # the error must stay informative
    assert result.log_evidence == pytest.approx(
        compute_log_evidence(compute_walk_covariance(40, 0.08), y), abs=3 * result.error
    )


def test_zero_likelihood_raises_fit_error():
    trials = tw.read(pd.DataFrame({"rt": [0.5, 0.2, 0.6], "correct": [1, 1, 0]}))
    model = tw.Model(tw.Diffusion(), lapse=0, drift=SampleOnlyWalk(0.1), threshold=1.0, nondecision=0.3)
    with pytest.raises(FitError, match="impossible"):
        fit_model(model, trials)


def test_non_elementwise_term_is_unsupported():
    @dataclass(frozen=True, eq=False)
    class CumulativeSumNode(TrialExpression):
        argument: TrialExpression
        has_memory = True

        @property
        def inputs(self):
            return (self.argument,)

        def evaluate(self, latents):
            return self.argument.evaluate(latents).cumsum(axis=1)

    class Accumulated(Term):
        def bind(self, scope):
            return CumulativeSumNode(tw.RandomWalk(0.1).bind(scope))

    bound = bind_model(tw.Model(tw.Gaussian(), mean=Accumulated()), tw.read(pd.DataFrame({"y": [0.0, 1.0]})))
    with pytest.raises(InputError, match=r"TrialExpression\.combine"):
        get_exact_engine().validate_model(bound)


def compare_with_grid(shared, name, subject, as_published=False, **grid_options):
    """Particle minus grid evidence for one subject of colour.csv, and the error of that difference."""
    trials = dict(tw.read(shared / "data" / "colour.csv", subject="id").by_subject())[subject]
    model = tw.preset(name, as_published=as_published)
    particle = fit_model(model, trials, "particle", draws=0)
    grid = fit_model(model, trials, "grid", draws=0, **grid_options)
    difference = particle.log_evidence - grid.log_evidence
    error = np.hypot(particle.error, grid.error)
    print(f"{name}, subject {subject}: {difference:+.2f} ± {error:.2f}")
    return difference, error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["random-walk", "mixture", "levy", "regime"])
def test_reported_errors_cover_the_grid_difference_on_real_data(shared, name):
    for subject in ("3", "11"):
        difference, error = compare_with_grid(
            shared, name, subject, as_published=subject == "11", accuracy=0.1
        )
        assert error < 0.3
        assert abs(difference) <= 3 * error


@pytest.mark.slow
@pytest.mark.parametrize(("name", "subject"), [("regime", "6"), ("mixture", "4")])
def test_paths_that_jump_together_are_not_missed(shared, name, subject):
    difference, error = compare_with_grid(shared, name, subject)
    assert abs(difference) <= min(3 * error, 1)
