"""Fitting the guide, by expectation propagation on one grid for each path (Minka, 2001).

A path's site on a trial is that trial's likelihood, averaged over the other paths' cavity distributions:
their posteriors given the other trials. A few weighted points represent those, so the cost grows with the
number of paths polynomially, not exponentially.
"""

import logging
import math
from functools import cache, partial, reduce

import numpy as np
import scipy
from scipy import special

from trialwise.arrays import Array, Arrays, select_static_draw
from trialwise.discretization.convergence import compute_log_likelihood_discrepancy
from trialwise.discretization.node_mapping import MAX_NODES, SinhNodeMapping
from trialwise.discretization.quantiles import compute_marginal_quantiles
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.particle import kernels
from trialwise.engines.particle.filtering import ParticleFilter
from trialwise.engines.particle.guide import Guide, build_guide_transitions
from trialwise.models.binding import BoundModel
from trialwise.models.stepping import get_path_dependent_learners

logger = logging.getLogger(__name__)

CAVITY_POINT_COUNT = 8
CAVITY_PARTICLE_COUNT = 64  # of the filters that draw the points of unguided paths
SWEEP_NODE_COUNT = 40
# The guide's node count starts at the first value, and grows by the factor until the likelihood converges.
MIN_GUIDE_NODE_COUNT = 1.2 * SWEEP_NODE_COUNT
NODE_GROWTH_FACTOR = 1.4
# Nodes are densest between these quantiles of the prior and, after a sweep, of the posterior.
PRIOR_LEVELS = (0.1, 0.9)
POSTERIOR_LEVELS = (0.05, 0.95)
# A site's power is this multiple of the fraction of its information that the other paths do not share.
SITE_POWER_FACTOR = 1.5
# A more concentrated guide misses trials on which several paths jump together.
MAX_SITE_POWER = 0.2
SLOPE_STEP_FRACTION = 1e-4  # of a path's range; a smaller step would measure single-precision rounding
CORRELATION_RIDGE = 1e-6
CHUNK_CELLS = 2**16
# Correlated paths converge slowly, so the moving average of each update is extrapolated by this fraction.
OVERRELAXATION_FACTOR = 0.6
OVERRELAXATION_WINDOW_TRIALS = 64
# The sweeps have converged once one changes the paths' means by less than this many SDs.
CONVERGENCE_TOLERANCE = 0.05
# Floors that keep sums and ratios finite, in nats: of a trial, of one point, and of a site below its peak.
MIN_TRIAL_LOG_LIKELIHOOD = -1e3
MIN_POINT_LOG_LIKELIHOOD = -1e6
MIN_LOG_SITE = -70


class ExpectationPropagation:
    """Independent approximate posteriors of the paths, at one value of the static parameters.

    A path is guided if it has transition matrices and sets no learner's setting. The others are represented
    by draws of whole paths from a particle filter.
    """

    def __init__(self, bound: BoundModel, rng: np.random.Generator) -> None:
        self.bound = bound
        self._rng = rng
        learner_paths = {
            name
            for learner in get_path_dependent_learners(bound)
            for expression in learner.settings.values()
            for name in expression.latent_paths
        }
        self.guided_paths = [
            name
            for name, path in bound.latent_paths.items()
            if path.transition.has_matrix and name not in learner_paths
        ]
        self._trial_masks = {name: np.zeros(len(bound.trials), bool) for name in bound.latent_paths}
        for expression in bound.parameters.values():
            for name, mask in expression.latent_paths.items():
                self._trial_masks[name] |= mask & bound.likelihood.scored
        spaces = {name: bound.latent_paths[name].space for name in self.guided_paths}
        self._node_mappings = {
            name: SinhNodeMapping.from_interval(space, *space.landing.quantile(PRIOR_LEVELS))
            for name, space in spaces.items()
        }
        self._nodes: dict[str, Nodes] = {}
        self._sites: dict[str, Array] = {}
        self._means: dict[str, Array] = {}
        # Each path's (point, trial) values and log weights start as stratified draws from its prior.
        midpoints = (np.arange(CAVITY_POINT_COUNT)[:, None] + 0.5) / CAVITY_POINT_COUNT
        strata = np.tile(midpoints, len(bound.trials))
        self._quantile_levels = {name: rng.permuted(strata, axis=0) for name in bound.latent_paths}
        self._log_weights = dict.fromkeys(bound.latent_paths, np.zeros(strata.shape))
        self._points: dict[str, Array] = {}
        for name, path in bound.latent_paths.items():
            levels = self._quantile_levels[name] if name in self.guided_paths else strata
            values = path.space.landing.quantile(levels)
            self._points[name] = np.rint(values) if path.space.state_count else values

    def sweep_until_converged(self, scores: Array, max_sweeps: int) -> bool:
        """Update the approximation at the (prior,) normal `scores`, and return whether it converged."""
        return any(self._run_sweep(scores) < CONVERGENCE_TOLERANCE for _ in range(max_sweeps))

    def compute_pointwise_log_likelihood(self, scores: Array) -> Array:
        """Return a smooth (batch, trial) log likelihood, up to a constant, with the sites and points fixed.

        Its mode is near the true one once the sweeps have converged. It is too narrow in some directions.
        """
        bound = self.bound
        statics = bound.compute_statics(scores)
        terms = np.zeros((len(scores), len(bound.trials)))
        log_weights = self._compute_joint_log_weights()
        for index, row in enumerate(terms):
            draw = select_static_draw(statics, index)
            row += special.logsumexp(bound.log_likelihood(draw, self._points) + log_weights, axis=0)
            for name in self.guided_paths:
                row += self._compute_path_log_likelihood(name, self._nodes[name], self._sites[name], draw)
        # A trial may have likelihood 0 at all points, although it is possible under the model.
        return np.maximum(terms, MIN_TRIAL_LOG_LIKELIHOOD)

    def build_guide(self, scores: Array, accuracy: float) -> Guide:
        """Build the guide at the (prior,) normal `scores`, with enough nodes for `accuracy` in nats."""
        statics = self.bound.compute_statics(scores[None])
        nodes, sites = {}, {}
        error_variance = 0.0
        for name in self.guided_paths:
            tolerance = accuracy / math.sqrt(len(self.guided_paths))
            nodes[name], sites[name], discrepancy = self._refine_nodes(name, statics, tolerance)
            error_variance += (discrepancy / 2) ** 2
        return Guide(nodes, self._temper_sites(sites, statics), math.sqrt(error_variance))

    def _refine_nodes(self, name: str, statics: Arrays, tolerance: float) -> tuple[Nodes, Array, float]:
        """Add nodes until the log likelihood changes by at most `tolerance`, and return that change."""
        node_count = MIN_GUIDE_NODE_COUNT
        previous_terms = None
        discrepancy = math.inf
        while discrepancy > tolerance and node_count <= MAX_NODES:
            nodes = self._node_mappings[name].build_nodes(int(node_count))
            sites, log_scale = self._compute_sites(name, nodes, statics)
            if nodes.is_discrete:
                return nodes, sites, 0.0
            terms = self._compute_path_log_likelihood(name, nodes, sites, statics) + log_scale
            if previous_terms is not None:
                discrepancy = compute_log_likelihood_discrepancy(terms, previous_terms)
            previous_terms = terms
            node_count *= NODE_GROWTH_FACTOR
        logger.info("Guiding %s on %d nodes, with a discrepancy of %.2f nats", name, len(nodes), discrepancy)
        return nodes, sites, discrepancy

    def _run_sweep(self, scores: Array) -> float:
        """Update each path in turn, and return the largest change of a path's mean, in SDs."""
        statics = self.bound.compute_statics(scores[None])
        max_change = 0.0
        for name in self.guided_paths:
            mapping = self._node_mappings[name]
            nodes = self._nodes[name] = mapping.build_nodes(SWEEP_NODE_COUNT)
            self._sites[name] = self._compute_sites(name, nodes, statics)[0]
            smoothed = self._update_cavity_points(name, statics)
            max_change = max(max_change, self._apply_overrelaxation(name, smoothed))
            average = smoothed.mean(axis=0, keepdims=True)
            interval = compute_marginal_quantiles(nodes, average, np.array(POSTERIOR_LEVELS))[:, 0]
            self._node_mappings[name] = SinhNodeMapping.from_interval(mapping.space, *interval)
        if len(self.guided_paths) < len(self.bound.latent_paths):
            particle_filter = ParticleFilter(self.bound, Guide(self._nodes, self._sites))
            repeated_scores = np.tile(scores, (CAVITY_POINT_COUNT, 1))
            run = particle_filter.run(repeated_scores, CAVITY_PARTICLE_COUNT, self._rng, draw_count=1)
            for name in particle_filter.unguided_paths:
                self._points[name] = run.paths[name][:, 0].astype(float)
        return max_change

    def _apply_overrelaxation(self, name: str, smoothed: Array) -> float:
        """Extrapolate the path's points along the last update, and return its root mean square in SDs."""
        nodes = self._nodes[name]
        previous_mean = self._means.get(name)
        mean = self._means[name] = smoothed @ nodes.values
        if previous_mean is None:
            return math.inf
        change = scipy.ndimage.uniform_filter1d(mean - previous_mean, OVERRELAXATION_WINDOW_TRIALS)
        if not nodes.is_discrete:
            shift = OVERRELAXATION_FACTOR * change
            self._means[name] = mean + shift
            self._points[name] = np.clip(self._points[name] + shift, *nodes.values[[0, -1]])
        variance = smoothed @ (nodes.values**2 + nodes.spacing**2 / 12) - mean**2
        return math.sqrt(np.mean(change**2 / variance))

    def _temper_sites(self, sites: Arrays, statics: Arrays) -> dict[str, Array]:
        """Raise each site to a power that falls with the variance inflation factor of its path.

        Collinear paths are less certain than their sites imply. An overconfident guide keeps every filter out
        of the same region, which their variance cannot reveal. Two paths that add up get a power near 0.
        """
        if not sites:
            return {}
        slopes = np.array([self._compute_likelihood_slope(name, statics) for name in self.bound.latent_paths])
        slopes /= np.sqrt(np.square(slopes).mean(axis=1, keepdims=True)) + 1e-300
        # Capping the norm of each trial limits the influence of steep ones, and preserves exact collinearity.
        slopes /= np.maximum(np.linalg.norm(slopes, axis=0) / math.sqrt(len(slopes)), 1)
        slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
        inflation = np.diag(np.linalg.inv(slopes @ slopes.T + CORRELATION_RIDGE * np.eye(len(slopes))))
        powers = np.minimum(SITE_POWER_FACTOR / inflation, MAX_SITE_POWER)
        power_by_path = dict(zip(self.bound.latent_paths, powers, strict=True))
        return {name: site ** power_by_path[name] for name, site in sites.items()}

    def _compute_likelihood_slope(self, name: str, statics: Arrays) -> Array:
        """The central difference of each trial's log likelihood in one path, at each point, flattened."""
        space = self.bound.latent_paths[name].space
        step = 1 if space.state_count else SLOPE_STEP_FRACTION * np.ptp(space.bounds)
        shifted = (np.clip(self._points[name] + sign * step, *space.bounds) for sign in (-1, 1))
        below, above = (
            self.bound.log_likelihood(statics, self._points | {name: values}) for values in shifted
        )
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(above - below, nan=0, posinf=0, neginf=0).ravel()

    def _compute_path_log_likelihood(self, name: str, nodes: Nodes, sites: Array, statics: Arrays) -> Array:
        matrices, matrix_indices = build_guide_transitions(self.bound.latent_paths[name], nodes, statics)
        return kernels.run_forward_pass(matrices, matrix_indices, sites)[1]

    def _compute_joint_log_weights(self, excluded_path: str | None = None) -> Array:
        """The (point, trial) normalised log weights of the points, over all paths but `excluded_path`."""
        terms = [
            log_weights * self._trial_masks[name]
            for name, log_weights in self._log_weights.items()
            if name != excluded_path
        ]
        total = reduce(np.add, terms, np.zeros((CAVITY_POINT_COUNT, len(self.bound.trials))))
        return special.log_softmax(total, axis=0)

    def _compute_sites(self, name: str, nodes: Nodes, statics: Arrays) -> tuple[Array, Array]:
        """Return the (trial, node) sites, scaled to at most 1, and the (trial,) logarithm of that scale."""
        bound = self.bound
        latents = Latents(statics, self._points)

        @cache
        def evaluate_on_all_trials(leaf: TrialExpression) -> Array:
            return leaf.evaluate(latents)

        def evaluate_leaf(trials: Array, leaf: TrialExpression) -> Array:
            if name in leaf.latent_paths:
                return nodes.values[:, None, None]
            values = evaluate_on_all_trials(leaf)
            return values if values.shape[1] == 1 else values[:, trials]

        sites = np.ones((len(bound.trials), len(nodes)))
        log_scale = np.zeros(len(bound.trials))
        log_weights = self._compute_joint_log_weights(name)
        trial_indices = np.flatnonzero(self._trial_masks[name])
        chunk_size = max(CHUNK_CELLS // (CAVITY_POINT_COUNT * len(nodes)), 1)
        for start in range(0, len(trial_indices), chunk_size):
            trials = trial_indices[start : start + chunk_size]
            shape = (len(nodes), CAVITY_POINT_COUNT, len(trials))
            parameters = {}
            for parameter_name, expression in bound.parameters.items():
                values = expression.evaluate_from_leaves(partial(evaluate_leaf, trials))
                parameters[parameter_name] = np.broadcast_to(values, shape).reshape(-1, len(trials))
            terms = bound.likelihood.select_trials(trials).compute_pointwise_log_likelihood(
                parameters, statics
            )
            terms = np.fmax(terms.reshape(shape) + log_weights[:, trials], MIN_POINT_LOG_LIKELIHOOD)
            log_scale[trials] = terms.max(axis=(0, 1))
            scaled = np.exp(np.maximum(terms - log_scale[trials], MIN_LOG_SITE))
            sites[trials] = scaled.sum(axis=1).T / CAVITY_POINT_COUNT
        return sites, log_scale

    def _update_cavity_points(self, name: str, statics: Arrays) -> Array:
        """Redraw the path's weighted cavity points, and return its (trial, node) smoothed marginals.

        Half of the points come from the smoothed marginal, which for an outlier is far in the cavity's tail.
        """
        nodes, sites = self._nodes[name], self._sites[name]
        matrices, matrix_indices = build_guide_transitions(self.bound.latent_paths[name], nodes, statics)
        predicted = kernels.run_forward_pass(matrices, matrix_indices, sites)[0]
        smoothed = predicted * kernels.run_backward_pass(matrices, matrix_indices, sites)[0]
        smoothed /= smoothed.sum(axis=1, keepdims=True)
        cavity = smoothed / sites
        cavity /= cavity.sum(axis=1, keepdims=True)
        proposal = (smoothed + cavity) / 2
        node_indices = (proposal.cumsum(axis=1)[:, :-1] < self._quantile_levels[name][..., None]).sum(axis=2)
        selection = np.arange(len(sites)), node_indices
        self._points[name] = nodes.values[node_indices]
        self._log_weights[name] = np.log(cavity[selection] / proposal[selection])
        return smoothed
