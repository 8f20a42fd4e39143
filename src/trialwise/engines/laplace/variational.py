"""Variational Laplace, for models with Gaussian residuals (Friston et al., 2007; Daunizeau et al., 2010).

The posterior is taken as N(mean, S) for the normal scores of the static parameters, times a factor for the
noise's precision tau. With residuals r and their Jacobian J at the mean, Gauss-Newton steps alternate with

    S = inverse(I + E[tau] J'J),      q(tau) from R = r'r + trace(S J'J),

and the free energy F = E[log likelihood] - KL(posterior, prior) approximates the log evidence. A scored
response adds its Bernoulli term, expanded to second order. With lapses, each trial is weighted by its
probability of not being a lapse, which is a further factor of the posterior.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import (
    InverseLinkNode,
    Latents,
    SelectionNode,
    StaticNode,
    TrialExpression,
)
from trialwise.engines.laplace.variational_censoring import add_missed_trials
from trialwise.engines.laplace.variational_noise import NoisePosterior, NoisePrior
from trialwise.errors import FitError, InputError
from trialwise.inference.modes import Mode
from trialwise.models.binding import BoundModel
from trialwise.priors import LOG_SQRT_TWO_PI

DIFFERENCE_STEP = 1e-6
NOISE_NODE_COUNT = 9
# The offsets of restarts, in prior SDs, and the iteration limits of the default and the additional starts.
RESTART_OFFSETS = (-2.0, 1.0)
FAR_RESTART_OFFSETS = (-4.0, 3.0)
MAX_ITERATIONS = 300
MAX_EXTRA_START_ITERATIONS = 8
# Convergence requires changes in the free energy (nats) and in the scores below this.
CONVERGENCE_TOLERANCE = 1e-6
# After `STALL_ITERATIONS`, the search also stops if three successive free energies lie within this range.
STALL_TOLERANCE = 2e-3
STALL_ITERATIONS = 20
# After `ACCELERATION_ITERATIONS`, a step whose cosine with the previous one exceeds this may be lengthened.
ACCELERATION_COSINE = 0.95
ACCELERATION_ITERATIONS = 8
MAX_STEP_MULTIPLIER = 8
MIN_STEP_LENGTH = 1e-7
# The SD of a normal distribution is about this multiple of its median absolute value.
MEDIAN_TO_SD = 1.5
MAX_NOISE_SCORE = 30
MIN_NOISE_SCORE_VARIANCE = 1e-12


@dataclass(frozen=True)
class VariationalPosterior:
    """An optimum of the free energy.

    Attributes
    ----------
    names
        The inferred static parameters other than the noise.
    mean, covariance
        The (name,) mean and (name, name) covariance of their normal scores.
    noise
        The posterior of the noise precision.
    free_energy
        The approximate log evidence, in nats.
    """

    names: tuple[str, ...]
    mean: Array
    covariance: Array
    noise: NoisePosterior
    free_energy: float

    def to_mode(self, bound: BoundModel) -> Mode:
        """Return this posterior over the scores of all static parameters, with a NaN `log_posterior`."""
        point, covariance = self.compute_moments(bound)
        return Mode(point, math.nan, covariance)

    def compute_moments(self, bound: BoundModel) -> tuple[Array, Array]:
        """Return the mean and covariance of all scores. Those that were not inferred keep their prior."""
        mask = np.array([name in self.names for name in bound.priors])
        point = np.zeros(len(mask))
        point[mask] = self.mean
        covariance = np.eye(len(mask))
        covariance[np.ix_(mask, mask)] = self.covariance
        noise_name = _find_noise_parameter(bound)
        for k, (name, prior) in enumerate(bound.priors.items()):
            if name == noise_name:
                scores = np.clip(prior.score(self.noise.precisions**-0.5), -MAX_NOISE_SCORE, MAX_NOISE_SCORE)
                point[k] = self.noise.weights @ scores
                covariance[k, k] = max(
                    self.noise.weights @ np.square(scores - point[k]), MIN_NOISE_SCORE_VARIANCE
                )
        return point, covariance


def get_unsupported_reason(bound: BoundModel) -> str | None:
    """Return why variational Laplace cannot fit `bound`, or None if it can."""
    observation = bound.model.observation
    if bound.latent_paths:
        return "it has random paths"
    if not observation.implements_method("residuals"):
        return f"{type(observation).__name__} has no Gaussian residuals"
    scores_response = observation.implements_method("log_odds") and _has_response(bound)
    if len(observation.outcomes(bound.trials)) != (2 if scores_response else 1):
        return f"{type(observation).__name__} scores more than its residuals and log_odds describe"
    if (bound.likelihood.censored.any() and not bound.omissions) or "lapse" in bound.priors:
        return "it has trials past a deadline, or an unknown lapse rate"
    if bound.likelihood.truncation:
        return "its response times are truncated"
    if _find_noise_parameter(bound) is None:
        return f"its {observation.noise_parameter} is not one constant that serves nothing else"
    return None


def _has_response(bound: BoundModel) -> bool:
    return "response" in bound.likelihood.data


def _find_noise_parameter(bound: BoundModel) -> str | None:
    """Return the static parameter that is the residuals' SD on all trials and has no other use, if any."""
    other_parameters = dict(bound.parameters)
    name = _get_static_name(other_parameters.pop(bound.model.observation.noise_parameter, None))
    return None if any(name in node.statics for node in other_parameters.values()) else name


def _get_static_name(node: TrialExpression | None) -> str | None:
    """Return the name of the static parameter that `node` equals within its bounds, if there is one."""
    match node:
        case StaticNode(name=name):
            return name
        case InverseLinkNode(argument=argument, link="identity") | SelectionNode(branches=(argument,)):
            return _get_static_name(argument)
    return None


def fit_variational_posterior(bound: BoundModel) -> VariationalPosterior:
    """Return the optimum with the highest free energy. Raise `InputError` for an unsupported model."""
    if reason := get_unsupported_reason(bound):
        raise InputError(f"Variational Laplace cannot fit this model, because {reason}.")
    optima = find_variational_optima(bound)
    if not optima:
        raise FitError("The model predicts no finite outcome near the centre of its priors. Move the priors.")
    return optima[0]


def find_variational_optima(
    bound: BoundModel, extra_starts: Sequence[Array] = ()
) -> list[VariationalPosterior]:
    """Return the distinct optima in descending free energy, starting at and around the prior's median.

    With `extra_starts`, a list of (prior,) normal scores, the search also starts from those and far from the
    best optimum. These runs are short, since any point on a ridge helps an importance proposal to cover it.
    """
    optimizer = _VariationalOptimizer(bound)
    optima: list[VariationalPosterior] = []

    def search_from(starts: list[Array], max_iterations: int) -> None:
        for start in starts:
            with np.errstate(all="ignore"):
                if (optimum := optimizer.maximize_free_energy(start, optima, max_iterations)) is not None:
                    optima.append(optimum)
        optima.sort(key=lambda optimum: -optimum.free_energy)

    restart_mask = optimizer.get_restart_mask()
    search_from([offset * restart_mask for offset in (0.0, *RESTART_OFFSETS)], MAX_ITERATIONS)
    if len(extra_starts):
        is_optimized = [name in optimizer.priors for name in bound.priors]
        starts = [start[is_optimized] for start in extra_starts]
        if optima:
            starts += [np.where(restart_mask, offset, optima[0].mean) for offset in FAR_RESTART_OFFSETS]
        search_from(starts, MAX_EXTRA_START_ITERATIONS)
    if not bound.omissions:
        return optima
    conditioned = [_condition_on_missed_trials(bound, optimum) for optimum in optima]
    return sorted(conditioned, key=lambda optimum: -optimum.free_energy)


def _condition_on_missed_trials(bound: BoundModel, posterior: VariationalPosterior) -> VariationalPosterior:
    """Update `posterior`, which is conditional on the responses only, with the missed trials."""
    noise_name = _find_noise_parameter(bound)
    noise = posterior.noise
    mean, covariance, log_evidence_change = add_missed_trials(bound, *posterior.compute_moments(bound))
    mask = np.array([name != noise_name for name in bound.priors])
    if noise_name in bound.priors:
        nodes, weights = special.roots_hermitenorm(NOISE_NODE_COUNT)
        scores = mean[~mask] + np.sqrt(np.diag(covariance)[~mask]) * nodes
        precisions = bound.priors[noise_name].from_score(scores) ** -2.0
        noise = replace(noise, precisions=precisions, weights=weights / weights.sum())
    names = tuple(name for name in bound.priors if name != noise_name)
    return VariationalPosterior(
        names, mean[mask], covariance[np.ix_(mask, mask)], noise, posterior.free_energy + log_evidence_change
    )


@dataclass(frozen=True)
class _Linearization:
    """The (trial,) residuals and log odds at `point`, each with its (parameter, trial) Jacobian."""

    point: Array
    residuals: Array
    residual_jacobian: Array
    log_odds: Array | None
    log_odds_jacobian: Array | None
    response_log_likelihood: Array | float


class _VariationalOptimizer:
    """Coordinate ascent on the free energy of the observed trials."""

    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound
        likelihood = bound.likelihood
        noise = _find_noise_parameter(bound) or ""
        excluded = (noise, *(bound.omissions.names if bound.omissions else ()))
        self.priors = {name: prior for name, prior in bound.priors.items() if name not in excluded}
        self.noise_sd = bound.priors.get(noise) or bound.fixed_values[noise]
        self.fixed_statics = {
            name: np.array([value]) for name, value in (bound.fixed_values | {noise: 1.0}).items()
        }
        self.observed_indices = None if likelihood.observed.all() else np.flatnonzero(likelihood.observed)
        self.data = {name: rows[likelihood.observed] for name, rows in likelihood.data.items()}
        # Omissions enter later, with the missed trials. The lapse rate is fixed, so all weights are equal.
        mixture = replace(likelihood.mixture, omissions=None).select_trials(likelihood.observed)
        log_weights, log_floors = mixture.compute_coefficients(self.fixed_statics)
        self.log_mixture_weight = float(log_weights[0, 0])
        self.log_mixture_floors = log_floors[0]
        self.identity_matrix = np.eye(len(self.priors))
        self.difference_offsets = DIFFERENCE_STEP * np.vstack(
            [np.zeros(len(self.priors)), self.identity_matrix]
        )
        self.noise_prior: NoisePrior | None = None

    def get_restart_mask(self) -> Array:
        """Return a mask of the scores that restarts offset: learner settings, or all if none is inferred."""
        # Learner settings are the source of multiple optima.
        settings = [node for learner in self.bound.learners.values() for node in learner.settings.values()]
        mask = np.array([any(name in node.statics for node in settings) for name in self.priors], dtype=bool)
        return mask if mask.any() else ~mask

    def linearize_model(self, point: Array) -> _Linearization | None:
        """Return the linearisation at the scores `point`, or None if it is not finite."""
        scores = point + self.difference_offsets
        observation = self.bound.model.observation
        statics = {
            name: prior.from_score(scores[:, k]) for k, (name, prior) in enumerate(self.priors.items())
        }
        values = self.bound.evaluate_parameters(
            Latents(self.fixed_statics | self.bound.compute_parameters(statics))
        )
        if self.observed_indices is not None:
            values = {
                name: value if value.shape[1] == 1 else value.take(self.observed_indices, axis=1)
                for name, value in values.items()
            }
        residuals, jacobian = self._compute_finite_differences(observation.residuals(self.data, values))
        if not math.isfinite(jacobian.sum() + residuals @ residuals):
            return None
        if not _has_response(self.bound):
            return _Linearization(point, residuals, jacobian, None, None, 0.0)
        log_odds, log_odds_jacobian = self._compute_finite_differences(
            observation.log_odds(self.data, values)
        )
        return _Linearization(
            point, residuals, jacobian, log_odds, log_odds_jacobian, special.log_expit(log_odds)
        )

    def _compute_finite_differences(self, values: Array) -> tuple[Array, Array]:
        if len(values) < len(self.difference_offsets):
            values = values.repeat(len(self.difference_offsets), axis=0)
        return values[0], (values[1:] - values[0]) / DIFFERENCE_STEP

    def compute_variational_energy(self, current: _Linearization, precision: float, weights: Array) -> float:
        """Return the objective of the mean, with the other factors of the posterior fixed."""
        return (
            weights @ (current.response_log_likelihood - 0.5 * precision * current.residuals**2)
            - 0.5 * current.point @ current.point
        )

    def maximize_free_energy(
        self, start: Array, known_optima: list[VariationalPosterior], max_iterations: int
    ) -> VariationalPosterior | None:
        """Ascend from the scores `start`. Return None if the result is not finite or is in `known_optima`."""
        current = self.linearize_model(start)
        if current is None:
            return None
        initial_sd = MEDIAN_TO_SD * float(np.median(np.abs(current.residuals))) or 1.0
        self.noise_prior = self.noise_prior or NoisePrior(self.noise_sd, len(current.residuals), initial_sd)
        precision = initial_sd**-2
        weights = np.ones(len(current.residuals))
        if self.bound.has_lapses:
            log_kernel = current.response_log_likelihood - 0.5 * precision * current.residuals**2
            weights = self._compute_non_lapse_probability(log_kernel, math.log(precision))
        energies = [-math.inf]
        multiplier = 1.0
        previous_step = np.zeros(len(start))
        for _ in range(max_iterations):
            posterior, step, weights = self.update_factors(current, precision, weights)
            precision = posterior.noise.mean_precision
            step_length = np.abs(step).max(initial=0)
            energies.append(posterior.free_energy)
            is_stationary = abs(energies[-1] - energies[-2]) < CONVERGENCE_TOLERANCE
            if is_stationary and step_length * multiplier < CONVERGENCE_TOLERANCE:
                break
            # At a non-differentiable point, such as the minimum decision time, the steps oscillate.
            if len(energies) > STALL_ITERATIONS and np.ptp(energies[-3:]) < STALL_TOLERANCE:
                break
            if any(_is_within_one_sd(current.point, optimum) for optimum in known_optima):
                return None
            # Successive steps in the same direction are too short.
            norm_product = math.sqrt((step @ step) * (previous_step @ previous_step))
            is_aligned = step @ previous_step > ACCELERATION_COSINE * norm_product
            max_multiplier = (
                MAX_STEP_MULTIPLIER if is_aligned and len(energies) > ACCELERATION_ITERATIONS else 1
            )
            multiplier = min(max_multiplier, 2 * multiplier, 1 / step_length if step_length else math.inf)
            previous_step = step
            energy = self.compute_variational_energy(current, precision, weights)
            while step_length * multiplier > MIN_STEP_LENGTH:
                candidate = self.linearize_model(current.point + multiplier * step)
                if candidate and self.compute_variational_energy(candidate, precision, weights) >= energy:
                    current = candidate
                    break
                multiplier /= 2
        return posterior if math.isfinite(posterior.free_energy) else None

    def update_factors(
        self, current: _Linearization, precision: float, weights: Array
    ) -> tuple[VariationalPosterior, Array, Array]:
        """Update all factors but the mean. Return the posterior, the mean's step and the (trial,) weights."""
        assert self.noise_prior is not None
        point, jacobian = current.point, current.residual_jacobian
        weighted_jacobian = jacobian * weights
        gram_matrix = weighted_jacobian @ jacobian.T
        # The prior's and the responses' contributions. That of the residuals scales with `precision`.
        gradient = -point
        hessian = self.identity_matrix
        if current.log_odds is not None and current.log_odds_jacobian is not None:
            other_probability = special.expit(-current.log_odds)
            scaled_jacobian = current.log_odds_jacobian * (other_probability * (1 - other_probability))
            gradient = gradient + current.log_odds_jacobian @ (weights * other_probability)
            hessian = hessian + (scaled_jacobian * weights) @ current.log_odds_jacobian.T
        covariance = np.linalg.inv(hessian + precision * gram_matrix)
        trial_count = weights.sum()
        noise = self.noise_prior.compute_posterior(
            trial_count, weights @ current.residuals**2 + np.vdot(covariance, gram_matrix)
        )
        response_terms: Array | float = 0.0
        response_energy = 0.0
        if current.log_odds is not None:
            corrections = ((covariance @ scaled_jacobian) * current.log_odds_jacobian).sum(axis=0)
            response_terms = current.response_log_likelihood - 0.5 * corrections
            response_energy = float(weights @ response_terms)
        divergence = 0.5 * (
            point @ point + covariance.trace() - len(point) - np.linalg.slogdet(covariance)[1]
        )
        energy = noise.log_normaliser - trial_count * LOG_SQRT_TWO_PI + response_energy - divergence
        if self.bound.has_lapses:
            energy += trial_count * self.log_mixture_weight + (1 - weights) @ self.log_mixture_floors
            energy += special.entr(weights).sum() + special.entr(1 - weights).sum()
            expected_squares = current.residuals**2 + ((covariance @ jacobian) * jacobian).sum(axis=0)
            log_kernel = response_terms - 0.5 * noise.mean_precision * expected_squares
            weights = self._compute_non_lapse_probability(log_kernel, noise.mean_log_precision)
        step = covariance @ (gradient - precision * (weighted_jacobian @ current.residuals))
        return (
            VariationalPosterior(tuple(self.priors), point, covariance, noise, float(energy)),
            step,
            weights,
        )

    def _compute_non_lapse_probability(self, log_kernel: Array, log_precision: float) -> Array:
        """Return each trial's posterior probability of not being a lapse."""
        constant = 0.5 * log_precision - LOG_SQRT_TWO_PI + self.log_mixture_weight
        return special.expit(log_kernel + constant - self.log_mixture_floors)


def _is_within_one_sd(point: Array, other: VariationalPosterior) -> bool:
    difference = point - other.mean
    return bool(difference @ np.linalg.solve(other.covariance, difference) < 1)
