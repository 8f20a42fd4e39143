"""The true population of a power analysis, from values that are named like the rows of population.csv."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd
from scipy import linalg, optimize

from trialwise.arrays import Array
from trialwise.dynamics.core.links import apply_link
from trialwise.errors import InputError
from trialwise.hierarchical.population_design import PopulationDesign, list_roughness_quantities
from trialwise.hierarchical.population_table import compute_population_draws
from trialwise.hierarchical.quantities import Correlation, MeanContrast, Quantity, SmoothSd, Spread
from trialwise.hierarchical.specification import HierarchicalModel, HierarchicalPosterior
from trialwise.hierarchical.subspaces import is_in_span

# The default SDs between subjects: of a baseline in SDs of its prior, and of an effect relative to its size.
BASELINE_SD_FRACTION = 0.25
EFFECT_SD_FRACTION = 0.5
_SETTABLE_KINDS = ("mean", "contrast", "slope", "spread", "roughness", "correlation")
_MAX_LISTED_NAMES = 40
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class TruePopulation:
    """A population in the pooling coordinates of `specification`.

    Attributes
    ----------
    specification : HierarchicalModel
    effects, effect_sds : ndarray of shape (effect,)
        Each study draws its effects from these. Only a smooth's penalised effects have an SD above 0.
    covariance : ndarray of shape (coordinate, coordinate)
        Between subjects.
    table : pandas.DataFrame
        Columns `parameter`, `value`, `scale` and `source`, which is "set" or "default".
    """

    specification: HierarchicalModel
    effects: Array
    effect_sds: Array
    covariance: Array
    table: pd.DataFrame

    @staticmethod
    def from_values(design: PopulationDesign, values: Mapping[str, float]) -> TruePopulation:
        """Return the population whose rows of population.csv have `values`, and defaults otherwise.

        Raises
        ------
        InputError
            If a name is unknown, or no population has these values.
        """
        quantities = {find_quantity(design, name, "values"): value for name, value in values.items()}
        for quantity, value in quantities.items():
            _validate_value(quantity, value)
        solver = _PopulationSolver(design, quantities)
        population = solver.solve_population()
        effect_sds = np.zeros(population.effects.shape[1])
        for quantity, sd in zip(
            list_roughness_quantities(design.quantities), population.effect_block_sds[0], strict=True
        ):
            effect_sds[list(quantity.effect_indices)] = sd
        listed = [q for q in design.quantities if q in quantities or q.kind in _SETTABLE_KINDS[:-1]]
        results = compute_population_draws(design, population, [quantity.name for quantity in listed]).iloc[0]
        rows = [
            (q.name, quantities[q], q.scale, "set")
            if q in quantities
            else (q.name, round(results[q.name], 6) + 0.0, q.scale, "default")
            for q in listed
        ]
        table = pd.DataFrame(rows, columns=["parameter", "value", "scale", "source"])
        return TruePopulation(
            design.specification, population.effects[0], effect_sds, population.covariances[0], table
        )

    def draw_subjects(self, rng: np.random.Generator) -> dict[str, Array]:
        """Return one study's static parameters, each of shape (subject,)."""
        means = self.specification.offset + self.specification.design @ rng.normal(
            self.effects, self.effect_sds
        )
        variances, directions = np.linalg.eigh(self.covariance)
        root = directions * np.sqrt(np.maximum(variances, 0)) @ directions.T
        return self.specification.space.to_parameters(means + rng.standard_normal(means.shape) @ root)


def find_quantity(design: PopulationDesign, name: str, argument: str) -> Quantity:
    """Return the row `name` of population.csv, ignoring spaces and the order of a correlation's pair."""
    names = design.specification.space.names
    spellings = {quantity.name: quantity for quantity in design.quantities}
    for quantity in design.quantities:
        if isinstance(quantity, Correlation):
            spellings[f"cor({names[quantity.indices[1]]}, {names[quantity.indices[0]]})"] = quantity
    by_text = {"".join(spelling.split()): quantity for spelling, quantity in spellings.items()} | spellings
    if found := by_text.get(name) or by_text.get("".join(str(name).split())):
        return found
    listed = [quantity.name for quantity in design.quantities if quantity.kind not in ("cell", "correlation")]
    ending = "; ..." if listed[_MAX_LISTED_NAMES:] else ""
    if any(isinstance(quantity, Correlation) for quantity in design.quantities):
        ending += "; and cor(a, b) for two of the parameters"
    raise InputError(
        f"`{argument}` names {name!r}, which the pooled model does not have. It has "
        f"{'; '.join(listed[:_MAX_LISTED_NAMES])}{ending}."
    )


def _validate_value(quantity: Quantity, value: float) -> None:
    prefix = f"`values`: {quantity.name}"
    if quantity.kind not in _SETTABLE_KINDS or (
        isinstance(quantity, MeanContrast) and quantity.matrix is None
    ):
        raise InputError(f"{prefix} follows from the formula and other rows. Set means, effects and SDs.")
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise InputError(f"{prefix} must be a finite number; got {value!r}.")
    if quantity.kind in ("spread", "roughness") and value < 0:
        raise InputError(f"{prefix} is an SD, and must be at least 0; got {value:g}.")
    if quantity.kind == "correlation" and abs(value) >= 1:
        raise InputError(f"{prefix} must be above -1 and below 1; got {value:g}.")


class _PopulationSolver:
    """Finds the link-scale means, SDs and correlations that give `values` in population.csv's units."""

    def __init__(self, design: PopulationDesign, values: Mapping[Quantity, float]) -> None:
        self._design = design
        self._space = design.specification.space
        self._smooth_values = {q: value for q, value in values.items() if isinstance(q, SmoothSd)}
        self._values = {q: value for q, value in values.items() if not isinstance(q, SmoothSd)}
        self._constraints = self._select_constraints()
        matrix = np.reshape([q.matrix for q in self._constraints], (-1, design.mixed_model.effect_count))
        self._gain = linalg.pinv(matrix)
        self._to_coordinates = np.linalg.inv(design.mixed_model.structure.linear_map[0])

    def _select_constraints(self) -> list[MeanContrast]:
        """Return the means and effects that are set, and then the other effects that can still be 0."""
        constraints: list[MeanContrast] = []
        rows = np.empty((self._design.mixed_model.effect_count, 0))
        defaults = [q for q in self._design.quantities if q.is_tested and q not in self._values]
        for quantity in (*self._values, *defaults):
            if not isinstance(quantity, MeanContrast) or quantity.matrix is None:
                continue
            row = quantity.matrix.T / np.linalg.norm(quantity.matrix)
            if not is_in_span(row, rows):
                constraints.append(quantity)
                rows = np.hstack([rows, row])
            elif quantity in self._values:
                raise InputError(f"`values`: {quantity.name} follows from the other values. Omit it.")
        return constraints

    def solve_population(self) -> HierarchicalPosterior:
        """Return the population, as a posterior with one draw."""
        targets = np.array(list(self._values.values()), dtype=float)
        names = [quantity.name for quantity in self._values]
        unknowns = np.array([self._guess_link_value(quantity) for quantity in self._values])
        self._validate_correlations(unknowns)

        def compute_residuals(unknowns: Array) -> Array:
            with np.errstate(all="ignore"):
                draws = compute_population_draws(self._design, self._build_population(unknowns), names)
            return np.nan_to_num(draws[names].to_numpy()[0] - targets, nan=1.0, posinf=1.0, neginf=-1.0)

        if names:
            result = optimize.root(compute_residuals, unknowns, method="lm")
            excess = np.abs(result.fun) / (_RELATIVE_TOLERANCE * np.abs(targets) + _ABSOLUTE_TOLERANCE)
            if excess.max() > 1:
                raise InputError(
                    f"`values`: no population has {names[excess.argmax()]}={targets[excess.argmax()]:g}, "
                    "given the parameter's bounds and the other values. Check its unit and its scale."
                )
            unknowns = result.x
            self._validate_correlations(unknowns)
        return self._build_population(unknowns)

    def _guess_link_value(self, quantity: Quantity) -> float:
        value = self._values[quantity]
        if isinstance(quantity, Correlation) or (scale := self._space.scales[quantity.of]).link == "identity":
            return value
        if quantity.kind != "mean":
            return value / math.exp(scale.compute_log_slope(scale.to_value(np.zeros(1)))[0]) * scale.unit
        low, high = self._design.mixed_model.structure.priors[quantity.of].support
        if not low < value < high:
            raise InputError(
                f"`values`: {quantity.name} must be between {low:g} and {high:g}; got {value:g}."
            )
        return float(apply_link(scale.link, (value - scale.origin) / scale.width))

    def _compute_sds(self, link_values: Mapping[Quantity, float]) -> Array:
        """Return each static parameter's SD between subjects, on its link scale."""
        sds = dict.fromkeys(self._space.names, 0.0)
        for spread in (quantity for quantity in self._design.quantities if isinstance(quantity, Spread)):
            rows = [q for q in self._design.quantities if isinstance(q, MeanContrast) and q.of == spread.of]
            if spread in link_values:
                sds[spread.of] = abs(link_values[spread])
            elif rows[0].is_tested or rows[0].matrix is None:
                sizes = [abs(link_values.get(row, 0.0)) for row in rows if row.kind != "slope"]
                sds[spread.of] = EFFECT_SD_FRACTION * max(sizes)
            else:
                sds[spread.of] = BASELINE_SD_FRACTION * self._space.scales[spread.of].unit
        return np.array(list(sds.values()))

    def _build_correlations(self, link_values: Mapping[Quantity, float]) -> Array:
        correlations = np.eye(len(self._space.names))
        for quantity, value in link_values.items():
            if isinstance(quantity, Correlation):
                correlations[quantity.indices] = correlations[quantity.indices[::-1]] = value
        return correlations

    def _validate_correlations(self, unknowns: Array) -> None:
        link_values = dict(zip(self._values, unknowns, strict=True))
        sds = self._compute_sds(link_values)
        for quantity in self._values:
            if isinstance(quantity, Correlation) and not sds[list(quantity.indices)].all():
                name = self._space.names[min(quantity.indices, key=sds.__getitem__)]
                raise InputError(f"`values`: {quantity.name} needs sd({name}) above 0. Set that too.")
        if np.linalg.eigvalsh(self._build_correlations(link_values)).min() <= 0:
            raise InputError(
                "`values`: the correlations, with 0 for those that are not set, are not positive definite."
            )

    def _build_population(self, unknowns: Array) -> HierarchicalPosterior:
        link_values = dict(zip(self._values, unknowns, strict=True))
        targets = [link_values.get(quantity, 0.0) + quantity.null_values for quantity in self._constraints]
        # The minimum-norm solution leaves each other baseline at its prior's median.
        effects = self._gain @ np.array(targets, dtype=float)
        root = self._to_coordinates * self._compute_sds(link_values)
        covariance = root @ self._build_correlations(link_values) @ root.T
        blocks = self._design.specification.deviation_blocks
        roughness_sds = dict.fromkeys(list_roughness_quantities(self._design.quantities), 0.0)
        block_sds = np.zeros(len(blocks))
        for quantity, value in self._smooth_values.items():
            if quantity in roughness_sds:
                roughness_sds[quantity] = value / quantity.unit
            else:
                block_sds[quantity.block_index] = sd = value / quantity.unit
                loadings = blocks[quantity.block_index].loadings
                covariance += sd**2 * loadings @ loadings.T
        return HierarchicalPosterior(
            effects=effects[None],
            effect_block_sds=np.array([list(roughness_sds.values())]),
            deviation_block_sds=block_sds[None],
            covariances=covariance[None],
            subject_coordinates=np.empty((1, 0, len(covariance))),
            chain_count=1,
            effective_size=1.0,
            log_evidence=None,
            log_bayes_factors={},
        )
