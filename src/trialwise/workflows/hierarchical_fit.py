"""Pooling a study's fits: the checks before any fit starts, each model's hierarchy, and the tables."""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from trialwise.errors import InputError
from trialwise.execution.log_records import label_log_records
from trialwise.execution.workers import TaskRunner
from trialwise.hierarchical.curves import summarize_curves
from trialwise.hierarchical.mixed_model import PopulationOptions
from trialwise.hierarchical.population_design import PopulationDesign
from trialwise.hierarchical.population_table import compute_population_draws, tabulate_population
from trialwise.hierarchical.specification import HierarchicalPosterior
from trialwise.hierarchical.structure import ModelStructure, PooledModel
from trialwise.models.serialization import serialize_model
from trialwise.seeding import compute_json_digest
from trialwise.storage.population_file import PopulationDraws, encode_population, read_population_tables
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import FitKey, get_pooled_fit_path, get_population_path
from trialwise.study.study import Study
from trialwise.workflows.planning import FitPlan
from trialwise.workflows.pooled_fits import fit_pooled_model

_MAX_LISTED_NAMES = 40


class HierarchicalFitRunner:
    """Hierarchical fit of each model of `plan`.

    Parameters
    ----------
    plan : FitPlan
        Its models are the subject models of `models`.
    models : mapping of str to PooledModel
    options : PopulationOptions

    Attributes
    ----------
    stored_options : dict
        The options that the manifest records, and that a later run into the same directory must repeat.

    Raises
    ------
    InputError
        If a model cannot be pooled, a between-subject term is not estimable, or a prior is invalid.
    """

    def __init__(self, plan: FitPlan, models: Mapping[str, PooledModel], options: PopulationOptions) -> None:
        self._plan = plan
        self._options = options
        self._subjects = self._select_subjects(plan.fingerprints)
        self._designs = {}
        all_subjects = dict(plan.iterate_subjects())
        for name, model in models.items():
            admitted = [trials for key, trials in all_subjects.items() if (key, name) in plan.fingerprints]
            try:
                structure = ModelStructure.from_subjects(model, admitted, plan.settings.time_scale)
                self._designs[name] = self._build_design(structure, self._subjects)
            except InputError as error:
                raise InputError(
                    f"Model {name!r} cannot be pooled: {error}{self._describe_rejections()}"
                ) from None
        self._require_known_prior_names()
        self.stored_options: dict[str, Any] = {
            "between": list(options.between),
            "correlations": options.correlations,
            "population_priors": {name: repr(prior) for name, prior in options.priors.items()},
            "formulas": {
                name: design.mixed_model.structure.list_mixed_formulas()
                for name, design in self._designs.items()
            },
        }

    def _select_subjects(self, fitted_keys: Collection[FitKey]) -> list[str]:
        """Only subjects who have every model are pooled, so that all the evidence is for the same data."""
        plan = self._plan
        return [s for s in plan.trials.subjects if all((s, name) in fitted_keys for name in plan.models)]

    def _describe_rejections(self) -> str:
        """Name the cause if subjects are left out, which may be why too few remain."""
        if not self._plan.rejected_fits:
            return ""
        (subject, name), failure = next(iter(self._plan.rejected_fits.items()))
        count = len(self._plan.trials.subjects) - len(self._subjects)
        return f" Subjects left out: {count}. For subject {subject}, {name!r} was refused: {failure.message}"

    def _build_design(self, structure: ModelStructure, subjects: list[str]) -> PopulationDesign:
        return PopulationDesign.from_structure(structure, self._plan.trials, subjects, self._options)

    def _require_known_prior_names(self) -> None:
        quantities = [quantity for design in self._designs.values() for quantity in design.quantities]
        if unknown_names := self._options.priors.keys() - {quantity.name for quantity in quantities}:
            names = list(dict.fromkeys(q.name for q in quantities if q.kind not in ("cell", "correlation")))
            raise InputError(
                f"`population_priors` names {min(unknown_names)!r}, which no model has. They have "
                f"{'; '.join(names[:_MAX_LISTED_NAMES])}{'; ...' if names[_MAX_LISTED_NAMES:] else '.'}"
            )

    def run(self, study: Study, store: ResultStore, runner: TaskRunner, *, durable: bool) -> dict[str, Any]:
        """Save each model's population and pooled fits, and return the manifest's `pooling` entry.

        A model whose stored result is complete and up to date is not fitted again.
        """
        subjects = self._select_subjects(study.records)
        pooling: dict[str, Any] = {**self.stored_options, "subjects": subjects, "keys": {}}
        for name, design in self._designs.items():
            if subjects != self._subjects:
                design = self._build_design(design.mixed_model.structure, subjects)
            pooling["keys"][name] = key = self._compute_key(name, design, study)
            path = get_population_path(store.directory, name)
            tables = None
            if all(get_pooled_fit_path(store.directory, subject, name).exists() for subject in subjects):
                with suppress(InputError):
                    tables = read_population_tables(path, key)
            if tables is None:
                store.delete_files([path])  # it must not outlive the pooled fits that it belongs to
                with label_log_records(f"model {name}"):
                    posterior = fit_pooled_model(
                        design.specification, name, self._plan, study, store, runner, durable=durable
                    )
                draws = PopulationDraws(
                    compute_population_draws(design, posterior),
                    design.specification.space.to_parameters(posterior.subject_coordinates),
                    posterior.chain_count,
                )
                unpooled = sum(study.records[subject, name].log_evidence for subject in subjects)
                tables = _build_tables(design, posterior, draws.quantities, unpooled)
                store.write_bytes(path, encode_population(key, tables, draws), durable=durable)
            for table_name, rows in tables.items():
                pooling.setdefault(table_name, []).extend({"model": name, **row} for row in rows)
        return pooling

    def _compute_key(self, name: str, design: PopulationDesign, study: Study) -> str:
        """Return a digest of everything that the hierarchical fit of the model `name` depends on."""
        specification = design.specification
        return compute_json_digest(
            [
                self.stored_options["formulas"][name],
                serialize_model(vars(self._options)),
                hashlib.sha256(specification.design.tobytes()).hexdigest(),
                [quantity.name for quantity in design.quantities],
                [[subject, study.records[subject, name].fingerprint] for subject in specification.subjects],
            ]
        )


def _build_tables(
    design: PopulationDesign, posterior: HierarchicalPosterior, draws: pd.DataFrame, unpooled_evidence: float
) -> dict[str, list[dict[Any, Any]]]:
    """Return one model's rows of the manifest's tables, as JSON data."""
    assert posterior.log_evidence is not None
    evidence = {
        "log_evidence": float(posterior.log_evidence.value),
        "error": float(posterior.log_evidence.error),
        "unpooled": unpooled_evidence,
        "subjects": len(design.specification.subjects),
        "flags": ";".join(posterior.flags),
    }
    population = tabulate_population(design, posterior, draws)
    return {
        "population": population.astype(object).where(population.notna(), None).to_dict("records"),
        "evidence": [evidence],
        "curves": summarize_curves(design, posterior),
    }
