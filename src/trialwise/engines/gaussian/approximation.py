"""The Gaussian approximation of the paths' posterior, by parallel expectation propagation."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays, select_static_draw
from trialwise.engines.gaussian import kalman
from trialwise.engines.gaussian.predictors import Linearization, LinearPredictors
from trialwise.engines.gaussian.resets import Resets
from trialwise.engines.gaussian.site_kernels import Sites, project_sites
from trialwise.engines.gaussian.sites import MIN_CURVATURE, Marginals, SiteQuadrature
from trialwise.models.binding import BoundModel

# The root mean square change of the predictors in an undamped sweep, in SDs, that counts as converged.
CONVERGENCE_TOLERANCE = 0.03
MAX_DAMPING, MIN_DAMPING = 0.8, 0.15
# Predictors that no path moves get this SD, relative to their typical one, so that sites stay defined.
MIN_RELATIVE_SD = 1e-3
# Where all quadrature points are impossible, they are spread by this factor, repeatedly.
WIDENING_FACTOR, MAX_WIDENINGS = 3.0, 5
MAX_TRIAL_MISFIT = 0.3  # limits the influence of one outlier on the mean misfit
# The twist's power falls from 1 toward the minimum as the mean misfit grows. It is halfway at this misfit.
MIN_TWIST_POWER, HALF_POWER_MISFIT = 0.35, 0.003
MAX_POWER_WITH_RESETS = 0.75
# Sites whose mean misfit is below this hardly depend on the static parameters,
MAX_FIXED_SITE_MISFIT = 0.003
# unless they are extrapolated so far that the terms exceed their likelihoods by this many more nats.
MAX_EXCESS = 5.0
EXCESS_MARGIN = 1.0  # nats that each trial may exceed, since its predictive is wider than its marginal
# At other static parameters, a sweep's estimate of the likelihood has weight 1 if its undamped change is
# below the first of these SDs, and 0 above the second. The ramp keeps the estimate continuous.
UNDAMPED_TOLERANCES = 0.35, 0.6
# Sweeps after the first are damped, since undamped ones can oscillate. Their estimates converge more slowly.
EVALUATION_DAMPING, DAMPED_TOLERANCES, MAX_EVALUATION_SWEEPS = 0.6, (0.15, 0.3), 8
TRUST_RADIUS = 1.5  # in SDs; a sweep with a larger change is repeated with more damping
# An estimate this many nats below the approximation's own likelihood needs no further sweep.
NEGLIGIBLE_GAP = 25.0


class StateSpaceModel:
    """The parts of a bound model that the approximation and the particle filter share."""

    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound
        self.predictors = LinearPredictors(bound)
        self.resets = Resets.from_bound_model(bound)
        self._step_counts = np.column_stack(
            [path.step_counts for path in bound.latent_paths.values()]
        ).astype(np.int64)
        self._step_counts[0] = 0

    def build_dynamics(self, statics: Arrays, reset_steps: Array) -> kalman.Dynamics:
        """Return the dynamics at one draw of `statics`."""
        steps = [
            path.transition.compute_autoregression(  # type: ignore[attr-defined]
                {setting: float(statics[name][0]) for setting, name in path.settings.items()}
            )
            for path in self.bound.latent_paths.values()
        ]
        return kalman.Dynamics(
            np.array(steps, dtype=float),
            self._step_counts,
            self.resets.offsets,
            self.resets.paths,
            reset_steps,
        )


@dataclass(frozen=True, eq=False)
class Approximation:
    """A linear Gaussian model, and its posterior at one value of the static parameters.

    Attributes
    ----------
    model, statics
        The model that is approximated, and that value.
    sites, reset_steps
        The approximations of the likelihood and of the resets.
    misfits
        (trial,) relative variances of the likelihood over its site, at the last update.
    path_means
        (trial, path) posterior means, at which the predictors are linearized.
    marginals
        The predictors' posterior.
    """

    model: StateSpaceModel
    statics: Arrays
    sites: Sites
    reset_steps: Array
    misfits: Array
    path_means: Array
    marginals: Marginals

    @cached_property
    def _mean_misfit(self) -> float:
        return float(np.minimum(self.misfits, MAX_TRIAL_MISFIT).mean())

    @cached_property
    def has_fixed_sites(self) -> bool:
        """Whether the sites also serve other values of the static parameters."""
        return not self.model.predictors.has_inferred_likelihood and self._mean_misfit < MAX_FIXED_SITE_MISFIT

    @property
    def twist_power(self) -> float:
        """The power of the sites in a twist. An overconfident twist hides rare paths from every filter."""
        power = MIN_TWIST_POWER + (1 - MIN_TWIST_POWER) / (1 + self._mean_misfit / HALF_POWER_MISFIT)
        has_uncertain_resets = self.model.resets.is_uncertain.any()
        return float(min(power, MAX_POWER_WITH_RESETS) if has_uncertain_resets else power)

    def refine(self, statics: Arrays, max_sweeps: int, *, is_concave: bool = False) -> Approximation:
        """Return the approximation at one draw of `statics`, after at most `max_sweeps` sweeps.

        With `is_concave`, sites get no negative curvature, which is safer far from the posterior.
        """
        approximation, damping, previous_change = self, MAX_DAMPING, math.inf
        for _ in range(max_sweeps):
            previous = approximation
            approximation = previous._update_sites(statics, damping, 0.0 if is_concave else MIN_CURVATURE)
            smoothing = approximation._run_smoother(statics)
            reset_steps = self.model.resets.update_steps(
                previous.reset_steps, smoothing.reset_moments, damping
            )
            approximation = replace(approximation._apply_smoothing(smoothing), reset_steps=reset_steps)
            change = _measure_change(previous.marginals, approximation.marginals) / damping
            if change < CONVERGENCE_TOLERANCE:
                break
            damping = (
                max(damping / 2, MIN_DAMPING) if change > previous_change else min(1.2 * damping, MAX_DAMPING)
            )
            previous_change = change
        return approximation

    def build_linear_model(
        self, statics: Arrays
    ) -> tuple[kalman.Dynamics, kalman.Projections, Linearization]:
        """Return the linear Gaussian model at one draw of `statics`, with the sites as they are."""
        linearization = self.model.predictors.linearize(statics, self.path_means)
        projections = project_sites(self.sites, *linearization)
        return self.model.build_dynamics(statics, self.reset_steps), projections, linearization

    def compute_pointwise_log_likelihood(self, scores: Array) -> Array:
        """Return the approximate (batch, trial) log p(trial | earlier trials), at the normal `scores`.

        A row costs one forward pass if the sites can stay as they are, and otherwise one sweep or more.
        """
        batch = self.model.bound.compute_statics(scores)
        return np.array([self._compute_terms(select_static_draw(batch, row)) for row in range(len(scores))])

    def _compute_terms(self, statics: Arrays) -> Array:
        smoothing = self._run_smoother(statics) if self.model.resets.is_uncertain.any() else None
        if self.has_fixed_sites:
            terms = smoothing.terms if smoothing else self._run_filter(statics)
            if self._measure_excess(terms) < self._reference_excess + MAX_EXCESS:
                return self._add_reset_terms(smoothing) if smoothing else terms
        return self._compute_adapted_terms(smoothing or self._run_smoother(statics))

    def _compute_adapted_terms(self, smoothing: _Smoothing) -> Array:
        """Return the terms after as many sweeps as `smoothing.statics` need.

        A sweep that moves the predictors beyond its quadrature points extrapolates the sites. Its estimate
        can be hundreds of nats too high, which would create false modes of the static parameters.
        """
        current, statics, damping = self._apply_smoothing(smoothing), smoothing.statics, 1.0
        weighted_terms, remaining_weight = np.zeros(len(self.path_means)), 1.0
        for _ in range(MAX_EVALUATION_SWEEPS):
            candidate = current._update_sites(statics, damping, MIN_CURVATURE)
            smoothing = candidate._run_smoother(statics)
            candidate, terms = candidate._apply_smoothing(smoothing), self._add_reset_terms(smoothing)
            change = _measure_change(current.marginals, candidate.marginals)
            tolerances = DAMPED_TOLERANCES if damping < 1 else UNDAMPED_TOLERANCES
            fraction = float(np.interp(change / damping, tolerances, (1, 0)))
            if fraction == 1 or not smoothing.terms.sum() > self._reference_terms.sum() - NEGLIGIBLE_GAP:
                break
            weighted_terms += fraction * remaining_weight * terms
            remaining_weight *= 1 - fraction
            if change < TRUST_RADIUS:
                current, damping = candidate, min(1.5 * damping, EVALUATION_DAMPING)
            else:
                damping *= max(1 / change, MIN_DAMPING)
        return weighted_terms + remaining_weight * terms

    def _add_reset_terms(self, smoothing: _Smoothing) -> Array:
        resets, terms = self.model.resets, smoothing.terms.copy()
        if resets.is_uncertain.any():
            np.add.at(
                terms, resets.trials, resets.compute_log_scales(self.reset_steps, smoothing.reset_moments)
            )
        return terms

    def _run_filter(self, statics: Arrays) -> Array:
        dynamics, projections, _ = self.build_linear_model(statics)
        record = kalman.allocate_record(1, projections, dynamics)
        return kalman.run_forward_pass(dynamics, projections, record) + self.sites.log_scales

    def _measure_excess(self, terms: Array) -> float:
        """The nats by which `terms` exceed the highest likelihoods that the quadrature found."""
        return float(np.maximum(terms - self.sites.log_peaks - EXCESS_MARGIN, 0).sum())

    @cached_property
    def _reference_terms(self) -> Array:
        return self._run_filter(self.statics)

    @cached_property
    def _reference_excess(self) -> float:
        return self._measure_excess(self._reference_terms)

    def _update_sites(self, statics: Arrays, damping: float, min_curvature: float) -> Approximation:
        means, roots = self.marginals
        for _ in range(MAX_WIDENINGS):
            quadrature = SiteQuadrature(self.model.predictors, Marginals(means, roots))
            sites, misfits = quadrature.update_sites(self.sites, statics, damping, min_curvature)
            is_impossible = np.isneginf(sites.log_scales)
            if not is_impossible.any():
                break
            roots = roots * np.where(is_impossible, WIDENING_FACTOR, 1)[:, None, None]
        return replace(self, sites=sites, misfits=misfits)

    def _run_smoother(self, statics: Arrays) -> _Smoothing:
        dynamics, projections, linearization = self.build_linear_model(statics)
        record = kalman.allocate_record(len(self.path_means), projections, dynamics)
        terms = kalman.run_forward_pass(dynamics, projections, record) + self.sites.log_scales
        moments = kalman.run_backward_pass(dynamics, projections.loadings, record, linearization.loadings)
        return _Smoothing(statics, linearization, terms, record.curvatures, *moments)

    def _apply_smoothing(self, smoothing: _Smoothing) -> Approximation:
        predictor_means = smoothing.linearization.compute_predictors(smoothing.path_means)
        return replace(
            self,
            statics=smoothing.statics,
            sites=self.sites._replace(curvatures=smoothing.curvatures),
            path_means=smoothing.path_means,
            marginals=build_marginals(predictor_means, smoothing.covariances),
        )


class _Smoothing(NamedTuple):
    """The input and the results of one forward and backward pass."""

    statics: Arrays
    linearization: Linearization
    terms: Array
    curvatures: Array
    path_means: Array
    covariances: Array
    reset_moments: Array


def build_marginals(means: Array, covariances: Array) -> Marginals:
    """Factorize the (trial, predictor, predictor) `covariances`, which may be singular."""
    variances = np.einsum("tjj->tj", covariances)
    variances += MIN_RELATIVE_SD**2 * (np.abs(variances) + np.abs(variances).mean(axis=0) + 1e-6)
    return Marginals(means, np.sqrt(covariances) if means.shape[1] == 1 else np.linalg.cholesky(covariances))


def _measure_change(previous: Marginals, current: Marginals) -> float:
    previous_sd, sd = (np.linalg.norm(marginals.roots, axis=2) for marginals in (previous, current))
    return math.sqrt(np.mean(((current.means - previous.means) / sd) ** 2 + np.log(sd / previous_sd) ** 2))
