"""Selection and execution of the checks that apply to a component."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from trialwise.conformance import learners, observations, transitions
from trialwise.conformance.assertions import ContractViolation, assert_contract
from trialwise.data.read import read
from trialwise.data.trials import Trials
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.learners.base import Learner
from trialwise.errors import InputError
from trialwise.observations.base import ObservationModel


class ConformanceError(AssertionError):
    """A component violates its contract. The message lists each failed check."""


def example_trials() -> Trials:
    """Return the default trials of `check`.

    Returns
    -------
    Trials
        60 trials of one subject, with the columns choice and stimulus ("left" or "right"), rt (seconds),
        reward and congruent (0 or 1), and a standard normal covariate x.
    """
    rng = np.random.default_rng(0)
    trial_count = 60
    table = pd.DataFrame(
        {name: rng.choice(["left", "right"], trial_count) for name in ("choice", "stimulus")}
    )
    table = table.assign(rt=rng.uniform(0.3, 0.8, trial_count), reward=rng.integers(2, size=trial_count))
    table = table.assign(x=rng.standard_normal(trial_count), congruent=rng.integers(2, size=trial_count))
    return read(
        table, choice="choice", upper="right", stimulus="stimulus", reward="reward", congruent="congruent"
    )


def check(component: ObservationModel | Transition | Learner, trials: Trials | None = None) -> list[str]:
    """Check that a component satisfies its contract.

    Checks of optional methods that the component does not implement are skipped. All sampling is seeded, so
    the result is deterministic.

    Parameters
    ----------
    component : ObservationModel, Transition or Learner
        An instance, not a class.
    trials : Trials, optional
        Trials with the columns that `component` reads; only the first subject's are used. By default,
        `example_trials()`.

    Returns
    -------
    list of str
        The names of the checks that were run, all of which passed.

    Raises
    ------
    ConformanceError
        If a check fails. The message lists every failure.
    InputError
        If `component` has none of the three types.
    """
    trials = next((example_trials() if trials is None else trials).by_subject())[1]
    checks: dict[str, Callable[[np.random.Generator], None]] = {
        "storable": lambda _: _check_serializable(component)
    }
    if isinstance(component, ObservationModel):
        checks |= observations.build_observation_checks(component, trials)
    elif isinstance(component, Transition):
        checks |= transitions.build_transition_checks(component, trials)
    elif isinstance(component, Learner):
        checks |= learners.build_learner_checks(component, trials)
    else:
        raise InputError(
            f"`component` must be an instance of ObservationModel, Transition or Learner; got {component!r}."
        )
    failures = []
    first_exception = None
    for name, run_check in checks.items():
        try:
            run_check(np.random.default_rng(0))
        except ContractViolation as violation:
            failures.append(f"{name}: {violation}")
        except Exception as error:  # the component's own code may raise anything
            failures.append(f"{name}: {type(error).__name__}: {error}")
            first_exception = first_exception or error
    if failures:
        raise ConformanceError(
            "\n- ".join([f"{component!r} does not conform.", *failures])
        ) from first_exception
    return list(checks)


def _check_serializable(component: Any) -> None:
    dataclass_parameters = vars(type(component)).get("__dataclass_params__")
    assert_contract(
        dataclass_parameters is not None and dataclass_parameters.frozen,
        "Decorate the class with @dataclass(frozen=True).",
    )
    assert_contract(
        dataclasses.replace(component) == component, "A copy made from its fields differs from it."
    )
