import inspect
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.conformance import ConformanceError, check
from trialwise.priors import normal_log_density

BUILT_IN = [
    tw.Diffusion(),
    tw.Diffusion("accuracy"),
    tw.Diffusion(variability=True),
    tw.Diffusion(collapse="linear"),
    tw.Diffusion(collapse="exponential"),
    tw.ConflictDiffusion("accuracy"),
    tw.ShrinkingSpotlight("accuracy"),
    tw.LinearBallistic(),
    tw.RacingDiffusion(matching=True),
    tw.LogNormalRace(matching=True),
    tw.Softmax(),
    tw.Logistic(),
    tw.ShiftedLogNormal(),
    tw.Gaussian("x"),
    tw.Gaussian("rt"),
    tw.TimedDecision(),
    tw.TimedDecision("correct"),
    tw.RandomWalk(),
    tw.LevyFlight(),
    tw.JumpingWalk(),
    tw.RegimeSwitching(),
    tw.MeanReverting(),
    tw.MeanReverting(0.015, 0.02),
    tw.Binned(7),
    tw.HiddenStates(),
    tw.HiddenStates(4, "x"),
    tw.DeltaRule(),
    tw.DeltaRule(loss_rate=0.2, state="stimulus"),
    tw.DeltaRule(decay=0.2),
    tw.PearceHall(),
    tw.KalmanLearner(decay=0.1),
    tw.ChoiceKernel(),
    tw.HierarchicalGaussianFilter(2),
    tw.HierarchicalGaussianFilter(3),
    tw.StaticObserver(),
    tw.DynamicObserver(),
    tw.VolatileObserver(),
]


@pytest.mark.parametrize("component", BUILT_IN, ids=lambda component: type(component).__name__)
def test_built_in_components_conform(component):
    assert len(check(component)) >= 5


def test_every_exported_component_is_checked():
    bases = (tw.ObservationModel, tw.Transition, tw.Learner)
    exported = [getattr(tw, name) for name in tw.__all__]
    classes = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, bases)}
    assert {cls for cls in classes if not inspect.isabstract(cls)} <= set(map(type, BUILT_IN))


@pytest.mark.parametrize(
    "model", [tw.LinearBallistic(), tw.RacingDiffusion(), tw.LogNormalRace(), tw.Softmax()]
)
def test_three_responses_conform(model):
    table = pd.DataFrame({"rt": [0.5, 0.6, 0.7] * 9, "choice": list("abc") * 9})
    assert "sampler against density" in check(model, tw.read(table, choice="choice"))


@dataclass(frozen=True)
class DelayedSampler(tw.Diffusion):
    """The sampler's RTs are biased upward, as under Euler discretization."""

    def sample(self, data, parameters, rng):
        draws = super().sample(data, parameters, rng)
        return draws | {"rt": draws["rt"] + 0.011}


@dataclass(frozen=True)
class UnnormalizedDensity(tw.ShiftedLogNormal):
    def log_density(self, data, parameters):
        return super().log_density(data, parameters) + 0.01


@dataclass(frozen=True)
class MissingFactor(tw.Diffusion):
    def factors(self, data, parameters):
        return super().factors(data, parameters)[1:]


@dataclass(frozen=True)
class UnseededSampler(tw.Softmax):
    def sample(self, data, parameters, rng):
        return super().sample(data, parameters, np.random.default_rng())


@dataclass(frozen=True)
class BivariateNormal(tw.ObservationModel):
    sampler_scale: float = 1.0
    timed = False

    def parameters(self, trials, time_scale):
        return {"mean": tw.Parameter(tw.Normal())}

    def outcomes(self, trials):
        return dict.fromkeys("xy", trials.table["x"].to_numpy())

    def sample(self, data, parameters, rng):
        return {name: rng.normal(parameters["mean"] * self.sampler_scale) for name in "xy"}

    def log_density(self, data, parameters):
        return sum(normal_log_density(data[name] - parameters["mean"]) for name in "xy")


@dataclass(frozen=True)
class GaussianWalk(tw.Transition):
    limits: ClassVar = {"sigma": (0, np.inf)}
    sigma: float = 0.3
    sampler_scale: float = 1.0

    def sample(self, previous, settings, space, rng):
        return rng.normal(previous, settings["sigma"] * self.sampler_scale)

    def log_density(self, value, previous, settings, space):
        return normal_log_density((value - previous) / settings["sigma"]) - np.log(settings["sigma"])


@dataclass(frozen=True)
class RunningAverage(tw.Learner):
    fault: str = ""

    def settings(self, trials):
        return {}

    def outputs(self, trials):
        return ("mean",)

    def start(self, columns, settings):
        return np.zeros((1, 1))

    def predict(self, state, trial, settings):
        return {"mean": state[:, 0] + (np.nan_to_num(trial["reward"]) if self.fault == "lookahead" else 0)}

    def update(self, state, trial, settings):
        error = trial["reward"][:, None] - state
        return state + 0.1 * (error if self.fault == "propagates_nan" else np.nan_to_num(error)), {}


class NotADataclass(tw.Softmax):
    pass


@pytest.mark.parametrize("component", [BivariateNormal(), GaussianWalk(), RunningAverage()])
def test_correct_user_defined_components_conform(component):
    assert len(check(component)) >= 5


@pytest.mark.parametrize(
    ("component", "fault"),
    [
        (DelayedSampler(), "- sampler against density: At"),
        (DelayedSampler(), "- survival: At"),
        (UnnormalizedDensity(), "- sampler against density: At"),
        (BivariateNormal(1.3), "likelihood ratios differ"),
        (MissingFactor(), "- factors: `factors` do not sum"),
        (UnseededSampler(), "only from the generator"),
        (NotADataclass(), "- storable: Decorate"),
        (GaussianWalk(sampler_scale=1.1), "- sampler against matrix: At"),
        (RunningAverage("lookahead"), "- no foresight: mean depends"),
        (RunningAverage("propagates_nan"), "- missed trials: mean is not finite"),
    ],
)
def test_injected_faults_fail_the_matching_check(component, fault):
    with pytest.raises(ConformanceError, match=fault):
        check(component)
