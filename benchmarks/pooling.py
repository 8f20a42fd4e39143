"""CPU time of hierarchical fits: real data, a comparison with HSSM, and the growth with subjects.

    python benchmarks/pooling.py DATA_DIRECTORY [--cases CASE ...] [--peer-python PYTHON]

Times are CPU seconds on one thread. Those of trialwise include all of `fit`, once compiled: the single fits,
the evidence and every Bayes factor. The peer runs in a separate environment, that of --peer-python or else
one that uv creates. Its time includes warm-up and sampling, but not building and compiling its model. Both
effective sample sizes are ArviZ's bulk estimate, and the minimum over the population's parameters.
"""

import argparse
import json
import subprocess
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
from timing import SINGLE_THREAD_ENVIRONMENT, build_peer_command, get_peak_megabytes, time_call

CASES = ("forstmann", "cavanagh", "subjects", "in-memory")
SUBJECT_COUNTS = (20, 200, 2000)
TRIAL_COUNT = 100


def measure_peer(data_file: str, draw_count: int) -> dict[str, float]:
    import arviz
    import hssm

    table = pd.read_csv(data_file)
    table = table.assign(response=2 * table["response"] - 1, high=(table["conf"] == "HC").astype(float))
    formulas = {"v": "1 + high + (1 + high|subj_idx)", "a": "1 + (1|subj_idx)", "t": "1 + (1|subj_idx)"}
    model = hssm.HSSM(
        table[["rt", "response", "high", "subj_idx"]],
        model="ddm",
        include=[{"name": name, "formula": f"{name} ~ {formula}"} for name, formula in formulas.items()],
        z=0.5,
        p_outlier=0.01,
    )
    timestamps: list[float] = []
    chain = model.sample(
        sampler="pymc",
        draws=draw_count,
        tune=draw_count,
        chains=1,
        cores=1,
        random_seed=1,
        progressbar=False,
        callback=lambda **_: timestamps.append(process_time()),
    )
    names = [variable.name for variable in model.pymc_model.free_RVs if variable.ndim == 0]
    sizes = arviz.ess(chain, var_names=names)
    effect = chain["posterior"]["v_high"]
    return {
        "seconds": timestamps[-1] - timestamps[0],
        "effective_size": min(float(sizes[name]) for name in names),
        "effect": float(effect.mean()),
        "effect_sd": float(effect.std()),
    }


def fit_pooled(trials: Any, formulas: list[str], seed: int = 0) -> tuple[Any, float, float]:
    """Return the study, its CPU seconds, and its minimum effective sample size."""
    import arviz

    import trialwise as tw

    study, seconds = time_call(
        tw.fit, trials, "stationary", formulas=formulas, pool=True, seed=seed, jobs=1, progress=False
    )
    posterior = study.to_datatree("stationary")["posterior"].to_dataset()
    names = [name for name in posterior if posterior[name].ndim == 2]
    sizes = arviz.ess(posterior, var_names=names)
    return study, seconds, min(float(sizes[name]) for name in names)


def simulate_subjects(subject_count: int) -> pd.DataFrame:
    import trialwise as tw

    rng, subject = np.random.default_rng(0), np.arange(subject_count).repeat(TRIAL_COUNT)
    moments = {"drift": (1.5, 0.4), "threshold": (1.5, 0.2), "nondecision": (0.35, 0.04)}
    parameters = {name: rng.normal(*pair, subject_count)[subject] for name, pair in moments.items()}
    drawn = tw.Diffusion().sample({}, parameters, rng)
    return pd.DataFrame({"subject": subject, "rt": drawn["rt"], "correct": drawn["response"]})


def time_in_memory_fit(subject_count: int) -> tuple[float, float]:
    """Return the CPU seconds and effective sample size of the fit that a power analysis uses."""
    import trialwise as tw
    from trialwise.hierarchical.coordinates import CoordinateSpace
    from trialwise.hierarchical.pooling import PoolingOptions, fit_bound_models
    from trialwise.hierarchical.specification import HierarchicalModel
    from trialwise.models.binding import bind_model

    trials = tw.read(simulate_subjects(subject_count))
    bounds = [bind_model(tw.preset("stationary"), part, 0.7) for _, part in trials.by_subject()]
    space = CoordinateSpace.from_priors(bounds[0].priors)
    model = HierarchicalModel.from_between_matrix(space, tuple(trials.subjects), np.ones((subject_count, 1)))
    posterior, seconds = time_call(
        fit_bound_models, model, bounds, np.random.default_rng(0), PoolingOptions(1024)
    )
    return seconds, posterior.effective_size


def run_cases(options: argparse.Namespace) -> None:
    import trialwise as tw

    fit_pooled(simulate_subjects(4), ["drift ~ trial"])  # loads the compiled kernels
    if "forstmann" in options.cases:
        trials = tw.read(options.data_directory / "forstmann.rda", subject="subjects", correct="S == R")
        study, seconds, size = fit_pooled(trials, ["drift ~ E", "threshold ~ E", "nondecision ~ E"])
        print(
            f"forstmann: {size:.0f} effective draws and {study.population['log_bayes_factor'].count()} Bayes "
            f"factors in {seconds:.1f} s; peak memory {get_peak_megabytes():.0f} MB",
            flush=True,
        )
    if "cavanagh" in options.cases:
        data_file = options.data_directory / "cavanagh.csv"
        study, seconds, size = fit_pooled(tw.read(data_file), ["drift ~ conf"])
        effect = study.population.set_index("parameter").loc["drift.conf[LC vs HC]"]
        print(
            f"cavanagh: {size:.0f} effective draws in {seconds:.1f} s; "
            f"the effect of conflict is {-effect['mean']:.2f} ± {effect['sd']:.2f}",
            flush=True,
        )
        if options.peer_draws:
            command = [
                *build_peer_command(options.peer_python, "hssm"),
                __file__,
                str(data_file),
                "--as-peer",
            ]
            command += ["--peer-draws", str(options.peer_draws)]
            output = subprocess.check_output(command, env=SINGLE_THREAD_ENVIRONMENT, text=True)
            peer = json.loads(output.splitlines()[-1])
            print(
                f"HSSM: {peer['effective_size']:.0f} in {peer['seconds']:.0f} s; {peer['effect']:.2f} ± "
                f"{peer['effect_sd']:.2f}. trialwise gives "
                f"{size / seconds * peer['seconds'] / peer['effective_size']:.0f} times the draws per second."
            )
    for subject_count in options.subjects if "in-memory" in options.cases else ():
        seconds, size = time_in_memory_fit(subject_count)
        print(
            f"{subject_count} subjects in memory: {size:.0f} effective draws in {seconds:.1f} s", flush=True
        )
    for subject_count in options.subjects if "subjects" in options.cases else ():
        _, seconds, size = fit_pooled(simulate_subjects(subject_count), [])
        print(
            f"{subject_count} subjects of {TRIAL_COUNT} trials: {size:.0f} effective draws in "
            f"{seconds:.1f} s, or {seconds / subject_count:.3f} s each; {get_peak_megabytes():.0f} MB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="contains forstmann.rda and cavanagh.csv")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--subjects", nargs="+", type=int, default=SUBJECT_COUNTS)
    parser.add_argument("--peer-python", help="a Python that has HSSM")
    parser.add_argument(
        "--peer-draws", type=int, default=250, help="the peer's draws and warm-up; 0 skips it"
    )
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure_peer(options.data_directory, options.peer_draws)))
    else:
        run_cases(options)


if __name__ == "__main__":
    main()
