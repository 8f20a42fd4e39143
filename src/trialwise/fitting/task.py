"""The unit of work: bind one model to one subject's trials, and compute the posterior."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialwise.data.trials import Trials
from trialwise.engines.options import InferenceOptions
from trialwise.engines.protocol import Engine
from trialwise.engines.registry import get_refit_engine
from trialwise.errors import ImpossibleDataError
from trialwise.execution.log_records import label_log_records
from trialwise.fitting.impossible_trials import build_impossible_data_error
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.models.pickling import PickledByValue
from trialwise.models.serialization import deserialize_model
from trialwise.results.posterior import Posterior
from trialwise.results.record import FitSummary, Provenance
from trialwise.seeding import derive_rng


class FitOutcome(NamedTuple):
    """A bound model and its posterior."""

    bound: BoundModel
    posterior: Posterior


@dataclass(frozen=True)
class FitTask:
    """Everything that one fit needs, in a form that can be sent to a worker.

    Refits derive from a task with `dataclasses.replace`: other `trials` for a permutation, or an
    `adjust_priors` for pooling and sensitivity analysis.

    Attributes
    ----------
    model : PickledByValue of Model
    trials : Trials
        One subject's trials, with the columns of `FitSettings.annotate_trials`. Stored trials have them.
    time_scale : float or None
        The time scale of default priors, in seconds; None for the median response time of `trials`.
    engine : Engine
    options : InferenceOptions
    rng : numpy.random.Generator
        The only source of randomness. `run` advances it, so tasks that share it continue one stream.
    label : str
        The prefix of the log records of `run`; if empty, the caller's prefix applies.
    adjust_priors : callable or None
        Maps the bound model to the one that is fitted.
    """

    model: PickledByValue[Model]
    trials: Trials
    time_scale: float | None
    engine: Engine
    options: InferenceOptions
    rng: np.random.Generator
    label: str = ""
    adjust_priors: Callable[[BoundModel], BoundModel] | None = None

    @staticmethod
    def from_stored_fit(model: Model, summary: FitSummary, provenance: Provenance, stream: str) -> FitTask:
        """Return the task that repeats a stored fit, with an exact engine.

        Parameters
        ----------
        model : Model
            The fit's model, with any user code supplied.
        summary : FitSummary
        provenance : Provenance
        stream : str
            Names the random stream, which also depends on the fit's seed, subject and model name.
        """
        record = summary.record
        return FitTask(
            PickledByValue(model),
            summary.trials,
            provenance.time_scale,
            get_refit_engine(record.engine),
            InferenceOptions(**deserialize_model(provenance.options)),
            derive_rng(provenance.seed, record.subject, record.model, stream),
            format_fit_label(record.subject, record.model, stream),
        )

    def bind_model(self) -> BoundModel:
        """Return the model bound to `trials`, before `adjust_priors`."""
        return bind_model(self.model.value, self.trials, self.time_scale)

    def run(self) -> FitOutcome:
        """Return the bound model, after `adjust_priors`, and its posterior.

        Raises
        ------
        InputError
            If the model cannot be bound to `trials`, or `engine` does not support it.
        FitError
            If inference fails.
        """
        with label_log_records(self.label) if self.label else nullcontext():
            bound = self.bind_model()
            if self.adjust_priors is not None:
                bound = self.adjust_priors(bound)
            try:
                return FitOutcome(bound, self.engine.infer_posterior(bound, self.options, self.rng))
            except ImpossibleDataError:
                raise build_impossible_data_error(bound, self.rng) from None


def format_fit_label(subject: str, model_name: str, *stream: str) -> str:
    """Return the prefix of a fit's log records."""
    return ", ".join([f"subject {subject}", f"model {model_name}", *stream])
