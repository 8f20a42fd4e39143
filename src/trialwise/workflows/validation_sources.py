"""Where the true values of a validation come from: the priors, or the posteriors of stored fits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from trialwise._arguments import validate_integer
from trialwise.arrays import Array
from trialwise.data import limits
from trialwise.data.cells import format_values
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import get_likelihood_mask
from trialwise.errors import InputError
from trialwise.models.binding import DEFAULT_TIME_SCALE
from trialwise.models.experimental_designs import convert_to_design
from trialwise.models.model import Model
from trialwise.models.omissions import find_censored_trials
from trialwise.models.resolution import ModelSpecs, resolve_models
from trialwise.models.used_columns import find_used_columns, select_columns
from trialwise.seeding import compute_json_digest, derive_rng
from trialwise.storage.trial_encoding import compute_trials_digest
from trialwise.study.fit import Fit
from trialwise.study.study import Study, load
from trialwise.study.supplied_trials import add_columns
from trialwise.validation.datasets import SimulationConfig
from trialwise.validation.directory import DatasetKey
from trialwise.workflows.designs import resolve_designs

_MAX_CACHED_FITS = 64


@dataclass(frozen=True)
class DatasetSource:
    """The models of a validation, and the simulation of each data set.

    Attributes
    ----------
    models : dict of str to Model
    get_base_config : callable
        Maps a model's name and a data set's number, from 1, to its `SimulationConfig`.
    design_count : int
        The number of distinct designs, which the data sets cycle through.
    fingerprint : dict of str to str
        Digests of the designs, and of the fits if any.
    """

    models: dict[str, Model]
    get_base_config: Callable[[str, int], SimulationConfig]
    design_count: int
    fingerprint: dict[str, str]

    def get_config(self, key: DatasetKey, time_scale: float | None) -> SimulationConfig:
        """Return the configuration of the data set `key`, with `time_scale` if that is not None."""
        config = self.get_base_config(*key)
        return replace(config, time_scale=time_scale or config.time_scale)


def build_source_from_priors(
    models: dict[str, Model], design: Any, trial_count: int | None, seed: int
) -> DatasetSource:
    """Return a source that draws all true values from the priors. The arguments are those of `validate`."""
    designs = _read_designs(models, design, trial_count, seed)

    def get_base_config(name: str, number: int) -> SimulationConfig:
        return SimulationConfig(designs[(number - 1) % len(designs)], DEFAULT_TIME_SCALE)

    fingerprint = {"design": compute_json_digest(list(map(compute_trials_digest, designs)))}
    return DatasetSource(models, get_base_config, len(designs), fingerprint)


def build_source_from_fits(
    fits: Any, models: ModelSpecs | None, design: Any, trial_count: int | None, seed: int
) -> DatasetSource:
    """Return a source that uses one posterior draw of one subject for each data set.

    The draw gives the static parameters and the first values of the latent paths. The arguments are those
    of `validate`.
    """
    study, names = _resolve_study_and_models(fits, models)
    subjects = [
        subject for subject in study.subjects if all((subject, name) in study.records for name in names)
    ]
    if not subjects:
        raise InputError(f"No subject has a fit of each of {format_values(names)}. Choose fewer `models`.")
    named_models = {name: study[subjects[0], name].model for name in names}
    if trial_count is not None:
        trial_count = validate_integer("trials", trial_count, 1, limits.MAX_TRIALS)
    designs = [] if design is None else _read_designs(named_models, design, trial_count, seed)

    @lru_cache(maxsize=_MAX_CACHED_FITS)
    def load_draws(subject: str, name: str) -> tuple[SimulationConfig, dict[str, Array], dict[str, Array]]:
        fit = study[subject, name]
        starts = {
            path_name: np.clip(
                fit.posterior.get_latent_path(path_name)[:, 0].astype(float), *path.space.bounds
            )
            for path_name, path in fit.bound.latent_paths.items()
        }
        subject_design = _build_subject_design(fit, [study[subject, other] for other in names], trial_count)
        return SimulationConfig(subject_design, fit.provenance.time_scale), fit.posterior.statics, starts

    def get_base_config(name: str, number: int) -> SimulationConfig:
        config, statics, starts = load_draws(subjects[(number - 1) % len(subjects)], name)
        fraction = derive_rng(seed, "draw", name, str(number)).random()
        return replace(
            config,
            design=designs[(number - 1) % len(designs)] if designs else config.design,
            statics=_select_draw(statics, fraction),
            starts=_select_draw(starts, fraction),
        )

    fingerprint = {
        "design": compute_json_digest([trial_count, *map(compute_trials_digest, designs)]),
        "fits": compute_json_digest(
            [study.records[subject, name].fingerprint for subject in subjects for name in names]
        ),
    }
    return DatasetSource(named_models, get_base_config, max(len(subjects), len(designs)), fingerprint)


def _select_draw(draws: Mapping[str, Array], fraction: float) -> dict[str, float]:
    """Return the joint draw whose index is `fraction` of the number of draws."""
    return {name: float(values[int(fraction * len(values))]) for name, values in draws.items()}


def _read_designs(models: dict[str, Model], design: Any, trial_count: int | None, seed: int) -> list[Trials]:
    """Return each subject's design with only the columns that `models` use, as it is sent to workers."""
    designs = resolve_designs(list(models.values()), design, trial_count, derive_rng(seed, "design"))
    used_columns = set().union(*(find_used_columns(model, designs) for model in models.values()))
    return [select_columns(subject_design, used_columns) for subject_design in designs]


def _resolve_study_and_models(fits: Any, models: ModelSpecs | None) -> tuple[Study, list[str]]:
    """A plain name selects a fitted model. A Model or "file.py:name" also supplies its code."""
    study = fits if isinstance(fits, Study) else load(fits)
    if models is None:
        return study, study.models
    specs: Any = [models] if isinstance(models, str) else models
    names = []
    if isinstance(specs, list | tuple):
        names = [
            spec for spec in specs if isinstance(spec, str) and (spec in study.models or ":" not in spec)
        ]
        specs = [spec for spec in specs if spec not in names]
    supplied = resolve_models(specs) if specs or not names else {}
    if unknown := [name for name in (*names, *supplied) if name not in study.models]:
        raise InputError(
            f"There are no fits of {unknown[0]!r} to simulate from. "
            f"Choose from {format_values(study.models)}."
        )
    if supplied:
        study = Study(study.folder, study.manifest, study.records, supplied, directory_owner=study)
    return study, [name for name in study.models if name in names or name in supplied]


def _build_subject_design(fit: Fit, subject_fits: list[Fit], trial_count: int | None) -> Trials:
    """Trials that `fit` did not score stay unscored, so a simulation is no more informative than the data."""
    trials = add_columns(fit.summary.trials, [other.summary.trials.table for other in subject_fits])
    design = convert_to_design(trials, trial_count)
    scored = get_likelihood_mask(trials) | find_censored_trials(trials)
    return replace(design, frame=design.frame.assign(scored=np.resize(scored, len(design))))
