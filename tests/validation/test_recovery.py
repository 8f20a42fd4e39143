import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from trialwise.validation import recovery

MODELS = ["b", "a"]


def build_evidence_table(true_indices, first_probabilities):
    """`first_probabilities` are those of the first of MODELS."""
    rows = [
        (MODELS[model], k, fitted, p)
        for k, (model, first_probability) in enumerate(zip(true_indices, first_probabilities, strict=True))
        for fitted, p in zip(MODELS, (first_probability, 1 - first_probability), strict=True)
    ]
    return pd.DataFrame(rows, columns=["model", "dataset", "fitted", "probability"])


def test_confusion_and_calibration_error_of_a_small_case():
    table = build_evidence_table([0, 0, 0, 1, 1], [0.95, 0.93, 0.25, 0.22, 0.05])
    matrix = recovery.tabulate_confusion(table, MODELS).set_index(["model", "chosen"])
    assert matrix["count"].to_dict() == {("b", "b"): 2, ("b", "a"): 1, ("a", "b"): 0, ("a", "a"): 2}
    assert matrix.loc[("b", "a"), ["share", "share_of_wins"]].tolist() == pytest.approx([1 / 3, 1 / 3])
    assert matrix.loc[("a", "a"), "mean_probability"] == pytest.approx((0.78 + 0.95) / 2)
    wilson = stats.binomtest(2, 3).proportion_ci(method="wilson")
    assert matrix.loc[("b", "b"), ["low", "high"]].tolist() == pytest.approx(list(wilson), abs=1e-4)
    error = (2 * abs(1 - 0.94) + 2 * abs(0.5 - 0.235) + 0.05) / 5
    assert recovery.tabulate_calibration_error(table, MODELS)["ece"].tolist() == pytest.approx([error, error])
    curve = recovery.tabulate_reliability(table, MODELS).query("model == 'b'")
    assert curve["frequency"].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(("confidence", "is_calibrated"), [(1, True), (3, False)])
def test_calibration_test_detects_overconfidence(confidence, is_calibrated):
    rng = np.random.default_rng(0)
    true_indices = np.arange(600) % 2
    log_odds = 2 * rng.normal(1 - 2 * true_indices)
    table = recovery.tabulate_calibration_error(
        build_evidence_table(true_indices, special.expit(confidence * log_odds)), MODELS
    )
    assert (table["p_value"] > 0.01).tolist() == [is_calibrated, is_calibrated]
