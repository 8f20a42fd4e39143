"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari et al., 2017)."""

import math
import warnings

import numpy as np
from scipy.special import logsumexp

from trialwise.arrays import Array, split_draws
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.hmm.engine import get_unsupported_reason
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.models.binding import BoundModel

LOO_COLUMNS = ["elpd_loo", "se", "p_loo", "pareto_k", "unreliable_trials", "trials"]
MAX_RELIABLE_PARETO_K = 0.7
# The tail is a fifth of so few draws, and a Pareto fit needs five.
MIN_PARETO_DRAW_COUNT = 25


def compute_scored_log_likelihood(bound: BoundModel, latents: Latents, draw_count: int) -> Array:
    """Return the (draw, scored trial) log likelihood, given the static parameters and the paths."""
    terms = []
    for indices in split_draws(draw_count, len(bound.trials)):
        draws = latents.take_draws(indices)
        batch = bound.log_likelihood(draws.statics, draws.latent_paths)
        terms.append(np.broadcast_to(batch, (len(indices), len(bound.trials)))[:, bound.likelihood.scored])
    return np.vstack(terms)


def compute_loo_log_likelihood(bound: BoundModel, latents: Latents, draw_count: int) -> Array:
    """Return the (draw, scored trial) terms for `compute_loo`.

    A single chain of hidden states is summed out (Bürkner et al., 2021). Conditional on the states, the
    importance weights would be too heavy-tailed, and the score too high.
    """
    if get_unsupported_reason(bound):
        return compute_scored_log_likelihood(bound, latents, draw_count)
    likelihood = HiddenMarkovLikelihood(bound)
    terms = [
        likelihood.compute_leave_one_out_terms(latents.take_draws(indices).statics, len(indices))
        for indices in split_draws(draw_count, likelihood.state_count * len(bound.trials))
    ]
    return np.vstack(terms)[:, bound.likelihood.scored]


def compute_loo(log_likelihood: Array) -> dict[str, float]:
    """Return the values of `LOO_COLUMNS`, from a (draw, trial) `log_likelihood`."""
    draw_count, trial_count = log_likelihood.shape
    scores, pareto_ks = np.array([_score_trial(terms) for terms in log_likelihood.T]).T
    in_sample = logsumexp(log_likelihood, axis=0) - math.log(draw_count)
    return {
        "elpd_loo": scores.sum(),
        "se": math.sqrt(trial_count * scores.var()),
        "p_loo": (in_sample - scores).sum(),
        "pareto_k": np.fmax.reduce(pareto_ks),
        "unreliable_trials": trial_count - int((pareto_ks <= MAX_RELIABLE_PARETO_K).sum()),
        "trials": trial_count,
    }


def _score_trial(terms: Array) -> tuple[float, float]:
    """Return one trial's leave-one-out log density and Pareto k, from its (draw,) log likelihood.

    The k is NaN if there are too few draws, or too many repeated ones, to estimate it.
    """
    from arviz_stats.base import array_stats

    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            log_weights, pareto_k = array_stats.psislw(terms)
    except UserWarning:  # too few draws, an impossible one, or equal weights, which need no smoothing
        is_bounded = len(terms) >= MIN_PARETO_DRAW_COUNT and np.isfinite(terms).all()
        return math.log(len(terms)) - logsumexp(-terms), -math.inf if is_bounded else math.nan
    return logsumexp(log_weights + terms) - logsumexp(log_weights), float(pareto_k)
