"""Validation of an observation model's samples, before a network is trained on them."""

import copy
import traceback
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.history import find_outcome_readers
from trialwise.models.model import Model
from trialwise.models.simulation import Simulation, simulate_from_prior
from trialwise.observations.choice_models import ChoiceModel


def simulate_with_validation(
    name: str, bound: BoundModel, rng: np.random.Generator, dataset_count: int
) -> Simulation:
    """Run `simulate_from_prior`, validating each sample before lapses and the deadline can mask an error.

    Raises
    ------
    InputError
        At the first invalid value. The message gives the model's `name` and the parameter values.
    """
    model = bound.model
    if readers := find_outcome_readers(bound):
        raise InputError(
            f"Model {name!r} reads lag({next(iter(readers))}), and a network's design cannot depend on the "
            "outcomes. Use an exact engine."
        )

    def sample_and_validate(data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        for key, values in parameters.items():
            _raise_for_invalid_values(
                np.isfinite(values), f"Model {name!r}: the path of {key} reached", values, parameters
            )
        method = f"Model {name!r}: {type(model.observation).__name__}.sample"
        try:
            outcomes = model.observation.sample(data, parameters, rng)
        except InputError:
            raise
        except Exception as error:  # User code may raise any exception.
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise InputError(
                f"{method} raised {type(error).__name__} at line {frame.lineno} of {frame.filename}: {error}"
            ) from error
        _validate_outcomes(f"{method} returned", bound, parameters, outcomes)
        return outcomes

    validating_observation = copy.copy(model.observation)
    object.__setattr__(validating_observation, "sample", sample_and_validate)
    return simulate_from_prior(
        replace(bound, model=Model(validating_observation, lapse=model.lapse, **model.parameters)),
        rng,
        dataset_count,
    )


def _validate_outcomes(prefix: str, bound: BoundModel, parameters: Arrays, outcomes: Arrays) -> None:
    observation, trials = bound.model.observation, bound.trials
    shape = np.broadcast_shapes(*map(np.shape, parameters.values()))
    has_choices = isinstance(observation, ChoiceModel)
    required_keys = []
    if observation.timed:
        required_keys.append("rt")
    if has_choices:
        required_keys.append("response")
    if not (isinstance(outcomes, Mapping) and outcomes and set(required_keys) <= set(outcomes)):
        actual = ", ".join(outcomes) if isinstance(outcomes, Mapping) else f"a {type(outcomes).__name__}"
        raise InputError(
            f"{prefix} {actual or 'nothing'}. Return a dict of arrays, named "
            f"{' and '.join(required_keys) or 'as in outcomes'}."
        )
    for key, values in outcomes.items():
        if np.shape(values) != shape:
            raise InputError(
                f"{prefix} {key} with the shape {np.shape(values)}, for parameters "
                f"({', '.join(parameters)}) "
                f"with the shape {shape}. Return one value for each element of the parameters."
            )
        try:
            values = np.asarray(values, dtype=float)
        except TypeError, ValueError:
            raise InputError(
                f"{prefix} {key} with values such as '{np.ravel(values)[0]}'. Return numbers; "
                "responses count from 0."
            ) from None
        is_valid = np.isfinite(values)
        rule = "It must be a finite number"
        if key == "rt" and observation.timed:
            is_valid = (values > 0) & (is_valid | (trials.coding.deadline is not None))
            rule = "It must be a positive, finite number of seconds"
        elif key == "response" and has_choices:
            codes = list(range(observation.responses(trials)))
            is_valid = np.isin(values, codes)
            rule = f"It must be one of {codes}"
        _raise_for_invalid_values(is_valid, f"{prefix} {key} =", values, parameters, rule)


def _raise_for_invalid_values(
    is_valid: Array, prefix: str, values: Array, parameters: Arrays, rule: str = "It must be finite"
) -> None:
    if not is_valid.all():
        index = np.unravel_index(np.argmin(is_valid), is_valid.shape)
        parameter_values = ", ".join(
            f"{key} = {np.broadcast_to(value, is_valid.shape)[index]:.4g}"
            for key, value in parameters.items()
        )
        raise InputError(
            f"{prefix} {values[index]:g} at {parameter_values}. {rule}. Fix the simulator, or "
            "narrow the parameters' bounds."
        )
