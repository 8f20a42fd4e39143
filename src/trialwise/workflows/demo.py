"""A small simulated study, fitted and plotted with the true values."""

from pathlib import Path

import pandas as pd

from trialwise.data.read import read
from trialwise.dynamics.transitions.random_walks import RandomWalk, RegimeSwitching
from trialwise.models.model import Model
from trialwise.observations.diffusion.model import Diffusion
from trialwise.priors import Uniform
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import get_figure_path
from trialwise.study.study import Study
from trialwise.workflows.fit import fit
from trialwise.workflows.simulate import simulate

TRIAL_COUNT = 400
MODEL_NAMES = ("random-walk", "regime", "stationary")

# Values typical of a perceptual task. Draws from the wide default priors often are not.
SUBJECT_MODELS = {
    "steady": Model(Diffusion(), drift=1.8, threshold=1.5, nondecision=0.3),
    "switching": Model(
        Diffusion(),
        drift=RegimeSwitching(0.015, start=Uniform(0.5, 4.0)),
        threshold=RegimeSwitching(0.015, start=Uniform(0.9, 2.6)),
        nondecision=0.3,
    ),
    "drifting": Model(
        Diffusion(),
        drift=RandomWalk(0.2, start=2.0, bounds=(0.3, 4.5)),
        threshold=RandomWalk(0.06, start=1.6, bounds=(0.9, 2.6)),
        nondecision=RandomWalk(0.004, start=0.3, bounds=(0.2, 0.45)),
    ),
}


def run_demo(out: Path, *, seed: int = 0, jobs: int | None = None, overwrite: bool = False) -> Study:
    """Simulate `SUBJECT_MODELS`, fit `MODEL_NAMES`, and write the results to `out`. See `fit`."""
    from trialwise.plots.style import encode_png

    store = ResultStore(out, "study")
    store.require_writable(
        ["simulated.csv", *(get_figure_path(store.directory, name) for name in SUBJECT_MODELS)]
    )
    tables = [
        simulate(model, 1, TRIAL_COUNT, seed=len(SUBJECT_MODELS) * seed + index).assign(subject=name)
        for index, (name, model) in enumerate(SUBJECT_MODELS.items())
    ]
    truth = pd.concat(tables, ignore_index=True)
    study = fit(read(truth), MODEL_NAMES, seed=seed, jobs=jobs, out=out, overwrite=overwrite, pictures=False)
    store.write_table("simulated.csv", truth)
    for subject in study.subjects:
        store.write_bytes(get_figure_path(store.directory, subject), encode_png(study.plot(subject, truth)))
    return study
