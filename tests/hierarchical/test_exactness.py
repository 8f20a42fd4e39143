"""Hierarchical posteriors, evidence and Bayes factors, against quadrature and a plain Metropolis sampler."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import trialwise as tw
from trialwise.hierarchical import expectation_propagation
from trialwise.hierarchical.coordinates import CoordinateSpace
from trialwise.hierarchical.gaussian_sites import build_standard_normal
from trialwise.hierarchical.pooling import PoolingOptions, fit_bound_models, fit_hierarchical_model
from trialwise.hierarchical.specification import EffectBlock, Estimate, HierarchicalModel
from trialwise.hierarchical.subject_sample import LikelihoodBatch, SubjectSample
from trialwise.inference.proposal import Proposal
from trialwise.models.binding import bind_model

# Both parameters equal their pooling coordinates: the mean itself, and the log of the SD.
UNKNOWN_SD = tw.Model(tw.Gaussian(scale=30.0), mean=0.0, sd=tw.LogNormal(0, 1))
UNKNOWN_MEAN_AND_SD = UNKNOWN_SD.replace(mean=tw.Normal(0, 1))
SD_PRIOR = stats.halfnorm(scale=0.5)


def bind_subjects(model, values, **columns):
    """Return the hierarchy without between-subject terms, and the bound models of (subject, trial) values."""
    bounds = [bind_model(model, tw.read(pd.DataFrame({"y": row, **columns}))) for row in values]
    space = CoordinateSpace.from_priors(bounds[0].priors, bounds[0].transforms)
    names = tuple(map(str, range(len(values))))
    return HierarchicalModel.from_between_matrix(space, names, np.ones((len(values), 1))), bounds


def assert_estimate_matches(estimate, expected, max_error, reference_error=0.01):
    assert estimate.error < max_error
    assert estimate.value == pytest.approx(expected, abs=3.5 * np.hypot(estimate.error, reference_error))


def assert_moments_match(draws, values, weights, tolerance):
    """Compare the mean and SD of `draws` with those of a weighted grid, in units of that SD."""
    mean = (weights * values).sum()
    sd = np.sqrt((weights * (values - mean) ** 2).sum())
    assert [draws.mean(), draws.std()] == pytest.approx([mean, sd], abs=tolerance * sd)


def assert_matches_quadrature(model, bounds, log_likelihoods, grid, seed, tolerance=0.15, max_error=0.15):
    """Integrate one coordinate's population, given (subject, `grid`) log likelihoods. The null mean is 0."""
    model = replace(model, hypotheses={"mean": np.ones((1, 1))})
    result = fit_bound_models(model, bounds, np.random.default_rng(seed))
    step = 0.02
    means, sds = step * np.arange(-150, 151), step * np.arange(0.5, 150)
    kernels = special.softmax(-0.5 * ((grid - means[:, None, None]) / sds[:, None]) ** 2, axis=2)
    peaks = log_likelihoods.max(axis=1, keepdims=True)
    likelihoods = np.exp(log_likelihoods - peaks)
    marginals = np.maximum(kernels @ likelihoods.T, 1e-300)
    conditional = np.log(marginals).sum(axis=2) + SD_PRIOR.logpdf(sds) + np.log(step) + peaks.sum()
    joint = conditional + stats.norm.logpdf(means)[:, None] + np.log(step)
    assert not result.flags
    assert_estimate_matches(result.log_evidence, special.logsumexp(joint), max_error)
    log_bayes_factor = special.logsumexp(joint) - special.logsumexp(conditional[150])
    assert_estimate_matches(result.log_bayes_factors["mean"], log_bayes_factor, 2 * max_error)
    weights = special.softmax(joint)
    assert_moments_match(result.effects, means[:, None], weights, tolerance)
    assert_moments_match(result.deviation_block_sds, sds, weights, tolerance)
    densities = np.tensordot(weights[..., None] / marginals, kernels, ([0, 1], [0, 1])) * likelihoods
    for index, density in enumerate(densities[:8]):
        assert_moments_match(result.subject_coordinates[:, index], grid, density, tolerance)


SKEWED_CASES = {
    "homogeneous": np.ones(8),
    "outlier": np.array([0.6, 0.7, 0.8, 0.9, 1, 1, 1.2, 8]),
    "large effect": np.linspace(3, 4, 12),
    "many subjects": np.linspace(0.8, 1.5, 100),
}


@pytest.mark.parametrize(
    "case", ["homogeneous", "outlier", "large effect", pytest.param("many subjects", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_skewed_likelihoods_agree_with_quadrature(case, seed):
    sds, grid = SKEWED_CASES[case], np.arange(-8, 8, 0.02)
    y = np.random.default_rng(seed).normal(size=(len(sds), 4)) * sds[:, None]
    log_likelihoods = stats.norm.logpdf(y[..., None], scale=np.exp(grid)).sum(axis=1)
    max_error = 0.05 * np.sqrt(len(sds))
    assert_matches_quadrature(*bind_subjects(UNKNOWN_SD, y), log_likelihoods, grid, seed, 0.15, max_error)


@pytest.mark.parametrize("subject_count", [5, pytest.param(40, marks=pytest.mark.slow)])
def test_step_sizes_of_paths_agree_with_quadrature(subject_count):
    """Near a step size of 0 the likelihood is flat, and no Gaussian describes it."""
    rng, times = np.random.default_rng(1), np.arange(40)
    steps = rng.normal(size=(subject_count, 40)) * np.resize([0, 0.02, 0.1, 0.2, 0.4], (subject_count, 1))
    y = np.cumsum(steps, axis=1) + rng.normal(0, 0.5, steps.shape)
    walk = tw.RandomWalk(tw.LogNormal(-2, 1), start=tw.Normal(0, 1), bounds=(-15, 15))
    grid = np.arange(-10, 6, 0.02)
    eigenvalues, eigenvectors = np.linalg.eigh(np.minimum.outer(times, times))
    # The start's variance is a rank-one update of a diagonal matrix.
    variances = np.exp(2 * (grid[:, None] - 2)) * eigenvalues + 0.25
    rotated, ones = y @ eigenvectors, eigenvectors.sum(axis=0)
    scales = 1 + ones**2 @ (1 / variances.T)
    distances = rotated**2 @ (1 / variances.T) - (rotated * ones @ (1 / variances.T)) ** 2 / scales
    log_likelihoods = -0.5 * (distances + np.log(2 * np.pi * variances).sum(axis=1) + np.log(scales))
    model, bounds = bind_subjects(tw.Model(tw.Gaussian(), mean=walk, sd=0.5), y)
    assert_matches_quadrature(model, bounds, log_likelihoods, grid, 0, 0.15, 0.05 * subject_count)


@pytest.mark.parametrize("mean", [0.1, 0.6])
def test_common_parameter_with_inferred_prior_sd_agrees_with_quadrature(mean):
    """The mean is common to all subjects and its prior SD is inferred, as a spline coefficient's is."""
    rng = np.random.default_rng(7)
    y = mean + rng.normal(size=(10, 8)) * np.exp(rng.normal(-0.3, 0.4, (10, 1)))
    model, bounds = bind_subjects(UNKNOWN_MEAN_AND_SD, y)
    model = replace(
        model,
        deviation_blocks=model.deviation_blocks[1:],
        effect_blocks=(EffectBlock((0,)),),
        hypotheses={"mean": np.array([[1.0, 0]])},
    )
    result = fit_bound_models(model, bounds, rng)

    step = 0.02
    common, grid = step * np.arange(-30, 60), np.arange(-4, 4, step)
    means, sds = 2 * step * np.arange(-40, 40), 2 * step * np.arange(0.5, 50)
    kernels = special.softmax(-0.5 * ((grid - means[:, None, None]) / sds[:, None]) ** 2, axis=2)
    squares = np.square(y[:, :, None] - common).sum(axis=1)[..., None]
    likelihoods = np.exp(-squares * np.exp(-2 * grid) / 2 - 8 * grid) / (2 * np.pi) ** 4
    logs = np.log(np.tensordot(likelihoods, kernels, (2, 2)) + 1e-300).sum(axis=0)
    logs += stats.norm.logpdf(means)[:, None] + SD_PRIOR.logpdf(sds) + 2 * np.log(2 * step)
    conditional = special.logsumexp(logs, axis=(1, 2))
    block_sds = SD_PRIOR.ppf(np.arange(0.5, 500) / 500)[:, None]
    prior = (
        stats.norm.cdf((common + step / 2) / block_sds) - stats.norm.cdf((common - step / 2) / block_sds)
    ).mean(0)
    log_evidence = special.logsumexp(conditional, b=prior)
    assert_estimate_matches(result.log_evidence, log_evidence, 0.15)
    assert_estimate_matches(result.log_bayes_factors["mean"], log_evidence - conditional[30], 0.4)
    assert_moments_match(result.effects[:, 0], common, prior * np.exp(conditional - log_evidence), 0.15)
    assert np.allclose(result.subject_coordinates[:, :, 0], result.effects[:, :1])


def test_model_without_deviations_agrees_with_closed_form():
    y = np.random.default_rng(0).normal(0.4, 1, (3, 10))
    model, bounds = bind_subjects(UNKNOWN_MEAN_AND_SD.replace(sd=1.0), y)
    model = replace(model, deviation_blocks=(), hypotheses={"mean": np.ones((1, 1))})
    result = fit_bound_models(model, bounds, np.random.default_rng(0))
    log_evidence = stats.multivariate_normal(cov=1 + np.eye(30)).logpdf(y.ravel())
    assert_estimate_matches(result.log_evidence, log_evidence, 0.05)
    assert_estimate_matches(result.log_bayes_factors["mean"], log_evidence - stats.norm.logpdf(y).sum(), 0.05)


def test_correlated_evidence_and_bayes_factors_agree_with_brute_force():
    """The reference averages the closed form over draws of the covariance from its prior."""
    rng, subject_count = np.random.default_rng(3), 10
    true_means = (
        np.array([1.0, 0.3, 0])
        + rng.normal(0, 0.3, (subject_count, 1))
        + rng.normal(0, 0.2, (subject_count, 3))
    )
    y = true_means[:, :, None] + rng.normal(size=(subject_count, 3, 20))
    levels = tw.Model(tw.Gaussian(), mean=tw.By("c", tw.Normal(0, 1)), sd=1.0)
    model, bounds = bind_subjects(levels, y.reshape(subject_count, -1), c=np.arange(3).repeat(20))
    nulls = {"first": [0], "second": [1], "third": [2], "all": [0, 1, 2]}
    result = fit_bound_models(
        replace(model, hypotheses={k: np.eye(3)[v] for k, v in nulls.items()}), bounds, rng
    )

    # A wider distribution of the SDs reaches the nulls' posteriors.
    wisharts, sds = stats.invwishart(4, np.eye(3)).rvs(200_000, rng), np.abs(rng.normal(0, 0.8, (200_000, 3)))
    log_weights = (SD_PRIOR.logpdf(sds) - stats.halfnorm.logpdf(sds, scale=0.8)).sum(axis=1) - np.log(
        len(sds)
    )
    scales = sds / np.sqrt(np.diagonal(wisharts, axis1=1, axis2=2))
    covariances = wisharts * scales[:, :, None] * scales[:, None] + np.eye(3) / 20
    means = y.mean(axis=2)
    centre, scatter = means.mean(axis=0), subject_count * np.cov(means.T, bias=True)
    log_weights -= (subject_count - 1) / 2 * np.linalg.slogdet(2 * np.pi * covariances)[1]
    log_weights -= (np.linalg.inv(covariances) * scatter).sum(axis=(1, 2)) / 2 + 1.5 * np.log(subject_count)
    log_weights += stats.norm.logpdf(y, means[..., None]).sum() - means.size * stats.norm.logpdf(
        0, scale=20**-0.5
    )

    def compute_log_evidence(null_indices):
        totals = covariances / subject_count + np.diag(~np.isin(range(3), null_indices))
        logs = -(np.linalg.slogdet(2 * np.pi * totals)[1] + np.linalg.solve(totals, centre) @ centre) / 2
        error = np.linalg.norm(special.softmax(log_weights + logs))
        return Estimate(special.logsumexp(log_weights + logs), error)

    log_evidence = compute_log_evidence([])
    assert log_evidence.error < 0.08
    assert_estimate_matches(result.log_evidence, log_evidence.value, 0.1, log_evidence.error)
    for name, indices in nulls.items():
        expected = log_evidence.subtract(compute_log_evidence(indices))
        assert expected.error < 0.3
        assert_estimate_matches(result.log_bayes_factors[name], expected.value, 0.25, expected.error)


def run_metropolis_sampler(compute_log_likelihood, start, matrix, rng, chain_count, sweep_count):
    """Metropolis within Gibbs on the uncollapsed model. Returns draws of subjects, effects and covariances.

    The covariance is an inverse Wishart matrix, rescaled to the SDs. Subjects start at `start`.
    """
    size, term_count = start.shape[1], matrix.shape[1]
    points = start + 0.01 * rng.normal(size=(chain_count, *start.shape))
    # The effects, the log SDs, and the Bartlett factor with its diagonal on the log scale.
    state = np.zeros((chain_count, term_count + 1 + size, size))
    state[:, 0], state[:, term_count] = start.mean(axis=0), -1
    freedoms = size + 1 - np.arange(size)

    def unpack_state(state):
        effects, log_sds, factor = state[:, :term_count], state[:, term_count], state[:, term_count + 1 :]
        log_diagonal = np.diagonal(factor, axis1=1, axis2=2)
        root = np.linalg.inv(np.tril(factor, -1) + np.exp(log_diagonal)[:, None] * np.eye(size)).mT
        root *= (np.exp(log_sds) / np.linalg.norm(root, axis=2))[:, :, None]
        log_prior = (
            -(np.square(effects).sum(axis=(1, 2)) + np.square(np.tril(factor, -1)).sum(axis=(1, 2))) / 2
        )
        terms = log_sds - 2 * np.exp(2 * log_sds) + freedoms * log_diagonal - np.exp(2 * log_diagonal) / 2
        return matrix @ effects, root, log_prior + terms.sum(axis=1)

    def compute_log_population(points, means, root):
        distances = np.square((points - means) @ np.linalg.inv(root).mT).sum(axis=2)
        return -distances / 2 - np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1, keepdims=True)

    def draw_acceptance(log_ratios):
        return np.log(rng.random(log_ratios.shape)) < log_ratios

    def propose_state(scale):
        is_changed = rng.random(state.shape) < 2 / state[0].size
        return state + is_changed * rng.normal(size=state.shape) * scale * 10 ** rng.uniform(-1.3, 0)

    log_likelihood, draws = compute_log_likelihood(points), []
    for sweep in range(sweep_count):
        means, root, log_prior = unpack_state(state)
        log_population = compute_log_population(points, means, root)
        proposal = points + 10 ** rng.uniform(-1.5, 0) * rng.normal(size=points.shape) @ root.mT
        new_likelihood = compute_log_likelihood(proposal)
        is_accepted = draw_acceptance(
            new_likelihood + compute_log_population(proposal, means, root) - log_likelihood - log_population
        )
        points[is_accepted], log_likelihood[is_accepted] = proposal[is_accepted], new_likelihood[is_accepted]
        # The non-centred update moves the subjects with the population, so that small SDs mix.
        new_state = propose_state(1.0)
        new_means, new_root, new_prior = unpack_state(new_state)
        proposal = new_means + (points - means) @ (new_root @ np.linalg.inv(root)).mT
        new_likelihood = compute_log_likelihood(proposal)
        is_accepted = draw_acceptance((new_likelihood - log_likelihood).sum(axis=1) + new_prior - log_prior)
        for current, new in ((points, proposal), (log_likelihood, new_likelihood), (state, new_state)):
            current[is_accepted] = new[is_accepted]
        log_density = np.full(chain_count, -np.inf)
        for new_state in (propose_state(scale) for scale in (0, 1.0, 1.0, 1.0)):
            means, root, log_prior = unpack_state(new_state)
            new_density = log_prior + compute_log_population(points, means, root).sum(axis=1)
            is_accepted = draw_acceptance(new_density - log_density)
            state[is_accepted], log_density[is_accepted] = new_state[is_accepted], new_density[is_accepted]
        if sweep > sweep_count // 3 and sweep % 10 == 0:
            root = unpack_state(state)[1]
            draws.append(
                (points.copy(), state[:, :term_count].reshape(chain_count, -1).copy(), root @ root.mT)
            )
    return [np.concatenate(part) for part in zip(*draws, strict=True)]


def assert_matches_sampler(result, reference, tolerance, subject_tolerance=None):
    def list_variables(points, effects, covariances):
        sds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
        rows, columns = np.triu_indices(sds.shape[1], 1)
        correlations = covariances[:, rows, columns] / sds[:, rows] / sds[:, columns]
        return np.hstack([effects, sds, correlations, points.reshape(len(points), -1)])

    actual = list_variables(result.subject_coordinates, result.effects, result.covariances)
    expected = list_variables(*reference)
    differences = [
        np.abs(summarize(actual, axis=0) - summarize(expected, axis=0)) / expected.std(axis=0)
        for summarize in (np.mean, np.std)
    ]
    print("The largest differences of a mean and an SD, in SDs:", np.max(differences, axis=1).round(3))
    population, subjects = np.split(np.array(differences), [-reference[0][0].size], axis=1)
    assert not result.flags and population.max() < tolerance
    assert subjects.max() < (subject_tolerance or tolerance)


def test_correlated_posterior_with_groups_agrees_with_metropolis_sampler():
    rng, group = np.random.default_rng(2), np.arange(10) % 2 - 0.5
    shared = rng.normal(0, 0.5, (10, 1))
    y = 0.6 * group[:, None] + shared + np.exp(0.8 * shared - 0.7) * rng.normal(size=(10, 8))
    model, bounds = bind_subjects(UNKNOWN_MEAN_AND_SD, y)
    matrix = np.column_stack([np.ones(10), group])
    result = fit_bound_models(
        HierarchicalModel.from_between_matrix(model.space, model.subjects, matrix), bounds, rng
    )

    def compute_log_likelihood(points):
        squares = y.var(axis=1) + np.square(y.mean(axis=1) - points[..., 0])
        return -8 * (squares * np.exp(-2 * points[..., 1]) / 2 + points[..., 1])

    start = np.column_stack([y.mean(axis=1), np.log(y.std(axis=1))])
    assert_matches_sampler(
        result, run_metropolis_sampler(compute_log_likelihood, start, matrix, rng, 128, 1500), 0.2
    )


@pytest.mark.slow
def test_diffusion_posterior_on_real_data_agrees_with_metropolis_sampler(shared):
    table = pd.read_csv(shared / "data" / "cavanagh.csv").query("subj_idx < 8").groupby("subj_idx").head(40)
    bounds = [bind_model(tw.preset("stationary"), trials, 1.2) for _, trials in tw.read(table).by_subject()]
    space, rng = CoordinateSpace.from_priors(bounds[0].priors), np.random.default_rng(0)
    matrix = np.ones((len(bounds), 1))
    model = HierarchicalModel.from_between_matrix(space, tuple(map(str, range(len(bounds)))), matrix)
    result = fit_bound_models(model, bounds, rng, PoolingOptions(draws=8192))

    def compute_log_likelihood(points):
        statics = space.to_parameters(points)
        terms = [
            bound.log_likelihood(
                {name: values[:, k] for name, values in statics.items()} | {"lapse": np.array([0.01])}
            )
            for k, bound in enumerate(bounds)
        ]
        return np.sum(terms, axis=2).T

    values = {"drift": 0.5, "threshold": 2.0, "nondecision": 0.4, "bias": 0.5}
    start = space.to_points({name: np.full(8, value) for name, value in values.items()})
    reference = run_metropolis_sampler(compute_log_likelihood, start, matrix, rng, 96, 6000)
    # One subject's non-decision time has a long lower tail, which the importance sample underweights.
    assert_matches_sampler(result, reference, 0.2, subject_tolerance=0.45)


def sample_mixture_likelihood(modes, prior, rng, count=1024):
    """Return a fit to a likelihood that is a sum of (log mass, mean, SD) Gaussians.

    Like an engine, it draws only from the modes that have mass under its `prior`.
    """
    identity = np.eye(len(prior.mean))
    log_masses = np.array(
        [
            h + stats.multivariate_normal(prior.mean, prior.covariance + s**2 * identity).logpdf(m)
            for h, m, s in modes
        ]
    )
    visible_modes = list(itertools.compress(modes, log_masses > log_masses.max() - 4))
    covariances = np.array([np.linalg.inv(prior.precision + identity / s**2) for _, _, s in visible_modes])
    means = np.matvec(covariances, [prior.precision @ prior.mean + m / s**2 for _, m, s in visible_modes])
    proposal = Proposal(np.full(len(means), 1 / len(means)), means, covariances)
    points = proposal.draw(count, rng)
    log_likelihood = special.logsumexp(
        [h + stats.norm.logpdf(points, m, s).sum(axis=1) for h, m, s in modes], axis=0
    )
    envelope = Proposal.from_location_and_scale(points.mean(axis=0), np.cov(points.T))
    return LikelihoodBatch(points, log_likelihood, proposal.log_density(points) + np.log(count), envelope)


def integrate_mixture_likelihoods(subjects):
    """Return the log evidence without correlations: a closed form for each assignment of modes."""
    spreads, totals = np.arange(0.001, 3, 0.002), []
    log_prior = SD_PRIOR.logpdf(spreads) + np.log(0.002)
    for assignment in itertools.product(*subjects):
        log_masses, means, sds = map(np.array, zip(*assignment, strict=True))
        precisions = 1 / (spreads[:, None] ** 2 + sds**2)
        joint = 1 + precisions.sum(axis=1, keepdims=True)
        quadratic = precisions @ means**2 - (precisions @ means) ** 2 / joint
        logs = 0.5 * (np.log(precisions / (2 * np.pi)).sum(axis=1, keepdims=True) - np.log(joint) - quadratic)
        totals.append(log_masses.sum() + special.logsumexp(logs + log_prior[:, None], axis=0).sum())
    return special.logsumexp(totals)


def pool_mixture_likelihoods(subject_modes, rng, error=0.0):
    """Return the result, and the requests of each round. Each refit reports `error`."""
    size, rounds = len(subject_modes[0][0][1]), []
    space = CoordinateSpace.from_priors({f"x{k}": tw.Normal() for k in range(size)})
    names = tuple(map(str, range(len(subject_modes))))
    model = HierarchicalModel.from_between_matrix(space, names, np.ones((len(names), 1)), correlations=False)

    def refit(requests):
        rounds.append(requests)
        for request in requests:
            batch = sample_mixture_likelihood(subject_modes[request.index], request.prior, rng)
            yield request.index, replace(batch, error=error)

    subjects = [
        SubjectSample(np.arange(size), sample_mixture_likelihood(modes, build_standard_normal(size), rng))
        for modes in subject_modes
    ]
    return fit_hierarchical_model(model, subjects, refit, rng, PoolingOptions(), pooled_fits=True), rounds


# The number of subjects with a second mode, its log mass, and its offset.
SECOND_MODES = {
    "unimodal": (0, 0.0, 0.0),
    "hidden": (1, 9.0, [1.0, 0, 0, 0]),  # alone, the mode that the population favours is negligible
    "close": (5, 1.0, [0.3, 0, 0, 0]),
    "mirrored": (8, 0.0, [0.6, -0.6, 0, 0]),
}


@pytest.mark.parametrize("case", SECOND_MODES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_multimodal_likelihoods_agree_with_closed_form(case, seed):
    """Eight subjects do not differ on four parameters, but some have a second mode."""
    rng = np.random.default_rng(seed)
    subject_modes = [[(0.0, rng.normal(0, 0.05, 4), 0.05)] for _ in range(8)]
    count, log_mass, offset = SECOND_MODES[case]
    for modes in subject_modes[:count]:
        modes.append((log_mass, modes[0][1] + offset, 0.05))
    result, _ = pool_mixture_likelihoods(subject_modes, rng)
    assert not result.flags and result.log_evidence.error < 0.3
    expected = integrate_mixture_likelihoods(subject_modes)
    assert result.log_evidence.value == pytest.approx(expected, abs=3 * result.log_evidence.error + 0.1)


def test_engine_errors_enter_the_evidence_and_are_flagged():
    result, _ = pool_mixture_likelihoods([[(0.0, np.zeros(2), 0.3)]] * 4, np.random.default_rng(0), error=5.0)
    assert result.log_evidence.error == pytest.approx(10, abs=0.01) and result.flags == ("inaccurate",)


def test_refit_rounds_are_bounded(monkeypatch):
    monkeypatch.setattr(expectation_propagation, "MIN_EFFECTIVE_FRACTION", np.inf)
    _, rounds = pool_mixture_likelihoods([[(0.0, np.zeros(2), 0.3)]] * 3, np.random.default_rng(0))
    assert len(rounds) - expectation_propagation.MAX_REFIT_ROUNDS in (1, 2, 3)
    assert all(request.is_pooled_fit for request in rounds[-1])


@pytest.mark.parametrize(
    ("size", "correlations", "message"), [(61, False, "at most 60"), (31, True, "maximum is 30")]
)
def test_model_beyond_size_limit_is_refused(size, correlations, message):
    space = CoordinateSpace.from_priors({f"x{k}": tw.Normal() for k in range(size)})
    with pytest.raises(tw.InputError, match=message):
        HierarchicalModel.from_between_matrix(space, ("a", "b"), np.ones((2, 1)), correlations=correlations)
