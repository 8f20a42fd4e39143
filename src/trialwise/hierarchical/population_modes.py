"""The search for further modes of the population, which arise from subjects whose likelihoods have several.

A subject who is in the wrong mode inflates the population's SD, which then keeps them in that mode. All
subjects may also change their modes together.
"""

import copy
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy import special, stats

from trialwise.hierarchical.expectation_propagation import SiteApproximation
from trialwise.hierarchical.gaussian_sites import Gaussian, build_standard_normal
from trialwise.hierarchical.refitting import RefitRequest
from trialwise.hierarchical.subject_sample import SubjectSample

# In robust SDs of the population.
OUTLIER_DISTANCE = 3.5
# A likelihood has another mode where it exceeds its site by this many nats.
MIN_LOG_EXCESS = 2.0
# All subjects restart if half of them have this fraction of their unpooled posterior in other modes.
MIN_UNEXPLAINED_MASS = 0.2
# Two approximations are distinct if a subject's posterior differs by this many SDs.
MIN_MODE_DISTANCE = 3.0


def find_population_modes(approximation: SiteApproximation) -> list[SiteApproximation]:
    """Refine the sites, and return `approximation` followed by any distinct ones from other starts."""
    outlier_priors = _build_outlier_priors(approximation)
    requests = [
        RefitRequest(index, prior, approximation.subjects[index].site.multiply(prior), prior.mean)
        for index, prior in outlier_priors.items()
    ]
    approximation.run_requests(requests)
    approximation.refit_noisy_subjects()
    modes = [approximation]
    for subjects in _iterate_restarts(approximation, outlier_priors):
        other = SiteApproximation(approximation.model, subjects, approximation.refit, approximation.rng)
        other.update_sites()
        if _is_distinct(other, modes):
            other.refit_noisy_subjects()
            if _is_distinct(other, modes):
                modes.append(other)
    return modes


def separate_modes(modes: list[SiteApproximation]) -> None:
    """Remove each mode's draws from the others, so that the sum of their evidence counts no region twice.

    The subject who differs most between two modes defines the boundary between them.
    """
    for first, second in combinations(modes, 2):
        index = int(np.argmax(first.measure_shifts(second.contexts)))
        for own, other in ((first, second), (second, first)):
            subject = own.subjects[index]
            inside, outside = (
                np.linalg.norm(mode.contexts[index].posterior.whiten_points(subject.points), axis=1)
                for mode in (own, other)
            )
            subject.log_likelihood = np.where(inside < outside, subject.log_likelihood, -np.inf)


def _is_distinct(candidate: SiteApproximation, modes: list[SiteApproximation]) -> bool:
    return all(
        min(max(candidate.measure_shifts(mode.contexts)), max(mode.measure_shifts(candidate.contexts)))
        > MIN_MODE_DISTANCE
        for mode in modes
    )


def _build_outlier_priors(approximation: SiteApproximation) -> dict[int, Gaussian]:
    """Return a robust estimate of the population for each subject who lies far from it, by index."""
    pairs = list(zip(approximation.subjects, approximation.contexts, strict=True))
    residuals, variances = np.full((2, *approximation.model.design.shape[:2]), np.nan)
    for index, (subject, context) in enumerate(pairs):
        residuals[index, subject.indices] = context.posterior.mean - context.population_mean
        variances[index, subject.indices] = np.diag(context.posterior.covariance + context.smoothing)
    centres = np.nanmedian(residuals, axis=0)
    deviations = np.nanmedian(np.abs(residuals - centres), axis=0) / stats.norm.ppf(0.75)
    variances = deviations**2 + 2 * np.nanmedian(variances, axis=0)
    distances = np.nanmax(np.abs(residuals - centres) / np.sqrt(variances), axis=1)
    return {
        index: Gaussian(
            context.population_mean + centres[subject.indices], np.diag(variances[subject.indices])
        )
        for index, (subject, context) in enumerate(pairs)
        if distances[index] > OUTLIER_DISTANCE
    }


def _iterate_restarts(
    approximation: SiteApproximation, outlier_priors: dict[int, Gaussian]
) -> Iterator[list[SubjectSample]]:
    """Yield the subjects, with the sites of some moved to other modes."""
    subjects = approximation.subjects
    outliers = {
        index: moved
        for index, prior in outlier_priors.items()
        if (moved := _move_site(subjects[index], prior, min_mass=0.5))
    }
    if outliers:
        yield [outliers.get(index, subject) for index, subject in enumerate(subjects)]
    others = [_move_site(s, build_standard_normal(len(s.indices)), MIN_UNEXPLAINED_MASS) for s in subjects]
    if 2 * others.count(None) <= len(others):
        yield [other or subject for other, subject in zip(others, subjects, strict=True)]


def _move_site(subject: SubjectSample, prior: Gaussian, min_mass: float) -> SubjectSample | None:
    """Return a copy whose site describes the draws that it does not explain now, if they have `min_mass`."""
    log_weights = subject.log_likelihood + subject.log_volumes + prior.log_density(subject.points)
    is_unexplained = subject.log_likelihood > subject.site.log_density(subject.points) + MIN_LOG_EXCESS
    if special.softmax(log_weights)[is_unexplained].sum() < min_mass:
        return None
    moved = copy.copy(subject)
    moved.reset_site(np.where(is_unexplained, log_weights, -np.inf), prior, subject.site.multiply(prior))
    return moved
