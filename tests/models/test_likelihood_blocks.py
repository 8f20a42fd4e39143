"""Splitting a bound model into independent likelihood blocks."""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.models.binding import bind_model
from trialwise.models.likelihood_blocks import find_likelihood_blocks

TRIAL_COUNT = 60
BY_CUE = tw.ByCue(tw.LogNormal(-1, 0.5))


def build_table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "rt": rng.uniform(0.3, 0.9, TRIAL_COUNT),
            "correct": 1,
            "stimulus": rng.integers(2, size=TRIAL_COUNT),
            "tone": rng.choice(["low", "high"], TRIAL_COUNT),
            "block": np.arange(TRIAL_COUNT) // 25,
            "x": rng.normal(size=TRIAL_COUNT),
        }
    )


def build_observer_model(observer):
    return tw.preset("observer-static", as_published=True).replace(prediction=observer, sd=BY_CUE)


@pytest.mark.parametrize(
    "model",
    [
        build_observer_model(tw.StaticObserver(BY_CUE)),
        build_observer_model(tw.DynamicObserver(BY_CUE, BY_CUE, reset="block")),
        tw.Model(tw.Gaussian("rt"), lapse=0, mean=tw.By("tone"), sd=BY_CUE),
        tw.Model(
            tw.Gaussian("rt"),
            mean=BY_CUE + tw.Regression("0 + lag(x, fill=0)", priors={"lag(x)": 0.1}),
            sd=0.2,
        ),
    ],
)
def test_block_likelihoods_equal_joint_likelihood(model):
    table = build_table()
    bound = bind_model(model, tw.read(table, cue="tone"))
    blocks = find_likelihood_blocks(bound)
    assert list(blocks) == ["high", "low"]
    assert sorted(name for block in blocks.values() for name in block.priors) == sorted(bound.priors)
    statics = bound.compute_statics(np.random.default_rng(1).standard_normal((4, len(bound.priors))))
    expected = bound.log_likelihood(statics)
    for cue, block in blocks.items():
        block_statics = {name: statics[name] for name in (*block.priors, *block.fixed_values)}
        np.testing.assert_allclose(block.log_likelihood(block_statics), expected[:, table["tone"] == cue])


def test_each_cue_starts_from_its_own_initial_variance():
    table = build_table()
    joint = bind_model(build_observer_model(tw.StaticObserver(BY_CUE)), tw.read(table, cue="tone"))
    statics = joint.compute_statics(np.linspace(-2, 2, len(joint.priors))[None])
    for _, rows in table.groupby("tone"):
        separate = bind_model(joint.model, tw.read(rows, cue="tone"), joint.time_scale)
        np.testing.assert_allclose(
            joint.log_likelihood(statics)[:, rows.index], separate.log_likelihood(statics)
        )


@pytest.mark.parametrize(
    "model",
    [
        tw.Model(tw.Gaussian("rt"), mean=BY_CUE),
        tw.Model(tw.Gaussian("rt"), mean=0.5 + tw.By("tone"), sd=0.2),
        build_observer_model(tw.DynamicObserver(BY_CUE, state="block")),
    ],
    ids=["shared parameter", "centred contrast", "shared learner state"],
)
def test_coupled_cues_are_not_split(model):
    assert find_likelihood_blocks(bind_model(model, tw.read(build_table(), cue="tone"))) == {}


def test_block_without_scored_trials_raises_input_error():
    table = build_table()
    trials = tw.read(table.assign(skip=table["tone"] == "low"), cue="tone", ignore="skip")
    with pytest.raises(tw.InputError, match=r"Cue 'low': .* no trial to score"):
        find_likelihood_blocks(bind_model(tw.Model(tw.Gaussian("rt"), mean=BY_CUE, sd=0.2), trials))
