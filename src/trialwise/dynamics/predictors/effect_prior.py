"""The default prior of regression coefficients, which is exchangeable over the levels of each factor.

It is independent in a basis that is invariant to relabelling: orthonormal sum-to-zero contrasts (Rouder et
al., 2012), and numeric covariates measured from their origin. The coefficients are a linear function of it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy import linalg

from trialwise.arrays import Array
from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.covariates import compute_covariate_scale, find_covariate_origin
from trialwise.dynamics.core.linear_transform import LinearTransform
from trialwise.dynamics.predictors.roughness import get_penalized_coefficient_sd
from trialwise.dynamics.predictors.smooth_basis import find_smooth_columns, find_unpenalized_columns
from trialwise.priors import Normal, Prior

# A relative difference below this is rounding error.
RELATIVE_TOLERANCE = 1e-8


@dataclass(frozen=True)
class EffectPrior:
    """The joint prior of a design's effects, which are its coefficients other than the baselines.

    Attributes
    ----------
    root
        (effect, effect). The covariance is root @ root.T, in units of the parameter's prior variance.
    centres
        (baseline, effect). The parameter's own prior applies to baselines + centres @ effects.
    groups
        For each effect, as in `LinearTransform`.
    penalties
        For each smooth, such as "s(trial)", the indices of the effects that share its roughness. Their
        covariance is in units of the squared roughness.
    """

    root: Array
    centres: Array
    groups: tuple[int, ...]
    penalties: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @staticmethod
    def from_levels(level_count: int) -> EffectPrior:
        """Return the prior of one factor's differences from its first level."""
        contrasts = _build_contrasts(level_count)
        centres = np.full((1, level_count - 1), 1 / level_count)
        return EffectPrior(contrasts[1:] - contrasts[0], centres, (0,) * (level_count - 1))

    @staticmethod
    def from_design(
        matrix: Array, baselines: list[int], spec: Any, factors: Mapping[str, Array]
    ) -> EffectPrior:
        """Return the prior for a (trial, coefficient) `matrix` that formulaic built from `spec`.

        `factors` has each factor's level indices (trial,) or numeric columns (trial, column). The columns
        that no smooth penalises must have full rank.
        """
        smooths = find_smooth_columns(spec)
        unpenalized = find_unpenalized_columns(spec)
        term_indices = {
            term: [unpenalized.index(index) for index in indices if index in unpenalized]
            for term, indices in spec.term_indices.items()
        }
        linear_factors = {call: factors[call][:, :1] for call in smooths}
        linear_prior = EffectPrior._from_unpenalized_design(
            matrix[:, unpenalized],
            [unpenalized.index(index) for index in baselines],
            [(term, term_indices[term.term]) for term in spec.structure],
            {**factors, **linear_factors},
        )
        is_effect = ~np.isin(np.arange(matrix.shape[1]), baselines)
        effect_indices = np.cumsum(is_effect) - 1
        return linear_prior._add_penalized_effects(
            effect_indices[[index for index in unpenalized if is_effect[index]]],
            {call: effect_indices[columns] for call, columns in smooths.items()},
            {call: compute_covariate_scale(column[:, 0]) for call, column in linear_factors.items()},
        )

    def _add_penalized_effects(
        self, indices: Array, smooths: Mapping[str, Array], linear_scales: Mapping[str, float]
    ) -> EffectPrior:
        """Move the effects to `indices`, and repeat the prior of each smooth's slopes for its other degrees.

        `smooths` has (curve, degree) effect indices, and `linear_scales` each linear column's typical change.
        """
        effect_count = len(indices) + sum(effects[:, 1:].size for effects in smooths.values())
        root = np.zeros((effect_count, effect_count))
        root[np.ix_(indices, indices)] = self.root
        centres = np.zeros((len(self.centres), effect_count))
        centres[:, indices] = self.centres
        groups = np.arange(effect_count)
        groups[indices] = indices[list(self.groups)]
        for call, effects in smooths.items():
            slopes, *penalized = effects.T
            for degree_effects in penalized:
                root[np.ix_(degree_effects, degree_effects)] = (
                    root[np.ix_(slopes, slopes)] * linear_scales[call]
                )
                groups[degree_effects] = degree_effects[np.searchsorted(slopes, groups[slopes])]
        penalties = {call: tuple(effects[:, 1:].ravel().tolist()) for call, effects in smooths.items()}
        return EffectPrior(root, centres, tuple(groups.tolist()), penalties)

    @staticmethod
    def _from_unpenalized_design(
        matrix: Array,
        baselines: list[int],
        terms: Sequence[tuple[Any, list[int]]],
        factors: Mapping[str, Array],
    ) -> EffectPrior:
        """`terms` pairs the structure of each of formulaic's terms with its columns in `matrix`."""
        effects = [index for index in range(matrix.shape[1]) if index not in baselines]
        ordered = matrix[:, baselines + effects]
        orthonormal, triangular = np.linalg.qr(ordered)
        blocks = [ordered[:, : len(baselines)]]
        groups: list[int] = []
        start = len(baselines)
        for term, indices in terms:
            if indices == baselines or not indices:
                continue
            stop = start + len(indices)
            coded = [_encode_term(part, factors, orthonormal[:, :start]) for part in term.scoped_terms]
            columns = np.hstack([block for block, _ in coded])
            if columns.shape[1] != len(indices) or not _is_spanned(columns, orthonormal[:, :stop]):
                # User-defined contrasts of lower rank are numeric covariates.
                coded = [(_standardize_columns(matrix[:, indices], shift=bool(baselines)), False)]
            for block, is_grouped in coded:
                first = len(groups)
                groups += [first if is_grouped else first + index for index in range(block.shape[1])]
                blocks.append(block)
            start = stop
        basis_change = linalg.solve_triangular(triangular, orthonormal.T @ np.hstack(blocks))
        baseline_count = len(baselines)
        root = basis_change[baseline_count:, baseline_count:]
        return EffectPrior(
            root, -np.linalg.solve(root.T, basis_change[:baseline_count, baseline_count:].T).T, tuple(groups)
        )


def _build_contrasts(level_count: int) -> Array:
    """Return (level, contrast) codes under which the difference between any two levels has variance 1."""
    return linalg.helmert(level_count).T / math.sqrt(2)


def _standardize_columns(columns: Array, *, shift: bool) -> Array:
    origins = [find_covariate_origin(column) if shift else 0.0 for column in columns.T]
    scales = [compute_covariate_scale(column) or abs(column[0]) or 1.0 for column in columns.T]
    return (columns - origins) / scales


def _is_spanned(columns: Array, orthonormal: Array) -> bool:
    residuals = columns - orthonormal @ (orthonormal.T @ columns)
    return bool(
        (np.linalg.norm(residuals, axis=0) <= RELATIVE_TOLERANCE * np.linalg.norm(columns, axis=0)).all()
    )


def _encode_term(term: Any, factors: Mapping[str, Array], lower_order: Array) -> tuple[Array, bool]:
    """Return a term's columns in the exchangeable basis, and whether they form one group.

    A covariate is shifted to its origin only if the `lower_order` columns absorb the shift, since the model
    would otherwise change.
    """
    row_count = len(lower_order)

    def multiply_rowwise(codings: Sequence[Array]) -> Array:
        return reduce(
            lambda left, right: (right[:, :, None] * left[:, None]).reshape(row_count, -1),
            codings,
            np.ones((row_count, 1)),
        )

    codings = []
    numeric = {}
    is_grouped = False
    for index, scoped in enumerate(term.factors):
        values = factors[scoped.factor.expr]
        if values.ndim == 2:
            numeric[index] = values
            codings.append(_standardize_columns(values, shift=False))
            continue
        level_count = int(values.max()) + 1
        codings.append((_build_contrasts(level_count) if scoped.reduced else np.eye(level_count))[values])
        is_grouped |= scoped.reduced and level_count > 2
    is_shifted = True
    for index, values in numeric.items():
        shifted = [*codings[:index], _standardize_columns(values, shift=True), *codings[index + 1 :]]
        difference = [
            *codings[:index],
            (shifted[index] - codings[index])[:1].repeat(row_count, 0),
            *codings[index + 1 :],
        ]
        if _is_spanned(multiply_rowwise(difference), lower_order):
            codings = shifted
        else:
            is_shifted = False
    columns = multiply_rowwise(codings)
    if not is_shifted and len(numeric) == len(codings) and _is_spanned(multiply_rowwise([]), lower_order):
        columns = _standardize_columns(columns, shift=True)
    return columns, is_grouped


def declare_coefficients(
    scope: BindingContext,
    names: Sequence[str],
    baselines: Sequence[str],
    prior: EffectPrior,
    overrides: Mapping[str, SettingValue],
    declare: Callable[[str, SettingValue], object],
) -> None:
    """Declare coefficients, and add the transform that correlates them to `scope`.

    Parameters
    ----------
    scope
        The context of the parameter.
    names
        The names of the static parameters.
    baselines
        Those of `names` that have the parameter's own prior. The others are the effects of `prior`.
    prior
        The default joint prior of the effects.
    overrides
        A fixed value or a prior for some of `names`, which are then independent of the others.
    declare
        Declares one coefficient, given its name and its value or prior.
    """
    effects = [name for name in names if name not in baselines]
    default_indices = [index for index, name in enumerate(effects) if name not in overrides]
    scales = np.full(len(effects), scope.parameter.prior_scale)
    for indices in prior.penalties.values():
        scales[list(indices)] = get_penalized_coefficient_sd(scope)
    baseline_count = len(baselines)
    sds = np.ones(len(effects))
    mixing = np.eye(len(effects))
    if default_indices:
        triangular = linalg.rq(prior.root[default_indices], mode="economic")[0]
        sds[default_indices] = np.linalg.norm(triangular, axis=1)
        mixing[np.ix_(default_indices, default_indices)] = (
            triangular * np.sign(np.diagonal(triangular)) / sds[default_indices]
        )
    settings: dict[str, SettingValue] = dict.fromkeys(baselines, scope.parameter.constant_prior)
    settings |= {name: Normal(0, float(sd)) for name, sd in zip(effects, scales * sds, strict=True)}
    settings |= overrides
    for name in names:
        declare(name, settings[name])
    for smooth, indices in prior.penalties.items():
        for name in {effects[index] for index in indices} - overrides.keys():
            record = scope.static_parameters[name]
            scope.static_parameters[name] = replace(record, penalty=f"{scope.name}.{smooth}")

    ordered = [*baselines, *effects]
    matrix = linalg.block_diag(np.eye(baseline_count), mixing)
    for index, name in enumerate(baselines):
        if name not in overrides:
            matrix[index, baseline_count:] = -prior.centres[index] @ mixing
    units = np.concatenate([np.ones(baseline_count), sds])
    if np.allclose(matrix * units / units[:, None], np.eye(len(ordered)), rtol=0, atol=RELATIVE_TOLERANCE):
        return
    inferred_indices = [index for index, name in enumerate(ordered) if isinstance(settings[name], Prior)]
    fixed_values = np.array(
        [0.0 if index in inferred_indices else settings[name] for index, name in enumerate(ordered)]
    )
    # A negative group is a parameter's own.
    groups = [
        prior.groups[index - baseline_count] if index - baseline_count in default_indices else -1 - index
        for index in inferred_indices
    ]
    scope.transforms.append(
        LinearTransform(
            tuple(ordered[index] for index in inferred_indices),
            matrix[np.ix_(inferred_indices, inferred_indices)],
            (matrix @ fixed_values)[inferred_indices],
            tuple(groups),
        )
    )
