"""Hierarchical inference for any exact engine.

Each subject's likelihood is approximated by a Gaussian site, so that only the population's SDs and
correlations need Markov chains. Subjects are refitted under the prior that the population implies, and
importance weights from their exact likelihoods correct the result for the sites.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.engines.options import InferenceOptions
from trialwise.engines.protocol import Engine
from trialwise.engines.registry import get_exact_engine
from trialwise.hierarchical.bayes_factors import MAX_REFINED_LOG_BAYES_FACTOR, estimate_log_bayes_factors
from trialwise.hierarchical.expectation_propagation import RefitFunction, SiteApproximation
from trialwise.hierarchical.gaussian_sites import Gaussian, build_standard_normal
from trialwise.hierarchical.hamiltonian import CHAIN_COUNT, compute_effective_sizes
from trialwise.hierarchical.linear_mixed_model import Constraint
from trialwise.hierarchical.population_modes import find_population_modes, separate_modes
from trialwise.hierarchical.population_sampling import PopulationSample, split_chains
from trialwise.hierarchical.refitting import RefitRequest, refit_subject
from trialwise.hierarchical.specification import Estimate, HierarchicalModel, HierarchicalPosterior
from trialwise.hierarchical.subject_sample import LikelihoodBatch, SubjectSample
from trialwise.inference.weights import draw_systematic_indices
from trialwise.models.binding import BoundModel

logger = logging.getLogger(__name__)

# The draws that estimate the probability of each of several modes, and the least that keeps one.
MODE_DRAW_COUNT = 512
MIN_MODE_PROBABILITY = 0.002
# If the importance weights leave less than this fraction of the draws effective, more are resampled.
MIN_WEIGHT_EFFICIENCY = 0.35
OVERSAMPLING_FACTOR = 4
# A pooled fit is repeated once if the population has since shifted it by this many SDs.
MAX_POOLED_FIT_SHIFT = 0.3
# A result is flagged if too few of its draws are effective, or an error exceeds both `MAX_ERROR` and its own
# limit. That of the evidence is per subject, and that of a Bayes factor is relative.
MAX_ERROR = 0.5
MAX_SUBJECT_ERROR = 0.1
MAX_RELATIVE_ERROR = 0.1
MIN_RELIABLE_EFFECTIVE_FRACTION = 0.1
_DRAW_ATTRIBUTES = (
    "effects",
    "effect_block_sds",
    "deviation_block_sds",
    "covariances",
    "subject_coordinates",
)


@dataclass(frozen=True)
class PoolingOptions:
    """The size and precision of a hierarchical fit.

    Attributes
    ----------
    draws : int
        The number of joint draws, which is rounded up to a multiple of the number of chains.
    evidence : bool
        Whether to estimate the log evidence.
    accuracy : float
        The target error of each log Bayes factor, in nats.
    """

    draws: int = 2048
    evidence: bool = True
    accuracy: float = 0.2


def fit_bound_models(
    model: HierarchicalModel,
    bounds: Sequence[BoundModel],
    rng: np.random.Generator,
    options: PoolingOptions = PoolingOptions(),
    engine: Engine | None = None,
) -> HierarchicalPosterior:
    """Fit `model` in this process, without single fits and without files.

    A model without paths gets only a brief search for modes.

    Parameters
    ----------
    model : HierarchicalModel
    bounds : sequence of BoundModel
        In the order of `model.subjects`.
    rng : numpy.random.Generator
    options : PoolingOptions
    engine : Engine, optional
        The exact engine for models with paths; by default "auto".

    Returns
    -------
    HierarchicalPosterior
    """
    exact_engine = engine or get_exact_engine()
    spaces = [model.space.select_parameters(list(bound.priors)) for bound in bounds]

    def refit(requests: list[RefitRequest]) -> Iterator[tuple[int, LikelihoodBatch]]:
        for request in requests:
            bound, space = bounds[request.index], spaces[request.index]
            posterior = refit_subject(bound, space, request, exact_engine, InferenceOptions(), rng)
            yield request.index, LikelihoodBatch.from_posterior(posterior, space)

    requests = [RefitRequest(k, build_standard_normal(len(space.scales))) for k, space in enumerate(spaces)]
    subjects = [
        SubjectSample(model.space.find_indices(spaces[index].names), batch)
        for index, batch in refit(requests)
    ]
    return fit_hierarchical_model(model, subjects, refit, rng, options, pooled_fits=False)


def fit_hierarchical_model(
    model: HierarchicalModel,
    subjects: Sequence[SubjectSample],
    refit: RefitFunction,
    rng: np.random.Generator,
    options: PoolingOptions,
    *,
    pooled_fits: bool,
) -> HierarchicalPosterior:
    """Infer the population, starting from each subject's single fit.

    Parameters
    ----------
    model : HierarchicalModel
    subjects : sequence of SubjectSample
        In the order of `model.subjects`.
    refit : callable
        The number of its calls is bounded for each mode and each hypothesis.
    rng : numpy.random.Generator
    options : PoolingOptions
    pooled_fits : bool
        Whether to request every subject's pooled fit.

    Returns
    -------
    HierarchicalPosterior
    """
    modes, probabilities = find_population_modes(SiteApproximation(model, subjects, refit, rng)), np.ones(1)
    if len(modes) > 1:
        probabilities = special.softmax(
            [PopulationSample(mode, MODE_DRAW_COUNT).log_evidence.value for mode in modes]
        )
        logger.info("Pooling: the population has modes with the probabilities %s", probabilities.round(3))
        is_kept = probabilities > MIN_MODE_PROBABILITY
        modes, probabilities = (
            list(compress(modes, is_kept)),
            probabilities[is_kept] / probabilities[is_kept].sum(),
        )
    if pooled_fits:
        _run_pooled_fits(modes, probabilities)
    separate_modes(modes)
    if len(modes) == 1:
        return _flag_inaccuracy(_build_posterior(modes[0], options))
    return _flag_inaccuracy(
        _merge_modes([_build_posterior(mode, replace(options, evidence=True)) for mode in modes], rng)
    )


def _run_pooled_fits(modes: list[SiteApproximation], probabilities: Array) -> None:
    """Fit each subject under their cavity distribution, and use those draws too."""

    def build_request(index: int) -> RefitRequest:
        cavities = [mode.contexts[index].cavity for mode in modes]
        posteriors = [mode.contexts[index].posterior for mode in modes]
        prior, expected = (Gaussian.from_mixture(parts, probabilities) for parts in (cavities, posteriors))
        return RefitRequest(index, prior, expected, is_pooled_fit=True)

    first = modes[0]
    requests = [build_request(index) for index in range(len(first.subjects))]
    for index, batch in first.refit(requests):
        for mode in modes:
            mode.subjects[index].add_batch(batch)
    for mode in modes:
        mode.update_sites()
    shifted = []
    for subject, request in zip(first.subjects, requests, strict=True):
        new = build_request(request.index)
        if (
            subject.site.multiply(request.prior).measure_shift(subject.site.multiply(new.prior))
            > MAX_POOLED_FIT_SHIFT
        ):
            shifted.append(new)
    if shifted:
        first.run_requests(shifted)


def _build_posterior(approximation: SiteApproximation, options: PoolingOptions) -> HierarchicalPosterior:
    model, rng = approximation.model, approximation.rng
    sample = PopulationSample(approximation, options.draws)
    draw_count = len(sample.positions)
    if 1 / np.square(sample.correction.truncated_weights).sum() < MIN_WEIGHT_EFFICIENCY * draw_count:
        sample = PopulationSample(approximation, OVERSAMPLING_FACTOR * draw_count)
    constraints = [Constraint.from_hypothesis(model, name) for name in model.hypotheses]
    log_bayes_factors = estimate_log_bayes_factors(sample, constraints, options.accuracy)
    weights = sample.correction.truncated_weights
    indices = draw_systematic_indices(weights, draw_count, rng)
    populations = sample.populations.take_draws(indices)
    values = approximation.mixed_model.space.compute_values(sample.positions[indices])
    coordinates = np.empty((len(indices), *model.design.shape[:2]))
    for index, subject in enumerate(approximation.iterate_subjects(populations)):
        coordinates[:, index] = subject.draw_coordinates(approximation.contexts[index], rng)
    weight_size = 1 / np.square(weights).sum()
    variables = split_chains(np.hstack([populations.effects, values.positions]))
    effective_size = float(compute_effective_sizes(variables).min(initial=weight_size))
    logger.info(
        "Pooling: %.0f of %d draws are effective, and %.0f by their importance weights alone",
        effective_size,
        len(indices),
        weight_size,
    )
    deviation_block_sds, effect_block_sds = np.hsplit(values.block_sds, [len(model.deviation_blocks)])
    return HierarchicalPosterior(
        populations.effects,
        effect_block_sds,
        deviation_block_sds,
        values.covariances,
        coordinates,
        CHAIN_COUNT,
        effective_size,
        sample.log_evidence if options.evidence else None,
        dict(zip(model.hypotheses, log_bayes_factors, strict=True)),
    )


def _merge_modes(posteriors: list[HierarchicalPosterior], rng: np.random.Generator) -> HierarchicalPosterior:
    """Return the mixture of `posteriors`, in proportion to their evidence."""
    evidences = [posterior.log_evidence for posterior in posteriors if posterior.log_evidence]
    probabilities = special.softmax([evidence.value for evidence in evidences])
    choices = rng.choice(len(posteriors), len(posteriors[0].effects), p=probabilities)
    draws = {name: getattr(posteriors[0], name).copy() for name in _DRAW_ATTRIBUTES}
    for index, posterior in enumerate(posteriors):
        for name, values in draws.items():
            values[choices == index] = getattr(posterior, name)[choices == index]
    total = _sum_exponentials(evidences)
    log_bayes_factors = {}
    for name in posteriors[0].log_bayes_factors:
        pairs = zip(evidences, posteriors, strict=True)
        nulls = [evidence.subtract(posterior.log_bayes_factors[name]) for evidence, posterior in pairs]
        log_bayes_factors[name] = total.subtract(_sum_exponentials(nulls))
    effective_size = 1 / float(probabilities @ [1 / posterior.effective_size for posterior in posteriors])
    return replace(
        posteriors[0],
        **draws,
        effective_size=effective_size,
        log_evidence=total,
        log_bayes_factors=log_bayes_factors,
    )


def _sum_exponentials(estimates: list[Estimate]) -> Estimate:
    values, errors = np.transpose(estimates)
    return Estimate(float(special.logsumexp(values)), float(np.linalg.norm(special.softmax(values) * errors)))


def _flag_inaccuracy(posterior: HierarchicalPosterior) -> HierarchicalPosterior:
    max_evidence_error = max(MAX_ERROR, MAX_SUBJECT_ERROR * posterior.subject_coordinates.shape[1])
    is_accurate = (
        posterior.effective_size > MIN_RELIABLE_EFFECTIVE_FRACTION * len(posterior.effects)
        and (posterior.log_evidence is None or posterior.log_evidence.error < max_evidence_error)
        and all(
            error < max(MAX_ERROR, MAX_RELATIVE_ERROR * abs(value)) or value > MAX_REFINED_LOG_BAYES_FACTOR
            for value, error in posterior.log_bayes_factors.values()
        )
    )
    return posterior if is_accurate else replace(posterior, flags=("inaccurate",))
