"""The peer's half of neural_training.py: superstats, with its default networks, on the published mixture."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import superstats as sup
from scipy import stats

TRIAL_COUNT = 768
BATCH_SIZE = 16
STEPS_PER_EPOCH = 10


class PublishedWalk(sup.transition.RandomWalk):
    """The clipped walk with jumps of Schumacher et al. (2025). The peer's walks apply a sigmoid instead."""

    def __init__(
        self, bounds: tuple[float, float], start: tuple[float, float], sigma: float, jump: float
    ) -> None:
        super().__init__(bounds)
        self.settings = bounds, start, sigma, jump

    def sample(self, batch_size: int, num_steps: int) -> dict[str, Any]:
        (low, high), (mean, sd), scale, max_jump = self.settings
        rng = np.random.default_rng()
        sigma = scale * np.abs(rng.standard_normal(batch_size))
        jump = max_jump * rng.random(batch_size)
        path = np.empty((batch_size, num_steps), np.float32)
        path[:, 0] = stats.truncnorm.rvs(
            (low - mean) / sd, (high - mean) / sd, mean, sd, batch_size, random_state=rng
        )
        for t in range(1, num_steps):
            stepped = np.clip(path[:, t - 1] + sigma * rng.standard_normal(batch_size), low, high)
            path[:, t] = np.where(rng.random(batch_size) < jump, rng.uniform(low, high, batch_size), stepped)
        statics = {"sigma": sigma} | ({"jump": jump} if max_jump else {})
        return {"local_params": path, "hyper_params": statics, "fixed_params": {}}


def main(directory: Path, step_count: int) -> None:
    prior = sup.JointPrior(
        v=PublishedWalk((0, 8), (2, 2), 0.1, 0.2),
        a=PublishedWalk((0.2, 6), (2, 1.5), 0.1, 0.1),
        tau=PublishedWalk((0, 4), (0.3, 1), 0.01, 0),
        bias=0.5,
    )
    start = time.process_time()
    workflow = sup.Workflow(simulator=sup.GenerativeModel(prior, sup.simulation.sample_ddm, missing=None))
    workflow.fit_online(
        TRIAL_COUNT,
        max(step_count // STEPS_PER_EPOCH, 1),
        STEPS_PER_EPOCH,
        BATCH_SIZE,
        save_history=False,
        verbose=0,
    )
    training_seconds = time.process_time() - start
    stored = np.load(directory / "data.npz")
    data = {"response_time": stored["rt"].astype(np.float32), "choice": stored["correct"].astype(np.float32)}
    draws = workflow.sample(data, num_samples=50)
    means = np.stack(
        [draws[name].reshape(len(stored["rt"]), 50, TRIAL_COUNT).mean(axis=1) for name in ("v", "a", "tau")],
        axis=1,
    )
    start = time.process_time()
    workflow.sample({name: values[:1] for name, values in data.items()}, num_samples=1000)
    seconds = {"training_seconds": training_seconds, "sampling_seconds": time.process_time() - start}
    np.savez(directory / "peer.npz", means=means, **seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
