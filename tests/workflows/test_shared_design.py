"""A parameter name denotes the same quantity in every subject, with and without pooling."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model
from trialwise.models.shared_design import (
    attach_shared_design_state,
    deserialize_design_state,
    serialize_design_state,
)

OPTIONS = {"draws": 20, "jobs": 1, "progress": False, "pictures": False, "report": False, "shuffle": False}


def make_frame():
    """One regression for all. The old group sees higher values of x, and subject 0 never sees level a."""
    rng = np.random.default_rng(0)
    subject = np.arange(6).repeat(60)
    x = np.tile([1.0, 2.0, 3.0], 120) + 4 * (subject >= 3)
    kind = np.where(subject == 0, rng.choice(list("bc"), 360), rng.choice(list("abc"), 360))
    y = 0.5 * x - 2 + 0.4 * (kind == "c") + rng.normal(0, 0.3, 360)
    group = np.where(subject >= 3, "old", "young")
    return pd.DataFrame({"subject": subject, "x": x, "kind": kind, "y": y, "group": group})


def make_model(term):
    return tw.Model(tw.Gaussian("y"), mean=term, sd=0.3)


TERMS = [
    *map(tw.Regression, ["x", "center(x)", "scale(x) * kind", "standardize(x)", "poly(x, 2)", "bs(x, df=3)"]),
    tw.Regression("cr(x, df=3, constraints='center') + C(kind, Sum)"),
    tw.Regression("x + kind") + tw.RandomWalk(),
    tw.By("kind") + tw.RandomWalk(),
]


@pytest.mark.parametrize("term", TERMS, ids=range(len(TERMS)))
def test_pooled_subjects_map_equal_scores_and_covariates_to_equal_values(term):
    frame = make_frame()
    frame.loc[frame.index % 60 < 2, ["x", "kind"]] = np.tile(
        np.array([[4.0, "b"], [4.5, "c"]], object), (6, 1)
    )
    subjects = [trials for _, trials in tw.read(frame).by_subject()]
    model = attach_shared_design_state(make_model(term), subjects, None)
    model = model.with_design_state(deserialize_design_state(serialize_design_state(model.design_state)))
    values = []
    for trials in subjects:
        bound = bind_model(model, trials)
        statics = bound.compute_statics(np.linspace(-1, 0.5, len(bound.priors))[None])
        latent_paths = dict.fromkeys(bound.latent_paths, np.zeros((1, 60)))
        values.append(bound.evaluate_parameters(Latents(statics, latent_paths))["mean"][0, :2])
    np.testing.assert_allclose(values, [values[0]] * 6)
    assert abs(values[0][0] - values[0][1]) > 1e-3


def test_switching_is_centred_on_the_study_under_pooling_and_on_past_trials_in_a_forecast():
    subjects = [trials for _, trials in tw.read(make_frame()).by_subject()]
    model = attach_shared_design_state(make_model(tw.HiddenStates(2, column="x")), subjects, None)
    trials = subjects[0]
    np.testing.assert_allclose(bind_model(model, trials).design["state.x"], trials.table["x"] - 4)
    forecast = replace(trials, frame=trials.frame.assign(held_out=np.arange(60) >= 2))
    np.testing.assert_allclose(bind_model(model, forecast).design["state.x"], trials.table["x"] - 1.5)


@pytest.mark.parametrize(("formula", "slope"), [("x", 0.5), ("scale(x)", 0.5 * make_frame()["x"].std())])
def test_the_range_of_a_covariate_gives_no_group_difference(formula, slope, tmp_path):
    model = make_model(tw.Regression(f"{formula} + kind"))
    study = tw.fit(make_frame(), {"m": model}, pool=True, between="group", out=tmp_path, **OPTIONS)
    table = study.population.set_index("parameter")
    contrasts = table.query("kind == 'contrast'")
    assert (contrasts["mean"].abs() < 3 * contrasts["sd"]).all() and (contrasts["sd"] < 0.4).all()
    assert table.loc[f"mean.{formula}", "mean"] == pytest.approx(slope, rel=0.1)
    assert table.loc["mean.kind[c vs a]", "mean"] == pytest.approx(0.4, abs=0.12)
    assert (study.parameters.groupby("parameter").size() == 6).all()
    for fit in (tw.load(tmp_path)["0", "m"], tw.load(tmp_path, models={"m": model}).unpooled["4", "m"]):
        np.testing.assert_allclose(
            fit.bound.evaluate_parameters(fit.latents)["mean"], fit.posterior.paths["mean"], atol=1e-5
        )
    with pytest.raises(tw.InputError, match="overwrite"):
        tw.fit(
            make_frame().query("subject > 0"),
            {"m": model},
            pool=True,
            between="group",
            out=tmp_path,
            **OPTIONS,
        )


def test_unpooled_intercept_does_not_depend_on_other_subjects():
    frame, models = make_frame(), {"m": make_model(tw.Regression("x"))}
    table = tw.fit(frame, models, **OPTIONS).parameters
    intercepts = table.query("parameter == 'mean.Intercept'")
    assert len(intercepts) == 6 and ((intercepts["mean"] + 1.85).abs() < 0.1 + 3 * intercepts["sd"]).all()
    single_subject = tw.fit(frame.query("subject == 4"), models, **OPTIONS).parameters
    assert single_subject.equals(table.query("subject == '4'").reset_index(drop=True))


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (
            tw.Regression("center(x)"),
            {"mean.Intercept at mean(x)=2", "mean.Intercept at mean(x)=6", "mean.center(x)"},
        ),
        (tw.Regression("center(trial)"), {"mean.Intercept", "mean.center(trial)"}),
        (
            tw.Regression("kind"),
            {"mean.Intercept at kind=a", "mean.Intercept at kind=b"}
            | {"mean.kind[b vs a]", "mean.kind[c vs a]", "mean.kind[c vs b]"},
        ),
        (tw.Normal(0, 1) + tw.Regression("x"), {"mean.offset at x=1", "mean.offset at x=5", "mean.x"}),
    ],
)
def test_unpooled_parameters_with_different_reference_points_have_different_names(term, expected, tmp_path):
    study = tw.fit(make_frame().query("subject in (0, 3)"), make_model(term), out=tmp_path, **OPTIONS)
    for table in (study.parameters, tw.load(tmp_path).parameters, pd.read_csv(tmp_path / "parameters.csv")):
        assert set(table["parameter"]) == expected
