"""Joint draws and trajectories from the filters' paths."""

from dataclasses import replace

import numpy as np

from trialwise.arrays import Array, select_static_draw
from trialwise.discretization.node_mapping import SinhNodeMapping
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.options import InferenceOptions
from trialwise.engines.particle.filtering import ParticleFilterResult
from trialwise.engines.particle.guide import Guide
from trialwise.engines.posterior_builder import build_event_trajectory
from trialwise.inference.importance import ImportanceSample
from trialwise.inference.weights import draw_systematic_indices
from trialwise.models.binding import BoundModel
from trialwise.results.posterior import Trajectory

# To separate its jumps from its steps, an unguided path is discretized on this many nodes, which are densest
# between these quantiles of its draws.
JUMP_NODE_COUNT = 256
JUMP_NODE_LEVELS = (0.05, 0.95)


def resample_joint_draws(
    bound: BoundModel,
    sample: ImportanceSample,
    run: ParticleFilterResult,
    draw_count: int,
    rng: np.random.Generator,
) -> Latents:
    """Resample the static draws by weight. Each repeat of a draw takes the next of its filter's paths."""
    filter_indices = draw_systematic_indices(sample.weights, draw_count, rng)
    repeat_indices = np.arange(draw_count) - np.searchsorted(filter_indices, filter_indices)
    order = rng.permutation(draw_count)
    filter_indices, repeat_indices = filter_indices[order], repeat_indices[order]
    paths = {}
    for name, draws in run.paths.items():
        values = draws[filter_indices, repeat_indices % draws.shape[1]].astype(float)
        # Single precision may have rounded a value that lies on a bound across it.
        paths[name] = np.clip(values, *bound.latent_paths[name].space.bounds)
    return Latents(bound.compute_statics(sample.scores[filter_indices]), paths)


def build_particle_trajectories(
    bound: BoundModel, latents: Latents, guide: Guide, means: dict[str, Array], options: InferenceOptions
) -> dict[str, Trajectory]:
    """Summarize the expressions in `means`, which holds their predicted and filtered means, and the jumps."""
    trajectories = {}
    for name, (predicted, filtered) in means.items():
        draws = bound.reported_expressions[name].evaluate(latents)
        smoothed = Trajectory.from_draws(draws, options.levels, len(bound.trials))
        trajectories[name] = replace(smoothed, predicted=predicted, filtered=filtered)
    for name, path in bound.latent_paths.items():
        if not path.transition.has_matrix:
            continue
        nodes = guide.nodes[name] if name in guide.nodes else _build_jump_nodes(path, latents)
        probabilities = _estimate_jump_probabilities(path, nodes, latents)
        if probabilities is not None:
            trajectories[f"{name}[jump]"] = build_event_trajectory(probabilities, options)
    return trajectories


def _build_jump_nodes(path: LatentPath, latents: Latents) -> Nodes:
    interval = np.quantile(latents.latent_paths[path.name], JUMP_NODE_LEVELS)
    return SinhNodeMapping.from_interval(path.space, *interval).build_nodes(JUMP_NODE_COUNT)


def _estimate_jump_probabilities(path: LatentPath, nodes: Nodes, latents: Latents) -> Array | None:
    """Return the (trial,) posterior probability of a jump; None if the transition has no jumps."""
    node_indices = np.searchsorted(nodes.edges[1:-1], latents.latent_paths[path.name])
    draw_count, trial_count = node_indices.shape
    settings = [np.broadcast_to(latents.statics[name], draw_count) for name in path.settings.values()]
    _, first_draws, setting_codes = np.unique(
        np.column_stack([np.zeros(draw_count), *settings]), axis=0, return_index=True, return_inverse=True
    )
    matrix_indices = path.distinct_transitions[1][1:]
    total = np.zeros(trial_count)
    for code, draw in enumerate(first_draws):
        probabilities = path.compute_jump_probabilities(nodes, select_static_draw(latents.statics, draw))
        if probabilities is None:
            return None
        indices = node_indices[setting_codes.ravel() == code]
        total[1:] += probabilities[matrix_indices, indices[:, :-1], indices[:, 1:]].sum(axis=0)
    return total / draw_count
