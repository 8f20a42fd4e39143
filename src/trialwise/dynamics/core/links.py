"""Link functions, which define the scale on which a parameter's terms are added."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from trialwise.arrays import Array
from trialwise.dynamics.core.parameter import Link, Parameter
from trialwise.priors import HalfNormal, Prior
from trialwise.vector_math import exp_array

_MAX_EXPONENT = 700  # the exponential overflows near 709
_MIN_POSITIVE_VALUE = 1e-100


def apply_inverse_link(link: Link, value: Array) -> Array:
    """Map `value` from the scale of `link` to the parameter's natural scale."""
    if link == "log":
        return exp_array(np.minimum(value, _MAX_EXPONENT))
    return special.expit(value) if link == "logit" else value


def apply_link(link: Link, value: ArrayLike) -> Array:
    """Map `value` from the parameter's natural scale to the scale of `link`."""
    if link == "log":
        with np.errstate(divide="ignore"):
            return np.log(value)
    return special.logit(value) if link == "logit" else np.asarray(value)


def _compute_inverse_link_slope(link: Link, natural: Array) -> Array:
    """Return the derivative of the inverse link at the point that it maps to `natural`."""
    return natural if link == "log" else natural * (1 - natural)


@dataclass(frozen=True)
class LinkScalePrior(Prior):
    """The distribution of the logarithm or logit of a number that follows `prior`."""

    prior: Prior
    link: Link

    @property
    def support(self) -> tuple[float, float]:
        low, high = apply_link(self.link, self.prior.support)
        return low, high

    def from_score(self, z: Array) -> Array:
        # Far in a tail a value rounds to 0 or 1, and one infinite draw makes a posterior mean infinite.
        max_value = 1 - np.finfo(float).eps if self.link == "logit" else np.inf
        return apply_link(self.link, np.clip(self.prior.from_score(z), _MIN_POSITIVE_VALUE, max_value))

    def _score(self, x: Array) -> Array:
        return self.prior.score(apply_inverse_link(self.link, x))

    def _log_density(self, x: Array) -> Array:
        natural = apply_inverse_link(self.link, x)
        return self.prior.log_density(natural) + np.log(_compute_inverse_link_slope(self.link, natural))


def convert_to_link_scale(parameter: Parameter, link: Link) -> Parameter:
    """Return the declaration of `parameter` on the scale of `link`.

    The prior is transformed exactly, so a regression without effects equals the constant model.
    """
    if link == "identity":
        return parameter
    low = max(parameter.bounds[0], 0)
    high = min(parameter.bounds[1], np.inf if link == "log" else 1)
    prior = parameter.prior.within(low, high)
    settings = dict(parameter.settings)
    if isinstance(sigma := settings.get("sigma"), HalfNormal):
        settings["sigma"] = HalfNormal(
            sigma.scale / float(_compute_inverse_link_slope(link, prior.quantile(0.5)))
        )
    return replace(
        parameter,
        prior=LinkScalePrior(prior, link),
        bounds=(float(apply_link(link, low)), float(apply_link(link, high))),
        possible=(-np.inf, np.inf),
        settings=settings,
        geometric=False,
    )
