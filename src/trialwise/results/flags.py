"""Diagnostic flags, and the remedy for each kind."""

from dataclasses import dataclass

REMEDIES = {
    "on-bound": "Widen the path's bounds, or use the default models, whose drift may fall below 0.",
    "prior-conflict": "Widen that prior, and see whether the ranking of the models survives.",
    "weak-path": "Do not interpret this path; collect more trials or make the parameter constant.",
    "surplus-states": "Do not interpret those states. Compare the evidence with that of fewer states.",
    "inaccurate": "Ask for a smaller accuracy, or treat differences within twice the error as ties.",
    "inseparable": "Interpret only their combination, or fix one of them.",
    "confounded": "Practice or fatigue would look the same as this regressor. Add a path or a trend "
    "and see whether its effect survives, or compare subjects who had it in opposite orders.",
    "ignored-condition": 'Add it, as in --formula "drift ~ C(column)", or a path may merely follow it.',
    "unfamiliar": "The network extrapolates here. Confirm with an exact engine, or train on wider priors.",
    "undertrained": "Run the same `trialwise train` with more --minutes, or use an exact engine.",
    "disagreement": "Do not rely on this model probability. Confirm with an exact engine, or train longer.",
    "many-lapses": "Look at the flagged trials. A long run of guesses is a state of its own, not a lapse.",
    "misfit": "The model does not describe these data. See where it misses, with check_conditions() and "
    "check_quantile_probability(), before you interpret its parameters.",
    "fast-guesses": "They force non-decision time below them. Allow lapses, as the default models do, or "
    "leave those trials unscored with --ignore.",
    "one-response": "Check the coding of the responses. If it is right, do not interpret those parameters.",
    "separable": "The size of the coefficients rests on their priors, and so does the evidence. Check that "
    "no regressor is computed from the choice. If none is, interpret only signs and ratios.",
    "short-sessions": "Lags and states begin afresh in each session, so those say nothing of change. Check "
    "that --session names the sessions and not the trials.",
    "sorted-rows": "This model ignores the order, but checks over trials are meaningless. Put the rows in "
    "running order, or name a counter with --trial.",
    "row-order": "If the rows are not in running order, reorder them or name a counter with --trial. Until "
    "then, paths and the test of change may only reflect the sorting.",
    "duplicate-data": "Leave out the copy, or the group comparison counts one person twice.",
    "scored-timeouts": "If that time is the limit, give it as --deadline, and those trials count as missed.",
    "extra-rows": "If those rows are not trials of the task, leave them out with --where.",
    "similar-labels": "If the labels mean the same, spell them alike in the data.",
}


@dataclass(frozen=True)
class Flag:
    """A warning about one fit.

    Attributes
    ----------
    name : str
        The kind of flag: a key of REMEDIES.
    about : str
        The parameter or column concerned, or "".
    detail : str
        The observation that raised the flag, with its values.
    """

    name: str
    about: str
    detail: str

    @property
    def remedy(self) -> str:
        """The recommended action."""
        return REMEDIES[self.name]

    def __str__(self) -> str:
        return f"{self.name}:{self.about}" if self.about else self.name
