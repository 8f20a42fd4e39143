"""The options that all engines accept."""

import math
from dataclasses import dataclass

from trialwise.errors import InputError

MIN_ACCURACY = 0.01
MAX_ACCURACY = 10
# The default accuracy is constant up to this number of trials.
REFERENCE_TRIAL_COUNT = 1000


@dataclass(frozen=True)
class InferenceOptions:
    """The precision and size of a fit's result.

    Attributes
    ----------
    accuracy : float
        The target standard error of the log evidence, in nats.
    draws : int
        The number of joint posterior draws; 0 to compute only the evidence.
    levels : tuple of float
        The probabilities of the reported quantiles.
    """

    accuracy: float = 0.2
    draws: int = 500
    levels: tuple[float, ...] = (0.05, 0.5, 0.95)

    def __post_init__(self) -> None:
        if not MIN_ACCURACY <= self.accuracy <= MAX_ACCURACY:
            raise InputError(
                f"`accuracy` must be from {MIN_ACCURACY} to {MAX_ACCURACY} nats; got {self.accuracy}."
            )


def compute_default_accuracy(trial_count: int) -> float:
    """Return the default `accuracy` in nats, for one subject's `trial_count` trials.

    It grows with the square root of `trial_count`, as the sampling SD of a log Bayes factor does.
    """
    factor = math.sqrt(max(trial_count / REFERENCE_TRIAL_COUNT, 1))
    return min(round(InferenceOptions.accuracy * factor, 2), MAX_ACCURACY)
