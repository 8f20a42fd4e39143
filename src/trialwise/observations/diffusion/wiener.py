"""The first-passage time of Brownian motion with drift v and noise 1 from the interval (0, a).

With w a the distance from the start to the bound that is reached, and v counted towards that bound, the
density of the time t is (Navarro and Fuss, 2009)

    f(t) = exp(v w a - v^2 t / 2) g(t / a^2, w) / a^2
    g(u, w) = (2 pi u^3)^(-1/2) sum_k (w + 2k) exp(-(w + 2k)^2 / (2u)),   k = ..., -1, 0, 1, ...
            = pi sum_k k sin(k pi w) exp(-k^2 pi^2 u / 2),                k = 1, 2, ...

The first series is used below u = 1/2 and the second above. Each has its leading exponential factored out, so
that nothing underflows, and stops where the next term is below rounding error.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from trialwise.arrays import Array
from trialwise.observations.kernels import compile_inline_kernel, compile_ufunc, log_normal_mass, map_blocks
from trialwise.single_precision import FLUSH_DENORMALS, exp, log, preserve_precision, swap_float_mode
from trialwise.vector_math import sin_pi

SERIES_SWITCH_TIME = 0.5
HALF_PI_SQUARED = 0.5 * math.pi**2
NEGLIGIBLE_NATS = 40.0  # a term this many nats below the first is lost in rounding
MIN_SERIES_FACTOR = 1e-300


@compile_inline_kernel
def compute_driftless_density(t: float, a: float, w: float) -> tuple[float, float]:
    """g(t / a^2, w) / a^2 as (exponent, factor), which stand for exp(exponent) * factor."""
    return sum_driftless_series(t, a, w, t < SERIES_SWITCH_TIME * (a * a))


@compile_inline_kernel
def sum_driftless_series(t: float, a: float, w: float, is_early: bool) -> tuple[float, float]:
    """`compute_driftless_density` by the first series if `is_early`, and otherwise by the second."""
    a_squared = a * a
    # Unless `is_early` is a constant, a vectorised loop evaluates both series. So they share one division
    # and one exponential.
    rate = 1 / (t if is_early else a_squared)
    inverse = a_squared * rate
    decay = HALF_PI_SQUARED * t * rate
    leading = 2 * (1 - w) * inverse if is_early else decay
    p = exp(-leading) if leading < NEGLIGIBLE_NATS else 0.0
    if is_early:
        # Every other term is a product of powers of those for k = -1 and k = 1.
        if w == 0.5:
            q = p * p * p
        else:
            q = exp(-2 * (1 + w) * inverse) if (1 + w) * inverse < NEGLIGIBLE_NATS / 2 else 0.0
        r = p * q
        second = (w - 4) * p * p + (w + 4) * q * q
        series = w + (w - 2) * p + (w + 2) * q + r * (second + (w - 6) * r * r * p * p * p)
        return -0.5 * w * w * inverse, series * a * rate * math.sqrt(rate * (0.5 / math.pi))
    p8 = ((p * p) * (p * p)) ** 2
    if w == 0.5:
        series = 1 - 3 * p8
    else:
        twice_cosine = 2 * sin_pi(0.5 - w)
        series = 1 + 2 * twice_cosine * p * p * p + 3 * (twice_cosine * twice_cosine - 1) * p8
        series *= sin_pi(w if w < 0.5 else 1 - w)
    return -decay, math.pi * series * rate


@compile_inline_kernel
def _compute_density(t: float, v: float, a: float, w: float) -> tuple[float, float]:
    """f(t) as (exponent, factor), with v counted towards the bound that was reached."""
    t, v, a = preserve_precision(t), preserve_precision(v), preserve_precision(a)
    exponent, factor = compute_driftless_density(t, a, w)
    is_impossible = (t <= 0) | (a <= 0) | (w <= 0) | (w >= 1) | (factor < MIN_SERIES_FACTOR)
    exponent = -math.inf if is_impossible else exponent + v * (w * a - 0.5 * v * t)
    return exponent, factor


@compile_inline_kernel
def _fill_log_density(
    rt: Array, drift_sign: Array, v: Array, a: Array, w: Array, tau: Array, out: Array
) -> None:
    previous_float_mode = swap_float_mode(-1, FLUSH_DENORMALS)
    is_midway, factors = True, np.empty(len(out), out.dtype)
    for k in range(len(out)):
        is_midway &= w[k] == 0.5
    # A constant start lets the compiler drop an exponential and two sines.
    if is_midway:
        for k in range(len(out)):
            exponent, factor = _compute_density(rt[k] - tau[k], drift_sign[k] * v[k], a[k], 0.5)
            out[k], factors[k] = float(exponent), float(factor)
    else:
        for k in range(len(out)):
            distance = preserve_precision(w[k])
            exponent, factor = _compute_density(rt[k] - tau[k], drift_sign[k] * v[k], a[k], distance)
            out[k], factors[k] = float(exponent), float(factor)
    # The processor overlaps the iterations of short loops, so the logarithm has its own.
    for k in range(len(out)):
        log_factor = float(log(preserve_precision(factors[k])))
        out[k] += out.dtype.type(0) if out[k] == -math.inf else log_factor
    swap_float_mode(0, previous_float_mode)


def log_density(
    rt: ArrayLike,
    drift_sign: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    w: ArrayLike,
    tau: ArrayLike,
    dtype: type = np.float64,
) -> Array:
    """log f(rt - tau). `drift_sign` is +1 if v points at the bound that was reached, and -1 if away."""
    return map_blocks(_fill_log_density, rt, drift_sign, v, a, w, tau, dtype=dtype)


@compile_inline_kernel
def compute_decision_log_survival(t: float, v: float, a: float, bias: float) -> float:
    """log P(no bound is reached by time t), from a start at bias * a.

    For large t, this is the second series integrated term by term. For small t, it is the mass between the
    bounds of a normal density and its reflections in them.
    """
    if t <= 0:
        return 0.0
    if a <= 0 or bias <= 0 or bias >= 1:
        return -math.inf
    if v < 0:
        v, bias = -v, 1 - bias
    a_squared = a * a
    w = 1 - bias
    total = 0.0
    if t >= SERIES_SWITCH_TIME * a_squared:
        min_decay_rate = HALF_PI_SQUARED / a_squared
        lower_weight = math.exp(-v * a)  # relative to the upper bound's
        for k in range(1, 4):
            decay = (k * k - 1) * min_decay_rate * t
            if decay < NEGLIGIBLE_NATS:
                coefficient = math.sin(k * math.pi * w) * (1 - lower_weight if k == 2 else 1 + lower_weight)
                total += k * coefficient * math.exp(-decay) / (0.5 * v * v + k * k * min_decay_rate)
        return v * w * a - (0.5 * v * v + min_decay_rate) * t + math.log(math.pi * total / a_squared)
    start = bias * a
    scale = 1 / math.sqrt(t)
    log_direct_mass = log_normal_mass((-start - v * t) * scale, (a - start - v * t) * scale)
    for k in range(-3, 4):
        for sign in (1.0, -1.0):
            image = sign * start + 2 * k * a
            nearest = a if image > start else 0.0
            if image != start and (image - nearest) ** 2 - (start - nearest) ** 2 < 2 * NEGLIGIBLE_NATS * t:
                mass = log_normal_mass((-image - v * t) * scale, (a - image - v * t) * scale)
                total += sign * math.exp(v * (image - start) + mass - log_direct_mass)
    return log_direct_mass + math.log1p(max(total, -1.0))


@compile_ufunc
def log_survival(deadline: float, v: float, a: float, bias: float, tau: float) -> float:
    """log P(rt > deadline), with the non-decision time `tau`."""
    return compute_decision_log_survival(deadline - tau, v, a, bias)


@compile_inline_kernel
def _sample_exit_time(z: float, rng: np.random.Generator) -> float:
    """The time to leave (-1, 1) from 0, with a drift of size z.

    The proposal is the inverse Gaussian time x to reach the bound ahead, drawn as its reciprocal so that
    z = 0 is no special case. By Jacobi's identity the first series is that density times prod_n (1 - p^n)^3,
    with p = exp(-4 / x), and this product is the acceptance probability, at least 1/2 on average.
    """
    while True:
        half_chi_square = 0.5 * rng.standard_normal() ** 2
        rate = z + half_chi_square + math.sqrt(half_chi_square * (2 * z + half_chi_square))
        if rng.random() * (rate + z) > rate:
            rate = z * z / rate
        p = math.exp(-4 * rate)
        uniform = rng.random()
        power = p
        product = 1.0
        while product > uniform:
            if product * (1 - p - 3 * power) >= uniform * (1 - p):  # a lower bound on the full product
                return 1 / rate
            product *= (1 - power) ** 3
            power *= p


@compile_inline_kernel
def _sample_first_passages(
    v: Array, a: Array, bias: Array, rng: np.random.Generator, time: Array, response: Array
) -> None:
    """Repeatedly sample the exit from the widest symmetric interval around the position, up to a bound."""
    for i in range(v.size):
        if not math.isfinite(v[i] * a[i] * bias[i]):
            time[i] = response[i] = math.nan
            continue
        below, above = bias[i] * a[i], (1 - bias[i]) * a[i]
        elapsed = 0.0
        while below > 0 and above > 0:
            radius = min(below, above)
            elapsed += radius * radius * _sample_exit_time(abs(v[i]) * radius, rng)
            step = radius if rng.random() * (1 + math.exp(-2 * v[i] * radius)) < 1 else -radius
            below += step
            above -= step
        time[i] = elapsed
        response[i] = 1.0 if below > 0 else 0.0


def sample(rng: np.random.Generator, v: Array, a: Array, bias: Array, tau: Array) -> dict[str, Array]:
    """Draw "response" and "rt" exactly; NaN where a parameter is NaN."""
    shape = np.broadcast(v, a, bias, tau).shape
    time, response = np.empty(shape), np.empty(shape)
    v, a, bias = (np.broadcast_to(np.asarray(x, dtype=float), shape).flatten() for x in (v, a, bias))
    _sample_first_passages(v, a, bias, rng, time.reshape(-1), response.reshape(-1))
    time += tau
    return {"response": response, "rt": time}
