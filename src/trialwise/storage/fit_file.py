"""A fit as one netCDF file, in ArviZ's layout. docs/stored-format.md describes it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.serialization import find_user_code
from trialwise.results.posterior import Posterior, StaticSample
from trialwise.results.record import FitRecord, FitSummary, Provenance
from trialwise.storage import migrations
from trialwise.storage.checksums import verify_trailer
from trialwise.storage.diagnostics_encoding import (
    decode_cues,
    decode_diagnostics,
    decode_model_probability,
    encode_diagnostics,
)
from trialwise.storage.draw_encoding import (
    decode_draws,
    encode_draws,
    escape_variable_name,
    recompute_predictive,
)
from trialwise.storage.format_1_consistency import verify_format_1
from trialwise.storage.netcdf import Variable, encode_netcdf
from trialwise.storage.series_structure import describe_series_structure
from trialwise.storage.trial_encoding import decode_trials, encode_design, encode_trials

if TYPE_CHECKING:
    import xarray as xr

FIT_FORMAT_VERSION = 2
type FilePath = str | os.PathLike[str]

_OUTCOME_COLUMNS = ("rt", "correct", "choice")
_MOMENT_COUNT = 4  # the mean, SD, filtered mean and predicted mean, which precede the quantiles
_DENSITY_FIELDS = ("log_prior", "log_proposal", "log_likelihood")
_PARSING_ERRORS = (OSError, LookupError, ValueError, TypeError, RuntimeError, AttributeError, MemoryError)

# In nats. Engines may compute a trial's likelihood in single precision.
_PREDICTIVE_ATOL = 1e-3


def encode_fit(record: FitRecord, provenance: Provenance, bound: BoundModel, posterior: Posterior) -> bytes:
    """Return the contents of a fit's file, checksum included.

    Parameters
    ----------
    record, provenance
        Stored as JSON attributes.
    bound
        The model and trials that were fitted.
    posterior
        The engine's result.
    """
    trials = bound.trials
    sample = posterior.sample
    rebuildable = not find_user_code(provenance.model, list(map(str, build_covariate_table(trials))))
    draw_names, draw_groups = encode_draws(bound, posterior, rebuildable)
    trials_description, trial_groups = encode_trials(trials)
    design = encode_design(bound.design, len(trials))
    observed = {name: trials[name] for name in _OUTCOME_COLUMNS if name in trials}
    outcomes = bound.model.observation.outcomes(trials)
    observed |= {name: values for name, values in outcomes.items() if name != "response" or not observed}
    estimates = [
        [series.mean, series.sd, series.filtered, series.predicted, *series.quantiles]
        for series in posterior.trajectories.values()
    ]
    shape = (len(estimates), _MOMENT_COUNT + len(posterior.levels), len(trials))
    columns = [*sample.values.values(), *(getattr(sample, name) for name in _DENSITY_FIELDS)]
    predictive = sample.predictive
    if rebuildable and _can_recompute_predictive(bound, sample):
        predictive = predictive[:0]
    groups = {
        **draw_groups,
        "observed_data": {
            escape_variable_name(name): Variable(("trial",), values) for name, values in observed.items()
        },
        **trial_groups,
        "design": design,
        "trialwise": {
            "estimates": Variable(
                ("series", "statistic", "trial"), np.reshape(estimates, shape), compressible=True
            ),
            "weighted_draws": Variable(("column", "sample"), np.array(columns)),
            "predictive": Variable(("kept", "predicted_trial"), predictive.astype(np.float32)),
        },
    }
    parameters = {
        name: np.hstack(sample.summarize_parameter(name, posterior.levels)).tolist() for name in sample.values
    }
    contents = {
        "levels": posterior.levels,
        "parameters": parameters,
        "scales": get_static_scales(bound),
        "series": list(posterior.trajectories),
        "observed": list(bound.parameters),
        "predictive_draws": len(sample.predictive),
        "diagnostics": encode_diagnostics(posterior),
        "design": dict(zip(bound.design, design, strict=True)),
        **draw_names,
        **describe_series_structure(bound),
    }
    attributes = {
        "trialwise_format": FIT_FORMAT_VERSION,
        "record": record.to_json(),
        "provenance": json.dumps(asdict(provenance)),
        "contents": json.dumps(contents, default=lambda value: value.tolist()),
        "reading": json.dumps(trials_description, default=str),
    }
    return encode_netcdf(attributes, {name: variables for name, variables in groups.items() if variables})


def get_static_scales(bound: BoundModel) -> dict[str, str]:
    """Return the value of `FitSummary.scales`."""
    return {name: bound.static_parameters[name].scale for name in bound.priors}


def _can_recompute_predictive(bound: BoundModel, sample: StaticSample) -> bool:
    """Without paths, per-trial likelihoods would be most of the file, and take milliseconds to recompute."""
    if bound.latent_paths or not len(sample.predictive):
        return False
    return np.allclose(
        recompute_predictive(bound, sample.values, 1), sample.predictive[:1], atol=_PREDICTIVE_ATOL
    )


class CorruptFitError(InputError):
    """A fit file is corrupt, or the file is not a fit."""


class FitFile:
    """An open, verified fit of any supported format. `open_fit` makes one."""

    def __init__(self, file: h5py.File, version: int) -> None:
        self._file = file
        self._version = version

    def _parse_attribute(self, name: str) -> Any:
        return json.loads(self._file.attrs[name])

    def read_record(self) -> FitRecord:
        """Return the evidence, flags and fingerprint."""
        return FitRecord.from_json(self._file.attrs["record"])

    def read_provenance(self) -> Provenance:
        """Return the serialized model and the settings of the fit."""
        if self._version == 1:
            return migrations.read_format_1_provenance(self._file)
        return Provenance(**self._parse_attribute("provenance"))

    def read_summary(self) -> FitSummary:
        """Return the trials and the posterior summaries, without any draws."""
        contents = self._parse_attribute("contents")
        if self._version == 1:
            trials = migrations.read_format_1_trials(self._file)
            contents |= migrations.infer_format_1_series_structure(contents["series"], contents["observed"])
        else:
            trials = decode_trials(self._parse_attribute("reading"), self._file)
        return FitSummary(
            self.read_record(),
            tuple(contents["levels"]),
            contents["parameters"],
            tuple(contents["series"]),
            tuple(contents["observed"]),
            self._file["trialwise/estimates"][()],
            trials,
            decode_diagnostics(contents["diagnostics"]),
            decode_cues(contents["diagnostics"], contents["parameters"]),
            contents["component_series"],
            contents["learner_series"],
            contents.get("coefficient_series", []),
            contents.get("state_series", {}),
            contents.get("scales", {}),
        )

    def read_design(self) -> dict[str, Array]:
        """Return the design arrays, by name."""
        if self._version == 1:
            return migrations.read_format_1_design(self._file)
        names = self._parse_attribute("contents")["design"]
        return {name: self._file["design"][stored_name][()] for name, stored_name in names.items()}

    def read_paths(self, get_bound: Callable[[], BoundModel]) -> Arrays:
        """Return each path as (draw, trial), or (draw, 1) if constant. See `read_posterior`."""
        return decode_draws(self._file, self._parse_attribute("contents"), get_bound)[1]

    def read_posterior(self, summary: FitSummary, get_bound: Callable[[], BoundModel]) -> Posterior:
        """Return the posterior. `get_bound` is called only to recompute paths or per-trial likelihoods."""
        contents = self._parse_attribute("contents")
        statics, paths, axes = decode_draws(self._file, contents, get_bound)
        *values, log_prior, log_proposal, log_likelihood = self._file["trialwise/weighted_draws"][()]
        predictive = self._file["trialwise/predictive"][()].astype(float)
        record = summary.record
        weighted = dict(zip(summary.parameters, values, strict=True))
        if len(predictive) < contents["predictive_draws"]:
            predictive = recompute_predictive(get_bound(), weighted, contents["predictive_draws"])
        return Posterior(
            record.engine,
            record.log_evidence,
            record.error,
            StaticSample(weighted, log_prior, log_proposal, log_likelihood, predictive),
            statics,
            paths,
            axes,
            summary.levels,
            summary.trajectories,
            record.flags,
            summary.diagnostics,
            decode_model_probability(contents["diagnostics"]),
            record.free_energy,
            summary.cues,
        )


@contextmanager
def open_fit(path: FilePath, fingerprint: Mapping[str, str] | None = None) -> Iterator[FitFile]:
    """Open and verify the fit at `path`.

    Raises
    ------
    CorruptFitError
        If the file is corrupt.
    InputError
        If it is unreadable, has a later format, or does not have the expected `fingerprint`.
    """
    # netCDF-4 is HDF5, and h5py reads single entries far faster than xarray opens a tree. A Python file
    # takes no HDF5 lock, which would conflict with a viewer's or fail on a network disk.
    try:
        raw = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    has_checksum = False
    try:
        with raw:
            # HDF5 may crash on corrupt metadata, so the checksum comes first.
            has_checksum = verify_trailer(raw)
            with h5py.File(raw, "r") as file:
                version = int(np.ravel(file.attrs["trialwise_format"])[0])
                if version > FIT_FORMAT_VERSION:
                    raise InputError(
                        f"{path} is stored in format {version}, and this version of trialwise reads formats "
                        f"up to {FIT_FORMAT_VERSION}. Load it with the version that wrote it."
                    )
                if version == 1:
                    verify_format_1(file, raw)
                elif not has_checksum:
                    raise ValueError("The checksum is missing.")
                fit = FitFile(file, version)
                if fingerprint is not None and fit.read_record().fingerprint != fingerprint:
                    raise InputError(f"A later run has replaced {path}. Load the study again.")
                yield fit
    except _PARSING_ERRORS as error:
        if has_checksum or isinstance(error, InputError):
            raise
        raise CorruptFitError(
            f"{path} is damaged, or is not a fit. Run the same fit again to replace it."
        ) from error


def read_record(path: FilePath) -> FitRecord:
    """Verify the fit at `path`, and return its record."""
    with open_fit(path) as file:
        return file.read_record()


def read_arviz_groups(path: FilePath) -> dict[str, xr.Dataset]:
    """Return the groups that ArviZ defines, from a file that `open_fit` has verified."""
    import xarray as xr

    with open(path, "rb") as raw, xr.open_datatree(raw, engine="h5netcdf") as tree:
        return {name: tree[name].to_dataset().load() for name in ("posterior", "observed_data")}
