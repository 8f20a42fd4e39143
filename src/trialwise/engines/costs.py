"""Approximate CPU times of a fit at the default options, for scheduling and progress messages.

The coefficients are empirical. No result depends on them.
"""

from trialwise.models.binding import BoundModel

_BASE_SECONDS = 0.03
_STATIC_SECONDS_PER_TRIAL = 1.5e-4
_NEURAL_SECONDS_PER_TRIAL = 5e-4
# Between these numbers of static parameters, the cost of a static model grows with the cube of the number.
_MIN_PARAMETER_COUNT = 3
_MAX_PARAMETER_COUNT = 12
_SECONDS_PER_PATH = 0.08
_SECONDS_PER_PATH_AND_TRIAL = 1.3e-3
_GAUSSIAN_SECONDS_PER_PATH_AND_TRIAL = 1e-4
# Fixed overheads make a model with one latent path cost as much as this many paths.
_MIN_PATH_COUNT = 1.5


def estimate_static_model_seconds(bound: BoundModel) -> float:
    """Return the CPU seconds of an exact fit of a model without latent paths."""
    parameter_count = min(max(len(bound.priors), _MIN_PARAMETER_COUNT), _MAX_PARAMETER_COUNT)
    factor = (parameter_count / _MIN_PARAMETER_COUNT) ** 3
    return _BASE_SECONDS + _STATIC_SECONDS_PER_TRIAL * len(bound.trials) * factor


def estimate_path_model_seconds(bound: BoundModel) -> float:
    """Return the CPU seconds of an exact fit of a model with latent paths."""
    path_count = max(len(bound.latent_paths), _MIN_PATH_COUNT)
    return path_count * (_SECONDS_PER_PATH + _SECONDS_PER_PATH_AND_TRIAL * len(bound.trials))


def estimate_gaussian_seconds(bound: BoundModel) -> float:
    """Return the CPU seconds of a fit by the Gaussian engine."""
    path_count = max(len(bound.latent_paths), _MIN_PATH_COUNT)
    return path_count * (_SECONDS_PER_PATH + _GAUSSIAN_SECONDS_PER_PATH_AND_TRIAL * len(bound.trials))


def estimate_neural_seconds(bound: BoundModel) -> float:
    """Return the CPU seconds of a fit by a trained network."""
    return _BASE_SECONDS + _NEURAL_SECONDS_PER_TRIAL * len(bound.trials)
