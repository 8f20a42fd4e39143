"""Training with a likelihood-free model, with every kind of component, and with invalid simulators."""

import itertools
import runpy
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.engines.neural import archive, batches, fixed_arrays, out_of_distribution
from trialwise.engines.neural.encoder import NetworkSize
from trialwise.engines.neural.network import Network
from trialwise.engines.neural.simulator import TrainingSimulator
from trialwise.models.resolution import resolve_models
from trialwise.validation.network_evaluation import _simulate_test_cases
from trialwise.workflows import train
from trialwise.workflows.designs import resolve_designs

pytest.importorskip("optax", reason="the neural extra is not installed")

EXAMPLE = Path(__file__).parents[3] / "examples" / "leaky_accumulator.py"


@dataclass(frozen=True)
class NoisyMean(tw.ObservationModel):
    """A mean plus standard normal noise, without a log_density."""

    timed = False

    def parameters(self, trials, time_scale):
        return {"mean": tw.Parameter(tw.Normal(0, 1), bounds=(-6, 6))}

    def outcomes(self, trials):
        return {"y": trials.table["y"].to_numpy(float)}

    def sample(self, data, parameters, rng):
        return {"y": rng.normal(parameters["mean"])}


WALK = tw.RandomWalk(sigma=0.15, session_jump=0)
MODELS = {"walk": tw.Model(NoisyMean(), mean=WALK), "constant": tw.Model(NoisyMean())}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A clock that advances by 1 on each call makes the number of steps the same on every machine."""
    directory = tmp_path_factory.mktemp("network")
    ticks = itertools.count()
    simulator = TrainingSimulator(MODELS, resolve_designs(list(MODELS.values()), None, 100, None), 0.55)
    train.build_trained_network(
        simulator, 40, directory / train.CHECKPOINT_FILE, 0, clock=lambda: next(ticks)
    )
    return directory, tw.train(MODELS, 40 / 60, directory, progress=False)


def test_repeated_call_resumes_from_checkpoint_and_evaluates(trained):
    directory, assessment = trained
    # The checkpoint had spent this budget already, so no step was added.
    assert (
        assessment.history["steps"]
        == archive.read_archive(directory / train.CHECKPOINT_FILE, "")[0]["effort"]["steps"]
        < 200
    )
    recovery = pd.read_csv(directory / "recovery.csv").set_index("model")
    assert (recovery["rmse"] < 0.5 * recovery["prior_sd"]).all()
    assert assessment.confusion.query("model == chosen")["share"].min() > 0.8
    assert assessment.exact.empty


def test_likelihood_free_fit_matches_gaussian_posterior(trained):
    table = tw.simulate(MODELS["walk"], trials=200, seed=4)
    study = tw.fit(tw.read(table), MODELS, network=trained[0], jobs=1)
    prior = 1 + 0.15**2 * np.minimum.outer(np.arange(200), np.arange(200))
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.eye(200))
    draws = study["1", "walk"].posterior.paths["mean"]
    sd = np.sqrt(np.diag(covariance)).mean()
    assert np.sqrt(np.mean((draws.mean(axis=0) - covariance @ table["y"]) ** 2)) < 0.6 * sd
    assert draws.std(axis=0).mean() == pytest.approx(sd, rel=0.3)
    assert draws[:, 50:100].mean(axis=1).std() == pytest.approx(
        covariance[50:100, 50:100].mean() ** 0.5, rel=0.4
    )
    assert study.evidence.set_index("model")["probability"]["walk"] > 0.8


def test_forecast_and_permutation_test_require_log_density(trained, tmp_path):
    trials = tw.read(tw.simulate(MODELS["walk"], trials=100, seed=4))
    with pytest.raises(tw.InputError, match="no log_density, which forecasts"):
        tw.fit(trials, MODELS, network=trained[0], forecast=10, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(tw.InputError, match="shuffled control need"):
        tw.fit(trials, MODELS, network=trained[0], jobs=1).check_change(jobs=1)


def test_verdict_lists_parameters_with_prior_level_rmse(trained):
    assessment = trained[1]
    assert "Hardly better" not in repr(assessment)
    uninformative = replace(
        assessment, recovery=assessment.recovery.assign(rmse=lambda table: table["prior_sd"])
    )
    assert "Hardly better than the prior: mean in walk" in repr(uninformative)


def test_failed_evaluation_flags_fits_as_undertrained(trained, tmp_path):
    network = Network.load(trained[0])
    trials = tw.read(tw.simulate(MODELS["walk"], trials=100, seed=4))
    assert network.history["problems"] == trained[1].problems
    for problems in ([], ["Intervals cover 50%."]):
        directory = tmp_path / str(len(problems))
        directory.mkdir()
        replace(network, history=network.history | {"problems": problems}).save(directory)
        flags = tw.fit(trials, MODELS, network=directory, jobs=1).flags
        assert ("undertrained" in set(flags["flag"])) == bool(problems)


def test_directory_of_other_models_is_not_overwritten(trained):
    before = (trained[0] / "network.npz").read_bytes()
    with pytest.raises(tw.InputError, match="other models"):
        tw.train(MODELS | {"walk": tw.Model(NoisyMean(), mean=tw.RandomWalk(sigma=0.3))}, 1, trained[0])
    assert (trained[0] / "network.npz").read_bytes() == before


def build_covariate_design():
    table = pd.DataFrame({"subject": 1, "level": np.tile(["a", "b"], 60), "dose": np.linspace(-1, 1, 120)})
    return tw.read(table, deadline=2.0, rt="", correct="", choice="")


@pytest.mark.parametrize(
    ("models", "build_design"),
    [
        (["stationary"], None),
        (["two-state", "binned", f"{EXAMPLE}:leaky"], None),
        (
            [
                tw.Model(
                    tw.Diffusion(), drift=tw.Regression("dose"), threshold=tw.By("level", tw.RandomWalk())
                )
            ],
            build_covariate_design,
        ),
        pytest.param(["rl-diffusion"], None, marks=pytest.mark.slow),
    ],
)
def test_untrained_network_gives_valid_draws_for_each_component(models, build_design):
    from trialwise.engines.neural.optimizer import initialize_weights

    rng = np.random.default_rng(0)
    named = resolve_models(models)
    size = NetworkSize(16, 1, 1, 1)
    simulator = TrainingSimulator(
        named, resolve_designs(list(named.values()), build_design() if build_design else None, 120, rng), 0.55
    )
    layout = simulator.build_layout(rng)
    examples = list(islice(simulator.generate_examples(layout, rng, datasets_per_model=2), 24))
    fixed = fixed_arrays.compute_fixed_arrays(layout, simulator.reference_models, examples)
    batch = next(batches.generate_training_batches(layout, fixed, itertools.cycle(examples), rng))
    network = Network(
        layout, size, simulator.identity, {}, initialize_weights(fixed, size, batch, rng), fixed, {}
    )
    network.reference_statistics.update(
        out_of_distribution.compute_reference_statistics(network, [example.dataset for example in examples])
    )
    network.reference_statistics["scatter"] += 10
    cases = list(_simulate_test_cases(network, simulator, 60, rng))
    assert [case.model_name for case in cases] == list(named)
    for _, bound, _, posterior in cases:
        assert posterior.statics.keys() == bound.priors.keys()
        assert all(np.isfinite(path).all() for path in posterior.paths.values())
        for name, latent_path in bound.latent_paths.items():
            low, high = np.float32(latent_path.space.bounds)
            path = posterior.get_latent_path(name)
            assert low <= path.min() <= path.max() <= high
            assert latent_path.space.state_count is None or set(np.unique(path)) == set(
                range(latent_path.space.state_count)
            )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda outcomes, parameters: (
                outcomes | {"rt": np.where(parameters["drift"] > 3, np.nan, outcomes["rt"])}
            ),
            r"rt = nan at drift = [3-6]",
        ),
        (lambda outcomes, parameters: outcomes | {"rt": -outcomes["rt"]}, r"rt = -.* at drift = .* positive"),
        (
            lambda outcomes, parameters: outcomes | {"response": outcomes["response"] + 1},
            r"response = 2 at drift = .* one of \[0, 1\]",
        ),
        (lambda outcomes, parameters: outcomes | {"rt": outcomes["rt"][0]}, r"rt with the shape \(100,\)"),
        (lambda outcomes, parameters: {"rt": outcomes["rt"]}, "named rt and response"),
        (lambda outcomes, parameters: outcomes["rt"], "a ndarray"),
        (
            lambda outcomes, parameters: outcomes | {"response": np.where(outcomes["response"], "a", "b")},
            "such as '[ab]'. Return numbers",
        ),
        (
            lambda outcomes, parameters: outcomes["tr"],
            r"raised KeyError at line \d+ of .*test_training.py: 'tr'",
        ),
    ],
)
def test_invalid_simulator_is_rejected_before_training(tmp_path, corrupt, message):
    class InvalidDiffusion(tw.Diffusion):
        def sample(self, data, parameters, rng):
            return corrupt(super().sample(data, parameters, rng), parameters)

    with pytest.raises(tw.InputError, match=message):
        tw.train(tw.Model(InvalidDiffusion(), drift=tw.Uniform(0, 6)), 60, tmp_path)
    assert not list(tmp_path.glob("*.npz"))


def test_invalid_budget_and_missing_dependency_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(tw.InputError, match="positive number"):
        tw.train("levy", float("nan"), tmp_path)
    monkeypatch.setattr(train, "find_spec", lambda name: None)
    with pytest.raises(tw.InputError, match=r"pip install '\.\[neural\]'"):
        tw.train("levy", 1, tmp_path)


def test_the_example_is_short_and_has_no_exact_engine():
    assert len(EXAMPLE.read_text().splitlines()) < 30
    model = runpy.run_path(str(EXAMPLE))["leaky"]
    with pytest.raises(tw.InputError, match="trialwise train"):
        tw.fit(tw.simulate(model, trials=60), model)
