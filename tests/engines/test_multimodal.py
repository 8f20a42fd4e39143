"""Posteriors with several modes: every seed must find the mass, in every exact engine."""

from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import trialwise as tw
from trialwise.dynamics.core.design_state import DesignState
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model


def assert_log_evidence(trials, name, model, seed, expected, max_error, **options):
    """`expected` is known to 0.05."""
    study = tw.fit(trials, {name: model}, seed=seed, progress=False, **options)
    fit = study[trials.subjects[0], name]
    assert fit.error < max_error
    assert fit.log_evidence == pytest.approx(expected, abs=3 * fit.error + 0.05)
    return fit


@pytest.mark.parametrize("seed", range(3))
def test_states_that_alternate_on_every_trial(seed):
    trials = tw.read(Path(__file__).parent / "inputs" / "alternating.csv")
    assert_log_evidence(trials, "two-state", "two-state", seed, -71.9, 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_fastest_trials_that_become_lapses_in_real_data(shared, seed):
    columns = {"subject": "subjects", "correct": "S == R", "where": "subjects == 'kd6t'"}
    trials = tw.read(shared / "data" / "forstmann.rda", **columns)
    model = tw.with_formulas(tw.preset("stationary"), ["drift ~ E", "threshold ~ E"])
    fit = tw.fit(trials, {"no_t": model}, seed=seed, progress=False)["kd6t", "no_t"]
    assert fit.posterior.statics["nondecision"].mean() == pytest.approx(0.296, abs=0.005)
    # The reference evidence is for the factor prior of format 1, which is not exchangeable.
    bound = bind_model(model.with_design_state(DesignState(version=1)), trials)
    posterior = run_inference(bound, InferenceOptions(), np.random.default_rng(seed))
    assert posterior.error < 0.05
    assert posterior.log_evidence == pytest.approx(89.1, abs=3 * posterior.error + 0.05)


@pytest.mark.parametrize("seed", range(3))
def test_practice_curves_that_can_swap_roles(shared, seed):
    trials = tw.read(shared / "data" / "cavanagh.csv", where="subj_idx == 3")
    statics = assert_log_evidence(trials, "m", "trend", seed, -446.95, 0.15).posterior.statics
    assert statics["threshold.initial"].mean() > statics["threshold.asymptote"].mean()


@pytest.mark.parametrize(
    ("engine", "seed"), [("grid", 0), ("grid", 1), pytest.param("particle", 0, marks=pytest.mark.slow)]
)
def test_drift_that_jumps_either_rarely_or_often(shared, engine, seed):
    path = shared / "data" / "phase_transition" / "dutilh_2010_subject_C.csv"
    trials = tw.read(path, correct="accumulator == 1")
    fit = assert_log_evidence(trials, "regime", "regime", seed, 6.27, 0.3, engine=engine)
    jump = fit.posterior.statics["drift.jump"]
    assert min(np.mean(jump < 0.03), np.mean(jump > 0.1)) > 0.2


def simulate_fast_cluster(seed, count):
    """Trials with a cluster of responses that either set the non-decision time or are lapses."""
    values = {"drift": 2.0, "threshold": 1.0, "nondecision": 0.35, "lapse": 0.0}
    table = tw.simulate("stationary", trials=150, values=values, seed=seed)[["rt", "correct"]]
    table.loc[: count - 1, "rt"] = np.random.default_rng(seed).uniform(0.31, 0.33, count)
    return tw.read(table.sample(frac=1, random_state=seed))


@pytest.mark.parametrize(("seed", "count"), [(0, 3), (1, 5), (2, 7), (3, 9)])
@pytest.mark.parametrize("engine", ["laplace", "grid", "particle"])
def test_nondecision_modes_against_quadrature(engine, seed, count):
    trials = simulate_fast_cluster(seed, count)
    constant = tw.Model(tw.Diffusion(), drift=2.0, threshold=1.0)
    scores, step = np.linspace(-4, 4, 8001, retstep=True)
    bound = bind_model(constant, trials)
    log_likelihood = bound.log_likelihood(bound.compute_statics(scores[:, None])).sum(axis=1)
    expected = special.logsumexp(log_likelihood + stats.norm.logpdf(scores), b=step)
    # A path that barely moves leaves the evidence as it is, and calls for the other engines.
    path = tw.RandomWalk(1e-6, start=2.0, bounds=(1.99, 2.01))
    model = constant if engine == "laplace" else constant.replace(drift=path)
    assert_log_evidence(trials, "model", model, seed, expected, 0.25, engine=engine, draws=50)
