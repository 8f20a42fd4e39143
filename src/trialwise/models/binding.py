"""A model bound to one subject's trials, which is the input of every engine."""

import math
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.design_columns import DesignColumn
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.linear_transform import LinearTransform, compute_coordinates
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.reference_points import ReferencePoint
from trialwise.dynamics.core.static_parameters import StaticParameter
from trialwise.dynamics.learners.binding import BoundLearner
from trialwise.errors import InputError
from trialwise.models.likelihood import Likelihood
from trialwise.models.model import Model
from trialwise.models.omissions import Omissions, declare_omissions, has_omissions
from trialwise.models.outcome_columns import add_placeholder_outcomes
from trialwise.models.response_window import ResponseWindow, build_response_window
from trialwise.models.truncation import LAPSE_PARAMETER
from trialwise.observations.choice_models import ChoiceModel
from trialwise.priors import Normal, Prior

DEFAULT_LAPSE_RATE = 0.01
DEFAULT_TIME_SCALE = 0.55


@dataclass(frozen=True, eq=False)
class BoundModel:
    """The unknowns of a model, and the expression graph that maps them to each trial's parameters.

    Attributes
    ----------
    model, trials, time_scale
        The model, one subject's trials, and their typical response time in seconds.
    priors, fixed_values
        The static parameters that are inferred, and those that are not.
    static_parameters
        The metadata of both kinds.
    latent_paths
        The latent paths by name.
    parameters, declarations
        The expression of each observation parameter, and its range and defaults.
    components
        Further expressions to report, such as a predictor's contribution or a learner's output.
    design, design_columns
        The (trial,) arrays computed from the data, such as regressors, and their metadata.
    learners
        The learners by name, in dependency order.
    transforms
        Linear maps from independent coordinates to correlated static parameters. For the names in one,
        `priors` holds the coordinate's prior; `compute_coordinates` maps values to coordinates.
    reference_points
        The subject-specific covariate values at which static parameters are defined.
    omissions
        The omission rates among `priors`, if the trials have an inferred response limit.
    """

    model: Model
    trials: Trials
    time_scale: float
    priors: dict[str, Prior]
    fixed_values: dict[str, float]
    static_parameters: dict[str, StaticParameter]
    latent_paths: dict[str, LatentPath]
    parameters: dict[str, TrialExpression]
    declarations: dict[str, Parameter]
    components: dict[str, TrialExpression]
    design: dict[str, Array]
    design_columns: dict[str, DesignColumn]
    learners: dict[str, BoundLearner]
    transforms: tuple[LinearTransform, ...]
    reference_points: dict[str, ReferencePoint]
    omissions: Omissions | None = None

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood.from_trials(
            self.model.observation,
            self.trials,
            self.time_scale,
            self.omissions,
            self.fixed_values.get("lapse"),
        )

    @cached_property
    def response_window(self) -> ResponseWindow:
        """The deadlines and truncation limits of a timed model's trials."""
        return build_response_window(self.model.observation, self.trials)

    @cached_property
    def response_count(self) -> int:
        """The number of responses over which a lapse is uniform."""
        return self.model.observation.responses(self.trials)

    def compute_statics(self, scores: Array, fixed: Arrays | None = None) -> dict[str, Array]:
        """Return all static parameters, from (batch, prior) normal `scores`.

        Inferred ones have the shape (batch,) and fixed ones (1,). Values in `fixed` override the scores.
        """
        values = {name: prior.from_score(scores[:, k]) for k, (name, prior) in enumerate(self.priors.items())}
        fixed_statics = {name: np.array([value]) for name, value in self.fixed_values.items()}
        return fixed_statics | self.compute_parameters(values, fixed)

    def compute_parameters(self, coordinates: Arrays, fixed: Arrays | None = None) -> dict[str, Array]:
        """Return the static parameters for independent (batch,) `coordinates`, overridden by `fixed`."""
        parameters = dict(coordinates)
        fixed = dict(fixed or {})
        for transform in self.transforms:
            parameters |= transform.compute_parameters(coordinates, fixed)
        return parameters | fixed

    def compute_coordinates(self, statics: Arrays) -> dict[str, Array]:
        """Return the inverse of `compute_parameters`."""
        return compute_coordinates(self.transforms, statics)

    def compute_log_prior(self, statics: Arrays) -> Array:
        """Return the (batch,) joint prior log density of the inferred parameters in `statics`."""
        coordinates = self.compute_coordinates(statics)
        densities = [prior.log_density(coordinates[name]) for name, prior in self.priors.items()]
        return np.sum(densities, axis=0) - sum(transform.log_determinant for transform in self.transforms)

    def evaluate_parameters(self, latents: Latents) -> dict[str, Array]:
        """Return each trial's observation parameters, as arrays that broadcast to (batch, trial)."""
        return {name: node.evaluate(latents) for name, node in self.parameters.items()}

    @cached_property
    def reported_expressions(self) -> dict[str, TrialExpression]:
        """The expressions that have trajectories: parameters, components and latent paths of other names."""
        expressions = self.parameters | self.components
        return expressions | {
            name: path.expression for name, path in self.latent_paths.items() if name not in expressions
        }

    @property
    def has_lapses(self) -> bool:
        return "lapse" in self.priors or self.fixed_values["lapse"] > 0

    def log_likelihood(self, statics: Arrays, paths: Arrays | None = None) -> Array:
        """Return the (batch, trial) log likelihood, given (batch,) `statics` and (batch, trial) `paths`."""
        latents = Latents(statics, paths or {})
        return self.likelihood.compute_pointwise_log_likelihood(self.evaluate_parameters(latents), statics)


def compute_median_rt(trials: Trials) -> float:
    """Return the default `time_scale`: the median of the scored response times, in seconds."""
    times = trials["rt"][trials["scored"] & np.isfinite(trials["rt"])] if "rt" in trials else ()
    return float(np.median(times)) if len(times) else DEFAULT_TIME_SCALE


def bind_model(
    model: Model, trials: Trials, time_scale: float | None = None, *, simulates_history: bool = False
) -> BoundModel:
    """Bind a model to one subject's trials, or to a design that has no outcomes yet.

    Parameters
    ----------
    model
        The model.
    trials
        The trials. The clock and the response limit are those that `annotate_recording` added to them.
    time_scale
        The response time in seconds that default priors are scaled to; by default the trials' median.
    simulates_history
        Whether to add the nodes through which `SimulatedHistory` replaces lagged outcomes.

    Returns
    -------
    BoundModel
        The model's unknowns and expression graph.
    """
    time_scale = compute_median_rt(trials) if time_scale is None else time_scale
    if not 0 < time_scale < math.inf:
        raise InputError(f"`time_scale` must be a positive number of seconds; got {time_scale}.")
    observation = model.observation
    declarations = observation.parameters(trials, time_scale)
    if unknown := [name for name in model.parameters if name not in declarations]:
        raise InputError(
            f"{type(observation).__name__} has no parameter {unknown[0]!r} for these data. "
            f"Its parameters are {', '.join(declarations)}."
        )
    if model.lapse and not (observation.timed or isinstance(observation, ChoiceModel)):
        raise InputError(
            f"Lapses are random responses or response times, and {type(observation).__name__} scores neither."
        )
    coding = getattr(observation, "coding", None)
    scope = BindingContext(
        trials,
        time_scale,
        "",
        Parameter(Normal()),
        coding=coding,
        design_state=model.design_state,
        get_history_trials=cache(partial(add_placeholder_outcomes, observation, trials, time_scale)),
        simulates_history=simulates_history,
    )
    parameters = {
        name: scope.for_owner(name).bind_parameter(declarations[name], model.parameters.get(name))
        for name in declarations
    }
    default_lapse_rate = DEFAULT_LAPSE_RATE if observation.timed else 0.0
    lapse_rate = scope.declare_static(
        "lapse", default_lapse_rate if model.lapse is None else model.lapse, (0, 1), role="lapse"
    )
    if observation.timed and trials.coding.truncation and isinstance(model.lapse, Prior):
        parameters[LAPSE_PARAMETER] = lapse_rate
        declarations = declarations | {LAPSE_PARAMETER: Parameter(model.lapse)}
    omissions = declare_omissions(scope) if observation.timed and has_omissions(trials) else None
    return BoundModel(
        model,
        trials,
        time_scale,
        priors={name: value for name, value in scope.statics.items() if isinstance(value, Prior)},
        fixed_values={
            name: float(value) for name, value in scope.statics.items() if not isinstance(value, Prior)
        },
        static_parameters=scope.static_parameters,
        latent_paths=scope.latent_paths,
        parameters=parameters,
        declarations=declarations,
        components=scope.components,
        design=scope.design,
        design_columns=scope.design_columns,
        learners=scope.learners,
        transforms=tuple(scope.transforms),
        reference_points={name: point for name, point in scope.reference_points.items() if point},
        omissions=omissions,
    )
