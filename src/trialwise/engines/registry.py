"""Lookup of engines by name."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from trialwise.data.trials import Trials
from trialwise.engines.costs import (
    estimate_gaussian_seconds,
    estimate_path_model_seconds,
    estimate_static_model_seconds,
)
from trialwise.engines.exact import ExactEngine, ExactMethod
from trialwise.engines.gaussian import engine as gaussian
from trialwise.engines.grid import engine as grid
from trialwise.engines.hmm import engine as hmm
from trialwise.engines.hmm.ordering import infer_with_ordered_states
from trialwise.engines.laplace import engine as laplace
from trialwise.engines.options import InferenceOptions
from trialwise.engines.particle import engine as particle
from trialwise.engines.protocol import Engine
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.results.posterior import Posterior

_GAUSSIAN_METHOD = ExactMethod(
    "gaussian",
    gaussian.get_unsupported_reason,
    gaussian.infer_posterior,
    estimate_gaussian_seconds,
    allows_fallback=True,
)
# In order of preference. Methods may share a name; a request for that name then selects among them.
EXACT_METHODS = (
    ExactMethod(
        "laplace", laplace.get_unsupported_reason, laplace.infer_posterior, estimate_static_model_seconds
    ),
    ExactMethod("hmm", hmm.get_unsupported_reason, hmm.infer_posterior, hmm.estimate_cpu_seconds),
    # States are their own nodes, so a grid of them is the same computation.
    ExactMethod(
        "grid",
        hmm.get_unsupported_reason,
        partial(hmm.infer_posterior, name="grid"),
        hmm.estimate_cpu_seconds,
    ),
    replace(_GAUSSIAN_METHOD, get_unsupported_reason=gaussian.get_grid_preference_reason),
    ExactMethod(
        "grid",
        grid.get_unsupported_reason,
        partial(infer_with_ordered_states, grid.infer_posterior),
        estimate_path_model_seconds,
    ),
    _GAUSSIAN_METHOD,
    ExactMethod(
        "particle",
        particle.get_unsupported_reason,
        partial(infer_with_ordered_states, particle.infer_posterior),
        estimate_path_model_seconds,
    ),
)


def get_exact_engine(name: str = "auto") -> Engine:
    """Return the exact engine called `name`; "auto" selects a method for each model.

    Raises
    ------
    InputError
        If no exact engine has that name.
    """
    methods = tuple(method for method in EXACT_METHODS if name in ("auto", method.name))
    if not methods:
        names = ", ".join(dict.fromkeys(method.name for method in EXACT_METHODS))
        raise InputError(f"There is no engine named {name!r}. `engine` must be one of auto, {names}, neural.")
    return ExactEngine(name, methods)


def get_refit_engine(stored_name: str) -> Engine:
    """Return the exact engine that refits a fit made by the engine `stored_name`.

    That is the same engine if it is exact. A network provides no evidence, so "auto" replaces it.
    """
    is_exact = any(method.name == stored_name for method in EXACT_METHODS)
    return get_exact_engine(stored_name if is_exact else "auto")


def create_engine(
    name: str,
    network_directory: str | os.PathLike[str] | None,
    models: Mapping[str, Model],
    trials: Trials,
    time_scale: float | None,
) -> Engine:
    """Return the engine that fits all of a study's models.

    A network fits all models or none, because its probabilities cannot be ranked against evidence.

    Parameters
    ----------
    name : str
        The requested engine. "auto" uses the network only if some model has no exact engine.
    network_directory : path or None
        The output directory of `train`. With None, the engine "neural" uses the bundled network.
    models : mapping of str to Model
        The study's models.
    trials : Trials
        The study's trials.
    time_scale : float or None
        The requested time scale, in seconds.

    Returns
    -------
    Engine

    Raises
    ------
    InputError
        If `name` is unknown, if it names an exact engine although a network is given, or if the network
        cannot be loaded.
    """
    if name != "neural":
        exact_engine = get_exact_engine(name)
        if network_directory is None:
            return exact_engine
        if name != "auto":
            raise InputError(f"The {name} engine uses no network. Omit `network`, or pass `engine='neural'`.")
    # Imported on demand, to keep the start-up of exact fits short.
    from trialwise.engines.neural.engine import NeuralEngine

    neural_engine = NeuralEngine.load(network_directory, list(models.values()))
    if name == "auto" and all(_has_exact_engine(model, trials, time_scale) for model in models.values()):
        return exact_engine
    return neural_engine


def _has_exact_engine(model: Model, trials: Trials, time_scale: float | None) -> bool:
    for _, subject_trials in trials.by_subject():
        with suppress(InputError):
            get_exact_engine().validate_model(bind_model(model, subject_trials, time_scale))
            return True
    return False


def run_inference(
    bound: BoundModel, options: InferenceOptions, rng: np.random.Generator, engine: str = "auto"
) -> Posterior:
    """Compute the posterior with the exact engine called `engine`. See `Engine.infer_posterior`."""
    return get_exact_engine(engine).infer_posterior(bound, options, rng)
