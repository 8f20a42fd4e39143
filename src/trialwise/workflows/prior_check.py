"""`check_prior`: what a model's priors predict, before anything is fitted."""

from typing import Any

from trialwise._arguments import validate_integer, validate_time_scale
from trialwise.analysis.conditions import GroupingColumns
from trialwise.analysis.predictive import Replicates
from trialwise.data.read import read
from trialwise.data.trials import Trials
from trialwise.models.binding import bind_model
from trialwise.models.model import Model
from trialwise.models.resolution import resolve_models
from trialwise.seeding import derive_rng
from trialwise.study.check_result import Check, aggregate_check_results
from trialwise.study.checks import DEFAULT_CHECK_DRAWS

_MAX_DRAWS = 100_000


def check_prior(
    trials: Trials | Any,
    model: Model | str,
    by: GroupingColumns = None,
    *,
    as_published: bool = False,
    time_scale: float | None = None,
    draws: int = DEFAULT_CHECK_DRAWS,
    seed: int = 0,
) -> Check:
    """Compare response time quantiles and accuracy in the data with simulations from the priors.

    Parameters
    ----------
    trials : Trials, path or DataFrame
        As for `fit`.
    model : Model or str
        A model, a preset's name or "file.py:name".
    by : str or sequence of str, optional
        The columns that define the conditions.
    as_published, time_scale, seed
        As for `fit`.
    draws : int
        The number of simulated data sets for each subject.

    Returns
    -------
    Check
    """
    ((name, resolved_model),) = resolve_models([model], as_published).items()
    draws = validate_integer("draws", draws, 10, _MAX_DRAWS)
    seed = validate_integer("seed", seed, 0, 2**64)

    def simulate_replicates(subject: str, subject_trials: Trials) -> Replicates:
        bound = bind_model(resolved_model, subject_trials, validate_time_scale(time_scale))
        return Replicates.from_model(bound, None, draws, derive_rng(seed, subject, name, "simulation"))

    subjects = (trials if isinstance(trials, Trials) else read(trials)).by_subject()
    results = (
        (subject, name, simulate_replicates(subject, subject_trials).compute_condition_statistics(by))
        for subject, subject_trials in subjects
    )
    return aggregate_check_results("conditions", results, prior=True)
