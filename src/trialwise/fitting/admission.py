"""The checks that precede any fit: can each model be fitted to these trials, and ranked with the others?"""

from collections.abc import Mapping
from dataclasses import dataclass

from trialwise.data.trials import Trials
from trialwise.engines.protocol import Engine
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model


@dataclass(frozen=True)
class Admission:
    """The result of `admit_models`.

    Attributes
    ----------
    bound_models : dict of str to BoundModel
        The models that can be fitted.
    errors : dict of str to Exception
        Why each other model cannot. User code may raise any exception.
    estimated_cpu_seconds : float
        The approximate CPU time of inference for all of `bound_models`.
    """

    bound_models: dict[str, BoundModel]
    errors: dict[str, Exception]
    estimated_cpu_seconds: float


def admit_models(
    models: Mapping[str, Model], trials: Trials, time_scale: float | None, engine: Engine, data_label: str
) -> Admission:
    """Bind each model to one data set and check that `engine` supports it, without inference.

    Parameters
    ----------
    models : mapping of str to Model
    trials : Trials
        One subject's trials, as they will be fitted.
    time_scale : float or None
        In seconds; None for the median response time of `trials`.
    engine : Engine
    data_label : str
        Names the data set in error messages, as in "subject 3".

    Returns
    -------
    Admission

    Raises
    ------
    InputError
        If the models score different data, so that their evidence cannot be compared.
    """
    bound_models, errors = {}, {}
    model_by_key: dict[str, str] = {}
    for name, model in models.items():
        try:
            bound = bind_model(model, trials, time_scale)
            model_by_key.setdefault(bound.likelihood.comparability_key, name)
            engine.validate_model(bound)
        except Exception as error:
            errors[name] = error
        else:
            bound_models[name] = bound
    _require_same_data(model_by_key, data_label)
    return Admission(bound_models, errors, sum(map(engine.estimate_cpu_seconds, bound_models.values())))


def _require_same_data(model_by_key: dict[str, str], data_label: str) -> None:
    if len(model_by_key) < 2:
        return
    first_name, second_name, *_ = model_by_key.values()
    # The digest that ends a key means nothing to a user.
    first_data, second_data, *_ = (key.partition(" #")[0] for key in model_by_key)
    raise InputError(
        f"For {data_label}, {first_name!r} scores {first_data}, and {second_name!r} scores "
        f"{'other trials' if first_data == second_data else second_data}. Evidence is the probability of "
        "the data, so models of different data cannot be ranked. Use a separate run for each."
    )
