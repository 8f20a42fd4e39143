"""CPU time of fitting the HGF and the learners of values: python benchmarks/learners.py DATA

DATA holds hgf.csv and three_choice.csv. With --peer-python, an interpreter that has pyhgf 0.3 (which needs
Python 3.13 or older), pyhgf evaluates the same three-level filter.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from timing import SINGLE_THREAD_ENVIRONMENT, time_call, time_fastest_call

OMEGA2, OMEGA3 = -3.0, -6.0
LIKELIHOOD_BATCH_SIZE = 200


def measure_peer(data_file: Path) -> None:
    from pyhgf.model import Network

    outcomes = np.loadtxt(data_file, delimiter=",", skiprows=1)[:, 0]
    network = (
        Network(volatility_updates="standard", mean_field_updates=True)
        .add_nodes(kind="binary-state")
        .add_nodes(value_children=0, mean=0.0, precision=10.0, tonic_volatility=OMEGA2)
        .add_nodes(volatility_children=1, mean=1.0, precision=1.0, tonic_volatility=OMEGA3)
    )

    def run_filter() -> float:
        predictions = np.asarray(network.input_data(outcomes).node_trajectories[0]["expected_mean"])
        return float(-np.log(np.where(outcomes == 1, predictions, 1 - predictions)).sum())

    print(f"pyhgf, one pass: {1e6 * time_fastest_call(run_filter):.0f} us, surprise {run_filter():.3f}")


def measure_trialwise(data_directory: Path) -> None:
    import trialwise as tw
    from trialwise.dynamics.core.expressions import Latents
    from trialwise.models.binding import bind_model

    outcomes = tw.read(data_directory / "hgf.csv", stimulus="outcome", choice="choice")
    bound = bind_model(tw.preset("hgf"), outcomes)
    values = {"hgf.omega2": OMEGA2, "hgf.omega3": OMEGA3}
    statics = bound.compute_statics(
        np.zeros((LIKELIHOOD_BATCH_SIZE, len(bound.priors))),
        {name: np.full(LIKELIHOOD_BATCH_SIZE, value) for name, value in values.items()},
    )
    seconds = time_fastest_call(lambda: bound.log_likelihood(statics)) / LIKELIHOOD_BATCH_SIZE
    surprise = bound.components["hgf.surprise"].evaluate(Latents(statics))[0].sum()
    print(f"trialwise, one pass: {1e6 * seconds:.0f} us, surprise {surprise:.3f}")

    columns = {"subject": "subno", "choice": "choice", "reward": "rew", "missing": -1}
    keys = tw.read(data_directory / "three_choice.csv", where="subno == 2", **columns)
    by_picture = {"state": "stimseq", "reset": "block"}
    learners = {
        "delta rule": tw.DeltaRule(**by_picture),
        "forgetting": tw.DeltaRule(decay=tw.Beta(1, 2), **by_picture),
        "choice kernel": tw.DeltaRule(**by_picture) + tw.ChoiceKernel(**by_picture),
        "Pearce-Hall": tw.PearceHall(**by_picture),
        "Kalman": tw.KalmanLearner(**by_picture),
    }
    cases = {"hgf": (outcomes, tw.preset("hgf"))}
    cases |= {name: (keys, tw.Model(tw.Softmax(learner=rule))) for name, rule in learners.items()}
    for name, (trials, model) in cases.items():
        for seed in range(2):  # the first fit loads the kernels
            _, seconds = time_call(tw.fit, trials, {name: model}, seed=seed, jobs=1, progress=False)
        print(f"{name}, {len(trials)} trials: {seconds:.2f} s a fit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-python")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        measure_peer(arguments.data / "hgf.csv")
        sys.exit()
    measure_trialwise(arguments.data)
    if arguments.peer_python:
        command = [arguments.peer_python, __file__, arguments.data, "--as-peer"]
        subprocess.run(command, env=SINGLE_THREAD_ENVIRONMENT, check=True)
