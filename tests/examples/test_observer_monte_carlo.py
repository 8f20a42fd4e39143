import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "observer_monte_carlo.py")


@pytest.mark.parametrize("run_count", [8, pytest.param(50, marks=pytest.mark.slow)])
def test_true_model_wins_and_errors_fall_with_noise(run_count, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--runs", str(run_count), "--out", str(tmp_path)])
    table = runpy.run_path(SCRIPT, run_name="__main__")["summarize_runs"](pd.read_csv(tmp_path / "runs.csv"))
    assert (table.loc["B", "wins"] == run_count).all() and (table.loc["A", "wins"] >= 0.85 * run_count).all()
    assert (table.loc["B", "advantage"] > table.loc["A", "advantage"]).all()
    for _, series in table.groupby("series"):
        assert series["advantage"].is_monotonic_increasing
        assert series["perceptual_error"].is_monotonic_decreasing
        assert series["response_error"].is_monotonic_decreasing
    assert table["covered"].mean() > 0.85
    assert len(list(tmp_path.glob("*.png"))) == 3
