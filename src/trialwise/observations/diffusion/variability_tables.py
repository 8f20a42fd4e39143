"""The density of `variability`, from one table for each distinct parameter row and response.

Averaging over the non-decision time gives a difference of the distribution function F of the decision time.
With S the probability of the same response at a later time, a table holds G = log(F / S) against log time.
G is smooth, and keeps the relative accuracy of both tails: with the logistic function s,

    F(latest) - F(earliest) = (F + S) s(G(latest)) s(-G(earliest)) (1 - exp(G(earliest) - G(latest))).

Within a table the threshold is the unit of evidence, and its square the unit of time. The two quadratures,
over starts and over cells, are relative to their peaks, so their integrands need only single precision.
"""

import math

import numpy as np

from trialwise.arrays import Array
from trialwise.observations.diffusion import variability
from trialwise.observations.diffusion.first_passage.interpolation import (
    LAGRANGE_COEFFICIENTS,
    STENCIL_LEAD,
    STENCIL_SIZE,
    compile_inline_kernel,
    compile_kernel,
)
from trialwise.observations.diffusion.first_passage.process import MAX_DECISION_TIME, MIN_RELATIVE_RANGE
from trialwise.observations.diffusion.row_groups import index_distinct_rows, link_elements, stack_arrays
from trialwise.observations.diffusion.wiener import HALF_PI_SQUARED, SERIES_SWITCH_TIME
from trialwise.observations.kernels import LEGENDRE_NODES, LEGENDRE_WEIGHTS, MAX_LEGENDRE_ORDER
from trialwise.single_precision import FLUSH_DENORMALS, exp, log, preserve_precision, swap_float_mode

# The elements whose direct integrals cost as much as a table, with and without a non-decision range.
MIN_TABLE_USAGE, MIN_TABLE_USAGE_WITHOUT_RANGE = 3, 50
# The spacing of the nodes in log time: at most this, and at most this multiple of the SD of log time.
MAX_SPACING, MAX_SPACING_IN_SDS = 0.2, 0.6
MAX_CELL_COUNT = 1024  # the spacing is widened beyond this, which only impossible parameters need
MIN_SCALED_TIME = 1e-9  # before it, the density may be 0, since its series could overflow a float32
TAIL_NATS = 13.0  # by which a table's ends lie below the mass of its first and its last element
# Starts nearer to the bound than this fraction of the typical distance add a negligible mass.
MIN_RELATIVE_DISTANCE = 1e-5
# A cell is integrated by a rule of this order, over at most this many nats from its higher end.
CELL_ORDER, MAX_CELL_NATS = 8, 15.0
MIN_FACTOR = 1e-300
VECTOR_LENGTH = 8

# G is interpolated from its values and slopes at the nodes -1 to 2 of a cell from 0 to 1.
HERMITE_NODES = np.arange(-1.0, 3.0)
HERMITE_SIZE = 2 * len(HERMITE_NODES)
_POWERS = np.polynomial.polynomial.polyvander(HERMITE_NODES, HERMITE_SIZE - 1)
_POWER_SLOPES = np.roll(_POWERS, 1, axis=1) * np.arange(HERMITE_SIZE)
HERMITE_COEFFICIENTS = np.linalg.inv(np.vstack([_POWERS, _POWER_SLOPES]))
# Nodes before the first cell of G: one for its stencil, one to start F from 0, and the density's stencil.
LEADING_NODE_COUNT = 2 + STENCIL_LEAD
PADDING_NODE_COUNT = 2 * LEADING_NODE_COUNT + 1
MAX_NODE_COUNT = MAX_CELL_COUNT + 2 + PADDING_NODE_COUNT


@compile_inline_kernel
def _find_start_time(time: float, v: float, eta: float, near: float, far: float) -> float:
    """A time by which F is `TAIL_NATS` below its value at `time`, from the normal factor of the density."""
    x = max(near, MIN_RELATIVE_DISTANCE * min(math.sqrt(time), far / (1 + abs(v))))
    time = min(time, x * x / (1 + abs(v) * x))
    nats = TAIL_NATS + 0.5 * (x - v * time) ** 2 / (time * (1 + eta * eta * time))
    return x * x / (x * v + nats + math.sqrt(max(nats * (nats + 2 * x * (v + eta * eta * x)), 0.0)))


@compile_inline_kernel
def _scale_by_integrand(v: float, eta: float, first: int, stop: int, is_early: bool, points: Array) -> None:
    """Multiply the weights of the (time, distance, log peak, weight) `points` from `first` to `stop`."""
    for offset in range(stop - first):
        point = np.uintp(first + offset)
        points[3, point] *= float(
            variability.compute_start_integrand(
                preserve_precision(points[0, point]),
                preserve_precision(points.dtype.type(v)),
                preserve_precision(points.dtype.type(eta)),
                1.0,
                preserve_precision(points[1, point]),
                preserve_precision(points[2, point]),
                is_early,
            )
        )


@compile_kernel
def _fill_log_densities(
    row: tuple[float, float, float, float],
    origin: float,
    spacing: float,
    points: Array,
    scratch: Array,
    out: Array,
) -> None:
    """The log density per cell at the nodes from the log time `origin` on, for (v, eta, near, far)."""
    v, eta, near, far = row
    times, lows, widths, orders, factors = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for node in range(len(out)):
        time = times[node] = exp(origin + node * spacing)
        lows[node], widths[node], orders[node], out[node], scale = variability.locate_starts(
            time, v, eta, 1.0, near, far
        )
        factors[node] = scale * time * spacing
    # The rules over starts have different orders, so their points are listed for one loop per series.
    count = early_count = 0
    for node in range(len(out)):
        order = np.uintp(orders[node])
        for i in range(order):
            point = np.uintp(count + i)
            points[0, point], points[1, point] = (
                times[node],
                lows[node] + widths[node] * LEGENDRE_NODES[order, i],
            )
            points[2, point], points[3, point] = out[node], LEGENDRE_WEIGHTS[order, i]
        count += int(orders[node])
        early_count = count if times[node] < SERIES_SWITCH_TIME else early_count
    _scale_by_integrand(v, eta, 0, early_count, True, points)
    _scale_by_integrand(v, eta, early_count, count, False, points)
    count = 0
    for node in range(len(out)):
        total = 0.0
        for i in range(int(orders[node])):
            total += points[3, np.uintp(count + i)]
        factors[node], count = max(factors[node] * total, MIN_FACTOR), count + int(orders[node])
    for node in range(len(out)):
        out[node] += log(factors[node])


@compile_kernel
def _fill_log_cell_masses(log_densities: Array, cells: Array, out: Array) -> None:
    """The log integral over each cell of the quintic through the six nearest `log_densities`."""
    lengths, sums = cells[STENCIL_SIZE], cells[STENCIL_SIZE + 1]
    for cell in range(len(out)):
        left, right = log_densities[cell + STENCIL_LEAD], log_densities[cell + STENCIL_LEAD + 1]
        out[cell], lengths[cell] = max(left, right), MAX_CELL_NATS / max(abs(right - left), MAX_CELL_NATS)
        # A rising cell is mirrored, so that each polynomial starts at its higher end.
        for power in range(STENCIL_SIZE):
            coefficient = 0.0
            for node in range(STENCIL_SIZE):
                value, mirrored = log_densities[cell + node], log_densities[cell + (STENCIL_SIZE - 1 - node)]
                coefficient += LAGRANGE_COEFFICIENTS[power, node] * (
                    (mirrored if right > left else value) - out[cell]
                )
            cells[power, cell] = coefficient
    # Whole vectors cost less than a remainder, and their surplus is not read.
    padded_count = VECTOR_LENGTH * ((len(out) + VECTOR_LENGTH - 1) // VECTOR_LENGTH)
    for cell in range(padded_count):
        sums[cell] = 0.0
    for i in range(CELL_ORDER):
        for cell in range(padded_count):
            fraction = preserve_precision(lengths[cell]) * LEGENDRE_NODES[CELL_ORDER, i]
            exponent = preserve_precision(cells[STENCIL_SIZE - 1, cell])
            for power in range(STENCIL_SIZE - 2, -1, -1):
                exponent = exponent * fraction + cells[power, cell]
            ratio = exp(exponent if exponent < MAX_CELL_NATS else MAX_CELL_NATS)
            sums[cell] += float(LEGENDRE_WEIGHTS[CELL_ORDER, i] * ratio)
    for cell in range(len(out)):
        out[cell] += log(max(np.float64(sums[cell]) * lengths[cell], MIN_FACTOR))


@compile_inline_kernel
def _accumulate_log_masses(log_masses: Array, is_reversed: bool, sums: Array, out: Array) -> None:
    """The logarithms of the cumulative sums of the masses, from the last one if `is_reversed`."""
    peak, total = -math.inf, 0.0
    for count in range(len(log_masses)):
        index = np.uintp(len(log_masses) - 1 - count if is_reversed else count)
        ratio = exp(-abs(log_masses[index] - peak))
        total = total * ratio + 1 if log_masses[index] > peak else total + ratio
        peak = max(peak, log_masses[index])
        out[index], sums[index] = peak, total
    for cell in range(len(log_masses)):
        out[cell] += log(sums[cell])


@compile_kernel
def _fill_table(log_densities: Array, cells: Array, scratch: Array, polynomials: Array) -> float:
    """Write the (power, cell) coefficients of G, and return log(F + S)."""
    cell_count = len(log_densities) - STENCIL_SIZE + 1
    log_masses = scratch[-1, :cell_count]
    _fill_log_cell_masses(log_densities, cells, log_masses)
    below, above, values, slopes = scratch[0], scratch[1], scratch[2], scratch[3]
    _accumulate_log_masses(log_masses, False, values, below)
    _accumulate_log_masses(log_masses, True, values, above)
    for node in range(cell_count - 1):
        log_density = log_densities[node + STENCIL_LEAD + 1]
        values[node] = below[node] - above[node + 1]
        slopes[node] = exp(log_density - below[node]) + exp(log_density - above[node + 1])
    for power in range(HERMITE_SIZE):
        for cell in range(cell_count - HERMITE_SIZE // 2):
            coefficient = 0.0
            for node in range(HERMITE_SIZE // 2):
                coefficient += HERMITE_COEFFICIENTS[power, node] * values[cell + node]
                coefficient += HERMITE_COEFFICIENTS[power, HERMITE_SIZE // 2 + node] * slopes[cell + node]
            polynomials[power, cell] = coefficient
    return above[0]


@compile_inline_kernel
def _evaluate_table(polynomials: Array, position: float) -> float:
    if not position >= 0:
        return -math.inf
    cell = int(position)
    fraction, total = position - cell, 0.0
    for power in range(HERMITE_SIZE - 1, -1, -1):
        total = total * fraction + polynomials[power, np.uintp(cell)]
    return total


@compile_kernel
def _fill_log_density(
    rows: Array, firsts: Array, successors: Array, latest: Array, widths: Array, out: Array
) -> None:
    """Fill `out`, and overwrite `widths`. Group 2 n + response has the parameters in column n of `rows`."""
    previous_float_mode = swap_float_mode(-1, FLUSH_DENORMALS)
    # The log times of each element's interval, which its table replaces by G.
    lows, highs = np.empty(len(out)), np.empty(len(out))
    for element in range(len(out)):
        time = latest[element]
        widths[element] = max(widths[element], MIN_RELATIVE_RANGE * time)
        lows[element] = log(time - widths[element]) if time > widths[element] else -math.inf
        highs[element], out[element] = log(time) if time > 0 else -math.inf, -math.inf
    log_densities, polynomials = np.empty(MAX_NODE_COUNT), np.empty((HERMITE_SIZE, MAX_NODE_COUNT))
    points = np.empty((4, MAX_NODE_COUNT * MAX_LEGENDRE_ORDER + 1), np.float32)
    cells = np.empty((STENCIL_SIZE + 2, MAX_NODE_COUNT + VECTOR_LENGTH), np.float32)
    scratch = np.empty((5, MAX_NODE_COUNT))
    for group in range(len(firsts)):
        column, side = group // 2, 2 * (group % 2) - 1
        a, distance = rows[1, column], 0.5 - side * (rows[2, column] - 0.5)
        v, eta = side * rows[0, column] * a, rows[3, column] * a
        near, far = max(distance - 0.5 * rows[4, column], 0.0), min(distance + 0.5 * rows[4, column], 1.0)
        min_time, max_time, element = math.inf, 0.0, firsts[group]
        while element >= 0:
            time, element = latest[np.uintp(element)], successors[np.uintp(element)]
            min_time, max_time = min(min_time, time if time > 0 else math.inf), max(max_time, time)
        if not (max_time > 0 and a > 0 and far > 0 and near < 1 and math.isfinite(v + eta + near + far)):
            continue
        start = math.log(_find_start_time(max(min_time / (a * a), MIN_SCALED_TIME), v, eta, near, far))
        end = math.log(max_time / (a * a) + TAIL_NATS / HALF_PI_SQUARED)
        if not math.isfinite(end - start):
            continue
        spacing = 1 / math.sqrt(1 / MAX_SPACING**2 + abs(v) * far / MAX_SPACING_IN_SDS**2)
        spacing = max(spacing, (end - start) / MAX_CELL_COUNT)
        # Nodes lie at multiples of the spacing, so that other elements barely affect an element's result.
        first_cell = math.floor(start / spacing)
        node_count = math.floor(end / spacing) + 1 - first_cell + PADDING_NODE_COUNT
        origin = (first_cell - LEADING_NODE_COUNT) * spacing
        _fill_log_densities((v, eta, near, far), origin, spacing, points, scratch, log_densities[:node_count])
        log_total = _fill_table(log_densities[:node_count], cells, scratch, polynomials)
        origin, scale, element = first_cell * spacing + 2 * math.log(a), 1 / spacing, firsts[group]
        while element >= 0:
            index = np.uintp(element)
            lows[index] = _evaluate_table(polynomials, (lows[index] - origin) * scale)
            highs[index] = _evaluate_table(polynomials, (highs[index] - origin) * scale)
            out[index], element = log_total if highs[index] > -math.inf else -math.inf, successors[index]
    for element in range(len(out)):
        low, high = lows[element], highs[element]
        factor = (1 - exp(low - high)) / ((1 + exp(-abs(low))) * (1 + exp(-abs(high))) * widths[element])
        value = (high if high < 0 else 0.0) - (low if low > 0 else 0.0)
        value += log(factor if factor > MIN_FACTOR else MIN_FACTOR)
        out[element] += 0.0 if out[element] == -math.inf else value
    swap_float_mode(0, previous_float_mode)


def log_density(
    rt: Array, response: Array, v: Array, a: Array, bias: Array, tau: Array, *spreads: Array
) -> Array:
    """The log density of `response` at `rt`, with v towards the upper bound.

    `spreads` are eta and the widths of the bias and non-decision time. If few elements share their
    parameters, each is integrated directly.
    """
    eta, bias_range, tau_range = spreads
    columns = stack_arrays(v, a, bias, eta, bias_range)
    first_elements, row_indices = index_distinct_rows(columns.reshape(len(columns), -1))
    out = np.empty(np.broadcast(rt, response, columns[0], tau, tau_range).shape)
    min_usage = MIN_TABLE_USAGE if np.any(tau_range) else MIN_TABLE_USAGE_WITHOUT_RANGE
    if out.size < min_usage * len(first_elements):
        side = 2.0 * response - 1
        return variability.log_density(rt, side * v, a, response - side * bias, tau, *spreads)
    group_indices = np.empty(out.shape, np.int32)
    np.add(2 * row_indices.reshape(columns.shape[1:]), np.equal(response, 1), out=group_indices)
    groups = link_elements(group_indices.reshape(-1), 2 * len(first_elements))
    latest, widths = np.empty(out.shape), np.empty(out.shape)
    np.subtract(np.minimum(rt, MAX_DECISION_TIME), np.maximum(tau - 0.5 * tau_range, 0.0), out=latest)
    widths[...] = np.minimum(tau_range, tau + 0.5 * tau_range)
    rows = columns.reshape(len(columns), -1).take(first_elements, axis=1)
    _fill_log_density(rows, *groups, latest.reshape(-1), widths.reshape(-1), out.reshape(-1))
    return out
