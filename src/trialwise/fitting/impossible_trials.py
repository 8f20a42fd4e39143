"""Finding the trials that make a model's likelihood zero."""

import numpy as np

from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.learners.binding import LearnerOutputNode
from trialwise.errors import FitError, ImpossibleDataError
from trialwise.models.binding import BoundModel

PRIOR_DRAW_COUNT = 64
PRIOR_SCORE_SD = 2.0


def build_impossible_data_error(bound: BoundModel, rng: np.random.Generator) -> FitError:
    """Return an error that names the first trial that is impossible at every one of some prior draws."""
    statics = bound.compute_statics(
        PRIOR_SCORE_SD * rng.standard_normal((PRIOR_DRAW_COUNT, len(bound.priors)))
    )
    levels = rng.random((PRIOR_DRAW_COUNT, 1))
    paths = {
        name: np.floor(levels * space.state_count) if space.state_count else space.landing.quantile(levels)
        for name, space in ((name, path.space) for name, path in bound.latent_paths.items())
    }
    trials = bound.trials
    paths = {name: path.repeat(len(trials), 1) for name, path in paths.items()}
    with np.errstate(all="ignore"):
        terms = bound.log_likelihood(statics, paths)
    indices = np.flatnonzero(~(terms > -np.inf).any(axis=0))
    if not len(indices):
        return ImpossibleDataError()
    index, file = indices[0], trials["file"][indices[0]] if "file" in trials else ""
    location = trials.locator.describe_row(file, int(trials["row"][index])) + (f" of {file}" if file else "")
    if name := _find_diverged_learner(bound, Latents(statics, paths), index):
        return FitError(
            f"The beliefs of the learner {name!r} become impossible by the trial on {location}, as when a "
            "precision turns negative. Infer its settings, or give it a lower volatility."
        )
    others = f" (and {len(indices) - 1:,} more)" if len(indices) > 1 else ""
    description = f"The trial on {location}{others} has the likelihood 0"
    if bound.model.observation.timed and np.isfinite(trials["rt"][index]):
        description += (
            f": its time of {trials['rt'][index]:g} s is outside the model's range, such as before the "
            "non-decision time or after collapsing bounds have met"
        )
    return ImpossibleDataError(description + ".")


def _find_diverged_learner(bound: BoundModel, latents: Latents, trial_index: int) -> str | None:
    """Return the name of a learner whose output at `trial_index` is NaN for all of `latents`."""
    for name, learner in bound.learners.items():
        if learner.learner.can_diverge:
            outputs = LearnerOutputNode(learner, learner.used_outputs[0]).evaluate(latents)
            if np.isnan(outputs[:, trial_index]).all():
                return name
    return None
