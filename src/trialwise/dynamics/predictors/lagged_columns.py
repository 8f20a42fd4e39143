"""The graph of a regression whose lagged columns come from simulated outcomes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import FunctionNode, Latents, SumNode, TrialExpression
from trialwise.dynamics.predictors.design_matrix import DesignMatrix


@dataclass(frozen=True, eq=False)
class LaggedColumnNode(TrialExpression):
    """A simulation's column `index` of `design`, minus the recorded one. It is read from `Latents.cache`."""

    design: DesignMatrix
    index: int

    def evaluate(self, latents: Latents) -> Array:
        return latents.cache.get(self, np.zeros((1, 1)))


def add_simulated_history(
    predictor: TrialExpression, design: DesignMatrix, coefficients: Mapping[str, TrialExpression]
) -> TrialExpression:
    """Return `predictor`, corrected by each of `coefficients` times the change in its lagged column."""
    corrections = [
        FunctionNode(np.multiply, (coefficients[name], LaggedColumnNode(design, index)))
        for index, (name, column) in enumerate(zip(design.names, design.columns, strict=True))
        if column.max_lag
    ]
    return SumNode((predictor, *corrections)) if corrections else predictor
