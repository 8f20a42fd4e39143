"""The forward recursion against enumeration and dynamax, and its gradient against finite differences."""

import itertools
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import trialwise as tw
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.engines.hmm.permutations import StatePermutations
from trialwise.engines.hmm.smoothing import smooth_states
from trialwise.engines.options import InferenceOptions
from trialwise.inference.importance import ImportanceSample
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.serialization import deserialize_model, serialize_model


def read_trials(count, *, has_times=False):
    """Two sessions with gaps in the trial numbers, and an unscored trial."""
    rng = np.random.default_rng(count)
    table = pd.DataFrame(rng.standard_normal((count, 2)), columns=["x", "z"]).assign(
        choice=np.arange(count) ** 2 // 3 % 2,
        n=np.cumsum(np.resize([1, 1, 3, 1, 1, 1, 2], count)),
        day=np.arange(count) >= count // 2,
        skip=np.arange(count) == 1,
    )
    if has_times:
        table["rt"] = 0.4 + rng.gamma(2, 0.15, count)
    return tw.read(table, choice="choice", trial="n", session="day", ignore="skip")


def build_switching_model(states, formula="x", **arguments):
    return tw.Model(tw.Logistic(), log_odds=tw.Regression(formula, coefficients=states), **arguments)


def compute_centred_covariates(trials):
    columns = {name: trials.table[name].to_numpy() for name in "xz"}
    return {name: values - values.mean() for name, values in columns.items()}


def compute_step_matrix(statics, covariates):
    """The documented transition matrix of three states."""
    matrix = np.empty((3, 3))
    for origin in range(3):
        first, second = (state for state in range(3) if state != origin)
        leave, fraction = statics[f"state[{origin}].leave"], statics[f"state[{origin}].to_{first}"]
        matrix[origin, [origin, first, second]] = 1 - leave, leave * fraction, leave * (1 - fraction)
        for destination, (column, value) in itertools.product((first, second), covariates.items()):
            matrix[origin, destination] *= np.exp(
                statics[f"state[{origin}].to_{destination}:{column}"] * value
            )
    return matrix / matrix.sum(axis=1, keepdims=True)


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.sampled_from([None, 0.3]))
def test_likelihood_and_states_match_enumeration(seed, session_jump):
    trials = read_trials(8)
    model = build_switching_model(tw.HiddenStates(3, "x + z", session_jump=session_jump), lapse=tw.Beta(1, 9))
    bound = bind_model(model, trials)
    scores = 0.5 * np.random.default_rng(seed).standard_normal((1, len(bound.priors)))
    statics = {name: values[0] for name, values in bound.compute_statics(scores).items()}
    centred, x = compute_centred_covariates(trials), trials.table["x"].to_numpy()
    paths = np.array(list(itertools.product(range(3), repeat=8)))
    probabilities = np.full(len(paths), 1 / 3)
    for t in range(8):
        if t:
            matrix = compute_step_matrix(statics, {name: values[t] for name, values in centred.items()})
            matrix = np.linalg.matrix_power(matrix, int(trials["trial"][t] - trials["trial"][t - 1]))
            reset = (session_jump or 1) * (t == 4)
            probabilities *= ((1 - reset) * matrix + reset / 3)[paths[:, t - 1], paths[:, t]]
        if trials["scored"][t]:
            prefixes = [f"log_odds[state {k}]" for k in range(3)]
            log_odds = np.array([statics[f"{p}.Intercept"] + statics[f"{p}.x"] * x[t] for p in prefixes])
            attentive = special.expit(log_odds if trials["choice"][t] else -log_odds)
            probabilities *= ((1 - statics["lapse"]) * attentive + statics["lapse"] / 2)[paths[:, t]]
    likelihood, expected = HiddenMarkovLikelihood(bound), np.log(probabilities.sum())
    assert likelihood.compute_pointwise_log_likelihood(scores).sum() == pytest.approx(expected, abs=1e-9)
    assert likelihood.compute_gradient(scores)[0][0] == pytest.approx(expected, abs=1e-4)
    sample = ImportanceSample(scores, np.zeros(1), np.zeros(1), np.zeros((1, 8)))
    options, weights = InferenceOptions(draws=4000), probabilities / probabilities.sum()
    latents, trajectories = smooth_states(likelihood, sample, options, np.random.default_rng(seed))
    np.testing.assert_allclose(trajectories["state"].mean, weights @ paths, atol=1e-9)
    switch_rates = (np.diff(latents.latent_paths["state"]) > 0).mean(axis=0)
    np.testing.assert_allclose(switch_rates, weights @ (np.diff(paths) > 0), atol=0.04)


def test_likelihood_matches_dynamax():
    """The expected value is from dynamax 1.0.3's LogisticRegressionHMM, in double precision."""
    table = pd.DataFrame({"x": np.sin(np.arange(500)), "choice": np.arange(500) ** 2 // 7 % 2})
    model = build_switching_model(tw.HiddenStates(3, concentration=2).values(tw.Normal(0, 2)))
    bound = bind_model(model, tw.read(table, choice="choice"))
    values = {"state[0].to_1": 0.8, "state[1].to_0": 0.25, "state[2].to_0": 0.2}
    for k, (leave, intercept, slope) in enumerate([(0.1, -1, 0.5), (0.2, 0.3, -1), (0.05, 0.8, 2)]):
        prefix = f"log_odds[state {k}]"
        values |= {f"state[{k}].leave": leave, f"{prefix}.Intercept": intercept, f"{prefix}.x": slope}
    scores = np.array([[prior.score(values[name]) for name, prior in bound.priors.items()]])
    terms = HiddenMarkovLikelihood(bound).compute_pointwise_log_likelihood(scores)
    assert terms.sum() == pytest.approx(-377.4260188304456, abs=1e-8)


@dataclass(frozen=True, eq=False)
class CorrelatedModel(BoundModel):
    """A prior that no product of marginals describes, as in a pooled refit."""

    def compute_statics(self, scores, fixed=None):
        return super().compute_statics(0.8 * scores + 0.3 * np.roll(scores, 1, axis=1), fixed)


def correlate_priors(bound):
    return CorrelatedModel(**{field.name: getattr(bound, field.name) for field in fields(BoundModel)})


STATES = tw.HiddenStates(2)
GRADIENT_MODELS = {
    "logistic": build_switching_model(tw.HiddenStates(4), "x + C(day)"),
    "covariates": build_switching_model(tw.HiddenStates(3, "x + z", session_jump=0.4), lapse=tw.Beta(1, 9)),
    "fixed leave": build_switching_model(tw.HiddenStates(3, leave=0.0), lapse=tw.Beta(1, 9)),
    "directional": tw.Model(tw.Diffusion(), drift=tw.HiddenStates(3, "z"), lapse=tw.Beta(1, 9)),
    "nonlinear": tw.Model(
        tw.Diffusion(),
        drift=tw.Regression("x", coefficients=STATES) + tw.Practice(),
        threshold=tw.Regression("z", coefficients=STATES),
    ),
}


@pytest.mark.parametrize(
    ("name", "is_correlated"), [*((name, False) for name in GRADIENT_MODELS), ("logistic", True)]
)
def test_gradient_matches_finite_differences(name, is_correlated):
    model = GRADIENT_MODELS[name]
    bound = bind_model(model, read_trials(60, has_times=model.observation.timed))
    likelihood = HiddenMarkovLikelihood(correlate_priors(bound) if is_correlated else bound)
    scores = 0.3 * np.random.default_rng(1).standard_normal((3, len(bound.priors)))
    offsets = 1e-5 * np.eye(len(bound.priors))
    for point, value, gradient in zip(scores, *likelihood.compute_gradient(scores), strict=True):
        centre, above, below = (
            likelihood.compute_pointwise_log_likelihood(points).sum(axis=1)
            for points in (point[None], point + offsets, point - offsets)
        )
        assert value == pytest.approx(centre[0], abs=1e-3)
        np.testing.assert_allclose(gradient, (above - below) / 2e-5, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("states", "expected_size"),
    [
        (tw.HiddenStates(2, "z"), 2),
        (tw.HiddenStates(3, "x + z"), 6),
        (tw.HiddenStates(5), 120),
        (tw.HiddenStates(3, up=tw.Beta(1, 9)), 2),
        (tw.HiddenStates(2, up=tw.Beta(1, 3)), 1),
        (tw.HiddenStates(4, start=0), 6),
        (tw.HiddenStates(3).values(0.0, tw.Normal(0, 1), tw.Normal(0, 1)), 2),
        (tw.HiddenStates(2).values(tw.Normal(0, 1), tw.Normal(1, 1)), 1),
    ],
)
def test_symmetries_are_the_permutations_that_the_priors_allow(states, expected_size):
    bound = bind_model(build_switching_model(states), read_trials(30))
    likelihood, rng = HiddenMarkovLikelihood(bound), np.random.default_rng(0)
    scores = rng.standard_normal((4000, len(bound.priors)))
    symmetry = StatePermutations.from_likelihood(likelihood).select_symmetries(likelihood, scores)
    assert symmetry.size == expected_size
    images = symmetry.apply_maps(scores, np.full(len(scores), symmetry.size - 1))
    np.testing.assert_allclose(np.cov(images.T), np.eye(len(bound.priors)), atol=0.1)
    assert stats.kstest(images, "norm").pvalue.min() > 1e-5


def test_correlated_prior_has_no_symmetry():
    likelihood = HiddenMarkovLikelihood(
        correlate_priors(bind_model(GRADIENT_MODELS["logistic"], read_trials(30)))
    )
    scores = np.random.default_rng(0).standard_normal((3, len(likelihood.bound.priors)))
    assert StatePermutations.from_likelihood(likelihood).select_symmetries(likelihood, scores).size == 1


def test_concentration_gives_dirichlet_rows():
    bound = bind_model(build_switching_model(tw.HiddenStates(4, concentration=2)), read_trials(30))
    path = bound.latent_paths["state"]
    statics = bound.compute_statics(np.random.default_rng(0).standard_normal((4000, len(bound.priors))))
    matrices = path.transition.compute_transition_probabilities(path.get_settings(statics))
    assert stats.kstest(matrices.reshape(-1, 16), stats.beta(2, 6).cdf).pvalue.min() > 1e-5


def test_sampled_paths_follow_the_matrices_and_restart_in_each_session():
    trials, rng = read_trials(8), np.random.default_rng(0)
    bound = bind_model(build_switching_model(tw.HiddenStates(3, "x + z", start=2)), trials)
    statics = bound.compute_statics(0.3 * rng.standard_normal((1, len(bound.priors))))
    paths = bound.latent_paths["state"].sample(statics, rng, 20_000)
    expected, scalars = np.array([0, 0, 1.0]), {name: values[0] for name, values in statics.items()}
    for t in range(1, 8):
        covariates = {name: values[t] for name, values in compute_centred_covariates(trials).items()}
        step_count = int(trials["trial"][t] - trials["trial"][t - 1])
        expected = expected @ np.linalg.matrix_power(compute_step_matrix(scalars, covariates), step_count)
        expected = np.full(3, 1 / 3) if t == 4 else expected
        np.testing.assert_allclose(
            np.bincount(paths[:, t].astype(int), minlength=3) / 20_000, expected, atol=0.015
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 7}, "at most 6 states"),
        ({"concentration": 0}, "`concentration` must be a number above 0"),
        ({"leave": 0.1, "up": 0.2}, "either `leave`"),
        ({"leave": 1.5}, "from 0 to 1"),
        ({"column": "x + skip * 0"}, "never varies"),
    ],
)
def test_invalid_chain_raises_input_error(arguments, message):
    with pytest.raises(tw.InputError, match=message):
        bind_model(build_switching_model(tw.HiddenStates(**arguments)), read_trials(30))


def test_stored_chain_without_free_matrix_fields_equals_the_default():
    stored = serialize_model(tw.HiddenStates(session_jump=0.5))
    assert deserialize_model(stored).session_jump == 0.5
    del stored["fields"]["leave"], stored["fields"]["concentration"]
    assert deserialize_model(stored) == tw.HiddenStates()
