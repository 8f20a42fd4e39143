"""The interface between workflows and inference engines."""

from typing import Protocol

import numpy as np

from trialwise.engines.options import InferenceOptions
from trialwise.models.binding import BoundModel
from trialwise.models.model import Model
from trialwise.results.posterior import Posterior


class Engine(Protocol):
    """A method that computes the posterior of one model for one subject.

    Engines are sent to worker processes, so they must be picklable.
    """

    @property
    def name(self) -> str:
        """The value of the `engine` argument that requests this engine."""

    @property
    def fingerprint(self) -> str:
        """A digest of any state, apart from `name` and the source code, that results depend on; or ""."""

    @property
    def provides_evidence(self) -> bool:
        """Whether posteriors have a log evidence and likelihood weights, and any prior may be used."""

    @property
    def supports_recording(self) -> bool:
        """Whether the engine accounts for the columns that `annotate_recording` adds to the trials."""

    @property
    def reads_all_model_columns(self) -> bool:
        """Whether the fit of one model also reads the data columns of the study's other models."""

    def resolve_time_scale(self, requested: float | None) -> float | None:
        """Return the time scale to bind models with, in seconds; None means each subject's own.

        Raises
        ------
        InputError
            If the engine requires a time scale other than `requested`.
        """

    def adapt_model(self, model: Model) -> Model:
        """Return `model` with the covariate coding that the engine requires. Call this before binding."""

    def validate_model(self, bound: BoundModel) -> None:
        """Check, without inference, that the engine supports the model and the trials of `bound`.

        Raises
        ------
        InputError
            If it does not, with the reason.
        """

    def estimate_cpu_seconds(self, bound: BoundModel) -> float:
        """Return the approximate CPU time of `infer_posterior` at the default options, in seconds."""

    def infer_posterior(
        self, bound: BoundModel, options: InferenceOptions, rng: np.random.Generator
    ) -> Posterior:
        """Compute the posterior.

        Parameters
        ----------
        bound : BoundModel
            A model bound to one subject's trials.
        options : InferenceOptions
            The target accuracy, the number of draws and the quantile levels.
        rng : numpy.random.Generator
            The only source of randomness.

        Returns
        -------
        Posterior
            The draws, their summaries, the evidence or the model probability, and diagnostic flags.

        Raises
        ------
        InputError
            If `validate_model` rejects `bound`.
        """
