"""A bound model written as formulas, with its priors as distributions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trialwise.dynamics.core.expressions import InverseLinkNode, TrialExpression
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.static_parameters import StaticParameter
from trialwise.dynamics.core.terms import Scaled, Sum, Term
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.learners.base import Learner, LearnerOutput, LearnerSum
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
from trialwise.models.binding import BoundModel
from trialwise.models.notation import format_interval, format_number, format_prior, format_prior_statement
from trialwise.models.observation_statements import format_observation_formula, list_conventions

# The distribution of a path's value, from its previous value `last` and the names of its settings.
_STEP_TEMPLATES: dict[type, str] = {
    RandomWalk: "~ Normal({last}, {sigma})",
    LevyFlight: "~ Stable(location {last}, scale {sigma} / √2, stability {alpha})",
    JumpingWalk: "~ Normal({last}, {sigma}), or with probability {jump} a draw from {landing}",
    RegimeSwitching: "= {last}, or with probability {jump} a draw from {landing}",
    MeanReverting: "~ Normal({last} + {reversion} × ({mean} − {last}), {sigma})",
    Binned: "= {last} within a bin, and otherwise a draw from {landing}",
}
_LEARNING_RULES: dict[type, str] = {
    DeltaRule: "value ← value + rate × (reward − value)",
    PearceHall: "value ← value + rate × associability × (reward − value), where associability moves "
    "towards |reward − value| / error_scale at associability_rate",
    KalmanLearner: "value ← value + gain × (reward − value), where gain = variance / (variance + "
    "observation_variance), and variance ← (1 − gain) × variance + diffusion_variance",
    ChoiceKernel: "trace ← trace + rate × (chosen − trace), and value = weight × trace",
    HierarchicalGaussianFilter: "hierarchical Gaussian filter of the stimulus",
    StaticObserver: "Bayesian observer for whom the log odds of the stimulus are constant",
    DynamicObserver: "Bayesian observer for whom the log odds of the stimulus follow a random walk",
    VolatileObserver: "Bayesian observer for whom the log odds of the stimulus and their log volatility "
    "follow random walks",
}
_LEARNER_SETTING_NOTES = {
    "loss_rate": "loss_rate replaces rate for negative prediction errors",
    "decay": "unchosen values move towards initial at the rate decay",
}


class Equation(NamedTuple):
    """One line of a model's statement, and a `note` that may be empty."""

    text: str
    note: str = ""


@dataclass(frozen=True)
class ModelStatement:
    """A model in statistical notation. All strings are plain text, and may contain the user's names.

    Attributes
    ----------
    equations
        The distribution of the outcomes, and how each parameter, latent path and learner varies over trials.
        A predictor with "~" is in R's formula notation.
    priors
        The prior or fixed value of each static parameter. The second argument of Normal is its SD.
    conventions
        Sentences that define the parameters' scales and signs.
    """

    equations: list[Equation]
    priors: list[Equation]
    conventions: list[str]


def build_model_statement(bound: BoundModel) -> ModelStatement:
    """Write `bound` as formulas. Default priors are those at its time scale."""
    writer = _FormulaWriter(bound)
    equations = [
        Equation(
            format_observation_formula(bound),
            "mixed with random responses, with probability lapse" * bound.has_lapses,
        )
    ]
    for name, node in bound.parameters.items():
        description = bound.model.parameters.get(name, bound.declarations[name].value)
        equations += writer.write_parameter(name, description, node)
    for name, bound_learner in bound.learners.items():
        learner = bound_learner.learner
        notes = [
            note for setting, note in _LEARNER_SETTING_NOTES.items() if setting in bound_learner.settings
        ]
        notes += [f"separately for each {learner.state}"] * bool(learner.state)
        notes += [f"reset when {learner.reset} changes"] * bool(learner.reset)
        rule = _LEARNING_RULES.get(type(learner), type(learner).__name__)
        equations.append(Equation(f"{name}: {rule}", "; ".join(notes)))
        for setting, node in bound_learner.settings.items():
            equations += writer.write_parameter(f"{name}.{setting}", getattr(learner, setting), node)
    for name, path in bound.latent_paths.items():
        equations += _write_path(writer.path_symbols.get(name, name), path)
    return ModelStatement(equations, list(_iterate_priors(bound)), list_conventions(bound))


@dataclass
class _FormulaWriter:
    """Writes terms, and records in `path_symbols` the paths that are only a part of their parameter."""

    bound: BoundModel
    path_symbols: dict[str, str] = field(default_factory=dict)
    _notes: list[str] = field(default_factory=list)
    _has_regression: bool = False

    def write_parameter(self, name: str, description: object, node: TrialExpression) -> list[Equation]:
        """Return the formula of `name`. A constant has only its prior, and a plain path only its steps."""
        if not _needs_formula(description):
            return []
        self._notes, self._has_regression = [], False
        link = node.link if isinstance(node, InverseLinkNode) else "identity"
        if isinstance(description, Modulated) and name in self.bound.declarations:
            link = description.regression.get_default_link(self.bound.declarations[name])
            baseline = _apply_link(link, self._write_term(description.baseline, name, "baseline", "baseline"))
            right = f"{baseline} + {self._write_term(description.regression, name)}"
        else:
            right = self._write_term(description, name)
        relation = "~" if self._has_regression else "="
        return [Equation(f"{_apply_link(link, f'{name}(t)')} {relation} {right}", "; ".join(self._notes))]

    def _write_term(self, term: object, name: str, attribute: str = "offset", label: str = "path") -> str:
        """Write `term` of the parameter `name`. A constant is `name.attribute`, and a path `name[label]`."""
        match term:
            case Sum() | LearnerSum():
                summands = term.terms if isinstance(term, Sum) else term.learners
                return " + ".join(self._write_term(summand, name) for summand in summands)
            case Scaled():
                loading = self._write_term(term.loading, name, "loading")
                return f"{loading} × {self._write_factor(term.term, name)}"
            case Regression():
                return self._write_regression(term, name)
            case Modulated():
                baseline = self._write_term(term.baseline, name, "baseline", "baseline")
                return f"{baseline} + {self._write_regression(term.regression, name)}"
            case By():
                return self._write_levels(term, name)
            case ByCue():
                return f"{name}[cue(t)]" if "cue" in self.bound.trials else "a constant"
            case Practice():
                self._notes.append(f"n is {term.counter}")
                decay = f"exp(−{name}.rate × (n − 1))" if term.shape == "exponential" else f"n^(−{name}.rate)"
                return f"{name}.asymptote + ({name}.initial − {name}.asymptote) × {decay}"
            case HiddenStates() | StateDependentValues():
                if any(record.role == "gap" for record in self._list_records(name)):
                    self._notes.append("each state's value is the previous state's plus its rise")
                return f"{name}[{_get_chain_name(term)}(t)]"
            case Shared():
                return f"{term.name}(t)" if term.is_path else term.name
            case PooledStart():
                self._notes.append(f"shifted on its link scale to begin at {name}.start")
                return self._write_term(term.transition, name)
            case Transition():
                return f"{self.path_symbols.setdefault(name, f'{name}[{label}]')}(t)"
            case Learner():
                return f"{term.name}.{self.bound.learners[term.name].outputs[0]}(t)"
            case LearnerOutput():
                return f"{term.learner.name}.{term.output}(t)"
            case ScaledValue():
                value = self._write_factor(term.learner[term.output] if term.output else term.learner, name)
                return f"{term.learner.name}.base + {term.learner.name}.gain × {value}"
            case Recognition():
                return "the probability, given the stimulus, that its category is 1"
            case Term():
                return f"{type(term).__name__}(t)"
        return f"{name}.{attribute}"

    def _write_factor(self, term: Term, name: str) -> str:
        text = self._write_term(term, name)
        return f"({text})" if " + " in text else text

    def _list_records(self, owner: str) -> list[StaticParameter]:
        return [record for record in self.bound.static_parameters.values() if record.owner == owner]

    def _write_regression(self, regression: Regression, name: str) -> str:
        self._has_regression = True
        for description in regression.coefficient_descriptions:
            if isinstance(description, HiddenStates | StateDependentValues):
                note = f"coefficients depend on {_get_chain_name(description)}(t)"
            elif isinstance(description, Term):
                note = "coefficients vary over trials" + " as below" * description.is_path
            else:
                continue
            self._notes += [note] * (note not in self._notes)
        return regression.formula.strip()

    def _write_levels(self, term: By, name: str) -> str:
        symbol = f"{name}[{term.column}(t)]"
        descriptions = (
            term.description if isinstance(term.description, Mapping) else {"level": term.description}
        )
        for level, description in descriptions.items():
            if _needs_formula(description):
                self._notes.append(f"{name}[{level}] is {self._write_term(description, f'{name}[{level}]')}")
        if any(record.role == "difference" for record in self._list_records(name)):
            self._notes.append(f"{symbol} is a difference between levels")
        return symbol


def _needs_formula(description: object) -> bool:
    is_plain_path = isinstance(description, Transition) and not description.is_discrete
    return isinstance(description, Term) and not is_plain_path


def _apply_link(link: str, text: str) -> str:
    return text if link == "identity" else f"{link}({text})"


def _write_path(symbol: str, path: LatentPath) -> list[Equation]:
    """Return the distributions of the steps and of the first value of `path`, which is written `symbol`."""
    space, transition = path.space, path.transition
    notes = []
    if isinstance(transition, Binned):
        notes.append(
            f"a bin is {transition.by} trials" if isinstance(transition.by, int) else f"by {transition.by}"
        )
    elif reset_probability := path.reset_probabilities.max():
        notes.append(f"redrawn with probability {format_number(reset_probability)} when a session begins")
    settings = ", ".join(path.settings.values())
    if space.state_count:
        notes.append(f"its transition probabilities are set by {settings}")
        return [Equation(f"{symbol}(t) ~ Markov chain with {space.state_count} states", "; ".join(notes))]
    last = f"{symbol}(t − 1)"
    if template := _STEP_TEMPLATES.get(type(transition)):
        step = template.format(last=last, landing=format_prior(space.landing), **path.settings)
    else:
        step = f"~ {type(transition).__name__}({', '.join([last, *path.settings.values()])})"
    notes.insert(0, f"clipped to {format_interval(*space.bounds)}")
    return [
        Equation(f"{symbol}(t) {step}", "; ".join(notes)),
        Equation(format_prior_statement(f"{symbol}(1)", space.start)),
    ]


def _iterate_priors(bound: BoundModel) -> Iterator[Equation]:
    """Yield a line for each static parameter, and one for all penalised coefficients of a smooth."""
    transform_notes = _describe_transforms(bound)
    smooths = set()
    for name, value in (bound.priors | bound.fixed_values).items():
        record = bound.static_parameters[name]
        notes = ["fixed"] * (name in bound.fixed_values)
        text = format_prior_statement(record.penalty or name, value)
        # A statement about exp(name) or logistic(name) shows its scale already.
        if record.scale != "identity" and text.startswith(record.penalty or name):
            notes.append(f"on the {record.scale} scale")
        if record.penalty is None:
            notes += [transform_notes[name]] if name in transform_notes else []
            yield Equation(text, "; ".join(notes))
        elif record.penalty not in smooths:
            smooths.add(record.penalty)
            notes.append("each penalised spline coefficient")
            notes += ["it is then multiplied by the roughness"] * (not bound.model.design_state.is_pooled)
            yield Equation(text, "; ".join(notes))


def _describe_transforms(bound: BoundModel) -> dict[str, str]:
    """Return a note for each parameter whose entry in `bound.priors` is not its independent prior."""
    notes = {}
    for transform in bound.transforms:
        is_effect = np.array(transform.groups) >= 0
        is_mixed = ~np.isclose(transform.matrix, np.eye(len(transform.names)))
        is_correlated = is_mixed[:, is_effect].any(axis=1) | is_mixed[is_effect].any(axis=0)
        for name, effect, correlated in zip(transform.names, is_effect, is_correlated, strict=True):
            if correlated:
                notes[name] = (
                    "marginal prior; the joint prior is exchangeable over levels"
                    if effect
                    else "the prior holds at the centre of the design"
                )
    return notes


def _get_chain_name(term: HiddenStates | StateDependentValues) -> str:
    return term.name if isinstance(term, HiddenStates) else term.states.name
