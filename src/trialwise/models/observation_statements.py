"""The distribution of a trial's outcomes as a formula, and the conventions that fix its scale."""

from trialwise.models.binding import BoundModel
from trialwise.models.truncation import LAPSE_PARAMETER
from trialwise.observations.choice_models import ChoiceModel
from trialwise.observations.diffusion.base import TwoBoundModel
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

_DISTRIBUTION_NAMES = {Diffusion: "DriftDiffusion", ConflictDiffusion: "DMC", Gaussian: "Normal"}
_CONVENTIONS: dict[type, str] = {
    ConflictDiffusion: "In the diffusion model for conflict tasks (DMC), the mean evidence after s seconds "
    "is drift × s ± amplitude × (s / decay) × exp(1 − s / decay), with + on congruent trials.",
    ShrinkingSpotlight: "After s seconds, attention is normal about the target with the SD width − rate × s. "
    "With a fraction q on the target, the drift is strength on congruent trials and strength × (2q − 1) on "
    "incongruent ones.",
    LinearBallistic: "Each accumulator of the linear ballistic accumulator model starts uniformly in "
    "[0, start_range] and finishes at start_range + threshold. Its rate is Normal(rate, spread), truncated "
    "to positive values.",
    RacingDiffusion: "Each accumulator is a diffusion process with noise 1 and one boundary, at a distance "
    "that is uniform in [threshold, threshold + start_range].",
    LogNormalRace: "Each accumulator's log finishing time is Normal(location, spread).",
    ShiftedLogNormal: "log(rt − nondecision) is Normal(location, spread), for either response.",
    Softmax: "The probability of a response is proportional to exp(sensitivity × value): sensitivity is the "
    "inverse temperature.",
    TimedDecision: "The belief moves from prediction to recognition at the rate 2 × sensitivity per second. "
    "An error costs 1 and a second costs time_cost. The response time is the time of minimum posterior risk, "
    "plus nondecision, plus Normal(0, sd).",
}
_SEPARATIONS = {"linear": "(1 − collapse_rate × s)", "exponential": "exp(−collapse_rate × s)"}
_PARAMETER_CONVENTIONS = {
    "bias": "bias is the starting point as a fraction of threshold.",
    "drift_sd": "drift_sd is the SD of the drift across trials.",
    "bias_range": "bias_range is the full width of a uniform starting point.",
    "nondecision_range": "nondecision_range is the full width of a uniform non-decision time.",
}


def format_observation_formula(bound: BoundModel) -> str:
    """Return "outcomes ~ Distribution(parameters)"."""
    observation = bound.model.observation
    outcomes = observation.describe_scored_variables(bound.trials).replace(" and ", ", ")
    distribution = _DISTRIBUTION_NAMES.get(type(observation), type(observation).__name__)
    arguments = ", ".join(name for name in bound.parameters if name != LAPSE_PARAMETER)
    if type(observation) is Logistic:
        distribution, arguments = "Bernoulli", f"logistic({arguments})"
    return f"{outcomes} ~ {distribution}({arguments})"


def list_conventions(bound: BoundModel) -> list[str]:
    """Return the sentences that define the observation parameters' scales and signs."""
    observation = bound.model.observation
    sentences = (
        _list_diffusion_conventions(observation, bound) if isinstance(observation, TwoBoundModel) else []
    )
    if convention := _CONVENTIONS.get(type(observation)):
        sentences.append(convention)
    if type(observation) is Logistic:
        sentences.append(
            f"log_odds is the natural log odds of {_describe_upper_response(observation, bound)}."
        )
    if observation.timed:
        sentences.append("Times are in seconds.")
    return sentences


def _list_diffusion_conventions(observation: TwoBoundModel, bound: BoundModel) -> list[str]:
    sentences = [
        "The diffusion noise is 1 (multiply drift and threshold by 0.1 for a noise of 0.1).",
        "threshold is the full separation of the two boundaries.",
        f"The upper boundary is {_describe_upper_response(observation, bound)}.",
    ]
    if "bias" not in bound.parameters:
        sentences.append("The process starts midway between the boundaries.")
    if isinstance(observation, Diffusion):
        if observation.uses_choice_coding(bound.trials):
            target = "correct response" if observation.inputs(bound.trials) else "upper boundary"
            sentences.append(f"A positive drift points at the {target}.")
        if observation.collapse:
            sentences.append(
                f"After s seconds the separation is threshold × {_SEPARATIONS[observation.collapse]}."
            )
    return sentences + [
        sentence for name, sentence in _PARAMETER_CONVENTIONS.items() if name in bound.parameters
    ]


def _describe_upper_response(observation: ChoiceModel, bound: BoundModel) -> str:
    if not observation.uses_choice_coding(bound.trials):
        return "the correct response"
    return f"the response “{observation.get_response_labels(bound.trials)[1]}”"
