"""Missed trials with no stated deadline: each is a timeout or a random omission.

A trial is omitted with the probability `omission`, whatever its parameters. Otherwise it is missed if its
time exceeds the response limit, which the slowest response estimates.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from trialwise.arrays import Array, Arrays
from trialwise.data.time_limits import find_scorable_timeouts, find_withheld_responses
from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.static_parameters import CUE_COLUMN
from trialwise.priors import Beta, Prior

# A column of `Trials.frame`: the limit in seconds, or NaN where a missed trial cannot be scored.
LIMIT_COLUMN = "response_limit"
# The mass near 0 avoids bias when all misses are timeouts, and the tail covers any rate.
OMISSION_PRIOR = Beta(0.5, 4)


@dataclass(frozen=True, eq=False)
class Omissions:
    """The static parameters that are omission rates, and each trial's `index` into their `names`."""

    names: tuple[str, ...]
    index: Array

    def select_trials(self, trials: Array | slice) -> Omissions:
        """Return the omissions of the trials at these indices."""
        return Omissions(self.names, self.index[trials])

    def get_rates(self, statics: Arrays) -> Array:
        """Return the omission rates, as an array that broadcasts to (batch, trial)."""
        if len(self.names) == 1:
            return statics[self.names[0]][:, None]
        return np.column_stack([statics[name] for name in self.names])[:, self.index]


def has_omissions(trials: Trials) -> bool:
    """Return whether missed trials may be omissions.

    In a go/no-go task the inferred limit is the deadline, and under truncation it ends the range instead.
    """
    return LIMIT_COLUMN in trials and not (trials.coding.go_nogo or trials.coding.truncation)


def find_censored_trials(trials: Trials) -> Array:
    """Return a mask of the missed trials and withheld responses that a timed model scores."""
    has_limit = np.isfinite(trials[LIMIT_COLUMN]) if has_omissions(trials) else find_scorable_timeouts(trials)
    return trials["scored"] & ((trials["missed"] & has_limit) | find_withheld_responses(trials))


def declare_omissions(scope: BindingContext) -> Omissions:
    """Declare the omission rate. If every other unknown belongs to one cue, each cue has a rate too."""
    trials = scope.trials
    scopes = [scope.for_owner("omission")]
    index = np.zeros(len(trials), np.intp)
    unknowns = [
        scope.static_parameters[name] for name, value in scope.statics.items() if isinstance(value, Prior)
    ]
    if (
        unknowns
        and not scope.latent_paths
        and CUE_COLUMN in trials
        and all(record.cue for record in unknowns)
    ):
        index, cues = pd.factorize(trials.frame[CUE_COLUMN])
        scopes = [scopes[0].for_level(CUE_COLUMN, str(cue)) for cue in cues]
    names = []
    for rate_scope in scopes:
        if rate_scope.name in scope.statics:  # a user's observation model has a parameter of the same name
            rate_scope = replace(rate_scope, owner="missed.omission")
        names.append(rate_scope.declare_static(rate_scope.name, OMISSION_PRIOR, role="omission").name)
    return Omissions(tuple(names), index)
