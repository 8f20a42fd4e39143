"""The posterior summaries of a population's smooth curves, as they are stored."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

SUMMARY_COLUMNS = ("mean", "sd", "q05", "q95")
_TABLE_COLUMNS = ["model", "group", "trial", "parameter", *SUMMARY_COLUMNS]

# JSON data with the keys "model", "group" and "parameter"; "covariate", the name of the axis;
# "is_difference"; "is_counter", which says that the axis takes every integer in its range; and lists of
# equal length under "trial" and `SUMMARY_COLUMNS`.
type StoredCurve = Mapping[str, Any]


def tabulate_curves(curves: Iterable[StoredCurve]) -> pd.DataFrame:
    """Return the rows of population_trajectories.csv. A counter's curve is interpolated to each value."""
    tables = []
    for curve in curves:
        nodes = np.array(curve["trial"])
        axis = np.arange(nodes[0], nodes[-1] + 1, dtype=int) if curve["is_counter"] else nodes
        summaries = {name: np.interp(axis, nodes, curve[name]) for name in SUMMARY_COLUMNS}
        tables.append(pd.DataFrame({**curve, "trial": axis, **summaries}, columns=_TABLE_COLUMNS))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_TABLE_COLUMNS)
