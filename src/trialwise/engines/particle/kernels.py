"""The compiled steps of the guide and of the filter.

Particles come in groups of equal size, one group for each draw of the static parameters.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from trialwise.arrays import Array
from trialwise.vector_math import exp

# The product of two such numbers is not a denormal, whose arithmetic is a hundred times slower.
MIN_PROBABILITY = 1e-140
MIN_LOG_RATIO = -300.0  # a likelihood this many nats below the group's maximum counts as 0
# Backward simulation keeps the parent if the candidates' total weight is this close to underflow.
MIN_BACKWARD_WEIGHT = 1e20 * MIN_PROBABILITY
# A group is resampled when its particle count exceeds its effective sample size by this factor.
RESAMPLING_THRESHOLD = 1.6

compile_kernel = njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


class GuideChains(NamedTuple):
    """The guided paths, with their nodes concatenated.

    Attributes
    ----------
    node_values
        (node,) values.
    node_offsets
        (path + 1,): path k has the nodes from `node_offsets[k]` to `node_offsets[k + 1]`.
    matrices
        (group, flat) concatenated (from, to) transition matrices.
    matrix_offsets
        (trial, path) index in `matrices` of the matrix that leads into a trial.
    sites
        (trial, node) approximations of each trial's likelihood.
    backward_messages
        (group, trial, node) expected product of the sites from that trial on.
    """

    node_values: Array
    node_offsets: Array
    matrices: Array
    matrix_offsets: Array
    sites: Array
    backward_messages: Array


@compile_kernel
def run_forward_pass(matrices: Array, matrix_indices: Array, sites: Array) -> tuple[Array, Array]:
    """Return one path's (trial, node) predicted probabilities and (trial,) log likelihood terms."""
    predicted = np.zeros(sites.shape)
    terms = np.empty(len(sites))
    filtered = np.full(sites.shape[1], 1 / sites.shape[1])
    for t in range(len(sites)):
        prediction = predicted[t]
        matrix = matrices[matrix_indices[t]]
        for i in range(len(filtered)):
            mass = filtered[i]
            if mass > MIN_PROBABILITY:
                for j in range(len(filtered)):
                    prediction[j] += mass * matrix[i, j]
        total = 0.0
        for j in range(len(filtered)):
            filtered[j] = prediction[j] * sites[t, j]
            total += filtered[j]
        filtered[:] = filtered / total
        terms[t] = math.log(total)
    return predicted, terms


@compile_kernel
def run_backward_pass(matrices: Array, matrix_indices: Array, sites: Array) -> tuple[Array, float]:
    """Return one path's (trial, node) backward messages, each with a maximum of 1, and its log likelihood."""
    messages = np.empty(sites.shape)
    future = np.ones(sites.shape[1])
    log_scale = 0.0
    for t in range(len(sites) - 1, -1, -1):
        message = messages[t]
        matrix = matrices[matrix_indices[t]]
        peak = 0.0
        for j in range(len(future)):
            message[j] = sites[t, j] * future[j]
            peak = max(peak, message[j])
        for j in range(len(future)):
            message[j] = max(message[j] / peak, MIN_PROBABILITY)
        log_scale += math.log(peak)
        for i in range(len(future)):
            total = 0.0
            for j in range(len(future)):
                total += matrix[i, j] * message[j]
            future[i] = total
    return messages, log_scale + math.log(future[0])


@compile_kernel
def propagate_particles(
    chains: GuideChains,
    t: int,
    previous_nodes: Array,
    parents: Array,
    lattice: Array,
    next_nodes: Array,
    weights: Array,
) -> Array:
    """Draw each particle's nodes on trial t, in proportion to its parent's matrix row times the message.

    `previous_nodes` and the output `next_nodes` are (particle, path) node indices. The (group, particle)
    `weights` are divided by the sites, and the (path, particle) values are returned. For path k, particle i
    uses the uniform number lattice[k, 0] + i * lattice[k, 1], modulo 1, which stratifies a parent's children.
    """
    group_count, particle_count = weights.shape
    values = np.empty((next_nodes.shape[1], len(next_nodes)))
    thresholds = np.empty(particle_count)
    row_offsets = np.empty(particle_count, np.uint32)
    positions = np.empty(particle_count, np.uint32)
    for k in range(next_nodes.shape[1]):
        first_node = chains.node_offsets[k]
        node_count = chains.node_offsets[k + 1] - first_node
        cumulative = np.empty(node_count * node_count)
        inverse_sites = 1 / chains.sites[t, first_node : first_node + node_count]
        node_values = chains.node_values[first_node:]
        shift, stride = lattice[k, 0], lattice[k, 1]
        for group in range(group_count):
            matrix = chains.matrices[group, chains.matrix_offsets[t, k] :]
            message = chains.backward_messages[group, t, first_node:]
            members = slice(group * particle_count, (group + 1) * particle_count)
            is_row_computed = np.zeros(node_count, np.bool_)
            group_parents = parents[members]
            group_nodes = next_nodes[members]
            group_values = values[k, members]
            group_weights = weights[group]
            for i in range(particle_count):
                source = previous_nodes[np.uintp(group_parents[i]), k]
                row_offsets[i] = positions[i] = row = np.uintp(source * node_count)
                if not is_row_computed[source]:
                    is_row_computed[source] = True
                    total = 0.0
                    for j in range(node_count):
                        total += matrix[row + np.uintp(j)] * message[j]
                        cumulative[row + np.uintp(j)] = total
                uniform = shift + (group * particle_count + i) * stride
                thresholds[i] = (uniform - int(uniform)) * cumulative[row + np.uintp(node_count - 1)]
            # All particles take each step of the binary search together, which avoids branch mispredictions.
            width = node_count
            while width > 1:
                half_width = np.uint32(width >> 1)
                pivots = cumulative[(width >> 1) - 1 :]
                for i in range(particle_count):
                    positions[i] += half_width * np.uint32(pivots[positions[i]] <= thresholds[i])
                width -= width >> 1
            for i in range(particle_count):
                group_nodes[i, k] = node = np.uintp(positions[i] - row_offsets[i])
                group_values[i] = node_values[node]
                group_weights[i] *= inverse_sites[node]
    return values


@njit(cache=True, error_model="numpy")
def update_weights(weights: Array, log_likelihood: Array, log_gains: Array, log_floors: Array) -> Array:
    """Multiply `weights` by gain * likelihood + floor, normalise each group, and return its log normaliser.

    `weights` and `log_likelihood` are (group, particle). `log_gains` and `log_floors` are each group's
    `MixtureCoefficients` on the trial.
    """
    terms = np.empty(len(weights))
    for group in range(len(weights)):
        group_weights = weights[group]
        group_terms = log_likelihood[group]
        log_gain = log_gains[group]
        peak = max(log_floors[group], -1e300)
        for i in range(len(group_weights)):
            peak = group_terms[i] + log_gain if group_terms[i] + log_gain > peak else peak
        floor = math.exp(log_floors[group] - peak)
        shift = log_gain - peak
        for i in range(len(group_weights)):
            log_ratio = group_terms[i] + shift
            group_weights[i] *= floor + (exp(log_ratio) if log_ratio > MIN_LOG_RATIO else 0.0)
        total = group_weights.sum()
        if total > 0:
            group_weights *= 1 / total
            terms[group] = peak + math.log(total)
        else:
            # All weights are 0. Reset them to uniform so that the rest of the batch continues.
            group_weights[:] = 1 / len(group_weights)
            terms[group] = -math.inf
    return terms


@compile_kernel
def resample_particles(weights: Array, uniforms: Array, parents: Array) -> bool:
    """Resample systematically each group whose effective size is low, and return whether there was one.

    The (group, particle) `weights` are reset in place, and `parents` receives each particle's source index.
    """
    group_count, particle_count = weights.shape
    has_resampled = False
    for group in range(group_count):
        group_weights = weights[group]
        group_parents = parents[group * particle_count : (group + 1) * particle_count]
        sum_of_squares = 0.0
        for i in range(particle_count):
            sum_of_squares += group_weights[i] * group_weights[i]
            group_parents[i] = group * particle_count + i
        if sum_of_squares * particle_count > RESAMPLING_THRESHOLD:
            has_resampled = True
            # Count the increments of the parent index at each position, and then accumulate them.
            position = uniforms[group]
            group_parents[:] = 0
            for i in range(particle_count - 1):
                position += particle_count * group_weights[i]
                if position < particle_count:
                    group_parents[int(position)] += 1
            parent = group * particle_count
            for i in range(particle_count):
                parent += group_parents[i]
                group_parents[i] = parent
            group_weights[:] = 1 / particle_count
    return has_resampled


@compile_kernel
def sample_ancestral_paths(
    chains: GuideChains,
    nodes: Array,
    weights: Array,
    parents: Array,
    final_particles: Array,
    candidate_count: int,
    rng: np.random.Generator,
) -> Array:
    """Return the (trial, draw) particle indices of paths that end in `final_particles`.

    A path's predecessor is drawn, with the weights of backward simulation, from about `candidate_count`
    equally spaced particles that include its parent. That Gibbs step keeps the paths from coalescing.
    """
    trial_count, _, particle_count = weights.shape
    paths = np.empty((trial_count, len(final_particles)), np.int64)
    paths[-1] = final_particles
    stride = max(particle_count // candidate_count, 1)
    cumulative = np.empty(particle_count)
    for t in range(trial_count - 2, -1, -1):
        for draw in range(len(final_particles)):
            child = paths[t + 1, draw]
            paths[t, draw] = parent = parents[t + 1, child]
            if candidate_count == 1:
                continue
            group = child // particle_count
            matrices = chains.matrices[group]
            message = chains.backward_messages[group, t]
            sites = chains.sites[t]
            candidates = range(parent % particle_count % stride, particle_count, stride)
            total = 0.0
            for index, i in enumerate(candidates):
                weight = float(weights[t, group, i])
                for k in range(nodes.shape[2]):
                    first_node = chains.node_offsets[k]
                    source = nodes[t, group * particle_count + i, k]
                    row = chains.matrix_offsets[t + 1, k] + source * (chains.node_offsets[k + 1] - first_node)
                    transition = matrices[row + nodes[t + 1, child, k]]
                    weight *= transition * sites[first_node + source] / message[first_node + source]
                    if weight < MIN_PROBABILITY:
                        break
                total += weight
                cumulative[index] = total
            if total > MIN_BACKWARD_WEIGHT:
                selected = np.searchsorted(cumulative[: len(candidates)], total * rng.random())
                paths[t, draw] = group * particle_count + candidates.start + selected * stride
    return paths
