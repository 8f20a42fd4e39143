"""The metadata record of a static parameter, which consumers read instead of parsing its name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trialwise.dynamics.core.parameter import Link

type Role = Literal[
    "value",
    "difference",
    "gap",
    "coefficient",
    "loading",
    "practice_rate",
    "transition",
    "lapse",
    "omission",
    "roughness",
]

CUE_COLUMN = "cue"


class Level(NamedTuple):
    """One level of a condition `column`, or one state of the hidden chain of that name."""

    column: str
    label: str


def format_name(owner: str, levels: Iterable[Level] = (), attribute: str | None = None) -> str:
    """Return the reported name, `owner[level].attribute`."""
    name = owner + "".join(f"[{level.label}]" for level in levels)
    return name if attribute is None else f"{name}.{attribute}"


@dataclass(frozen=True)
class StaticParameter:
    """What a static parameter means in its model.

    Attributes
    ----------
    name
        Its name in results.
    owner
        The observation parameter ("drift"), learner setting ("observer.volatility"), shared path or hidden
        chain that it belongs to.
    role
        "value" is a value of the owner: a constant, an offset, a baseline or an end of a practice curve.
        "difference" is such a value relative to a path, and "gap" the distance between two ordered states.
        "coefficient" belongs to a regression, "loading" multiplies a term, and "transition" is a setting of a
        transition model. "practice_rate", "lapse" and "omission" are those rates. "roughness" scales a
        smooth's penalised coefficients.
    attribute
        The name of the setting or coefficient within the owner, such as "sigma"; None for a plain constant.
    levels
        The conditions, cue or hidden state that it is specific to, outermost first.
    limits
        The minimum and maximum value that it may take.
    penalty
        For a penalised coefficient, the smooth whose roughness it shares, such as "threshold.s(trial)".
    scale
        The scale of its value: that of the link on which it is added to its owner.
    """

    name: str
    owner: str
    role: Role
    attribute: str | None
    levels: tuple[Level, ...]
    limits: tuple[float, float]
    penalty: str | None = None
    scale: Link = "identity"

    @property
    def cue(self) -> str | None:
        """The cue that the parameter is specific to, if any."""
        return next((level.label for level in self.levels if level.column == CUE_COLUMN), None)

    def is_value_of(self, name: str) -> bool:
        """Whether this is a value of the parameter `name` or of one of its levels, and no effect."""
        is_path_mean = self.role == "transition" and self.attribute == "mean"
        enclosing_names = [format_name(self.owner, self.levels[:n]) for n in range(len(self.levels) + 1)]
        return (self.role in ("value", "difference") or is_path_mean) and name in enclosing_names
