"""Every refit treats missed trials and a coarse clock as `fit` does."""

import numpy as np
import pytest

import trialwise as tw
from trialwise.engines.exact import ExactEngine
from trialwise.models.binding import BoundModel
from trialwise.models.clock import TICK_COLUMN
from trialwise.models.omissions import LIMIT_COLUMN

QUIET = {"jobs": 1, "progress": False}
TICK = 0.025
MODEL = tw.Model(tw.Diffusion(), threshold=1.4, nondecision=0.3)


@pytest.fixture(scope="module")
def table():
    table = tw.simulate(MODEL, 2, 120, values={"drift": 1.5}, seed=0)[["subject", "rt", "correct"]]
    table["rt"] = np.maximum(np.rint(table["rt"] / TICK), 1) * TICK
    table.loc[table["rt"] > 0.9, ["rt", "correct"]] = np.nan
    return table


@pytest.fixture(scope="module")
def study(table):
    return tw.fit(table, MODEL, draws=20, **QUIET)


@pytest.fixture
def fitted_models(monkeypatch):
    """The bound model of each call to an exact engine."""
    bound_models = []
    infer_posterior = ExactEngine.infer_posterior

    def record_call(engine, bound, *arguments):
        bound_models.append(bound)
        return infer_posterior(engine, bound, *arguments)

    monkeypatch.setattr(ExactEngine, "infer_posterior", record_call)
    return bound_models


def assert_recording_is_inferred(bound_models, min_count):
    assert len(bound_models) >= min_count
    for bound in bound_models:
        trials = bound.trials
        assert trials[TICK_COLUMN] == pytest.approx(TICK, rel=1e-3)
        assert trials[LIMIT_COLUMN] == pytest.approx(np.nanmax(trials["rt"]) + TICK / 2, abs=1e-4)
        assert bound.likelihood.censored.sum() == trials["missed"].sum() > 0
        assert "omission" in bound.priors


def test_pooled_likelihoods(table, monkeypatch):
    """Pooling evaluates a static model's likelihood without an engine."""
    bound_models = set()
    log_likelihood = BoundModel.log_likelihood

    def record_call(bound, *arguments):
        bound_models.add(bound)
        return log_likelihood(bound, *arguments)

    monkeypatch.setattr(BoundModel, "log_likelihood", record_call)
    tw.fit(table, MODEL, pool=True, draws=20, **QUIET)
    assert_recording_is_inferred(bound_models, min_count=4)


def test_sensitivity_refits(study, fitted_models):
    tw.sensitivity(study, 2, refit=True, **QUIET)
    assert_recording_is_inferred(fitted_models, min_count=2)


def test_permutation_refits(table, fitted_models):
    model = MODEL.replace(drift=tw.Practice())
    tw.fit(table.query("subject == 1"), model, draws=20, **QUIET).check_change(**QUIET)
    assert_recording_is_inferred(fitted_models, min_count=2)


def test_validation_from_fits(study, fitted_models):
    result = tw.validate(fits=study, datasets=3, **QUIET)
    assert_recording_is_inferred(fitted_models, min_count=3)
    assert set(result.estimates["parameter"]) == {"drift", "omission", "log likelihood"}


class RoundedDiffusion(tw.Diffusion):
    def sample(self, data, parameters, rng):
        outcomes = super().sample(data, parameters, rng)
        times = np.rint(outcomes["rt"] / TICK) * TICK
        is_missed = rng.random(times.shape) < 0.2
        return {
            name: np.where(is_missed, np.nan, values) for name, values in (outcomes | {"rt": times}).items()
        }


def test_validation_of_simulator_that_rounds_and_omits(fitted_models):
    model = tw.Model(RoundedDiffusion(), threshold=1.4, nondecision=0.3, lapse=0)
    result = tw.validate(model, 2, 120, **QUIET)
    assert_recording_is_inferred(fitted_models, min_count=2)
    assert set(result.estimates["parameter"]) == {"drift"}
