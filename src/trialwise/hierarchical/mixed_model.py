"""The population-level effects and the subjects' deviations that a model's formulas and options imply."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, combinations, count

import numpy as np

from trialwise.arrays import Array
from trialwise.data.cells import format_values
from trialwise.data.trials import Trials
from trialwise.dynamics.predictors.design_matrix import INTERCEPT
from trialwise.dynamics.predictors.mixed_formula import FormulaTerm
from trialwise.errors import InputError
from trialwise.hierarchical.between_subjects import (
    BetweenFactor,
    BetweenTerm,
    FactorValues,
    read_between_column,
    read_between_factor,
    require_estimable,
)
from trialwise.hierarchical.specification import DeviationBlock
from trialwise.hierarchical.structure import FormulaTarget, ModelStructure, is_part_of
from trialwise.hierarchical.subspaces import (
    find_nonzero_rows,
    is_in_span,
    orthonormalize,
    remove_span,
    split_axes,
)
from trialwise.priors import Prior


@dataclass(frozen=True)
class PopulationOptions:
    """The arguments `between`, `correlations` and `population_priors` of `fit`."""

    between: tuple[str, ...] = ()
    correlations: bool = True
    priors: Mapping[str, Prior] = field(default_factory=dict)

    def __post_init__(self) -> None:
        priors = self.priors
        if not (isinstance(priors, Mapping) and all(isinstance(prior, Prior) for prior in priors.values())):
            raise InputError(
                "`population_priors` must map rows of population.csv to priors, as in "
                f'{{"sd(drift)": HalfNormal(0.5)}}; got {priors!r}.'
            )


@dataclass(frozen=True, eq=False)
class EffectGroup:
    """The effects of a between-subject `term` along (coordinate, direction) `directions`.

    `indices` is the (code, direction) array of their indices among all effects.
    """

    term: BetweenTerm
    directions: Array
    indices: Array


@dataclass(frozen=True, eq=False)
class MixedModel:
    """A linear mixed model of the subjects' pooling coordinates, before any prior is replaced.

    Attributes
    ----------
    structure : ModelStructure
    subjects : tuple of str
    effect_groups : list of EffectGroup
        The first holds the population means. Each effect has a standard normal prior.
    deviation_blocks : list of DeviationBlock
    """

    structure: ModelStructure
    subjects: tuple[str, ...]
    effect_groups: list[EffectGroup]
    deviation_blocks: list[DeviationBlock]

    @staticmethod
    def from_structure(
        structure: ModelStructure, trials: Trials, subjects: Sequence[str], options: PopulationOptions
    ) -> MixedModel:
        """Build the model of `subjects`, whose between-subject columns are in `trials`.

        Raises
        ------
        InputError
            If a between-subject column is invalid, or a term cannot be estimated.
        """
        groups = _build_effect_groups(structure, _FactorReader(trials, subjects), options.between)
        is_affected = np.array([find_nonzero_rows(group.directions) for group in groups[1:]], dtype=bool)
        for mask in dict.fromkeys(map(tuple, is_affected.reshape(-1, len(structure.records)).T)):
            terms = [group.term for group, is_used in zip(groups[1:], mask, strict=True) if is_used]
            require_estimable(terms, len(subjects))
        return MixedModel(
            structure, tuple(subjects), groups, _build_deviation_blocks(structure, options.correlations)
        )

    @cached_property
    def effect_count(self) -> int:
        return sum(group.indices.size for group in self.effect_groups)

    def build_design(self, values: FactorValues) -> Array:
        """Return the (coordinate, effect) design of a subject with the between-subject `values`."""
        return np.hstack(
            [np.kron(group.term.encode_values(values), group.directions) for group in self.effect_groups]
        )

    def build_subject_designs(self) -> Array:
        """Return the (subject, coordinate, effect) design."""
        return np.concatenate(
            [
                np.kron(group.term.encode_subjects(len(self.subjects))[:, None], group.directions)
                for group in self.effect_groups
            ],
            axis=2,
        )

    def find_affected(self, directions: Array) -> Array:
        """Return the (static parameter,) mask of those that change along `directions`."""
        matrix = self.structure.linear_map[0]
        return find_nonzero_rows(matrix @ directions / np.linalg.norm(matrix, axis=1, keepdims=True))

    def find_groupings(self, names: Sequence[str]) -> list[BetweenFactor]:
        """Return the categorical between-subject factors that act on any static parameter in `names`."""
        indices = self.structure.get_indices(names)
        groups = [
            group for group in self.effect_groups if self.find_affected(group.directions)[indices].any()
        ]
        return list(
            dict.fromkeys(factor for group in groups for factor in group.term.factors if factor.levels)
        )


class _FactorReader:
    """Reads each between-subject factor once, however it is spelled."""

    def __init__(self, trials: Trials, subjects: Sequence[str]) -> None:
        self._trials = trials
        self._subjects = subjects
        self._by_text: dict[str, BetweenFactor] = {}
        self._by_name: dict[str, BetweenFactor] = {}

    def read_factor(self, text: str, *, is_column: bool = False) -> BetweenFactor:
        if text not in self._by_text:
            read = read_between_column if is_column else read_between_factor
            factor = read(self._trials, text, self._subjects)
            self._by_text[text] = self._by_name.setdefault(factor.name, factor)
            if self._by_text[text].labels != factor.labels:
                raise InputError(f"{factor.name} is coded in two ways. Write it as {text} everywhere.")
        return self._by_text[text]


def _build_effect_groups(
    structure: ModelStructure, reader: _FactorReader, between: Sequence[str]
) -> list[EffectGroup]:
    identity = np.eye(len(structure.records))
    spans: dict[BetweenTerm, list[Array]] = {BetweenTerm(): [_find_mean_directions(structure, reader)]}
    for column in between:
        spans[BetweenTerm((reader.read_factor(column, is_column=True),))] = [identity]
    for target in structure.targets:
        for term, directions in _iterate_between_terms(structure, target, reader):
            equal_terms = (
                other
                for other in spans
                if (set(other.factors), other.uncentred) == (set(term.factors), term.uncentred)
            )
            spans.setdefault(next(equal_terms, term), []).append(directions)
    groups = []
    start = 0
    for term in sorted(spans, key=lambda term: len(term.factors)):
        directions = np.empty((len(identity), 0))
        for span in spans[term]:
            if not is_in_span(span, directions):
                axes, remainder = split_axes(remove_span(span, directions))
                directions = np.hstack([directions, identity[:, axes], remainder])
        shape = len(term.encode_values({})), directions.shape[1]
        groups.append(EffectGroup(term, directions, start + np.arange(np.prod(shape)).reshape(shape)))
        start += groups[-1].indices.size
    return groups


def _expand_terms(
    structure: ModelStructure, target: FormulaTarget, reader: _FactorReader
) -> dict[tuple[BetweenFactor, ...], list[FormulaTerm]]:
    """Return, for each product of between-subject factors, the within-subject terms that it multiplies.

    As in R, a term spans all combinations of its groupings, and so their lower-order terms.
    """
    within_terms: dict[tuple[BetweenFactor, ...], list[FormulaTerm]] = {(): []}
    for term in (*target.formula.terms, *([()] if target.has_external_intercept else [])):
        within, between = structure.pooled_model.roles.split_term(term)
        factors = list(dict.fromkeys(reader.read_factor(text) for text in between))
        groupings = [factor for factor in factors if factor.levels]
        for omitted_count in range(len(groupings), -1, -1):
            for omitted in combinations(groupings, omitted_count):
                kept = tuple(factor for factor in factors if factor not in omitted)
                key = next((key for key in within_terms if set(key) == set(kept)), kept)
                within_terms.setdefault(key, []).append(within)
    return within_terms


def _find_mean_directions(structure: ModelStructure, reader: _FactorReader) -> Array:
    """Return the directions that have a population mean. That of x is 0 in "x:age" and in "(x | subject)"."""
    restricted, spans = [], []
    for target in structure.targets:
        within_terms = _expand_terms(structure, target, reader)
        all_terms = [*target.formula.random_terms, *chain.from_iterable(within_terms.values())]
        if set(map(frozenset, all_terms)) != set(map(frozenset, within_terms[()])):
            restricted += [names[0] for names in target.statics.values() if len(names) == 1]
            spans.append(structure.convert_span(target, target.find_span(within_terms[()])))
    identity = np.eye(len(structure.records))
    return np.hstack([np.delete(identity, structure.get_indices(restricted), axis=1), *spans])


def _iterate_between_terms(
    structure: ModelStructure, target: FormulaTarget, reader: _FactorReader
) -> Iterator[tuple[BetweenTerm, Array]]:
    """Yield each between-subject term of a formula, with the directions that it acts along."""
    within_terms = _expand_terms(structure, target, reader)
    if not any(within_terms):
        return
    spans: dict[frozenset[BetweenFactor], Array] = defaultdict(lambda: np.empty((len(structure.records), 0)))
    for factors, terms in within_terms.items():
        span = target.find_span(terms)
        if factors:
            _require_statics(structure, target, span, BetweenTerm(factors), has_main_effect=() in terms)
        spans[frozenset(factors)] = structure.convert_span(target, span)
    for factors in filter(None, within_terms):
        key = frozenset(factors)
        # Centring a covariate changes the model unless a lower-order term absorbs the shift.
        uncentred = [factor.name for factor in factors if not is_in_span(spans[key], spans[key - {factor}])]
        yield BetweenTerm(factors, frozenset(uncentred)), spans[key]


def _require_statics(
    structure: ModelStructure, target: FormulaTarget, span: Array, term: BetweenTerm, *, has_main_effect: bool
) -> None:
    """Raise `InputError` if `term` acts on a coefficient that is not an inferred static parameter."""
    for (coefficient, statics), row in zip(target.statics.items(), span, strict=True):
        # Each subject's own path absorbs the shift that an interaction implies.
        if statics or not row.any() or (coefficient == INTERCEPT and not has_main_effect):
            continue
        subject = (
            f"the level of {target.name}" if coefficient == INTERCEPT else f"{target.name}.{coefficient}"
        )
        alternatives = [
            name
            for name, record in structure.records.items()
            if is_part_of(record, target.name) or record.owner == f"{target.name}.{coefficient}"
        ] or list(structure.records)
        raise InputError(
            f"{term.name} cannot act on {subject}, which has no population mean: it is fixed, a learner's "
            "output, or a path of each subject's own. Give the formula to a static parameter "
            f"({format_values(alternatives)}), as in '{alternatives[0]} ~ {term.name}'."
        )


def _build_deviation_blocks(structure: ModelStructure, correlations: bool) -> list[DeviationBlock]:
    identity = np.eye(len(structure.records))
    penalties = [record.penalty for record in structure.records.values()]
    sd_groups = structure.space.assign_sd_groups()
    sd_keys = [penalty or group for penalty, group in zip(penalties, sd_groups, strict=True)]
    blocks = []
    covered = identity[:, :0]
    for directions, group in _iterate_varying_directions(structure):
        # A later term has only the directions that earlier ones lack, such as a factor's contrasts.
        if remove_span(directions, covered).shape[1] < directions.shape[1]:
            directions = remove_span(directions, covered)
        covered = np.hstack([covered, directions])
        axes, remainder = split_axes(directions)
        keys = dict.fromkeys(sd_keys[axis] for axis in axes)
        members = [[axis for axis in axes if sd_keys[axis] == key] for key in keys]
        parts = [(identity[:, indices], penalties[indices[0]]) for indices in members]
        for loadings, penalty in [*parts, (remainder, None)]:
            if loadings.size:
                is_correlated = correlations and group is not None and penalty is None
                blocks.append(
                    DeviationBlock(loadings, is_correlated=is_correlated, correlation_group=group or 0)
                )
    return blocks


def _iterate_varying_directions(structure: ModelStructure) -> Iterator[tuple[Array, int | None]]:
    """Yield directions in which subjects differ, with their correlation group or None if they have none.

    A formula's only clause joins the other static parameters in group 0. Several clauses are independent.
    """
    identity = np.eye(len(structure.records))
    targets = [target for target in structure.targets if target.formula.clauses]
    yield np.delete(identity, structure.get_indices(n for t in targets for n in t.names), axis=1), 0
    new_groups = count(1)
    for target in targets:
        _require_paths_to_vary(structure, target)
        levels = identity[:, structure.get_indices(target.statics.get(INTERCEPT, ()))]
        for clause in target.formula.clauses:
            group = 0 if len(target.formula.clauses) == 1 else next(new_groups)
            term_sets = [clause.terms] if clause.is_correlated else [(term,) for term in clause.terms]
            for terms in filter(None, term_sets):
                directions = structure.convert_span(target, target.find_span(terms))
                if () in terms:  # an intercept that stands for several static parameters lets each vary
                    directions = orthonormalize(np.hstack([directions, levels]))
                yield directions, group if clause.is_correlated else None


def _require_paths_to_vary(structure: ModelStructure, target: FormulaTarget) -> None:
    """Raise `InputError` if the clauses of `target` make a path common to all subjects."""
    expression = structure.expressions.get(target.name)
    if expression is None or not expression.latent_paths:
        return
    span = target.find_span(target.formula.random_terms)
    for (coefficient, statics), row in zip(target.statics.items(), span, strict=True):
        if not (statics or row.any()):
            term = "1" if coefficient == INTERCEPT else coefficient
            raise InputError(
                f"In the formula {target.formula.text!r}, {target.name} has a path of each subject's own, "
                f"which cannot be common to all. Add {term} to the clause."
            )
