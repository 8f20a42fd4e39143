"""The integral of a response time's density, for models whose distribution function has no closed form.

The density's support and peak are unknown, and differ between the elements of a batch. A coarse scan of log
decision time finds the peak and the interval that has mass, and a Gauss-Legendre rule covers each side.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays

type LogDensity = Callable[[Arrays, Arrays], Array]

SCAN_NODE_COUNT = 14
SIDE_NODES, SIDE_WEIGHTS = special.roots_sh_legendre(20)
# These exponents move nodes towards the peak if a side spans many orders of magnitude.
RISING_POWER = 0.2
FALLING_POWER = -0.1
EARLY_NODES, EARLY_WEIGHTS = special.roots_sh_legendre(32)
CUTOFF_NATS = 13.0  # below its peak, at which the integrand is neglected
MAX_DECISION_TIME = 1e5  # seconds; stands for an infinite limit
# The scan starts at this fraction of the limit, or of one second if the limit is later.
MIN_TIME_FRACTION = 1e-6
MIN_DECISION_TIME = 1e-9  # seconds
CHUNK_SIZE = 2**18  # densities in one call


def integrate_density(log_density: LogDensity, data: Arrays, parameters: Arrays) -> Array:
    """Return the log integral of the density over "rt", from 0 to `data["rt"]`, which may be infinite.

    The range is split at the parameter "nondecision", if there is one. The density may be positive before it.
    """
    shape = np.broadcast_shapes(*map(np.shape, [*data.values(), *parameters.values()]))
    node_axis = (-1,) + (1,) * len(shape)
    chunk_length = max(CHUNK_SIZE // max(math.prod(shape), 1), 1)

    def evaluate(times: Array) -> Array:
        values = np.empty((len(times), *shape))
        for start in range(0, len(times), chunk_length):
            chunk = slice(start, start + chunk_length)
            values[chunk] = log_density({**data, "rt": times[chunk]}, parameters)
        return values

    origin = np.minimum(parameters.get("nondecision", 0.0), data["rt"])
    limit = np.clip(data["rt"] - origin, MIN_DECISION_TIME, MAX_DECISION_TIME)
    log_start = np.log(np.minimum(limit, 1.0) * MIN_TIME_FRACTION)
    step = (np.log(limit) - log_start) / (SCAN_NODE_COUNT - 1)
    log_times = log_start + step * np.arange(SCAN_NODE_COUNT).reshape(node_axis)
    low, peak, high = _bracket_mass(evaluate(origin + np.exp(log_times)) + log_times)
    terms = []
    for end, power in ((low, RISING_POWER), (high, FALLING_POWER)):
        # The nodes are spaced in (time / peak time)^power, which is 1 at the peak.
        width = -np.expm1(power * step * (end - peak))
        nodes = 1 - width * SIDE_NODES.reshape(node_axis)
        log_times = log_start + step * peak + np.log(nodes) / power
        log_weights = log_times + np.log(width * SIDE_WEIGHTS.reshape(node_axis) / (abs(power) * nodes))
        terms.append(_sum_over_nodes(evaluate(origin + np.exp(log_times)) + log_weights))
    origin = np.maximum(origin, MIN_DECISION_TIME)
    early_times = origin * EARLY_NODES.reshape(node_axis)
    if "nondecision" in parameters and np.isfinite(evaluate(early_times[-1:])).any():
        log_weights = np.log(origin * EARLY_WEIGHTS.reshape(node_axis))
        terms.append(_sum_over_nodes(evaluate(early_times) + log_weights))
    return np.minimum(_sum_over_nodes(np.array(terms)), 0.0)


def _bracket_mass(scan: Array) -> tuple[Array, Array, Array]:
    """Return the scan's node indices that enclose its mass, and the peak's index strictly between them."""
    last = len(scan) - 1
    has_mass = scan >= scan.max(axis=0) - CUTOFF_NATS
    low = np.maximum(has_mass.argmax(axis=0) - 1, 0)
    high = np.minimum(last - has_mass[::-1].argmax(axis=0) + 1, last)
    return low, np.clip(scan.argmax(axis=0), low + 0.5, high - 0.5), high


def _sum_over_nodes(log_terms: Array) -> Array:
    """`special.logsumexp` along the first axis, without its overhead on small arrays."""
    peak = np.maximum(log_terms.max(axis=0), np.finfo(float).min)
    with np.errstate(divide="ignore"):
        return peak + np.log(np.exp(log_terms - peak).sum(axis=0))
