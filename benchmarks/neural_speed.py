"""The shipped network: how fast it draws paths and compares models, and how well it is calibrated.

python benchmarks/neural_speed.py               250 simulations of each model
python benchmarks/neural_speed.py --sets 10000  the paper's 40,000
"""

import argparse
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import loky
import numpy as np

import trialwise as tw
from trialwise.arrays import Array
from trialwise.engines.neural import engine as neural
from trialwise.engines.neural.network import BUNDLED_NETWORK_DIRECTORY, Network
from trialwise.engines.neural.simulator import TrainingSimulator
from trialwise.engines.options import InferenceOptions
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_plain_design
from trialwise.validation import recovery
from trialwise.validation.network_evaluation import build_probability_table, simulate_model_probabilities

MODELS = {name: tw.preset(name, as_published=True) for name in ("random-walk", "mixture", "levy", "regime")}
TRIAL_COUNT = 768
CHUNK_SIZE = 125


@contextmanager
def print_duration(title: str) -> Iterator[None]:
    wall_start = time.perf_counter()
    cpu_start = sum(os.times()[:4])
    yield
    cpu_seconds = sum(os.times()[:4]) - cpu_start
    print(f"{title}: {time.perf_counter() - wall_start:.2f} s ({cpu_seconds:.2f} CPU-s)", flush=True)


def time_draws(network: Network) -> None:
    bound = bind_model(
        MODELS["mixture"], tw.read(tw.simulate(MODELS["mixture"], trials=TRIAL_COUNT, seed=0), rt_unit="s")
    )
    covariates = neural.build_network_covariates(network, {"mixture": bound})
    rng = np.random.default_rng(0)
    neural.infer_posterior(network, bound, covariates, InferenceOptions(draws=10), rng)
    with print_duration(f"1,000 draws of {TRIAL_COUNT} trials, with summaries and flags"):
        neural.infer_posterior(network, bound, covariates, InferenceOptions(draws=1000), rng)


def classify_chunk(network_directory: Path, chunk_index: int) -> tuple[Array, float]:
    """Return the model probabilities of `CHUNK_SIZE` data sets of each model, and the CPU seconds."""
    start = time.process_time()
    network = Network.load(network_directory)
    simulator = TrainingSimulator(MODELS, [build_plain_design(TRIAL_COUNT)], network.layout.time_scale)
    rng = np.random.default_rng([7, chunk_index])
    probabilities = simulate_model_probabilities(network, simulator, TRIAL_COUNT, CHUNK_SIZE, rng)
    return probabilities, time.process_time() - start


def time_model_comparison(network_directory: Path, dataset_count: int, jobs: int) -> None:
    start = time.perf_counter()
    with loky.ProcessPoolExecutor(jobs, env={"OPENBLAS_NUM_THREADS": "1"}) as executor:
        chunks = list(
            executor.map(
                partial(classify_chunk, network_directory), range(math.ceil(dataset_count / CHUNK_SIZE))
            )
        )
    probabilities = np.concatenate([chunk for chunk, _ in chunks], axis=1)
    models = list(MODELS)
    print(
        f"Simulating and comparing {probabilities[..., 0].size:,} data sets: "
        f"{time.perf_counter() - start:.1f} s ({sum(seconds for _, seconds in chunks):.1f} CPU-s)"
    )
    evidence = build_probability_table(models, probabilities)
    confusion = recovery.tabulate_confusion(evidence, models).pivot_table(
        "share", "model", "chosen", sort=False
    )
    print(f"{confusion.round(3)}\nTrue model selected: {np.diag(confusion).mean():.3f}")
    print(recovery.tabulate_calibration_error(evidence, models).round(4).to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sets", type=int, default=250, help="simulations of each model")
    parser.add_argument("--network", type=Path, default=BUNDLED_NETWORK_DIRECTORY)
    parser.add_argument("--jobs", type=int, default=loky.cpu_count())
    options = parser.parse_args()
    time_draws(Network.load(options.network))
    if options.sets:
        time_model_comparison(options.network, options.sets, options.jobs)


if __name__ == "__main__":
    main()
