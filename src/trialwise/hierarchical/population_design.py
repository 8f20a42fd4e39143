"""A mixed model with the user's priors and its hypotheses, as the estimator takes it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.core.links import apply_inverse_link, apply_link
from trialwise.errors import InputError
from trialwise.hierarchical.between_subjects import FactorValues
from trialwise.hierarchical.mixed_model import MixedModel, PopulationOptions
from trialwise.hierarchical.quantities import Quantity, SmoothSd, list_quantities
from trialwise.hierarchical.specification import DeviationBlock, EffectBlock, HierarchicalModel
from trialwise.hierarchical.structure import ModelStructure
from trialwise.hierarchical.subspaces import TOLERANCE, orthonormalize
from trialwise.priors import HalfNormal, LogNormal, Normal, Prior

# In units of a penalised coefficient's own prior SD.
ROUGHNESS_PRIOR = HalfNormal(1.0)
_KEY_DECIMALS = 8


@dataclass(frozen=True)
class ScaledPrior(Prior):
    """The distribution of `factor` times a number that follows `prior`. `factor` is above 0."""

    prior: Prior
    factor: float

    @property
    def support(self) -> tuple[float, float]:
        low, high = self.prior.support
        return self.factor * low, self.factor * high

    def from_score(self, z: Array) -> Array:
        return self.factor * self.prior.from_score(z)

    def _score(self, x: Array) -> Array:
        return self.prior.score(x / self.factor)

    def _log_density(self, x: Array) -> Array:
        return self.prior.log_density(x / self.factor) - math.log(self.factor)


@dataclass(frozen=True, eq=False)
class PopulationDesign:
    """One model's hierarchy: the estimator's input, and the quantities that summarise its result.

    Attributes
    ----------
    mixed_model : MixedModel
    quantities : list of Quantity
        The rows of population.csv.
    specification : HierarchicalModel
    rotation : ndarray of shape (effect, effect)
        Maps the effects of `specification`, whose priors are independent, to those of `mixed_model`.
    hypothesis_names : dict of str to str
        For each tested quantity, its key in `specification.hypotheses`. Equivalent ones share a key.
    """

    mixed_model: MixedModel
    quantities: list[Quantity]
    specification: HierarchicalModel
    rotation: Array
    hypothesis_names: dict[str, str]

    @staticmethod
    def from_structure(
        structure: ModelStructure,
        trials: Trials,
        subjects: Sequence[str],
        options: PopulationOptions,
        tested_names: Collection[str] | None = None,
    ) -> PopulationDesign:
        """Build the hierarchy of `subjects`, whose between-subject columns are in `trials`.

        Priors for quantities that the model lacks are ignored. `tested_names` restricts the Bayes factors to
        some rows of population.csv.

        Raises
        ------
        InputError
            If a between-subject column or a prior is invalid, or a term cannot be estimated.
        """
        model = MixedModel.from_structure(structure, trials, subjects, options)
        quantities = list_quantities(model)
        priors = {
            quantity: options.priors[quantity.name]
            for quantity in quantities
            if quantity.name in options.priors
        }
        converter = _PriorConverter(model, priors)
        means, sds, rotation = converter.build_effect_prior()
        tested = [q for q in quantities if q.is_tested and (tested_names is None or q.name in tested_names)]
        hypotheses, null_values, hypothesis_names = {}, {}, {}
        names_by_key: dict[bytes, str] = {}
        for quantity in tested:
            constraints = quantity.matrix @ rotation
            basis = orthonormalize(constraints.T / np.linalg.norm(constraints, axis=1))
            point = linalg.pinv(constraints) @ np.broadcast_to(quantity.null_values, len(constraints))
            key = np.vstack([basis @ basis.T, point]).round(_KEY_DECIMALS) + 0.0  # -0.0 has other bytes
            hypothesis_names[quantity.name] = name = names_by_key.setdefault(key.tobytes(), quantity.name)
            if name == quantity.name:
                hypotheses[name] = np.where(np.abs(basis.T) > TOLERANCE**2, basis.T, 0.0)
                if key[-1].any():
                    null_values[name] = point @ basis
        specification = HierarchicalModel(
            structure.space,
            tuple(subjects),
            model.build_subject_designs() @ rotation,
            means,
            sds,
            converter.build_deviation_blocks(),
            tuple(map(converter.build_effect_block, list_roughness_quantities(quantities))),
            hypotheses,
            null_values,
        )
        return PopulationDesign(model, quantities, specification, rotation, hypothesis_names)

    def compute_mean_coordinates(self, effects: Array, values: FactorValues) -> Array:
        """Return the (draw, coordinate) population means at `values`, for the estimator's `effects`."""
        return effects @ (self.mixed_model.build_design(values) @ self.rotation).T


def list_roughness_quantities(quantities: Sequence[Quantity]) -> list[SmoothSd]:
    """Return the quantities that have an `EffectBlock`, in the order of the blocks."""
    return [quantity for quantity in quantities if isinstance(quantity, SmoothSd) and quantity.effect_indices]


class _PriorConverter:
    """Converts the user's `priors` from the units of population.csv to pooling coordinates."""

    def __init__(self, model: MixedModel, priors: Mapping[Quantity, Prior]) -> None:
        self._model = model
        self._structure = model.structure
        self._priors = priors
        for quantity, prior in priors.items():
            _validate_prior(quantity, prior)

    def _convert_mean_prior(self, name: str, prior: Prior) -> tuple[float, float]:
        """Return the mean and SD on the coordinate's link scale that match the central 68% of `prior`."""
        scale = self._structure.space.scales[name]
        if scale.link != "identity":
            prior = prior.within(*self._structure.priors[name].support)
        quantiles = prior.from_score(np.array([-1.0, 1.0]))
        low, high = apply_link(scale.link, (quantiles - scale.origin) / scale.width)
        return (low + high) / 2, abs(high - low) / 2

    def _compute_slope(self, name: str) -> float:
        """Return the derivative of a static parameter by its link, at the prior median of its mean."""
        scale = self._structure.space.scales[name]
        linked = scale.centre
        for quantity, prior in self._priors.items():
            if quantity.name == name:
                linked = self._convert_mean_prior(name, prior)[0]
        value = float(apply_inverse_link(scale.link, np.array([linked]))[0])
        return scale.width * {"identity": 1.0, "log": value, "logit": value * (1 - value)}[scale.link]

    def build_effect_prior(self) -> tuple[Array, Array, Array]:
        """Return the means and SDs of independent effects, and their rotation to the model's effects.

        The user's priors replace the distribution of their quantities. Given those, the effects keep their
        default distribution.
        """
        count = self._model.effect_count
        rows: list[Array] = []
        moments: list[tuple[float, float]] = []
        names = []
        for quantity, prior in self._priors.items():
            if quantity.matrix is None:
                continue
            if quantity.kind == "mean":
                mean, sd = self._convert_mean_prior(quantity.of, prior)
            else:
                assert isinstance(prior, Normal)
                slope = 1.0 if quantity.kind == "term" else self._compute_slope(quantity.of)
                mean, sd = prior.mean / slope, prior.sd / abs(slope)
            lengths = np.linalg.norm(quantity.matrix, axis=1)
            rows += list(quantity.matrix / lengths[:, None])
            moments += zip((mean + quantity.null_values) / lengths, sd / lengths, strict=True)
            names.append(quantity.name)
            if orthonormalize(np.transpose(rows)).shape[1] < len(rows):
                raise InputError(
                    f"`population_priors` describes an effect twice: {quantity.name} follows from "
                    f"{', '.join(names[:-1])}. Keep one of them."
                )
        means, sds, rotation = np.zeros(count), np.ones(count), np.eye(count)
        if rows:
            indices = np.flatnonzero((np.abs(rows) > TOLERANCE).any(axis=0))
            matrix = np.array(rows)[:, indices]
            gain = linalg.pinv(matrix)
            target_means, target_sds = np.transpose(moments)
            root = np.hstack([gain * target_sds, linalg.null_space(matrix)])
            vectors, sds[indices], _ = linalg.svd(root)
            rotation[np.ix_(indices, indices)] = vectors
            means[indices] = vectors.T @ gain @ target_means
        return means, sds, rotation

    def build_effect_block(self, quantity: SmoothSd) -> EffectBlock:
        prior = self._priors.get(quantity)
        sd_prior = ROUGHNESS_PRIOR if prior is None else _scale_sd_prior(prior, 1 / quantity.unit)
        return EffectBlock(tuple(map(int, quantity.effect_indices)), sd_prior)

    def build_deviation_blocks(self) -> tuple[DeviationBlock, ...]:
        blocks = list(self._model.deviation_blocks)
        described: dict[int, Quantity] = {}
        for quantity, prior in self._priors.items():
            if quantity.kind != "spread":
                continue
            if isinstance(quantity, SmoothSd):
                block_index, unit = quantity.block_index, quantity.unit
            else:
                # The block of the parameter's own coordinate, which for an intercept is the design's centre.
                (index,) = self._structure.get_indices([quantity.of])
                row = self._structure.linear_map[0][index]
                units = [np.linalg.norm(row @ block.loadings) for block in blocks]
                block_index = max(
                    range(len(blocks)), key=lambda k: (blocks[k].loadings[index].any(), units[k])
                )
                unit = units[block_index] * abs(self._compute_slope(quantity.of))
            other = described.setdefault(block_index, quantity)
            if self._priors[other] != prior:
                raise InputError(
                    f"`population_priors`: {other.name} and {quantity.name} share one prior. Keep one."
                )
            blocks[block_index] = replace(blocks[block_index], sd_prior=_scale_sd_prior(prior, 1 / unit))
        return tuple(blocks)


def _scale_sd_prior(prior: Prior, factor: float) -> Prior:
    return ScaledPrior(prior.within(0, math.inf), float(factor))


def _validate_prior(quantity: Quantity, prior: Prior) -> None:
    prefix = f"`population_priors`: {quantity.name}"
    if quantity.kind in ("spread", "roughness"):
        return
    if quantity.matrix is None:
        raise InputError(f"{prefix} takes no prior. Means, effects, terms and SDs do.")
    if not (isinstance(prior, Normal) or (isinstance(prior, LogNormal) and not quantity.is_tested)):
        allowed = "Normal" if quantity.is_tested else "Normal or LogNormal"
        raise InputError(f"{prefix} needs a {allowed} prior; got {prior}.")
    if quantity.kind == "term" and not (isinstance(prior, Normal) and prior.mean == 0):
        raise InputError(f"{prefix} needs a Normal prior with the mean 0; got {prior}.")
