"""A stationary and a regression fit of 1,000 trials, compared with HSSM.

    python benchmarks/regression.py [--peer-python PYTHON] [--draws N]

The peer runs in a separate environment: that of --peer-python, or else one that uv creates. Both sides use
one thread, the exact density and 1% lapses. The effective sample size is the minimum over parameters for the
peer, and that of the importance weights for trialwise. Times are CPU seconds. The peer's include warm-up and
sampling, but not building and compiling its model; those of trialwise include all of `fit`, once compiled.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from timing import SINGLE_THREAD_ENVIRONMENT, build_peer_command, time_call

TRIAL_COUNT = 1000
# The ArviZ that HSSM 0.3 needs fails with newer versions of Matplotlib.
PEER_REQUIREMENTS = ("hssm", "matplotlib<3.11")
PEER_PARAMETER_NAMES = {"drift": "v", "threshold": "a"}
FORMULAS = {"stationary": {}, "regression": {"drift": "1 + C(level) + x", "threshold": "1 + speed"}}


def measure_peer(data_file: str, draw_count: int) -> dict[str, dict[str, float]]:
    import arviz
    import hssm

    table = pd.read_csv(data_file)
    table = table.assign(response=2 * table["correct"] - 1)[["rt", "response", "level", "x", "speed"]]
    results = {}
    for name, formulas in FORMULAS.items():
        peer_formulas = {PEER_PARAMETER_NAMES[key]: formula for key, formula in formulas.items()}
        include = [{"name": key, "formula": f"{key} ~ {formula}"} for key, formula in peer_formulas.items()]
        model = hssm.HSSM(table, model="ddm", include=include, z=0.5, p_outlier=0.01)
        timestamps: list[float] = []
        chain = model.sample(
            sampler="pymc",
            draws=draw_count,
            tune=draw_count,
            chains=1,
            cores=1,
            random_seed=1,
            progressbar=False,
            idata_kwargs={"log_likelihood": False},
            callback=lambda timestamps=timestamps, **_: timestamps.append(process_time()),
        )
        summary = arviz.summary(chain, [variable.name for variable in model.pymc_model.free_RVs])
        results[name] = {
            "total_seconds": timestamps[-1] - timestamps[0],
            "sampling_seconds": timestamps[-1] - timestamps[draw_count],
            "effective_size": float(summary["ess_bulk"].min()),
            "nondecision": float(summary["mean"]["t"]),
        }
    return results


def compare_with_peer(peer_command: list[str], draw_count: int) -> None:
    import trialwise as tw

    rng = np.random.default_rng(0)
    design = pd.DataFrame(
        {
            "level": rng.choice(list("abc"), TRIAL_COUNT),
            "x": rng.standard_normal(TRIAL_COUNT),
            "speed": np.arange(TRIAL_COUNT) // 50 % 2,
        }
    )
    models = {
        name: tw.preset("stationary").replace(**{key: tw.Regression(text) for key, text in formulas.items()})
        for name, formulas in FORMULAS.items()
    }
    truth = {"drift.Intercept": 2, "drift.level[b vs a]": -0.5, "drift.level[c vs a]": -1, "drift.x": 0.3}
    truth |= {"threshold.Intercept": 0.4, "threshold.speed": -0.3, "nondecision": 0.3, "lapse": 0}
    table = tw.simulate(models["regression"], design=design, values=truth, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        data_file = Path(directory, "trials.csv")
        table.to_csv(data_file, index=False)
        command = [*peer_command, __file__, "--as-peer", str(data_file), "--draws", str(draw_count)]
        output = subprocess.check_output(command, env=SINGLE_THREAD_ENVIRONMENT, text=True)
    peer_results = json.loads(output.splitlines()[-1])
    trials = tw.read(table)
    for name, model in models.items():
        tw.fit(trials, model, jobs=1, progress=False)  # loads the compiled kernels
        runs = [time_call(tw.fit, trials, model, seed=seed, jobs=1, progress=False) for seed in (1, 2, 3)]
        posteriors = [fit.posterior for study, _ in runs for fit in study]
        seconds = np.mean([run_seconds for _, run_seconds in runs])
        effective_size = np.mean([posterior.diagnostics["effective_size"] for posterior in posteriors])
        peer = peer_results[name]
        speedup, speedup_without_warm_up = (
            effective_size / seconds * peer[key] / peer["effective_size"]
            for key in ("total_seconds", "sampling_seconds")
        )
        print(
            f"{name}: {effective_size:.0f} effective draws and the evidence "
            f"(error {posteriors[-1].error:.2f}) in {seconds:.2f} s; HSSM {peer['effective_size']:.0f} in "
            f"{peer['total_seconds']:.1f} s. {speedup:.0f} times the draws per second, or "
            f"{speedup_without_warm_up:.0f} without HSSM's warm-up. Non-decision time "
            f"{posteriors[-1].statics['nondecision'].mean():.3f} s against {peer['nondecision']:.3f}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has HSSM")
    parser.add_argument("--draws", type=int, default=300, help="the peer's number of draws, and of warm-up")
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure_peer(options.as_peer, options.draws)))
    else:
        compare_with_peer(build_peer_command(options.peer_python, *PEER_REQUIREMENTS), options.draws)


if __name__ == "__main__":
    main()
