"""Trials in a permuted order, for the permutation test of change."""

from dataclasses import dataclass, replace

from trialwise.arrays import Array
from trialwise.data.trials import Trials


@dataclass(frozen=True, eq=False, kw_only=True)
class PermutedTrials(Trials):
    """One subject's trials, where trial k is trial `source_indices[k]` of `source`.

    A term that reads the trial history (a lag or a learner) computes it from `source`, so that each trial
    keeps the history that it really had.
    """

    source: Trials
    source_indices: Array

    def take(self, indices: Array) -> Trials:
        subset = super().take(indices)
        assert isinstance(subset, PermutedTrials)
        return replace(subset, source_indices=self.source_indices[indices])
