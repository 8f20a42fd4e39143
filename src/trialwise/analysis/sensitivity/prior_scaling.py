"""Scaling of the widths of priors, each within its distribution family."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.models.binding import BoundModel
from trialwise.priors import (
    Beta,
    Gamma,
    GammaPrecision,
    HalfNormal,
    LogNormal,
    Normal,
    Prior,
    Truncated,
    Uniform,
    normal_log_density,
)

type Limits = tuple[float, float]
# The normal CDF underflows beyond this score.
MAX_NORMAL_SCORE = 38
_PATH_PRIOR_FIELDS = ("start", "landing")


def scale_prior(prior: Prior, factor: float, limits: Limits) -> Prior:
    """The prior with about `factor` times its width. Only a uniform one changes its range, within `limits`.

    A normal density to the power 1 / factor^2 has `factor` times the SD, and shapes take the same power.
    """

    def temper_shape(shape: float) -> float:
        return shape if shape < 1 else 1 + (shape - 1) / factor**2

    match prior:
        case Truncated():
            return scale_prior(prior.prior, factor, (prior.low, prior.high)).within(prior.low, prior.high)
        case Normal() | LogNormal():
            return replace(prior, sd=prior.sd * factor)
        case HalfNormal():
            return HalfNormal(prior.scale * factor)
        case Gamma() | GammaPrecision():
            shape = temper_shape(prior.shape)
            return replace(prior, shape=shape, rate=prior.rate * math.sqrt(shape / prior.shape) / factor)
        case Beta():
            return replace(prior, a=temper_shape(prior.a), b=temper_shape(prior.b))
        case Uniform(low=low, high=high):
            # A jump probability from 0 to 0.1 should become one from 0 to 0.2.
            anchor = low if low == limits[0] and high != limits[1] else (low + high) / 2
            value_range = np.clip(anchor + factor * (np.array([low, high]) - anchor), *limits)
            return Uniform(*value_range.tolist())
    return ScoreScaledPrior(prior, factor)


@dataclass(frozen=True)
class ScoreScaledPrior(Prior):
    """A prior of no known family, whose normal scores are multiplied by `factor`."""

    prior: Prior
    factor: float

    @property
    def support(self) -> Limits:
        return self.prior.support

    def from_score(self, z: Array) -> Array:
        return self.prior.from_score(z * self.factor)

    def _score(self, x: Array) -> Array:
        return self.prior.score(x) / self.factor

    def _log_density(self, x: Array) -> Array:
        z = np.clip(self.prior.score(x), -MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)
        ratio = normal_log_density(z / self.factor) - normal_log_density(z) - math.log(self.factor)
        return self.prior.log_density(x) + ratio


def collect_priors(bound: BoundModel) -> dict[str, Prior]:
    """Return the static parameters' priors, and then each path's start and landing priors."""
    priors = dict(bound.priors)
    for name, path in bound.latent_paths.items():
        if path.space.state_count is not None:
            continue
        can_jump = "jump" in path.settings or path.reset_probabilities.any()
        for field in _PATH_PRIOR_FIELDS:
            if isinstance(prior := getattr(path.space, field), Prior) and (field == "start" or can_jump):
                priors[f"{name}.{field}"] = prior
    return priors


def matches_prior_name(name: str, pattern: str) -> bool:
    """Return whether `pattern` is the whole `name`, as "drift.sigma", or a component, as "sigma"."""
    return pattern in (name, *re.split(r"[.\[\]]", name))


@dataclass(frozen=True)
class PriorScaling:
    """A scaling of a model's priors. The bounds of latent paths are not changed.

    Attributes
    ----------
    factor : float
        The multiplier of the priors' widths.
    parameters : sequence of str
        Patterns for `matches_prior_name`. If empty, all priors are scaled.
    includes_starts : bool
        Whether the start and landing priors of latent paths are scaled too.
    """

    factor: float
    parameters: Sequence[str] = ()
    includes_starts: bool = False

    def compute_scaled_priors(self, bound: BoundModel) -> dict[str, Prior]:
        """Return the priors that change, with the keys of `collect_priors`."""
        if self.factor == 1:
            return {}
        limits = _collect_limits(bound)
        scaled_priors = {}
        for name, prior in collect_priors(bound).items():
            is_selected = not self.parameters or any(
                matches_prior_name(name, pattern) for pattern in self.parameters
            )
            if is_selected and (self.includes_starts or name in bound.priors):
                value_range = limits.get(name, prior.support)
                if (scaled := scale_prior(prior, self.factor, value_range).within(*value_range)) != prior:
                    scaled_priors[name] = scaled
        return scaled_priors

    def apply(self, bound: BoundModel) -> BoundModel:
        """Return a copy of `bound` with the scaled priors."""
        scaled_priors = self.compute_scaled_priors(bound)
        paths = {}
        for name, path in bound.latent_paths.items():
            fields: dict = {
                field: scaled_priors[f"{name}.{field}"]
                for field in _PATH_PRIOR_FIELDS
                if f"{name}.{field}" in scaled_priors
            }
            paths[name] = replace(path, space=replace(path.space, **fields))
        priors = {name: scaled_priors.get(name, prior) for name, prior in bound.priors.items()}
        return replace(bound, priors=priors, latent_paths=paths)


def _collect_limits(bound: BoundModel) -> dict[str, Limits]:
    """Return the valid range of each parameter that declares one."""
    limits = {name: parameter.limits for name, parameter in bound.declarations.items()}
    limits["lapse"] = (0.0, 1.0)
    for name, path in bound.latent_paths.items():
        limits |= {
            path.settings[setting]: value_range for setting, value_range in path.transition.limits.items()
        }
        limits |= {f"{name}.{field}": path.space.bounds for field in _PATH_PRIOR_FIELDS}
    for name, bound_learner in bound.learners.items():
        settings = bound_learner.learner.settings(bound.trials)
        limits |= {f"{name}.{setting}": parameter.limits for setting, parameter in settings.items()}
    return limits
