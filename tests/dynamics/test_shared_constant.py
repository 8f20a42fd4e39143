import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model
from trialwise.models.serialization import deserialize_model, serialize_model

TRIALS = tw.read(tw.simulate("rl-diffusion", trials=30, seed=0), reward=["reward_better", "reward_worse"])


def test_evidence_of_a_shared_mean_matches_the_closed_form():
    values = np.random.default_rng(0).normal(0.7, 1, 40)
    table = pd.DataFrame({"x": values, "kind": ["a", "b"] * 20})
    shared = tw.Shared("b", tw.Normal(0, 1))
    model = tw.Model(tw.Gaussian("x"), mean=tw.By("kind", {"a": shared, "b": 2 * shared}), sd=1.0)
    study = tw.fit(table, {"shared": model}, jobs=1, progress=False)
    loadings = np.tile([1.0, 2.0], 20)
    expected = stats.multivariate_normal(cov=np.eye(40) + np.outer(loadings, loadings)).logpdf(values)
    assert study.evidence["log_evidence"].item() == pytest.approx(expected, abs=0.05)
    assert study.parameters["parameter"].tolist() == ["b"]


def test_a_shared_constant_serves_as_a_loading_and_as_a_setting():
    weight, step = tw.Shared("weight", tw.Normal(0, 1)), tw.Shared("step", tw.HalfNormal(0.1))
    learner = tw.DeltaRule(0.2)
    model = tw.Model(
        tw.Diffusion(),
        drift=tw.RandomWalk(sigma=step) + weight * learner,
        threshold=tw.RandomWalk(sigma=step) + learner * weight,
        nondecision=0.2,
    )
    bound = bind_model(model, TRIALS)
    assert set(bound.priors) == {"weight", "step"}
    assert {path.settings["sigma"] for path in bound.latent_paths.values()} == {"step"}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"drift": tw.Shared("b", tw.Normal(0, 1)), "threshold": tw.Shared("b", 1.0)}, "described twice"),
        ({"drift": tw.Shared("b", tw.RandomWalk()), "threshold": tw.Shared("b", 1.0)}, "both named 'b'"),
        ({"drift": tw.RandomWalk(sigma=tw.Shared("b", tw.Normal(0, 1)))}, "drift.sigma must lie between 0"),
        ({"drift": tw.RandomWalk(sigma=tw.Shared("b", tw.RandomWalk()))}, "or a shared constant"),
    ],
)
def test_conflicting_uses_are_refused(parameters, message):
    with pytest.raises(tw.InputError, match=message):
        bind_model(tw.Model(tw.Diffusion(), **parameters), TRIALS)


def test_a_predictor_cannot_be_shared():
    with pytest.raises(tw.InputError, match="needs a prior, a number or a transition"):
        tw.Shared("b", tw.Regression("x"))


def evaluate_drift(description, **values):
    bound = bind_model(tw.Model(tw.Diffusion(), drift=description, threshold=1.0, nondecision=0.1), TRIALS)
    assert set(bound.priors) == set(values)
    statics = {name: np.array([value]) for name, value in (bound.fixed_values | values).items()}
    return bound.evaluate_parameters(Latents(statics, {}))["drift"]


def test_terms_subtract_and_divide():
    first, second = tw.Shared("a", tw.Normal(0, 1)), tw.Shared("b", tw.Normal(0, 1))
    assert evaluate_drift(first - 0.5 * second / 2 - 1, a=3.0, b=2.0) == pytest.approx(1.5)
    assert evaluate_drift(2 - first, a=0.5) == pytest.approx(1.5)
    assert evaluate_drift(tw.Normal(0, 1) - first, a=0.5, **{"drift.offset": 3.0}) == pytest.approx(2.5)


def test_each_product_has_its_own_loading():
    first, second, prior = tw.Shared("a", 1.0), tw.Shared("b", 10.0), tw.Normal(0, 1)
    description = -first + prior * first - prior * second
    loadings = {"drift.loading": 4.0, "drift.loading2": 0.1}
    assert evaluate_drift(description, **loadings) == pytest.approx(2.0)
    model = tw.Model(tw.Diffusion(), drift=description)
    assert deserialize_model(serialize_model(model)) == model


def test_a_shared_constant_serves_as_a_practice_curve_value():
    shared = tw.Shared("b", tw.Normal(0, 1))
    assert evaluate_drift(tw.Practice(initial=shared, asymptote=shared, rate=0.1), b=1.5) == pytest.approx(
        1.5
    )


def test_a_shared_constant_serves_as_the_value_of_a_state():
    values = np.random.default_rng(0).normal(np.repeat([0.5, 4.0, 0.5], 20), 1)
    prior, states = tw.Normal(0, 1), tw.HiddenStates(2)
    models = {
        name: tw.Model(tw.Gaussian("x", scale=5), mean=states.values(value, tw.Normal(3, 1)), sd=1.0)
        for name, value in {"shared": tw.Shared("b", prior), "own": prior}.items()
    }
    evidence = tw.fit(pd.DataFrame({"x": values}), models, jobs=1, progress=False).evidence
    assert np.ptp(evidence["log_evidence"]) < 0.3


def test_a_shared_start_is_refused_with_the_alternative():
    with pytest.raises(tw.InputError, match="add it to a path with `start=0`"):
        tw.RandomWalk(start=tw.Shared("b", tw.Normal(0, 1)))
