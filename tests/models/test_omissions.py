"""Missed trials with no stated deadline."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import trialwise as tw
from trialwise.analysis.forecast import forecast_trials
from trialwise.models.binding import bind_model
from trialwise.models.recording import annotate_recording
from trialwise.models.simulation import simulate_from_prior
from trialwise.observations.base import ObservationModel

INPUTS = Path(__file__).parent / "inputs"
TRUE_VALUES = {"drift": 0.8, "threshold": 2.0, "nondecision": 0.3}
FIXED_MODEL = tw.Model(tw.Diffusion(), lapse=0.1, **TRUE_VALUES)
STATIONARY = tw.preset("stationary")


@dataclass(frozen=True)
class DensityOnly(tw.Diffusion):
    log_survival = ObservationModel.log_survival


def censor_trials(table, limit, omission=0.0, columns=("rt", "correct")):
    missed = (table["rt"] > limit) | (np.random.default_rng(0).random(len(table)) < omission)
    return table.assign(**{name: table[name].mask(missed) for name in columns})


def simulate_table(count, seed=0):
    return tw.simulate("stationary", trials=count, seed=seed, values=TRUE_VALUES)[["rt", "correct"]]


def bind_annotated(model, table, **options):
    return bind_model(model, annotate_recording(tw.read(table, **options), [model]), 0.6)


def compute_terms(bound, **statics):
    values = bound.compute_statics(np.zeros((1, len(bound.priors))))
    return bound.log_likelihood(values | {name: np.array([value]) for name, value in statics.items()})[0]


def test_responses_and_misses_sum_to_one_and_match_simulation():
    times = np.linspace(1e-4, 1.5, 3001)
    table = pd.DataFrame({"rt": [*times, *times, np.nan], "correct": [*[0] * 3001, *[1] * 3001, np.nan]})
    bound = bind_annotated(FIXED_MODEL, table)
    terms = np.exp(compute_terms(bound, omission=0.15))
    expected = [*integrate.simpson(terms[:-1].reshape(2, -1), x=times), terms[-1]]
    assert sum(expected) == pytest.approx(1, abs=1e-4)
    responses = simulate_from_prior(
        bound, np.random.default_rng(0), 20, {"omission": np.array([0.15])}
    ).outcomes["response"]
    actual = [np.mean(responses == 0), np.mean(responses == 1), np.mean(np.isnan(responses))]
    assert actual == pytest.approx(expected, abs=0.006)  # four standard errors


@pytest.mark.parametrize(("limit", "omission"), [(1.5, 0.0), (np.inf, 0.2), (1.8, 0.1)])
def test_recovers_parameters_under_timeouts_and_omissions(limit, omission):
    fit = tw.fit(censor_trials(simulate_table(4000, 1), limit, omission), "stationary", jobs=1)[
        "1", "stationary"
    ]
    expected = pd.Series(TRUE_VALUES | {"omission": omission})
    estimates = fit.parameters.set_index("parameter").loc[expected.index]
    assert np.all(estimates["sd"] < [0.03, 0.04, 0.008, 0.02])
    assert np.all(np.abs(estimates["mean"] - expected) < 3.3 * estimates["sd"])


def test_recovers_parameters_of_the_timeout_file():
    fit = tw.fit(INPUTS / "missed.csv", "stationary", jobs=1)["1", "stationary"]
    means = fit.parameters.set_index("parameter")["mean"]
    assert [means["drift"], means["threshold"]] == pytest.approx([0.8, 2.0], abs=0.08)


def test_complete_millisecond_data_are_not_annotated():
    trials = tw.read(simulate_table(200).round(3))
    assert annotate_recording(trials, [STATIONARY]) is trials


def test_a_stated_deadline_has_no_omission_rate():
    assert (
        "omission"
        not in bind_annotated(STATIONARY, censor_trials(simulate_table(100), 1.5), deadline=1.5).priors
    )


def test_a_model_without_log_survival_scores_the_same_data():
    table = censor_trials(simulate_table(100), 1.2)
    expected, actual = (
        bind_annotated(tw.Model(observation, **TRUE_VALUES), table)
        for observation in (tw.Diffusion(), DensityOnly())
    )
    assert actual.likelihood.comparability_key == expected.likelihood.comparability_key
    np.testing.assert_allclose(compute_terms(actual), compute_terms(expected), atol=1e-5)


def test_a_blank_stimulus_is_marginalised():
    model = FIXED_MODEL.replace(bias=0.7)
    responses = {"rt": [0.5, 0.6, 0.7, 0.9, np.nan], "key": ["a", "b", "b", "b", None], "trial": range(5)}

    def compute_miss_probability(stimulus):
        table = pd.DataFrame(responses | {"shown": ["a", "b", "b", "b", stimulus]})
        return np.exp(
            compute_terms(bind_annotated(model, table, choice="key", stimulus="shown", upper="b"))[-1]
        )

    first, second, blank = map(compute_miss_probability, ("a", "b", None))
    assert abs(first - second) > 0.05
    assert blank == pytest.approx(0.25 * first + 0.75 * second)


@pytest.mark.parametrize("blank_count", [3, 1000])
@pytest.mark.parametrize("description", [tw.Regression("x"), tw.By("x")])
def test_missed_trials_with_a_blank_covariate_are_unscored_in_every_model(blank_count, description):
    table = censor_trials(simulate_table(150), 1.5).assign(x=np.arange(150) % 2 * 1.0)
    missed = table.index[table["rt"].isna()]
    table.loc[missed[:blank_count], "x"] = np.nan
    study = tw.fit(table, {"plain": STATIONARY, "covariate": STATIONARY.replace(drift=description)}, jobs=1)
    for name in study.models:
        assert np.isfinite(study["1", name].log_evidence)
        assert study["1", name].bound.likelihood.censored.sum() == len(missed[blank_count:])


def test_published_models_score_responses_only():
    table = censor_trials(simulate_table(150), 1.5).assign(x=np.arange(150) % 2)
    mixed = tw.fit(table, {"paper": tw.preset("stationary", as_published=True), "own": STATIONARY}, jobs=1)
    modified = tw.fit(table, "stationary", as_published=True, formulas="drift ~ x", jobs=1)
    for fit in (mixed["1", "paper"], mixed["1", "own"], modified["1", "stationary"]):
        assert not fit.bound.likelihood.censored.any()


def test_a_stored_fit_keeps_its_recording_and_its_checks_are_censored(tmp_path):
    table = censor_trials(simulate_table(400), 1.2, 0.05)
    original = tw.fit(table.assign(rt=(table["rt"] * 20).round() / 20), "stationary", out=tmp_path, jobs=1)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "random omissions" in page
    assert "coarse clock" in page
    fit = tw.load(tmp_path)["1", "stationary"]
    assert fit.bound.likelihood.comparability_key == original["1", "stationary"].record.scored
    assert fit.bound.response_window.deadline == pytest.approx(1.225)
    sample = fit.posterior.sample
    np.testing.assert_allclose(sample.predictive.sum(axis=1)[:5], sample.log_likelihood[:5], rtol=1e-5)
    upper_quantile = fit.check_conditions().table.query("statistic == 'q90'").iloc[0]
    assert upper_quantile["median"] == pytest.approx(upper_quantile["observed"], abs=0.06)


def test_pools_subjects_with_and_without_missed_trials():
    limits = [1.3, np.inf, 1.5, np.inf, 1.4]
    tables = [
        censor_trials(simulate_table(300, subject), limit).assign(subject=subject)
        for subject, limit in enumerate(limits)
    ]
    study = tw.fit(pd.concat(tables), "stationary", pool=True, jobs=1)
    means = study.parameters.groupby("parameter")["mean"].agg(["mean", "count"])
    assert means.loc["omission", "count"] == 3
    assert means.loc[["drift", "threshold"], "mean"].tolist() == pytest.approx([0.8, 2.0], abs=0.1)


def test_forecast_infers_the_response_limit_from_earlier_trials():
    table = censor_trials(simulate_table(120), 1.3, 0.05)
    table.loc[115, ["rt", "correct"]] = np.nan
    slower = table.copy()
    slower.loc[119] = 5.0, 1.0
    first, second = (
        forecast_trials(
            STATIONARY, annotate_recording(tw.read(variant), [STATIONARY]), 10, np.random.default_rng(0)
        )
        for variant in (table, slower)
    )
    pd.testing.assert_frame_equal(first[:-1], second[:-1])
    assert np.exp(first["log_density"][5]) == pytest.approx(table["rt"][:110].isna().mean(), abs=0.06)
