"""The acceptance criteria of a trained network."""

import pandas as pd
import pytest

from trialwise.validation.network_assessment import Assessment


def build_assessment(coverage=0.9, coverage_error=0.01, rmse=0.5, distance=0.2, ece=0.01, p_value=0.5):
    row = {"model": "walk", "parameter": "drift", "rmse": rmse}
    return Assessment(
        {"seconds": 60, "trials": 1000, "device": "cpu"},
        100,
        pd.DataFrame([row | {"prior_sd": 2.0, "coverage": coverage, "coverage_error": coverage_error}]),
        pd.DataFrame([row | {"exact_rmse": 0.5, "distance": distance}]),
        pd.DataFrame([{"model": "walk", "chosen": "walk", "share": 1.0}]),
        pd.DataFrame([{"model": "walk", "ece": ece, "p_value": p_value}]),
    )


@pytest.mark.parametrize(
    "values",
    [{}, {"coverage": 0.8, "coverage_error": 0.03}, {"rmse": 0.7}, {"distance": 1}, {"ece": 0.1}],
    ids=str,
)
def test_deviations_within_sampling_error_pass(values):
    assessment = build_assessment(**values)
    assert assessment.problems == []
    assert repr(assessment).endswith("Verdict: no check failed.")


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"coverage": 0.8}, "90% intervals of drift in walk cover 80%."),
        ({"coverage": 0.99}, "90% intervals of drift in walk cover 99%."),
        ({"rmse": 0.7, "distance": 1}, "The error of drift in walk is 1.40 times the exact one."),
        ({"ece": 0.1, "p_value": 0.001}, "The probability of walk has a calibration error of 0.100."),
    ],
)
def test_each_failed_check_is_reported(values, problem):
    assessment = build_assessment(**values)
    assert assessment.problems == [problem]
    assert "Verdict: train longer" in repr(assessment)
    assert repr(assessment).endswith(problem)
