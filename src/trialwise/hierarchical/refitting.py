"""Fitting one subject under the prior that the population implies."""

import math
from dataclasses import dataclass, field, fields

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.laplace.engine import build_target
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import assemble_posterior
from trialwise.engines.protocol import Engine
from trialwise.errors import ImpossibleDataError
from trialwise.hierarchical.coordinates import CoordinateSpace
from trialwise.hierarchical.gaussian_sites import Gaussian
from trialwise.hierarchical.subject_sample import count_required_draws
from trialwise.inference.adaptive_sampling import SamplingBudget, sample_adaptively
from trialwise.inference.mode_search import draw_starts
from trialwise.inference.modes import Mode, build_proposal, find_modes
from trialwise.inference.proposal import Proposal
from trialwise.inference.target import Target
from trialwise.models.binding import BoundModel
from trialwise.results.posterior import Posterior

PRIOR_START_COUNT = 2
MODE_TOLERANCE = 0.05
# A mode is new if it lies this many SDs from the expected posterior.
NEW_MODE_DISTANCE = 3.0
# The first batch of draws is at least this multiple of the required effective size.
BATCH_SIZE_FACTOR = 1.4
MAX_BATCHES = 32
# An engine with paths samples the static parameters thoroughly only if some joint draws are requested.
MIN_PATH_DRAWS = 20


@dataclass(frozen=True, eq=False)
class RefitRequest:
    """A request to fit one subject under a normal prior on their pooling coordinates.

    Attributes
    ----------
    index : int
        The subject's index in the hierarchical model.
    prior : Gaussian
    expected_posterior : Gaussian or None
        None for a subject who has not been fitted yet.
    population_mean : ndarray or None
        If given, a mode that only the population favours is sought from this point.
    is_pooled_fit : bool
        Whether the result is the subject's pooled fit, unless a later one replaces it.
    """

    index: int
    prior: Gaussian
    expected_posterior: Gaussian | None = None
    population_mean: Array | None = None
    is_pooled_fit: bool = False


@dataclass(frozen=True, eq=False)
class PooledBoundModel(BoundModel):
    """A bound model whose static parameters have the normal `population_prior` in `space`.

    `priors` only names them. Normal scores are the whitened coordinates.
    """

    space: CoordinateSpace = field(kw_only=True)
    population_prior: Gaussian = field(kw_only=True)

    def compute_statics(self, scores: Array, fixed: Arrays | None = None) -> dict[str, Array]:
        prior = self.population_prior
        values = self.space.to_parameters(prior.mean + scores @ prior.root.T)
        fixed_statics = {name: np.array([value]) for name, value in self.fixed_values.items()}
        return fixed_statics | values | dict(fixed or {})

    def compute_log_prior(self, statics: Arrays) -> Array:
        with np.errstate(invalid="ignore"):
            log_density = self.population_prior.log_density(self.space.to_points(statics))
            return log_density - self.space.compute_log_jacobian(statics)


def refit_subject(
    bound: BoundModel,
    space: CoordinateSpace,
    request: RefitRequest,
    engine: Engine,
    options: InferenceOptions,
    rng: np.random.Generator,
) -> Posterior:
    """Return the posterior of `bound` under `request.prior`, a prior on the subject's own `space`."""
    attributes = {attribute.name: getattr(bound, attribute.name) for attribute in fields(BoundModel)}
    pooled = PooledBoundModel(**attributes, space=space, population_prior=request.prior)
    draw_count = options.draws if request.is_pooled_fit else MIN_PATH_DRAWS if bound.latent_paths else 0
    options = InferenceOptions(options.accuracy, draw_count, options.levels)
    if bound.latent_paths:
        return engine.infer_posterior(pooled, options, rng)
    # The single fit has searched globally, so this integral is local and far cheaper than the engine's.
    target = build_target(pooled)
    effective_size = max(count_required_draws(target.dimension), draw_count)
    batch_size = 2 ** math.ceil(math.log2(BATCH_SIZE_FACTOR * effective_size))
    budget = SamplingBudget(batch_size, options.accuracy, effective_size, MAX_BATCHES * batch_size)
    sample, _ = sample_adaptively(target, _build_proposal(target, request, rng), budget, rng)
    latents = None
    if draw_count:
        latents = Latents(pooled.compute_statics(sample.scores[sample.resample_indices(draw_count, rng)]))
    return assemble_posterior("laplace", pooled, sample, latents, options)


def _build_proposal(target: Target, request: RefitRequest, rng: np.random.Generator) -> Proposal:
    prior, expected = request.prior, request.expected_posterior
    if expected is None:
        modes = find_modes(target, draw_starts(target, PRIOR_START_COUNT, rng), MODE_TOLERANCE)
        if not modes:
            raise ImpossibleDataError
        return build_proposal(target, modes)
    mean = prior.whiten_points(expected.mean)
    covariance = prior.inverse_root @ expected.covariance @ prior.inverse_root.T
    if request.population_mean is not None:
        known = Mode(mean, target.compute_log_posterior(mean[None])[0], covariance)
        modes = find_modes(
            target, prior.whiten_points(request.population_mean)[None], MODE_TOLERANCE, [known]
        )
        if any(known.compute_squared_distance(mode.point) > NEW_MODE_DISTANCE**2 for mode in modes):
            return build_proposal(target, modes)
    return Proposal.from_location_and_scale(mean, covariance)
