"""Numbers and priors in statistical notation. The module does not import `Model`, so `Model` may use it."""

import math
import re
from dataclasses import fields

import numpy as np

from trialwise.dynamics.core.binding_context import SettingValue
from trialwise.dynamics.core.links import LinkScalePrior, apply_inverse_link
from trialwise.dynamics.core.parameter import Link
from trialwise.priors import Beta, Gamma, GammaPrecision, Prior, Truncated

_INVERSE_LINK_NAMES = {"log": "exp", "logit": "logistic"}


def format_number(value: float, digits: int = 3) -> str:
    """Round `value` to `digits` significant digits, with a minus sign and without a positive exponent."""
    text = f"{float(f'{value:.{digits}g}'):zg}"
    return re.sub("^-", "−", text).replace("inf", "∞")


def format_interval(low: float, high: float) -> str:
    """Return "[low, high]", with a parenthesis at an infinite end."""
    opening, closing = "(" if math.isinf(low) else "[", ")" if math.isinf(high) else "]"
    return f"{opening}{format_number(low)}, {format_number(high)}{closing}"


def format_prior(prior: Prior) -> str:
    """Return `prior` as a distribution, such as "Normal(2, 1.5) truncated to [0.2, 6]"."""
    base, link, bounds = _unwrap_prior(prior)
    text = _format_truncated_distribution(base, bounds)
    return text if link == "identity" else f"{link} of {text}"


def format_prior_statement(name: str, value: SettingValue) -> str:
    """Return "name = number" or "name ~ distribution". A prior on a link scale gives "exp(name) ~ ..."."""
    if not isinstance(value, Prior):
        return f"{name} = {format_number(value)}"
    base, link, bounds = _unwrap_prior(value)
    variable = name if link == "identity" else f"{_INVERSE_LINK_NAMES[link]}({name})"
    return f"{variable} ~ {_format_truncated_distribution(base, bounds)}"


def _unwrap_prior(prior: Prior) -> tuple[Prior, Link, tuple[float, float]]:
    """Return the innermost distribution, the link around it, and the support on that distribution's scale."""
    link: Link = "identity"
    support = np.array(prior.support, dtype=float)
    while isinstance(prior, Truncated) or (isinstance(prior, LinkScalePrior) and link == "identity"):
        if isinstance(prior, LinkScalePrior):
            link = prior.link
            # The inverse of the log link saturates at a finite value.
            support = np.where(np.isinf(support), prior.prior.support, apply_inverse_link(link, support))
        prior = prior.prior
    return prior, link, (float(support[0]), float(support[1]))


def _format_truncated_distribution(prior: Prior, bounds: tuple[float, float]) -> str:
    text = _format_distribution(prior)
    return text if np.allclose(bounds, prior.support) else f"{text} truncated to {format_interval(*bounds)}"


def _format_distribution(prior: Prior) -> str:
    match prior:
        case LinkScalePrior():
            return format_prior(prior)
        case Beta():
            text = f"Beta({format_number(prior.a)}, {format_number(prior.b)})"
            return (
                text if prior.support == (0, 1) else f"{text} rescaled to {format_interval(*prior.support)}"
            )
        case Gamma() | GammaPrecision():
            text = f"Gamma(shape {format_number(prior.shape)}, rate {format_number(prior.rate)})"
            return text if isinstance(prior, Gamma) else f"1 / √{text}"
    values = [getattr(prior, field.name) for field in fields(prior)]
    arguments = [format_number(value) if isinstance(value, int | float) else repr(value) for value in values]
    return f"{type(prior).__name__}({', '.join(arguments)})"
