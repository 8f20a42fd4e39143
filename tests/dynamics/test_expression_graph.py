"""The expression graph of a bound model, and the metadata of its static parameters."""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.dynamics.core.expressions import (
    DataNode,
    IndexedStaticNode,
    LatentPathNode,
    Latents,
    LinearPredictorNode,
    StaticNode,
)
from trialwise.models.binding import bind_model

TRIAL_COUNT = 12
TABLE = pd.DataFrame(
    {
        "y": np.sin(np.arange(TRIAL_COUNT)),
        "x": np.arange(TRIAL_COUNT) % 5,
        "kind": ["a", "b"] * 6,
        "tone": ["low.1", "low.1", "high[2]"] * 4,
    }
)


def bind_mean(description):
    return bind_model(tw.Model(tw.Gaussian("y"), mean=description, sd=1.0), tw.read(TABLE, cue="tone"))


@pytest.mark.parametrize(
    ("description", "leaf_types"),
    [
        (tw.Normal(0, 1), [StaticNode]),
        (tw.ByCue(tw.Normal(0, 1)), [IndexedStaticNode]),
        (tw.Regression("x") + tw.RandomWalk(), [LinearPredictorNode, LatentPathNode]),
        (tw.By("kind", tw.RandomWalk()), [DataNode, LatentPathNode, LatentPathNode]),
        (tw.HiddenStates(2).values(0.0, 1.0), [LatentPathNode, StaticNode, StaticNode]),
    ],
)
def test_leaves_have_expected_types_and_reproduce_value(description, leaf_types):
    bound = bind_mean(description)
    node = bound.parameters["mean"]
    assert [type(leaf) for leaf in node.iterate_leaves()] == leaf_types
    assert set(node.iterate_leaves()) <= set(node.iterate_nodes())
    rng = np.random.default_rng(0)
    statics = bound.compute_statics(rng.standard_normal((3, len(bound.priors))))
    latents = Latents(
        statics, {name: path.sample(statics, rng, 3) for name, path in bound.latent_paths.items()}
    )
    shape = (3, TRIAL_COUNT)
    one_trial = node.evaluate_from_leaves(lambda leaf: np.broadcast_to(leaf.evaluate(latents), shape)[:, 5])
    np.testing.assert_array_equal(one_trial, np.broadcast_to(node.evaluate(latents), shape)[:, 5])


def test_selection_restricts_each_path_to_its_level():
    masks = bind_mean(tw.By("kind", tw.RandomWalk())).parameters["mean"].latent_paths
    np.testing.assert_array_equal(masks["mean[a]"], TABLE["kind"] == "a")
    np.testing.assert_array_equal(masks["mean[b]"], TABLE["kind"] == "b")


@pytest.mark.parametrize(
    ("description", "name", "expected"),
    [
        (tw.ByCue(tw.Normal(0, 1)), "mean[high[2]]", ("mean", "value", None, (("cue", "high[2]"),))),
        (tw.By("kind", tw.RandomWalk()), "mean.sigma", ("mean", "transition", "sigma", ())),
        (
            tw.By("kind", tw.RandomWalk(), share=False),
            "mean[b].sigma",
            ("mean", "transition", "sigma", (("kind", "b"),)),
        ),
        (tw.By("kind") + tw.RandomWalk(), "mean[b]", ("mean", "difference", None, (("kind", "b"),))),
        (tw.Regression("x"), "mean.x", ("mean", "coefficient", "x", ())),
        (tw.Shared("arousal", tw.RandomWalk()), "arousal.sigma", ("arousal", "transition", "sigma", ())),
        (tw.HiddenStates(2), "mean[state 1].rise", ("mean", "gap", "rise", (("state", "state 1"),))),
        (tw.Practice(), "mean.rate", ("mean", "practice_rate", "rate", ())),
    ],
)
def test_static_parameter_metadata(description, name, expected):
    bound = bind_mean(description)
    record = bound.static_parameters[name]
    assert (record.owner, record.role, record.attribute, record.levels) == expected
    assert bound.static_parameters.keys() == bound.priors.keys() | bound.fixed_values.keys()
