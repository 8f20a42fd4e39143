"""Joint draws and trajectories from the filters' lineages."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from trialwise.arrays import Array, split_draws
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.gaussian.approximation import Approximation
from trialwise.engines.gaussian.filter_bank import FilterBank
from trialwise.engines.gaussian.integration import CorrectedIntegral
from trialwise.engines.gaussian.kalman import FilterRecord
from trialwise.engines.gaussian.predictors import Linearization
from trialwise.engines.gaussian.sites import build_quadrature_rules
from trialwise.inference.weights import draw_systematic_indices
from trialwise.results.posterior import Posterior


@dataclass(frozen=True)
class PathDraws:
    """Equally weighted joint draws, and moments of each series that reads a path.

    Attributes
    ----------
    latents
        The draws that are kept.
    filter_means
        (predicted or filtered, trial) means.
    moments
        (first or second, trial) smoothed moments of all draws; empty if all are kept.
    """

    latents: Latents
    filter_means: dict[str, Array]
    moments: dict[str, Array]

    def update_trajectories(self, posterior: Posterior) -> Posterior:
        """Return `posterior`, whose trajectories summarize `latents`, with these means and moments."""
        trajectories = dict(posterior.trajectories)
        for name, (predicted, filtered) in self.filter_means.items():
            trajectories[name] = replace(trajectories[name], predicted=predicted, filtered=filtered)
        for name, (mean, second_moment) in self.moments.items():
            # The kept draws give only the shape of the distribution, and so the standardized quantiles.
            kept, sd = trajectories[name], np.sqrt(np.maximum(second_moment - mean**2, 0))
            quantiles = mean + sd * (kept.quantiles - kept.mean) / np.where(kept.sd > 0, kept.sd, np.inf)
            quantiles = np.clip(quantiles, kept.quantiles.min(), kept.quantiles.max())
            trajectories[name] = replace(kept, mean=mean, sd=sd, quantiles=quantiles)
        return replace(posterior, trajectories=trajectories)


def draw_paths(
    bank: FilterBank, integral: CorrectedIntegral, draw_count: int, kept_count: int, rng: np.random.Generator
) -> PathDraws:
    """Replay `draw_count` lineages of the filters in proportion to their weights, and keep `kept_count`."""
    bound = bank.approximation.model.bound
    weights = special.softmax(integral.log_ratios)
    filter_indices = rng.permutation(draw_systematic_indices(weights, draw_count, rng))
    paths = np.empty((len(bound.latent_paths), kept_count, len(bound.trials)), np.float32)
    filter_means: dict[str, Array] = {}
    moments: dict[str, Array] = {}
    for index in np.unique(filter_indices):
        rows = np.flatnonzero(filter_indices == index)
        twisted_filter = bank.build_filter(integral.scores[index])
        statics = bound.compute_statics(integral.scores[index, None])
        means = _compute_filter_means(
            bank.approximation, statics, twisted_filter.record, twisted_filter.linearization
        )
        for name, values in means.items():
            filter_means[name] = filter_means.get(name, 0) + values * (len(rows) / draw_count)
        for lineages in split_draws(len(rows), len(bound.trials)):
            draws = twisted_filter.replay_paths(integral.runs[index], lineages)
            is_kept = rows[lineages] < kept_count
            paths[:, rows[lineages][is_kept]] = draws[:, is_kept]
            latents = Latents(statics, dict(zip(bound.latent_paths, draws, strict=True)))
            for name in means if kept_count < draw_count else ():
                values = bound.reported_expressions[name].evaluate(latents)
                sums = np.array([values.sum(axis=0), np.einsum("dt,dt->t", values, values)])
                moments[name] = moments.get(name, 0) + sums / draw_count
    statics = bound.compute_statics(integral.scores[filter_indices[:kept_count]])
    return PathDraws(
        Latents(statics, dict(zip(bound.latent_paths, paths, strict=True))), filter_means, moments
    )


def _compute_filter_means(
    approximation: Approximation,
    statics: dict[str, Array],
    record: FilterRecord,
    linearization: Linearization,
) -> dict[str, Array]:
    """Return the approximation's (predicted or filtered, trial) means of each series that reads a path."""
    bound, predictors = approximation.model.bound, approximation.model.predictors
    path_means = np.array(
        [record.means, record.means + np.einsum("tjk,tj->tk", record.gains, record.scaled_slopes)]
    )
    paths = dict(
        zip(bound.latent_paths, np.clip(path_means, *predictors.bounds).transpose(2, 0, 1), strict=True)
    )
    latents = Latents(statics, paths)
    means = {
        name: node.evaluate(latents) for name, node in bound.reported_expressions.items() if node.latent_paths
    }
    # The mean of an inverse link also depends on the predictor's variance.
    points, weights = (rules[0].ravel() for rules in build_quadrature_rules(1))
    for index, (name, node) in enumerate(predictors.links.items()):
        if node.link != "identity":
            loadings = linearization.loadings[:, index]
            variance = np.vecdot(np.matvec(record.covariances, loadings), loadings)
            reduction = np.vecdot(np.matvec(record.gains, loadings) ** 2, record.curvatures / record.divisors)
            sds = np.sqrt(np.maximum([variance, variance - reduction], 0))
            means[name] = (
                node.apply(node.argument.evaluate(latents)[..., None] + sds[..., None] * points) @ weights
            )
    return means
