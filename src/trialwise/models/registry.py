"""The tags under which built-in components are stored.

Tags and the components' field names are part of the stored format. A tag stays when its class is moved or
renamed. Renaming a field needs a migration.
"""

from trialwise import priors
from trialwise.dynamics.core.links import LinkScalePrior
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import Scaled, Sum
from trialwise.dynamics.learners.base import LearnerOutput, LearnerSum
from trialwise.dynamics.learners.choice_kernel import ChoiceKernel
from trialwise.dynamics.learners.delta import DeltaRule
from trialwise.dynamics.learners.hgf import HierarchicalGaussianFilter
from trialwise.dynamics.learners.kalman import KalmanLearner
from trialwise.dynamics.learners.observers import (
    DynamicObserver,
    Recognition,
    StaticObserver,
    VolatileObserver,
)
from trialwise.dynamics.learners.pearce_hall import PearceHall
from trialwise.dynamics.learners.scaled_value import ScaledValue
from trialwise.dynamics.predictors.by_condition import By
from trialwise.dynamics.predictors.by_cue import ByCue
from trialwise.dynamics.predictors.pooled_start import PooledStart
from trialwise.dynamics.predictors.practice import Practice
from trialwise.dynamics.predictors.regression import Modulated, Regression
from trialwise.dynamics.transitions.binned import Binned
from trialwise.dynamics.transitions.hidden_states import HiddenStates, StateDependentValues
from trialwise.dynamics.transitions.mean_reverting import MeanReverting
from trialwise.dynamics.transitions.random_walks import JumpingWalk, LevyFlight, RandomWalk, RegimeSwitching
from trialwise.dynamics.transitions.shared import Shared
from trialwise.models.model import Model
from trialwise.observations.diffusion.dmc import ConflictDiffusion
from trialwise.observations.diffusion.model import Diffusion
from trialwise.observations.diffusion.spotlight import ShrinkingSpotlight
from trialwise.observations.gaussian import Gaussian
from trialwise.observations.logistic import Logistic
from trialwise.observations.lognormal import ShiftedLogNormal
from trialwise.observations.race.linear_ballistic import LinearBallistic
from trialwise.observations.race.lognormal_race import LogNormalRace
from trialwise.observations.race.racing_diffusion import RacingDiffusion
from trialwise.observations.softmax import Softmax
from trialwise.observations.timed_decision import TimedDecision

COMPONENT_TYPES: dict[str, type] = {
    "Model": Model,
    "Parameter": Parameter,
    # Observation models
    "ConflictDiffusion": ConflictDiffusion,
    "Diffusion": Diffusion,
    "Gaussian": Gaussian,
    "LinearBallistic": LinearBallistic,
    "Logistic": Logistic,
    "LogNormalRace": LogNormalRace,
    "RacingDiffusion": RacingDiffusion,
    "ShiftedLogNormal": ShiftedLogNormal,
    "ShrinkingSpotlight": ShrinkingSpotlight,
    "Softmax": Softmax,
    "TimedDecision": TimedDecision,
    # Transitions
    "Binned": Binned,
    "HiddenStates": HiddenStates,
    "JumpingWalk": JumpingWalk,
    "LevyFlight": LevyFlight,
    "MeanReverting": MeanReverting,
    "RandomWalk": RandomWalk,
    "RegimeSwitching": RegimeSwitching,
    # Predictors, and combinations of terms
    "By": By,
    "ByCue": ByCue,
    "InStates": StateDependentValues,
    "Modulated": Modulated,
    "PooledStart": PooledStart,
    "Practice": Practice,
    "Regression": Regression,
    "Scaled": Scaled,
    "Shared": Shared,
    "Sum": Sum,
    # Learners
    "ChoiceKernel": ChoiceKernel,
    "DeltaRule": DeltaRule,
    "DynamicObserver": DynamicObserver,
    "HierarchicalGaussianFilter": HierarchicalGaussianFilter,
    "KalmanLearner": KalmanLearner,
    "LearnerSum": LearnerSum,
    "Output": LearnerOutput,
    "PearceHall": PearceHall,
    "Recognition": Recognition,
    "ScaledValue": ScaledValue,
    "StaticObserver": StaticObserver,
    "VolatileObserver": VolatileObserver,
    # Priors
    "Beta": priors.Beta,
    "Gamma": priors.Gamma,
    "GammaPrecision": priors.GammaPrecision,
    "HalfNormal": priors.HalfNormal,
    "Linked": LinkScalePrior,
    "LogNormal": priors.LogNormal,
    "Normal": priors.Normal,
    "Truncated": priors.Truncated,
    "Uniform": priors.Uniform,
}
COMPONENT_TAGS = {component_type: tag for tag, component_type in COMPONENT_TYPES.items()}
