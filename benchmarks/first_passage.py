"""Time collapsing bounds, DMC and the shrinking spotlight, beside PyDDM.

    python benchmarks/first_passage.py DATA

DATA is the directory of the public data sets. Every fit starts with no solved lattice point.
"""

import argparse
import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline
from timing import SINGLE_THREAD_ENVIRONMENT, build_peer_command, time_call, time_fastest_call

# Near the best fit to monkey 1. The drift is DRIFT_GAIN times the coherence, and the bounds are exponential.
DRIFT_GAIN, THRESHOLD, COLLAPSE_RATE, NONDECISION = 9.0, 4.5, 1.9, 0.17
# PyDDM's default lapses, which are uniform over both responses and this many seconds.
LAPSE_RATE, DURATION = 0.02, 2.0
PATH_TRIAL_COUNT = 800
PATH_VALUES = {
    "collapsing": {"drift": 1.5, "collapse_rate": 0.6},
    "dmc": {"drift": 3.5, "amplitude": 0.15, "decay": 0.06},
    "spotlight": {"strength": 3.5, "width": 1.2},
}


def read_monkey(data_directory: Path) -> pd.DataFrame:
    return pd.read_csv(data_directory / "roitman.csv").query("monkey == 1")


def measure_peer(table: pd.DataFrame) -> dict[str, float]:
    import pyddm

    model = pyddm.gddm(
        drift=lambda coh: DRIFT_GAIN * coh,
        bound=lambda t: THRESHOLD / 2 * np.exp(-COLLAPSE_RATE * t),
        nondecision=NONDECISION,
        mixture_coef=LAPSE_RATE,
        T_dur=DURATION,
        conditions=["coh"],
    )
    sample = pyddm.Sample.from_pandas_dataframe(table[["rt", "correct", "coh"]], "rt", "correct")
    # As in a fit: the loss is built once, and the argument checks are off.
    loss = pyddm.LossLikelihood(sample, ["coh"], dt=model.dt, T_dur=model.T_dur)
    pyddm.functions.paranoid_settings.set(enabled=False)
    return {"log_likelihood": -loss.loss(model), "seconds": time_fastest_call(lambda: loss.loss(model))}


def add_lapses(density: np.ndarray) -> float:
    """Return the log likelihood of trials with these densities, under the peer's lapses."""
    return np.log((1 - LAPSE_RATE) * density + LAPSE_RATE / (2 * DURATION)).sum()


def compute_reference_log_likelihood(table: pd.DataFrame) -> float:
    solver = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "reference" / "fokker_planck.py"))
    total = 0.0
    for coherence, rows in table.groupby("coh"):
        values = {"drift": DRIFT_GAIN * coherence, "threshold": THRESHOLD, "collapse_rate": COLLAPSE_RATE}
        process = solver["describe_process"]("exponential", values, 0)
        times, densities = solver["solve_densities"](*process, 0.5, solver["find_end_time"](*process), 1200)
        both = CubicSpline(times, densities, axis=1, extrapolate=False)(rows["rt"] - NONDECISION)
        total += add_lapses(np.nan_to_num(np.where(rows["correct"], both[1], both[0])))
    return total


def compare_likelihoods(data_directory: Path, peer_command: list[str]) -> None:
    import trialwise as tw
    from trialwise.observations.diffusion.first_passage.lattice import get_lattice

    table = read_monkey(data_directory)
    command = [*peer_command, __file__, str(data_directory), "--as-peer"]
    output = subprocess.check_output(command, env=SINGLE_THREAD_ENVIRONMENT, text=True)
    peer = json.loads(output.splitlines()[-1])
    data = {"rt": table["rt"].to_numpy(), "response": table["correct"].to_numpy()}
    parameters = {"drift": DRIFT_GAIN * table["coh"].to_numpy(), "threshold": THRESHOLD}
    parameters |= {"collapse_rate": COLLAPSE_RATE, "nondecision": NONDECISION}

    def compute_log_likelihood() -> float:
        return add_lapses(np.exp(tw.Diffusion(collapse="exponential").log_density(data, parameters)))

    seconds, expected = time_fastest_call(compute_log_likelihood, 20), compute_reference_log_likelihood(table)
    get_lattice.cache_clear()
    log_likelihood, first_seconds = time_call(compute_log_likelihood)
    print(
        f"One likelihood of {len(table):,} trials: {1000 * seconds:.2f} ms ({1000 * first_seconds:.0f} ms "
        f"for the first), {log_likelihood - expected:+.4f} nats from the Fokker-Planck solution. PyDDM: "
        f"{1000 * peer['seconds']:.1f} ms, {peer['log_likelihood'] - expected:+.1f} nats. "
        f"Ratio {peer['seconds'] / seconds:.0f}."
    )


def time_fits(data_directory: Path) -> None:
    import trialwise as tw
    from trialwise.observations.diffusion.first_passage.lattice import get_lattice

    def time_fit(label: str, trials: tw.Trials, model: tw.Model) -> None:
        get_lattice.cache_clear()
        study, seconds = time_call(tw.fit, trials, model, jobs=1, progress=False)
        print(f"{label}: {seconds:.1f} s, error {study.evidence['error'].item():.2f}", flush=True)

    # This loads the other compiled kernels.
    for model in (tw.preset("stationary"), tw.Model(tw.Diffusion(), threshold=tw.RandomWalk())):
        tw.fit(tw.simulate("stationary", 1, 50, seed=0), model, jobs=1, progress=False)
    monkey = tw.read(read_monkey(data_directory), subject="monkey")
    for collapse in ("linear", "exponential"):
        model = tw.Model(tw.Diffusion(collapse=collapse), drift=tw.Regression("coh"))
        time_fit(f"Monkey 1, {collapse} bounds", monkey, model)
    columns = {"subject": "ID", "correct": "Error == 0", "congruent": "Cond", "where": "ID == 2"}
    flanker = tw.read(data_directory / "ulrich_flanker.rda", **columns)
    for observation in (
        tw.ConflictDiffusion(),
        tw.ConflictDiffusion(variability=True),
        tw.ShrinkingSpotlight(),
    ):
        time_fit(f"One flanker subject, {observation}", flanker, tw.Model(observation))
    for preset, values in PATH_VALUES.items():
        model = tw.preset(preset).replace(threshold=tw.RandomWalk())
        truth = model.replace(threshold=tw.RandomWalk(0.015, start=tw.Normal(1.5, 0.01)), nondecision=0.3)
        table = tw.simulate(truth, 1, PATH_TRIAL_COUNT, design="conflict", values=values, seed=0)
        time_fit(
            f"{preset} with a random walk on the threshold", tw.read(table, congruent="congruent"), model
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-python", help="a Python that has PyDDM")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure_peer(read_monkey(options.data))))
    else:
        compare_likelihoods(options.data, build_peer_command(options.peer_python, "pyddm", "pandas"))
        time_fits(options.data)


if __name__ == "__main__":
    main()
