"""Compare `error` with the actual deviation: every preset, real and simulated subjects, four seeds.

    python benchmarks/accuracy.py DATA accuracy.jsonl

Each finished case is appended to the results file, so the same command resumes. The exit status is 1 if
`error` does not hold as docs/accuracy.md states.
"""

import argparse
import json
import random
import sys
import time
from dataclasses import asdict
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accuracy_cases import SIMULATED_MODELS, Case, build_model, list_cases, load_trials

import trialwise as tw

SEEDS = (0, 1, 2, 3)
# Seeds share a grid's discretisation error, so these cases get one more fit, on a finer grid.
REFERENCE_SEED = 4
REFERENCE_ACCURACY = 0.08
MIN_WITHIN_FRACTION = 0.99
MAX_FLAGGED_FRACTION = 0.02
CASE_COLUMNS = ["data_set", "subject_index", "model"]


def run_case(case: Case, data_directory: Path) -> list[dict[str, Any]]:
    trials = load_trials(case, data_directory)
    model = build_model(case)

    def run_fit(seed: int, **options: Any) -> dict[str, Any]:
        start = time.process_time()
        study = tw.fit(
            trials, {case.model: model}, seed=seed, engine=case.engine, jobs=1, progress=False, **options
        )
        fit = study[trials.subjects[0], case.model]
        return asdict(case) | {
            "subject": trials.subjects[0],
            "seed": seed,
            "log_evidence": fit.log_evidence,
            "error": fit.error,
            "flagged": "inaccurate" in study.evidence["flags"].iloc[0],
            "has_nodes": "nodes" in fit.posterior.diagnostics,
            "seconds": time.process_time() - start,
        }

    rows = [run_fit(seed) for seed in SEEDS]
    if rows[0]["has_nodes"] and case.engine == "auto":
        rows.append(run_fit(REFERENCE_SEED, accuracy=REFERENCE_ACCURACY))
    return rows


def compute_best_estimate(other_fits: pd.DataFrame) -> float:
    """Return the precision-weighted mean of these fits, without those that clearly missed some mass."""
    floor = (other_fits["log_evidence"] - 3 * other_fits["error"]).max()
    complete = other_fits[other_fits["log_evidence"] + 3 * other_fits["error"] + 0.1 >= floor]
    return float(np.average(complete["log_evidence"], weights=np.maximum(complete["error"], 0.01) ** -2))


def score_fits(results: pd.DataFrame) -> pd.DataFrame:
    """Compare each fit with the best estimate from the other fits of its subject and model."""
    best = {
        index: compute_best_estimate(group.drop(index))
        for _, group in results.groupby(CASE_COLUMNS)
        for index in group.index
    }
    fits = results.assign(deviation=results["log_evidence"] - pd.Series(best))
    fits = fits[fits["seed"] != REFERENCE_SEED]
    return fits.assign(
        outside=fits["deviation"].abs() > 3 * fits["error"] + 0.1,
        unflagged_outlier=(fits["deviation"].abs() > 1) & ~fits["flagged"],
    )


def print_summary(fits: pd.DataFrame) -> None:
    table = fits.groupby(["engine", "model"]).agg(
        fits=("seed", "size"),
        outside=("outside", "sum"),
        flagged=("flagged", "sum"),
        median_error=("error", "median"),
        mean_deviation=("deviation", "mean"),
        max_deviation=("deviation", lambda values: values.abs().max()),
        cpu_seconds=("seconds", "median"),
    )
    print(table.round(2).to_string())
    columns = [*CASE_COLUMNS, "engine", "seed", "deviation", "error", "flagged"]
    print(
        fits.loc[fits["outside"] | fits["unflagged_outlier"] | fits["flagged"], columns]
        .round(2)
        .to_string(index=False)
    )
    real_subjects = fits.loc[
        ~fits["data_set"].isin(SIMULATED_MODELS), ["data_set", "subject"]
    ].drop_duplicates()
    within_fraction = 1 - fits["outside"].mean()
    print(
        f"{len(fits)} fits, {len(real_subjects)} real subjects. "
        f"Within 3 errors + 0.1: {within_fraction:.2%}. "
        f"Off by over 1 nat without a flag: {fits['unflagged_outlier'].sum()}. "
        f"Flagged inaccurate: {fits['flagged'].mean():.2%}."
    )


def meets_requirements(fits: pd.DataFrame) -> bool:
    return (
        1 - fits["outside"].mean() >= MIN_WITHIN_FRACTION
        and not fits["unflagged_outlier"].any()
        and fits["flagged"].mean() <= MAX_FLAGGED_FRACTION
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("results_file", type=Path)
    parser.add_argument("--jobs", type=int, default=None)
    parser.add_argument("--offset", type=int, default=0, help="choose other subjects for each model")
    parser.add_argument("--summary", action="store_true", help="summarise the results file without fitting")
    arguments = parser.parse_args()
    with arguments.results_file.open("a+", encoding="utf-8") as file:
        file.seek(0)
        finished: list[list[dict[str, Any]]] = [json.loads(line) for line in file]
        done = {Case(*(rows[0][name] for name in [*CASE_COLUMNS, "engine"])) for rows in finished}
        pending = [
            case for case in list_cases(arguments.offset) if case not in done and not arguments.summary
        ]
        random.Random(0).shuffle(pending)  # an interrupted run is then a fair sample
        with Pool(arguments.jobs) as pool:
            for rows in pool.imap_unordered(
                partial(run_case, data_directory=arguments.data_directory), pending
            ):
                print(json.dumps(rows), file=file, flush=True)
                finished.append(rows)
    results = pd.DataFrame([row for rows in finished for row in rows])
    fits = score_fits(results)
    print_summary(fits)
    sys.exit(0 if meets_requirements(fits) else 1)


if __name__ == "__main__":
    main()
