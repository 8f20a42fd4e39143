"""Everything that release 0.1.0 stored must open, with the numbers of its own CSV tables."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialwise as tw

RELEASED = Path(__file__).parent / "released"
STUDIES = ["study", "pooled", "learner", "observer"]
FITS = [
    (name, *path.stem.split("__")) for name in STUDIES for path in sorted(RELEASED.glob(f"{name}/fits/*.nc"))
]


def copy_released(name, tmp_path):
    return shutil.copytree(RELEASED / name, tmp_path / name)


def assert_matches_csv(actual, path):
    """Later releases may add columns, so only those of the released table are compared."""
    expected = pd.read_csv(path, dtype={"subject": str})
    assert len(actual) == len(expected) > 0
    for name, column in expected.items():
        if column.dtype.kind in "if" and column.notna().any():
            np.testing.assert_allclose(actual[name].astype(float), column, rtol=1e-6, atol=1e-9, err_msg=name)
        else:
            texts = [
                values.astype(object).fillna("").astype(str).tolist() for values in (actual[name], column)
            ]
            assert texts[0] == texts[1], name


@pytest.mark.parametrize("name", STUDIES)
def test_study_tables_match_released_csv_files(name):
    study = tw.load(RELEASED / name)
    tables = ["evidence", "parameters", "trajectories"]
    if name == "pooled":
        tables += ["population", "population_evidence"]
    for table in tables:
        assert_matches_csv(getattr(study, table), RELEASED / name / f"{table}.csv")
    assert study.failures.empty


@pytest.mark.parametrize(("name", "subject", "model"), FITS)
def test_fit_binds_to_the_priors_and_likelihood_that_were_fitted(name, subject, model):
    fit = tw.load(RELEASED / name).unpooled[subject, model]
    bound, sample = fit.bound, fit.posterior.sample
    assert isinstance(fit.model, tw.Model)
    assert list(bound.priors) == list(sample.values)
    assert bound.likelihood.comparability_key == fit.record.scored
    log_prior = sum(prior.log_density(sample.values[name]) for name, prior in bound.priors.items())
    finite = np.isfinite(log_prior + np.zeros(len(sample.log_prior)))
    np.testing.assert_allclose(np.where(finite, log_prior, 0), sample.log_prior, atol=1e-8)
    draw_count = len(sample.predictive)
    assert draw_count > 0
    if not bound.latent_paths:
        known = {name: np.array([value]) for name, value in bound.fixed_values.items()}
        terms = bound.log_likelihood(known | sample.values)
        np.testing.assert_allclose(terms.sum(axis=1), sample.log_likelihood, rtol=1e-5, atol=1e-3)
        np.testing.assert_allclose(terms[:draw_count], sample.predictive, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "subject", "model"), FITS)
def test_fit_binds_to_the_design_and_paths_that_were_stored(name, subject, model):
    fit = tw.load(RELEASED / name)[subject, model]
    assert fit.design.keys() == fit.bound.design.keys()
    for column, values in fit.design.items():
        np.testing.assert_allclose(fit.bound.design[column], values)
    for parameter, values in fit.bound.evaluate_parameters(fit.latents).items():
        actual, expected = np.broadcast_arrays(values, fit.posterior.paths[parameter])
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=parameter)
    tree = fit.to_datatree()
    assert tree["posterior"].sizes["draw"] == 20
    assert np.isfinite(next(iter(tree["log_likelihood"].data_vars.values()))).all()


@pytest.mark.parametrize("name", STUDIES)
def test_figures_checks_and_report_run(name, tmp_path):
    study = tw.load(copy_released(name, tmp_path))
    assert study.plot("1").axes
    assert study.plot_evidence().axes
    assert np.isfinite(study.check_conditions(draws=10).table["median"]).any()
    assert len(study.check_residuals().table)
    assert len(study.path_means().table)
    page = study.report(shuffle=False, jobs=1, progress=False).read_text(encoding="utf-8")
    assert "could not be" not in page
    assert all(model in page for model in study.models)


def test_stored_checks_are_reused(tmp_path):
    study = tw.load(copy_released("study", tmp_path))
    assert_matches_csv(study.forecast(5, jobs=1, progress=False).table, RELEASED / "study/predictions.csv")
    assert study.check_change(jobs=1, progress=False).table["changed"].tolist() == [False]


def test_new_forecast_agrees_with_released_forecast(tmp_path):
    directory = copy_released("study", tmp_path)
    shutil.rmtree(directory / "checks")
    actual = tw.load(directory)["1", "stationary"].forecast(5).table
    expected = pd.read_csv(RELEASED / "study/predictions.csv").query("model == 'stationary'")
    np.testing.assert_allclose(actual["log_density"], expected["log_density"], atol=0.1)


def test_columns_of_released_fits_remain_available_to_checks():
    means = tw.load(RELEASED / "study")["1", "stationary"].path_means(by="kind", parameters="drift").table
    assert set(means["level"]) == set(pd.read_csv(RELEASED / "trials.csv").query("subject == 1")["kind"])


def test_saved_copy_has_the_released_tables(tmp_path):
    tw.load(RELEASED / "pooled").save(tmp_path / "copy", pictures=False, shuffle=False, report=False)
    copy = tw.load(tmp_path / "copy")
    for table in ("evidence", "parameters", "population"):
        assert_matches_csv(getattr(copy, table), RELEASED / "pooled" / f"{table}.csv")


def test_validation_tables_match_released_csv_files(tmp_path):
    validation = tw.Validation.load(copy_released("validation", tmp_path))
    files = {
        "estimates": "recovery_estimates",
        "evidence": "recovery_evidence",
        "recovery": "recovery",
        "calibration": "calibration",
        "ecdf": "calibration_ecdf",
    }
    for table, stem in files.items():
        assert_matches_csv(getattr(validation, table), RELEASED / "validation" / f"{stem}.csv")
    assert validation.plot_recovery().axes


def test_network_fits_random_walk():
    trials = tw.read(pd.read_csv(RELEASED / "trials.csv").query("subject == 1"))
    study = tw.fit(
        trials, "random-walk", engine="neural", network=RELEASED / "network", jobs=1, progress=False
    )
    assert study.evidence["engine"].tolist() == ["neural"]
    assert np.isfinite(study.trajectories.query("parameter == 'drift'")["mean"]).all()


def test_pooled_study_has_scales_but_no_draws():
    study = tw.load(RELEASED / "pooled")
    assert set(study.parameters["scale"]) == set(study.population["scale"]) == {"identity"}
    assert study.population["log_bayes_factor"].isna().all() and "sd(drift.hard)" in repr(study)
    with pytest.raises(tw.InputError, match="an earlier release pooled it"):
        _ = study.population_draws
