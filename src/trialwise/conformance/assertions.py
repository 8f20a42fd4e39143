"""Assertions and sampling that the checks of all component types use."""

from collections.abc import Callable, Mapping

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.parameter import Parameter

type ConformanceChecks = dict[str, Callable[[np.random.Generator], None]]
# A correct component exceeds this many standard errors in fewer than one comparison in a million.
MAX_Z_SCORE = 5.0
MIN_PRIOR_MASS_IN_BOUNDS = 0.05


class ContractViolation(Exception):
    """A single failed check of a component's contract."""


def assert_contract(condition: object, message: str) -> None:
    """Raise `ContractViolation` with `message` unless `condition` is true."""
    if not condition:
        raise ContractViolation(message)


def are_close(first: Array, second: Array) -> bool:
    return np.allclose(first, second, rtol=1e-8, atol=1e-8, equal_nan=True)


def are_all_close(first: Arrays, second: Arrays) -> bool:
    return first.keys() == second.keys() and all(are_close(first[name], second[name]) for name in first)


def sample_typical_values(
    parameters: Mapping[str, Parameter], shape: tuple[int, ...], rng: np.random.Generator
) -> Arrays:
    """Sample an array of `shape` for each parameter, from the central 90% of its default prior."""
    return {
        name: parameter.constant_prior.quantile(rng.uniform(0.05, 0.95, shape))
        for name, parameter in parameters.items()
    }


def check_parameter_ranges(parameters: Mapping[str, Parameter]) -> None:
    for name, parameter in parameters.items():
        low, high = parameter.bounds
        min_possible, max_possible = parameter.possible
        assert_contract(
            min_possible <= low < high <= max_possible,
            f"The bounds of {name} must lie within what is `possible`.",
        )
        prior_mass = np.diff(parameter.prior.cdf([low, high]))[0]
        assert_contract(
            prior_mass > MIN_PRIOR_MASS_IN_BOUNDS,
            f"Only {prior_mass:.1%} of the prior of {name} lies within its bounds.",
        )
