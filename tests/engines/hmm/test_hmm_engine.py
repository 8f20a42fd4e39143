"""Evidence, labels and flags of exchangeable hidden states."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import trialwise as tw
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.inference.target import Target
from trialwise.models.binding import bind_model

# (intercept, slope): two biased states, which only their intercepts order, and an engaged one.
WEIGHTS = np.array([[-2.5, 0.5], [2.5, 0.5], [0.0, 4.0]])


def simulate_choices(seed, count, weights=WEIGHTS):
    """Return trials in sessions of 200, and their states."""
    rng = np.random.default_rng(seed)
    states = np.cumsum((rng.random(count) < 0.03) * rng.integers(1, len(weights), count)) % len(weights)
    x = rng.standard_normal(count)
    choice = rng.random(count) < special.expit(weights[states, 0] + weights[states, 1] * x)
    table = pd.DataFrame({"x": x, "choice": choice.astype(int), "session": np.arange(count) // 200})
    return table, states


def bind_switching(table, states, formula="x"):
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression(formula, coefficients=states))
    return bind_model(model, tw.read(table, choice="choice", session="session"))


def run_fit(bound, seed=0, draws=0, accuracy=0.2):
    return run_inference(bound, InferenceOptions(accuracy, draws), np.random.default_rng(seed))


@pytest.mark.parametrize(
    ("states", "copy_count"),
    [
        (tw.HiddenStates(2), 2),
        (tw.HiddenStates(4, concentration=2), 24),
        (tw.HiddenStates(3).values(tw.Normal(-1, 2), tw.Normal(0, 2), tw.Normal(1, 2)), 1),
    ],
)
def test_evidence_of_overlapping_copies_matches_sampling_from_the_prior(states, copy_count):
    bound = bind_switching(simulate_choices(1, 14)[0], states)
    target = Target.from_bound_model(bound, HiddenMarkovLikelihood(bound).compute_pointwise_log_likelihood)
    scores = np.random.default_rng(0).standard_normal((30_000, target.dimension))
    likelihoods = np.exp(target.compute_terms(scores).sum(axis=1))
    reference_error = likelihoods.std() / likelihoods.mean() / np.sqrt(len(scores))
    posterior = run_fit(bound)
    assert (posterior.engine, posterior.diagnostics["label_permutations"]) == ("hmm", copy_count)
    assert max(posterior.error, reference_error) < 0.1
    tolerance = 4 * np.hypot(posterior.error, reference_error) + 0.02
    assert posterior.log_evidence == pytest.approx(np.log(likelihoods.mean()), abs=tolerance)


def test_evidence_of_separate_copies_matches_quadrature():
    table, _ = simulate_choices(2, 200, np.array([[-2.0, 0], [2.0, 0]]))
    bound = bind_switching(table, tw.HiddenStates(2, leave=0.03), "1")
    target = Target.from_bound_model(bound, HiddenMarkovLikelihood(bound).compute_pointwise_log_likelihood)
    axis, spacing = np.linspace(-2, 2, 81, retstep=True)
    values = target.compute_log_posterior(np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2))
    posterior = run_fit(bound)
    assert posterior.error < 0.05
    assert posterior.log_evidence == pytest.approx(
        special.logsumexp(values, b=spacing**2 / (2 * np.pi)), abs=0.1
    )


def test_states_have_the_documented_order_for_every_seed_and_subject():
    for seed in range(2):
        table, states = simulate_choices(seed, 1000)
        posterior = run_fit(bind_switching(table, tw.HiddenStates(3)), seed, draws=100)
        names = [[f"log_odds[state {k}].{column}" for column in ("Intercept", "x")] for k in range(3)]
        means = [[posterior.sample.weights @ posterior.sample.values[name] for name in row] for row in names]
        np.testing.assert_allclose(means, WEIGHTS, atol=1.2)
        probabilities = np.array([posterior.trajectories[f"state[{k}]"].mean for k in range(3)])
        assert np.mean(probabilities.argmax(axis=0) == states) > 0.85
        assert np.corrcoef(posterior.trajectories["log_odds.x"].mean, WEIGHTS[states, 1])[0, 1] > 0.75
        np.testing.assert_allclose(np.diag(posterior.diagnostics["transition_matrix"]), 0.97, atol=0.05)
        assert "surplus-states" not in [flag.name for flag in posterior.flags]


@pytest.mark.parametrize("case", ["one state", "sessions of one trial", "separable", "one response"])
def test_uninformative_data_give_a_finite_flagged_result(case):
    table, _ = simulate_choices(3, 150, np.array([[0.0, 2.0], [0.0, 2.0]]))
    table = {
        "one state": table,
        "sessions of one trial": table.assign(session=np.arange(150)),
        "separable": table.assign(choice=(table["x"] > 0).astype(int)),
        "one response": table.assign(choice=(np.arange(150) == 0).astype(int)),
    }[case]
    posterior = run_fit(bind_switching(table, tw.HiddenStates(2)), draws=20, accuracy=1)
    assert np.isfinite([posterior.log_evidence, posterior.error]).all()
    assert all(np.isfinite(trajectory.mean).all() for trajectory in posterior.trajectories.values())
    assert "surplus-states" in [flag.name for flag in posterior.flags]


@pytest.mark.slow
def test_evidence_selects_the_true_number_of_states():
    selected = []
    for seed in range(10):
        table, _ = simulate_choices(100 + seed, 1000)
        fits = {count: run_fit(bind_switching(table, tw.HiddenStates(count)), seed) for count in (2, 3, 4)}
        selected.append(max(fits, key=lambda count, fits=fits: fits[count].log_evidence))
    assert selected.count(3) >= 8


@pytest.mark.slow
def test_evidence_and_labels_of_a_mouse_agree_across_seeds(shared):
    table = pd.read_csv(shared / "data/mice.csv").query("mouse == 2")
    bound = bind_switching(table, tw.HiddenStates(3), " + ".join(table.columns[3:]))
    posteriors = [run_fit(bound, seed) for seed in range(3)]
    assert max(posterior.error for posterior in posteriors) < 0.15
    assert np.ptp([posterior.log_evidence for posterior in posteriors]) < 0.3
    matrices = [posterior.diagnostics["transition_matrix"] for posterior in posteriors]
    assert np.ptp(matrices, axis=0).max() < 0.02
