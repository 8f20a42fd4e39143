"""Time `trialwise power` on a grid of six sizes, with all cores.

Usage: python benchmarks/power.py [STUDIES]
"""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import TRIALWISE, time_command

DEFAULT_STUDY_COUNT = 100


def main() -> None:
    study_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_STUDY_COUNT
    with tempfile.TemporaryDirectory() as directory:
        design, output_directory = Path(directory, "design.csv"), Path(directory, "power")
        pd.DataFrame({"t": np.linspace(0, 1, 200)}).to_csv(design, index=False)
        wall_seconds, megabytes = time_command(
            *(TRIALWISE, "power", "--model", "stationary", "--formula", "threshold ~ t", "--design", design),
            *("--set", "threshold.t=-0.2", "--set", "sd(threshold.t)=0.1"),
            *("--subjects", "10,20,40", "--trials", "200,400", "--studies", study_count),
            *("--out", output_directory),
        )
        table = pd.read_csv(output_directory / "power.csv")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = (usage.ru_utime + usage.ru_stime) / (study_count * len(table))
    print(table.to_string(index=False))
    print(
        f"{len(table)} sizes x {study_count} studies: {wall_seconds:.0f} s, "
        f"{cpu_seconds:.2f} CPU seconds a study, {megabytes:.0f} MB in the largest process"
    )


if __name__ == "__main__":
    main()
