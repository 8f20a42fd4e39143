"""Time of a training step on the four published models, split into simulation, transfer and computation.

python benchmarks/neural_feeding.py
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice

import jax
import loky
import numpy as np
from neural_exact import MODELS

from trialwise.engines.neural import batches, training
from trialwise.engines.neural.fixed_arrays import compute_fixed_arrays
from trialwise.engines.neural.optimizer import NetworkOptimizer, initialize_weights
from trialwise.engines.neural.simulator import MAX_SEQUENCE_LENGTH, TrainingSimulator
from trialwise.execution.prefetch import prefetch_in_workers
from trialwise.models.binding import DEFAULT_TIME_SCALE
from trialwise.models.experimental_designs import build_plain_design

LEARNING_RATES = np.full(training._STEPS_PER_RUN, 1e-3)


def time_steps(title: str, run: Callable[[], object], seconds: float = 3) -> None:
    jax.block_until_ready(run())
    start = time.perf_counter()
    step_count = 0
    while (elapsed := time.perf_counter() - start) < seconds:
        jax.block_until_ready(run())
        step_count += len(LEARNING_RATES)
    speed = step_count * batches.TRIALS_PER_BATCH / elapsed / 1e6
    print(
        f"{title:38}{1000 * elapsed / step_count:7.2f} ms per step {speed:6.2f} million trials/s", flush=True
    )


def time_training(title: str, optimizer: NetworkOptimizer, batch_source: training.BatchGenerator) -> None:
    prefetched = [next(batch_source)]

    def run() -> object:
        losses = optimizer.run_steps(prefetched.pop(), LEARNING_RATES)
        prefetched.append(next(batch_source))
        return losses

    with closing(batch_source):
        for _ in range(40):  # every worker has started, and the prefetch queue is drained
            run()
        time_steps(title, run)


def main() -> None:
    print(f"{jax.devices()[0].device_kind}, {loky.cpu_count()} cores")
    simulator = TrainingSimulator(MODELS, [build_plain_design(MAX_SEQUENCE_LENGTH)], DEFAULT_TIME_SCALE)
    rng = np.random.default_rng(0)
    layout = simulator.build_layout(rng)
    network_size, _ = training._select_hyperparameters(600)
    fixed_arrays = compute_fixed_arrays(
        layout, simulator.reference_models, list(islice(simulator.generate_examples(layout, rng), 320))
    )
    generate_stacks = partial(training._generate_batch_stacks, simulator, layout, fixed_arrays, [0])
    batch_source = generate_stacks(0)
    batch_stack = next(batch_source)
    first_batch = jax.tree.map(lambda array: array[0], batch_stack)
    optimizer = NetworkOptimizer(
        fixed_arrays, network_size, initialize_weights(fixed_arrays, network_size, first_batch, rng)
    )
    time_steps("Simulating alone, on one core", partial(next, batch_source))
    time_steps(
        "Steps alone, data on the device",
        partial(optimizer.run_steps, jax.device_put(batch_stack), LEARNING_RATES),
    )
    time_steps("Steps alone, data from the host", partial(optimizer.run_steps, batch_stack, LEARNING_RATES))
    time_training("Training, simulating in this process", optimizer, batch_source)
    time_training("Training, simulating in workers", optimizer, prefetch_in_workers(generate_stacks))


if __name__ == "__main__":
    main()
