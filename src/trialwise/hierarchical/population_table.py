"""The draws and the table of a population's quantities, in the parameters' own units."""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd
from numpy.polynomial import hermite_e

from trialwise.arrays import Array
from trialwise.dynamics.core.links import apply_inverse_link, apply_link
from trialwise.dynamics.core.parameter import Link
from trialwise.hierarchical.between_subjects import FactorValues
from trialwise.hierarchical.population_design import PopulationDesign, list_roughness_quantities
from trialwise.hierarchical.quantities import (
    CellMean,
    Correlation,
    MeanContrast,
    Quantity,
    SmoothSd,
    Spread,
)
from trialwise.hierarchical.specification import Estimate, HierarchicalPosterior

_NODE_COUNT = 10
# The covariance of two transformed normal variables is a power series in their correlation, of this degree.
_COVARIANCE_DEGREE = 4
_NODES, _WEIGHTS = hermite_e.hermegauss(_NODE_COUNT)
_WEIGHTS /= _WEIGHTS.sum()


def compute_population_draws(
    design: PopulationDesign, posterior: HierarchicalPosterior, names: Collection[str] | None = None
) -> pd.DataFrame:
    """Return one row for each draw, and a column for each of the design's quantities or for `names`."""
    evaluator = QuantityEvaluator(design, posterior)
    quantities = [quantity for quantity in design.quantities if names is None or quantity.name in names]
    return pd.DataFrame({quantity.name: evaluator.evaluate_quantity(quantity) for quantity in quantities})


def summarize_draws(draws: Array) -> dict[str, float]:
    """Return the columns `mean`, `sd`, `q05`, `q95` and `p_positive` for (draw,) `draws`."""
    low, high = np.quantile(draws, [0.05, 0.95])
    values = {
        "mean": draws.mean(),
        "sd": draws.std(),
        "q05": low,
        "q95": high,
        "p_positive": (draws > 0).mean(),
    }
    return {name: float(value) for name, value in values.items()}


def tabulate_population(
    design: PopulationDesign, posterior: HierarchicalPosterior, draws: pd.DataFrame
) -> pd.DataFrame:
    """Return the rows of population.csv for the columns of `draws`, from `compute_population_draws`."""
    rows = []
    for quantity in design.quantities:
        if quantity.name not in draws:
            continue
        hypothesis = design.hypothesis_names.get(quantity.name)
        estimate = posterior.log_bayes_factors[hypothesis] if hypothesis else Estimate(math.nan, math.nan)
        rows.append(
            {
                "parameter": quantity.name,
                **summarize_draws(draws[quantity.name].to_numpy()),
                "kind": quantity.kind,
                "of": quantity.of,
                "scale": quantity.scale,
                "log_bayes_factor": float(estimate.value),
                "log_bayes_factor_error": float(estimate.error),
            }
        )
    return pd.DataFrame(rows)


class QuantityEvaluator:
    """Computes the static parameters' moments over the population, once for each between-subject group."""

    def __init__(self, design: PopulationDesign, posterior: HierarchicalPosterior) -> None:
        self._design = design
        self._posterior = posterior
        self._space = design.specification.space
        self._sds = np.sqrt(np.diagonal(posterior.covariances, axis1=1, axis2=2))
        self._means: dict[object, Array] = {}
        self._covariances: dict[object, Array] = {}
        self._mixing = np.eye(len(self._space.names))
        self._offset = np.zeros(len(self._space.names))
        for transform in self._space.transforms:
            indices = [self._space.names.index(name) for name in transform.names]
            self._mixing[np.ix_(indices, indices)] = transform.matrix
            self._offset[indices] = transform.offset

    def evaluate_quantity(self, quantity: Quantity) -> Array:
        """Return the (draw,) values of `quantity`."""
        match quantity:
            case MeanContrast(of=name, contrast=contrast):
                index = self._space.names.index(name)
                return np.sum(
                    [weight * self._get_means(values)[:, index] for weight, values in contrast], axis=0
                )
            case Spread(of=name):
                index = self._space.names.index(name)
                return np.sqrt(np.maximum(self._get_covariances({})[:, index, index], 0))
            case Correlation(indices=(first, second)):
                covariances = self._get_covariances({})
                variances = covariances[:, first, first] * covariances[:, second, second]
                return np.clip(covariances[:, first, second] / np.sqrt(variances), -1, 1)
            case SmoothSd(effect_indices=()):
                return quantity.unit * self._posterior.deviation_block_sds[:, quantity.block_index]
            case SmoothSd():
                index = list_roughness_quantities(self._design.quantities).index(quantity)
                return quantity.unit * self._posterior.effect_block_sds[:, index]
            case CellMean():
                return self._evaluate_cell(quantity)
        contrasts = self._posterior.effects @ (quantity.matrix @ self._design.rotation).T
        return np.sqrt(np.square(contrasts - quantity.null_values).mean(axis=1))

    def _evaluate_cell(self, cell: CellMean) -> Array:
        linked = (cell.baseline, cell.link) if cell.baseline else None
        means = self._get_means(cell.values, linked) @ cell.weights
        variances = self._get_covariances(cell.values, linked) @ cell.weights @ cell.weights
        predictors = means[:, None] + np.sqrt(np.maximum(variances, 0))[:, None] * _NODES
        return apply_inverse_link(cell.link, np.clip(predictors, *cell.bounds)) @ _WEIGHTS

    def _evaluate_nodes(self, values: FactorValues, linked: tuple[str, Link] | None) -> Array:
        """Return each coordinate's (draw, coordinate, node) values. `linked` applies a link to one."""
        means = self._design.compute_mean_coordinates(self._posterior.effects, values)
        nodes = means[:, :, None] + self._sds[:, :, None] * _NODES
        for index, (name, scale) in enumerate(self._space.scales.items()):
            nodes[:, index] = scale.to_value(nodes[:, index])
            if linked and name == linked[0]:
                nodes[:, index] = apply_link(linked[1], np.maximum(nodes[:, index], np.finfo(float).tiny))
        return nodes

    def _get_means(self, values: FactorValues, linked: tuple[str, Link] | None = None) -> Array:
        key = _make_cache_key(values, linked)
        if key not in self._means:
            self._means[key] = self._evaluate_nodes(values, linked) @ _WEIGHTS @ self._mixing.T + self._offset
        return self._means[key]

    def _get_covariances(self, values: FactorValues, linked: tuple[str, Link] | None = None) -> Array:
        """Return the (draw, parameter, parameter) covariances, by Mehler's expansion."""
        key = _make_cache_key(values, linked)
        if key not in self._covariances:
            nodes = self._evaluate_nodes(values, linked)
            sds = np.where(self._sds > 0, self._sds, 1.0)
            correlations = self._posterior.covariances / (sds[:, :, None] * sds[:, None])
            polynomials = hermite_e.hermevander(_NODES, _COVARIANCE_DEGREE)
            covariances = np.zeros_like(correlations)
            for degree in range(1, _COVARIANCE_DEGREE + 1):
                terms = nodes @ (_WEIGHTS * polynomials[:, degree]) / math.sqrt(math.factorial(degree))
                covariances += correlations**degree * terms[:, :, None] * terms[:, None]
            self._covariances[key] = self._mixing @ covariances @ self._mixing.T
        return self._covariances[key]


def _make_cache_key(values: FactorValues, linked: tuple[str, Link] | None) -> object:
    return frozenset((name, tuple(row)) for name, row in values.items()), linked
