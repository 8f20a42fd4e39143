"""CPU time of the observation models, and of diffusion sampling compared with ssm-simulators.

    python benchmarks/simulation.py [--peer-python PYTHON]

The peer runs in a separate environment: that of --peer-python, or else one that uv creates.
Both sides use one thread and the same parameters, and the peer keeps its default step of 1 ms.
"""

import argparse
import json
import subprocess
from functools import partial

import numpy as np
from timing import SINGLE_THREAD_ENVIRONMENT, build_peer_command, time_fastest_call

PEER_TRIAL_COUNT = 20_000
TRIAL_COUNT = 500_000


def build_cases(trial_count: int) -> dict[str, dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    ranges = {"drift": (0, 4), "threshold": (0.8, 2.5), "nondecision": (0.2, 0.5)}
    varying = {name: rng.uniform(*bounds, trial_count) for name, bounds in ranges.items()}
    constant = {name: np.full(trial_count, np.mean(bounds)) for name, bounds in ranges.items()}
    return {
        "new parameters on every trial": varying,
        "the same, with a bias": varying | {"bias": rng.uniform(0.3, 0.7, trial_count)},
        "constant parameters": constant,
    }


def measure_peer() -> dict[str, tuple[float, float]]:
    """Return the trials per second and the mean response time of each case."""
    from ssms.basic_simulators.simulator import simulator

    results = {}
    for name, case in build_cases(PEER_TRIAL_COUNT).items():
        # The peer's `a` is half of `threshold`. It is much faster if repeats are passed as `n_samples`.
        bias = case.get("bias", np.full(PEER_TRIAL_COUNT, 0.5))
        theta = {"v": case["drift"], "a": case["threshold"] / 2, "z": bias, "t": case["nondecision"]}
        repeat_count = PEER_TRIAL_COUNT if name == "constant parameters" else 1
        theta = {key: values[: PEER_TRIAL_COUNT // repeat_count] for key, values in theta.items()}
        sample = partial(simulator, theta, model="ddm", n_samples=repeat_count, random_state=1, n_threads=1)
        results[name] = PEER_TRIAL_COUNT / time_fastest_call(sample), float(sample()["rts"].mean())
    return results


def compare_with_peer(peer_command: list[str]) -> None:
    import trialwise as tw

    command = [*peer_command, __file__, "--as-peer"]
    output = subprocess.check_output(command, env=SINGLE_THREAD_ENVIRONMENT, text=True)
    peer_results = json.loads(output.splitlines()[-1])
    for name, case in build_cases(TRIAL_COUNT).items():
        sample = partial(tw.Diffusion().sample, {}, case, np.random.default_rng(1))
        rate = TRIAL_COUNT / time_fastest_call(sample)
        peer_rate, peer_mean_rt = peer_results[name]
        print(
            f"{name}: {rate / 1e6:.1f} million trials/s against {peer_rate / 1e6:.3f}, "
            f"{rate / peer_rate:.0f} times; mean rt {sample()['rt'].mean():.3f} s against {peer_mean_rt:.3f}"
        )


def time_observation_models(trial_count: int = 50_000) -> None:
    """Print each model's nanoseconds per trial, on responses sampled from it."""
    import trialwise as tw

    diffusion = {"drift": 2.0, "threshold": 1.4, "nondecision": 0.3}
    variability = {"drift_sd": 1.0, "bias_range": 0.2, "nondecision_range": 0.15}
    race = {"rate_a": 3, "rate_b": 1, "threshold": 1, "start_range": 0.5, "nondecision": 0.2, "spread": 1}
    response_codes = {"code of rate_a": np.array(0.0), "code of rate_b": np.array(1.0)}
    for name, model, values, inputs in [
        ("diffusion", tw.Diffusion(), diffusion, {}),
        ("diffusion with a bias", tw.Diffusion(), diffusion | {"bias": 0.6}, {}),
        ("full diffusion", tw.Diffusion(variability=True), diffusion | variability, {}),
        ("two ballistic accumulators", tw.LinearBallistic(), race, response_codes),
    ]:
        parameters = {key: np.full(trial_count, float(value)) for key, value in values.items()}
        sample = partial(model.sample, inputs, parameters, np.random.default_rng(1))
        density = partial(model.log_density, inputs | sample(), parameters)
        survival = partial(model.log_survival, 1.0, inputs, parameters)
        costs = [time_fastest_call(function) / trial_count * 1e9 for function in (sample, density, survival)]
        print("{}: sample {:.0f} ns, density {:.0f} ns, survival {:.0f} ns".format(name, *costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has ssm-simulators")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure_peer()))
    else:
        time_observation_models()
        compare_with_peer(build_peer_command(options.peer_python, "ssm-simulators"))


if __name__ == "__main__":
    main()
