"""Prior distributions.

Each maps to and from a standard normal score, z = Phi^-1(F(x)). Engines work on those scores,
where every prior is N(0, 1) and has no bounds.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from trialwise.arrays import Array
from trialwise.errors import InputError

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_MIN_TRUNCATED_MASS = 1e-12
# These keep an SD and its precision finite.
_MIN_PRECISION = 1e-300
_SD_RANGE = (1e-150, 1e150)


def normal_log_density(z: ArrayLike) -> Array:
    """Return the log density of the standard normal distribution at `z`."""
    return -0.5 * np.square(z) - LOG_SQRT_TWO_PI


def _compute_normal_mass(low: Array, high: Array) -> Array:
    """Return P(low < Z < high), computed in the nearer tail to avoid cancellation."""
    return np.where(low < 0, special.ndtr(high) - special.ndtr(low), special.ndtr(-low) - special.ndtr(-high))


@dataclass(frozen=True)
class Prior(ABC):
    """A univariate distribution. As a parameter's description it means: constant over trials, and inferred.

    All methods work elementwise, and return arrays with the shape of their argument.
    """

    @property
    def support(self) -> tuple[float, float]:
        """The lower and upper bounds of the values, which may be infinite."""
        return -math.inf, math.inf

    @abstractmethod
    def from_score(self, z: Array) -> Array:
        """Return the values whose normal scores are `z`."""

    @abstractmethod
    def _score(self, x: Array) -> Array: ...

    @abstractmethod
    def _log_density(self, x: Array) -> Array: ...

    def score(self, x: ArrayLike) -> Array:
        """Return the normal scores of the values `x`, which are infinite outside the support."""
        with np.errstate(divide="ignore"):
            return self._score(np.clip(np.asarray(x, dtype=float), *self.support))

    def log_density(self, x: ArrayLike) -> Array:
        """Return the log density at `x`, which is -inf outside the support."""
        clipped = np.clip(np.asarray(x, dtype=float), *self.support)
        with np.errstate(divide="ignore"):
            return np.where(clipped == x, self._log_density(clipped), -np.inf)

    def cdf(self, x: ArrayLike) -> Array:
        """Return the probability of a value of at most `x`."""
        return special.ndtr(self.score(x))

    def quantile(self, probability: ArrayLike) -> Array:
        """Return the value at which `cdf` equals `probability`."""
        return self.from_score(special.ndtri(probability))

    def sample(self, rng: np.random.Generator, size: int | tuple[int, ...]) -> Array:
        """Return an array of shape `size` with independent draws from `rng`."""
        return self.from_score(rng.standard_normal(size))

    def within(self, low: float, high: float) -> Prior:
        """Return this prior, truncated if its support extends below `low` or above `high`."""
        return self if low <= self.support[0] and self.support[1] <= high else Truncated(self, low, high)

    def _validate_fields(self, *positive_fields: str) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if not isinstance(value, Real) or not math.isfinite(value):
                raise InputError(f"{type(self).__name__}: `{name}` must be a finite number; got {value!r}.")
            if name in positive_fields and value <= 0:
                raise InputError(f"{type(self).__name__}: `{name}` must be above 0; got {value!r}.")


@dataclass(frozen=True)
class Normal(Prior):
    """A normal distribution.

    Parameters
    ----------
    mean
        The mean.
    sd
        The standard deviation, above 0.
    """

    mean: float = 0.0
    sd: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields("sd")

    def from_score(self, z: Array) -> Array:
        return self.mean + self.sd * z

    def _score(self, x: Array) -> Array:
        return (x - self.mean) / self.sd

    def _log_density(self, x: Array) -> Array:
        return normal_log_density(self._score(x)) - math.log(self.sd)


@dataclass(frozen=True)
class _PositivePrior(Prior):
    @property
    def support(self) -> tuple[float, float]:
        return 0.0, math.inf


@dataclass(frozen=True)
class LogNormal(_PositivePrior):
    """A distribution whose logarithm is normal.

    Parameters
    ----------
    mean
        The mean of the logarithm.
    sd
        The standard deviation of the logarithm, above 0.
    """

    mean: float = 0.0
    sd: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields("sd")

    def from_score(self, z: Array) -> Array:
        return np.exp(self.mean + self.sd * z)

    def _score(self, x: Array) -> Array:
        return (np.log(x) - self.mean) / self.sd

    def _log_density(self, x: Array) -> Array:
        return normal_log_density(self._score(x)) - np.log(self.sd * np.where(x > 0, x, 1.0))


@dataclass(frozen=True)
class HalfNormal(_PositivePrior):
    """The absolute value of a normal variable with mean 0.

    Parameters
    ----------
    scale
        The standard deviation of that normal variable, above 0.
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields("scale")

    def from_score(self, z: Array) -> Array:
        lower_tail = math.sqrt(2) * special.erfinv(special.ndtr(z))
        return self.scale * np.where(
            z < 0, lower_tail, -special.ndtri_exp(special.log_ndtr(-z) - math.log(2))
        )

    def _score(self, x: Array) -> Array:
        x = x / self.scale
        upper_tail = -special.ndtri_exp(np.minimum(special.log_ndtr(-x) + math.log(2), 0))
        return np.where(x < 1, special.ndtri(special.erf(x / math.sqrt(2))), upper_tail)

    def _log_density(self, x: Array) -> Array:
        return normal_log_density(x / self.scale) + math.log(2 / self.scale)


@dataclass(frozen=True)
class Gamma(_PositivePrior):
    """A gamma distribution, with mean `shape` / `rate`.

    Parameters
    ----------
    shape, rate
        Both above 0.
    """

    shape: float
    rate: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields("shape", "rate")

    def from_score(self, z: Array) -> Array:
        z = np.asarray(z, dtype=float)
        tail = np.asarray(special.ndtr(-np.abs(z)))
        x = np.empty(z.shape)
        for mask, inverse in ((z < 0, special.gammaincinv), (~(z < 0), special.gammainccinv)):
            x[mask] = inverse(self.shape, tail[mask])
        return x / self.rate

    def _score(self, x: Array) -> Array:
        below = special.gammainc(self.shape, x * self.rate)
        above = special.gammaincc(self.shape, x * self.rate)
        return np.where(below < above, special.ndtri(below), -special.ndtri(above))

    def _log_density(self, x: Array) -> Array:
        constant = self.shape * math.log(self.rate) - math.lgamma(self.shape)
        return constant + special.xlogy(self.shape - 1, x) - self.rate * x


def Exponential(rate: float = 1.0) -> Gamma:
    """Return an exponential distribution, as Gamma(1, `rate`).

    Parameters
    ----------
    rate
        The reciprocal of the mean, above 0.
    """
    return Gamma(1.0, rate)


@dataclass(frozen=True)
class GammaPrecision(_PositivePrior):
    """The distribution of an SD whose precision, 1 / SD^2, has a gamma distribution.

    Parameters
    ----------
    shape, rate
        The parameters of that gamma distribution, both above 0.
    """

    shape: float
    rate: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields("shape", "rate")

    def from_score(self, z: Array) -> Array:
        return np.maximum(Gamma(self.shape, self.rate).from_score(-z), _MIN_PRECISION) ** -0.5

    def _score(self, x: Array) -> Array:
        return -Gamma(self.shape, self.rate).score(x**-2.0)

    def _log_density(self, x: Array) -> Array:
        x = np.clip(x, *_SD_RANGE)
        return Gamma(self.shape, self.rate).log_density(x**-2.0) + math.log(2) - 3 * np.log(x)


@dataclass(frozen=True)
class Beta(Prior):
    """A beta distribution, rescaled to an interval.

    Parameters
    ----------
    a, b
        The shape parameters, both above 0.
    low, high
        The bounds of the interval.
    """

    a: float
    b: float
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields("a", "b")
        validate_bounds(self.support, self)

    @property
    def support(self) -> tuple[float, float]:
        return self.low, self.high

    def from_score(self, z: Array) -> Array:
        return self.low + (self.high - self.low) * special.betaincinv(self.a, self.b, special.ndtr(z))

    def _score(self, x: Array) -> Array:
        return special.ndtri(special.betainc(self.a, self.b, (x - self.low) / (self.high - self.low)))

    def _log_density(self, x: Array) -> Array:
        width = self.high - self.low
        fraction = (x - self.low) / width
        kernel = special.xlogy(self.a - 1, fraction) + special.xlog1py(self.b - 1, -fraction)
        return kernel - special.betaln(self.a, self.b) - math.log(width)


@dataclass(frozen=True)
class Uniform(Prior):
    """A uniform distribution.

    Parameters
    ----------
    low, high
        The finite bounds.
    """

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields()
        validate_bounds(self.support, self)

    @property
    def support(self) -> tuple[float, float]:
        return self.low, self.high

    def from_score(self, z: Array) -> Array:
        return self.low + (self.high - self.low) * special.ndtr(z)

    def _score(self, x: Array) -> Array:
        return special.ndtri((x - self.low) / (self.high - self.low))

    def _log_density(self, x: Array) -> Array:
        return np.full_like(x, -math.log(self.high - self.low))


@dataclass(frozen=True)
class Truncated(Prior):
    """A prior conditioned on an interval.

    Parameters
    ----------
    prior
        The untruncated distribution.
    low, high
        The bounds, which may be infinite.
    """

    prior: Prior
    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        validate_bounds((self.low, self.high), self)
        if not self._masses[1] > _MIN_TRUNCATED_MASS:
            raise InputError(
                f"{self.prior} has no mass between {self.low:g} and {self.high:g}. "
                "Move the prior or widen the bounds."
            )

    @property
    def support(self) -> tuple[float, float]:
        return max(self.low, self.prior.support[0]), min(self.high, self.prior.support[1])

    @cached_property
    def _masses(self) -> tuple[float, float, float]:
        """The untruncated prior's mass below, between and above the bounds."""
        low, high = self.prior.score([self.low, self.high])
        return special.ndtr(low), float(_compute_normal_mass(low, high)), special.ndtr(-high)

    def from_score(self, z: Array) -> Array:
        below, between, above = self._masses
        # Each tail probability is accumulated from its own end, in logs, so that neither loses precision.
        with np.errstate(divide="ignore"):
            lower = np.logaddexp(np.log(below), math.log(between) + special.log_ndtr(z))
            upper = np.logaddexp(np.log(above), math.log(between) + special.log_ndtr(-z))
        score = np.where(lower < upper, 1, -1) * special.ndtri_exp(np.minimum(lower, upper))
        return np.clip(self.prior.from_score(score), *self.support)

    def _score(self, x: Array) -> Array:
        low, high = self.prior.score([self.low, self.high])
        score = self.prior.score(x)
        lower, upper = (
            np.array([_compute_normal_mass(low, score), _compute_normal_mass(score, high)]) / self._masses[1]
        )
        return np.where(lower < upper, 1, -1) * special.ndtri(np.maximum(np.minimum(lower, upper), 0))

    def _log_density(self, x: Array) -> Array:
        return self.prior.log_density(x) - math.log(self._masses[1])


def validate_bounds(bounds: Any, owner: object) -> None:
    """Raise `InputError`, naming `owner`, unless `bounds` are two increasing numbers."""
    is_numeric = isinstance(bounds, tuple | list) and all(isinstance(bound, Real) for bound in bounds)
    if not (is_numeric and len(bounds) == 2 and bounds[0] < bounds[1]):
        raise InputError(f"{owner}: the bounds must be two numbers, the lower first; got {bounds}.")
