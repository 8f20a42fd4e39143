"""The frequency properties of hierarchical inference, over simulated studies."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.hierarchical.coordinates import CoordinateSpace
from trialwise.hierarchical.pooling import PoolingOptions, fit_bound_models
from trialwise.hierarchical.specification import HierarchicalModel
from trialwise.models.binding import bind_model

FAST = PoolingOptions(draws=512, evidence=False, accuracy=0.3)


def build_hierarchy(bounds, matrix):
    space = CoordinateSpace.from_priors(bounds[0].priors)
    return HierarchicalModel.from_between_matrix(space, tuple(map(str, range(len(bounds)))), matrix)


@pytest.mark.slow
def test_ranks_of_means_sds_and_correlations_are_uniform():
    """Simulation-based calibration (Talts et al., 2018), with skewed likelihoods of six trials."""
    model = tw.Model(tw.Gaussian(scale=30.0), mean=tw.Normal(0, 1), sd=tw.LogNormal(0, 1))
    ranks = []
    for seed in range(120):
        rng = np.random.default_rng(seed)
        means, sds, correlation = rng.normal(size=2), np.abs(rng.normal(0, 0.5, 2)), rng.uniform(-1, 1)
        points = means + sds * rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 8)
        y = points[:, :1] + np.exp(points[:, 1:]) * rng.normal(size=(8, 6))
        bounds = [bind_model(model, tw.read(pd.DataFrame({"y": row}))) for row in y]
        result = fit_bound_models(build_hierarchy(bounds, np.ones((8, 1))), bounds, rng, FAST)
        correlations = result.covariances[:, 0, 1] / result.deviation_block_sds.prod(axis=1)
        draws = [result.effects, result.deviation_block_sds, correlations, result.subject_coordinates[:, 0]]
        ranks.append((np.column_stack(draws) < [*means, *sds, correlation, *points[0]]).mean(axis=0))
    p_values = stats.kstest(ranks, "uniform", axis=0).pvalue
    coverage = (np.abs(np.array(ranks) - 0.5) < 0.45).mean()
    print(f"p values {p_values.round(3)}; 90% intervals cover {coverage:.3f}")
    assert p_values.min() > 0.002 and coverage == pytest.approx(0.9, abs=0.04)


@pytest.mark.slow
def test_bayes_factor_rarely_exceeds_ten_without_effect():
    """Two groups of five from one population of diffusion models, with three contrasts in each study."""
    moments = {"drift": (1.5, 0.5), "threshold": (1.5, 0.25), "nondecision": (0.35, 0.05)}
    subject, matrix = np.arange(10).repeat(60), np.column_stack([np.ones(10), np.arange(10) % 2 - 0.5])
    hypotheses = {name: np.eye(6)[[3 + k]] for k, name in enumerate(moments)}
    log_bayes_factors, is_covered, flag_count = [], [], 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        parameters = {name: rng.normal(*pair, 10)[subject] for name, pair in moments.items()}
        drawn = tw.Diffusion().sample({}, parameters, rng)
        trials = tw.read(pd.DataFrame({"subject": subject, "rt": drawn["rt"], "correct": drawn["response"]}))
        bounds = [bind_model(tw.preset("stationary"), part, 0.7) for _, part in trials.by_subject()]
        result = fit_bound_models(
            replace(build_hierarchy(bounds, matrix), hypotheses=hypotheses), bounds, rng, FAST
        )
        log_bayes_factors += [estimate.value for estimate in result.log_bayes_factors.values()]
        is_covered += list(np.abs((result.effects[:, 3:] > 0).mean(axis=0) - 0.5) < 0.45)
        flag_count += len(result.flags)
    false_count = np.count_nonzero(np.array(log_bayes_factors) > np.log(10))
    print(f"{false_count} exceed 10, {sum(is_covered)} of {len(is_covered)} cover 0, {flag_count} flagged")
    assert false_count <= 0.02 * len(is_covered) and flag_count <= 2
    assert stats.binomtest(sum(is_covered), len(is_covered), 0.9, alternative="less").pvalue > 0.01


@pytest.mark.parametrize("parameter_count", [2, pytest.param(9, marks=pytest.mark.slow)])
def test_group_difference_of_five_sds_earns_seven_nats_among_null_parameters(parameter_count):
    rng, group = np.random.default_rng(0), np.arange(60) % 2 - 0.5
    matrix = np.column_stack([np.ones(60), group])
    means = rng.normal(0, 0.4, (60, parameter_count))
    means[:, 0] -= matrix @ np.linalg.lstsq(matrix, means[:, 0])[0]
    means[:, 0] = 0.4 * means[:, 0] / means[:, 0].std(ddof=2) + 5.2 * 0.8 / np.sqrt(60) * group
    model = tw.Model(tw.Gaussian(), mean=tw.By("c", tw.Normal(0, 1)), sd=0.2)
    bounds = [
        bind_model(model, tw.read(pd.DataFrame({"y": row, "c": range(parameter_count)}))) for row in means
    ]
    contrasts = np.eye(2 * parameter_count)[parameter_count:]
    hierarchy = replace(
        build_hierarchy(bounds, matrix), hypotheses={"first": contrasts[0], "last": contrasts[-1]}
    )
    result = fit_bound_models(hierarchy, bounds, rng, FAST)
    difference = result.effects @ contrasts[0]
    print(difference.mean() / difference.std(), result.log_bayes_factors)
    assert 4.5 < difference.mean() / difference.std() < 5.7
    assert result.log_bayes_factors["first"].value > 7 and result.log_bayes_factors["last"].value < 1
