import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "schumacher_2025.py")


def test_bayes_factors_are_of_row_over_column_in_base_ten():
    script = runpy.run_path(SCRIPT)
    odds = np.array([1, 10, 1000, 100])
    evidence = {
        "subject": "1",
        "model": script["MODELS"],
        "log_evidence": np.log(odds),
        "probability": odds / 1111,
    }
    table = script["plot_model_comparison"](SimpleNamespace(evidence=pd.DataFrame(evidence)))[1]
    assert table["log10_bf_over_mixture"].tolist() == pytest.approx([-1, 0, 2, 1])
    assert table["best_for"].tolist() == [0, 0, 1, 0]


def test_network_classification_resumes_and_separates_walks_from_regimes(tmp_path):
    classify_simulations = runpy.run_path(SCRIPT)["classify_simulations"]
    evidence = classify_simulations(10, 768, tmp_path)
    means = evidence.pivot_table("probability", "model", "fitted")
    assert means.loc["random-walk", "random-walk"] > 0.4 > means.loc["regime", "random-walk"]
    assert means.loc["regime", "regime"] > 0.3 > means.loc["random-walk", "regime"]
    (checkpoint,) = tmp_path.iterdir()
    modification_time = checkpoint.stat().st_mtime_ns
    pd.testing.assert_frame_equal(classify_simulations(10, 768, tmp_path), evidence)
    assert checkpoint.stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_script_writes_every_figure_and_table(simulated_data_directory, tmp_path, monkeypatch):
    trials = pd.read_csv(simulated_data_directory / "colour.csv").query("id in (6, 11)")
    trials.to_csv(tmp_path / "two.csv", index=False)
    arguments = [tmp_path / "two.csv", "--out", tmp_path, "--datasets", 5, "--exact-datasets", 1, "--jobs", 1]
    monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, arguments)])
    runpy.run_path(SCRIPT, run_name="__main__")
    figure_names = {path.stem.removeprefix("figure-") for path in tmp_path.glob("figure-*.png")}
    assert figure_names == {"4", "4-exact", "5", "6", "7", "8"}
    assert (pd.read_csv(tmp_path / "effects.csv")["threshold_accuracy_less_speed"] > 0).all()
    cells = pd.read_csv(tmp_path / "figure-6.csv").query("measure == 'rt' and model == 'data'")
    medians = (
        trials.groupby(["speed_condition", "difficulty", "id"])["rt"].median().groupby(level=[0, 1]).median()
    )
    np.testing.assert_allclose(cells["median"], medians)
    assert pd.read_csv(tmp_path / "sensitivity_ranking.csv")["factor"].unique().tolist() == [1, 5]
