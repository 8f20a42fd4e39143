"""The training loop, with a time budget and resumable checkpoints."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.engines.neural import archive
from trialwise.engines.neural.batches import TRIALS_PER_BATCH, TrainingBatch, generate_training_batches
from trialwise.engines.neural.encoder import NetworkSize
from trialwise.engines.neural.fixed_arrays import compute_fixed_arrays
from trialwise.engines.neural.layout import NetworkLayout
from trialwise.engines.neural.model_identity import is_same_identity
from trialwise.engines.neural.optimizer import NetworkOptimizer, initialize_weights
from trialwise.engines.neural.simulator import TrainingSimulator
from trialwise.errors import FitError, InputError

_STEPS_PER_RUN = 8
_CHECKPOINT_INTERVAL_SECONDS = 30.0
_SHORT_BUDGET_SECONDS = 300
_LONG_BUDGET_SECONDS = 7200
# The number of examples from which the fixed arrays are computed.
_SHORT_BUDGET_SAMPLE_SIZE = 320
_SAMPLE_SIZE = 1280
_WARMUP_STEPS = 20
_DECAY_FRACTION = 0.7  # The learning rate falls linearly to 0 over this final fraction of the budget.
_BATCH_SEED_STREAM = 3

type BatchGenerator = Generator[TrainingBatch]
# Runs one or more copies of a generator, each with a distinct integer argument, and merges their batches.
type BatchPrefetcher = Callable[[Callable[[int], BatchGenerator]], BatchGenerator]


@dataclass(frozen=True)
class TrainingProgress:
    """The totals over all runs that contributed to a checkpoint."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    steps: int = 0

    @property
    def trial_count(self) -> int:
        return self.steps * TRIALS_PER_BATCH


def _select_hyperparameters(budget_seconds: float) -> tuple[NetworkSize, float]:
    """Return the network size and the peak learning rate that work best for the budget."""
    if budget_seconds < _SHORT_BUDGET_SECONDS:
        return NetworkSize(32, 2, 1, 1), 0.02
    if budget_seconds < _LONG_BUDGET_SECONDS:
        return NetworkSize(48, 3, 2, 1), 0.012
    return NetworkSize(64, 4, 2, 2), 0.008


def _generate_batch_stacks(
    simulator: TrainingSimulator, layout: NetworkLayout, fixed_arrays: Arrays, seed: list[int], worker_id: int
) -> BatchGenerator:
    """Yield stacks of _STEPS_PER_RUN batches."""
    rng = np.random.default_rng([*seed, _BATCH_SEED_STREAM, worker_id])
    batches = generate_training_batches(layout, fixed_arrays, simulator.generate_examples(layout, rng), rng)
    while True:
        yield jax.tree.map(lambda *arrays: np.stack(arrays), *islice(batches, _STEPS_PER_RUN))


def _read_checkpoint(
    path: Path, simulator: TrainingSimulator
) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    metadata, groups = archive.read_archive(path, "Pass `overwrite=True` to restart training.")
    has_same_models = metadata["layout"]["models"] == list(simulator.models)
    if not (has_same_models and is_same_identity(metadata["identity"], simulator.identity)):
        raise InputError(
            f"{path.parent} holds a network for other models, or for another design or time scale. "
            "Choose another `out`, or pass `overwrite=True`."
        )
    return metadata, groups


def _write_checkpoint(
    path: Path, metadata: dict[str, Any], optimizer: NetworkOptimizer, progress: TrainingProgress
) -> None:
    archive.write_archive(
        path,
        metadata | {"effort": asdict(progress)},
        fixed=optimizer.fixed_arrays,
        weights=optimizer.weights,
        state={str(index): array for index, array in enumerate(optimizer.state_arrays)},
    )


def run_training_loop(
    simulator: TrainingSimulator,
    budget_seconds: float,
    checkpoint_path: Path,
    seed: int,
    *,
    report_progress: Callable[[float], None],
    clock: Callable[[], float],
    restart: bool,
    prefetch: BatchPrefetcher,
) -> tuple[NetworkLayout, NetworkOptimizer, TrainingProgress]:
    """Train until the budget is spent.

    Parameters
    ----------
    simulator : TrainingSimulator
    budget_seconds : float
        The total time on `clock`, including the time that the checkpoint has recorded.
    checkpoint_path : Path
    seed : int
    report_progress : callable
        Receives the completed fraction of this run.
    clock : callable
        Returns the time in seconds.
    restart : bool
        Whether to ignore an existing checkpoint.
    prefetch : BatchPrefetcher

    Returns
    -------
    layout : NetworkLayout
    optimizer : NetworkOptimizer
        It holds the trained weights.
    progress : TrainingProgress
    """
    start_time, start_cpu_time = clock(), time.process_time()
    is_resuming = checkpoint_path.exists() and not restart
    if is_resuming:
        metadata, groups = _read_checkpoint(checkpoint_path, simulator)
        layout = NetworkLayout.from_json(metadata["layout"])
        fixed_arrays = groups["fixed"]
        initial_progress = TrainingProgress(**metadata["effort"])
    else:
        rng = np.random.default_rng(seed)
        layout = simulator.build_layout(rng)
        sample_size = _SHORT_BUDGET_SAMPLE_SIZE if budget_seconds < _SHORT_BUDGET_SECONDS else _SAMPLE_SIZE
        examples = list(islice(simulator.generate_examples(layout, rng), sample_size))
        fixed_arrays = compute_fixed_arrays(layout, simulator.reference_models, examples)
        metadata = {"layout": asdict(layout), "identity": simulator.identity}
        metadata["size"], metadata["rate"] = _select_hyperparameters(budget_seconds)
        initial_progress = TrainingProgress()
    size = NetworkSize(*metadata["size"])

    generate = partial(
        _generate_batch_stacks, simulator, layout, fixed_arrays, [seed, initial_progress.steps]
    )
    with closing(prefetch(generate)) as stacks:
        next_stack = next(stacks)
        if is_resuming:
            optimizer = NetworkOptimizer(fixed_arrays, size, groups["weights"])
            optimizer.restore_state(list(groups["state"].values()))
        else:
            first_batch = jax.tree.map(lambda array: array[0], next_stack)
            weights = initialize_weights(fixed_arrays, size, first_batch, rng)
            optimizer = NetworkOptimizer(fixed_arrays, size, weights)

        progress = initial_progress
        checkpoint_time = start_time
        while progress.seconds < budget_seconds:
            steps = progress.steps + 1 + np.arange(_STEPS_PER_RUN)
            decay = min(1, (1 - progress.seconds / budget_seconds) / _DECAY_FRACTION)
            losses = optimizer.run_steps(
                next_stack, metadata["rate"] * np.minimum(steps / _WARMUP_STEPS, decay)
            )
            next_stack = next(stacks)  # Simulated while the steps run.
            if not np.isfinite(list(losses.values())).all():
                raise FitError(
                    "Training diverged. Check that the model's values are of moderate magnitude, and try "
                    "another `seed`."
                )
            elapsed_seconds = clock() - start_time
            progress = TrainingProgress(
                initial_progress.seconds + elapsed_seconds,
                initial_progress.cpu_seconds + time.process_time() - start_cpu_time,
                int(steps[-1]),
            )
            if clock() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS or progress.seconds >= budget_seconds:
                _write_checkpoint(checkpoint_path, metadata, optimizer, progress)
                checkpoint_time = clock()
            report_progress(elapsed_seconds / (budget_seconds - initial_progress.seconds))
    return layout, optimizer, progress
