"""The diffusion model of two-choice decisions (Ratcliff, 1978)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.errors import InputError
from trialwise.observations import defaults
from trialwise.observations.diffusion import collapse, variability, variability_tables, wiener, wiener_cdf
from trialwise.observations.diffusion.base import TwoBoundModel, build_nondecision_range
from trialwise.observations.diffusion.first_passage.process import Process
from trialwise.observations.kernels import get_precision
from trialwise.priors import Beta, HalfNormal, Normal

VARIABILITY_PARAMETERS = ("drift_sd", "bias_range", "nondecision_range")


@dataclass(frozen=True)
class Diffusion(TwoBoundModel):
    """The drift diffusion model.

    Evidence starts at `bias` * `threshold` and moves with `drift` per second and noise 1 until it reaches
    `threshold` (response 1) or 0 (response 0). The response time adds `nondecision`, in seconds.

    Parameters
    ----------
    coding
        "accuracy" (the upper bound is the correct response, and the start is midway), "choice" (the bounds
        are the two responses, and `bias` is a parameter), or None to follow the data.
    signed
        Under choice coding, whether the stimulus gives the drift its sign, so that a positive drift points at
        the correct response. Otherwise a positive drift points at the upper bound.
    variability
        Whether this is the full model (Ratcliff and Tuerlinckx, 2002). On each trial the drift is then normal
        with SD `drift_sd`, and the bias and non-decision time are uniform, with the widths `bias_range` and
        `nondecision_range`. A range is truncated to the possible values.
    collapse
        "linear" or "exponential" for bounds that close on their midpoint. After t seconds their separation is
        `threshold` * (1 - `collapse_rate` * t) or `threshold` * exp(-`collapse_rate` * t). There is then no
        `bias_range`, and without `variability`, `nondecision_range` is 0 unless the model describes it.
    """

    signed: bool = True
    variability: bool = False
    collapse: Literal["linear", "exponential"] | None = field(default=None, metadata={"omit_default": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.collapse not in (None, *collapse.GEOMETRY_TYPES):
            raise InputError(
                f'Diffusion: `collapse` must be "linear", "exponential" or None; got {self.collapse!r}.'
            )

    @property
    def accepts_single_precision(self) -> bool:
        # The code of a subclass may need double precision.
        return type(self) is Diffusion and not (self.variability or self.collapse)

    def _has_signed_drift(self, trials: Trials) -> bool:
        return self.signed and self.uses_choice_coding(trials) and "stimulus" in trials

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        evidence_scale = math.sqrt(time_scale / defaults.REFERENCE_TIME_SCALE)
        is_drift_symmetric = self.uses_choice_coding(trials) and not self._has_signed_drift(trials)
        drift_mean, min_drift = (0, -8) if is_drift_symmetric else (2, -4)
        parameters = {
            "drift": Parameter(
                Normal(drift_mean / evidence_scale, 2 / evidence_scale),
                (min_drift / evidence_scale, 8 / evidence_scale),
                settings=defaults.build_transition_priors(0.5 / evidence_scale, is_volatile=True),
            ),
            **self.build_common_parameters(trials, time_scale),
        }
        if self.collapse:
            parameters["collapse_rate"] = collapse.build_collapse_rate(self.collapse, time_scale)
        if self.variability:
            parameters["drift_sd"] = defaults.build_variability_parameter(
                HalfNormal(1.5 / evidence_scale), 5 / evidence_scale, 0.1 / evidence_scale
            )
        if self.variability and not self.collapse:
            parameters["bias_range"] = Parameter(
                Beta(1, 3), (0, 0.9), (0, 1), settings=defaults.build_transition_priors(0.03), link="logit"
            )
        if self.variability or self.collapse:
            parameters["nondecision_range"] = build_nondecision_range(
                time_scale, is_inferred=self.variability
            )
        return parameters

    def inputs(self, trials: Trials) -> dict[str, Array]:
        return {"sign": 2 * self.get_stimulus_codes(trials) - 1} if self._has_signed_drift(trials) else {}

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        if self.collapse:
            return self._build_process(data, parameters).sample(rng)
        if self.variability:
            return variability.sample(
                rng, *_orient_to_upper_bound(data, parameters), *_get_variability_parameters(parameters)
            )
        return wiener.sample(rng, *_orient_to_upper_bound(data, parameters))

    def log_survival(self, deadline: Any, data: Arrays, parameters: Arrays) -> Array:
        if self.collapse:
            return self._build_process(data, parameters).log_survival(deadline)
        if self.variability:
            return variability.log_survival(
                deadline, *_orient_to_upper_bound(data, parameters), *_get_variability_parameters(parameters)
            )
        return wiener.log_survival(deadline, *_orient_to_upper_bound(data, parameters))

    def log_cdf(self, data: Arrays, parameters: Arrays) -> Array:
        if self.collapse or self.variability:
            return self._build_process(data, parameters).log_cdf(data["rt"], data["response"])
        drift_sign, distance = _orient_to_reached_bound(data, parameters)
        drift, threshold, nondecision = (parameters[name] for name in ("drift", "threshold", "nondecision"))
        return wiener_cdf.log_cdf(data["rt"], drift_sign * drift, threshold, distance, nondecision)

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        if self.collapse:
            return self._build_process(data, parameters).log_density(data["rt"], data["response"])
        if self.variability:
            return variability_tables.log_density(
                data["rt"],
                data["response"],
                *_orient_to_upper_bound(data, parameters),
                *_get_variability_parameters(parameters),
            )
        drift_sign, distance = _orient_to_reached_bound(data, parameters)
        drift, threshold, nondecision = (parameters[name] for name in ("drift", "threshold", "nondecision"))
        return wiener.log_density(
            data["rt"], drift_sign, drift, threshold, distance, nondecision, get_precision(parameters)
        )

    def factors(self, data: Arrays, parameters: Arrays) -> Sequence[Array]:
        """Return the terms in (drift, threshold), (drift, nondecision) and (threshold, nondecision)."""
        if self.variability or self.collapse:  # these densities do not factorise
            return super().factors(data, parameters)
        drift_sign, distance = _orient_to_reached_bound(data, parameters)
        drift, threshold, nondecision = (parameters[name] for name in ("drift", "threshold", "nondecision"))
        dtype = get_precision(parameters)
        rt: Array = np.asarray(data["rt"], dtype)
        return [
            (np.asarray(drift_sign, dtype) * drift) * (np.asarray(distance, dtype) * threshold),
            -0.5 * np.square(drift) * np.maximum(rt - nondecision, 0.0),
            wiener.log_density(rt, 0.0, 0.0, threshold, distance, nondecision, dtype),
        ]

    def _build_process(self, data: Arrays, parameters: Arrays) -> Process:
        return collapse.build_process(self.collapse, _orient_to_upper_bound(data, parameters)[0], parameters)


def _get_variability_parameters(parameters: Arrays) -> list[Array]:
    return [parameters[name] for name in VARIABILITY_PARAMETERS]


def _orient_to_upper_bound(data: Arrays, parameters: Arrays) -> tuple[Array, Array, Any, Array]:
    """The drift towards the upper bound, the threshold, the bias and the non-decision time."""
    drift = parameters["drift"] * data["sign"] if "sign" in data else parameters["drift"]
    return drift, parameters["threshold"], parameters.get("bias", 0.5), parameters["nondecision"]


def _orient_to_reached_bound(data: Arrays, parameters: Arrays) -> tuple[Array, Any]:
    """The drift's sign towards the bound that was reached, and that bound's distance over the threshold."""
    side = 2.0 * data["response"] - 1
    distance = data["response"] - side * parameters["bias"] if "bias" in parameters else 0.5
    return side * data.get("sign", 1.0), distance
