"""A subject's likelihood in single precision and without logarithms, for integrals over many draws.

Lapses put a floor under each trial's likelihood, so its underflow is harmless.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.models.binding import BoundModel

MIN_LAPSE_RATE = 1e-10
# An inferred lapse rate may come this close to 0.
MIN_FLOOR = 1e-30


@dataclass(frozen=True, eq=False)
class SinglePrecisionLikelihood:
    """The likelihood of `bound`, to a relative error of about 1e-6 on each trial."""

    bound: BoundModel

    @staticmethod
    def from_bound_model(bound: BoundModel) -> SinglePrecisionLikelihood | None:
        """Return None unless the observation model accepts single precision, and lapses give a floor."""
        has_floor = bound.fixed_values.get("lapse", 1.0) >= MIN_LAPSE_RATE
        is_supported = bound.model.observation.accepts_single_precision and has_floor and bound.priors
        return SinglePrecisionLikelihood(bound) if is_supported else None

    def compute_pointwise_likelihood(self, parameters: Arrays, statics: Arrays) -> Array:
        """Return the float32 exponential of `Likelihood.compute_pointwise_log_likelihood`."""
        parameters = {name: values.astype(np.float32) for name, values in parameters.items()}
        log_densities = self.bound.likelihood.compute_non_lapse_log_likelihood(parameters)
        weights, floors = self._fixed_coefficients or self._compute_coefficients(statics)
        likelihoods = np.exp(log_densities, dtype=np.float32) * weights
        likelihoods += floors
        return likelihoods

    @cached_property
    def _fixed_coefficients(self) -> tuple[Array, Array] | None:
        records = (self.bound.static_parameters[name] for name in self.bound.priors)
        if any(record.role in ("lapse", "omission") for record in records):
            return None
        return self._compute_coefficients(
            {name: np.array([x]) for name, x in self.bound.fixed_values.items()}
        )

    def _compute_coefficients(self, statics: Arrays) -> tuple[Array, Array]:
        log_weights, log_floors = self.bound.likelihood.mixture.compute_coefficients(statics)
        return np.exp(log_weights, dtype=np.float32), np.exp(log_floors, dtype=np.float32) + MIN_FLOOR
