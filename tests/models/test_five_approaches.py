"""Model recovery: data from each model of change, fitted by all of them."""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model

DATASET_COUNT = 10
CONSTANTS = {"threshold": 1.5, "nondecision": 0.3}
TRUE_VALUES = {
    "stationary": CONSTANTS | {"drift": 1.5},
    "variability": CONSTANTS | {"drift": 3, "drift_sd": 2.5, "bias_range": 0.3, "nondecision_range": 0.3},
    "binned": {},
    "trend": {
        **{"drift.initial": 0.5, "drift.asymptote": 3, "drift.rate": 0.02},
        **{"threshold.initial": 2.2, "threshold.asymptote": 1.2, "threshold.rate": 0.02},
        **{"nondecision.initial": 0.4, "nondecision.asymptote": 0.3, "nondecision.rate": 0.02},
    },
    "rl-diffusion": CONSTANTS | {"learner.rate": 0.15, "learner.gain": 3},
    "random-walk": {"drift.sigma": 0.3, "threshold.sigma": 0.1, "nondecision.sigma": 0.015},
}
COLUMNS = {"option": ["better", "worse"], "reward": ["reward_better", "reward_worse"]}


@pytest.mark.slow
@pytest.mark.parametrize("true_model", TRUE_VALUES)
def test_true_model_has_the_highest_evidence(true_model):
    # The other models nest the stationary one, and their complexity penalty is under 2 nats at 200 trials.
    trial_count = 400 if true_model == "stationary" else 200
    rng = np.random.default_rng(0)
    pair = np.arange(trial_count) // 20
    design = pd.DataFrame({"better": 2 * pair, "worse": 2 * pair + 1})
    design = design.assign(
        reward_better=rng.normal(1, 0.3, trial_count), reward_worse=rng.normal(0, 0.3, trial_count)
    )
    table = tw.simulate(
        true_model, DATASET_COUNT, design=tw.read(design, **COLUMNS), values=TRUE_VALUES[true_model], seed=1
    )
    best_models = []
    for _, trials in tw.read(table, rt_unit="s", **COLUMNS).by_subject():
        fits = {
            name: run_inference(bind_model(tw.preset(name), trials), InferenceOptions(0.5, draws=0), rng)
            for name in TRUE_VALUES
        }
        best_models.append(max(fits, key=lambda name: fits[name].log_evidence))
    assert best_models.count(true_model) >= 8, best_models
