"""Time of `trialwise check` on a million rows, including start-up: python benchmarks/reading.py"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from timing import TRIALWISE

SUBJECT_COUNT = 1_000
TRIAL_COUNT = 1_000
FILE_COUNT = 200


def simulate_study() -> pd.DataFrame:
    rng = np.random.default_rng(1)
    row_count = SUBJECT_COUNT * TRIAL_COUNT
    return pd.DataFrame(
        {
            "subject": np.repeat([f"{i:04}" for i in range(SUBJECT_COUNT)], TRIAL_COUNT),
            "trial": np.tile(np.arange(1, TRIAL_COUNT + 1), SUBJECT_COUNT),
            "difficulty": rng.choice(["easy", "medium", "hard"], row_count),
            "key": rng.choice(["left", "right"], row_count),
            "rt": np.where(rng.random(row_count) < 0.01, np.nan, rng.lognormal(-0.5, 0.4, row_count)),
            "correct": rng.binomial(1, 0.8, row_count),
        }
    )


def time_check(title: str, path: Path, *flags: str) -> None:
    cpu_start = sum(os.times()[:4])
    wall_start = time.perf_counter()
    subprocess.run([TRIALWISE, "check", path, *flags], check=True, stdout=subprocess.DEVNULL)
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = sum(os.times()[:4]) - cpu_start
    print(f"{title:36} {cpu_seconds:5.1f} s CPU {wall_seconds:5.1f} s wall")


def main() -> None:
    table = simulate_study()
    with tempfile.TemporaryDirectory() as directory:
        comma_file = Path(directory, "comma.csv")
        table.to_csv(comma_file, index=False)
        time_check("no options", comma_file)
        flags = ["--trial=trial", "--where=trial > 10", "--condition=key"]
        time_check("--trial, --where and --condition", comma_file, *flags)

        semicolon_file = Path(directory, "semicolon.csv")
        table.to_csv(semicolon_file, index=False, sep=";", decimal=",")
        time_check("semicolons and decimal commas", semicolon_file)

        subjects_directory = Path(directory, "subjects")
        subjects_directory.mkdir()
        for subject, trials in table[: FILE_COUNT * TRIAL_COUNT].groupby("subject"):
            trials.to_csv(subjects_directory / f"{subject}.csv", index=False)
        time_check(f"{FILE_COUNT} files of {TRIAL_COUNT:,} rows", subjects_directory)


if __name__ == "__main__":
    main()
