"""The metadata of design columns: the per-trial arrays that terms compute from the data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SourceColumn:
    """A column of the covariate table, read `lag` trials before the current trial."""

    name: str
    lag: int = 0


@dataclass(frozen=True)
class FactorCoding:
    """The coding of one categorical factor.

    Attributes
    ----------
    name
        The factor as coefficients' names show it, such as "difficulty".
    levels
        The labels of its levels, in coding order.
    reference
        The level that the others are compared with. None if each level has its own value, or if the
        contrasts single out no level.
    """

    name: str
    levels: tuple[str, ...]
    reference: str | None = None


@dataclass(frozen=True)
class DesignColumn:
    """What one array of `BoundModel.design` was computed from.

    Attributes
    ----------
    kind
        "regressor" is multiplied by a coefficient. "level_codes" holds indices into the levels of its only
        factor, with -1 for a missing value. "counter" is the trial count of a practice curve.
    term
        The formula term, column or expression, such as "difficulty:lag(error)".
    sources
        The columns that it reads. An intercept has none.
    factors
        The categorical factors of `term`.
    """

    kind: Literal["regressor", "level_codes", "counter"]
    term: str
    sources: tuple[SourceColumn, ...] = ()
    factors: tuple[FactorCoding, ...] = ()

    @property
    def max_lag(self) -> int:
        """The greatest lag of `sources`, in trials. It is 0 if only the current trial is read."""
        return max((source.lag for source in self.sources), default=0)
