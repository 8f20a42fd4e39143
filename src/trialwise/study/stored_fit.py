"""Lazy read access to one fit's file."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.options import InferenceOptions
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.models.serialization import deserialize_model, find_user_code, serialize_model
from trialwise.models.shared_design import apply_design_state, deserialize_design_state
from trialwise.results.flags import Flag
from trialwise.results.posterior import Posterior
from trialwise.results.record import FitRecord, FitSummary, Provenance
from trialwise.storage import fit_file
from trialwise.storage.tables import build_parameter_table, build_trajectory_table


class StoredFit:
    """The data of one stored fit. Each part is read on first access.

    Parameters
    ----------
    path : Path
        The fit's file.
    record : FitRecord
        The record that the file must contain.
    model : Model, optional
        The fitted model, which is required only if it contains user-defined code.
    study_directory : Path
        The study's directory, where the results of checks are stored.
    complete_trials : callable
        Adds to the stored trials the columns that the file lacks.
    directory_owner : object, optional
        A reference that keeps a temporary `study_directory` from being deleted.
    """

    def __init__(
        self,
        path: Path,
        record: FitRecord,
        model: Model | None,
        *,
        study_directory: Path,
        complete_trials: Callable[[Trials], Trials],
        directory_owner: object = None,
    ) -> None:
        self.record = record
        self.study_directory = study_directory
        self.subject = record.subject
        self.name = record.model
        self.log_evidence = record.log_evidence
        self.error = record.error
        self.engine = record.engine
        self.flags: tuple[Flag, ...] = record.flags
        self._path = path
        self._supplied_model = model
        self._complete_trials = complete_trials
        self._directory_owner = directory_owner

    def _open_file(self) -> AbstractContextManager[fit_file.FitFile]:
        return fit_file.open_fit(self._path, self.record.fingerprint)

    @property
    def path(self) -> Path:
        """The fit's file, after verifying that it still contains this fit."""
        with self._open_file():
            return self._path

    @cached_property
    def _stored_summary(self) -> FitSummary:
        with self._open_file() as file:
            return file.read_summary()

    @cached_property
    def summary(self) -> FitSummary:
        """The stored trials and posterior summaries, without draws."""
        summary = self._stored_summary
        if summary.scales or not summary.parameters or self.is_inert:
            return summary
        with suppress(InputError):  # tables must open even if the supplied model is not the fitted one
            return replace(summary, scales=fit_file.get_static_scales(self.bound))
        return summary

    @cached_property
    def provenance(self) -> Provenance:
        """The serialized model, the options, the time scale in seconds, the seed and the version."""
        with self._open_file() as file:
            return file.read_provenance()

    @cached_property
    def posterior(self) -> Posterior:
        """The draws: `paths[name]` has shape (draw, trial), and `statics[name]` has shape (draw,)."""
        with self._open_file() as file:
            return file.read_posterior(self.summary, lambda: self.bound)

    @cached_property
    def design(self) -> dict[str, Array]:
        """The arrays that the model computed from the data, such as the columns of design matrices."""
        with self._open_file() as file:
            return file.read_design()

    @cached_property
    def trials(self) -> Trials:
        """The subject's trials, with all columns that the study has. Tasks get `summary.trials` instead."""
        return self._complete_trials(self.summary.trials)

    @property
    def options(self) -> InferenceOptions:
        """The accuracy, number of draws and quantile levels of the fit."""
        return InferenceOptions(**deserialize_model(self.provenance.options))

    @property
    def parameters(self) -> pd.DataFrame:
        """This fit's rows of parameters.csv."""
        return build_parameter_table([self.summary], include_file=False)

    @property
    def free_energy(self) -> float | None:
        """Variational Laplace's approximation of the log evidence, for a model with Gaussian residuals."""
        return self.record.free_energy

    @property
    def correlations(self) -> pd.DataFrame:
        """The posterior correlations of the static parameters, on scales where their priors are normal."""
        names = list(self.summary.parameters)
        return pd.DataFrame(self.summary.diagnostics.get("correlations"), names, names, dtype=float)

    @property
    def trajectories(self) -> pd.DataFrame:
        """This fit's rows of trajectories.csv."""
        return build_trajectory_table([self.summary], include_file=len(self.record.files) > 1)

    @cached_property
    def _user_code_description(self) -> str | None:
        column_names = list(map(str, build_covariate_table(self._stored_summary.trials)))
        return find_user_code(self.provenance.model, column_names)

    @property
    def is_inert(self) -> bool:
        """Whether the model contains code that `load` was not given. It then has no `model` or `bound`."""
        return self._supplied_model is None and self._user_code_description is not None

    @cached_property
    def model(self) -> Model:
        """The fitted model. Raises `InputError` if the fit is inert, or the supplied model differs."""
        if self.is_inert:
            raise InputError(
                f"Model {self.name!r} uses {self._user_code_description}, which is code, and loading runs no "
                f"code. Supply the model that was fitted: tw.load(folder, models={{{self.name!r}: model}})."
            )
        design_state = deserialize_design_state(self.provenance.design_state)
        if self._supplied_model is None:
            return deserialize_model(self.provenance.model).with_design_state(design_state)
        model = apply_design_state(self._supplied_model, design_state)
        if _strip_code_fingerprints(serialize_model(model)) != _strip_code_fingerprints(
            self.provenance.model
        ):
            raise InputError(f"The model named {self.name!r} in `models` is not the one that was fitted.")
        return model

    @cached_property
    def bound(self) -> BoundModel:
        """The model, bound to this subject's trials as it was for the fit."""
        return bind_model(self.model, self._stored_summary.trials, self.provenance.time_scale)

    @property
    def has_density(self) -> bool:
        """Whether the likelihood of the trials can be evaluated: the model is known, and has a density."""
        return not self.is_inert and self.model.observation.implements_method("log_density")

    @property
    def draw_count(self) -> int:
        """The number of joint draws."""
        return len(next(iter(self.posterior.paths.values())))

    @property
    def latents(self) -> Latents:
        """The posterior's joint draws, including the fixed static parameters."""
        posterior = self.posterior
        fixed = {name: np.full(self.draw_count, value) for name, value in self.bound.fixed_values.items()}
        paths = {name: posterior.get_latent_path(name).astype(float) for name in self.bound.latent_paths}
        return Latents(fixed | posterior.statics, paths)


def _strip_code_fingerprints(description: object) -> object:
    """Remove the digests of user-defined code, which differ between Python versions."""
    if isinstance(description, list):
        return [_strip_code_fingerprints(item) for item in description]
    if not isinstance(description, dict):
        return description
    is_user_defined = "own" in description
    return {
        key: _strip_code_fingerprints(item)
        for key, item in description.items()
        if not (is_user_defined and key == "code")
    }
