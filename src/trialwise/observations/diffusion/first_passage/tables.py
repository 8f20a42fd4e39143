"""Densities, probabilities and quantiles at the upper bound, from one table for each distinct parameter row.

A table holds the log density at the time nodes that the row's elements need, as a quintic on each cell. The
probability of an interval is a difference of the table's cumulative sums, taken in the nearer tail. Times are
fractional node indices, called positions.
"""

import math

import numpy as np

from trialwise.arrays import Array
from trialwise.observations.diffusion import variability
from trialwise.observations.diffusion.first_passage.geometry import NODE_COUNT
from trialwise.observations.diffusion.first_passage.interpolation import (
    LAGRANGE_COEFFICIENTS,
    STENCIL_LEAD,
    STENCIL_SIZE,
    compile_inline_kernel,
    compile_kernel,
)
from trialwise.observations.diffusion.first_passage.lattice import (
    LATTICE_SHAPE,
    MAX_STENCIL_POINTS,
    Lattice,
    LatticeArrays,
    interpolate_lattice,
)
from trialwise.observations.diffusion.first_passage.volterra import compute_log_bridge_factor
from trialwise.observations.diffusion.row_groups import index_distinct_rows, link_elements
from trialwise.vector_math import exp, log

# What is computed from an element's two arguments: the log density at a position, the log integral of the
# density or of time times the density between two positions, or the position of a quantile.
DENSITY, MASS, MOMENT, QUANTILE = range(4)
# The parameters of an element, in the geometry's unit of time. BIAS_RANGE requires constant bounds.
PARAMETER_COUNT = 7
THRESHOLD, AMPLITUDE, SHAPE, BIAS, BIAS_RANGE, DRIFT, DRIFT_SD = range(PARAMETER_COUNT)

MIN_POSITION, MAX_POSITION = float(STENCIL_LEAD), NODE_COUNT - STENCIL_LEAD - 2.0
# The density is negligible while the bound is this many variances away and has moved by under this fraction,
# and after this clock / threshold^2.
SUPPORT_VARIANCES, SUPPORT_DISPLACEMENT, SUPPORT_CLOCK = 100.0, 0.25, 8.0
# An interval that lies outside the support is integrated over this many nodes from its nearer end.
TAIL_NODE_COUNT = 20
# Three Gauss-Legendre nodes integrate to 6e-6 where the log density changes by this much.
MAX_PIECE_NATS, MAX_PIECE_COUNT = 1.5, 12
GAUSS_OFFSET = math.sqrt(0.15)
MIN_LINEAR_MASS = 1e-280
NEWTON_STEP_COUNT = 5
MAX_UNSOLVED_POINTS = 16 * MAX_STENCIL_POINTS


@compile_inline_kernel
def _find_node(values: Array, limit: float) -> float:
    """The last position whose increasing `values` are under `limit`."""
    low, high = int(MIN_POSITION), int(MAX_POSITION)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if values[middle] < limit else (low, middle)
    return float(low)


@compile_inline_kernel
def _find_support(lattice: LatticeArrays, row: Array) -> tuple[float, float]:
    """The positions between which the density is not negligible."""
    distance = row[THRESHOLD] * max(1 - row[BIAS] - 0.5 * row[BIAS_RANGE], 0.0)
    max_speed = abs(row[DRIFT]) + 8 * row[DRIFT_SD] + 3 * abs(row[AMPLITUDE]) + row[THRESHOLD]
    start_time = min(distance * distance / SUPPORT_VARIANCES, SUPPORT_DISPLACEMENT * distance / max_speed)
    return _find_node(lattice.times, start_time), _find_node(
        lattice.clocks, SUPPORT_CLOCK * row[THRESHOLD] ** 2
    )


@compile_kernel
def _add_reference(
    lattice: LatticeArrays, quantity: int, row: Array, first_node: int, offsets: Array, values: Array
) -> None:
    """Turn the residuals in `values` into the logarithm of the function that `quantity` reads."""
    times, clocks = lattice.times[first_node:], lattice.clocks[first_node:]
    separations, log_steps = lattice.separations[first_node:], lattice.log_steps[first_node:]
    threshold, amplitude, bias, drift = row[THRESHOLD], row[AMPLITUDE], row[BIAS], row[DRIFT]
    drift_variance, clock_scale = row[DRIFT_SD] ** 2, 1 / (threshold * threshold)
    near, far = max(1 - bias - 0.5 * row[BIAS_RANGE], 0.0), min(1 - bias + 0.5 * row[BIAS_RANGE], 1.0)
    for k in range(len(values)):
        time = times[k]
        if far > near:
            exponent, factor = variability.integrate_over_starts(
                time, drift, row[DRIFT_SD], threshold, near, far
            )
            factor *= time if quantity == MOMENT else 1.0
            values[k] = (
                exponent + log(max(factor, MIN_LINEAR_MASS)) + (0.0 if quantity == DENSITY else log_steps[k])
            )
            continue
        gap = threshold * (0.5 * separations[k] + 0.5 - bias) - amplitude * offsets[k] - drift * time
        precision = 1 / (time * (1 + drift_variance * time))
        scale = threshold * math.sqrt(precision) * (1.0 if quantity == MOMENT else 1 / time)
        values[k] += compute_log_bridge_factor(clocks[k] * clock_scale, 1 - bias)
        values[k] += log(scale) - 0.5 * gap * gap * precision + (0.0 if quantity == DENSITY else log_steps[k])


@compile_inline_kernel
def _evaluate_cell(polynomials: Array, cell: int, fraction: float) -> float:
    total = 0.0
    for power in range(STENCIL_SIZE - 1, -1, -1):
        total = total * fraction + polynomials[np.uint64(cell), power]
    return total


@compile_inline_kernel
def _compute_cell_slope(polynomials: Array, cell: int) -> float:
    return _evaluate_cell(polynomials, cell, 1.0) - polynomials[np.uint64(cell), 0]


@compile_inline_kernel
def _apply_gauss_rule(polynomials: Array, cell: int, middle: float, length: float) -> float:
    centre = exp(_evaluate_cell(polynomials, cell, middle))
    left = exp(_evaluate_cell(polynomials, cell, middle - GAUSS_OFFSET * length))
    right = exp(_evaluate_cell(polynomials, cell, middle + GAUSS_OFFSET * length))
    return length * (8 / 18 * centre + 5 / 18 * (left + right))


@compile_inline_kernel
def _integrate_cell(polynomials: Array, cell: int, low: float, high: float) -> float:
    """The integral between two fractions of `cell`. A steep cell is cut into pieces, from its higher end."""
    slope, remaining = _compute_cell_slope(polynomials, cell), high - low
    max_length = MAX_PIECE_NATS / max(abs(slope), MAX_PIECE_NATS)
    total = 0.0
    for _ in range(MAX_PIECE_COUNT):
        length = min(remaining, max_length)
        remaining -= length
        middle = low + remaining + 0.5 * length if slope > 0 else high - remaining - 0.5 * length
        total += _apply_gauss_rule(polynomials, cell, middle, length)
        if remaining <= 0:
            break
    return total


@compile_inline_kernel
def _compute_log_mass(polynomials: Array, below: Array, above: Array, low: float, high: float) -> float:
    """The log integral between two positions. `below` and `above` are the sums on either side of a node."""
    first, last = int(low), int(high)
    mass = _integrate_cell(polynomials, first, low - first, min(high - first, 1.0))
    if last > first:
        mass += _integrate_cell(polynomials, last, 0.0, high - last)
        is_lower_tail = below[first + 1] < above[last]
        mass += below[last] - below[first + 1] if is_lower_tail else above[first + 1] - above[last]
    if mass > MIN_LINEAR_MASS:
        return log(mass)
    # So far in a tail, the integrand is an exponential from the higher end.
    low_value = _evaluate_cell(polynomials, first, low - first)
    high_value = _evaluate_cell(polynomials, last, high - last)
    slope = abs(_compute_cell_slope(polynomials, first if low_value > high_value else last))
    return max(low_value, high_value) + math.log(max(-math.expm1(-slope * (high - low)) / slope, 1e-300))


@compile_kernel
def _find_quantile(polynomials: Array, below: Array, first: int, last: int, probability: float) -> float:
    """The position below which the cells from `first` to `last` have this fraction of their mass."""
    target, end = probability * below[last + 1], last + 1
    while end - first > 1:
        middle = (first + end) // 2
        first, end = (middle, end) if below[middle] <= target else (first, middle)
    fraction = 0.5
    for _ in range(NEWTON_STEP_COUNT):
        excess = below[first] + _integrate_cell(polynomials, first, 0.0, fraction) - target
        density = max(exp(_evaluate_cell(polynomials, first, fraction)), MIN_LINEAR_MASS)
        fraction = min(max(fraction - excess / density, 0.0), 1.0)
    return first + fraction


@compile_inline_kernel
def _clip_interval(
    quantity: int, low: float, high: float, support: tuple[float, float]
) -> tuple[float, float]:
    """The positions between which an element with the arguments `low` and `high` reads the table."""
    if quantity == QUANTILE:
        return support
    low, high = min(max(low, MIN_POSITION), MAX_POSITION), min(max(high, MIN_POSITION), MAX_POSITION)
    if quantity == DENSITY:
        return low, low
    low = max(low, min(support[0], high - TAIL_NODE_COUNT))
    return low, min(high, max(support[1], low + TAIL_NODE_COUNT))


@compile_kernel
def _evaluate_groups(
    lattice: LatticeArrays,
    quantity: int,
    parameters: Array,
    arguments: Array,
    firsts: Array,
    successors: Array,
    out: Array,
) -> Array:
    """Fill `out` for the groups whose lattice points are solved, and set their `firsts` to -1.

    Return the flat indices of some unsolved lattice points; none if no group needs any.
    """
    row, weights = np.empty(len(parameters)), np.empty((len(LATTICE_SHAPE), STENCIL_SIZE))
    offsets, values = np.empty(NODE_COUNT), np.empty(NODE_COUNT)
    below, above = np.empty(NODE_COUNT), np.empty(NODE_COUNT)
    polynomials = np.empty((NODE_COUNT, STENCIL_SIZE))
    unsolved, unsolved_count = np.empty(MAX_UNSOLVED_POINTS, np.int64), 0
    for group in range(len(firsts)):
        if firsts[group] < 0:
            continue
        total = 0.0
        for k in range(len(row)):
            row[k] = parameters[k, firsts[group]]
            total += row[k]
        if not (math.isfinite(total) and row[THRESHOLD] > 0 and 0 < row[BIAS] < 1):
            continue
        support = (0.0, 0.0) if quantity == DENSITY else _find_support(lattice, row)
        first, last, element = NODE_COUNT, 0, firsts[group]
        while element >= 0:
            if not math.isnan(arguments[0, element]):
                low, high = _clip_interval(quantity, arguments[0, element], arguments[1, element], support)
                first, last = min(first, int(low)), max(last, int(high))
            element = successors[element]
        if first > last:
            continue
        start, end = first - STENCIL_LEAD, last + STENCIL_LEAD + 2
        new_count = interpolate_lattice(
            lattice,
            row[THRESHOLD],
            row[AMPLITUDE],
            row[SHAPE],
            row[BIAS],
            start,
            weights,
            offsets[start:end],
            values[start:end],
            unsolved[unsolved_count:],
        )
        if new_count:
            unsolved_count += new_count
            if unsolved_count + MAX_STENCIL_POINTS > len(unsolved):
                break
            continue
        _add_reference(lattice, quantity, row, start, offsets[start:end], values[start:end])
        _fill_polynomials(values[start:end], polynomials[first : last + 1])
        if quantity != DENSITY:
            _fill_cumulative_sums(polynomials, first, last, below, above)
        element, firsts[group] = firsts[group], -1
        while element >= 0:
            if not math.isnan(arguments[0, element]):
                low, high = _clip_interval(quantity, arguments[0, element], arguments[1, element], support)
                if quantity == DENSITY:
                    out[element] = _evaluate_cell(polynomials, int(low), low - int(low))
                elif quantity == QUANTILE:
                    out[element] = _find_quantile(polynomials, below, first, last, arguments[0, element])
                else:
                    out[element] = _compute_log_mass(polynomials, below, above, low, high)
            element = successors[element]
    return unsolved[:unsolved_count]


@compile_kernel
def _fill_polynomials(values: Array, polynomials: Array) -> None:
    for cell in range(len(polynomials)):
        for power in range(STENCIL_SIZE):
            coefficient = 0.0
            for node in range(STENCIL_SIZE):
                coefficient += LAGRANGE_COEFFICIENTS[power, node] * values[cell + node]
            polynomials[cell, power] = coefficient


@compile_kernel
def _fill_cumulative_sums(polynomials: Array, first: int, last: int, below: Array, above: Array) -> None:
    below[first] = above[last + 1] = 0.0
    for cell in range(first, last + 1):
        above[cell] = _integrate_cell(polynomials, cell, 0.0, 1.0)
        below[cell + 1] = below[cell] + above[cell]
    for cell in range(last, first - 1, -1):
        above[cell] += above[cell + 1]


def evaluate_tables(lattice: Lattice, quantity: int, parameters: Array, arguments: Array) -> Array:
    """Compute `quantity` for each element, and solve the lattice points that this needs.

    `parameters` is (parameter, element) and `arguments` is (2, element). The result is -inf where the first
    argument is NaN, or the parameters describe no process.
    """
    out = np.full(parameters.shape[1], -np.inf)
    first_elements, row_indices = index_distinct_rows(parameters)
    groups = link_elements(row_indices, len(first_elements))
    with lattice.lock:
        while len(
            unsolved := _evaluate_groups(lattice.arrays, quantity, parameters, arguments, *groups, out)
        ):
            lattice.solve_points(unsolved)
    return out
