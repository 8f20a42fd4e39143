"""The checks as users method_name them, on a Fit and on a Study."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.fitting.task import FitTask
from trialwise.plots.style import encode_png

MODELS = {
    "walk": tw.Model(tw.Diffusion(), drift=tw.RandomWalk(), threshold=1.5, nondecision=0.3),
    "constant": tw.Model(tw.Diffusion(), threshold=1.5, nondecision=0.3),
}
QUIET = {"jobs": 1, "progress": False}
MINIMAL = {"draws": 50, "pictures": False, "report": False, **QUIET}


@pytest.fixture(scope="module")
def table():
    design = pd.DataFrame(
        {"kind": np.tile(np.repeat(["easy", "hard"], 40), 2), "one": "$x$", "many": np.arange(160) * 37 % 160}
    )
    truth = tw.Model(
        tw.Diffusion(), drift=tw.By("kind", {"easy": 4.0, "hard": 0.2}), threshold=1.5, nondecision=0.3
    )
    tables = [
        tw.simulate(model, design=design, seed=seed).assign(subject=name)
        for seed, (name, model) in enumerate({"=1+1": truth, "b": truth.replace(drift=1.0)}.items())
    ]
    return pd.concat(tables, ignore_index=True)


@pytest.fixture(scope="module")
def study(table, tmp_path_factory):
    trials = tw.read(table, condition=["kind", "one", "many"])
    return tw.fit(trials, MODELS, out=tmp_path_factory.mktemp("checked"), forecast=8, **MINIMAL)


def test_fit_writes_change_and_prediction_tables(study):
    change = pd.read_csv(study.folder / "change.csv")
    assert list(change)[:4] == ["subject", "model", "log_bayes_factor", "changed"]
    assert change[["subject", "changed"]].to_numpy().tolist() == [["'=1+1", True], ["b", False]]
    predictions = pd.read_csv(study.folder / "predictions.csv")
    assert list(predictions)[:9] == [
        "subject",
        "model",
        "row",
        "trial",
        "log_density",
        "rt_median",
        "rt_q05",
        "rt_q95",
        "p_correct",
    ]
    assert predictions["row"].tolist() == [*range(152, 160)] * 2 + [*range(312, 320)] * 2
    assert not (study.folder / "report.html").exists()
    assert "changed in 1 of 2 subjects" in repr(study)


@pytest.mark.parametrize(
    "method_name",
    [
        *("check_conditions", "check_quantile_probability", "check_conditional_accuracy", "check_series"),
        *("check_residuals", "path_means", "path_contrasts", "path_jumps", "path_events"),
    ],
)
def test_study_check_contains_each_fits_rows_and_plots_them(study, method_name):
    arguments = ["kind"] if method_name == "path_events" else []
    study_check = getattr(study, method_name)(*arguments, model="walk")
    fit_check = getattr(study["b", "walk"], method_name)(*arguments)
    pd.testing.assert_frame_equal(
        study_check.table.query("subject == 'b'").reset_index(drop=True), fit_check.table
    )
    assert fit_check.group is None
    assert study_check.group["subjects"].max() == 2
    assert study_check.plot("b").texts[0].get_text().endswith("subject b, walk")
    assert encode_png(study_check.plot()).startswith(b"\x89PNG")


def test_contrasts_default_to_each_subjects_best_model(study):
    rows = study.path_contrasts("kind", "drift").table
    assert rows["model"].tolist() == ["walk", "constant"]
    assert rows["q95"][0] < -2
    assert rows["mean"][1] == 0


def test_prior_predictive_intervals_are_wider_than_posterior_ones(study, table):
    unfitted = tw.check_prior(tw.read(table, condition="kind"), MODELS["constant"]).table
    prior, posterior = (
        study.check_conditions("kind", model="constant", prior=prior).table for prior in (True, False)
    )
    pd.testing.assert_series_equal(unfitted["observed"], posterior["observed"])
    for prior_table in unfitted, prior:
        assert (prior_table["q95"] - prior_table["q05"]).mean() > 2 * (
            posterior["q95"] - posterior["q05"]
        ).mean()


def test_stored_checks_are_loaded_copied_and_recomputed_if_damaged(study, tmp_path, monkeypatch):
    expected = study.forecast(8, **QUIET)
    with monkeypatch.context() as patch:
        patch.setattr(FitTask, "from_stored_fit", lambda *_: pytest.fail("a stored result was recomputed"))
        tw.load(study.folder).save(tmp_path, pictures=False, report=False)
        pd.testing.assert_frame_equal(tw.load(tmp_path).forecast(8, **QUIET).table, expected.table)
        assert tw.load(tmp_path).check_change(**QUIET).table["changed"].tolist() == [True, False]
    for name in "change.csv", "predictions.csv":
        assert (tmp_path / name).read_bytes() == (study.folder / name).read_bytes()
    corrupt_path, stale_path = sorted(tmp_path.glob("checks/forecast-8-1/*constant.json"))
    corrupt_path.write_text("{")
    stale_path.write_text(
        json.dumps(json.loads(stale_path.read_text()) | {"fingerprint": {}, "result": {"pit": [0]}})
    )
    pd.testing.assert_frame_equal(tw.load(tmp_path).forecast(8, **QUIET).table, expected.table)
    assert expected.plot().texts[0].get_text() == "Calibration of the forecasts"
    assert expected.plot("b").texts[0].get_text().endswith("one step ahead: subject b")


def test_overwrite_deletes_stale_check_results(study, table, tmp_path):
    shutil.copytree(study.folder, tmp_path, dirs_exist_ok=True)
    tw.fit(
        table[table["subject"] == "b"], {"new": MODELS["constant"]}, out=tmp_path, overwrite=True, **MINIMAL
    )
    assert [path.name for path in tmp_path.glob("checks/**/*.json")] == ["b__new.json"]
    assert not (tmp_path / "predictions.csv").exists()


@pytest.mark.parametrize("pool", [False, True])
def test_last_trial_does_not_affect_earlier_forecasts(table, pool):
    changed = table.copy()
    changed.loc[319, "rt"] = 0.31 if table["rt"][319] > table["rt"].median() else 7.0
    first, second = (
        tw.fit(trials, {"constant": MODELS["constant"]}, pool=pool, forecast=3, **MINIMAL).forecast(3).table
        for trials in (table, changed)
    )
    pd.testing.assert_frame_equal(first[:-1], second[:-1], check_exact=True)
    assert first["log_density"].iloc[-1] != second["log_density"].iloc[-1]


def test_forecast_longer_than_the_series_is_rejected_before_fitting(table, tmp_path):
    with pytest.raises(tw.InputError, match="Forecast at most 150"):
        tw.fit(table, MODELS, out=tmp_path / "out", forecast=200)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("run_check", "message"),
    [
        (lambda study: study.path_contrasts("one"), "two levels"),
        (lambda study: study.path_events("one"), "marks no event"),
        (lambda study: study.path_means("colour"), "colour"),
        (lambda study: study.path_means(parameters="bias"), "no path named 'bias'"),
        (lambda study: study.path_jumps(model="constant"), "Only latent paths jump"),
        (lambda study: study.check_series(model="levy"), "no model 'levy'"),
        (lambda study: study.check_series(0), "`window` must be an integer .* got 0"),
        (lambda study: study.check_series().plot("c"), "no subject 'c'"),
        (lambda study: study.forecast(0), "`forecast` must be an integer .* got 0"),
        (lambda study: study.report(ahead=3), "`ahead=3` requires `forecast`"),
    ],
)
def test_invalid_check_arguments_raise_input_error(study, run_check, message):
    with pytest.raises(tw.InputError, match=message):
        run_check(study)


@pytest.mark.filterwarnings("ignore")
def test_arviz_plots_a_fit_with_a_latent_path(study):
    az, pyplot = pytest.importorskip("arviz"), pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    tree = study["b", "walk"].to_datatree()
    data = az.from_datatree(tree) if az.__version__ < "1" else tree
    az.plot_forest(data, var_names=["drift.sigma", "drift"], coords={"trial": [1, 2]})
    axes = pyplot.gcf().axes
    texts = [text.get_text() for panel in axes for text in (*panel.get_yticklabels(), *panel.texts)]
    pyplot.close("all")
    assert any("drift.sigma" in text for text in texts)
