"""A short training on the published mixture model, compared with the exact engine and superstats.

    python benchmarks/neural_training.py                                      21 CPU-seconds
    python benchmarks/neural_training.py --cpu-seconds 1200 --exact --sets 50  ten minutes of two cores
    python benchmarks/neural_training.py --superstats PYTHON --steps 600       a fortieth of the peer's time

PYTHON is an interpreter that has superstats 0.0.2. Both are evaluated on the same simulations.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from neural_exact import (
    MODELS,
    TRIAL_COUNT,
    compare_on_simulations,
    fit_with_network,
    simulate_subject,
    summarize_paths,
)
from timing import get_peak_megabytes

from trialwise.arrays import Array
from trialwise.engines.neural.simulator import TrainingSimulator
from trialwise.models.binding import DEFAULT_TIME_SCALE
from trialwise.models.experimental_designs import build_plain_design
from trialwise.workflows.train import build_trained_network

# Importing JAX and summarizing the training data take about this long, outside the training loop.
OVERHEAD_SECONDS = 4.0
# trialwise trains for this fraction of the peer's CPU time.
BUDGET_FRACTION = 1 / 40


def format_rmse(means: Array, truth: Array) -> str:
    return " / ".join(f"{value:.3f}" for value in np.sqrt(np.mean((means - truth) ** 2, axis=(0, 2))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu-seconds", type=float, default=21)
    parser.add_argument("--sets", type=int, default=24)
    parser.add_argument("--exact", action="store_true", help="fit the same sets with the grid")
    parser.add_argument("--cache", type=Path, help="as in neural_exact.py")
    parser.add_argument("--superstats", metavar="PYTHON")
    parser.add_argument("--steps", type=int, default=600, help="the peer's training steps")
    options = parser.parse_args()
    subjects, truths = zip(
        *(simulate_subject("mixture", index) for index in range(options.sets)), strict=True
    )
    truth = np.array(truths)
    budget_seconds = options.cpu_seconds
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if options.superstats:
            np.savez(
                directory / "data.npz",
                **{key: [trials[key] for trials in subjects] for key in ("rt", "correct")},
            )
            script = Path(__file__).with_name("neural_superstats.py")
            subprocess.run([options.superstats, script, directory, str(options.steps)], check=True)
            peer = np.load(directory / "peer.npz")
            budget_seconds = BUDGET_FRACTION * float(peer["training_seconds"])
            print(f"superstats: {peer['training_seconds']:.0f} CPU-s of training")
            print(f"superstats: RMSE {format_rmse(peer['means'], truth)}")
            print(f"superstats: 1,000 draws of {TRIAL_COUNT} trials in {peer['sampling_seconds']:.1f} CPU-s")
        start = time.process_time()
        simulator = TrainingSimulator(
            {"mixture": MODELS["mixture"]}, [build_plain_design(TRIAL_COUNT)], DEFAULT_TIME_SCALE
        )
        network = build_trained_network(
            simulator,
            max(budget_seconds - OVERHEAD_SECONDS, 1),
            directory / "checkpoint.npz",
            0,
            clock=time.process_time,
        )
        seconds = time.process_time() - start
        megabytes = get_peak_megabytes()
        means = np.array(
            [summarize_paths(fit_with_network(network, trials, "mixture")[0])["mean"] for trials in subjects]
        )
        print(
            f"trialwise: {seconds:.1f} CPU-s of training ({network.history['steps']} steps, "
            f"{megabytes:.0f} MB), RMSE {format_rmse(means, truth)}"
        )
        if options.exact:
            compare_on_simulations(
                network, ["mixture"], options.sets, options.cache or directory, all_evidence=False
            )


if __name__ == "__main__":
    main()
