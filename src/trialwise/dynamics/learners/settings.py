"""Declarations that the settings of several learners share."""

import math

from trialwise.dynamics.core.parameter import Parameter
from trialwise.priors import Beta, HalfNormal, LogNormal

RATE_PARAMETER = Parameter(Beta(1, 2), (0, 1), (0, 1), settings={"sigma": HalfNormal(0.03)}, link="logit")


def build_scale_parameter(log_median: float, log_sd: float) -> Parameter:
    """Declare a non-negative setting, such as a variance, with a log-normal prior."""
    settings = {"sigma": HalfNormal(0.1 * math.exp(log_median))}
    return Parameter(
        LogNormal(log_median, log_sd), (0, math.inf), (0, math.inf), settings=settings, link="log"
    )
