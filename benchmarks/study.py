"""Wall time of whole commands on all cores: the paper's study, the demo and start-up.

python benchmarks/study.py DATA_DIRECTORY [CASE ...]
"""

import argparse
import sys
from pathlib import Path

from timing import TRIALWISE, time_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="contains colour.csv")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="names from the first column")
    options = parser.parse_args()
    fit: list[object] = [
        TRIALWISE,
        "fit",
        options.data_directory.resolve() / "colour.csv",
        "--subject=id",
        "--out=out",
    ]
    fit += [f"--model={name}" for name in ("random-walk", "mixture", "levy", "regime")]
    tables_only = ["--no-report", "--no-shuffle", "--no-pictures"]
    commands: dict[str, list[object]] = {
        "help": [TRIALWISE, "--help"],
        "import": [sys.executable, "-c", "import trialwise"],
        "demo-cold": [TRIALWISE, "demo"],
        "demo": [TRIALWISE, "demo"],
        "published": [*fit, "--as-published", "--no-report"],
        "published-tables-only": [*fit, "--as-published", *tables_only],
        "default": [*fit, "--no-report"],
        "neural": [*fit, "--as-published", "--engine=neural", "--no-report"],
        "neural-tables-only": [*fit, "--as-published", "--engine=neural", *tables_only],
        "published-with-report": [*fit, "--as-published"],
    }
    time_command(TRIALWISE, "demo")  # fills Numba's cache
    print(f"{'case':22}{'seconds':>9}{'MB':>7}")
    for name in options.cases or commands:
        seconds, megabytes = time_command(*commands[name], cold_cache=name == "demo-cold")
        print(f"{name:22}{seconds:9.2f}{megabytes:7.0f}", flush=True)


if __name__ == "__main__":
    main()
