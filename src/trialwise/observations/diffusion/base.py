"""What the models of one diffusion process between two bounds share."""

import math
from dataclasses import dataclass, replace

from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.errors import InputError
from trialwise.observations import defaults
from trialwise.observations.choice_models import ChoiceModel
from trialwise.priors import Beta, HalfNormal, Normal


@dataclass(frozen=True)
class TwoBoundModel(ChoiceModel):
    """A model whose response is 1 at the upper bound and 0 at the lower."""

    accepts_deadline_arrays = True

    def get_response_labels(self, trials: Trials) -> tuple[str, ...]:
        labels = super().get_response_labels(trials)
        if len(labels) != 2:
            raise InputError(
                f"{type(self).__name__} needs two responses, and the data have {len(labels)}: "
                f"{', '.join(labels)}. Code them as right or wrong with `correct`, or use LinearBallistic."
            )
        return labels

    def build_common_parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        """Declare `threshold`, `nondecision` and, under choice coding, `bias`."""
        self.get_response_labels(trials)
        evidence_scale = math.sqrt(time_scale / defaults.REFERENCE_TIME_SCALE)
        parameters = {
            "threshold": defaults.build_positive_parameter(
                Normal(2 * evidence_scale, 1.5 * evidence_scale),
                (0.2 * evidence_scale, 6 * evidence_scale),
                0.2 * evidence_scale,
            ),
            "nondecision": defaults.build_nondecision_parameter(time_scale),
        }
        if self.uses_choice_coding(trials):
            parameters["bias"] = Parameter(
                Beta(6, 6),
                (0.02, 0.98),
                (0, 1),
                open_ends=True,
                settings=defaults.build_transition_priors(0.05),
                link="logit",
            )
        return parameters


def build_nondecision_range(time_scale: float, *, is_inferred: bool) -> Parameter:
    """Declare the width of the non-decision time's range. Unless `is_inferred`, it is 0 by default."""
    time_ratio = time_scale / defaults.REFERENCE_TIME_SCALE
    parameter = defaults.build_variability_parameter(
        HalfNormal(0.2 * time_ratio), time_ratio, 0.02 * time_ratio
    )
    return parameter if is_inferred else replace(parameter, value=0.0)
