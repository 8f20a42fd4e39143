"""Run the R blocks of docs/r.md, and exchange CSV files with R."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.storage.store import ResultStore

pytestmark = pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")

PAGE = Path(__file__).parents[1] / "docs" / "r.md"
PAGE_ASSERTIONS = """
stopifnot(
  nrow(evidence) == 8,
  with(evidence, sum(log_evidence[model == "effect"]) > sum(log_evidence[model == "null"])),
  abs(subset(population, parameter == "drift.difficulty[hard vs easy]")$mean + 1.5) < 0.6,
  length(ratio) >= 500, abs(median(ratio) - 0.4) < 0.2,
  identical(is.na(trials$drift), trials$practice),
  with(subset(trials, !practice), all(drift[difficulty == "hard"] < min(drift[difficulty == "easy"]))),
  identical(estimates$subject[!trials$practice], as.character(trials$subject[!trials$practice])),
  length(subject_effect) == 500
)
reported <- subset(
  read_table("results/parameters.csv"), subject == "P1" & parameter == "drift.difficulty[hard vs easy]"
)
stopifnot(abs(mean(subject_effect) - reported$mean) < 0.25 * reported$sd)
for (path in list.files(pattern = "csv$", recursive = TRUE)) {
  stopifnot(!any(grepl("(^|,)(True|False)(,|$)", readLines(path))))
}
"""


def run_r_script(script, directory):
    (directory / "script.R").write_text(f"options(warn = 2)\n{script}", encoding="utf-8")
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # One process is cheaper than a pool, for fits this small.
    environment = os.environ | {"PATH": search_path, "LOKY_MAX_CPU_COUNT": "1"}
    process = subprocess.run(
        ["Rscript", "--vanilla", "script.R"], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]


@pytest.mark.docs
def test_page_recovers_its_simulated_effect(tmp_path):
    blocks = re.findall(r"^```r\n(.*?)^```$", PAGE.read_text(encoding="utf-8"), re.M | re.S)
    run_r_script("\n".join([*blocks, PAGE_ASSERTIONS]), tmp_path)


def test_logical_columns_are_logical_in_r_and_pandas(tmp_path):
    frame = pd.DataFrame(
        {
            "plain": [True, False, True],
            "nullable": pd.array([True, None, False], dtype="boolean"),
            "objects": pd.Series([np.True_, False, None], dtype=object),
            "category": pd.Categorical([None, True, False]),
        }
    )
    ResultStore(tmp_path, "study").write_table("table.csv", frame)
    run_r_script(
        """
        expected <- data.frame(
          plain = c(TRUE, FALSE, TRUE), nullable = c(TRUE, NA, FALSE),
          objects = c(TRUE, FALSE, NA), category = c(NA, TRUE, FALSE)
        )
        stopifnot(identical(read.csv("table.csv"), expected))
        """,
        tmp_path,
    )
    parsed = pd.read_csv(tmp_path / "table.csv")
    assert parsed["plain"].dtype == bool
    pd.testing.assert_frame_equal(parsed.convert_dtypes(), frame.astype(object).astype("boolean"))


def test_data_frames_are_read_as_r_writes_them(tmp_path):
    run_r_script(
        """
        trials <- data.frame(
          subject = factor(rep(c("007", "b, c"), each = 3)), rt = c(0.5, NA, 0.7, 0.4, 0.9, 0.6),
          correct = c(TRUE, NA, FALSE, TRUE, FALSE, TRUE), level = factor(c("z", "a", NA, "a", "z", "a")),
          cued = c(TRUE, FALSE), row.names = c(9, 3, 20, 1, 7, 2)
        )
        write.csv(trials, "row_names.csv")
        write.csv(trials, "plain.csv", row.names = FALSE)
        write.csv2(trials, "semicolons.csv")
        saveRDS(trials, "trials.rds")
        """,
        tmp_path,
    )
    for name in ("row_names.csv", "plain.csv", "semicolons.csv", "trials.rds"):
        trials = tw.read(tmp_path / name)
        assert trials.subjects == ["007", "b, c"]
        np.testing.assert_array_equal(trials["rt"], [0.5, np.nan, 0.7, 0.4, 0.9, 0.6])
        np.testing.assert_array_equal(trials["correct"], [1, np.nan, 0, 1, 0, 1])
        assert trials["missed"].tolist() == [False, True, False, False, False, False]
        assert trials.table["level"].isna().tolist() == [False, False, True, False, False, False]
        assert trials.table["cued"].dtype == bool
