"""The study-wide coding of covariates that a model is bound with."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trialwise.data.trials import Trials
from trialwise.errors import InputError

DESIGN_VERSION = 3


@dataclass(frozen=True, eq=False)
class DesignState:
    """The coding of covariates that a model is bound with. Each fit stores it.

    Attributes
    ----------
    version
        1 for fits and networks stored by release 0.1.0, whose draws belong to independent priors on treatment
        contrasts and to covariates shifted to their value nearest to 0. Up to 2, a `fill` of another type
        than its lagged column is one more level of a factor.
    shared
        Under pooling: each term's levels, centres, scales and knots, computed from all subjects.
    subjects
        The subjects from whom missing entries of `shared` are computed. It is empty once they have been.
    is_single_subject
        Whether `shared` carries one unpooled fit's coding over to a new design.
    """

    version: int = DESIGN_VERSION
    shared: dict[str, Any] = field(default_factory=dict)
    subjects: Sequence[Trials] = ()
    is_single_subject: bool = False

    @property
    def is_pooled(self) -> bool:
        """Whether the coding is that of a pooled study."""
        return bool(self.shared) and not self.is_single_subject

    @property
    def is_legacy(self) -> bool:
        """Whether the coding is that of release 0.1.0."""
        return self.version == 1

    @property
    def coerces_fills(self) -> bool:
        """Whether a lagged column and its `fill` are converted to one type."""
        return self.version >= 3

    def get_shared[T](
        self, key: str, trials: Trials, read: Callable[[Trials], T], combine: Callable[[list[T]], Any]
    ) -> Any:
        """Return the study-wide state of the term `key`, or None if `trials` alone determine its coding.

        The state is `combine` of each subject's `read`. Subjects for whom `read` fails raise when they
        are bound, so they do not contribute.
        """
        if "held_out" in trials:  # the study-wide state depends on the trials that a forecast holds out
            return None
        if self.subjects and key not in self.shared:
            inputs = []
            for subject_trials in self.subjects:
                with suppress(InputError):
                    inputs.append(read(subject_trials))
            self.shared[key] = combine(inputs)
        return self.shared.get(key)
