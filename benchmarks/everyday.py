"""CPU time of the fits that studies usually need, optionally beside another checkout of trialwise.

    python benchmarks/everyday.py DATA [CASE ...] [--baseline CHECKOUT] [--subjects 0 5] [--seed 0]

Subjects are indices into each case's data set. Each checkout runs in a process of its own, which first fits a
short series to load the compiled kernels.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timing import SINGLE_THREAD_ENVIRONMENT, time_call

import trialwise as tw

WARM_UP_TRIAL_COUNT = 60
# Each data set's file, the arguments of `tw.read`, and the index of its default subject.
DATA_SETS: dict[str, tuple[str, dict[str, Any], int]] = {
    "colour": ("colour.csv", {"subject": "id"}, 0),
    "choices": (
        "colour.csv",
        {"subject": "id", "choice": "resp", "stimulus": "correct_response", "upper": "l"},
        0,
    ),
    "forstmann": ("forstmann.rda", {"subject": "subjects", "correct": "S == R"}, 0),
    "cavanagh": ("cavanagh.csv", {}, 0),
    "phase": ("phase_transition", {"correct": "accumulator == 1"}, 3),
}
COLOUR_DESIGN = ("drift ~ difficulty", "threshold ~ speed_condition", "nondecision ~ speed_condition")
STATIONARY_VALUES = {"drift": 1.5, "threshold": 1.3, "nondecision": 0.35}


@dataclass(frozen=True)
class Case:
    data_set: str
    model: tw.Model


def add_formulas(preset: str, *formulas: str) -> tw.Model:
    return tw.with_formulas(tw.preset(preset), formulas)


CASES = {
    "walk": Case("colour", tw.preset("random-walk")),
    "levy": Case("colour", tw.preset("levy")),
    "walk-design": Case("colour", add_formulas("random-walk", *COLOUR_DESIGN)),
    "levy-design": Case("colour", add_formulas("levy", *COLOUR_DESIGN)),
    "mixture-design": Case("colour", add_formulas("mixture", *COLOUR_DESIGN)),
    "regime-design": Case("colour", add_formulas("regime", *COLOUR_DESIGN)),
    "walk-choices": Case("choices", tw.preset("random-walk")),
    "variability-design": Case("colour", add_formulas("variability", *COLOUR_DESIGN)),
    "variability-forstmann": Case("forstmann", add_formulas("variability", "drift ~ E", "threshold ~ E")),
    "variability-walk": Case("colour", tw.Model(tw.Diffusion(variability=True), threshold=tw.RandomWalk())),
    "lba-walks": Case(
        "colour", tw.Model(tw.LinearBallistic(), rate_correct=tw.RandomWalk(), threshold=tw.RandomWalk())
    ),
    "two-state": Case("stationary", tw.preset("two-state")),
    "trend": Case("cavanagh", tw.preset("trend")),
    "low-threshold": Case("phase", tw.preset("random-walk")),
}


def read_subject(data_set: str, subject_index: int | None, data_directory: Path) -> tw.Trials:
    if data_set == "stationary":
        table = tw.simulate("stationary", trials=768, values=STATIONARY_VALUES, seed=subject_index or 0)
        return tw.read(table[["subject", "rt", "correct"]])
    name, arguments, default_index = DATA_SETS[data_set]
    subjects = [trials for _, trials in tw.read(data_directory / name, **arguments).by_subject()]
    return subjects[default_index if subject_index is None else subject_index]


def run_case(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    case, rows = CASES[name], []
    settings: dict[str, Any] = {"seed": options.seed, "jobs": 1, "progress": False}
    warm_up_table = tw.simulate("stationary", trials=WARM_UP_TRIAL_COUNT, values=STATIONARY_VALUES, seed=0)
    warm_up_model = tw.Model(case.model.observation, threshold=tw.RandomWalk())
    tw.fit(tw.read(warm_up_table[["rt", "correct"]]), {"walk": warm_up_model}, accuracy=2, **settings)
    for subject_index in options.subjects:
        trials = read_subject(case.data_set, subject_index, options.data_directory)
        study, seconds = time_call(tw.fit, trials, {name: case.model}, **settings)
        fit = study[trials.subjects[0], name]
        rows.append(
            {
                "subject": trials.subjects[0],
                "seconds": seconds,
                "evidence": fit.log_evidence,
                "error": fit.error,
            }
        )
    return rows


def run_baseline(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    command = [sys.executable, __file__, options.data_directory, name, "--json", f"--seed={options.seed}"]
    if options.subjects != [None]:
        command += ["--subjects", *map(str, options.subjects)]
    environment = SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": os.fspath(options.baseline / "src")}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def format_row(row: dict[str, Any]) -> str:
    return f"{row['seconds']:7.2f} s {row['evidence']:9.2f} ± {row['error']:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=list(CASES), help=", ".join(CASES))
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    parser.add_argument("--subjects", type=int, nargs="+", default=[None])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print each case's rows as JSON")
    options = parser.parse_args()
    for name in options.cases or CASES:
        rows = run_case(name, options)
        if options.json:
            print(json.dumps(rows))
            continue
        baseline_rows = run_baseline(name, options) if options.baseline else []
        for index, row in enumerate(rows):
            line = f"{name:22}{row['subject'][:8]:>9}{format_row(row)}"
            if baseline_rows:
                baseline = baseline_rows[index]
                line += f"   baseline{format_row(baseline)}{baseline['seconds'] / row['seconds']:6.1f} times"
            print(line, flush=True)


if __name__ == "__main__":
    main()
