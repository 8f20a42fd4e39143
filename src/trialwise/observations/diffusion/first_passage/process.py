"""The distribution of responses and response times of a diffusion process with a given `Geometry`."""

from dataclasses import dataclass

import numpy as np
import scipy

from trialwise.arrays import Array, Arrays
from trialwise.observations.diffusion.first_passage import tables
from trialwise.observations.diffusion.first_passage.geometry import NODE_COUNT, Geometry
from trialwise.observations.diffusion.first_passage.lattice import Lattice, get_lattice
from trialwise.observations.diffusion.row_groups import stack_arrays

# A narrower range of non-decision times, relative to the decision time, would be lost in rounding.
MIN_RELATIVE_RANGE = 1e-7
MAX_DECISION_TIME = 1e9  # seconds; it stands for an infinite time
# In seconds. Rates and times of 0 have their limits at these units of time.
MIN_TIME_UNIT, MAX_TIME_UNIT = 1e-9, 1e9


@dataclass(frozen=True)
class Process:
    """A batch of processes with noise 1. All arrays broadcast, and times are in seconds.

    Attributes
    ----------
    geometry_type
        The time course of the bounds and of the mean path.
    parameters
        "threshold" and "nondecision", and optionally "bias", "drift_sd" and "nondecision_range", as in
        `Diffusion`. With constant bounds, also "bias_range".
    time_unit
        The geometry's unit of time.
    drift, amplitude
        The mean path towards the upper bound is drift * t + amplitude * offset(t / time_unit, shape).
    shape
        The geometry's own parameter, if it has one.
    """

    geometry_type: type[Geometry]
    parameters: Arrays
    time_unit: Array
    drift: Array
    amplitude: Array | float = 0.0
    shape: Array | float = 1.0

    def log_density(self, rt: Array, response: Array) -> Array:
        """Return the log density of `response` (1 for the upper bound, or 0) at `rt`."""
        earliest, latest = self._compute_decision_times(rt)
        if self._has_nondecision_range():
            return self._integrate(tables.MASS, response, earliest, latest) - np.log(
                self._get_width(earliest, latest)
            )
        position = self._locate_times(latest)
        is_possible = np.isfinite(position) | (position > 0) & np.isinf(self.geometry_type.end_time)
        log_density = self._evaluate(tables.DENSITY, response, np.where(is_possible, position, np.nan), 0.0)
        return log_density - np.log(self._get_time_unit())

    def log_cdf(self, rt: Array, response: Array) -> Array:
        """Return the log probability of `response` by the time `rt`."""
        earliest, latest = self._compute_decision_times(rt)
        log_mass = self._integrate(tables.MASS, response, 0.0, earliest)
        if self._has_nondecision_range():
            log_mass = np.logaddexp(log_mass, self._split_range(response, earliest, latest)[0])
        return np.minimum(log_mass, 0.0)

    def log_survival(self, deadline: Array | float) -> Array:
        """Return the log probability of a response time after `deadline`."""
        earliest, latest = self._compute_decision_times(np.asarray(deadline))
        terms = [self._integrate(tables.MASS, response, latest, np.inf) for response in (0.0, 1.0)]
        if self._has_nondecision_range():
            terms += [self._split_range(response, earliest, latest)[1] for response in (0.0, 1.0)]
        return np.where(latest <= 0, 0.0, np.minimum(np.logaddexp.reduce(terms), 0.0))

    def sample(self, rng: np.random.Generator) -> dict[str, Array]:
        """Draw "response" and "rt" by inverting the distribution function; NaN where a parameter is NaN."""
        shape = np.broadcast_shapes(*map(np.shape, [self.drift, self.amplitude, *self.parameters.values()]))
        lower, upper = (self._integrate(tables.MASS, response, 0.0, np.inf) for response in (0.0, 1.0))
        response = (upper + rng.logistic(size=shape) > lower).astype(float)
        position = self._evaluate(tables.QUANTILE, response, rng.random(shape), 0.0)
        log_times = np.log(self._get_lattice().arrays.times)
        is_defined = np.isfinite(position)
        spline = scipy.interpolate.CubicSpline(np.arange(NODE_COUNT), log_times)
        time = np.exp(spline(np.where(is_defined, position, np.nan)))
        shortest, width = self._get_nondecision_interval()
        rt = time * self._get_time_unit() + shortest + width * rng.random(shape)
        return {"response": np.where(is_defined, response, np.nan), "rt": rt}

    def _get_lattice(self) -> Lattice:
        return get_lattice(self.geometry_type)  # type: ignore[arg-type]  # mypy misreads a class's __hash__

    def _get_time_unit(self) -> Array:
        return np.clip(self.time_unit, MIN_TIME_UNIT, MAX_TIME_UNIT)

    def _has_nondecision_range(self) -> bool:
        return bool(np.any(self.parameters.get("nondecision_range", 0.0)))

    def _get_nondecision_interval(self) -> tuple[Array, Array]:
        """The shortest non-decision time, and the width of the range after it is cut at 0."""
        centre, width = self.parameters["nondecision"], self.parameters.get("nondecision_range", 0.0)
        return np.maximum(centre - 0.5 * width, 0.0), np.minimum(width, centre + 0.5 * width)

    def _compute_decision_times(self, rt: Array) -> tuple[Array, Array]:
        """The earliest and the latest decision time that can give `rt`. They may be negative."""
        shortest, width = self._get_nondecision_interval()
        latest = np.minimum(rt, MAX_DECISION_TIME) - shortest
        if not self._has_nondecision_range():
            return latest, latest
        return latest - np.maximum(width, MIN_RELATIVE_RANGE * np.abs(latest)), latest

    @staticmethod
    def _get_width(earliest: Array, latest: Array) -> Array:
        return np.maximum(latest - earliest, np.finfo(float).tiny)

    def _locate_times(self, time: Array | float) -> Array:
        """The positions of decision times: -inf up to 0, and +inf once the bounds have met."""
        with np.errstate(divide="ignore", over="ignore"):
            scaled = np.maximum(time, 0.0) / self._get_time_unit()
            return self._get_lattice().geometry.compute_node_position(scaled)

    def _integrate(
        self, quantity: int, response: Array | float, start: Array | float, end: Array | float
    ) -> Array:
        """The log integral of `quantity` between the decision times `start` and `end`."""
        is_possible = np.greater(end, 0) & (start < self.geometry_type.end_time * self._get_time_unit())
        low = np.where(is_possible, self._locate_times(start), np.nan)
        return self._evaluate(quantity, response, low, self._locate_times(end))

    def _split_range(self, response: Array | float, earliest: Array, latest: Array) -> tuple[Array, Array]:
        """The log probabilities of a decision in this range, with a response before and after its limit."""
        log_mass = self._integrate(tables.MASS, response, earliest, latest)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            mean_time = np.exp(self._integrate(tables.MOMENT, response, earliest, latest) - log_mass)
            late_fraction = (mean_time * self._get_time_unit() - earliest) / self._get_width(earliest, latest)
            late_fraction = np.clip(np.nan_to_num(late_fraction), MIN_RELATIVE_RANGE, 1 - MIN_RELATIVE_RANGE)
        return log_mass + np.log1p(-late_fraction), log_mass + np.log(late_fraction)

    def _evaluate(
        self, quantity: int, response: Array | float, first: Array | float, second: Array | float
    ) -> Array:
        stacked = self._stack_parameters(response, first, second)
        parameters, arguments = np.split(stacked.reshape(len(stacked), -1), [tables.PARAMETER_COUNT])
        lattice = self._get_lattice()
        return tables.evaluate_tables(lattice, quantity, parameters, arguments).reshape(stacked.shape[1:])

    def _stack_parameters(self, response: Array | float, *arguments: Array | float) -> Array:
        """The tables' parameters, mirrored where `response` is 0, and then `arguments`, on a first axis."""
        root_unit, side = np.sqrt(self._get_time_unit()), 2.0 * np.asarray(response) - 1
        return stack_arrays(
            self.parameters["threshold"] / root_unit,
            side * (self.amplitude / root_unit),
            self.shape,
            0.5 + side * (self.parameters["bias"] - 0.5) if "bias" in self.parameters else 0.5,
            self.parameters.get("bias_range", 0.0),
            side * (self.drift * root_unit),
            self.parameters.get("drift_sd", 0.0) * root_unit,
            *arguments,
        )
