"""The permutation test of change: is the evidence higher for the observed trial order than for others?

A latent path also absorbs unordered variability, so outperforming a stationary model does not imply change.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from trialwise.analysis.conditions import encode_level_combinations
from trialwise.analysis.data_flags import require_chronological_order
from trialwise.analysis.time_dependence import has_time_varying_parameters
from trialwise.analysis.trial_permutation import (
    find_segments,
    find_strata,
    permute_trials,
)
from trialwise.arrays import Array
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import get_exact_engine
from trialwise.errors import InputError
from trialwise.fitting.task import FitTask
from trialwise.models.binding import BoundModel
from trialwise.models.pickling import PickledByValue
from trialwise.models.stepping import get_path_dependent_learners

# A Bayes factor of 150. A threshold of 20 gives too many false positives, as the null is right-skewed.
MIN_LOG_BAYES_FACTOR = 5.0
# Between permutations, the SD of the log evidence is at most about sqrt(trial_count) / 2. One permutation is
# enough if the gain exceeds the threshold by this factor times sqrt(trial_count).
DECISIVE_GAIN_FACTOR = 3.0
MAX_PERMUTATIONS = 12
SIGNIFICANCE_LEVEL = 0.001
# A lower limit, in nats, on the SD of the permutations, which a small sample can underestimate.
MIN_PERMUTATION_SD = 1.2
PERMUTATION_FIT_OPTIONS = InferenceOptions(accuracy=1.0, draws=0)


@dataclass(frozen=True)
class PermutationTestResult:
    """The result of `run_permutation_test`.

    Attributes
    ----------
    log_bayes_factor : float
        The observed order's log evidence minus the log of the permutations' mean evidence, in nats.
    changed : bool
    error : float
        The standard error of `log_bayes_factor`, from the integrals and from the choice of permutations.
    shuffles : int
        The number of permutations; 0 if the model has no time-varying parameter.
    """

    log_bayes_factor: float
    changed: bool
    error: float
    shuffles: int


def run_permutation_test(
    bound: BoundModel,
    log_evidence: float,
    error: float,
    engine: str,
    rng: np.random.Generator,
    extra_strata: Array | None = None,
) -> PermutationTestResult:
    """Refit a model to permuted trials until `apply_stopping_rule` decides.

    Parameters
    ----------
    bound : BoundModel
    log_evidence, error : float
        The observed order's log evidence and its standard error, in nats. If NaN, they are computed.
    engine : str
        The engine's name, or "auto".
    rng : Generator
    extra_strata : Array, shape (trial,), optional
        Codes of a more probable model's blocked conditions, which the permutations also preserve.

    Returns
    -------
    PermutationTestResult

    Raises
    ------
    InputError
        If the rows are sorted by response time, or a latent path sets a learner's setting.
    """
    if not has_time_varying_parameters(bound):
        return PermutationTestResult(0.0, False, 0.0, 0)
    require_chronological_order(bound.trials, "the test of change")
    if get_path_dependent_learners(bound):
        raise InputError(
            "A path sets a learner's setting, so no permutation separates its change from learning. Compare "
            "the model's evidence with that of the same model with a constant setting."
        )
    # The fits consume as many random numbers as rounding makes them, which must not decide the permutations.
    permutation_rng, fit_rng = rng.spawn(2)
    task = FitTask(
        PickledByValue(bound.model),
        bound.trials,
        bound.time_scale,
        get_exact_engine(engine),
        PERMUTATION_FIT_OPTIONS,
        fit_rng,
    )
    if math.isnan(log_evidence):
        observed_posterior = replace(task, options=InferenceOptions(draws=0)).run().posterior
        log_evidence, error = observed_posterior.log_evidence, observed_posterior.error
    strata = find_strata(bound)
    if extra_strata is not None:
        strata = encode_level_combinations([strata, extra_strata], len(strata))
    segments = find_segments(bound, strata)
    log_evidences: list[float] = []
    errors: list[float] = []
    while True:
        posterior = (
            replace(task, trials=permute_trials(bound, strata, segments, permutation_rng)).run().posterior
        )
        log_evidences.append(posterior.log_evidence)
        errors.append(posterior.error)
        numerical_error = math.hypot(error, float(np.linalg.norm(special.softmax(log_evidences) * errors)))
        gains = log_evidence - np.array(log_evidences)
        log_bayes_factor = math.log(len(gains)) - float(special.logsumexp(-gains))
        trial_count = int(bound.likelihood.scored.sum())
        changed = apply_stopping_rule(gains, log_bayes_factor - 2 * numerical_error, trial_count)
        if changed is not None:
            total_error = math.hypot(numerical_error, estimate_sampling_error(gains, trial_count))
            return PermutationTestResult(log_bayes_factor, changed, total_error, len(gains))


def estimate_sampling_error(gains: Array, trial_count: int) -> float:
    """Return the standard error of the log Bayes factor that is due to the choice of permutations."""
    if len(gains) > 1:
        sd = float(gains.std(ddof=1))
    else:  # one gain has no SD, which is small without change, and at most this with it
        sd = math.sqrt(trial_count) / 2 if gains[0] > MIN_LOG_BAYES_FACTOR else 0.0
    return max(sd, MIN_PERMUTATION_SD) * float(np.linalg.norm(special.softmax(-gains)))


def apply_stopping_rule(gains: Array, lower_bound: float, trial_count: int) -> bool | None:
    """Return whether the parameters changed, or None if another permutation is needed.

    `gains` holds the observed log evidence minus each permutation's. `lower_bound` is the log Bayes factor
    minus two numerical standard errors.
    """
    permutation_count = len(gains)
    if lower_bound < MIN_LOG_BAYES_FACTOR:
        return False
    if lower_bound > MIN_LOG_BAYES_FACTOR + DECISIVE_GAIN_FACTOR * math.sqrt(trial_count):
        return True
    # Under the null, the observed order is exchangeable with the others: use their prediction interval.
    if permutation_count > 2:
        prediction_sd = max(gains.std(ddof=1), MIN_PERMUTATION_SD) * math.sqrt(1 + 1 / permutation_count)
        if gains.mean() > special.stdtrit(permutation_count - 1, 1 - SIGNIFICANCE_LEVEL) * prediction_sd:
            return True
    return None if permutation_count < MAX_PERMUTATIONS else False
