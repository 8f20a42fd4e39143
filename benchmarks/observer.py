"""CPU time and memory of fitting observers: python benchmarks/observer.py [--data prevalence.csv]

No peer runs here, since the VBA toolbox needs MATLAB or Octave.
"""

import argparse
import runpy
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import get_peak_megabytes, time_call

import trialwise as tw
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model

OBSERVERS = ("observer-static", "observer-dynamic", "observer-volatile")
MONTE_CARLO_SCRIPT = Path(__file__).parents[1] / "examples" / "observer_monte_carlo.py"


def simulate_subjects(trial_count: int) -> list[tw.Trials]:
    """Return five dynamic observers whose response times are about as noisy as real ones."""
    values = {"observer.volatility": 0.3, "time_cost": 0.2, "sensitivity": 8, "nondecision": 0.3}
    values |= {"determinism": 14, "sd": 0.08}
    table = tw.simulate("observer-dynamic", 5, trial_count, values=values, seed=0)
    return [trials for _, trials in tw.read(table).by_subject()]


def integrate_posterior(trials: tw.Trials, model: tw.Model) -> None:
    run_inference(bind_model(model, trials), InferenceOptions(), np.random.default_rng(0))


def time_observers(title: str, fit: Callable[..., object], subjects: list[tw.Trials]) -> None:
    print(f"{title}: median and maximum of {len(subjects)} subjects")
    for as_published in (True, False):
        for name in OBSERVERS:
            model = tw.preset(name, as_published=as_published)
            milliseconds = [1000 * time_call(fit, trials, model)[1] for trials in subjects]
            variant = "as published" if as_published else "default"
            print(f"  {name:18} {variant:13} {np.median(milliseconds):7.1f} ms {max(milliseconds):7.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Allenmark et al.'s (2018) trials, in place of simulated ones")
    options = parser.parse_args()
    short_series = simulate_subjects(300)
    if options.data:
        prevalence = tw.read(options.data, subject="sub", stimulus="target", correct="not error")
        long_series = [trials for _, trials in prevalence.by_subject()]
    else:
        long_series = simulate_subjects(1200)
    integrate_posterior(short_series[0], tw.preset("observer-volatile"))  # loads the compiled kernels
    time_observers("Variational Laplace with restarts, 300 trials", tw.variational_laplace, short_series)
    time_observers("Full integration with trajectories, 1,200 trials", integrate_posterior, long_series)
    print(f"Peak memory of the process: {get_peak_megabytes():.0f} MB")

    script = runpy.run_path(str(MONTE_CARLO_SCRIPT))
    runs = list(script["simulate_runs"](50, 100, 0))
    _, seconds = time_call(lambda: [script["fit_run"](*run) for run in runs])
    print(f"The Monte Carlo study's {2 * len(runs)} variational fits: {seconds:.1f} s")


if __name__ == "__main__":
    main()
