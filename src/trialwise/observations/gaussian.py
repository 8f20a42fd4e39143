"""A continuous measurement with normal noise."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.errors import InputError
from trialwise.observations import defaults
from trialwise.observations.base import ObservationModel, require_outcome_column
from trialwise.priors import LogNormal, Normal, normal_log_density

MEAN_BOUND_IN_SCALES = 10  # the default bounds of `mean`, in scales from the centre
# An outcome contradicts the default scale of 1 if its SD is outside this range. A small SD counts only if
# there are enough values.
MIN_DEFAULT_SD = 0.01
MAX_DEFAULT_SD = 1.5 * MEAN_BOUND_IN_SCALES
MIN_VALUES_FOR_SMALL_SD = 10


@dataclass(frozen=True)
class Gaussian(ObservationModel):
    """outcome ~ Normal(`mean`, `sd`).

    Parameters
    ----------
    outcome
        A column of the table, or "rt" for the response times in seconds.
    centre, scale
        The approximate location and SD of the outcome, in its units; the default priors follow them. They
        default to 0 and 1, or for "rt" to the time scale and a quarter of it. They are never estimated from
        the outcome, which would count it twice in the evidence.
    """

    outcome: str = "y"
    centre: float | None = None
    scale: float | None = None

    accepts_deadline_arrays = True

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise InputError(f"Gaussian: `scale` must be a finite number above 0; got {self.scale}.")

    @property
    def timed(self) -> bool:
        return self.outcome == "rt"

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        centre, scale = (time_scale, time_scale / 4) if self.outcome == "rt" else (0.0, 1.0)
        centre = centre if self.centre is None else self.centre
        if self.scale is not None:
            scale = self.scale
        elif self.outcome != "rt" and self.outcome in trials.table:
            self._check_unit_scale(self.outcomes(trials)[self.outcome][trials["scored"]], centre)
        return {
            "mean": Parameter(
                Normal(centre, 3 * scale),
                (centre - MEAN_BOUND_IN_SCALES * scale, centre + MEAN_BOUND_IN_SCALES * scale),
                settings=defaults.build_transition_priors(0.3 * scale),
            ),
            "sd": defaults.build_positive_parameter(
                LogNormal(math.log(scale), 1), (scale / 50, MEAN_BOUND_IN_SCALES * scale), 0.1 * scale
            ),
        }

    def _check_unit_scale(self, values: Array, centre: float) -> None:
        values = values[~np.isnan(values)]
        if len(values) < 2:
            return
        mean, sd = values.mean(), values.std()
        is_too_narrow = sd < MIN_DEFAULT_SD and len(values) >= MIN_VALUES_FOR_SMALL_SD
        if abs(mean - centre) > MEAN_BOUND_IN_SCALES + sd or sd > MAX_DEFAULT_SD or is_too_narrow:
            raise InputError(
                f"The column {self.outcome!r} has mean {mean:.3g} and SD {sd:.3g}, but Gaussian's defaults "
                f"suit values near {centre:g} that vary by about 1. Standardise the column, or state its "
                f"units: Gaussian({self.outcome!r}, centre={mean:.3g}, scale={sd or 1:.1g})."
            )

    def outcomes(self, trials: Trials) -> dict[str, Array]:
        if self.outcome == "rt":
            return {"rt": require_outcome_column(trials, "rt", self)}
        if self.outcome not in trials.table:
            raise InputError(
                f"Gaussian needs the column {self.outcome!r}, and the data have only "
                f"{', '.join(map(str, trials.table.columns))}. Name one with Gaussian(outcome=...)."
            )
        column = trials.table[self.outcome]
        values = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
        invalid_indices = np.flatnonzero(~np.isfinite(values) & column.notna().to_numpy())
        if invalid_indices.size:
            index = invalid_indices[0]
            raise InputError(
                f"Subject {trials['subject'][index]}, trial {trials['trial'][index]}: the column "
                f"{self.outcome!r} holds '{column.iloc[index]}', which is not a finite number. "
                "Correct it, or leave the cell empty."
            )
        return {self.outcome: values}

    def responses(self, trials: Trials) -> int:
        return 1

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        return {self.outcome: np.asarray(rng.normal(parameters["mean"], parameters["sd"]))}

    def residuals(self, data: Arrays, parameters: Arrays) -> Array:
        return data[self.outcome] - parameters["mean"]

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        sd = parameters["sd"]
        return normal_log_density(self.residuals(data, parameters) / sd) - np.log(sd)

    def log_survival(self, deadline: float | Array, data: Arrays, parameters: Arrays) -> Array:
        return special.log_ndtr((parameters["mean"] - deadline) / parameters["sd"])
