"""The base class of learners, which binds a learning rule as a term."""

from dataclasses import dataclass, replace

from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import TrialExpression
from trialwise.dynamics.core.parameter import Link, Parameter
from trialwise.dynamics.core.terms import ParameterSpec, Sum, Term
from trialwise.dynamics.learners.binding import BoundLearner, declare_learner
from trialwise.dynamics.learners.feedback import get_reward_range
from trialwise.dynamics.learners.rule import LearningRule
from trialwise.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Learner(LearningRule, Term):
    """A state that each trial updates, and outputs that are computed from it.

    As a parameter's description, a learner stands for its first output; `learner["name"]` selects another.
    Equal learners in one model share their state and settings.

    A subclass is a frozen dataclass. It implements `settings`, `outputs`, `start`, `predict` and `update`,
    and holds a number, a prior, a path or None for each setting in a field of the same name.

    Parameters
    ----------
    name
        The prefix of its settings and outputs in the results.
    state
        A column whose levels have separate states. The default is the cue, if there is one.
    reset
        A column. All states are reinitialised wherever its value changes. By default they never are.
    link
        The scale on which the output is added to a parameter.
    """

    link: Link | None = None

    def get_or_declare_binding(self, scope: BindingContext) -> BoundLearner:
        """Return this learner's binding in `scope`, declaring it on first use."""
        if self.name not in scope.learners:
            trials = scope.trials
            if scope.coding is not None and scope.coding != trials.coding.kind:
                if self.responsive and "stimulus" in trials and (trials.options or len(trials.rewards) > 1):
                    raise InputError(
                        f"The model codes responses by {scope.coding} and the data do not, so the order of "
                        "the `option` and `reward` columns is unclear. Read the data as the model codes them."
                    )
                trials = replace(trials, coding=replace(trials.coding, kind=scope.coding))
            declare_learner(self, trials, scope)
        bound = scope.learners[self.name]
        if bound.learner != self:
            raise InputError(f"Two different learners are named {self.name!r}. Give each its own `name`.")
        return bound

    def bind(self, scope: BindingContext) -> TrialExpression:
        return self.get_or_declare_binding(scope).use_output(None)

    def get_default_link(self, parameter: Parameter) -> Link | None:
        return self.link

    def __getitem__(self, output: str) -> Term:
        return LearnerOutput(self, output)

    def __add__(self, other: ParameterSpec) -> Term:
        return _add_learners(self, other) or super().__add__(other)

    def get_value_range(self, trials: Trials) -> float:
        """Return the typical range of the values, by which the priors of their weights are divided."""
        if not trials.rewards:
            return 1.0
        low, high = get_reward_range(trials, type(self).__name__)
        return high - low


@dataclass(frozen=True)
class LearnerSum(Term):
    """`first + second` for learners. Each output is the sum of the outputs of that name of all `learners`."""

    learners: tuple[Learner, ...]

    @property
    def name(self) -> str:
        return self.learners[0].name

    def bind(self, scope: BindingContext) -> TrialExpression:
        return Sum(self.learners).bind(scope)

    def get_default_link(self, parameter: Parameter) -> Link | None:
        return Sum(self.learners).get_default_link(parameter)

    def __getitem__(self, output: str) -> Term:
        return Sum(tuple(learner[output] for learner in self.learners))

    def __add__(self, other: ParameterSpec) -> Term:
        return _add_learners(self, other) or super().__add__(other)

    def get_value_range(self, trials: Trials) -> float:
        return self.learners[0].get_value_range(trials)


def _add_learners(first: Learner | LearnerSum, second: ParameterSpec) -> LearnerSum | None:
    if not isinstance(second, Learner | LearnerSum):
        return None
    groups = [term.learners if isinstance(term, LearnerSum) else (term,) for term in (first, second)]
    return LearnerSum(groups[0] + groups[1])


@dataclass(frozen=True)
class LearnerOutput(Term):
    """The output named `output` of `learner`."""

    learner: Learner
    output: str

    def bind(self, scope: BindingContext) -> TrialExpression:
        return self.learner.get_or_declare_binding(scope).use_output(self.output)

    def get_default_link(self, parameter: Parameter) -> Link | None:
        return self.learner.link
