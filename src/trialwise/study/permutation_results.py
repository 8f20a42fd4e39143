"""The stored permutation tests of change, which change.csv lists."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from trialwise.analysis.permutation_test import run_permutation_test
from trialwise.analysis.trial_permutation import find_strata
from trialwise.execution.log_records import label_log_records
from trialwise.execution.workers import TaskRunner
from trialwise.seeding import compute_json_digest
from trialwise.storage.study_directory import FitKey
from trialwise.study.derived_results import DerivedResult, DerivedResults, RefitTask
from trialwise.study.stored_fit import StoredFit

# Stored with each test of change. Results without it come from release 0.1.0, which permuted single trials.
CHANGE_METHOD_VERSION = 2
_RESULT_DTYPES = {"log_bayes_factor": float, "changed": "boolean", "error": float, "shuffles": "Int64"}


class PermutationTestResults(DerivedResults):
    """The test of change, for each subject's most probable model that can change over time.

    Only a worker can determine whether a model can change, so a stored result with 0 shuffles defers the test
    to the next model. If no model can change, the most probable one is listed.

    Parameters
    ----------
    iterate_rankings : callable
        Returns a new iterator over each subject's fits, by decreasing model probability.
    """

    def __init__(self, iterate_rankings: Callable[[], Iterator[Sequence[StoredFit]]]) -> None:
        super().__init__(
            lambda: map(self._select_fit, iterate_rankings()),
            subdirectory="change",
            stream="shuffle",
            description="shuffled control",
        )
        self._accepts_legacy_method = True
        self._strata: dict[FitKey, list[int]] = {}

    def compute_missing_results(self, runner: TaskRunner, *, only_exact: bool = False) -> None:
        """Run the missing and legacy tests. `only_exact` skips neural fits, which need an exact fit first."""
        self._accepts_legacy_method = False
        attempted: set[FitKey] = set()

        def claim_fit(fit: StoredFit) -> bool:
            if (fit.subject, fit.name) in attempted or (only_exact and not fit.record.has_evidence):
                return False
            attempted.add((fit.subject, fit.name))
            return True

        # Each round may defer a subject's test to their next model.
        previous_count = -1
        while len(attempted) > previous_count:
            previous_count = len(attempted)
            self._run_tasks(_run_permutation_task, runner, "Shuffling", claim_fit)

    def has_legacy_results(self) -> bool:
        """Return whether any result comes from the test of release 0.1.0."""
        return any(result is not None and "method" not in result for _, result in self.iterate_results())

    def build_table(self) -> pd.DataFrame:
        """Return the rows of change.csv. A missing result leaves its row's values missing."""
        rows = [
            {"subject": fit.subject, "model": fit.name, **(result or {})}
            for fit, result in self.iterate_results()
        ]
        return pd.DataFrame(rows, columns=["subject", "model", *_RESULT_DTYPES]).astype(_RESULT_DTYPES)

    def _select_fit(self, ranking: Sequence[StoredFit]) -> StoredFit:
        strata = None
        for fit in ranking:
            # The best model's blocked conditions must not count as change in a model that lacks them.
            if strata:
                self._strata[fit.subject, fit.name] = strata
            result = self._load_result(fit)
            if result is None or result["shuffles"] or "method" not in result:
                return fit
            if fit is ranking[0]:
                strata = result.get("strata")
        return ranking[0]

    def _get_subdirectory(self, fit: StoredFit) -> str:
        strata = self._strata.get((fit.subject, fit.name))
        return f"{self._subdirectory}-{compute_json_digest(strata)}" if strata else self._subdirectory

    def _load_result(self, fit: StoredFit) -> DerivedResult | None:
        result = super()._load_result(fit)
        is_current = result is not None and result.get("method") == CHANGE_METHOD_VERSION
        return result if is_current or self._accepts_legacy_method else None

    def _build_task(self, fit: StoredFit) -> RefitTask:
        return replace(super()._build_task(fit), strata=self._strata.get((fit.subject, fit.name)))


def _run_permutation_task(task: RefitTask) -> DerivedResult:
    fit_task = task.fit_task
    bound = fit_task.bind_model()
    strata = None if task.strata is None else np.array(task.strata)
    with label_log_records(fit_task.label):
        outcome = run_permutation_test(
            bound, task.record.log_evidence, task.record.error, fit_task.engine.name, fit_task.rng, strata
        )
    result = asdict(outcome) | {"method": CHANGE_METHOD_VERSION}
    if not outcome.shuffles and (model_strata := find_strata(bound)).any():
        result["strata"] = model_strata.tolist()
    return result
