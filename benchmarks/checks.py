"""CPU time and results of the model checks: python benchmarks/checks.py colour.csv

The file is that of Schumacher et al. (2025). Times are CPU seconds of one process.
"""

import argparse
import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from timing import get_peak_megabytes, time_call

import trialwise as tw
from trialwise.analysis import permutation_test
from trialwise.models.binding import bind_model, compute_median_rt
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import StudyManifest, get_fit_path

MODELS = ["random-walk", "mixture", "levy", "regime"]
FORECAST_COUNT = 68
SERIAL_OPTIONS: dict[str, Any] = {"jobs": 1, "progress": False}


def time_fits_and_checks(trials: tw.Trials, output_directory: Path, as_published: bool) -> tw.Study:
    options = {"as_published": as_published, "seed": 1, **SERIAL_OPTIONS}
    # Load the compiled kernels first, so that their time does not count toward the fits.
    tw.fit(trials.take(np.arange(60)), MODELS, **options)
    options |= {"out": output_directory, "overwrite": True, "pictures": False, "shuffle": False}
    study, fit_seconds = time_call(tw.fit, trials, MODELS, report=False, **options)
    print(
        f"fits: {fit_seconds:.1f} s, {fit_seconds / len(study):.2f} each; peak {get_peak_megabytes():.0f} MB"
    )
    change, shuffle_seconds = time_call(study.check_change, **SERIAL_OPTIONS)
    print(f"shuffles: {shuffle_seconds:.1f} s; peak {get_peak_megabytes():.0f} MB")
    report_path, report_seconds = time_call(study.report, **SERIAL_OPTIONS)
    print(f"report: {report_seconds:.1f} s; peak {get_peak_megabytes():.0f} MB")
    print(f"shuffles and report add {(shuffle_seconds + report_seconds) / fit_seconds:.0%}")
    print(f"report.html: {report_path.stat().st_size / 1e6:.1f} MB\n{change}\n{study.group()}")
    return study


def print_forecast_scores(study: tw.Study, trials: tw.Trials) -> None:
    best_fits = list(study.chosen())
    forecasts, seconds = time_call(lambda: [fit.forecast(FORECAST_COUNT) for fit in best_fits])
    print(f"{FORECAST_COUNT} forecasts take {seconds / len(best_fits):.2f} s")
    scores = pd.concat([forecast.scores for forecast in forecasts]).set_index("subject")
    baseline = tw.fit(trials, "stationary", **SERIAL_OPTIONS).forecast(FORECAST_COUNT, **SERIAL_OPTIONS)
    gain = scores["log_density"] - baseline.scores.set_index("subject")["log_density"]
    print(f"gain over stationary: {gain.mean():.2f} nats per trial; over 0 for {(gain > 0).sum()} subjects")
    print(f"coverage: {scores['coverage_50'].mean():.1%} of 50%, {scores['coverage_90'].mean():.1%} of 90%")


def print_condition_effects(study: tw.Study) -> None:
    correlations = np.array(
        [
            pd.Series(fit.summary.trajectories["drift"].mean).corr(fit.trials.table["difficulty"], "spearman")
            for fit in study.chosen()
        ]
    )
    print(
        f"drift with difficulty: median rank correlation {np.median(correlations):.2f}; "
        f"negative for {(correlations < 0).sum()}"
    )
    for name, rows in study.path_contrasts("speed_condition").table.groupby("parameter"):
        increase = -rows["mean"]
        print(
            f"{name} under accuracy instructions: median {increase.median():+.3f}; "
            f"over 0 for {(increase > 0).sum()}, over 0.05 for {(increase > 0.05).sum()}"
        )


def measure_forecast_error(study: tw.Study) -> None:
    """Compare forecasts with a fit to all trials, whose static draws are reweighted for each trial."""
    differences = []
    for fit in study.fits(study.subjects[0]):
        time_scale = compute_median_rt(fit.trials.take(np.arange(len(fit.trials) - FORECAST_COUNT)))
        (full_fit,) = tw.fit(fit.trials, fit.model, time_scale=time_scale, accuracy=0.1, **SERIAL_OPTIONS)
        sample = full_fit.posterior.sample
        # Column k is the log likelihood of the last FORECAST_COUNT - k trials, given the earlier ones.
        tail_sums = sample.predictive[:, : -FORECAST_COUNT - 1 : -1].cumsum(axis=1)[:, ::-1]
        tail_sums = np.pad(tail_sums, [(0, 0), (0, 1)])
        log_weights = (sample.log_prior + sample.log_likelihood - sample.log_proposal)[: len(tail_sums), None]
        expected = np.diff(np.logaddexp.reduce(log_weights - tail_sums))
        differences.append(fit.forecast(FORECAST_COUNT).table["log_density"] - expected)
    print(
        f"forecasts against exact: {np.sqrt(np.mean(np.square(differences))):.3f} nats per trial (RMS), "
        f"and at most {np.abs(np.sum(differences, axis=1)).max():.2f} over the {FORECAST_COUNT}"
    )


def count_false_positives(study: tw.Study) -> None:
    """Test each subject's shuffled trials for change, under the best model for the real order."""
    rng = np.random.default_rng(1)
    results = []
    for fit in study.chosen():
        shuffled = tw.read(fit.trials.frame[["rt", "correct"]].sample(frac=1, random_state=rng))
        bound = bind_model(fit.model, shuffled)
        results.append(permutation_test.run_permutation_test(bound, np.nan, np.nan, "auto", rng))
    factors = [result.log_bayes_factor for result in results]
    print(
        f"shuffled data: {sum(bool(result.changed) for result in results)} of {len(results)} changed; "
        f"log Bayes factors from {min(factors):.1f} to {max(factors):.1f}"
    )


def time_large_report(study: tw.Study, subject_count: int, output_directory: Path) -> None:
    """Time the report on `subject_count` copies of the first subject's fits."""
    subjects = [f"s{index}" for index in range(subject_count)]
    (output_directory / "fits").mkdir(parents=True)
    for subject in subjects:
        for fit in study.fits(study.subjects[0]):
            path = get_fit_path(output_directory, subject, fit.name)
            shutil.copyfile(fit.path, path)
            with h5py.File(path, "r+") as file:
                file.attrs["record"] = dataclasses.replace(fit.record, subject=subject).to_json()
    StudyManifest(subjects, study.models).write(ResultStore(output_directory, "study"))
    initial_megabytes = get_peak_megabytes()
    report_path, seconds = time_call(tw.load(output_directory).report, shuffle=False, **SERIAL_OPTIONS)
    print(
        f"{subject_count} subjects: report.html has {report_path.stat().st_size / 1e6:.1f} MB and takes "
        f"{seconds:.0f} s; peak memory rises from {initial_megabytes:.0f} to {get_peak_megabytes():.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--subjects", type=int, default=4, help="how many of the 14 to fit")
    parser.add_argument("--as-published", action="store_true", help="use the paper's priors")
    parser.add_argument("--accuracy", action="store_true", help="check forecasts and the test of change too")
    parser.add_argument("--large", type=int, metavar="N", help="write a report on N copies of a subject too")
    parser.add_argument("--out", type=Path, help="the study's output directory")
    options = parser.parse_args()
    table = pd.read_csv(options.file)
    table = table[table["id"].isin(table["id"].unique()[: options.subjects])]
    trials = tw.read(table, subject="id", condition=["speed_condition", "difficulty"])
    with tempfile.TemporaryDirectory() as directory:
        study = time_fits_and_checks(trials, options.out or Path(directory, "study"), options.as_published)
        print_forecast_scores(study, trials)
        print_condition_effects(study)
        if options.accuracy:
            measure_forecast_error(study)
            count_false_positives(study)
        if options.large:
            time_large_report(study, options.large, Path(directory, "large"))


if __name__ == "__main__":
    main()
