"""The probability that the Wiener process reaches one bound by a time: the integral of `wiener`'s series."""

import math

from trialwise.observations.diffusion.wiener import HALF_PI_SQUARED, SERIES_SWITCH_TIME
from trialwise.observations.kernels import compile_ufunc, log_ndtr

MIN_SPEED = 1e-150  # replaces a drift of 0, at which the probability of the bound is 0 / 0


@compile_ufunc
def log_cdf(rt: float, v: float, a: float, w: float, tau: float) -> float:
    """log P(the bound at the distance w * a is reached by `rt`). v points at that bound."""
    t = rt - tau
    if t <= 0 or a <= 0 or w <= 0 or w >= 1:
        return -math.inf
    speed = max(abs(v), MIN_SPEED)
    total = 0.0  # the probability given that the drift points at the bound
    log_scale = 0.0
    if t >= SERIES_SWITCH_TIME * a * a:
        total = math.expm1(-2 * speed * a * (1 - w)) / math.expm1(-2 * speed * a)
        for k in range(1, 4):
            rate = 0.5 * v * v + k * k * HALF_PI_SQUARED / (a * a)
            coefficient = math.pi * k * math.sin(k * math.pi * w) / (a * a * rate)
            total -= coefficient * math.exp(speed * w * a - rate * t)
    else:
        root = math.sqrt(t)
        log_scale = log_ndtr(speed * root - w * a / root)
        for k in range(-3, 4):
            distance = abs(w + 2 * k) * a
            for signed_speed in (speed, -speed):
                exponent = speed * w * a - signed_speed * distance - log_scale
                term = math.exp(exponent + log_ndtr(signed_speed * root - distance / root))
                total += term if k >= 0 else -term
    return (v - speed) * w * a + log_scale + math.log(max(total, 0.0))
