"""Response times that were recorded on a coarse clock, such as a display's frames.

A recorded time then represents an interval of one tick. Scored as a point, it would give unbounded likelihood
to a density that is narrower than a tick.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from trialwise.arrays import Array
from trialwise.data.trials import Trials

# Columns of `Trials.frame`, in seconds. The tick is 0 on trials whose clock is fine.
TICK_COLUMN = "clock_tick"
OFFSET_COLUMN = "clock_offset"

# A tick counts as coarse from this fraction of the median time, which is about the width of the narrowest
# density that default bounds allow. The threshold is clipped to the range below, in seconds.
COARSE_FRACTION = 0.015
COARSE_RANGE = (0.0045, 0.015)
MAX_TICK = 1.05
# The SD of the times about their ticks, in seconds. The minimum is that of rounding to milliseconds.
MIN_JITTER = 0.0003
MAX_JITTER = 0.003
# The mean resultant length of the times' phases: 1 on an exact lattice, and near 0 for continuous times.
MIN_COHERENCE = 0.5
# A harmonic is as coherent as its fundamental, up to this factor of sampling and binning error.
HARMONIC_TOLERANCE = 0.9
# The log likelihood ratio of a lattice against uniform phases. It allows for the search over frequencies.
MIN_LOG_RATIO = 16.0
MIN_DISTINCT_TICKS = 3
HISTOGRAM_BIN = 0.0005  # seconds
# The histogram spans this multiple of the times' range, to which the padding is added in seconds.
OVERSAMPLING_FACTOR = 8
RANGE_PADDING = 0.25
# A recorded time is at least this fraction of a tick above 0.
MIN_TICK_FRACTION = 0.01
MAX_HISTOGRAM_SIZE = 2**20


@dataclass(frozen=True)
class Clock:
    """Recorded times lie at `offset` plus multiples of `tick`, in seconds."""

    tick: float
    offset: float


def detect_clock(times: Array) -> Clock | None:
    """Find the coarse clock on which `times` were recorded, from the periodogram of their histogram.

    Parameters
    ----------
    times
        Finite response times in seconds. They may be shifted, re-rounded to milliseconds or jittered.

    Returns
    -------
    Clock or None
        None if the times are continuous or their clock is fine.
    """
    if len(times) < MIN_DISTINCT_TICKS:
        return None
    low, median, high = np.quantile(times, [0.02, 0.5, 0.98])
    min_tick = float(np.clip(COARSE_FRACTION * median, *COARSE_RANGE))
    # A peak is 1 / (high - low) wide, and the frequency grid must resolve it.
    min_size = int(OVERSAMPLING_FACTOR * (high - low + RANGE_PADDING) / HISTOGRAM_BIN)
    size = min(scipy.fft.next_fast_len(min_size, real=True), MAX_HISTOGRAM_SIZE)
    bins = np.rint(times / HISTOGRAM_BIN % size).astype(np.intp) % size
    frequency_step = 1 / (size * HISTOGRAM_BIN)
    coherence = np.abs(
        scipy.fft.rfft(np.bincount(bins, minlength=size))[: int(1 / (min_tick * frequency_step)) + 2]
    )
    coherence /= len(times)
    inner = coherence[1:-1]
    peaks = 1 + np.flatnonzero((inner > coherence[:-2]) & (inner >= coherence[2:]) & (inner > MIN_COHERENCE))
    peaks = peaks[peaks * frequency_step * MAX_TICK >= 1]
    for peak in peaks[coherence[peaks] >= HARMONIC_TOLERANCE * coherence[peaks].max(initial=0)]:
        clock = _refine_clock(times, peak * frequency_step, frequency_step)
        if _is_significant(times, clock):
            return clock
    return None


def _compute_mean_phasor(times: Array, frequency: float) -> complex:
    return complex(np.exp(2j * np.pi * frequency * times).mean())


def _refine_clock(times: Array, frequency: float, frequency_step: float) -> Clock:
    """The most coherent clock within `frequency_step` of `frequency`, in hertz."""
    times = np.sort(times)  # the sum's rounding must not depend on the order of the trials
    frequency = scipy.optimize.minimize_scalar(
        lambda value: -abs(_compute_mean_phasor(times, value)),
        bounds=(frequency - frequency_step, frequency + frequency_step),
        options={"xatol": 1e-6},
    ).x
    offset = np.angle(_compute_mean_phasor(times, frequency)) / (2 * np.pi * frequency)
    return Clock(round(float(1 / frequency), 7), round(float(offset), 6) + 0.0)  # no negative zero


def _is_significant(times: Array, clock: Clock) -> bool:
    """Whether the times outside the modal tick lie on the lattice too. One repeated value fits any clock."""
    _, index, counts = np.unique(
        np.rint((times - clock.offset) / clock.tick), return_inverse=True, return_counts=True
    )
    if len(counts) < MIN_DISTINCT_TICKS:
        return False
    non_modal_times = times[index != counts.argmax()]
    coherence = min(_compute_mean_phasor(non_modal_times - clock.offset, 1 / clock.tick).real, 1.0)
    if coherence < MIN_COHERENCE:
        return False
    # The SD of a wrapped normal distribution with this coherence, and its divergence from a uniform one.
    jitter = max(clock.tick * math.sqrt(-math.log(coherence) / 2) / math.pi, MIN_JITTER)
    divergence = max(coherence**2, math.log(clock.tick / (jitter * math.sqrt(2 * math.pi * math.e))))
    return jitter <= MAX_JITTER and (len(non_modal_times) - 1) * divergence > MIN_LOG_RATIO


def detect_clock_columns(trials: Trials) -> dict[str, Array]:
    """Return the tick and offset columns of one subject, by file and session; none if no clock is coarse."""
    usable = trials["scored"] & np.isfinite(trials["rt"])
    times = np.asarray(trials["rt"], dtype=float)
    common_clock = detect_clock(times[usable])
    ticks, offsets = np.zeros((2, len(trials)))
    if common_clock:
        ticks[:], offsets[:] = common_clock.tick, common_clock.offset
    keys = [name for name in ("file", "session") if name in trials]
    groups = trials.frame.groupby(keys, dropna=False).indices if keys else {}
    if len(groups) > 1:
        for indices in groups.values():
            if clock := detect_clock(times[indices][usable[indices]]):
                ticks[indices], offsets[indices] = clock.tick, clock.offset
    return {TICK_COLUMN: ticks, OFFSET_COLUMN: offsets} if ticks.any() else {}


def round_times(times: Array, ticks: Array, offsets: Array) -> Array:
    """Round `times` to the nearest positive tick of their clocks. A tick of 0 leaves a time unchanged."""
    divisors = np.where(ticks > 0, ticks, 1.0)
    min_tick_indices = np.floor(-offsets / divisors + MIN_TICK_FRACTION) + 1
    rounded = offsets + ticks * np.maximum(np.rint((times - offsets) / divisors), min_tick_indices)
    return np.where(ticks > 0, rounded, times)
