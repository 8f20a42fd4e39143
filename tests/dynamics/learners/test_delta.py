from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_bandit_design
from trialwise.models.simulation import simulate_from_prior

FULL_FEEDBACK_COLUMNS = {"option": ["good", "bad"], "reward": ["pay_good", "pay_bad"]}


def build_table(seed=0, length=60):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "correct": np.where(rng.random(length) < 0.1, np.nan, rng.integers(2, size=length)),
            "good": rng.choice(["a", "b"], length),
            "bad": rng.choice(["c", "d"], length),
            "pay_good": np.where(rng.random(length) < 0.1, np.nan, rng.normal(50, 5, length)),
            "pay_bad": rng.normal(40, 5, length),
            "room": rng.integers(2, size=length),
            "block": np.arange(length) // 25 % 2,
        }
    )
    return data.assign(
        pay=np.select([data.correct == 1, data.correct == 0], [data.pay_good, data.pay_bad], np.nan)
    )


def compute_outputs(learner, trials):
    bound = bind_model(tw.Model(tw.Softmax(), value_correct=learner, sensitivity=1.0), trials)
    latents = Latents(bound.compute_statics(np.zeros((1, 0))))
    return {
        name.removeprefix("learner."): node.evaluate(latents)[0] for name, node in bound.components.items()
    }


@settings(max_examples=15)
@given(st.integers(0, 99), st.floats(0, 1), st.floats(0, 1), st.sampled_from(["all", "chosen", "one column"]))
def test_delta_rule_matches_reference_loop(seed, gain, loss, feedback):
    data = build_table(seed)
    values = {}
    expected = []
    for row, is_reset in zip(data.itertuples(), data.block.diff() != 0, strict=True):
        values = {} if is_reset else values
        offered = {1: (row.good, row.pay_good), 0: (row.bad, row.pay_bad)}
        before = {code: values.get((row.room, option), 30.0) for code, (option, _) in offered.items()}
        errors = {code: reward - before[code] for code, (_, reward) in offered.items()}
        expected.append([before[1] - before[0], before[1], errors.get(row.correct, np.nan)])
        for code, error in errors.items():
            if (feedback == "all" or code == row.correct) and not np.isnan(error):
                values[row.room, offered[code][0]] = before[code] + (gain if error > 0 else loss) * error
    trials = tw.read(data, **FULL_FEEDBACK_COLUMNS | ({"reward": "pay"} if feedback == "one column" else {}))
    rule = tw.DeltaRule(
        gain, loss, 30.0, "chosen" if feedback == "chosen" else None, state="room", reset="block"
    )
    actual = compute_outputs(rule, trials)
    actual = np.column_stack([actual["difference"], actual["value[correct]"], actual["prediction_error"]])
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_values_follow_response_keys_under_accuracy_coding():
    data = pd.DataFrame({"stimulus": [1, 1, 0], "correct": [1, 1, 0], "pay": [1, 1, 0]})
    actual = compute_outputs(tw.DeltaRule(0.5), tw.read(data, reward="pay"))
    np.testing.assert_allclose(actual["difference"], [0, 0.25, -0.375])


@dataclass(frozen=True)
class UserDeltaRule(tw.Learner):
    """The delta rule for two responses, as a user would write it."""

    rate: float = 0.3

    def settings(self, trials):
        return {"rate": tw.Parameter(tw.Uniform(0, 1))}

    def outputs(self, trials):
        return ("difference",)

    def start(self, columns, settings):
        return np.full((1, 2), 45.0)

    def predict(self, state, trial, settings):
        return {"difference": state[:, 1] - state[:, 0]}

    def update(self, state, trial, settings):
        error = np.nan_to_num(trial["reward"][:, None] - state)
        return state + settings["rate"][:, None] * error * (trial["response"][:, None] == [0, 1]), {}


def test_user_learner_matches_built_in_learner():
    trials = tw.read(build_table(), reward="pay")
    grouping = {"state": "room", "reset": "block"}
    learners = UserDeltaRule(0.3, **grouping), tw.DeltaRule(0.3, initial=45.0, **grouping)
    np.testing.assert_allclose(
        *(compute_outputs(learner, trials)["difference"] for learner in learners), atol=1e-12
    )
    bound_models = [
        bind_model(tw.Model(tw.Softmax(), value_correct=0.1 * learner), trials) for learner in learners
    ]
    simulated = [
        simulate_from_prior(bound, np.random.default_rng(0), 5).outcomes["response"] for bound in bound_models
    ]
    np.testing.assert_array_equal(*simulated)


@pytest.mark.parametrize("read", [FULL_FEEDBACK_COLUMNS, FULL_FEEDBACK_COLUMNS | {"reward": "pay"}])
def test_simulation_feeds_back_simulated_choices(read):
    learner = tw.DeltaRule(tw.RandomWalk(), initial=45.0, feedback="chosen", reset="block")
    drift = tw.By("room", {0: 0.05 * learner, 1: 0.1 * learner})
    model = tw.Model(tw.Diffusion(), drift=drift, lapse=0.2)
    data = build_table().assign(rt=0.5)
    simulated = simulate_from_prior(
        bind_model(model, tw.read(data, deadline=1.0, **read), 0.55), np.random.default_rng(0), 3
    )
    assert np.isnan(simulated.outcomes["response"]).any()
    for k in range(3):
        outcomes = {"correct": simulated.outcomes["response"][k]} | {
            n: pay[k] for n, pay in simulated.rewards.items()
        }
        bound = bind_model(model, tw.read(data.assign(**outcomes), **read), 0.55)
        latents = Latents(
            *(
                {n: v[k : k + 1] for n, v in part.items()}
                for part in (simulated.statics, simulated.latent_paths)
            )
        )
        np.testing.assert_allclose(
            bound.evaluate_parameters(latents)["drift"][0], simulated.parameters["drift"][k], atol=1e-12
        )
    assert bound.parameters["drift"].has_memory and "learner.rate" in bound.components


def test_counterfactual_rewards_are_sampled_from_matching_trials():
    rng = np.random.default_rng(0)
    state = np.arange(90) % 3
    choice = rng.integers(3, size=90)
    data = pd.DataFrame({"stimulus": state, "choice": choice, "pay": 1 * (state == choice), "image": state})
    learner = tw.DeltaRule(state="image")
    model = tw.Model(tw.Softmax(), **{f"value_{k}": learner[f"value[{k}]"] for k in range(3)})
    simulated = simulate_from_prior(bind_model(model, tw.read(data, choice="choice", reward="pay")), rng, 20)
    np.testing.assert_array_equal(simulated.rewards["pay"], simulated.outcomes["response"] == state)


def test_rl_diffusion_recovers_parameters_and_beats_constant_drift():
    truth = {"learner.rate": 0.15, "learner.gain": 3.0, "threshold": 1.5, "nondecision": 0.3}
    data = tw.simulate(
        "rl-diffusion", design=build_bandit_design(400, np.random.default_rng(0)), values=truth
    )
    trials = tw.read(data, **data.attrs["columns"])
    learning, constant = (
        run_inference(bind_model(tw.preset(name), trials), InferenceOptions(), np.random.default_rng(0))
        for name in ("rl-diffusion", "stationary")
    )
    assert learning.log_evidence > constant.log_evidence + 10
    for name, value in truth.items():
        assert abs(learning.statics[name].mean() - value) < 3.5 * learning.statics[name].std()


def test_frozen_rate_path_has_evidence_of_constant_rate():
    trials = tw.read(build_table(), **FULL_FEEDBACK_COLUMNS)
    frozen_path, constant = (
        run_inference(
            bind_model(
                tw.Model(tw.Softmax(), value_correct=0.1 * tw.DeltaRule(rate), sensitivity=2.0), trials
            ),
            InferenceOptions(draws=50),
            np.random.default_rng(0),
        )
        for rate in (tw.RandomWalk(1e-6), None)
    )
    assert (frozen_path.engine, constant.engine) == ("particle", "laplace")
    assert frozen_path.error < 0.3
    assert frozen_path.log_evidence == pytest.approx(
        constant.log_evidence, abs=4 * np.hypot(frozen_path.error, 0.03)
    )


@pytest.mark.parametrize(
    ("description", "read", "message"),
    [
        (tw.DeltaRule(), {}, "needs rewards.*`reward`"),
        (tw.DeltaRule(feedback="all"), {"reward": "pay"}, "one `reward` column for each response"),
        (tw.DeltaRule(state="place"), FULL_FEEDBACK_COLUMNS, "no column 'place'"),
        (
            tw.DeltaRule(reset="pay"),
            FULL_FEEDBACK_COLUMNS,
            r"Subject .*, trial \d+: the column 'pay' is blank",
        ),
        (tw.DeltaRule()["prediction_error"], FULL_FEEDBACK_COLUMNS, "depends on the trial's own response"),
        (tw.DeltaRule()["worth"], FULL_FEEDBACK_COLUMNS, "has no output 'worth'"),
        (tw.DeltaRule(0.1) + tw.DeltaRule(0.2), FULL_FEEDBACK_COLUMNS, "Two different learners are named"),
        (tw.DeltaRule(1.5), FULL_FEEDBACK_COLUMNS, "learner.rate must be a prior or a number from 0 to 1"),
    ],
)
def test_invalid_learner_raises_input_error(description, read, message):
    with pytest.raises(tw.InputError, match=message):
        bind_model(tw.Model(tw.Softmax(), value_correct=description), tw.read(build_table(), **read))
