import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model

TRIAL_COUNT = 30
SD = 0.5
KIND = np.array(list("aabab" * 6))
Y = np.random.default_rng(0).normal(np.where(KIND == "a", -0.5, 1.0), SD)
TABLE = pd.DataFrame({"y": Y, "kind": KIND, "x": np.sin(np.arange(TRIAL_COUNT)), "day": [1] * 13 + [2] * 17})
START = tw.Normal(0, 1)


def bind_gaussian(mean, table=TABLE, sd=SD, **options):
    return bind_model(tw.Model(tw.Gaussian("y"), mean=mean, sd=sd), tw.read(table, **options))


def run_fit(model, engine="auto"):
    return run_inference(model, InferenceOptions(accuracy=0.05), np.random.default_rng(0), engine)


def assert_gaussian(posterior, covariance):
    """The evidence and the path, against the closed form for a normal prior about 0."""
    total = covariance + SD**2 * np.eye(TRIAL_COUNT)
    exact = stats.multivariate_normal(cov=total).logpdf(Y)
    # The Gaussian engine's means come from draws, with a Monte Carlo SD of up to 0.018.
    tolerance = 0.08 if posterior.engine == "gaussian" else 0.02
    assert posterior.error < 0.1
    assert posterior.log_evidence == pytest.approx(exact, abs=3 * posterior.error + 0.01)
    np.testing.assert_allclose(
        posterior.trajectories["mean"].mean, covariance @ np.linalg.solve(total, Y), atol=tolerance
    )


def build_match_matrix(labels):
    return np.equal.outer(labels, labels) * 1.0


def test_constants_by_level_match_closed_form():
    posterior = run_fit(bind_gaussian(tw.By("kind", START)))
    assert_gaussian(posterior, build_match_matrix(KIND))
    assert {"mean[a]", "mean[b]"} <= posterior.trajectories.keys()


@pytest.mark.parametrize("engine", ["grid", "gaussian"])
@pytest.mark.parametrize("moves", ["always", "own"])
def test_paths_by_level_match_closed_form(moves, engine):
    steps = np.arange(TRIAL_COUNT)
    if moves == "own":
        steps = np.array([(KIND[1 : t + 1] == KIND[t]).sum() for t in steps])
    posterior = run_fit(bind_gaussian(tw.By("kind", tw.RandomWalk(0.3, start=START), moves=moves)), engine)
    assert_gaussian(posterior, build_match_matrix(KIND) * (1 + 0.09 * np.minimum.outer(steps, steps)))


def test_regression_plus_path_matches_closed_form():
    t = np.arange(TRIAL_COUNT)
    x = TABLE["x"].to_numpy()
    posterior = run_fit(
        bind_gaussian(tw.Regression("x", priors={"x": START}) + tw.RandomWalk(0.3, start=START))
    )
    assert_gaussian(posterior, np.outer(x, x) + 1 + 0.09 * np.minimum.outer(t, t))


def test_missing_covariate_on_unscored_trial_leaves_evidence_unchanged():
    mean = tw.Regression("x", priors={"x": 0.4}) + tw.RandomWalk(0.3, start=START)
    table = TABLE.assign(skip=np.arange(TRIAL_COUNT) == 7)
    complete, incomplete = (
        run_fit(bind_gaussian(mean, t, ignore="skip"))
        for t in (table, table.assign(x=table["x"].mask(table["skip"])))
    )
    assert incomplete.log_evidence == pytest.approx(complete.log_evidence)
    np.testing.assert_array_equal(np.isnan(incomplete.trajectories["mean"].mean), table["skip"])


def test_levels_share_transition_settings_by_default():
    assert list(bind_gaussian(tw.By("kind", tw.RandomWalk())).priors) == ["mean.sigma"]
    assert list(bind_gaussian(tw.By("kind", tw.RandomWalk(), share=False)).priors) == [
        "mean[a].sigma",
        "mean[b].sigma",
    ]
    assert list(bind_gaussian(tw.By("kind") + tw.RandomWalk()).priors) == ["mean[b]", "mean.sigma"]
    assert list(bind_gaussian(tw.By("day", {1: 0.5, 2: START, 3: START})).priors) == ["mean[2]"]


@pytest.mark.parametrize(
    ("by", "bins"),
    [
        (8, [0] * 8 + [1] * 5 + [2] * 8 + [3] * 8 + [4]),
        ("kind", np.cumsum(np.append(0, KIND[1:] != KIND[:-1]))),
    ],
)
def test_binned_path_matches_closed_form(by, bins):
    bins = bins + 100 * TABLE["day"].to_numpy()
    assert_gaussian(
        run_fit(bind_gaussian(tw.Binned(by, start=START), session="day")), build_match_matrix(bins)
    )


def test_mean_reverting_path_matches_closed_form():
    t = np.arange(TRIAL_COUNT)
    stationary = tw.Normal(0, 0.4 / np.sqrt(1 - 0.7**2))
    posterior = run_fit(bind_gaussian(tw.MeanReverting(0.4, 0.3, 0.0, start=stationary)))
    assert_gaussian(posterior, stationary.sd**2 * 0.7 ** np.abs(np.subtract.outer(t, t)))


@given(st.floats(1e-4, 0.02), st.floats(0, 1))
def test_narrow_reverting_step_preserves_mean(sigma, reversion):
    nodes = Nodes(np.linspace(-2, 2, 41), np.full(41, 0.1))
    matrix = tw.MeanReverting().matrix(nodes, {"sigma": sigma, "reversion": reversion, "mean": 0.33}, None)
    expected = nodes.values + reversion * (0.33 - nodes.values)
    np.testing.assert_allclose((matrix @ nodes.values)[2:-2], expected[2:-2], atol=0.003)


def enumerate_states(y, x, trial_numbers, new_session, means, sds):
    """Every sequence of two states and its joint log probability, at up=0.2, down=0.3 and slopes 1 and -2."""
    sequences = np.array(list(itertools.product((0, 1), repeat=len(y))))
    total = np.log(0.5) + stats.norm.logpdf(y, means[sequences], sds[sequences]).sum(axis=1)
    for t in range(1, len(y)):
        up, down = special.expit(special.logit([0.2, 0.3]) + np.array([1, -2]) * (x[t] - x.mean()))
        matrix = np.linalg.matrix_power(
            [[1 - up, up], [down, 1 - down]], trial_numbers[t] - trial_numbers[t - 1]
        )
        matrix = 0.5 * matrix + 0.25 if t == new_session else matrix
        total += np.log(matrix[sequences[:, t - 1], sequences[:, t]])
    return sequences, total


def test_hidden_states_match_enumeration():
    table = TABLE.iloc[9:18].assign(n=[1, 2, 5, 6, 7, 8, 9, 10, 11])
    states = tw.HiddenStates(2, "x", up=0.2, down=0.3, up_slope=1.0, down_slope=-2.0)
    model = bind_gaussian(
        states.values(-0.5, START), table, states.values(0.4, 0.8), session="day", trial="n"
    )
    y, x, trial_numbers = table["y"].to_numpy(), table["x"].to_numpy(), model.trials["trial"]
    z, weights = special.roots_hermitenorm(40)
    joint = [
        enumerate_states(y, x, trial_numbers, 4, np.array([-0.5, mean]), np.array([0.4, 0.8])) for mean in z
    ]
    totals = np.array([total for _, total in joint])
    np.testing.assert_allclose(
        HiddenMarkovLikelihood(model).compute_pointwise_log_likelihood(z[:, None]).sum(axis=1),
        special.logsumexp(totals, axis=1),
        rtol=1e-6,
    )
    mass = weights @ np.exp(totals) / weights.sum()
    posterior = run_fit(model)
    assert posterior.error < 0.05
    assert posterior.log_evidence == pytest.approx(np.log(mass.sum()), abs=3 * posterior.error + 0.005)
    np.testing.assert_allclose(
        posterior.trajectories["state[1]"].mean, mass @ joint[0][0] / mass.sum(), atol=0.01
    )


@given(st.lists(st.floats(-4, 4), min_size=10, max_size=10))
def test_first_switching_parameter_is_ordered(scores):
    states = tw.HiddenStates(4)
    model = bind_gaussian(states, sd=states)
    latents = Latents(model.compute_statics(np.array([scores])), {"state": np.arange(4.0)[:, None]})
    assert (np.diff(model.evaluate_parameters(latents)["mean"].ravel()) >= 0).all()
    assert list(model.latent_paths) == ["state"]


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda: tw.By("knid"), "no column 'knid'"),
        (lambda: tw.By("incomplete"), "trial 3: 'incomplete' is missing"),
        (lambda: tw.By("kind", {"a": 1.0}), "also saw 'b'"),
        (lambda: tw.By("kind", 99.0), "from -10 to 10"),
        (lambda: tw.Binned(0), "`by` must be a positive integer"),
        (lambda: tw.HiddenStates(1), "2 to 8 states"),
        (lambda: tw.HiddenStates(2, "kind"), "needs a finite number"),
        (lambda: tw.HiddenStates(2, "day > 0"), "never varies"),
        (lambda: tw.HiddenStates(3).values(1.0, 2.0), "each of the 3 states"),
        (lambda: tw.HiddenStates(2) + tw.HiddenStates(3), "Two different paths"),
        (lambda: tw.Practice(counter="x"), "counts from 1"),
    ],
)
def test_invalid_description_raises_input_error(mean, message):
    with pytest.raises(tw.InputError, match=message):
        bind_gaussian(mean(), TABLE.assign(incomplete=TABLE["kind"].mask(np.arange(TRIAL_COUNT) == 2)))


@pytest.mark.slow
def test_hidden_state_evidence_agrees_across_seeds(shared):
    trials = tw.read(shared / "data/phase_transition/dutilh_2010_subject_B.csv", correct="accumulator == 1")
    model = bind_model(tw.with_formulas(tw.preset("two-state"), "state ~ pacc"), trials)
    log_evidences = [
        run_inference(model, InferenceOptions(draws=0), np.random.default_rng(seed)).log_evidence
        for seed in range(4)
    ]
    assert np.ptp(log_evidences) < 0.25
