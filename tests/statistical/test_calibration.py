"""Quick checks of calibration, coverage and model recovery, on data simulated from the priors.

Each threshold holds for any seed and processor: a correct engine fails a comparison with a probability of
about 1e-5. `pytest -m slow` has longer checks, which detect smaller errors.
"""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw

MAX_Z_SCORE = 5
MIN_P_VALUE = 1e-5
NOMINAL_COVERAGE = 0.9


def run_validation(models, dataset_count, **options):
    validation = tw.validate(models, dataset_count, jobs=1, progress=False, **options)
    assert validation.failures.empty
    return validation


def assert_mean_matches(rows, values, expected, max_error):
    """Compare the mean of `values` with `expected`. Only different data sets in `rows` are independent."""
    dataset_means = values.groupby([rows["model"], rows["dataset"]]).mean()
    assert dataset_means.sem() < max_error
    assert dataset_means.mean() == pytest.approx(expected, abs=MAX_Z_SCORE * dataset_means.sem())


def assert_ranks_are_uniform(validation):
    """Test each quantity's ranks, and the dispersion of all ranks together, which has more power."""
    assert validation.calibration["p_value"].min() > MIN_P_VALUE, validation.calibration
    estimates = validation.estimates
    assert_mean_matches(estimates, (estimates["rank"] - 0.5).abs(), expected=0.25, max_error=0.015)


def assert_paths_are_covered(validation):
    assert_mean_matches(validation.paths, validation.paths["coverage"], NOMINAL_COVERAGE, max_error=0.03)


def assert_model_probabilities_are_calibrated(evidence):
    """Check each model's probabilities, and those of the best models, against how often they are true."""
    best_rows = evidence.loc[evidence.groupby(["model", "dataset"])["probability"].idxmax()]
    for rows in [best_rows, *(rows for _, rows in evidence.groupby("fitted"))]:
        probability = rows["probability"]
        true_count = (rows["model"] == rows["fitted"]).sum()
        tolerance = MAX_Z_SCORE * np.sqrt((probability * (1 - probability)).sum())
        assert true_count == pytest.approx(probability.sum(), abs=tolerance)
    # Equal probabilities would also be calibrated.
    assert best_rows["probability"].mean() > 0.5


def test_static_posterior_is_calibrated():
    design = pd.DataFrame({"difficulty": [-1, 0, 1] * 20})
    validation = run_validation("stationary", 100, design=design, formulas="drift ~ difficulty")
    assert set(validation.evidence["engine"]) == {"laplace"}
    assert_ranks_are_uniform(validation)
    # A posterior equal to the prior would also have uniform parameter ranks.
    correlations = validation.recovery.set_index("parameter")["correlation"]
    assert correlations[["threshold", "nondecision"]].min() > 0.6


def test_posterior_of_three_paths_is_calibrated():
    validation = run_validation("mixture", 50, trials=30, accuracy=1)
    assert set(validation.evidence["engine"]) == {"grid"}
    assert_ranks_are_uniform(validation)
    assert_paths_are_covered(validation)


def test_models_are_recovered_with_calibrated_probabilities():
    # The transitions' settings are fixed, so that a fit takes few grid passes.
    drifts = {"constant": tw.Normal(2, 2), "walk": tw.RandomWalk(0.3), "regime": tw.RegimeSwitching(jump=0.1)}
    models = {
        name: tw.Model(tw.Diffusion(), drift=drift, threshold=1.5, nondecision=0.3)
        for name, drift in drifts.items()
    }
    validation = run_validation(models, 40, trials=40)
    assert_paths_are_covered(validation)
    assert_model_probabilities_are_calibrated(validation.evidence)
