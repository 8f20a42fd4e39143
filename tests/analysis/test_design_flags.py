import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.analysis.design_flags import find_design_flags
from trialwise.models.binding import bind_model

TRIAL_COUNT = 480
TRIAL = np.arange(TRIAL_COUNT)
COLUMNS = {
    "half": TRIAL // 240,
    "abba": np.array([0, 1, 1, 0])[TRIAL // 120],
    "day": TRIAL // 120,
    "dose": TRIAL // 120,
    "t": TRIAL / TRIAL_COUNT,
    "block": TRIAL // 30 % 2,
    "mixed": np.random.default_rng(1).choice(["x", "y", "z"], TRIAL_COUNT),
}


def find_flag_names(mean=0.0, y=0.0, seed=0, **options):
    y = y + np.random.default_rng(seed).normal(size=TRIAL_COUNT)
    trials = tw.read(pd.DataFrame({"subject": 1, "y": y, **COLUMNS}), **options)
    return [
        str(flag) for flag in find_design_flags(bind_model(tw.Model(tw.Gaussian(scale=1), mean=mean), trials))
    ]


@pytest.mark.parametrize(
    ("mean", "options", "expected"),
    [
        (tw.Regression("half + block + mixed"), {}, ["confounded:mean.half"]),
        (tw.By("half"), {}, ["confounded:mean.half"]),
        (tw.Regression("abba"), {}, []),
        (tw.Regression("abba"), {"session": "day"}, ["confounded:mean.abba"]),
        (tw.Regression("trial") + tw.Practice(), {}, []),
        (tw.By("session"), {"session": "day"}, []),
        (tw.Regression("t"), {}, []),
        (tw.Regression("day"), {}, []),
        (tw.Regression("dose"), {}, ["confounded:mean.dose"]),
    ],
)
def test_regressor_collinear_with_time_is_flagged(mean, options, expected):
    assert find_flag_names(mean, **options) == expected


def test_omitted_condition_with_an_effect_is_flagged():
    options = {"y": COLUMNS["block"] + (COLUMNS["mixed"] == "x"), "condition": ["block", "mixed", "subject"]}
    assert find_flag_names(tw.RandomWalk(), **options) == [
        "ignored-condition:block",
        "ignored-condition:mixed",
    ]
    assert find_flag_names(tw.By("block"), **options) == ["ignored-condition:mixed"]
    assert find_flag_names(tw.Regression("block + C(mixed)"), **options) == []


def test_random_walk_does_not_trigger_ignored_condition_flag():
    walks = np.cumsum(np.random.default_rng(0).normal(0, 0.15, (40, TRIAL_COUNT)), axis=1)
    assert not any(
        find_flag_names(y=walk, seed=seed, condition=["block", "mixed"]) for seed, walk in enumerate(walks)
    )


def test_stimulation_is_confounded_with_time_and_theta_is_not(shared):
    model = tw.with_formulas(tw.preset("stationary"), "threshold ~ dbs + theta")
    for _, trials in tw.read(shared / "data" / "cavanagh.csv", correct="response").by_subject():
        assert [str(flag) for flag in find_design_flags(bind_model(model, trials))] == [
            "confounded:threshold.dbs"
        ]
