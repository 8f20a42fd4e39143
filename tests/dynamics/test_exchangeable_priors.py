"""The default prior is exchangeable over a factor's levels, and no term is dropped."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import trialwise as tw
from trialwise.analysis.sensitivity.reweighting import was_sampled_under_model_priors
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.hierarchical.between_subjects import BetweenTerm, read_between_column
from trialwise.models.binding import bind_model
from trialwise.models.simulation import simulate_from_prior

TRIAL_COUNT = 96
VERSION_1_DIRECTORY = Path(__file__).parent / "version_1"


def make_frame(labels="abcd", is_swapped=False):
    rng = np.random.default_rng(0)
    flag = (rng.random(TRIAL_COUNT) < 0.3) != is_swapped
    columns = {"kind": np.array(list(labels))[rng.choice(4, TRIAL_COUNT, p=[0.4, 0.3, 0.15, 0.15])]}
    columns |= {"side": np.where(flag, "left", "right"), "flag": flag * 1, "x": rng.normal(5, 1, TRIAL_COUNT)}
    return pd.DataFrame(columns | {"y": rng.standard_normal(TRIAL_COUNT)})


def bind_mean(term, frame):
    return bind_model(tw.Model(tw.Gaussian("y"), mean=term, sd=1.0), tw.read(frame))


def compute_prior_covariance(term, frame):
    """The prior covariance of the mean between trials, given any path. All of it is linear in the scores."""
    model = bind_mean(term, frame)
    scores = np.vstack([np.zeros(len(model.priors)), 0.01 * np.eye(len(model.priors))])
    latent_paths = dict.fromkeys(model.latent_paths, np.zeros((1, TRIAL_COUNT)))
    values = model.evaluate_parameters(Latents(model.compute_statics(scores), latent_paths))["mean"]
    slopes = (values[1:] - values[0]) / 0.01
    return slopes.T @ slopes


FORMULAS = [
    "kind",
    "side",
    "flag",
    "kind * side",
    "kind * flag",
    "kind:side",
    "kind * x",
    "kind + kind:x",
    "x:kind",
    "0 + kind + side",
    "0 + x + kind",
    "side * poly(x, 2)",
    "side + I(x > 5) * kind",
]
TERMS = [
    *map(tw.Regression, FORMULAS),
    tw.Regression("kind * side") + tw.RandomWalk(),
    tw.Regression("kind * x") + tw.RandomWalk(),
    tw.with_formulas(tw.Model(tw.Gaussian("y"), mean=tw.Normal(0, 1)), "mean ~ kind + flag").parameters[
        "mean"
    ],
    tw.By("kind") + tw.RandomWalk(),
    tw.By("side") + tw.By("kind"),
]


@pytest.mark.parametrize("term", TERMS, ids=range(len(TERMS)))
@settings(max_examples=4)
@given(st.permutations("abcd"), st.booleans())
def test_renaming_levels_leaves_the_prior_unchanged(term, labels, is_swapped):
    expected = compute_prior_covariance(term, make_frame())
    renamed = compute_prior_covariance(term, make_frame(labels, is_swapped))
    np.testing.assert_allclose(renamed, expected, atol=1e-7 * expected.max())


@pytest.mark.parametrize("coding", ["Sum", "Helmert", "Treatment('c')", "Diff"])
def test_the_choice_of_contrasts_leaves_the_prior_unchanged(coding):
    recoded = compute_prior_covariance(tw.Regression(f"C(kind, {coding}) * x"), make_frame())
    expected = compute_prior_covariance(tw.Regression("kind * x"), make_frame())
    np.testing.assert_allclose(recoded, expected, atol=1e-7 * expected.max())


@pytest.mark.parametrize("labels", ["abcd", "dbca"])
def test_evidence_and_contrasts_match_independent_level_effects(labels):
    frame = make_frame(labels)
    frame["y"] += 4 * (frame["kind"] == labels[0])
    model = bind_mean(tw.Regression("kind"), frame)
    posterior = run_inference(model, InferenceOptions(), np.random.default_rng(0))
    constant = model.declarations["mean"].constant_prior
    variance = model.declarations["mean"].prior_scale ** 2
    levels = variance + variance / 2 * (np.eye(4) - 1 / 4)
    cells = pd.get_dummies(frame["kind"]).to_numpy(dtype=float)
    covariance, residuals = (
        cells @ levels @ cells.T + np.eye(TRIAL_COUNT),
        frame["y"] - constant.quantile(0.5),
    )
    assert posterior.error < 0.05 and was_sampled_under_model_priors(model, posterior.sample)
    assert posterior.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=covariance).logpdf(residuals), abs=0.15
    )
    means = constant.quantile(0.5) + levels @ cells.T @ np.linalg.solve(covariance, residuals)
    for name, expected in {"mean.Intercept": means[0], "mean.kind[d vs a]": means[3] - means[0]}.items():
        mean, sd, _ = posterior.sample.summarize_parameter(name, [0.5])
        assert mean == pytest.approx(expected, abs=0.15 * sd)
    approximation = tw.variational_laplace(frame, model.model)
    assert approximation.mean["mean.kind[d vs a]"] == pytest.approx(means[3] - means[0], abs=1e-3)
    assert approximation.free_energy == pytest.approx(posterior.log_evidence, abs=0.15)


def test_named_priors_and_numbers_apply_to_the_reported_coefficients():
    priors = {"kind[b vs a]": tw.Normal(1, 0.1), "kind[c vs a]": 2.0}
    model = bind_mean(tw.Regression("kind", priors=priors), make_frame())
    scores = np.random.default_rng(0).standard_normal((6, 3))
    statics = model.compute_statics(scores)
    np.testing.assert_allclose(statics["mean.kind[b vs a]"], 1 + 0.1 * scores[:, 1])
    level_mean = statics["mean.Intercept"] + sum(statics[f"mean.kind[{level} vs a]"] for level in "bcd") / 4
    np.testing.assert_allclose(level_mean, model.declarations["mean"].constant_prior.from_score(scores[:, 0]))


def test_simulation_with_a_fixed_slope_keeps_the_parameter_within_its_prior():
    model = bind_mean(tw.Regression("x"), make_frame().assign(x=2000 + np.arange(TRIAL_COUNT)))
    simulation = simulate_from_prior(model, np.random.default_rng(0), 50, {"mean.x": np.array([0.5])})
    assert (simulation.statics["mean.x"] == 0.5).all()
    assert (
        np.abs(model.declarations["mean"].constant_prior.score(simulation.parameters["mean"][:, 0])).max() < 5
    )


@given(st.permutations("abcd"))
@settings(max_examples=5)
def test_renaming_groups_leaves_the_population_prior_unchanged(labels):
    covariances = []
    for names in ("abcd", labels):
        trials = tw.read(make_frame(names).assign(subject=np.arange(TRIAL_COUNT)))
        factors = [read_between_column(trials, name, trials.subjects[:20]) for name in ("kind", "x")]
        matrix = np.hstack([BetweenTerm((factor,)).encode_subjects(20) for factor in factors])
        covariances.append(matrix @ matrix.T)
    np.testing.assert_allclose(*covariances, atol=1e-12)


@pytest.mark.parametrize(
    "group", ["old", pd.Categorical(["old"] * TRIAL_COUNT, ["young", "old"]), 0, 1, True]
)
@pytest.mark.parametrize("formula", ["x * group", "x + C(group)", "x + x:group"])
def test_a_term_that_is_constant_within_the_subject_raises(formula, group):
    with pytest.raises(tw.InputError, match=r"term .*group|group.* (never varies|follows)") as error:
        bind_mean(tw.Regression(formula), make_frame().assign(group=group))
    assert "put it in a formula and pass `pool=True`" in str(error.value)


def test_by_with_one_level_raises_beside_a_path():
    with pytest.raises(tw.InputError, match=r"By\('group'\) has only one level.*`pool=True`"):
        bind_mean(tw.By("group") + tw.RandomWalk(), make_frame().assign(group="old"))


@pytest.mark.parametrize("name", ["static", "path"])
def test_fits_of_design_version_1_are_bound_as_they_were_fitted(name):
    """Their formulas have a covariate far from 0, factors, and a term that was dropped."""
    fit = tw.load(VERSION_1_DIRECTORY)["1", name]
    for parameter, values in fit.bound.evaluate_parameters(fit.latents).items():
        stored = fit.posterior.paths[parameter]
        np.testing.assert_allclose(np.broadcast_to(values, stored.shape), stored, rtol=1e-4, atol=1e-5)
    assert was_sampled_under_model_priors(fit.bound, fit.posterior.sample)
