"""Expectation propagation between the subjects' sites and short runs of the population's chains."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from trialwise.hierarchical.hamiltonian import HamiltonianSampler
from trialwise.hierarchical.linear_mixed_model import Constraint, LinearMixedModel, PopulationDraws
from trialwise.hierarchical.refitting import RefitRequest
from trialwise.hierarchical.specification import HierarchicalModel
from trialwise.hierarchical.subject_posterior import ConditionalSubject, SubjectContext
from trialwise.hierarchical.subject_sample import LikelihoodBatch, SubjectSample, count_required_draws

logger = logging.getLogger(__name__)

# Runs one round of requests, and yields each subject's index with their draws.
type RefitFunction = Callable[[list[RefitRequest]], Iterable[tuple[int, LikelihoodBatch]]]

INITIAL_WARM_UP_WINDOWS = (5, 5, 8)
# Each update of the sites is followed by these iterations of the chains. The first few are discarded.
SITE_ITERATIONS = 10
DISCARDED_ITERATIONS = 2
MAX_SITE_UPDATES = 4
# The sites have converged once this quantile of the subjects' shifts is below this many SDs.
SHIFT_QUANTILE = 0.9
MAX_CONVERGED_SHIFT = 0.4
# A subject is refitted while less than this fraction of the required draws is effective.
MIN_EFFECTIVE_FRACTION = 0.5
MAX_REFIT_ROUNDS = 4


class SiteApproximation:
    """A set of sites, with chains on the population that they imply.

    Attributes
    ----------
    subjects : list of SubjectSample
        Copies of the argument, so that several approximations can start from the same draws.
    mixed_model : LinearMixedModel
    sampler : HamiltonianSampler
    contexts : list of SubjectContext
    """

    def __init__(
        self,
        model: HierarchicalModel,
        subjects: Sequence[SubjectSample],
        refit: RefitFunction,
        rng: np.random.Generator,
        constraint: Constraint | None = None,
        sampler: HamiltonianSampler | None = None,
    ) -> None:
        self.model, self.refit, self.rng, self.constraint = model, refit, rng, constraint
        self.subjects = [copy.copy(subject) for subject in subjects]
        self.mixed_model = LinearMixedModel(model, self.subjects, constraint)
        if sampler is None:
            dimension = self.mixed_model.space.dimension
            sampler = HamiltonianSampler.from_scale(dimension, len(subjects) ** -0.5, rng)
            sampler.warm_up(self.mixed_model.compute_log_density_and_gradient, INITIAL_WARM_UP_WINDOWS, rng)
        self.sampler = replace(sampler)
        self._is_converged = False
        self.contexts = self._compute_contexts()

    def build_request(self, index: int) -> RefitRequest:
        """Return the request for more draws of the subject at `index`."""
        context = self.contexts[index]
        expected = self.subjects[index].site.multiply(context.smoothed_cavity)
        return RefitRequest(index, context.smoothed_cavity, expected, context.population_mean)

    def run_requests(self, requests: list[RefitRequest]) -> None:
        """Add the draws of `requests`, and update the sites."""
        if requests:
            for index, batch in self.refit(requests):
                self.subjects[index].add_batch(batch)
            logger.info("Pooling: refitted %d of %d subjects", len(requests), len(self.subjects))
        self.update_sites()

    def refit_noisy_subjects(self) -> None:
        """Refit the subjects who have too few effective draws, and update the sites, until both suffice."""
        for _ in range(MAX_REFIT_ROUNDS):
            requests = [
                self.build_request(index)
                for index, subject in enumerate(self.subjects)
                if subject.effective_size
                < MIN_EFFECTIVE_FRACTION * count_required_draws(len(subject.indices))
            ]
            if self._is_converged and not requests:
                break
            self.run_requests(requests)

    def update_sites(self) -> None:
        """Fit the sites to the existing draws until they converge."""
        for _ in range(MAX_SITE_UPDATES):
            previous = self.contexts
            site_shifts = []
            for subject, context in zip(self.subjects, previous, strict=True):
                cavity = context.smoothed_cavity
                tilted = subject.site.multiply(cavity)
                subject.update_site(cavity)
                site_shifts.append(tilted.measure_shift(subject.site.multiply(cavity)))
            self.mixed_model = LinearMixedModel(self.model, self.subjects, self.constraint)
            self.contexts = self._compute_contexts()
            shift = np.quantile(np.maximum(site_shifts, self.measure_shifts(previous)), SHIFT_QUANTILE)
            logger.info("Pooling: the subjects' posteriors shifted by %.2f SDs", shift)
            self._is_converged = bool(shift < MAX_CONVERGED_SHIFT)
            if self._is_converged:
                break

    def measure_shifts(self, contexts: Sequence[SubjectContext]) -> list[float]:
        """Return how far each subject's posterior is from that in `contexts`, in SDs."""
        pairs = zip(self.contexts, contexts, strict=True)
        return [own.posterior.measure_shift(other.posterior) for own, other in pairs]

    def iterate_subjects(self, populations: PopulationDraws) -> Iterator[ConditionalSubject]:
        for index, subject in enumerate(self.subjects):
            yield ConditionalSubject(self.model, index, subject, populations)

    def _compute_contexts(self) -> list[SubjectContext]:
        density = self.mixed_model.compute_log_density_and_gradient
        draws = self.sampler.warm_up(density, (SITE_ITERATIONS,), self.rng)
        positions = draws.take_draws(slice(DISCARDED_ITERATIONS, None)).flat_positions
        populations = self.mixed_model.draw_populations(positions, self.rng)
        return [subject.compute_context() for subject in self.iterate_subjects(populations)]
