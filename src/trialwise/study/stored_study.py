"""Read access to a study's fits and tables."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from trialwise.analysis import cue_agreement
from trialwise.analysis.group import GroupComparison, compare
from trialwise.data.cells import format_values
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models.model import Model
from trialwise.results.population_curves import tabulate_curves
from trialwise.results.record import FitRecord, FitSummary
from trialwise.storage.parameter_names import qualify_names
from trialwise.storage.population_file import PopulationDraws, read_population_draws
from trialwise.storage.study_directory import (
    FitKey,
    StudyManifest,
    get_fit_path,
    get_pooled_fit_path,
    get_population_path,
)
from trialwise.storage.tables import build_evidence_table, build_parameter_table, build_trajectory_table
from trialwise.study.fit import Fit
from trialwise.study.supplied_trials import SuppliedTrials, add_columns


class StoredStudy:
    """The fits in a directory, and their tables. Only the records are kept in memory.

    Parameters
    ----------
    directory : Path
        The study's directory.
    manifest : StudyManifest
        The order of subjects and models, the failures and the pooling.
    records : mapping of (subject, model) to FitRecord
        The fits that exist.
    supplied_models : mapping of str to Model
        The fitted models. Only those that contain user-defined code are required.
    directory_owner : object, optional
        A reference that keeps a temporary `directory` from being deleted.
    trials : SuppliedTrials, optional
        The source of columns that the fits do not store.
    """

    def __init__(
        self,
        directory: Path,
        manifest: StudyManifest,
        records: Mapping[FitKey, FitRecord],
        supplied_models: Mapping[str, Model],
        *,
        directory_owner: object = None,
        trials: SuppliedTrials | None = None,
    ) -> None:
        self.folder = directory.absolute()
        self.manifest = manifest
        self.records = dict(records)
        self.subjects = manifest.subjects
        self.models = manifest.models
        self._supplied_models = supplied_models
        self._supplied_trials = trials
        self._directory_owner = directory_owner
        self._pooled_subjects = set(manifest.pooling.get("subjects", ()))
        self._recent_fits: dict[FitKey, Fit] | None = None  # see `reuse_recent_fits`

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Fit]:
        return (fit for subject in self.subjects for fit in self.fits(subject))

    def __getitem__(self, key: tuple[Any, str]) -> Fit:
        if not (isinstance(key, tuple) and len(key) == 2):
            raise InputError(
                f"Name a subject and a model, as in study[{self.subjects[0]!r}, {self.models[0]!r}]."
            )
        subject, model = str(key[0]), key[1]
        if (subject, model) in self.records:
            return self._open_fit(subject, model)
        if subject not in self.subjects:
            raise InputError(f"The study has no subject {subject!r}. It has {format_values(self.subjects)}.")
        self._require_model(model)
        raise InputError(f"The fit of {model!r} to subject {subject!r} failed; see study.failures.")

    def _open_fit(self, subject: str, model: str) -> Fit:
        recent_fits = {} if self._recent_fits is None else self._recent_fits
        if any(other != subject for other, _ in recent_fits):
            recent_fits.clear()
        if (subject, model) not in recent_fits:
            get_path = get_pooled_fit_path if subject in self._pooled_subjects else get_fit_path
            recent_fits[subject, model] = Fit(
                get_path(self.folder, subject, model),
                self.records[subject, model],
                self._supplied_models.get(model),
                study_directory=self.folder,
                complete_trials=self._complete_trials,
                directory_owner=self._directory_owner,
            )
        return recent_fits[subject, model]

    def _require_model(self, model: str) -> None:
        if model not in self.models:
            raise InputError(f"The study has no model {model!r}. It has {format_values(self.models)}.")

    def _complete_trials(self, stored: Trials) -> Trials:
        """Add the supplied columns or, if there are none, those that the subject's other fits store."""
        if self._supplied_trials:
            return self._supplied_trials.add_supplied_columns(stored)
        others = [fit for fit in self.fits(stored.subjects[0]) if set(fit.record.columns) - set(stored.table)]
        return add_columns(stored, [fit.summary.trials.table for fit in others])

    def fits(self, subject: str) -> list[Fit]:
        """Return the fits of `subject`, in the order of `models`. Failed fits are omitted."""
        return [self[subject, model] for model in self.models if (subject, model) in self.records]

    def chosen(self, model: str | None = None) -> Iterator[Fit]:
        """Yield each subject's fit of `model` or, by default, of their most probable model."""
        return (fits[0] for fits in self.rank_fits(model))

    def rank_fits(self, model: str | None = None) -> Iterator[list[Fit]]:
        """Yield each subject's fits by decreasing model probability; with `model`, only that fit."""
        if model is not None:
            self._require_model(model)
        for subject in self.subjects:
            if fits := [fit for fit in self.fits(subject) if model in (None, fit.name)]:
                yield sorted(fits, key=lambda fit: -fit.record.log_probability)

    def summaries(self) -> Iterator[list[FitSummary]]:
        """Yield the list of fit summaries of each subject that has a fit."""
        return filter(None, ([fit.summary for fit in self.fits(subject)] for subject in self.subjects))

    @cached_property
    def has_several_files(self) -> bool:
        """Whether the trials came from several files, so that tables have the column `file`."""
        return len({file for record in self.records.values() for file in record.files}) > 1

    @cached_property
    def evidence(self) -> pd.DataFrame:
        """The table evidence.csv: `subject, model, log_evidence, error, probability, engine, flags`, etc."""
        return build_evidence_table(self.subjects, self.models, self.records, self.has_several_files)

    @cached_property
    def trajectories(self) -> pd.DataFrame:
        """Each parameter on each trial: smoothed summaries, and the filtered and predicted means."""
        tables = (build_trajectory_table(summaries, self.has_several_files) for summaries in self.summaries())
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """The posterior mean, SD and quantiles of each static parameter."""
        names = qualify_names(self.records.values())
        tables = (
            build_parameter_table(summaries, self.has_several_files, names) for summaries in self.summaries()
        )
        return pd.concat(tables, ignore_index=True)

    @property
    def population(self) -> pd.DataFrame:
        """After pooling: the population's means, SDs, effects, correlations and cell means."""
        table = self._get_pooling_table("population")
        if "scale" not in table:  # earlier releases stored neither this nor the Bayes factors
            fits = (self.unpooled[self.manifest.pooling["subjects"][0], model] for model in self.models)
            scales = {fit.name: fit.summary.scales for fit in fits}
            table["scale"] = [scales[model].get(name) for model, name in table[["model", "of"]].to_numpy()]
        for name in ("log_bayes_factor", "log_bayes_factor_error"):
            table[name] = pd.Series(table.get(name), table.index, dtype=float)
        return table

    @property
    def population_evidence(self) -> pd.DataFrame:
        """After pooling: each model's log evidence for all subjects, and the sum over the unpooled fits."""
        return self._get_pooling_table("evidence")

    @property
    def population_trajectories(self) -> pd.DataFrame:
        """After pooling: each smooth's curve for each group, and their differences; empty without s()."""
        self._require_pooling()
        return tabulate_curves(self.manifest.pooling.get("curves", ()))

    @property
    def population_draws(self) -> pd.DataFrame:
        """After pooling: `model`, `draw`, and the joint posterior draws of each row of `population`."""
        self._require_pooling()
        tables = {
            model: self._read_population_draws(model).quantities.rename_axis("draw")
            for model in self.manifest.pooling.get("keys", self.models)
        }
        return pd.concat(tables, names=["model"]).copy().reset_index()

    def _read_population_draws(self, model: str, *, subjects: bool = False) -> PopulationDraws:
        if not (key := self.manifest.pooling.get("keys", {}).get(model)):
            raise InputError(
                f"The study has no population draws of {model!r}: an earlier release pooled it, or it was "
                "added later. Fit it again with `pool=True`."
            )
        return read_population_draws(get_population_path(self.folder, model), key, subjects=subjects)

    def _require_pooling(self) -> None:
        if not self._pooled_subjects:
            raise InputError("This study was not pooled. Fit it with `pool=True`.")

    def _get_pooling_table(self, name: str) -> pd.DataFrame:
        self._require_pooling()
        return pd.DataFrame(self.manifest.pooling[name])

    @property
    def unpooled(self) -> Self:
        """The same study with each subject fitted alone, without shrinkage."""
        return type(self)(
            self.folder,
            replace(self.manifest, pooling={}),
            self.records,
            self._supplied_models,
            directory_owner=self._directory_owner,
            trials=self._supplied_trials,
        )

    def _iterate_multi_cue_summaries(self) -> Iterator[FitSummary]:
        return (fit.summary for fit in self if len(fit.record.cues) > 1)

    @cached_property
    def cues(self) -> pd.DataFrame:
        """The log evidence of each cue that was fitted separately, and the sum over cues."""
        return cue_agreement.tabulate_cue_evidence(self._iterate_multi_cue_summaries())

    @cached_property
    def cue_estimates(self) -> pd.DataFrame:
        """The estimates for each separately fitted cue; logarithms where the column `log` is true."""
        return cue_agreement.tabulate_cue_estimates(self._iterate_multi_cue_summaries())

    @cached_property
    def cue_agreement(self) -> pd.DataFrame:
        """The agreement of `cue_estimates` between cues, over subjects."""
        return cue_agreement.compute_cue_agreement(self.cue_estimates)

    @property
    def flags(self) -> pd.DataFrame:
        """`subject, model, flag, about, detail, remedy`, for each warning about a fit."""
        rows = [
            (fit.subject, fit.name, flag.name, flag.about, flag.detail, flag.remedy)
            for fit in self
            for flag in fit.flags
        ]
        return pd.DataFrame(rows, columns=["subject", "model", "flag", "about", "detail", "remedy"])

    @property
    def failures(self) -> pd.DataFrame:
        """`subject, model, message, trace`, for each fit that is missing."""
        recorded = {(failure["subject"], failure["model"]): failure for failure in self.manifest.failures}
        unfinished = {"message": "The run was interrupted. Run it again to finish this fit.", "trace": ""}
        rows = [
            recorded.get((subject, model), {"subject": subject, "model": model, **unfinished})
            for subject in self.subjects
            for model in self.models
            if (subject, model) not in self.records
        ]
        return pd.DataFrame(rows, columns=["subject", "model", "message", "trace"])

    @property
    def comparable(self) -> pd.DataFrame:
        """The rows of `evidence` for the subjects who have a fit of every model."""
        return self.evidence[self.evidence["probability"].notna()]

    def group(self, **options: Any) -> GroupComparison:
        """Estimate the models' frequencies in the population, from the subjects in `comparable`.

        Parameters
        ----------
        **options
            `families` and `prior_count`, as in `trialwise.analysis.group.compare`.

        Returns
        -------
        GroupComparison
        """
        if self.comparable.empty:
            raise InputError("No subject has evidence for every model; see study.failures.")
        return compare(self.comparable, **options)


@contextmanager
def reuse_recent_fits(study: StoredStudy) -> Iterator[None]:
    """Within this block, `study` keeps the last opened subject's fits, with all that they have read."""
    previous_fits = study._recent_fits
    study._recent_fits = {} if previous_fits is None else previous_fits
    try:
        yield
    finally:
        study._recent_fits = previous_fits
