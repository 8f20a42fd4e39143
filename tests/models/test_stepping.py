"""The stepper, against the evaluation of whole paths and closed forms."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise import arrays
from trialwise.dynamics.core.expressions import Latents
from trialwise.models import stepping
from trialwise.models.binding import bind_model
from trialwise.models.simulation import simulate_from_prior
from trialwise.models.stepping import TrialHandler, TrialStepper, run_trials

TRIAL_COUNT = 30
DRAW_COUNT = 5


def bind_learning_model(rate):
    """A model with every kind of leaf: static parameters, covariates, a path and a learner that resets."""
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=TRIAL_COUNT) for name in ("good", "bad", "x")}
    columns |= {"rt": rng.uniform(0.5, 1, TRIAL_COUNT), "correct": rng.integers(2, size=TRIAL_COUNT)}
    table = pd.DataFrame(columns).assign(block=np.arange(TRIAL_COUNT) // 12)
    model = tw.Model(
        tw.Diffusion(signed=False),
        drift=tw.ScaledValue(tw.DeltaRule(rate=rate, reset="block")),
        threshold=tw.Regression("x") + tw.RandomWalk(),
    )
    return bind_model(model, tw.read(table, reward=("good", "bad")))


class ShufflingReplay(TrialHandler):
    """Proposes the given paths, records the parameters, and permutes the particles after every trial."""

    def __init__(self, stepper, paths, rng):
        self.stepper, self.paths, self.rng = stepper, paths, rng
        self.draw_indices = np.arange(DRAW_COUNT)
        self.parameters = {
            name: np.full((DRAW_COUNT, TRIAL_COUNT), np.nan) for name in stepper.bound.parameters
        }

    def propose_paths(self, trial_index):
        return {name: path[self.draw_indices, trial_index] for name, path in self.paths.items()}

    def observe_trial(self, state):
        for name, values in self.stepper.evaluate(state, self.stepper.bound.parameters).items():
            self.parameters[name][self.draw_indices, state.trial_index] = values[:, 0]

    def finish_trial(self, state):
        order = self.rng.permutation(DRAW_COUNT)
        self.draw_indices = self.draw_indices[order]
        return state.select_particles(order)


@pytest.mark.parametrize("rate", [0.3, tw.Beta(2, 2), tw.RandomWalk()], ids=["fixed", "static", "path"])
@pytest.mark.parametrize("first_trial_index", [0, 7])
@pytest.mark.parametrize("max_batch_cells", [2 * TRIAL_COUNT, arrays.MAX_BATCH_CELLS])
def test_stepped_parameters_equal_those_of_whole_paths(rate, first_trial_index, max_batch_cells, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_BATCH_CELLS", max_batch_cells)
    bound = bind_learning_model(rate)
    rng = np.random.default_rng(1)
    statics = bound.compute_statics(rng.standard_normal((DRAW_COUNT, len(bound.priors))))
    paths = {name: path.sample(statics, rng, DRAW_COUNT) for name, path in bound.latent_paths.items()}
    stepper = TrialStepper(bound, list(bound.learners.values()))
    past_paths = {name: path[:, :first_trial_index] for name, path in paths.items() if first_trial_index}
    state = stepper.initialize(Latents(statics), np.arange(DRAW_COUNT), first_trial_index, past_paths)
    replay = ShufflingReplay(stepper, paths, rng)
    assert run_trials(stepper, replay, state, TRIAL_COUNT, rng).trial_index == TRIAL_COUNT - 1
    for name, values in bound.evaluate_parameters(Latents(statics, paths)).items():
        expected = np.broadcast_to(values, (DRAW_COUNT, TRIAL_COUNT))[:, first_trial_index:]
        np.testing.assert_allclose(replay.parameters[name][:, first_trial_index:], expected, atol=1e-12)


def test_simulated_parameters_follow_from_the_simulated_responses():
    bound = bind_learning_model(tw.RandomWalk())
    simulation = simulate_from_prior(bound, np.random.default_rng(2), DRAW_COUNT)
    for index, responses in enumerate(simulation.outcomes["response"]):
        assert not np.array_equal(responses, bound.trials["correct"])
        trials = replace(bound.trials, frame=bound.trials.frame.assign(correct=responses))
        replayed = bind_model(bound.model, trials)
        latents = Latents(simulation.statics, simulation.latent_paths).take_draws(np.array([index]))
        for name, values in (simulation.parameters | simulation.components).items():
            expected = replayed.reported_expressions[name].evaluate(latents)[0]
            np.testing.assert_allclose(
                values[index], np.broadcast_to(expected, values[index].shape), atol=1e-12
            )


@pytest.mark.parametrize("max_steps", [3, 100])
def test_predict_samples_gaps_and_session_resets(max_steps, monkeypatch):
    size = 20_000
    monkeypatch.setattr(stepping, "MAX_BATCH_CELLS", max_steps * size)
    table = pd.DataFrame({"y": 0.0, "number": [1, 11, 12], "day": [1, 1, 2]})
    walk = tw.RandomWalk(0.01, start=tw.Normal(0, 1), bounds=(-9, 9), session_jump=0.3)
    model = tw.Model(tw.Gaussian(), mean=walk, sd=1.0)
    bound = bind_model(model, tw.read(table, trial="number", session="day"))
    rng = np.random.default_rng(3)
    stepper = TrialStepper(bound, [])
    state = stepper.initialize(Latents(bound.compute_statics(np.zeros((1, 0)))), np.zeros(size, int))
    values = []
    for _ in range(3):
        state = stepper.update(stepper.predict(state, rng))
        values.append(state.path_values["mean"])
    gap_steps, session_steps = np.diff(values, axis=0)
    assert values[0].std() == pytest.approx(1, rel=0.02)  # four standard errors
    assert gap_steps.std() == pytest.approx(0.01 * np.sqrt(10), rel=0.02)
    # 97% of the resets move the path by more than five step SDs.
    assert np.mean(np.abs(session_steps) > 0.05) == pytest.approx(0.3 * 0.97, abs=0.013)
