"""Sampling a bound model's static parameters and latent paths from their priors."""

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.learners.binding import LearnerOutputNode
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel

MAX_REDRAW_ROUNDS = 200


def sample_prior_latents(
    bound: BoundModel, rng: np.random.Generator, size: int, fixed_statics: Arrays | None = None
) -> Latents:
    """Sample `size` joint draws. `fixed_statics` holds (size or 1,) values that replace their priors.

    A draw under which a learner diverges has the likelihood 0 for any data, and is replaced.
    """
    latents = _sample_latents(bound, rng, size, fixed_statics)
    for _ in range(MAX_REDRAW_ROUNDS):
        if not (is_diverged := _find_diverged_draws(bound, latents, size)).any():
            return latents
        redrawn = _sample_latents(bound, rng, size, fixed_statics)
        latents = Latents(
            _replace_rows(latents.statics, redrawn.statics, is_diverged),
            _replace_rows(latents.latent_paths, redrawn.latent_paths, is_diverged),
        )
    names = [name for name, learner in bound.learners.items() if learner.learner.can_diverge]
    raise InputError(
        f"The beliefs of the learner {' or '.join(map(repr, names))} become impossible on this design, as "
        "when a precision turns negative. Change its settings or their priors; try a lower volatility."
    )


def _sample_latents(
    bound: BoundModel, rng: np.random.Generator, size: int, fixed_statics: Arrays | None
) -> Latents:
    statics = bound.compute_statics(rng.standard_normal((size, len(bound.priors))), fixed_statics)
    statics = {name: np.broadcast_to(values, size) for name, values in statics.items()}
    paths = {name: path.sample(statics, rng, size) for name, path in bound.latent_paths.items()}
    return Latents(statics, paths)


def _find_diverged_draws(bound: BoundModel, latents: Latents, size: int) -> Array:
    is_diverged = np.zeros(size, dtype=bool)
    for learner in bound.learners.values():
        if learner.learner.can_diverge:
            output = LearnerOutputNode(learner, learner.used_outputs[0])
            is_diverged |= np.isnan(output.evaluate(latents)).any(axis=1)
    return is_diverged


def _replace_rows(arrays: Arrays, replacements: Arrays, mask: Array) -> dict[str, Array]:
    return {name: np.where(mask, replacements[name].T, values.T).T for name, values in arrays.items()}
