"""Default priors that several observation models share."""

import math

from trialwise.dynamics.core.parameter import Parameter
from trialwise.priors import Beta, HalfNormal, Normal, Prior, Uniform

REFERENCE_TIME_SCALE = 0.55  # the median response time, in seconds, at which the defaults are stated
POSITIVE_RANGE = (0.0, math.inf)


def build_transition_priors(sigma: float, *, is_volatile: bool = False) -> dict[str, Prior]:
    """Return the priors of a path's settings, with the scale `sigma` for its step size.

    An `is_volatile` parameter, such as drift, has more frequent jumps and heavier tails.
    """
    return {
        "sigma": HalfNormal(sigma),
        "jump": Uniform(0.0, 0.2 if is_volatile else 0.1),
        "alpha": Beta(1.5 if is_volatile else 2.5, 1.5, 1.0, 2.0),
    }


def build_positive_parameter(prior: Prior, bounds: tuple[float, float], sigma: float) -> Parameter:
    """Declare a strictly positive parameter, whose paths have steps of about `sigma`."""
    return Parameter(
        prior,
        bounds,
        POSITIVE_RANGE,
        open_ends=True,
        settings=build_transition_priors(sigma),
        link="log",
        geometric=True,
    )


def build_nondecision_parameter(time_scale: float) -> Parameter:
    """Declare the non-decision time, in seconds."""
    time_ratio = time_scale / REFERENCE_TIME_SCALE
    return Parameter(
        Normal(0.3 * time_ratio, 0.15 * time_ratio),
        (0.0, 4 * time_ratio),
        POSITIVE_RANGE,
        settings=build_transition_priors(0.03 * time_ratio),
        link="log",
    )


def build_variability_parameter(prior: Prior, maximum: float, sigma: float) -> Parameter:
    """Declare an across-trial variability from 0 to `maximum`, whose paths have steps of about `sigma`."""
    return Parameter(
        prior, (0.0, maximum), POSITIVE_RANGE, settings=build_transition_priors(sigma), link="log"
    )
