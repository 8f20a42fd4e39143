"""Time the Gaussian engine: python benchmarks/gaussian.py DATA_DIRECTORY [CASE ...]

The cases are `rat` (three drifting weights, beside PsyTrack), `long` (eight weights on 100,000 simulated
trials), `lexical` (six paths of a diffusion model) and `grid` (both engines on real subjects).
Peak memory is that of the process so far, so run `long` alone. trialwise is imported inside functions, since
the peer's environment runs this file too.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from timing import SINGLE_THREAD_ENVIRONMENT, build_peer_command, get_peak_megabytes, time_call

LONG_TRIAL_COUNT, LONG_WEIGHT_COUNT, LONG_SIGMA = 100_000, 8, 0.005
DESIGN = ["drift ~ difficulty", "threshold ~ speed_condition", "nondecision ~ speed_condition"]


def time_psytrack(path: str) -> None:
    """Print the CPU seconds of PsyTrack's point estimate, with the initial values of its documentation."""
    import psytrack

    table = np.genfromtxt(path, delimiter=",", names=True)
    data = {"y": table["choice"], "inputs": {name: table[name][:, None] for name in ("s1", "s2")}}
    hyperparameters = {"sigInit": 2.0**4, "sigma": [2.0**-4] * 3, "sigDay": None}
    weights = {"bias": 1, "s1": 1, "s2": 1}
    print(time_call(psytrack.hyperOpt, data, hyperparameters, weights, ["sigma"])[1])


def time_fit(label: str, trials: Any, model: Any, **options: Any) -> tuple[Any, float]:
    import trialwise as tw

    (fit,), seconds = time_call(lambda: list(tw.fit(trials, model, jobs=1, progress=False, **options)))
    evidence = f"{fit.log_evidence:.2f} ± {fit.error:.2f}"
    print(
        f"{label}, {fit.engine}: {evidence}, {seconds:.1f} CPU-s, {get_peak_megabytes():.0f} MB", flush=True
    )
    return fit, seconds


def run_rat(options: argparse.Namespace) -> None:
    import trialwise as tw

    path = options.data_directory / "rat.csv"
    trials = tw.read(path, choice="choice", session="session")
    formulas = ["log_odds ~ s1 + s2"]
    time_fit("Loading the kernels", trials.take(np.arange(100)), "psytrack", formulas=formulas)
    _, seconds = time_fit("rat.csv", trials, "psytrack", formulas=formulas)
    command = [*build_peer_command(options.peer_python, "psytrack"), __file__, "--psytrack", str(path)]
    output = subprocess.run(command, env=SINGLE_THREAD_ENVIRONMENT, stdout=subprocess.PIPE, check=True).stdout
    peer_seconds = float(output.split()[-1])
    print(f"PsyTrack: {peer_seconds:.1f} CPU-s, {peer_seconds / seconds:.1f} times as long")


def run_long(options: argparse.Namespace) -> None:
    import pandas as pd

    import trialwise as tw

    rng = np.random.default_rng(options.seed)
    shape = (LONG_TRIAL_COUNT, LONG_WEIGHT_COUNT)
    weights = 0.5 * rng.standard_normal(shape[1]) + LONG_SIGMA * rng.standard_normal(shape).cumsum(axis=0)
    table = pd.DataFrame(rng.standard_normal(shape)[:, 1:]).add_prefix("x")
    formula = f"log_odds ~ {' + '.join(table)}"
    log_odds = weights[:, 0] + np.vecdot(weights[:, 1:], table.to_numpy())
    table["choice"] = (rng.logistic(size=len(table)) < log_odds).astype(int)
    with tempfile.TemporaryDirectory() as directory:
        fit, _ = time_fit(
            "100,000 trials",
            tw.read(table),
            "psytrack",
            formulas=[formula],
            out=directory,
            report=options.report,
        )
        print(repr(fit))


def run_lexical(options: argparse.Namespace) -> None:
    import trialwise as tw

    lexical = tw.read(options.data_directory / "lexical.csv", subject="id", correct="acc", session="session")
    model = tw.preset("random-walk").replace(drift=tw.By("stim_type", tw.RandomWalk()))
    for subject in options.subjects:
        time_fit(f"lexical.csv {subject}", dict(lexical.by_subject())[subject], model, seed=options.seed)


def run_grid(options: argparse.Namespace) -> None:
    import trialwise as tw

    subjects = dict(tw.read(options.data_directory / "colour.csv", subject="id").by_subject())
    for subject in options.subjects:
        for formulas in ([], DESIGN):
            label, trials = f"colour.csv {subject}, {len(formulas)} formulas", subjects[subject]
            gaussian, grid = (
                time_fit(label, trials, "random-walk", formulas=formulas, engine=engine, seed=options.seed)[0]
                for engine in ("gaussian", "grid")
            )
            difference = gaussian.log_evidence - grid.log_evidence
            print(f"They differ by {difference / math.hypot(gaussian.error, grid.error):+.1f} errors")


CASES = {"rat": run_rat, "long": run_long, "lexical": run_lexical, "grid": run_grid}


def main() -> None:
    if sys.argv[1:2] == ["--psytrack"]:
        time_psytrack(sys.argv[2])
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="contains rat.csv, lexical.csv and colour.csv")
    parser.add_argument("cases", nargs="*", choices=CASES, default=["rat", "lexical"])
    parser.add_argument("--subjects", nargs="+", default=["1"])
    parser.add_argument("--report", action="store_true", help="in `long`, also write the report")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer-python", help="an interpreter that has psytrack; by default uv provides one")
    options = parser.parse_args()
    for case in options.cases:
        CASES[case](options)


if __name__ == "__main__":
    main()
