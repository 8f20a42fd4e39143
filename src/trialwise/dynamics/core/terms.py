"""Terms, which describe how a parameter varies over trials, and their sums and products."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from itertools import count
from numbers import Real

import numpy as np

from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.expressions import FunctionNode, SumNode, TrialExpression
from trialwise.dynamics.core.parameter import Bindable, Link, Parameter
from trialwise.errors import InputError
from trialwise.priors import Prior

type ParameterSpec = float | Prior | Term

# Values of `Term.precedence`: a term has no intercept that it must keep, a default one, or an explicit one.
NO_INTERCEPT, DEFAULT_INTERCEPT, EXPLICIT_INTERCEPT = range(3)


class Term(Bindable):
    """A latent path or a predictor. Terms can be added and subtracted, and multiplied by a constant."""

    @abstractmethod
    def bind(self, scope: BindingContext) -> TrialExpression:
        """Declare the term's unknowns in `scope`, and return its contribution on the scale of the link."""

    @property
    def is_path(self) -> bool:
        """Whether the term contains a latent path."""
        return False

    @property
    def precedence(self) -> int:
        """In a sum, the first term with the highest precedence keeps its intercept and the others lose it.

        If all have `NO_INTERCEPT`, none is changed.
        """
        return EXPLICIT_INTERCEPT if self.is_path else NO_INTERCEPT

    def __add__(self, other: ParameterSpec) -> Term:
        return _number_loadings(Sum((*_get_summands(self), *_get_summands(other))))

    def __radd__(self, other: SettingValue) -> Term:
        return Sum((other, *_get_summands(self)))

    def __mul__(self, loading: SettingValue | Term) -> Term:
        return _number_loadings(Scaled(self, loading))

    __rmul__ = __mul__

    def __neg__(self) -> Term:
        return self * -1.0

    def __sub__(self, other: float | Term) -> Term:
        return self + -other if isinstance(other, Real | Term) else NotImplemented

    def __rsub__(self, other: SettingValue) -> Term:
        return other + -self

    def __truediv__(self, divisor: float) -> Term:
        return self * (1 / divisor) if isinstance(divisor, Real) else NotImplemented


def _get_summands(description: ParameterSpec) -> tuple[ParameterSpec, ...]:
    return description.terms if isinstance(description, Sum) else (description,)


def _get_precedence(description: ParameterSpec) -> int:
    return description.precedence if isinstance(description, Term) else EXPLICIT_INTERCEPT


@dataclass(frozen=True)
class Sum(Term):
    """The sum of `terms`, of which at most one is a number or a prior."""

    terms: tuple[ParameterSpec, ...]

    @property
    def is_path(self) -> bool:
        return any(term.is_path for term in self.terms if isinstance(term, Term))

    @property
    def precedence(self) -> int:
        return max(map(_get_precedence, self.terms))

    def get_default_link(self, parameter: Parameter) -> Link | None:
        links = {term.get_default_link(parameter) for term in self.terms if isinstance(term, Term)} - {None}
        if len(links) > 1:
            raise InputError(f"The terms of {self} ask for different links. Give them the same `link`.")
        return links.pop() if links else None

    def bind(self, scope: BindingContext) -> TrialExpression:
        term_count = sum(isinstance(term, Term) for term in self.terms)
        if len(self.terms) - term_count > 1:
            raise InputError(f"{scope.name} adds up two constants, which no data can tell apart. Keep one.")
        intercept_index = [_get_precedence(term) for term in self.terms].index(self.precedence)
        is_summand = scope.is_summand or term_count > 1
        summands: list[TrialExpression] = []
        path_summands = []
        for index, term in enumerate(self.terms):
            if not isinstance(term, Term):
                summands.append(scope.declare_attribute("offset", term))
                continue
            loses_intercept = scope.has_path or (self.precedence > NO_INTERCEPT and index != intercept_index)
            summands.append(term.bind(replace(scope, has_path=loses_intercept, is_summand=is_summand)))
            if term.is_path:
                path_summands.append(summands[-1])
        if 0 < len(path_summands) < term_count:
            scope.register_component("path", SumNode(tuple(path_summands)))
        return SumNode(tuple(summands))


@dataclass(frozen=True)
class Scaled(Term):
    """The product of `term` and the static parameter `loading`, whose name ends in `index` from 2 on."""

    term: Term
    loading: SettingValue | Term
    index: int = field(default=1, repr=False, metadata={"omit_default": True})

    @property
    def is_path(self) -> bool:
        return self.term.is_path

    @property
    def precedence(self) -> int:
        return self.term.precedence

    def get_default_link(self, parameter: Parameter) -> Link | None:
        return self.term.get_default_link(parameter)

    def bind(self, scope: BindingContext) -> TrialExpression:
        attribute = "loading" if self.index == 1 else f"loading{self.index}"
        loading = scope.declare_attribute(attribute, self.loading, role="loading")
        return FunctionNode(np.multiply, (loading, self.term.bind(scope)))


def _count_inferred_loadings(description: ParameterSpec) -> int:
    if isinstance(description, Scaled):
        return isinstance(description.loading, Prior) + _count_inferred_loadings(description.term)
    return sum(map(_count_inferred_loadings, description.terms)) if isinstance(description, Sum) else 0


def _number_loadings(term: Term) -> Term:
    """Give each loading its own index, the inferred ones first. Equal names would make them one parameter."""
    inferred_indices, fixed_indices = count(1), count(1 + _count_inferred_loadings(term))

    def assign_indices(part: Term) -> Term:
        if isinstance(part, Sum):
            return Sum(tuple(assign_indices(item) if isinstance(item, Term) else item for item in part.terms))
        if not isinstance(part, Scaled):
            return part
        inner = assign_indices(part.term)
        if isinstance(part.loading, Term):  # a shared constant has a name of its own
            return Scaled(inner, part.loading)
        indices = inferred_indices if isinstance(part.loading, Prior) else fixed_indices
        return Scaled(inner, part.loading, next(indices))

    return assign_indices(term)
