"""The behaviour that workflows rely on in every Engine."""

import json
import pickle

import numpy as np
import pytest

import trialwise as tw
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import create_engine, get_exact_engine, get_refit_engine
from trialwise.models.binding import bind_model
from trialwise.results.posterior import CueEvidence, ModelProbability, Posterior
from trialwise.storage import diagnostics_encoding


@pytest.fixture(scope="module")
def trials():
    model = tw.Model(tw.Diffusion(), lapse=0, drift=1.2, threshold=1.2, nondecision=0.3)
    return tw.read(tw.simulate(model, trials=60)[["rt", "correct"]], rt_unit="s")


def create_engine_and_bind(engine_name, model_name, trials):
    model = tw.preset(model_name, as_published=engine_name == "neural")
    engine = create_engine(engine_name, None, {model_name: model}, trials, None)
    return engine, bind_model(engine.adapt_model(model), trials, engine.resolve_time_scale(None))


@pytest.mark.parametrize(
    ("engine_name", "model_name", "provides_evidence"),
    [
        ("laplace", "stationary", True),
        ("hmm", "two-state", True),
        ("grid", "two-state", True),
        ("gaussian", "random-walk", True),
        ("particle", "random-walk", True),
        ("neural", "random-walk", False),
    ],
)
def test_unpickled_engine_returns_the_declared_result(trials, engine_name, model_name, provides_evidence):
    engine, bound = create_engine_and_bind(engine_name, model_name, trials)
    engine = pickle.loads(pickle.dumps(engine))
    engine.validate_model(bound)
    assert 0 < engine.estimate_cpu_seconds(bound) < 10
    posterior = engine.infer_posterior(bound, InferenceOptions(3, draws=20), np.random.default_rng(0))

    assert posterior.engine == engine.name == engine_name
    assert posterior.has_evidence == engine.provides_evidence == provides_evidence
    assert np.isfinite(posterior.log_evidence) == provides_evidence
    assert np.isfinite(posterior.log_probability)
    assert bool(engine.fingerprint) == (not provides_evidence)
    assert posterior.paths["drift"].shape[0] == 20


@pytest.mark.parametrize(
    ("engine_name", "model_name", "reason"),
    [
        ("laplace", "random-walk", "not the laplace engine"),
        ("grid", "stationary", "not the grid engine"),
        ("gaussian", "levy", "not the gaussian engine"),
        ("particle", "stationary", "not the particle engine"),
        ("neural", "stationary", "not exactly any of them"),
    ],
)
def test_validation_and_inference_reject_the_same_model(trials, engine_name, model_name, reason):
    engine, bound = create_engine_and_bind(engine_name, model_name, trials)
    with pytest.raises(tw.InputError, match=reason):
        engine.validate_model(bound)
    with pytest.raises(tw.InputError, match=reason):
        engine.infer_posterior(bound, InferenceOptions(), np.random.default_rng(0))


def test_unknown_engine_name_is_rejected():
    with pytest.raises(tw.InputError, match=r"'gird'.*auto, laplace, hmm, .*particle, neural"):
        get_exact_engine("gird")


def test_refit_engine_is_exact():
    assert get_refit_engine("particle").name == "particle"
    assert get_refit_engine("neural").name == "auto"


def test_typed_fields_keep_their_stored_keys():
    probability = ModelProbability(-1.0, (-0.5, -1.5))
    cues = {"a": CueEvidence(10, -3.0, 0.1, -3.2), "b": CueEvidence(12, -4.0, 0.2)}
    posterior = Posterior(
        "test", 0, 0, None, {}, {}, {}, (), {}, (), {"pareto_k": 0.3}, probability, -7.0, cues
    )
    stored = json.loads(json.dumps(diagnostics_encoding.encode_diagnostics(posterior)))
    assert stored == {
        "pareto_k": 0.3,
        "log_probability": -1.0,
        "member_log_probabilities": [-0.5, -1.5],
        "free_energy": -7.0,
        "cues": {
            "a": {"trials": 10, "log_evidence": -3.0, "error": 0.1, "free_energy": -3.2},
            "b": {"trials": 12, "log_evidence": -4.0, "error": 0.2},
        },
    }
    assert diagnostics_encoding.decode_diagnostics(stored) == {"pareto_k": 0.3}
    assert diagnostics_encoding.decode_model_probability(stored) == probability
    assert diagnostics_encoding.decode_cues(stored) == cues
