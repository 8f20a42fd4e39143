"""`estimate_power`: its truth, its rates against a t test, its storage and its errors."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import trialwise as tw
from trialwise.cli import app
from trialwise.errors import FailedFitWarning
from trialwise.hierarchical.mixed_model import PopulationOptions
from trialwise.validation.power_studies import StudyPlan
from trialwise.workflows import power
from trialwise.workflows.designs import resolve_designs

NORMAL_MODEL = tw.Model(tw.Gaussian("y"), mean=tw.Regression("t"), sd=1.0)
DESIGN = pd.DataFrame({"t": np.linspace(-0.5, 0.5, 40)})
GROUP_DESIGN = pd.concat([DESIGN.assign(subject=name, group=name) for name in ("old", "young")])


def estimate_power(subjects=4, trials=20, **options):
    defaults = {"design": DESIGN, "values": {"mean.t": 1.0}, "studies": 2, "jobs": 1, "progress": False}
    return tw.estimate_power(NORMAL_MODEL, subjects, trials, **defaults | options)


def plan_studies(formula, values, subject_count, design=GROUP_DESIGN):
    model = tw.with_formulas(tw.preset("stationary"), formula)
    designs = resolve_designs([model], design, None, None)
    planner = power._build_planners(model, designs, [20], PopulationOptions(), values, 0)[20]
    return planner.plan_studies(subject_count, ())


def test_simulated_subjects_have_the_true_values_in_the_units_of_the_table():
    values = {
        "nondecision": 0.4,
        "sd(nondecision)": 0.1,
        "drift": 1.0,
        "threshold.t": -0.2,
        "threshold.t ~ group[young vs old]": 0.3,
        "sd(threshold.t)": 0.1,
        "cor(nondecision,drift)": 0.6,
    }
    truth = plan_studies("threshold ~ t * group", values, 4000).truth
    subjects = pd.DataFrame(truth.draw_subjects(np.random.default_rng(0)))
    old, young = subjects[:2000], subjects[2000:]
    assert subjects["nondecision"].agg(["mean", "std"]).tolist() == pytest.approx([0.4, 0.1], abs=0.006)
    assert subjects["nondecision"].corr(subjects["drift"]) == pytest.approx(0.6, abs=0.04)
    assert old["threshold.t"].agg(["mean", "std"]).tolist() == pytest.approx([-0.35, 0.1], abs=0.008)
    assert young["threshold.t"].mean() == pytest.approx(-0.05, abs=0.008)
    assert young["threshold.Intercept"].mean() == pytest.approx(old["threshold.Intercept"].mean(), abs=0.02)
    defaults = truth.table.query("source == 'default'").set_index("parameter")["value"]
    assert defaults["threshold.Intercept ~ group[young vs old]"] == 0
    assert subjects["drift"].std() == pytest.approx(defaults["sd(drift)"], rel=0.05)


def test_an_effect_varies_by_half_its_size_unless_it_is_common():
    varying = plan_studies("threshold ~ t", {"threshold.t": -0.4}, 4).truth
    assert dict(varying.table[["parameter", "value"]].to_numpy())["sd(threshold.t)"] == pytest.approx(0.2)
    common = plan_studies("threshold ~ t + (1 | subject)", {"threshold.t": -0.4}, 4).truth
    assert common.draw_subjects(np.random.default_rng(0))["threshold.t"] == pytest.approx(-0.4)


def test_a_true_roughness_draws_a_new_curve_for_each_study():
    truth = plan_studies("drift ~ s(t, k=3)", {"roughness(drift.s(t, k=3))": 0.2}, 3).truth
    rng = np.random.default_rng(0)
    coefficients = np.array([truth.draw_subjects(rng)["drift.s(t, k=3)[2]"] for _ in range(500)])
    assert np.ptp(coefficients, axis=1).max() < 1e-6
    assert coefficients.std() == pytest.approx(0.2, rel=0.12)


def test_the_priors_follow_the_true_response_times():
    plan = plan_studies("threshold ~ t", {"nondecision": 1.5, "threshold.t": 0.1}, 4)
    assert 1.6 < plan.bounds[0].time_scale < 2.3


def compute_t_test_power(effect, subject_count, trial_count, sd):
    slope_variance = sd**2 + 1 / np.square(np.linspace(-0.5, 0.5, trial_count)).sum()
    statistic = stats.nct(subject_count - 1, effect * np.sqrt(subject_count / slope_variance))
    critical_value = stats.t(subject_count - 1).ppf(0.975)
    return statistic.sf(critical_value) + statistic.cdf(-critical_value)


@pytest.mark.parametrize(
    ("effect", "study_count"),
    [
        (0.75, 6),
        pytest.param(0.55, 100, marks=pytest.mark.slow),
        pytest.param(0, 100, marks=pytest.mark.slow),
    ],
)
def test_power_matches_a_t_test_of_the_slopes(effect, study_count, tmp_path):
    values = {"mean.t": effect, "sd(mean.t)": 0.8}
    (row,) = estimate_power(16, 60, values=values, studies=study_count, out=tmp_path).itertuples()
    expected = compute_t_test_power(effect, 16, 60, 0.8)
    assert abs(row.power - expected) < 3 * np.sqrt(expected * (1 - expected) / study_count)
    estimates = pd.read_csv(tmp_path / "power_studies.csv")
    standard_error = np.sqrt((0.8**2 + 12 / 62) / 16)
    assert estimates["mean"].mean() == pytest.approx(effect, abs=3 * standard_error / np.sqrt(study_count))
    assert estimates["sd"].mean() == pytest.approx(standard_error, rel=0.3)


def test_a_bayes_factor_detects_a_group_difference_and_no_null_effect():
    model = tw.Model(tw.Gaussian("y"), mean=tw.Regression("t + group"), sd=1.0)
    values = {"mean.t": 0, "mean.Intercept ~ group[young vs old]": 3, "sd(mean.Intercept)": 0.2}
    table = tw.estimate_power(
        model, 10, design=GROUP_DESIGN, values=values, bayes_factor=10, studies=3, jobs=1, progress=False
    )
    assert dict(table[["effect", "power"]].to_numpy()) == {
        "mean.t": 0,
        "mean.Intercept ~ group[young vs old]": 1,
    }
    assert set(table["trials"]) == {40}


def test_an_interrupted_run_resumes_with_the_same_answer(tmp_path, monkeypatch):
    simulate_and_fit = StudyPlan.simulate_and_fit
    calls = []

    def interrupt_second_study(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return simulate_and_fit(*arguments)

    monkeypatch.setattr(StudyPlan, "simulate_and_fit", interrupt_second_study)
    with pytest.raises(KeyboardInterrupt):
        estimate_power(out=tmp_path / "resumed")
    estimate_power(out=tmp_path / "resumed")
    estimate_power(out=tmp_path / "resumed", interval=0.8)
    assert len(calls) == 3
    monkeypatch.undo()

    estimate_power([4, 5], out=tmp_path / "parallel", jobs=2, interval=0.8)
    resumed, parallel = (
        pd.read_csv(tmp_path / name / "power_studies.csv") for name in ("resumed", "parallel")
    )
    pd.testing.assert_frame_equal(resumed, parallel.query("subjects == 4"))
    assert resumed["mean"].is_unique

    with pytest.raises(tw.InputError, match="differs in its true values"):
        estimate_power(out=tmp_path / "resumed", values={"mean.t": 2})
    estimate_power(out=tmp_path / "resumed", values={"mean.t": 2}, studies=1, overwrite=True)
    assert len(list((tmp_path / "resumed" / "studies").iterdir())) == 1


def test_failed_studies_are_reported_and_not_counted(monkeypatch):
    simulate_and_fit = StudyPlan.simulate_and_fit

    def fail_large_studies(plan, *arguments):
        if len(plan.bounds) > 4:
            raise tw.FitError("no mode")
        return simulate_and_fit(plan, *arguments)

    monkeypatch.setattr(StudyPlan, "simulate_and_fit", fail_large_studies)
    with pytest.warns(FailedFitWarning, match="not counted: 1. Study 1 of 5 subjects"):
        assert estimate_power([4, 5], studies=1)["subjects"].tolist() == [4]
    with pytest.raises(tw.FitError, match="No study could be fitted"):
        estimate_power(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"values": {"mean.time": 1}},
            r"names 'mean.time'.*It has mean.Intercept; sd\(mean.Intercept\); mean.t",
        ),
        ({"values": {"sd(mean.t)": -1}}, "at least 0"),
        ({"values": {"mean.t": np.nan}}, "finite number"),
        ({"values": {"mean.Intercept": 50}}, "no population has mean.Intercept=50"),
        ({"values": {"cor(mean.t, mean.Intercept)": 0.5}}, r"needs sd\(mean.t\) above 0"),
        ({"values": {"term(mean ~ t)": 1}}, "follows from the formula"),
        ({"effects": "term(mean ~ t)"}, "needs `bayes_factor`"),
        ({"interval": 95}, "from 0.5 to 0.99"),
        ({"interval": 0.9, "bayes_factor": 3}, "Give one"),
        ({"subjects": [1, 10]}, "`subjects` must be an integer from 2"),
        ({"subjects": 10**9}, "`subjects` must be an integer"),
        ({"subjects": []}, "is empty"),
        ({"trials": 2.5}, "`trials` must be an integer"),
        ({"subjects": 5000, "trials": 100_000}, "The largest study"),
        ({"subjects": 1000, "trials": 1000, "studies": 100_000}, "All studies together"),
        ({"subjects": 2, "design": GROUP_DESIGN, "between": "group"}, "subjects=2.*at least 3 subjects"),
    ],
)
def test_invalid_requests_are_refused_before_any_output(options, message, tmp_path):
    with pytest.raises(tw.InputError, match=message):
        estimate_power(**options, out=tmp_path / "power")
    assert not (tmp_path / "power").exists()


def test_the_command_writes_the_table_and_states_its_assumptions(tmp_path):
    DESIGN.to_csv(tmp_path / "design.csv", index=False)
    arguments = [
        "power",
        "--model",
        "stationary",
        "--formula",
        "threshold ~ t",
        "--jobs",
        "1",
        "--studies",
        "1",
    ]
    arguments += ["--design", str(tmp_path / "design.csv"), "--out", str(tmp_path), "--trials", "30,60"]
    result = CliRunner().invoke(app, [*arguments, "--set", "threshold.t=-0.2", "--subjects", "3"])
    assert result.exit_code == 0, result.output
    assert "sd(threshold.t)" in result.output and "95% credible interval excludes 0" in result.output
    table = pd.read_csv(tmp_path / "power.csv")
    assert list(table) == ["subjects", "trials", "effect", "power", "error"]
    assert table.iloc[:, :3].to_numpy().tolist() == [[3, 30, "threshold.t"], [3, 60, "threshold.t"]]
    assert (tmp_path / "power.png").read_bytes().startswith(b"\x89PNG")

    result = CliRunner().invoke(app, [*arguments, "--subjects", "3;4"])
    assert result.exit_code == 2 and "separated by commas" in result.output


def test_a_formula_may_read_earlier_outcomes():
    plan = plan_studies("threshold ~ lag(correct, fill=1)", {"threshold.lag(correct)": -0.2}, 3)
    result = plan.simulate_and_fit(["threshold.lag(correct)"], np.random.default_rng(0))
    assert 0 < result["sd"][0] < 1
