"""Mixed-model formulas through `fit`: recovery, stored draws, resuming, and what the user is shown."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import trialwise as tw
from trialwise.cli import app
from trialwise.workflows import hierarchical_fit, subject_fit

OPTIONS = {"pool": True, "draws": 20, "jobs": 1, "progress": False, "pictures": False, "shuffle": False}
SUBJECT_COUNT = 10
TRIAL_COUNT = 40
SLOPES = {"old": 0.2, "young": 1.0}
# `np.cbrt` is not in the allowlist, so a loaded study needs this model again.
MODELS = {
    "slopes": tw.Model(tw.Gaussian("y"), mean=tw.Regression("np.cbrt(x) * group"), sd=0.3),
    "constant": tw.Model(tw.Gaussian("y"), sd=0.3),
}


def build_frame():
    rng = np.random.default_rng(0)
    subject = np.arange(SUBJECT_COUNT).repeat(TRIAL_COUNT)
    group = np.where(subject % 2, "old", "young")
    x = np.tile([0.0, 1.0], len(subject) // 2)
    intercepts, deviations = rng.normal(0, [[0.4], [0.05]], (2, SUBJECT_COUNT))[:, subject]
    y = intercepts + (pd.Series(group).map(SLOPES) + deviations) * x + rng.normal(0, 0.3, len(x))
    return pd.DataFrame({"subject": subject, "group": group, "x": x, "y": y})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tw.fit(build_frame(), MODELS, out=tmp_path_factory.mktemp("mixed"), **OPTIONS)


def test_interaction_agrees_with_the_two_stage_estimate(study):
    means = build_frame().groupby(["group", "subject", "x"])["y"].mean().unstack()
    slopes = (means[1] - means[0]).groupby("group")
    rows = study.population.query("model == 'slopes'").set_index("parameter")
    contrast = rows.loc["mean.np.cbrt(x) ~ group[young vs old]"]
    assert contrast["mean"] == pytest.approx(slopes.mean().diff().iloc[1], abs=0.03)
    assert contrast["sd"] < 0.12 and contrast["log_bayes_factor_error"] < 1
    assert contrast["log_bayes_factor"] == rows.loc["term(mean ~ np.cbrt(x):group)", "log_bayes_factor"] > 4
    assert rows.loc["mean[x=1, group=old]", "mean"] == pytest.approx(means[1]["old"].mean(), abs=0.04)
    assert rows["log_bayes_factor"].isna().equals(rows["log_bayes_factor_error"].isna())
    assert rows.query("kind in ('spread', 'correlation', 'cell')")["log_bayes_factor"].isna().all()


def test_draws_are_stored_and_give_the_table_and_any_contrast(study):
    loaded = tw.load(study.folder)
    draws = loaded.population_draws
    assert list(draws) == ["model", "draw", *loaded.population["parameter"].unique()]
    written = pd.read_csv(study.folder / "population_draws.csv")
    pd.testing.assert_frame_equal(written, draws, check_dtype=False, rtol=1e-6)
    means = draws.groupby("model").mean()
    for row in loaded.population.itertuples():
        assert means.loc[row.model, row.parameter] == pytest.approx(row.mean)
    difference = loaded.estimate_contrast("`mean[x=1, group=old]` - `mean[x=0, group=old]`")
    assert difference["mean"] == pytest.approx(means.loc["slopes", "mean.np.cbrt(x)[group=old]"], abs=1e-3)
    with pytest.raises(tw.InputError, match=r"no column 'mean\.z'"):
        loaded.estimate_contrast("`mean.z` - 1")
    with pytest.raises(tw.InputError, match="pooled no model 'other'"):
        loaded.to_datatree("other")


def test_datatree_has_the_population_and_the_subjects(study):
    tree = tw.load(study.folder).to_datatree("slopes")
    posterior = tree["posterior"]
    assert posterior["sd(mean.Intercept)"].dims == ("chain", "draw")
    expected = study.parameters.query("parameter == 'mean.Intercept'").set_index("subject")["mean"]
    actual = posterior["mean.Intercept|subject"].mean(["chain", "draw"]).to_series()
    np.testing.assert_allclose(actual[expected.index], expected, atol=0.03)
    np.testing.assert_allclose(tree["observed_data"]["y"], build_frame()["y"])
    np.testing.assert_array_equal(tree["constant_data"]["subject_index"], build_frame()["subject"])


def test_loaded_study_accepts_the_model_with_its_mixed_formula(study):
    fit = tw.load(study.folder, models=MODELS)["0", "slopes"]
    assert list(fit.bound.priors) == ["mean.Intercept", "mean.np.cbrt(x)"]
    assert "group" not in fit.trials.table


def test_terminal_and_report_lead_with_the_pooled_result(study):
    text = " ".join(repr(study).split())
    assert text.index("slopes has the highest marginal likelihood for the 10") < text.index("Without pooling")
    assert "Evidence for an effect: mean ~ np.cbrt(x)" in text
    page = (study.folder / "report.html").read_text(encoding="utf-8")
    assert page.index("slopes has the highest marginal likelihood") < page.index("Posterior predictive check")
    assert 'alt="Population effects under slopes"' in page and "mean ~ np.cbrt(x) * group" in page
    labels = [tick.get_text() for axes in study.plot_population().axes for tick in axes.get_yticklabels()]
    assert {"mean.np.cbrt(x) ~ group[young vs old]", "cor(mean.Intercept, mean.np.cbrt(x))"} <= set(labels)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({}, {"correlations": False}, "the default `correlations`"),
        ({}, {"population_priors": {"mean": tw.Normal(0, 1)}}, "the default `population_priors`"),
        (
            {"slopes": MODELS["slopes"].replace(mean=tw.Regression("np.cbrt(x) + group"))},
            {},
            r"'slopes' has other formulas \(mean ~ np.cbrt\(x\) \* group\)",
        ),
    ],
)
def test_other_pooling_options_do_not_replace_results(study, models, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.fit(build_frame(), MODELS | models, out=study.folder, **OPTIONS | options)
    assert tw.load(study.folder).population_draws.equals(study.population_draws)


def test_rerun_pools_only_the_model_whose_draws_are_missing(study, tmp_path, monkeypatch):
    study.save(tmp_path, pictures=False, shuffle=False, report=False)
    (tmp_path / "pooled" / "populations" / "constant.nc").unlink()
    with pytest.raises(tw.InputError, match=r"constant\.nc is missing"):
        _ = tw.load(tmp_path).population_draws
    pooled_names = []
    fit_pooled_model = hierarchical_fit.fit_pooled_model

    def record_call(model, name, *arguments, **options):
        pooled_names.append(name)
        return fit_pooled_model(model, name, *arguments, **options)

    monkeypatch.setattr(hierarchical_fit, "fit_pooled_model", record_call)
    monkeypatch.setattr(subject_fit, "run_subject_fit", None)
    resumed = tw.fit(build_frame(), MODELS, out=tmp_path, report=False, **OPTIONS)
    assert pooled_names == ["constant"]
    pd.testing.assert_frame_equal(resumed.population, study.population)


def run_command(tmp_path, *arguments):
    frame = build_frame().query("subject < 4")
    frame.assign(rt=0.4 + 0.1 * np.exp(frame["y"] / 2)).to_csv(tmp_path / "in.csv", index=False)
    (tmp_path / "model.py").write_text("import trialwise as tw\ntimes = tw.Model(tw.Gaussian('rt'))")
    options = ["--pool", "--draws", "20", "--jobs", "1", "--no-pictures", "--no-report", "--no-shuffle"]
    paths = [
        str(tmp_path / "in.csv"),
        "--model",
        f"{tmp_path / 'model.py'}:times",
        "--out",
        str(tmp_path / "out"),
    ]
    return CliRunner().invoke(app, ["fit", *paths, *options, *arguments])


def test_command_takes_clauses_priors_and_independence(tmp_path):
    options = ["--formula", "sd ~ x + (1 | subject)", "--population-prior", "sd.x = Normal(0.3, 0.001)"]
    result = run_command(tmp_path, *options, "--no-correlations")
    assert result.exit_code == 0, result.output
    population = pd.read_csv(tmp_path / "out" / "population.csv").set_index("parameter")
    assert population.loc["sd.x", "mean"] == pytest.approx(0.3, abs=0.003)
    assert "sd(sd.x)" not in population.index and "correlation" not in set(population["kind"])
    assert population.loc[["mean", "sd.x", "sd[x=1]"], "scale"].tolist() == ["identity", "log", "identity"]
    parameters = pd.read_csv(tmp_path / "out" / "parameters.csv")
    scales = dict(parameters[["parameter", "scale"]].to_numpy())
    assert scales == {"mean": "identity", "sd.Intercept": "log", "sd.x": "log"}
    assert "--no-correlations" in run_command(tmp_path, *options).output


@pytest.mark.parametrize(
    "text", ["mean", "mean=0.5", "mean=Cauchy(0, 1)", "mean=Normal(0, 1, 2)", "mean=Normal(a)"]
)
def test_command_refuses_an_invalid_prior(text, tmp_path):
    result = run_command(tmp_path, "--population-prior", text)
    assert result.exit_code != 0 and "needs a name and a valid prior" in " ".join(result.output.split())
