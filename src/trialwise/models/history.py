"""The lagged regressors of a simulation, which follow from its own earlier outcomes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table, is_outcome_column
from trialwise.dynamics.core.design_columns import SourceColumn
from trialwise.dynamics.predictors.design_matrix import evaluate_spec
from trialwise.dynamics.predictors.lagged_columns import LaggedColumnNode
from trialwise.models.binding import BoundModel
from trialwise.models.outcome_columns import add_placeholder_outcomes, get_choice_values
from trialwise.observations.base import ObservationModel

# Up to this many combinations of earlier responses, a regressor is computed for each in advance. Beyond it,
# the formula is evaluated on every trial, which takes milliseconds.
MAX_TABULATED_COMBINATIONS = 81


@dataclass(frozen=True)
class OutcomeReader:
    """How a column of the covariate table follows from sampled outcomes.

    Attributes
    ----------
    read
        Maps one trial's (subject, 1) outcomes and its index to (subject, 1) numbers; NaN if it was missed.
    levels
        The column's value for each of those numbers. None if they are the values.
    """

    read: Callable[[Arrays, int], Array]
    levels: Array | None = None


def find_outcome_readers(bound: BoundModel) -> dict[str, OutcomeReader]:
    """Return a reader for each lagged column whose values the observation model generates."""
    names = {
        source.name for column in bound.design_columns.values() for source in column.sources if source.lag
    }
    if not names:
        return {}
    observation = bound.model.observation
    trials = add_placeholder_outcomes(observation, bound.trials, bound.time_scale)
    table = build_covariate_table(trials)
    readers = {name: _build_reader(observation, trials, name, table[name]) for name in sorted(names)}
    return {name: reader for name, reader in readers.items() if reader}


def _build_reader(
    observation: ObservationModel, trials: Trials, name: str, values: pd.Series
) -> OutcomeReader | None:
    recorded = observation.outcomes(trials)
    if name in recorded and name not in ("response", "rt"):
        return OutcomeReader(lambda outcomes, _: outcomes[name])
    if not is_outcome_column(trials, name, values):
        return None
    if "rt" in recorded and values.dtype.kind in "fi":
        ratios = (values / recorded["rt"]).dropna()
        if np.allclose(ratios, unit := ratios.median()):
            return OutcomeReader(lambda outcomes, _: unit * outcomes["rt"])
    kind = "choice" if name in ("choice", trials.choice_column) or name.lower() == "choice" else "correct"
    if "response" not in recorded or kind not in trials:
        return None
    groups = values.groupby(trials[kind])
    if groups.nunique().max() > 1:
        return None
    defaults = get_choice_values(trials) if kind == "choice" else (0.0, 1.0)
    levels = np.array([groups.first().get(code, value) for code, value in enumerate(defaults)], dtype=object)
    if kind == (getattr(observation, "coding", None) or trials.coding.kind).replace("accuracy", "correct"):
        return OutcomeReader(lambda outcomes, _: outcomes["response"], levels)
    if "stimulus" not in trials or len(levels) > 2:
        return None
    # With two levels, the choice is 1 exactly if correctness equals the stimulus.
    stimuli = trials["stimulus"]
    return OutcomeReader(
        lambda outcomes, index: 1 - np.minimum(np.abs(outcomes["response"] - stimuli[index]), 1), levels
    )


class _ColumnGroup:
    """Columns of one design matrix, which read the lagged outcomes in `sources`."""

    def __init__(
        self, nodes: list[LaggedColumnNode], sources: list[SourceColumn], readers: Mapping[str, OutcomeReader]
    ) -> None:
        self.nodes, self.sources = nodes, sources
        self._design = design = nodes[0].design
        # Fits of release 0.1.0 shift the columns of `design.matrix`.
        self._recorded = evaluate_spec(design.formula, design.inputs, design.spec)[1]
        self._indices = [node.index for node in nodes]
        placeholders = {source: name for name, source in design.formula.sources.items()}
        self._placeholders = [placeholders[source] for source in sources]
        # The first trial has no history, so it holds the fill value.
        self._fill_values = [design.inputs[name].iloc[0] for name in self._placeholders]
        self._levels = [readers[source.name].levels for source in sources]
        self._table = None
        if _count_combinations(self._levels) <= MAX_TABULATED_COMBINATIONS:
            trial_indices = np.arange(len(design.matrix))
            codes = [[*range(len(levels)), np.nan] for levels in self._levels if levels is not None]
            tables = [
                self._evaluate_formula(
                    trial_indices, [np.full(len(trial_indices), code) for code in combination]
                )
                for combination in product(*codes)
            ]
            self._table = np.stack(tables, axis=1).reshape(len(trial_indices), *map(len, codes), len(nodes))

    def compute_changes(self, trial_index: int, numbers: list[Array]) -> Array:
        """Return the (subject, column) simulated minus recorded regressors, from each source's `numbers`."""
        if self._table is None:
            return self._evaluate_formula(np.full(len(numbers[0]), trial_index), numbers)
        return self._table[trial_index, *map(_convert_to_indices, numbers)]

    def _evaluate_formula(self, trial_indices: Array, numbers: list[Array]) -> Array:
        design = self._design
        inputs = design.inputs.take(trial_indices).reset_index(drop=True)
        for name, values, levels, fill in zip(
            self._placeholders, numbers, self._levels, self._fill_values, strict=True
        ):
            column = (
                np.nan_to_num(values, nan=fill)
                if levels is None
                else np.append(levels, [fill])[_convert_to_indices(values)]
            )
            inputs[name] = pd.Series(column, dtype=inputs[name].dtype)
        if not inputs.notna().all(axis=1).any():
            return np.zeros((len(inputs), len(self.nodes)))
        changes = evaluate_spec(design.formula, inputs, design.spec)[1] - self._recorded[trial_indices]
        return np.nan_to_num(changes[:, self._indices])  # without a fill value, the recorded history remains


def _count_combinations(levels: list[Array | None]) -> float:
    return math.prod(math.inf if values is None else len(values) + 1 for values in levels)


def _convert_to_indices(codes: Array) -> Array:
    """Return `codes` as integers, with -1 for NaN."""
    return np.fmax(codes, -1).astype(np.intp)


class SimulatedHistory:
    """Computes each trial's lagged regressors from the outcomes that were recorded with `record_outcomes`.

    Parameters
    ----------
    bound
        A model that was bound with `simulates_history`.
    readers
        The result of `find_outcome_readers`.
    size
        The number of simulated subjects.

    Attributes
    ----------
    changes
        The (subject, trial) values of each `LaggedColumnNode`, which `update_regressors` fills in place.
    """

    def __init__(self, bound: BoundModel, readers: Mapping[str, OutcomeReader], size: int) -> None:
        trial_count = len(bound.trials)
        self._readers = readers
        # The last row serves the trials that have no earlier one.
        self._numbers = {name: np.full((trial_count + 1, size), np.nan) for name in readers}
        self._groups = _group_lagged_columns(bound, readers)
        lags = {source.lag for group in self._groups for source in group.sources}
        self._earlier_indices = {lag: _find_earlier_indices(bound.trials, lag) for lag in lags}
        self.changes = {
            node: np.zeros((trial_count, size)).T for group in self._groups for node in group.nodes
        }

    def update_regressors(self, trial_index: int) -> None:
        """Fill in `changes` for a trial, all of whose predecessors are recorded."""
        for group in self._groups:
            numbers = [
                self._numbers[source.name][self._earlier_indices[source.lag][trial_index]]
                for source in group.sources
            ]
            for node, values in zip(group.nodes, group.compute_changes(trial_index, numbers).T, strict=True):
                self.changes[node][:, trial_index] = values

    def record_outcomes(self, trial_index: int, outcomes: Arrays) -> None:
        """Store one trial's (subject, 1) `outcomes`."""
        for name, reader in self._readers.items():
            self._numbers[name][trial_index] = reader.read(outcomes, trial_index)[:, 0]


def _group_lagged_columns(bound: BoundModel, readers: Mapping[str, OutcomeReader]) -> list[_ColumnGroup]:
    """Group the columns that can be tabulated by their sources, and the others by their design matrix."""

    def list_sources(*nodes: LaggedColumnNode) -> list[SourceColumn]:
        sources = dict.fromkeys(
            source for node in nodes for source in node.design.columns[node.index].sources
        )
        return [source for source in sources if source.lag and source.name in readers]

    groups = defaultdict(list)
    for node in dict.fromkeys(node for root in bound.parameters.values() for node in root.iterate_nodes()):
        if isinstance(node, LaggedColumnNode) and (sources := list_sources(node)):
            count = _count_combinations([readers[source.name].levels for source in sources])
            groups[id(node.design), tuple(sources) if count <= MAX_TABULATED_COMBINATIONS else ()].append(
                node
            )
    return [_ColumnGroup(nodes, list_sources(*nodes), readers) for nodes in groups.values()]


def _find_earlier_indices(trials: Trials, lag: int) -> Array:
    """Return the index of the trial `lag` before each trial in its session, or -1 if there is none."""
    numbers, sessions = trials["trial"], trials.session_starts().cumsum()
    indices = np.searchsorted(numbers, numbers - lag)
    return np.where((numbers[indices] == numbers - lag) & (sessions[indices] == sessions), indices, -1)
