"""The hierarchical fit of one model of a study, whose refits run on workers and are saved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner
from trialwise.hierarchical.coordinates import CoordinateSpace
from trialwise.hierarchical.pooling import PoolingOptions, fit_hierarchical_model
from trialwise.hierarchical.refitting import RefitRequest, refit_subject
from trialwise.hierarchical.specification import HierarchicalModel, HierarchicalPosterior
from trialwise.hierarchical.subject_sample import LikelihoodBatch, SubjectSample
from trialwise.seeding import derive_rng
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import get_pooled_fit_path
from trialwise.study.study import Study
from trialwise.workflows.planning import FitPlan
from trialwise.workflows.subject_fit import SubjectFitJob, encode_fit_result

# A pooled fit takes these from the single fit, since subjects' evidence is summed as independent.
_UNPOOLED_ATTRIBUTES = ("log_evidence", "error", "flags", "free_energy", "cues")


def fit_pooled_model(
    model: HierarchicalModel,
    model_name: str,
    plan: FitPlan,
    study: Study,
    store: ResultStore,
    runner: TaskRunner,
    *,
    durable: bool,
) -> HierarchicalPosterior:
    """Infer the population of `model_name` from the single fits in `study`, and save the pooled fits.

    Parameters
    ----------
    model : HierarchicalModel
    model_name : str
    plan : FitPlan
    study : Study
    store : ResultStore
        Receives each subject's pooled fit.
    runner : TaskRunner
        Runs the refits.
    durable : bool
        Whether the files are flushed to disk.

    Returns
    -------
    HierarchicalPosterior
    """
    subjects, spaces, unpooled = [], [], []
    for subject in model.subjects:
        posterior = study[subject, model_name].posterior
        spaces.append(model.space.select_parameters(list(posterior.sample.values)))
        batch = LikelihoodBatch.from_posterior(posterior, spaces[-1])
        subjects.append(SubjectSample(model.space.find_indices(spaces[-1].names), batch))
        unpooled.append({name: getattr(posterior, name) for name in _UNPOOLED_ATTRIBUTES})
    round_indices = count()

    def refit(requests: list[RefitRequest]) -> Iterator[tuple[int, LikelihoodBatch]]:
        by_key = {(model.subjects[request.index], model_name): request for request in requests}
        refits = (
            _PooledRefit(job, request, spaces[request.index], unpooled[request.index])
            for job in plan.iterate_jobs(by_key, f"pooling round {next(round_indices)}")
            for request in [by_key[job.subject, model_name]]
        )
        for task, result in runner.map(_run_pooled_refit, refits, len(requests), f"Pooling {model_name}"):
            subject = task.job.subject
            if isinstance(result, TaskFailure):
                raise result.to_exception(
                    f"The single fits are saved, but pooling failed for subject {subject}"
                )
            batch, contents = result
            if contents is not None:
                path = get_pooled_fit_path(store.directory, subject, model_name)
                store.write_bytes(path, contents, durable=durable)
            yield task.request.index, batch

    rng = derive_rng(plan.settings.seed, "population", model_name)
    options = PoolingOptions(accuracy=plan.settings.options.accuracy)
    return fit_hierarchical_model(model, subjects, refit, rng, options, pooled_fits=True)


@dataclass(frozen=True)
class _PooledRefit:
    job: SubjectFitJob
    request: RefitRequest
    space: CoordinateSpace
    unpooled_attributes: dict


def _run_pooled_refit(refit: _PooledRefit) -> tuple[LikelihoodBatch, bytes | None]:
    """Return the draws of the static parameters, and the file's contents if this is a pooled fit."""
    task = refit.job.task
    bound = task.bind_model()
    posterior = refit_subject(bound, refit.space, refit.request, task.engine, task.options, task.rng)
    batch = LikelihoodBatch.from_posterior(posterior, refit.space)
    if not refit.request.is_pooled_fit:
        return batch, None
    return batch, encode_fit_result(refit.job, bound, replace(posterior, **refit.unpooled_attributes))[1]
