"""One fit of a study, as a worker runs it: inference, flags, and the contents of the fit's file."""

import math
from dataclasses import dataclass
from typing import Any

from trialwise.analysis.design_flags import find_design_flags
from trialwise.analysis.misfit_flags import find_misfit_flags
from trialwise.errors import FitError
from trialwise.fitting.settings import FitSettings
from trialwise.fitting.task import FitTask
from trialwise.models.binding import BoundModel
from trialwise.models.serialization import serialize_model
from trialwise.models.shared_design import serialize_design_state
from trialwise.results.flags import Flag
from trialwise.results.posterior import Posterior
from trialwise.results.record import FitRecord, Provenance
from trialwise.seeding import derive_rng
from trialwise.storage import fit_file


@dataclass(frozen=True)
class SubjectFitJob:
    """A `FitTask`, with the metadata that is stored beside its posterior."""

    subject: str
    model_name: str
    task: FitTask
    settings: FitSettings
    serialized_model: Any
    fingerprint: dict[str, str]
    data_flags: tuple[Flag, ...] = ()


def run_subject_fit(job: SubjectFitJob) -> tuple[FitRecord, bytes]:
    """Return the fit's record, and the contents of its file."""
    return encode_fit_result(job, *job.task.run())


def encode_fit_result(job: SubjectFitJob, bound: BoundModel, posterior: Posterior) -> tuple[FitRecord, bytes]:
    """Return the record of `posterior`, and the contents of its file."""
    probability = posterior.model_probability
    if math.isinf(posterior.log_evidence):
        raise FitError("The model gives these trials no probability. Widen its priors, or allow lapses.")
    misfit_flags = find_misfit_flags(
        bound, posterior, derive_rng(job.settings.seed, job.subject, job.model_name, "misfit")
    )
    record = FitRecord(
        job.subject,
        job.model_name,
        job.fingerprint,
        posterior.engine,
        float(posterior.log_evidence),
        float(posterior.error),
        float(posterior.log_probability),
        bound.likelihood.comparability_key,
        (*job.data_flags, *posterior.flags, *find_design_flags(bound), *misfit_flags),
        tuple(dict.fromkeys(job.task.trials["file"])) if "file" in job.task.trials else (),
        posterior.free_energy,
        tuple(posterior.cues),
        probability.member_log_probabilities if probability else (),
        tuple(map(str, job.task.trials.table)),
        reference_points=bound.reference_points,
    )
    settings = job.settings
    provenance = Provenance(
        job.serialized_model,
        serialize_model(vars(job.task.options)),
        bound.time_scale,
        settings.seed,
        job.fingerprint["version"],
        settings.time_scale is not None and not settings.is_time_scale_pooled,
        design_state=serialize_design_state(bound.model.design_state),
    )
    return record, fit_file.encode_fit(record, provenance, bound, posterior)
