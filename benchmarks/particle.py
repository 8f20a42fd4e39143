"""One subject of the lexical decision data with six paths: python benchmarks/particle.py DATA_DIRECTORY

With --grid, it instead compares the particle and grid engines' evidence on the colour data.
"""

import argparse
import math
from pathlib import Path
from typing import Any

from timing import get_peak_megabytes, time_call

import trialwise as tw

PRESETS = ["random-walk", "mixture", "levy", "regime"]


def fit_subject(trials: tw.Trials, model: tw.Model, **options: Any) -> tw.Fit:
    (fit,) = tw.fit(trials, model, jobs=1, progress=False, **options)
    return fit


def compare_with_grid(data_directory: Path) -> None:
    subjects = dict(tw.read(data_directory / "colour.csv", subject="id").by_subject())
    for index, name in enumerate(PRESETS):
        for subject, as_published in ((str(3 + index), False), (str(11 + index), True)):
            model = tw.preset(name, as_published=as_published)
            particle = fit_subject(subjects[subject], model, engine="particle")
            grid = fit_subject(subjects[subject], model, engine="grid")
            difference = particle.log_evidence - grid.log_evidence
            error = math.hypot(particle.error, grid.error)
            print(f"{name}, {as_published=}, subject {subject}: {difference:+.2f} ± {error:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="contains lexical.csv and colour.csv")
    parser.add_argument("--subject", default="1")
    parser.add_argument("--preset", default="random-walk", choices=PRESETS)
    parser.add_argument("--accuracy", type=float, default=0.2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grid", action="store_true")
    options = parser.parse_args()
    if options.grid:
        compare_with_grid(options.data_directory)
        return
    lexical = tw.read(options.data_directory / "lexical.csv", subject="id", correct="acc", session="session")
    trials = dict(lexical.by_subject())[options.subject]
    preset = tw.preset(options.preset)
    model = preset.replace(drift=tw.By("stim_type", preset.parameters["drift"]))
    fit, seconds = time_call(
        fit_subject, trials, model, engine="particle", accuracy=options.accuracy, seed=options.seed
    )
    print(f"{fit!r}\n{fit.posterior.diagnostics}")
    print(f"{len(trials)} trials: {seconds:.0f} CPU-seconds, {get_peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main()
