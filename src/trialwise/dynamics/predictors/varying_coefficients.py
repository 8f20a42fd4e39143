"""Regression coefficients that have their own descriptions, such as random walks or hidden states.

Coefficients that vary in the same way form a block, and blocks are independent. Within a block, the default
prior of the constants, of each state's values or of the first values is that of a static regression.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import linalg

from trialwise.arrays import Array
from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.expressions import (
    DataNode,
    SelectionNode,
    SumNode,
    TrialExpression,
    WeightedSumNode,
)
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import ParameterSpec, Term
from trialwise.dynamics.core.transition import Transition, compute_finite_bounds, declare_latent_path
from trialwise.dynamics.predictors.constant_coefficients import Coefficients, bind_constant_coefficients
from trialwise.dynamics.predictors.design_matrix import DesignMatrix
from trialwise.dynamics.predictors.effect_prior import RELATIVE_TOLERANCE, EffectPrior
from trialwise.dynamics.transitions.hidden_states import HiddenStates, StateDependentValues
from trialwise.errors import InputError
from trialwise.priors import HalfNormal, Normal, Prior

_MIXING_DECIMALS = 10


@dataclass(frozen=True)
class CoefficientBinder:
    """Binds a regression in which some coefficients are terms.

    Attributes
    ----------
    scope
        The context of the parameter, on the scale of its link.
    design
        The regressors.
    descriptions
        Each coefficient's description, or None for a constant with the default prior. The intercept is
        absent if another term replaces it.
    named_coefficients
        The coefficients that the user addressed by a name that contains a level's label.
    """

    scope: BindingContext
    design: DesignMatrix
    descriptions: Mapping[str, ParameterSpec | None]
    named_coefficients: frozenset[str]

    def bind(self) -> tuple[TrialExpression, Coefficients]:
        """Declare the unknowns and trajectories, and return the linear predictor and its coefficients."""
        penalized = {
            self._effects[index] for indices in self.design.prior.penalties.values() for index in indices
        }
        if any(isinstance(self.descriptions[name], Term) for name in penalized):
            raise InputError(
                f"The coefficients of s() in {self.scope.name} cannot change over trials. Name the others in "
                '`coefficients`, as in {"Intercept": RandomWalk()}.'
            )
        coefficients: Coefficients = {}
        summands = []
        for names in self._blocks:
            description = self.descriptions[names[0]]
            if not isinstance(description, Term):
                summand, values = self._bind_constants(self.scope, names, self.descriptions)
            elif isinstance(description, HiddenStates | StateDependentValues):
                summand, values = self._bind_states(names)
            elif self._is_default_path(names[0]):
                summand, values = self._bind_default_paths(names)
            else:
                summand, values = self._bind_term(names[0], description)
            summands.append(summand)
            coefficients |= values
        # A default path of a baseline applies at the centre, and is reported where the covariates are 0.
        for baseline, centre in zip(self.design.baselines, self._applied_centres, strict=True):
            if baseline in coefficients and self._is_default_path(baseline):
                nodes = [coefficients[name] for name in (baseline, *self._effects)]
                coefficients[baseline] = _combine_linearly(nodes, np.append(1, -centre))
        self.scope.components.update(
            {self._qualify(name): coefficients[name] for name in self.descriptions if name not in penalized}
        )
        return summands[0] if len(summands) == 1 else SumNode(tuple(summands)), coefficients

    @cached_property
    def _effects(self) -> list[str]:
        return [name for name in self.design.names if name not in self.design.baselines]

    @cached_property
    def _blocks(self) -> list[list[str]]:
        keys = {name: self._get_block_key(name) for name in self.descriptions}
        # Descriptions are compared, since not all are hashable.
        members = [tuple(other for other in keys if keys[other] == key) for key in keys.values()]
        return list(map(list, dict.fromkeys(members)))

    def _get_block_key(self, name: str) -> object:
        description = self.descriptions[name]
        if isinstance(description, HiddenStates | StateDependentValues):
            return _get_state_values(description).states
        if not isinstance(description, Term):
            return None
        return description if self._is_default_path(name) else name

    def _is_default_path(self, name: str) -> bool:
        """Whether `name` follows a continuous transition whose origin and range are left to the defaults."""
        description = self.descriptions[name]
        return (
            isinstance(description, Transition)
            and not description.is_discrete
            and description.start is None
            and description.bounds is None
            and name not in self.named_coefficients
        )

    def _has_default_constants(self, name: str) -> bool:
        description = self.descriptions[name]
        return description is None or isinstance(description, HiddenStates)

    def _qualify(self, name: str) -> str:
        return f"{self.scope.name}.{name}"

    @cached_property
    def _applied_centres(self) -> Array:
        """The (baseline, effect) centres that are subtracted from the effects' columns.

        A constant baseline stays constant where a numeric covariate is 0. A factor has no such origin, so
        the baseline is then the mean over its levels.
        """
        centres = self.design.prior.centres
        centres = centres * (
            np.abs(centres) * np.linalg.norm(self.design.prior.root, axis=1) > RELATIVE_TOLERANCE
        )
        has_factor = {
            name: bool(column.factors) and name not in self.named_coefficients
            for name, column in zip(self.design.names, self.design.columns, strict=True)
        }
        for baseline, centre in zip(self.design.baselines, centres, strict=True):
            if baseline in self.descriptions and not self._is_default_path(baseline):
                centre *= [
                    has_factor[name]
                    and self._has_default_constants(baseline)
                    and self._get_block_key(name) != self._get_block_key(baseline)
                    for name in self._effects
                ]
        return centres

    def _get_columns(self, names: list[str]) -> Array:
        """Return the (name, trial) regressors, after centring."""
        columns = dict(zip(self.design.names, self.design.matrix.T, strict=True))
        for baseline, centre in zip(self.design.baselines, self._applied_centres, strict=True):
            for name, value in zip(self._effects, centre, strict=True):
                columns[name] = columns[name] - value * columns[baseline]
        return np.array([columns[name] for name in names])

    def _get_baseline_parameter(self, block: list[str]) -> Parameter:
        """Return the declaration of the baselines in `block`, whose prior must absorb uncentred effects."""
        parameter = self.scope.parameter
        offsets = (self.design.prior.centres - self._applied_centres) * ~np.isin(self._effects, block)
        offsets = offsets[np.isin(self.design.baselines, block)]
        offset_sd = np.linalg.norm(offsets @ self.design.prior.root, axis=1).max(initial=0)
        if offset_sd <= RELATIVE_TOLERANCE:
            return parameter
        median = float(parameter.constant_prior.quantile(0.5))
        prior = Normal(median, parameter.prior_scale * math.hypot(1, offset_sd))
        return Parameter(prior, settings=parameter.settings)

    def _get_effect_parameter(self, name: str) -> Parameter:
        """Return the declaration of the effect `name`: the parameter's scales, per unit of its column."""
        parameter = self.scope.parameter
        ratio = float(np.linalg.norm(self.design.prior.root[self._effects.index(name)]))
        settings = dict(parameter.settings)
        if isinstance(sigma := settings.pop("sigma", None), HalfNormal):
            settings["sigma"] = HalfNormal(sigma.scale * ratio)
        return Parameter(Normal(0, parameter.prior_scale * ratio), settings=settings)

    def _get_coefficient_scope(self, name: str, parameter: Parameter) -> BindingContext:
        return replace(
            self.scope.for_owner(self._qualify(name)),
            parameter=parameter,
            link=self.scope.link,
            has_path=False,
            is_summand=False,
        )

    def _bind_constants(
        self, scope: BindingContext, names: list[str], values: Mapping[str, ParameterSpec | None]
    ) -> tuple[TrialExpression, Coefficients]:
        """Declare the coefficients `names` as static parameters of `scope`, with `values` or the defaults."""
        prior = self.design.prior
        is_included = np.isin(self._effects, names)
        parameter = self._get_baseline_parameter(names)
        block_prior = EffectPrior(
            prior.root[is_included] * scope.parameter.prior_scale / parameter.prior_scale,
            prior.centres[np.ix_(np.isin(self.design.baselines, names), is_included)],
            tuple(compress(prior.groups, is_included)),
            {
                smooth: tuple(int(is_included[:index].sum()) for index in indices if is_included[index])
                for smooth, indices in prior.penalties.items()
            },
        )
        return bind_constant_coefficients(
            replace(scope, parameter=parameter),
            self.design,
            block_prior,
            {name: values[name] for name in names},
            self._get_columns(names),
        )

    def _bind_states(self, names: list[str]) -> tuple[TrialExpression, Coefficients]:
        """Bind one vector of the coefficients `names` for each hidden state."""
        terms = {name: _get_state_values(self.descriptions[name]) for name in names}
        state, state_scopes = terms[names[0]].states.declare_states(self.scope)
        predictors, vectors = [], []
        for index, state_scope in enumerate(state_scopes):
            values = {
                name: term.values[index % len(term.values)] if term.values else None
                for name, term in terms.items()
            }
            predictor, vector = self._bind_constants(state_scope, names, values)
            predictors.append(predictor)
            vectors.append(vector)
        return SelectionNode(state, tuple(predictors)), {
            name: SelectionNode(state, tuple(vector[name] for vector in vectors)) for name in names
        }

    def _bind_default_paths(self, names: list[str]) -> tuple[TrialExpression, Coefficients]:
        """Bind independent paths in the basis of the default prior, which does not depend on labels."""
        transition = self.descriptions[names[0]]
        assert isinstance(transition, Transition)
        effects = [name for name in names if name in self._effects]
        groups = dict(zip(self._effects, self.design.prior.groups, strict=True))
        terms = {
            name: column.term for name, column in zip(self.design.names, self.design.columns, strict=True)
        }
        paths = []
        first_members: list[int] = []
        for name in names:
            group = [other for other in effects if groups[other] == groups.get(name)]
            parameter = self._get_effect_parameter(group[0]) if group else self.scope.parameter
            first_members += map(effects.index, group[:1])
            # A factor's contrasts are an arbitrary basis, so they share their settings. A mean is a vector.
            shares_settings = len(group) > 1 and "mean" not in transition.limits
            scope = self._get_coefficient_scope(terms[name] if shares_settings else name, parameter)
            path = replace(
                transition.build_latent_path(scope), name=self._qualify(name), owner=self._qualify(name)
            )
            paths.append(declare_latent_path(path, scope))
        mixing = np.eye(len(names))
        if effects:
            root = self.design.prior.root[np.isin(self._effects, effects)]
            is_effect = np.isin(names, effects)
            mixing[np.ix_(is_effect, is_effect)] = _compute_mixing(root, first_members)
        columns = mixing.T @ self._get_columns(names)
        coefficients = {name: _combine_linearly(paths, row) for name, row in zip(names, mixing, strict=True)}
        return WeightedSumNode(tuple(paths), tuple(map(DataNode, columns))), coefficients

    def _bind_term(self, name: str, term: Term) -> tuple[TrialExpression, Coefficients]:
        """Bind `term` as the coefficient `name` itself."""
        is_effect = name in self._effects
        parameter = self._get_effect_parameter(name) if is_effect else self._get_baseline_parameter([name])
        if isinstance(term, Transition):
            parameter = _extend_bounds(parameter, term.start)
        coefficient = term.bind(self._get_coefficient_scope(name, parameter))
        return WeightedSumNode((coefficient,), (DataNode(self._get_columns([name])[0]),)), {name: coefficient}


def _get_state_values(description: ParameterSpec | None) -> StateDependentValues:
    if isinstance(description, HiddenStates):
        return description.values()
    assert isinstance(description, StateDependentValues)
    return description


def _extend_bounds(parameter: Parameter, start: SettingValue | None) -> Parameter:
    """Return `parameter` with default bounds that do not truncate `start`. A coefficient has no limits."""
    low, high = compute_finite_bounds(parameter)
    if isinstance(start, Prior):
        start_low, start_high = compute_finite_bounds(Parameter(start))
        low, high = min(low, start_low), max(high, start_high)
    elif start is not None:
        low, high = min(low, start - (high - low) / 2), max(high, start + (high - low) / 2)
    return Parameter(parameter.prior, (low, high), settings=parameter.settings)


def _compute_mixing(root: Array, first_members: list[int]) -> Array:
    """Return the triangular map from independent coordinates to effects with covariance root @ root.T.

    Coordinate k has the marginal SD of the effect `first_members[k]`.
    """
    sds = np.linalg.norm(root, axis=1)
    triangular = linalg.rq(root / sds[:, None], mode="economic")[0]
    # Rounding errors would make independent effects depend on each other's paths.
    triangular = (triangular * np.sign(np.diagonal(triangular))).round(_MIXING_DECIMALS)
    return triangular * (sds[:, None] / sds[first_members])


def _combine_linearly(nodes: list[TrialExpression], factors: Array) -> TrialExpression:
    """Return the sum of `nodes` times the constant `factors`, without the summands that are 0."""
    indices = np.flatnonzero(factors)
    if len(indices) == 1 and factors[indices[0]] == 1:
        return nodes[indices[0]]
    return WeightedSumNode(
        tuple(nodes[index] for index in indices), tuple(DataNode(factors[[index]]) for index in indices)
    )
