"""The model description that every engine reads."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass

import pandas as pd

from trialwise.dynamics.core.binding_context import SettingValue
from trialwise.dynamics.core.design_state import DesignState
from trialwise.dynamics.core.terms import ParameterSpec
from trialwise.errors import InputError
from trialwise.models.notation import format_prior
from trialwise.notebook_html import Table, render_html
from trialwise.observations.base import ObservationModel
from trialwise.priors import Prior


@dataclass(frozen=True, init=False, repr=False)
class Model:
    """An observation model and, for each of its parameters, a number, a prior, a path or a predictor.

    Parameters
    ----------
    observation
        The distribution of one trial's outcomes, such as `Diffusion()`.
    lapse
        The probability that a trial is a lapse, with a random response: a number or a prior. None means 1%
        for a model of response times, and otherwise 0.
    **parameters
        The description of each parameter, by name. An omitted one is constant, with its default prior.

    Raises
    ------
    InputError
        If `observation` is not an observation model.
    """

    observation: ObservationModel
    lapse: SettingValue | None
    parameters: Mapping[str, ParameterSpec]
    # Set by `fit` and on loading. It belongs to a study, and is not part of the model's description.
    design_state: DesignState = field(default=DesignState(), init=False, compare=False)

    def __init__(
        self, observation: ObservationModel, *, lapse: SettingValue | None = None, **parameters: ParameterSpec
    ) -> None:
        if not isinstance(observation, ObservationModel):
            raise InputError(
                f"`observation` must be an observation model, such as Diffusion(); got {observation!r}."
            )
        object.__setattr__(self, "observation", observation)
        object.__setattr__(self, "lapse", lapse)
        object.__setattr__(self, "parameters", parameters)

    def replace(self, **changes: ParameterSpec) -> Model:
        """Copy the model with some descriptions changed.

        Parameters
        ----------
        **changes
            The new descriptions of parameters, or of `lapse`, by name.

        Returns
        -------
        Model
        """
        arguments: dict = {"lapse": self.lapse, **self.parameters, **changes}
        return Model(self.observation, **arguments).with_design_state(self.design_state)

    def with_design_state(self, state: DesignState) -> Model:
        """Return a copy with its covariates coded as in `state`."""
        model = copy(self)
        object.__setattr__(model, "design_state", state)
        return model

    def __repr__(self) -> str:
        arguments = [repr(self.observation), *(f"{name}={spec!r}" for name, spec in self.parameters.items())]
        if self.lapse is not None:
            arguments.append(f"lapse={self.lapse!r}")
        return f"Model({', '.join(arguments)})"

    def _repr_html_(self) -> str:
        specs = {**self.parameters, **({} if self.lapse is None else {"lapse": self.lapse})}
        table = pd.DataFrame(
            {"parameter": list(specs), "description": list(map(_format_spec, specs.values()))}
        )
        note = "A parameter or setting that is not shown has its default."
        return render_html(f"Model: {_format_spec(self.observation)}", [Table("Parameters", table), note])


def _format_spec(spec: object) -> str:
    """Return `repr(spec)` without the fields that have their defaults, and with priors as distributions."""
    if isinstance(spec, Prior):
        return format_prior(spec)
    if isinstance(spec, tuple):
        return f"({', '.join(map(_format_spec, spec))})"
    if isinstance(spec, Mapping):
        return "{" + ", ".join(f"{key!r}: {_format_spec(value)}" for key, value in spec.items()) + "}"
    if not is_dataclass(spec):
        return repr(spec)
    arguments = []
    for spec_field in fields(spec):
        default = spec_field.default_factory() if callable(spec_field.default_factory) else spec_field.default
        if spec_field.repr and repr(value := getattr(spec, spec_field.name)) != repr(default):
            arguments.append(f"{spec_field.name}={_format_spec(value)}")
    return f"{type(spec).__name__}({', '.join(arguments)})"
