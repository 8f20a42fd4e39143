"""The settings that all fits of one run share."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from trialwise.data.trials import Trials
from trialwise.engines.options import InferenceOptions, compute_default_accuracy
from trialwise.engines.protocol import Engine
from trialwise.models.model import Model
from trialwise.models.recording import annotate_recording


@dataclass(frozen=True)
class FitSettings:
    """Everything that a fit's result depends on, apart from the trials and the model.

    Attributes
    ----------
    seed : int
    engine : Engine
    options : InferenceOptions
    time_scale : float or None
        The time scale of default priors, in seconds; None for each subject's median response time.
    is_time_scale_pooled : bool
        Whether `time_scale` is the median of the whole study, which a forecast must not use.
    as_published : bool
        Whether the models follow their papers, which assume exact times and drop missed trials.
    uses_default_accuracy : bool
        Whether each subject's accuracy depends on their number of trials, instead of `options.accuracy`.
    """

    seed: int
    engine: Engine
    options: InferenceOptions
    time_scale: float | None
    is_time_scale_pooled: bool = False
    as_published: bool = False
    uses_default_accuracy: bool = False

    def resolve_options(self, trial_count: int) -> InferenceOptions:
        """Return the options of a fit to `trial_count` trials."""
        if self.uses_default_accuracy:
            return replace(self.options, accuracy=compute_default_accuracy(trial_count))
        return self.options

    def annotate_trials(self, trials: Trials, models: Collection[Model]) -> Trials:
        """Return one subject's `trials` with the clock and response limit that all `models` assume."""
        uses_recording = self.engine.supports_recording and not self.as_published
        return annotate_recording(trials, models if uses_recording else ())
