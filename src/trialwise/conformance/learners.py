"""The contract of a learner."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Arrays
from trialwise.conformance.assertions import (
    ConformanceChecks,
    are_all_close,
    are_close,
    assert_contract,
    check_parameter_ranges,
    sample_typical_values,
)
from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.learners.base import Learner
from trialwise.dynamics.learners.binding import BoundLearner
from trialwise.models.binding import compute_median_rt
from trialwise.priors import Normal

BATCH_SIZE = 4
MAX_STEPWISE_TRIALS = 200
CAUSALITY_TRIAL_COUNT = 12
MISSED_TRIAL_STRIDE = 5


def build_learner_checks(learner: Learner, trials: Trials) -> ConformanceChecks:
    """Return the checks that apply to `learner`, by name."""
    case = _LearnerTestCase(learner, trials)
    checks: ConformanceChecks = {
        "ranges": lambda _: check_parameter_ranges(learner.settings(trials)),
        "outputs": case.check_outputs,
        "batches": case.check_batch_independence,
        "one trial at a time": case.check_stepwise_consistency,
    }
    if learner.responsive:
        checks |= {"no foresight": case.check_causality, "missed trials": case.check_missed_trials}
    return checks


@dataclass(frozen=True)
class _LearnerTestCase:
    learner: Learner
    trials: Trials

    @cached_property
    def bound(self) -> BoundLearner:
        return self.learner.get_or_declare_binding(
            BindingContext(self.trials, compute_median_rt(self.trials), "", Parameter(Normal()))
        )

    def _sample_settings(self, rng: np.random.Generator) -> Arrays:
        return sample_typical_values(self.learner.settings(self.trials), (BATCH_SIZE, 1), rng)

    def _run_learner(self, settings: Arrays, feedback: Arrays | None = None) -> Arrays:
        return self.bound.advance_states(
            None, 0, len(self.trials), settings, self.bound.reported_outputs, feedback
        )[1]

    def _copy_feedback(self) -> dict[str, np.ndarray]:
        assert self.bound.feedback is not None
        return {
            name: row.copy()
            for name, row in self.bound.feedback.get_recorded_feedback(0, len(self.trials)).items()
        }

    def check_outputs(self, rng: np.random.Generator) -> None:
        settings = self._sample_settings(rng)
        original_settings = {name: value.copy() for name, value in settings.items()}
        outputs = self._run_learner(settings)
        assert_contract(are_all_close(settings, original_settings), "The learner mutates `settings`.")
        assert_contract(
            are_all_close(outputs, self._run_learner(settings)), "Two runs on the same trials differ."
        )
        is_answered = self.trials["scored"] & ~self.trials["missed"]
        is_diverged = np.logical_and.reduce([np.isnan(values) for values in outputs.values()])
        is_required = is_answered & ~(is_diverged & self.learner.can_diverge)
        assert_contract(is_required[:, is_answered].all(axis=1).any(), "All sampled settings diverge.")
        for name in self.bound.outputs:
            assert_contract(
                np.isfinite(outputs[name][is_required]).all(), f"{name} is not finite on every trial."
            )

    def check_batch_independence(self, rng: np.random.Generator) -> None:
        settings = self._sample_settings(rng)
        batch_outputs = self._run_learner(settings)
        row_outputs = self._run_learner({name: values[-1:] for name, values in settings.items()})
        assert_contract(
            are_all_close({name: values[-1:] for name, values in batch_outputs.items()}, row_outputs),
            "One row's outputs depend on the rest of the batch.",
        )

    def check_stepwise_consistency(self, rng: np.random.Generator) -> None:
        settings = self._sample_settings(rng)
        states = None
        expected = self._run_learner(settings)
        for t in range(min(len(self.trials), MAX_STEPWISE_TRIALS)):
            states, outputs = self.bound.advance_states(
                states, t, t + 1, settings, self.bound.reported_outputs
            )
            assert_contract(
                are_all_close(outputs, {name: values[:, t : t + 1] for name, values in expected.items()}),
                "Outputs differ if trials are processed singly. Keep all history in `state`.",
            )

    def check_causality(self, rng: np.random.Generator) -> None:
        settings = self._sample_settings(rng)
        recorded = self._run_learner(settings)
        for t in rng.integers(len(self.trials), size=CAUSALITY_TRIAL_COUNT):
            feedback = self._copy_feedback()
            source_indices = rng.integers(len(self.trials), size=len(self.trials) - t)
            for values in feedback.values():
                values[:, t:] = values[:, source_indices]
            perturbed = self._run_learner(settings, feedback)
            for name in self.bound.outputs:
                assert_contract(
                    are_close(perturbed[name][:, : t + 1], recorded[name][:, : t + 1]),
                    f"{name} depends on the trial's own response or reward. List it in `hindsight`.",
                )

    def check_missed_trials(self, rng: np.random.Generator) -> None:
        settings = self._sample_settings(rng)
        feedback = self._copy_feedback()
        recorded = self._run_learner(settings)
        for values in feedback.values():
            values[:, 1::MISSED_TRIAL_STRIDE] = np.nan
        outputs = self._run_learner(settings, feedback)
        for name in self.bound.outputs:
            assert_contract(
                (np.isfinite(outputs[name]) | ~np.isfinite(recorded[name])).all(),
                f"{name} is not finite after a trial with no response or reward, where both are NaN.",
            )
