"""Regression coefficients that follow paths or hidden states."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model
from trialwise.models.serialization import deserialize_model, serialize_model
from trialwise.models.simulation import simulate_from_prior
from trialwise.storage import draw_encoding

TRIAL_COUNT = 60
WALK = tw.RandomWalk()


def build_frame(labels="abc", unit=1.0):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "kind": np.array(list(labels))[rng.choice(3, TRIAL_COUNT)],
            "side": np.array(list(labels))[rng.choice(2, TRIAL_COUNT)],
            "flag": rng.integers(2, size=TRIAL_COUNT),
            "x": unit * rng.normal(5, 1, TRIAL_COUNT),
            "z": rng.standard_normal(TRIAL_COUNT),
            "choice": rng.integers(2, size=TRIAL_COUNT),
            "y": rng.standard_normal(TRIAL_COUNT),
        }
    )


def bind_log_odds(term, frame=None):
    trials = tw.read(build_frame() if frame is None else frame, choice="choice")
    return bind_model(tw.Model(tw.Logistic(), log_odds=term), trials)


def compute_prior_covariances(bound):
    """The covariances between trials of the log odds that the first values, and the median steps, cause."""
    dimension = len(bound.priors)
    scores = np.vstack([np.zeros(dimension), np.eye(dimension)])
    zero_paths = dict.fromkeys(bound.latent_paths, np.zeros((1, TRIAL_COUNT)))
    values = bound.evaluate_parameters(Latents(bound.compute_statics(scores), zero_paths))["log_odds"]
    start_rows, step_rows = list(values[1:] - values[0]), [np.zeros(TRIAL_COUNT)]
    statics = bound.compute_statics(scores[:1])
    for name, path in bound.latent_paths.items():
        unit_paths = zero_paths | {name: np.ones((1, TRIAL_COUNT))}
        column = bound.evaluate_parameters(Latents(statics, unit_paths))["log_odds"][0] - values[0]
        start_rows.append(column * np.ptp(path.space.start.from_score(np.array([0.0, 1.0]))))
        step_rows.append(column * statics[path.settings["sigma"]])
    return [np.transpose(rows) @ rows for rows in (start_rows, step_rows)]


@pytest.mark.parametrize(
    "coefficients",
    [
        WALK,
        tw.MeanReverting(),
        tw.RandomWalk(start=tw.Normal(0, 16)),
        tw.HiddenStates(3),
        {"Intercept": tw.JumpingWalk()},
        {"x": WALK, "flag": 0.5},
        {"Intercept": tw.HiddenStates(2), "x": WALK, "flag": tw.Normal(1, 2)},
        {"x": tw.Normal() + tw.Normal() * tw.Shared("gain", WALK), "flag": tw.Practice()},
    ],
)
def test_reported_coefficients_times_raw_columns_give_the_predictor(coefficients):
    bound = bind_log_odds(tw.Regression("x + flag", coefficients=coefficients))
    simulated = simulate_from_prior(bound, np.random.default_rng(0), 3)
    latents = Latents(simulated.statics, simulated.latent_paths)
    columns = build_frame().assign(Intercept=1)
    expected = sum(
        bound.components[f"log_odds.{name}"].evaluate(latents) * columns[name].to_numpy()
        for name in ("Intercept", "x", "flag")
    )
    assert simulated.parameters["log_odds"] == pytest.approx(expected)
    assert deserialize_model(serialize_model(bound.model)) == bound.model


def test_each_walk_has_its_own_sigma_and_one_chain_switches_all_coefficients():
    drifting = bind_log_odds(tw.Regression("x + z", coefficients=WALK))
    assert list(drifting.priors) == [f"log_odds.{name}.sigma" for name in ("Intercept", "x", "z")]
    switching = bind_log_odds(tw.Regression("x + z", coefficients=tw.HiddenStates(3)))
    assert list(switching.latent_paths) == ["state"]
    assert sum(record.role == "coefficient" for record in switching.static_parameters.values()) == 9


@pytest.mark.parametrize("formula", ["x + flag", "kind + z", "side * x", "0 + kind + x"])
def test_first_values_have_the_prior_of_the_static_regression(formula):
    expected, _ = compute_prior_covariances(bind_log_odds(tw.Regression(formula)))
    actual, _ = compute_prior_covariances(bind_log_odds(tw.Regression(formula, coefficients=WALK)))
    assert actual == pytest.approx(expected, abs=1e-2)


@settings(max_examples=6)
@given(
    labels=st.permutations("abc"),
    unit=st.sampled_from([1e-4, 1e3]),
    coefficients=st.sampled_from([WALK, {"kind": WALK, "side": WALK}, {"x": WALK}, {"Intercept": WALK}]),
)
def test_labels_and_units_do_not_change_the_prior(labels, unit, coefficients):
    term = tw.Regression("kind + side + x", coefficients=coefficients)
    expected = compute_prior_covariances(bind_log_odds(term))
    actual = compute_prior_covariances(bind_log_odds(term, build_frame(labels, unit)))
    assert np.array(actual) == pytest.approx(np.array(expected), rel=1e-5, abs=1e-7)


def test_stated_start_is_not_truncated_or_centred():
    walk = tw.RandomWalk(sigma=0.02, start=tw.Normal(0, 16))
    bound = bind_log_odds(tw.Regression("flag", coefficients=walk))
    assert not bound.priors
    for name, path in bound.latent_paths.items():
        assert path.space.start.log_density(30.0) == pytest.approx(stats.norm(0, 16).logpdf(30))
        assert bound.components[name].name == name


def test_priors_apply_to_first_values_and_to_states():
    priors = {"z": tw.Normal(0, 7)}
    switching = bind_log_odds(tw.Regression("z", priors=priors, coefficients=tw.HiddenStates(2)))
    assert switching.priors["log_odds[state 0].z"] == switching.priors["log_odds[state 1].z"] == priors["z"]
    drifting = bind_log_odds(tw.Regression("z", priors=priors, coefficients=WALK))
    assert drifting.latent_paths["log_odds.z"].space.start.cdf(7.0) == pytest.approx(stats.norm.cdf(1))


def test_regression_without_coefficients_keeps_its_released_description():
    assert list(serialize_model(tw.Regression("x"))["fields"]) == ["formula", "link", "priors"]


def test_invalid_coefficients_are_named():
    with pytest.raises(tw.InputError, match="`coefficients` must be a number"):
        tw.Regression("x", coefficients=tw.RandomWalk)
    with pytest.raises(tw.InputError, match=r"no coefficient 'intercept'.*Intercept"):
        bind_log_odds(tw.Regression("x", coefficients={"intercept": WALK}))
    with pytest.raises(tw.InputError, match=r"coefficients of s\(\)"):
        bind_log_odds(tw.Regression("s(x)", coefficients=WALK))


@pytest.mark.parametrize("engine", ["grid", "particle"])
def test_evidence_and_paths_equal_those_of_a_gaussian_process(engine):
    frame = build_frame()
    sigmas = {"Intercept": 0.1, "z": 0.2}
    walks = {name: tw.RandomWalk(sigma, start=tw.Normal(0, 1)) for name, sigma in sigmas.items()}
    model = tw.Model(tw.Gaussian("y"), mean=tw.Regression("z", coefficients=walks), sd=0.8)
    study = tw.fit(frame.drop(columns="choice"), {"drifting": model}, engine=engine, seed=1, jobs=1)
    (fit,) = study

    step_counts = np.minimum.outer(*[np.arange(TRIAL_COUNT)] * 2)
    intercept_kernel, slope_kernel = (1 + sigma**2 * step_counts for sigma in sigmas.values())
    z, y = frame["z"].to_numpy(), frame["y"].to_numpy()
    covariance = intercept_kernel + slope_kernel * np.outer(z, z) + 0.8**2 * np.eye(TRIAL_COUNT)
    assert fit.error < 0.2
    expected_evidence = stats.multivariate_normal(cov=covariance).logpdf(y)
    assert fit.log_evidence == pytest.approx(expected_evidence, abs=0.02 + 4 * fit.error)
    expected_slope = (slope_kernel * z) @ np.linalg.solve(covariance, y)
    assert fit.summary.trajectories["mean.z"].mean == pytest.approx(expected_slope, abs=0.1)


def test_formulas_complete_the_presets():
    formulas = ["log_odds ~ 0 + x + z", "state ~ flag"]
    expected = tw.Regression("0 + x + z", coefficients=tw.HiddenStates(3, "flag"))
    assert tw.with_formulas(tw.preset("glm-hmm-3"), formulas).parameters == {"log_odds": expected}


@pytest.mark.parametrize("coefficients", [WALK, tw.HiddenStates(2)])
def test_large_series_are_recomputed_on_loading(coefficients, monkeypatch):
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression("flag", coefficients=coefficients))
    options = {"accuracy": 1.0, "draws": 200, "jobs": 1}
    (stored,) = tw.fit(build_frame(), {"model": model}, **options)
    monkeypatch.setattr(draw_encoding, "MAX_STORED_DEPENDENT_CELLS", 0)
    (recomputed,) = tw.fit(build_frame(), {"model": model}, **options)
    assert recomputed.path.stat().st_size < stored.path.stat().st_size
    assert list(recomputed.posterior.paths) == list(stored.posterior.paths)
    exported = recomputed.to_datatree()["posterior"]
    for name, draws in stored.posterior.paths.items():
        assert recomputed.posterior.paths[name] == pytest.approx(draws, abs=1e-4)
        # ArviZ gets the draws in another order.
        np.testing.assert_allclose(np.sort(exported[name][0], axis=0), np.sort(draws, axis=0), atol=1e-4)


def test_coefficients_of_a_level_can_move_on_its_trials_alone():
    bound = bind_log_odds(tw.By("side", tw.Regression("z", coefficients=WALK), moves="own"))
    for level in "ab":
        step_counts = bound.latent_paths[f"log_odds[{level}].z"].step_counts
        assert step_counts.tolist() == (build_frame()["side"] == level).tolist()


@pytest.mark.parametrize(
    ("observation", "parameter"),
    [
        (tw.Diffusion("choice"), "bias"),
        (tw.Diffusion(), "nondecision"),
        (tw.LinearBallistic(), "threshold"),
        (tw.Softmax(), "sensitivity"),
        (tw.Gaussian(), "sd"),
    ],
)
@pytest.mark.parametrize(
    "coefficients", [WALK, tw.LevyFlight(), tw.RegimeSwitching(), tw.Binned(20), tw.HiddenStates(2)]
)
def test_coefficients_add_up_on_the_link_scale(observation, parameter, coefficients):
    design = build_frame()[["z"]]
    model = tw.Model(observation, **{parameter: tw.Regression("z", coefficients=coefficients)})
    table = tw.simulate(model, design=design, seed=0)
    declaration = bind_model(model, tw.read(design)).declarations[parameter]
    predictor = table[f"{parameter}.Intercept"] + table[f"{parameter}.z"] * table["z"]
    expected = special.expit(predictor) if parameter == "bias" else np.exp(predictor)
    assert table[parameter].to_numpy() == pytest.approx(expected.clip(*declaration.bounds).to_numpy())
    assert table[f"{parameter}.z"].nunique() > 1
