"""Pooling coordinates: the standardised link scale on which a population is normal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.linear_transform import LinearTransform, compute_coordinates
from trialwise.dynamics.core.links import LinkScalePrior
from trialwise.dynamics.core.parameter import Link
from trialwise.priors import Prior, Truncated

# A bound at least this many prior SDs from the prior's median does not decide the link.
MIN_BOUND_DISTANCE = 2.0
# The same for a prior that was truncated to a parameter's range, which does not change its natural link.
MIN_TRUNCATION_DISTANCE = 1.0
# The width, in prior SDs, over which a value is compressed into such a bound.
SOFT_CLIP_WIDTH = 0.05
_MAX_EXPONENT = 700.0  # the exponential overflows near 709


@dataclass(frozen=True)
class CoordinateScale:
    """The map from a pooling coordinate x to a value: link(value) = `centre` + `unit` * x.

    Attributes
    ----------
    link
        Applied to (value - `origin`) / `width`. Those are 0 and 1 unless the prior has bounds of its own,
        as Uniform(1, 2) has.
    origin, width
    centre, unit
        The prior's median, and half the width of its central 68% interval, on the scale of `link`.
    bounds
        The prior's support, as coordinates. A coordinate beyond it is compressed into it.
    """

    link: Link
    origin: float
    width: float
    centre: float
    unit: float
    bounds: tuple[float, float]

    @staticmethod
    def from_prior(prior: Prior) -> CoordinateScale:
        """Return the first of logit, log and identity that suits the support of `prior`."""
        low, high = (float(bound) for bound in prior.support)
        links: list[Link] = ["logit"] if (low, high) == (0, 1) else ["log"] if low >= 0 else []
        is_truncated = isinstance(prior, Truncated | LinkScalePrior)
        min_distance = MIN_TRUNCATION_DISTANCE if is_truncated else MIN_BOUND_DISTANCE
        for link in (*links, "identity"):
            scale = CoordinateScale._standardize_prior(prior, link, 0.0, 1.0)
            if min(-scale.bounds[0], scale.bounds[1]) >= min_distance:
                return scale
        if math.isfinite(high - low):
            return CoordinateScale._standardize_prior(prior, "logit", low, high - low)
        origin, direction = (low, 1.0) if math.isfinite(low) else (high, -1.0)
        return CoordinateScale._standardize_prior(prior, "log", origin, direction)

    @staticmethod
    def _standardize_prior(prior: Prior, link: Link, origin: float, width: float) -> CoordinateScale:
        unscaled = CoordinateScale(link, origin, width, 0.0, 1.0, (-math.inf, math.inf))
        below, centre, above = unscaled.to_coordinate(prior.from_score(np.array([-1.0, 0.0, 1.0])))
        unit = float(above - below) / 2
        low, high = (unscaled.to_coordinate(np.array(prior.support, dtype=float)) - centre) / unit
        return CoordinateScale(link, origin, width, float(centre), unit, (float(low), float(high)))

    def to_value(self, coordinate: Array) -> Array:
        """Return the values at `coordinate`, elementwise."""
        for bound, sign in self._list_finite_bounds():
            excess = sign * (coordinate - bound) / SOFT_CLIP_WIDTH
            coordinate = coordinate - sign * SOFT_CLIP_WIDTH * np.logaddexp(0, excess)
        linked = self.centre + self.unit * coordinate
        if self.link == "log":
            linked = np.exp(np.clip(linked, -_MAX_EXPONENT, _MAX_EXPONENT))
        elif self.link == "logit":
            linked = special.expit(linked)
        return self.origin + self.width * linked

    def to_coordinate(self, value: Array) -> Array:
        """Invert `to_value`. The result is not finite on or beyond a bound."""
        coordinate = self._to_clipped_coordinate(value)
        with np.errstate(all="ignore"):
            for bound, sign in self._list_finite_bounds():
                distance = sign * (bound - coordinate) / SOFT_CLIP_WIDTH
                coordinate = coordinate - sign * SOFT_CLIP_WIDTH * np.log(-np.expm1(-distance))
        return coordinate

    def compute_log_slope(self, value: Array) -> Array:
        """Return the log of the derivative of `to_value`, at the coordinate of `value`."""
        coordinate = self._to_clipped_coordinate(value)
        linked = self.centre + self.unit * coordinate
        log_slope = np.full_like(linked, math.log(self.unit * self.width))
        with np.errstate(all="ignore"):
            if self.link != "identity":
                log_slope += linked - (2 * np.logaddexp(0, linked) if self.link == "logit" else 0)
            for bound, sign in self._list_finite_bounds():
                log_slope += np.log(-np.expm1(sign * (coordinate - bound) / SOFT_CLIP_WIDTH))
        return log_slope

    def _to_clipped_coordinate(self, value: Array) -> Array:
        linked = (np.asarray(value, dtype=float) - self.origin) / self.width
        with np.errstate(all="ignore"):
            if self.link != "identity":
                linked = np.log(linked) if self.link == "log" else special.logit(linked)
        return (linked - self.centre) / self.unit

    def _list_finite_bounds(self) -> list[tuple[float, int]]:
        pairs = zip(self.bounds, (-1, 1), strict=True)
        return [(bound, sign) for bound, sign in pairs if math.isfinite(bound)]


@dataclass(frozen=True, eq=False)
class CoordinateSpace:
    """The pooling coordinates of one model. Under the parameters' own priors they are about Normal(0, I).

    Attributes
    ----------
    scales
        By static parameter, in the order of the coordinates. For a name in one of `transforms`, the scale's
        value is the independent coordinate that is stored under that name.
    transforms
        The maps from those independent coordinates to ordinary regression coefficients.
    """

    scales: dict[str, CoordinateScale]
    transforms: tuple[LinearTransform, ...] = ()

    @staticmethod
    def from_priors(
        priors: Mapping[str, Prior], transforms: Sequence[LinearTransform] = ()
    ) -> CoordinateSpace:
        """Return the space of the `priors` and `transforms` that all subjects' bound models share."""
        scales = {name: CoordinateScale.from_prior(prior) for name, prior in priors.items()}
        return CoordinateSpace(scales, tuple(transforms))

    @property
    def names(self) -> list[str]:
        return list(self.scales)

    def find_indices(self, names: Sequence[str]) -> Array:
        """Return the indices of the coordinates `names`."""
        return np.array([self.names.index(name) for name in names], dtype=int)

    def select_parameters(self, names: Sequence[str]) -> CoordinateSpace:
        """Return the space of a subject who has only the static parameters `names`."""
        transforms = tuple(transform for transform in self.transforms if set(transform.names) <= set(names))
        return CoordinateSpace({name: self.scales[name] for name in names}, transforms)

    def to_parameters(self, points: Array) -> dict[str, Array]:
        """Return the static parameters, each of shape (...), at the (..., coordinate) `points`."""
        rows = points.reshape(-1, len(self.scales))
        values = {name: scale.to_value(rows[:, k]) for k, (name, scale) in enumerate(self.scales.items())}
        for transform in self.transforms:
            values |= transform.compute_parameters(values, {})
        return {name: value.reshape(points.shape[:-1]) for name, value in values.items()}

    def to_points(self, parameters: Arrays) -> Array:
        """Return the (batch, coordinate) points of (batch,) static `parameters`."""
        values = compute_coordinates(self.transforms, parameters)
        return np.column_stack([scale.to_coordinate(values[name]) for name, scale in self.scales.items()])

    def compute_log_jacobian(self, parameters: Arrays) -> Array:
        """Return the (batch,) log determinant of the derivative of `to_parameters` at `parameters`."""
        values = compute_coordinates(self.transforms, parameters)
        slopes = [scale.compute_log_slope(values[name]) for name, scale in self.scales.items()]
        return np.sum(slopes, axis=0) + sum(transform.log_determinant for transform in self.transforms)

    def compute_linear_map(self) -> tuple[Array, Array]:
        """Return `matrix` and `offset`: the parameters on their link scales are matrix @ point + offset.

        Regression coefficients are the ordinary ones. A baseline whose link is not the identity enters its
        transform through its tangent at the prior's median.
        """
        names = self.names
        scales = self.scales.values()
        matrix = np.diag([scale.unit for scale in scales])
        offset = np.array([scale.centre for scale in scales])
        for transform in self.transforms:
            indices = [names.index(name) for name in transform.names]
            members = [self.scales[name] for name in transform.names]
            medians = np.array([scale.to_value(np.zeros(1))[0] for scale in members])
            slopes = np.exp([s.compute_log_slope(m) for s, m in zip(members, medians, strict=True)])
            link_slopes = slopes / [scale.unit for scale in members]
            shifts = transform.matrix @ medians + transform.offset - medians
            matrix[np.ix_(indices, indices)] = transform.matrix * slopes / link_slopes[:, None]
            offset[indices] += shifts / link_slopes
        return matrix, offset

    def assign_sd_groups(self) -> Array:
        """Return each coordinate's index among the population SDs. The contrasts of one factor share one."""
        keys: dict[str, object] = {name: name for name in self.scales}
        for k, transform in enumerate(self.transforms):
            keys |= {name: (k, group) for name, group in zip(transform.names, transform.groups, strict=True)}
        distinct = list(dict.fromkeys(keys.values()))
        return np.array([distinct.index(key) for key in keys.values()])
