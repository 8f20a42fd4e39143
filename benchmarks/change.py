"""False-positive rate and power of the test of change.

    python benchmarks/change.py results.csv [--null 300] [--power 60] [--trials 200] [--models trend,block]

Each data set has interleaved difficulty and stimulus, trial-to-trial variability of drift and non-decision
time, and sequential effects of random size: slowing after errors (lags 1 and 2), a stimulus repetition
effect, and a carry-over of the previous response time. Every model contains the difficulty, and on alternate
rounds also lag(correct); the other effects are never modelled. Rows already in the file are not run again.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
import pandas as pd

import trialwise as tw
from trialwise.analysis import permutation_test
from trialwise.models.binding import bind_model

STEP_SECONDS = 0.002
MAX_STEPS = 5000
CHANGE_SCENARIOS = ("practice", "step")
COLUMNS = [
    "scenario",
    "index",
    "trials",
    "model",
    "lag",
    "log_bayes_factor",
    "changed",
    "shuffles",
    "seconds",
]


def sample_response(drift: float, threshold: float, rng: np.random.Generator) -> tuple[float, bool]:
    """Return the decision time and correctness, by Euler steps, independently of the package's sampler."""
    path = np.cumsum(rng.normal(drift * STEP_SECONDS, np.sqrt(STEP_SECONDS), MAX_STEPS))
    step = np.argmax(np.abs(path) > threshold / 2)
    return (step + rng.random()) * STEP_SECONDS, path[step] > 0


def simulate_trials(scenario: str, trial_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """`scenario` is "null", "practice" (drift rises by 1.5) or "step" (threshold falls by 30% half way)."""
    is_hard, stimulus = rng.integers(2, size=(2, trial_count))
    base_drift, base_threshold = rng.uniform(1.2, 2.2), rng.uniform(1.1, 1.6)
    drift_sd, nondecision_range = rng.uniform(0, 1.2), rng.uniform(0, 0.15)
    post_error_slowing, post_error_caution, repetition_effect, carry_over = rng.uniform(
        0, [0.15, 0.4, 0.6, 0.15]
    )
    times = [0.6]
    correct = [True, True]
    for t in range(trial_count):
        recent_errors = (not correct[-1]) + 0.5 * (not correct[-2])
        drift = rng.normal(
            base_drift - 0.7 * is_hard[t] + repetition_effect * (stimulus[t] == stimulus[t - 1]), drift_sd
        )
        if scenario == "practice":
            drift += 1.5 * (t / trial_count - 0.5)
        threshold = base_threshold + post_error_caution * recent_errors
        if scenario == "step" and 2 * t > trial_count:
            threshold *= 0.7
        nondecision = 0.25 + nondecision_range * rng.random() + post_error_slowing * recent_errors
        decision_time, is_correct = sample_response(drift, threshold, rng)
        times.append(decision_time + nondecision + carry_over * min(times[-1], 1.5))
        correct.append(is_correct)
    block = 1 + 8 * np.arange(trial_count) // trial_count
    return pd.DataFrame(
        {"rt": times[1:], "correct": np.array(correct[2:], int), "hard": is_hard, "block": block}
    )


def build_model(name: str, has_lag: bool) -> tw.Model:
    """A preset, or "block": a regression of drift and threshold on the block number."""
    formulas = ["drift ~ hard + block", "threshold ~ block"] if name == "block" else ["drift ~ hard"]
    if has_lag:
        formulas.append("nondecision ~ lag(correct, fill=1)")
    return tw.with_formulas(tw.preset("stationary" if name == "block" else name), formulas)


def run_dataset(scenario: str, index: int, trial_count: int, models: list[str]) -> list[object]:
    rng = np.random.default_rng([index, ("null", *CHANGE_SCENARIOS).index(scenario)])
    name = models[index % len(models)]
    has_lag = bool(index // len(models) % 2)
    start = time.process_time()
    bound = bind_model(build_model(name, has_lag), tw.read(simulate_trials(scenario, trial_count, rng)))
    result = permutation_test.run_permutation_test(bound, np.nan, np.nan, "auto", rng)
    outcome = [round(result.log_bayes_factor, 2), result.changed, result.shuffles]
    return [scenario, index, trial_count, name, has_lag, *outcome, round(time.process_time() - start, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--null", type=int, default=300)
    parser.add_argument("--power", type=int, default=60)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--models", default="block,trend,two-state,random-walk,mixture")
    arguments = parser.parse_args()
    if not arguments.results.exists():
        arguments.results.write_text(",".join(COLUMNS) + "\n")
    finished = pd.read_csv(arguments.results, keep_default_na=False)
    finished = set(zip(finished["scenario"], finished["index"], strict=True))
    datasets = [("null", index) for index in range(arguments.null)]
    datasets += [
        (scenario, index)
        for scenario in CHANGE_SCENARIOS
        for index in range(arguments.power // len(CHANGE_SCENARIOS))
    ]
    for scenario, index in sorted(set(datasets) - finished, key=lambda dataset: dataset[::-1]):
        row = run_dataset(scenario, index, arguments.trials, arguments.models.split(","))
        with arguments.results.open("a", newline="") as file:
            csv.writer(file).writerow(row)
    results = pd.read_csv(arguments.results, keep_default_na=False)
    summary = {"datasets": ("changed", "size"), "changed": ("changed", "sum"), "seconds": ("seconds", "sum")}
    print(results.groupby(["scenario", "model"]).agg(**summary, max_factor=("log_bayes_factor", "max")))
    null = results[results["scenario"] == "null"]
    print(f"False positives: {null['changed'].sum()} of {len(null)}")


if __name__ == "__main__":
    main()
