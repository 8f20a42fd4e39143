"""Simulation of one data set, as the `Trials` that a fit receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.models.outcome_columns import attach_outcomes
from trialwise.models.simulation import Simulation, simulate_from_prior


@dataclass(frozen=True)
class SimulationConfig:
    """The conditions under which a data set is simulated.

    Attributes
    ----------
    design : Trials
        One subject's trials, without outcomes.
    time_scale : float
        In seconds.
    statics : mapping of str to float
        The static parameters. If empty, they are drawn from the prior.
    starts : mapping of str to float
        The first values of latent paths. The others are drawn from the prior.
    """

    design: Trials
    time_scale: float
    statics: Mapping[str, float] = field(default_factory=dict)
    starts: Mapping[str, float] = field(default_factory=dict)


def simulate_dataset(
    model: Model, config: SimulationConfig, rng: np.random.Generator
) -> tuple[Simulation, Trials]:
    """Simulate one subject.

    Parameters
    ----------
    model : Model
    config : SimulationConfig
    rng : numpy.random.Generator

    Returns
    -------
    truth : Simulation
        The true parameters and the outcomes, as a batch of size 1.
    trials : Trials
        The design with the simulated outcomes.
    """
    bound = bind_model(model, config.design, config.time_scale)
    if config.statics and (missing_names := [name for name in bound.priors if name not in config.statics]):
        raise InputError(
            f"On this design the model has the parameter {missing_names[0]}, which the fit does not. "
            "Give a design with the conditions of the fitted data."
        )
    latent_paths = {
        name: replace(path, space=replace(path.space, start=config.starts.get(name, path.space.start)))
        for name, path in bound.latent_paths.items()
    }
    fixed_statics = {
        name: np.array([value]) for name, value in config.statics.items() if name in bound.priors
    }
    truth = simulate_from_prior(replace(bound, latent_paths=latent_paths), rng, 1, fixed_statics)
    return truth, build_simulated_trials(bound, truth)


def build_simulated_trials(bound: BoundModel, truth: Simulation) -> Trials:
    """Return the design of `bound` with the outcomes and rewards of `truth`, a batch of size 1."""
    trials = attach_outcomes(bound.model.observation, bound.trials, truth.outcomes)
    rewards = {name: np.ravel(values) for name, values in truth.rewards.items()}
    return replace(trials, table=trials.table.assign(**rewards))
