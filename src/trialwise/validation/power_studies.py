"""The simulated studies of a power analysis: their plan for each size, and the analysis of one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.tokens import tokenize
from trialwise.data.trials import Trials
from trialwise.hierarchical.mixed_model import PopulationOptions
from trialwise.hierarchical.pooling import PoolingOptions, fit_bound_models
from trialwise.hierarchical.population_design import PopulationDesign
from trialwise.hierarchical.population_table import compute_population_draws, tabulate_population
from trialwise.hierarchical.structure import ModelStructure, PooledModel
from trialwise.models.binding import DEFAULT_TIME_SCALE, BoundModel, bind_model, compute_median_rt
from trialwise.models.model import Model
from trialwise.models.outcome_columns import add_placeholder_outcomes
from trialwise.models.simulation import simulate_from_prior
from trialwise.models.subject_model import iterate_regressions
from trialwise.validation.datasets import build_simulated_trials
from trialwise.validation.power_designs import assign_designs, concatenate_designs
from trialwise.validation.power_truth import TruePopulation

# A study only has to be classified, so it needs fewer draws than a fit.
POOLING_OPTIONS = PoolingOptions(draws=1024, evidence=False, accuracy=0.3)
STUDY_COLUMNS = ("effect", "mean", "sd", "p_positive", "log_bayes_factor", "flags")
# The pilot study gives the time scale of the default priors.
_MIN_PILOT_SUBJECTS = 24


@dataclass(frozen=True, eq=False)
class StudyPlan:
    """The studies of one size.

    Attributes
    ----------
    truth : TruePopulation
    design : PopulationDesign
        The analysis.
    designs : sequence of Trials
        The distinct subjects' trials, without outcomes.
    design_indices : ndarray of shape (subject,)
    time_scale : float
        Of the default priors, in seconds.
    """

    truth: TruePopulation
    design: PopulationDesign
    designs: Sequence[Trials]
    design_indices: Array
    time_scale: float

    @cached_property
    def bounds(self) -> list[BoundModel]:
        """Each subject's model, bound to their design. Bound models cannot be pickled, so workers bind."""
        return _bind_subjects(self.design, self.designs, self.design_indices, self.time_scale)

    def simulate_and_fit(self, effects: Collection[str], rng: np.random.Generator) -> dict[str, Any]:
        """Simulate and pool one study. Return `STUDY_COLUMNS` as JSON data, with a row for each effect."""
        subjects = _simulate_subjects(self.truth, self.bounds, rng)
        bounds = list(map(_rebind_model, self.bounds, subjects, strict=True))
        posterior = fit_bound_models(self.design.specification, bounds, rng, POOLING_OPTIONS)
        draws = compute_population_draws(self.design, posterior, effects)
        table = tabulate_population(self.design, posterior, draws)
        table = table.assign(effect=table["parameter"], flags=";".join(posterior.flags))
        return {
            name: table[name].astype(object).where(table[name].notna(), None).tolist()
            for name in STUDY_COLUMNS
        }


def build_structure(model: Model, designs: Sequence[Trials], time_scale: float) -> ModelStructure:
    """Return the structure of `model` on `designs`. Lagged outcomes are coded from placeholder values."""
    tokens = (token for regression in iterate_regressions(model) for token in tokenize(regression.formula))
    if any(token.text == "lag" for token in tokens):
        designs = [add_placeholder_outcomes(model.observation, design, time_scale) for design in designs]
    pooled = PooledModel.from_model(model, concatenate_designs(designs), time_scale)
    return ModelStructure.from_subjects(pooled, designs, time_scale)


def _bind_subjects(
    design: PopulationDesign, designs: Sequence[Trials], indices: Array, time_scale: float
) -> list[BoundModel]:
    model = design.mixed_model.structure.pooled_model.subject_model
    bounds = {index: bind_model(model, designs[index], time_scale) for index in np.unique(indices)}
    return [bounds[index] for index in indices]


def _simulate_subjects(
    truth: TruePopulation, bounds: Sequence[BoundModel], rng: np.random.Generator
) -> list[Trials]:
    statics = truth.draw_subjects(rng)
    subjects = []
    for index, bound in enumerate(bounds):
        simulation = simulate_from_prior(
            bound, rng, 1, {name: statics[name][[index]] for name in bound.priors}
        )
        subjects.append(build_simulated_trials(bound, simulation))
    return subjects


def _rebind_model(bound: BoundModel, trials: Trials) -> BoundModel:
    """Binding is as slow as a quick fit, so it is repeated only if the model reads earlier outcomes."""
    if bound.learners or any(column.max_lag for column in bound.design_columns.values()):
        return bind_model(bound.model, trials, bound.time_scale)
    return replace(bound, trials=trials)


@dataclass(frozen=True, eq=False)
class StudyPlanner:
    """Plans studies of any number of subjects, for `designs` that already have their final length.

    Attributes
    ----------
    model : Model
    designs : sequence of Trials
        One for each distinct subject.
    between_columns : collection of str
        The columns whose groups keep their proportions.
    options : PopulationOptions
    values : mapping of str to float
        The true values, by their names in population.csv.
    rng : numpy.random.Generator
        For the pilot study.
    """

    model: Model
    designs: Sequence[Trials]
    between_columns: Collection[str]
    options: PopulationOptions
    values: Mapping[str, float]
    rng: np.random.Generator

    @cached_property
    def _default_structure(self) -> ModelStructure:
        """The truth's defaults come from the priors at the default time scale."""
        return build_structure(self.model, self.designs, DEFAULT_TIME_SCALE)

    @cached_property
    def _time_scale(self) -> float:
        """As in a fit, the analysis's priors follow the median response time."""
        return compute_median_rt(self.pilot_trials)

    @cached_property
    def _analysis_structure(self) -> ModelStructure:
        return build_structure(self.model, self.designs, self._time_scale)

    @cached_property
    def _pilot_indices(self) -> Array:
        repeat_count = -(-_MIN_PILOT_SUBJECTS // len(self.designs))
        return np.tile(np.arange(len(self.designs)), repeat_count)

    @cached_property
    def pilot_design(self) -> PopulationDesign:
        """The hierarchy of a study in which all designs are equally frequent."""
        return self._build_design(self._default_structure, self._pilot_indices, ())

    @cached_property
    def pilot_truth(self) -> TruePopulation:
        return TruePopulation.from_values(self.pilot_design, self.values)

    @cached_property
    def pilot_trials(self) -> Trials:
        """One simulated study of `pilot_truth`."""
        bounds = _bind_subjects(self.pilot_design, self.designs, self._pilot_indices, DEFAULT_TIME_SCALE)
        return concatenate_designs(_simulate_subjects(self.pilot_truth, bounds, self.rng))

    @cached_property
    def _attributes(self) -> Trials:
        """One row for each design, with the first value of each column that is not blank."""
        trials = concatenate_designs(self.designs)
        table = trials.table.groupby(trials["subject"], sort=False).first().reset_index(drop=True)
        return replace(trials, frame=trials.frame.drop_duplicates("subject", ignore_index=True), table=table)

    def _build_design(
        self, structure: ModelStructure, indices: Array, tested_names: Collection[str]
    ) -> PopulationDesign:
        subjects = [str(number) for number in range(1, len(indices) + 1)]
        trials = self._attributes.take(indices)
        trials = replace(trials, frame=trials.frame.assign(subject=pd.array(subjects)))
        return PopulationDesign.from_structure(structure, trials, subjects, self.options, tested_names)

    def plan_studies(self, subject_count: int, tested_names: Collection[str]) -> StudyPlan:
        """Return the plan for `subject_count` subjects, with Bayes factors for the rows `tested_names`.

        Raises
        ------
        InputError
            If the model cannot be pooled over so few subjects.
        """
        indices = assign_designs(self._attributes.table[list(self.between_columns)], subject_count)
        truth = TruePopulation.from_values(
            self._build_design(self._default_structure, indices, ()), self.values
        )
        design = self._build_design(self._analysis_structure, indices, tested_names)
        # The formulas' bindings cannot be pickled, and a finished design no longer needs them.
        structure = replace(self._analysis_structure, targets=[], expressions={})
        design = replace(design, mixed_model=replace(design.mixed_model, structure=structure))
        return StudyPlan(truth, design, self.designs, indices, self._time_scale)
