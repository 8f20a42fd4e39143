"""The population's curves, against a closed form and against known curves."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.dynamics.predictors.smooth_basis import SmoothBasis
from trialwise.hierarchical.curves import MAX_NODES, summarize_curves
from trialwise.hierarchical.mixed_model import PopulationOptions
from trialwise.hierarchical.pooling import PoolingOptions, fit_bound_models
from trialwise.hierarchical.population_design import PopulationDesign
from trialwise.hierarchical.specification import HierarchicalPosterior
from trialwise.hierarchical.structure import ModelStructure, PooledModel
from trialwise.models.binding import bind_model
from trialwise.results.population_curves import tabulate_curves

TRUE_CURVES = {
    "old": lambda time: 1.5 * np.exp(-time / 0.1) - 1 / (1 + np.exp((0.6 - time) / 0.08)),
    "young": lambda time: 2.5 * np.exp(-time / 0.1) - 0.5,
}


def simulate_groups(seed, subject_count, trial_count):
    """Return Gaussian outcomes around `TRUE_CURVES`. Every third subject stops early."""
    rng = np.random.default_rng(seed)
    tables = []
    for subject in range(subject_count):
        group = ["old", "young"][subject % 2]
        time = np.linspace(0, 1, trial_count)[: trial_count if subject % 3 else 2 * trial_count // 3]
        mean = TRUE_CURVES[group](time) + rng.normal(0, 0.3) + rng.normal(0, 0.2) * (time - 0.5)
        tables.append(pd.DataFrame({"subject": subject, "group": group, "t": time, "y": rng.normal(mean)}))
    return pd.concat(tables, ignore_index=True)


def build_design(model, frame):
    trials = tw.read(frame)
    subjects = [subject for _, subject in trials.by_subject()]
    pooled = PooledModel.from_model(model, trials, 0.55)
    structure = ModelStructure.from_subjects(pooled, subjects, 0.55)
    design = PopulationDesign.from_structure(structure, trials, trials.subjects, PopulationOptions(), ())
    return design, [bind_model(pooled.subject_model, subject, 0.55) for subject in subjects]


def build_model(formula):
    return tw.Model(tw.Gaussian("y"), mean=tw.Regression(formula), sd=1.0)


def tabulate_posterior(design, posterior):
    return tabulate_curves({"model": "model", **curve} for curve in summarize_curves(design, posterior))


def tabulate_fixed_effects(model, frame, sd=0.0):
    """Return the curves for arbitrary effects, and the static parameters of the average subject."""
    design, _ = build_design(model, frame)
    _, coordinate_count, effect_count = design.specification.design.shape
    effects = np.random.default_rng(0).normal(0, 0.2, (1, effect_count))
    covariances = sd**2 * np.eye(coordinate_count)[None]
    posterior = HierarchicalPosterior(effects, None, None, covariances, None, 1, 1.0, None, {})
    statics = design.specification.space.to_parameters(design.compute_mean_coordinates(effects, {}))
    return tabulate_posterior(design, posterior), {name: value.item() for name, value in statics.items()}


@pytest.fixture(scope="module")
def frame():
    frame = simulate_groups(0, 6, 30)
    rng = np.random.default_rng(1)
    return frame.assign(
        side=rng.choice(["left", "right"], len(frame)), x=rng.normal(size=len(frame)).round(1)
    )


def test_curves_and_bayes_factors_match_a_gaussian_process(tmp_path):
    frame = simulate_groups(1, 6, 45)
    sds = {
        "sd(mean.Intercept)": 0.3,
        "sd(mean.s(t, k=4)[1])": 0.2,
        "sd(mean.s(t, k=4))": 0.1,
        "roughness(mean.s(t, k=4))": 0.5,
        "roughness(mean.s(t, k=4) ~ group)": 0.4,
    }
    priors = {name: tw.LogNormal(np.log(sd), 0.01) for name, sd in sds.items()}
    for name in ("mean.Intercept", "mean.s(t, k=4)[1]"):
        priors |= {name: tw.Normal(0, 2), f"{name} ~ group[young vs old]": tw.Normal(0, 1)}
    model = build_model("s(t, k=4) * group")
    options = {"correlations": False, "population_priors": priors, "shuffle": False, "progress": False}
    study = tw.fit(frame, model, pool=True, jobs=1, out=tmp_path, **options)

    def build_regressors(time, codes, mean_weight=1.0):
        basis = np.column_stack([np.ones(len(time)), SmoothBasis(0, 1, 4).evaluate(time)])
        return np.hstack([mean_weight * basis * [2, 2, 0.5, 0.5, 0.5], codes * basis * [1, 1, 0.4, 0.4, 0.4]])

    regressors = build_regressors(frame["t"].to_numpy(), np.where(frame[["group"]] == "young", 0.5, -0.5))
    deviations = regressors[:, :5] / [2, 2, 0.5, 0.5, 0.5] * [0.3, 0.2, 0.1, 0.1, 0.1]
    is_same_subject = np.equal.outer(*[frame["subject"].to_numpy()] * 2)
    noise = is_same_subject * (deviations @ deviations.T) + np.eye(len(frame))
    covariance = np.linalg.inv(np.eye(10) + regressors.T @ np.linalg.solve(noise, regressors))
    effects = covariance @ regressors.T @ np.linalg.solve(noise, frame["y"])

    table = tw.load(tmp_path).population_trajectories
    time = np.linspace(0, 1, 45)
    rows = {"old": (-0.5, 1), "young": (0.5, 1), "old - young": (-1, 0)}
    assert list(table["group"].unique()) == list(rows)
    for group, curve in table.groupby("group"):
        matrix = build_regressors(time, *rows[group])
        expected_sds = np.sqrt(np.diag(matrix @ covariance @ matrix.T))
        assert curve["trial"].tolist() == list(range(1, 46))
        assert np.abs((curve["mean"] - matrix @ effects) / expected_sds).max() < 0.2
        assert curve["sd"].to_numpy() == pytest.approx(expected_sds, rel=0.12)
        assert (curve["q95"] - curve["q05"]).to_numpy() == pytest.approx(3.29 * expected_sds, rel=0.15)

    def compute_log_evidence(omitted_columns):
        kept = np.delete(regressors, omitted_columns, axis=1)
        return stats.multivariate_normal(cov=noise + kept @ kept.T).logpdf(frame["y"])

    log_bayes_factors = study.population.set_index("parameter")["log_bayes_factor"]
    for term, columns in {"s(t, k=4)": [1, 2, 3, 4], "s(t, k=4):group": [6, 7, 8, 9]}.items():
        expected = compute_log_evidence([]) - compute_log_evidence(columns)
        assert log_bayes_factors[f"term(mean ~ {term})"] == pytest.approx(expected, abs=0.3, rel=0.05)

    written = pd.read_csv(tmp_path / "population_trajectories.csv")
    assert list(written) == ["model", "group", "trial", "parameter", "mean", "sd", "q05", "q95"]
    pd.testing.assert_frame_equal(written, table, check_dtype=False, atol=1e-5)
    assert (tmp_path / "population_trajectories.png").read_bytes().startswith(b"\x89PNG")
    assert "Population curves, with 90% credible intervals" in (tmp_path / "report.html").read_text("utf-8")
    assert len(study.plot_population_trajectories().axes) == 2


@pytest.mark.parametrize("seed_count", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_bands_cover_known_curves(seed_count):
    time = np.linspace(0, 1, 90)
    truth = {group: curve(time) for group, curve in TRUE_CURVES.items()}
    truth["old - young"] = truth["old"] - truth["young"]
    coverages, errors = [], []
    for seed in range(seed_count):
        design, bounds = build_design(build_model("s(trial) * group"), simulate_groups(seed, 12, 90))
        options = PoolingOptions(draws=512, evidence=False)
        posterior = fit_bound_models(design.specification, bounds, np.random.default_rng(seed), options)
        for group, curve in tabulate_posterior(design, posterior).groupby("group"):
            coverages.append(np.mean((curve["q05"] < truth[group]) & (truth[group] < curve["q95"])))
            errors.append(np.mean(np.square(curve["mean"] - truth[group])))
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.35 / np.sqrt(seed_count))
    # The best straight line is off by about 0.35, and the subjects' offsets alone give 0.14.
    assert np.sqrt(np.mean(errors)) < 0.28


def test_beside_a_walk_the_curve_is_that_of_the_median_first_value(frame):
    model = tw.with_formulas(tw.Model(tw.Gaussian("y"), sd=tw.RandomWalk()), "sd ~ s(trial, k=3)")
    table, statics = tabulate_fixed_effects(model, frame, sd=0.3)
    basis = SmoothBasis(1, 30, 3).evaluate(np.arange(1, 31))
    names = [f"sd.s(trial, k=3)[{k}]" for k in (1, 2, 3)]
    median = statics["sd.start"] * np.exp(basis @ [statics[name] for name in names])
    assert set(table["parameter"]) == {"sd"} and set(table["group"]) == {"all"}
    assert table["mean"].to_numpy() == pytest.approx(median)


def test_without_a_pooled_level_the_curve_is_the_regressions_contribution(frame):
    model = tw.with_formulas(tw.Model(tw.Gaussian("y"), mean=tw.HiddenStates(2)), "mean ~ s(trial, k=2)")
    table, statics = tabulate_fixed_effects(model, frame)
    basis = SmoothBasis(1, 30, 2).evaluate(np.arange(1, 31))
    assert set(table["parameter"]) == {"mean[regression]"}
    assert table["mean"].to_numpy() == pytest.approx(
        basis @ [statics[f"mean.s(trial, k=2)[{k}]"] for k in (1, 2)]
    )


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("s(trial, k=3) + side", ["all"]),
        ("s(trial, k=3) + group", ["old", "young", "old - young"]),
        ("s(trial, k=3) * side", ["left", "right", "left - right"]),
        ("s(trial, k=3):group + group", ["old", "young", "old - young"]),
    ],
)
def test_groups_and_interacting_conditions_have_their_own_curves(frame, formula, expected):
    assert list(tabulate_fixed_effects(build_model(formula), frame)[0]["group"].unique()) == expected


def test_other_conditions_are_averaged_and_other_covariates_are_at_their_means(frame):
    table, statics = tabulate_fixed_effects(build_model("s(trial, k=2) + side + x"), frame)
    level = statics["mean.Intercept"] + statics["mean.side[right vs left]"] / 2
    level += statics["mean.x"] * frame["x"].mean()
    basis = SmoothBasis(1, 30, 2).evaluate(np.arange(1, 31))
    expected = level + basis @ [statics[f"mean.s(trial, k=2)[{k}]"] for k in (1, 2)]
    assert table["mean"].to_numpy() == pytest.approx(expected, abs=1e-6)


def test_a_covariate_that_is_not_time_has_its_own_axis(frame):
    table, _ = tabulate_fixed_effects(build_model("s(log(trial), k=3) + s(x, k=3)"), frame)
    axes = table.groupby("parameter")["trial"].agg(list).to_dict()
    assert axes == {"mean ~ s(trial)": list(range(1, 31)), "mean ~ s(x)": sorted(set(frame["x"]))}


def test_a_long_session_is_interpolated_to_every_trial():
    trial_count = 5 * MAX_NODES
    table, statics = tabulate_fixed_effects(build_model("s(trial)"), simulate_groups(0, 3, trial_count))
    basis = SmoothBasis(1, trial_count, 12).evaluate(np.arange(1, trial_count + 1))
    expected = statics["mean.Intercept"] + basis @ [statics[f"mean.s(trial)[{k}]"] for k in range(1, 13)]
    assert table["trial"].tolist() == list(range(1, trial_count + 1))
    assert table["mean"].to_numpy() == pytest.approx(expected, abs=1e-3)
