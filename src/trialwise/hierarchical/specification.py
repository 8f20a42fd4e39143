"""The input and the result of hierarchical inference.

Subject i's pooling coordinates are `offset + design[i] @ effects + loadings @ deviations[i]`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array
from trialwise.errors import InputError
from trialwise.hierarchical.coordinates import CoordinateSpace
from trialwise.priors import HalfNormal, Prior

# In pooling coordinates, whose unit is the SD of the parameter's own prior.
DEFAULT_SD_PRIOR = HalfNormal(0.5)
# The cost of a site and of the chains grows steeply with these numbers.
MAX_COORDINATES = 60
MAX_CORRELATED_DEVIATIONS = 30


@dataclass(frozen=True)
class EffectBlock:
    """The effects at `indices`, whose prior SDs are multiplied by one SD with the prior `sd_prior`."""

    indices: tuple[int, ...]
    sd_prior: Prior = DEFAULT_SD_PRIOR


@dataclass(frozen=True, eq=False)
class DeviationBlock:
    """Directions in which subjects deviate from the population mean, with one inferred SD.

    Attributes
    ----------
    loadings : ndarray of shape (coordinate, deviation)
        The directions. The model is invariant to a rotation of these columns.
    sd_prior : Prior
        Of the SD, on positive values.
    is_correlated : bool
        If False, the deviations are independent, each with that SD. All blocks with True share one
        covariance matrix, and a block's SD is the root mean square of its deviations' SDs. A correlation
        between two such blocks of one column has a uniform prior.
    correlation_group : int
        Correlated blocks with different values have separate covariance matrices.
    """

    loadings: Array
    sd_prior: Prior = DEFAULT_SD_PRIOR
    is_correlated: bool = True
    correlation_group: int = 0


@dataclass(frozen=True, eq=False)
class HierarchicalModel:
    """A linear mixed model of the subjects' static parameters.

    Attributes
    ----------
    space : CoordinateSpace
    subjects : tuple of str
    design : ndarray of shape (subject, coordinate, effect)
    prior_means, prior_sds : ndarray of shape (effect,)
        The effects have independent normal priors. Every SD is above 0.
    deviation_blocks : tuple of DeviationBlock
        A direction outside their span is common to all subjects.
    effect_blocks : tuple of EffectBlock
        They do not overlap.
    hypotheses : mapping of str to ndarray of shape (constraint, effect)
        Each null hypothesis states `matrix @ effects = 0`; redundant rows are allowed. Its prior is that of
        the effects conditioned on the constraint, and the same for the SDs and correlations.
    null_values : mapping of str to ndarray of shape (constraint,)
        The right-hand side of those hypotheses for which it is not 0.
    offset : float or ndarray that broadcasts to (subject, coordinate)
    """

    space: CoordinateSpace
    subjects: tuple[str, ...]
    design: Array
    prior_means: Array
    prior_sds: Array
    deviation_blocks: tuple[DeviationBlock, ...]
    effect_blocks: tuple[EffectBlock, ...] = ()
    hypotheses: Mapping[str, Array] = field(default_factory=dict)
    null_values: Mapping[str, Array] = field(default_factory=dict)
    offset: Array | float = 0.0

    def __post_init__(self) -> None:
        if (count := len(self.space.scales)) > MAX_COORDINATES:
            raise InputError(
                f"Each subject has {count} static parameters, and pooling takes at most {MAX_COORDINATES}. "
                "Fix some of them, or drop terms."
            )
        count = sum(block.loadings.shape[1] for block in self.deviation_blocks if block.is_correlated)
        if count > MAX_CORRELATED_DEVIATIONS:
            raise InputError(
                f"{count} parameters are correlated between subjects, and the maximum is "
                f"{MAX_CORRELATED_DEVIATIONS}. Pass `correlations=False`, or let fewer of them vary."
            )

    @property
    def loadings(self) -> Array:
        """The (coordinate, deviation) loadings of all blocks."""
        empty = np.empty((self.design.shape[1], 0))
        return np.hstack([empty, *(block.loadings for block in self.deviation_blocks)])

    @staticmethod
    def from_between_matrix(
        space: CoordinateSpace, subjects: tuple[str, ...], matrix: Array, *, correlations: bool = True
    ) -> HierarchicalModel:
        """Return the model in which every coordinate varies, and follows the (subject, term) `matrix`.

        The effects have standard normal priors. The index of one is term * coordinate count + coordinate.
        """
        identity = np.eye(len(space.scales))
        design = np.array([np.kron(row, identity) for row in matrix])
        groups = space.assign_sd_groups()
        blocks = tuple(
            DeviationBlock(identity[:, groups == group], is_correlated=correlations)
            for group in range(groups.max() + 1)
        )
        effect_count = design.shape[2]
        return HierarchicalModel(
            space, subjects, design, np.zeros(effect_count), np.ones(effect_count), blocks
        )


class Estimate(NamedTuple):
    """A value in nats, and its numerical standard error."""

    value: float
    error: float

    def add(self, other: Estimate) -> Estimate:
        """Return the sum with an independent estimate."""
        return Estimate(self.value + other.value, math.hypot(self.error, other.error))

    def subtract(self, other: Estimate) -> Estimate:
        """Return the difference from an independent estimate."""
        return Estimate(self.value - other.value, math.hypot(self.error, other.error))

    def add_errors(self, *errors: float) -> Estimate:
        """Return the same value, with further independent errors."""
        return Estimate(self.value, math.hypot(self.error, *errors))


@dataclass(frozen=True, eq=False)
class HierarchicalPosterior:
    """Equally weighted joint draws, in pooling coordinates, with the evidence and the Bayes factors.

    Attributes
    ----------
    effects : ndarray of shape (chain * draw, effect)
    effect_block_sds : ndarray of shape (chain * draw, effect block)
    deviation_block_sds : ndarray of shape (chain * draw, deviation block)
    covariances : ndarray of shape (chain * draw, coordinate, coordinate)
        Between subjects, of `loadings @ deviations`.
    subject_coordinates : ndarray of shape (chain * draw, subject, coordinate)
    chain_count : int
        The first axis of the draws reshapes to (chain, draw).
    effective_size : float
        The smallest effective sample size among the effects, SDs and correlations.
    log_evidence : Estimate or None
        For all subjects together; None if it was not requested.
    log_bayes_factors : dict of str to Estimate
        For each of the model's `hypotheses`: the full model against that null, so positive for an effect.
    flags : tuple of str
        "inaccurate" if an error is large or too few draws are effective.
    """

    effects: Array
    effect_block_sds: Array
    deviation_block_sds: Array
    covariances: Array
    subject_coordinates: Array
    chain_count: int
    effective_size: float
    log_evidence: Estimate | None
    log_bayes_factors: dict[str, Estimate]
    flags: tuple[str, ...] = ()
