"""The `Engine` implementations that evaluate the likelihood."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trialwise.engines.diagnostics import MAX_ERROR_RATIO, add_posterior_diagnostics
from trialwise.engines.options import InferenceOptions
from trialwise.errors import FitError, InputError
from trialwise.models.binding import BoundModel
from trialwise.models.model import Model
from trialwise.results.posterior import Posterior

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExactMethod:
    """One algorithm that integrates the likelihood.

    Attributes
    ----------
    name : str
        The value of the `engine` argument that requests it.
    get_unsupported_reason : callable
        Returns why it cannot fit a bound model, as a clause that follows "because"; None if it can.
    infer_posterior : callable
        Computes the posterior of a supported model, without the diagnostics that all engines share.
    estimate_cpu_seconds : callable
        Returns the approximate CPU time of `infer_posterior`.
    allows_fallback : bool
        Whether the next engine that supports the model is tried if this one fails or misses the accuracy.
    """

    name: str
    get_unsupported_reason: Callable[[BoundModel], str | None]
    infer_posterior: Callable[[BoundModel, InferenceOptions, np.random.Generator], Posterior]
    estimate_cpu_seconds: Callable[[BoundModel], float]
    allows_fallback: bool = False


@dataclass(frozen=True)
class ExactEngine:
    """An `Engine` that fits each model with the first of `methods` that supports it."""

    name: str
    methods: tuple[ExactMethod, ...]

    fingerprint = ""
    provides_evidence = True
    supports_recording = True
    reads_all_model_columns = False

    def resolve_time_scale(self, requested: float | None) -> float | None:
        return requested

    def adapt_model(self, model: Model) -> Model:
        return model

    def validate_model(self, bound: BoundModel) -> None:
        self._select_method(bound)

    def estimate_cpu_seconds(self, bound: BoundModel) -> float:
        return self._select_method(bound).estimate_cpu_seconds(bound)

    def infer_posterior(
        self, bound: BoundModel, options: InferenceOptions, rng: np.random.Generator
    ) -> Posterior:
        method = self._select_method(bound)
        others = (other for other in self.methods if method.allows_fallback and other.name != method.name)
        fallback = next((other for other in others if other.get_unsupported_reason(bound) is None), None)
        if fallback is None:
            posterior = method.infer_posterior(bound, options, rng)
        else:
            posterior = _infer_with_fallback(method, fallback, bound, options, rng)
        return add_posterior_diagnostics(bound, posterior, options, rng)

    def _select_method(self, bound: BoundModel) -> ExactMethod:
        observation = bound.model.observation
        if not observation.implements_method("log_density"):
            raise InputError(
                f"{type(observation).__name__} has no log_density, which the exact engines need. "
                "Train a network for it with `trialwise train`, and pass its directory as `network`."
            )
        # Of methods that share a name, the last is the most general, so its reason is the one to report.
        reasons = {}
        for method in self.methods:
            reason = method.get_unsupported_reason(bound)
            if reason is None:
                return method
            reasons[method.name] = f"not the {method.name} engine, because {reason}"
        raise InputError(f"This model cannot be fitted as asked: {'; '.join(reasons.values())}.")


def _infer_with_fallback(
    method: ExactMethod,
    fallback: ExactMethod,
    bound: BoundModel,
    options: InferenceOptions,
    rng: np.random.Generator,
) -> Posterior:
    """Return the posterior of `method` if it is accurate, and otherwise the more accurate of the two."""
    try:
        posterior = method.infer_posterior(bound, options, rng)
    except FitError as error:
        logger.info("Trying the %s engine, after this failure: %s", fallback.name, error)
        return fallback.infer_posterior(bound, options, rng)
    if posterior.error <= MAX_ERROR_RATIO * options.accuracy:
        return posterior
    logger.info("Trying the %s engine, after an error of %.2f", fallback.name, posterior.error)
    return min(fallback.infer_posterior(bound, options, rng), posterior, key=lambda result: result.error)
