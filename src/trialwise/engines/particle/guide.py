"""The guide: an approximate model whose paths are independent, and which can therefore be solved exactly.

Each trial's likelihood is replaced by a product of sites, one for each path. Particles are drawn from that
model's posterior, and weighted by the likelihood divided by the sites. A poor guide adds noise but no bias.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array, Arrays, select_static_draw
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.particle import kernels
from trialwise.models.binding import BoundModel


def build_guide_transitions(path: LatentPath, nodes: Nodes, statics: Arrays) -> tuple[Array, Array]:
    """Return the (matrix, from, to) transition matrices, and the (trial,) index of the one into each trial.

    Every row of the first trial's matrix is the initial distribution.
    """
    transitions = path.compute_transition_matrices(nodes, statics)
    initial = np.broadcast_to(nodes.spread(path.space.start), (1, *transitions.shape[1:]))
    matrices = np.concatenate([transitions, initial])
    matrix_indices = np.concatenate([[len(transitions)], path.distinct_transitions[1][1:]])
    return np.where(matrices < kernels.MIN_PROBABILITY, 0, matrices), matrix_indices


@dataclass(frozen=True, eq=False)
class Guide:
    """The `nodes` and (trial, node) `sites` of the guided paths, and the nodes' error in nats."""

    nodes: Mapping[str, Nodes]
    sites: Mapping[str, Array]
    discretization_error: float = 0.0

    def build_chains(
        self, bound: BoundModel, statics: Arrays, group_count: int
    ) -> tuple[kernels.GuideChains, Array]:
        """Return the guide's posterior for each draw in `statics`, and its (group,) log likelihood."""
        trial_count = len(bound.trials)
        node_offsets = np.cumsum([0, *map(len, self.nodes.values())])
        node_values = np.empty(node_offsets[-1])
        sites = np.empty((trial_count, node_offsets[-1]))
        messages = np.empty((group_count, *sites.shape))
        log_likelihood = np.zeros(group_count)
        flat_matrices = np.empty((group_count, 0))
        matrix_offsets = np.empty((trial_count, len(self.nodes)), np.int64)
        for index, (name, nodes) in enumerate(self.nodes.items()):
            node_slice = slice(node_offsets[index], node_offsets[index + 1])
            node_values[node_slice] = nodes.values
            sites[:, node_slice] = self.sites[name]
            group_matrices = []
            for group in range(group_count):
                draw = select_static_draw(statics, group)
                matrices, matrix_indices = build_guide_transitions(bound.latent_paths[name], nodes, draw)
                messages[group, :, node_slice], path_log_likelihood = kernels.run_backward_pass(
                    matrices, matrix_indices, self.sites[name]
                )
                log_likelihood[group] += path_log_likelihood
                group_matrices.append(matrices.ravel())
            matrix_offsets[:, index] = flat_matrices.shape[1] + matrix_indices * len(nodes) ** 2
            flat_matrices = np.hstack([flat_matrices, group_matrices])
        chains = kernels.GuideChains(
            node_values, node_offsets, flat_matrices, matrix_offsets, sites, messages
        )
        return chains, log_likelihood


EMPTY_GUIDE = Guide({}, {})
