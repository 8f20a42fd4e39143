"""The named, built-in models."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from trialwise.dynamics.core.terms import ParameterSpec
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.learners.delta import DeltaRule
from trialwise.dynamics.learners.hgf import HierarchicalGaussianFilter
from trialwise.dynamics.learners.observers import DynamicObserver, Observer, StaticObserver, VolatileObserver
from trialwise.dynamics.learners.scaled_value import ScaledValue
from trialwise.dynamics.predictors.by_condition import By
from trialwise.dynamics.predictors.by_cue import ByCue
from trialwise.dynamics.predictors.practice import Practice
from trialwise.dynamics.predictors.regression import Regression
from trialwise.dynamics.transitions.binned import Binned
from trialwise.dynamics.transitions.hidden_states import HiddenStates
from trialwise.dynamics.transitions.random_walks import JumpingWalk, LevyFlight, RandomWalk, RegimeSwitching
from trialwise.errors import InputError
from trialwise.models.model import Model
from trialwise.observations.diffusion.base import TwoBoundModel
from trialwise.observations.diffusion.dmc import ConflictDiffusion
from trialwise.observations.diffusion.model import Diffusion
from trialwise.observations.diffusion.spotlight import ShrinkingSpotlight
from trialwise.observations.logistic import Logistic
from trialwise.observations.race.base import Race
from trialwise.observations.race.linear_ballistic import LinearBallistic
from trialwise.observations.race.lognormal_race import LogNormalRace
from trialwise.observations.race.racing_diffusion import RacingDiffusion
from trialwise.observations.softmax import Softmax
from trialwise.observations.timed_decision import TimedDecision
from trialwise.priors import Beta, GammaPrecision, HalfNormal, LogNormal, Normal, Prior, Uniform

# Schumacher et al. (2025). The threshold's lower bound is that of their code; the paper says 0.
_PUBLISHED_SETTINGS: dict[str, dict[str, Any]] = {
    "drift": {
        "bounds": (0.0, 8.0),
        "start": Normal(2, 2),
        "sigma": HalfNormal(0.1),
        "jump": Uniform(0, 0.2),
        "alpha": Beta(1.5, 1.5, 1, 2),
    },
    "threshold": {
        "bounds": (0.2, 6.0),
        "start": Normal(2, 1.5),
        "sigma": HalfNormal(0.1),
        "jump": Uniform(0, 0.1),
        "alpha": Beta(2.5, 1.5, 1, 2),
    },
    "nondecision": {"bounds": (0.0, 4.0), "start": Normal(0.3, 1), "sigma": HalfNormal(0.01)},
}


def _build_published_transition(transition_type: type[Transition], parameter: str) -> Transition:
    values = _PUBLISHED_SETTINGS[parameter]
    settings = {name: values[name] for name in ("bounds", "start", *transition_type.limits)}
    if "jump" in settings:
        settings["landing"] = Uniform(*values["bounds"])
    return transition_type(session_jump=0.0, **settings)


def _build_dynamic_diffusion(transition_type: type[Transition], as_published: bool) -> Model:
    path_types: dict[str, type[Transition]] = {
        "drift": transition_type,
        "threshold": transition_type,
        "nondecision": RandomWalk,
    }
    paths: dict[str, Any] = {
        name: _build_published_transition(path_type, name) if as_published else path_type()
        for name, path_type in path_types.items()
    }
    return Model(Diffusion("accuracy"), lapse=0.0, **paths) if as_published else Model(Diffusion(), **paths)


def _build_stationary_diffusion(as_published: bool) -> Model:
    if not as_published:
        return Model(Diffusion())
    constants = {
        name: values["start"].within(*values["bounds"]) for name, values in _PUBLISHED_SETTINGS.items()
    }
    return Model(Diffusion("accuracy"), lapse=0.0, **constants)


def _build_diffusion_with_terms(
    build_term: Callable[[Prior | None], ParameterSpec], as_published: bool
) -> Model:
    """Describe every parameter by `build_term`, from its published constant prior or else from None."""
    base = _build_stationary_diffusion(as_published)
    priors: dict[str, Any] = {name: base.parameters.get(name) for name in _PUBLISHED_SETTINGS}
    return base.replace(**{name: build_term(prior) for name, prior in priors.items()})


def _build_two_state_term(prior: Prior | None) -> ParameterSpec:
    return HiddenStates(2) if prior is None else HiddenStates(2).values(prior)


def _build_binned_term(prior: Prior | None) -> ParameterSpec:
    return Binned(start=prior, bounds=None if prior is None else prior.support)


def _build_variability_diffusion(as_published: bool) -> Model:
    base: Any = _build_stationary_diffusion(as_published)
    return Model(replace(base.observation, variability=True), lapse=base.lapse, **base.parameters)


def _build_constant_model(observation: TwoBoundModel, as_published: bool) -> Model:
    return Model(replace(observation, coding="accuracy"), lapse=0.0) if as_published else Model(observation)


def _build_race(race_type: type[Race], as_published: bool) -> Model:
    return Model(race_type(matching=True), lapse=0.0 if as_published else None)


def _build_observer_model(observer_type: type[Observer], setting: str, as_published: bool) -> Model:
    """Daunizeau et al. (2010). The values of their priors are not available, so these are our own."""
    if not as_published:
        return Model(TimedDecision(), prediction=observer_type())
    omega: dict[str, Any] = {setting: ByCue(LogNormal(observer_type.typical_log_omega, 2))}
    return Model(
        TimedDecision("correct"),
        lapse=0.0,
        prediction=observer_type(**omega),
        time_cost=ByCue(LogNormal(-3, 2)),
        sensitivity=ByCue(LogNormal(1.5, 1)),
        sd=ByCue(GammaPrecision(0.001, 1e-6)),
    )


def _build_observer_diffusion(as_published: bool) -> Model:
    expectation = DynamicObserver(link="logit")["log_odds"]
    base = _build_stationary_diffusion(as_published)
    descriptions: dict[str, Any] = {
        "drift": By("stimulus"),
        "bias": Normal(0, 0.6) + Normal(0, 0.5) * expectation,
    }
    return Model(Diffusion("choice"), lapse=base.lapse, **{**base.parameters, **descriptions})


def _build_rl_diffusion(as_published: bool) -> Model:
    base = _build_stationary_diffusion(as_published)
    descriptions: dict[str, Any] = {**base.parameters, "drift": ScaledValue(DeltaRule())}
    return Model(Diffusion(signed=False), lapse=base.lapse, **descriptions)


def _build_psytrack(as_published: bool) -> Model:
    """Roy et al. (2021). A formula replaces the intercept-only one."""
    walk = RandomWalk(start=Normal(0, 16) if as_published else None, session_jump=0.0)
    return Model(Logistic(), log_odds=Regression("1", coefficients=walk))


def _build_glm_hmm(state_count: int, as_published: bool) -> Model:
    """Ashwood et al. (2022). A formula replaces the intercept-only one."""
    states: ParameterSpec = HiddenStates(state_count)
    if as_published:
        states = HiddenStates(state_count, concentration=2).values(Normal(0, 2))
    return Model(Logistic(), log_odds=Regression("1", coefficients=states))


PRESETS: dict[str, Callable[[bool], Model]] = {
    "random-walk": partial(_build_dynamic_diffusion, RandomWalk),
    "mixture": partial(_build_dynamic_diffusion, JumpingWalk),
    "levy": partial(_build_dynamic_diffusion, LevyFlight),
    "regime": partial(_build_dynamic_diffusion, RegimeSwitching),
    "stationary": _build_stationary_diffusion,
    "variability": _build_variability_diffusion,
    "binned": partial(_build_diffusion_with_terms, _build_binned_term),
    "trend": partial(_build_diffusion_with_terms, lambda prior: Practice(initial=prior, asymptote=prior)),
    "two-state": partial(_build_diffusion_with_terms, _build_two_state_term),
    "collapsing": partial(_build_constant_model, Diffusion(collapse="linear")),
    "dmc": partial(_build_constant_model, ConflictDiffusion()),
    "spotlight": partial(_build_constant_model, ShrinkingSpotlight()),
    "lba": partial(_build_race, LinearBallistic),
    "racing-diffusion": partial(_build_race, RacingDiffusion),
    "lognormal-race": partial(_build_race, LogNormalRace),
    "rl-diffusion": _build_rl_diffusion,
    "rl-softmax": lambda as_published: Model(Softmax(learner=DeltaRule())),
    "hgf": lambda as_published: Model(Softmax("choice", learner=HierarchicalGaussianFilter())),
    "observer-static": partial(_build_observer_model, StaticObserver, "variance"),
    "observer-dynamic": partial(_build_observer_model, DynamicObserver, "volatility"),
    "observer-volatile": partial(_build_observer_model, VolatileObserver, "volatility"),
    "observer-diffusion": _build_observer_diffusion,
    "logistic": lambda as_published: Model(Logistic()),
    "psytrack": _build_psytrack,
    **{f"glm-hmm-{count}": partial(_build_glm_hmm, count) for count in range(2, 6)},
}


def preset(name: str, *, as_published: bool = False) -> Model:
    """Build a named model.

    Parameters
    ----------
    name
        The preset's name, such as "stationary" or "random-walk".
    as_published
        Whether to use the priors, coding and lapse rate of the model's paper instead of the defaults.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If there is no such preset. The message lists the presets.
    """
    if name not in PRESETS:
        raise InputError(f"There is no model named {name!r}. The presets are {', '.join(PRESETS)}.")
    return PRESETS[name](as_published)
