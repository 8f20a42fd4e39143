"""Parallel efficiency, the coordinator's memory, and agreement between one worker, two, and Dask.

    python benchmarks/scale.py           a twentieth of each study, in about a minute
    python benchmarks/scale.py --full    2,000 x 300 with stationary, and 200 x 800 with levy

Each measurement is of the whole command, including start-up and tables. Run it on an idle machine.
"""

import argparse
import filecmp
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

import trialwise as tw

# The numbers of subjects and trials of each model's study.
STUDY_SIZES = {"stationary": (2000, 300), "levy": (200, 800)}
TRUE_VALUES = {
    "stationary": {"drift": 2.0, "threshold": 1.5, "nondecision": 0.3},
    "levy": {"drift.sigma": 0.1, "threshold.sigma": 0.03, "nondecision.sigma": 0.005},
}
TABLES_ONLY_FLAGS = ["--no-pictures", "--no-shuffle", "--no-report"]
TABLES = ["evidence.csv", "parameters.csv", "trajectories.csv"]
POLL_SECONDS = 0.05


def measure_fit(*arguments: object) -> tuple[float, float, float]:
    """Return the wall seconds of `trialwise fit`, and the coordinator's CPU seconds and peak megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "trialwise", "fit", *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    cpu_seconds = peak_megabytes = 0.0
    while process.poll() is None:
        with suppress(psutil.Error):
            cpu_seconds = sum(process.cpu_times()[:2])
            peak_megabytes = max(peak_megabytes, process.memory_info().rss / 1e6)
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, cpu_seconds, peak_megabytes


def compare_backends(
    model: str, subject_count: int, backends: dict[str, list[str]], directory: Path, flags: list[str]
) -> None:
    """Fit one simulated study with each backend's flags. The first backend is the serial baseline."""
    _, trial_count = STUDY_SIZES[model]
    table = tw.simulate(model, subject_count, trial_count, values=TRUE_VALUES[model], seed=0)
    data_file = directory / f"{model}.csv"
    table.to_csv(data_file, index=False)
    tw.fit(table[:50], model, jobs=1)  # fills Numba's cache
    print(f"\n{model}: {subject_count:,} subjects x {trial_count} trials")
    print(" " * 10 + "  wall s  efficiency  coordinator: CPU s    MB  disk MB  same tables")
    serial_seconds = None
    serial_directory = directory / f"{model} {next(iter(backends))}"
    for name, backend_flags in backends.items():
        output_directory = directory / f"{model} {name}"
        seconds, cpu_seconds, peak_megabytes = measure_fit(
            data_file, "--model", model, "--out", output_directory, *backend_flags, *flags
        )
        efficiency = f"{serial_seconds / (2 * seconds):.0%}" if serial_seconds else ""
        serial_seconds = serial_seconds or seconds
        disk_megabytes = sum(path.stat().st_size for path in output_directory.rglob("*.*")) / 1e6
        identical_tables, _, _ = filecmp.cmpfiles(serial_directory, output_directory, TABLES, shallow=False)
        print(
            f"{name:<10}{seconds:>8.1f}{efficiency:>12}{cpu_seconds:>20.1f}{peak_megabytes:>6.0f}"
            f"{disk_megabytes:>9.0f}  {identical_tables == TABLES}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--full", action="store_true", help="the whole studies")
    parser.add_argument("--fraction", type=float, default=0.05, help="the fraction of the subjects to fit")
    parser.add_argument("--model", choices=STUDY_SIZES, help="only this study")
    parser.add_argument("--dask", action="store_true", help="also run on two local Dask workers")
    parser.add_argument("--all-outputs", action="store_true", help="with figures, checks and the report")
    options = parser.parse_args()
    backends = {"1 worker": ["--jobs=1"], "2 workers": ["--jobs=2"]}
    flags = [] if options.all_outputs else TABLES_ONLY_FLAGS
    fraction = 1 if options.full else options.fraction
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.dask:
            from distributed import LocalCluster

            cluster = stack.enter_context(
                LocalCluster(
                    n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
                )
            )
            backends["Dask"] = ["--scheduler", cluster.scheduler_address]
        for model in [options.model] if options.model else STUDY_SIZES:
            subject_count, _ = STUDY_SIZES[model]
            compare_backends(model, max(round(fraction * subject_count), 2), backends, directory, flags)


if __name__ == "__main__":
    main()
