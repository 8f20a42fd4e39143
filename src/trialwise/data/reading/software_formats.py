"""Conventions of the programs that run experiments."""

import re
from collections.abc import Iterable
from enum import StrEnum

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, factorize_labels
from trialwise.data.reading.column_names import split_words

RUN_COLUMN = "run_id"
_MIN_RUN_LENGTH = 5
_LIST_COLUMN = re.compile(r"\.(rt|keys|time|clicked.name)$", re.IGNORECASE)
_FIRST_LIST_ITEM = re.compile(r"""\[\s*(?:np\.\w+\()?(?:u?'([^']*)'|"([^"]*)"|([^,\])]*))\)?\s*(,.*)?\]""")
# A mouse that is sampled on every frame gives long lists, whose first item is not a response.
_MAX_PRESS_COUNT = 5


class Software(StrEnum):
    PSYCHOPY = "PsychoPy"
    JSPSYCH = "jsPsych"
    GORILLA = "Gorilla"
    INQUISIT = "Inquisit"
    E_PRIME = "E-Prime"
    LAB_JS = "lab.js"


LOGS_INSTRUCTIONS = (Software.PSYCHOPY, Software.JSPSYCH, Software.LAB_JS)
"""These log instructions as rows without a score, and missed trials as errors."""

_SIGNATURES = [
    (Software.JSPSYCH, {"trial type", "trial index", "time elapsed"}),
    (Software.GORILLA, {"zone type", "reaction time"}),
    (Software.GORILLA, {"response type", "reaction time", "participant private id"}),
    (Software.INQUISIT, {"latency", "trialcode"}),
    (Software.INQUISIT, {"latency", "trial code"}),
    (Software.INQUISIT, {"latency", "blockcode"}),
    (Software.E_PRIME, {"experiment name", "subject"}),
    (Software.LAB_JS, {"sender", "duration", "ended on"}),
]


def detect_software(columns: Iterable[str]) -> Software | None:
    names = [name.casefold() for name in columns]
    if "psychopyversion" in names or any(name.endswith((".thisn", ".thistrialn")) for name in names):
        return Software.PSYCHOPY
    words = set(map(split_words, columns))
    return next((software for software, signature in _SIGNATURES if signature <= words), None)


def unwrap_lists(column: pd.Series) -> tuple[pd.Series, int]:
    """Return the first item of PsychoPy's lists of presses or clicks, and how many cells had several.

    The forms are ['left'], ["left"], [0.52], [np.float64(0.52)], and [] for no response.
    """
    if not _LIST_COLUMN.search(str(column.name)) or pd.api.types.is_numeric_dtype(column):
        return column, 0
    codes, texts = factorize_labels(column)
    matches = list(map(_FIRST_LIST_ITEM.fullmatch, texts))
    extra_counts = np.array([(match[4] or "").count(",") if match else 0 for match in matches])[codes]
    if not any(matches) or (extra_counts >= _MAX_PRESS_COUNT).sum() > (extra_counts > 0).sum() / 2 > 2:
        return column, 0
    items = [
        (match[1] or match[2] or match[3] or "") if match else text
        for match, text in zip(matches, texts, strict=True)
    ]
    unwrapped = pd.Series(np.array(items, dtype=object)[codes], column.index, name=column.name, dtype=object)
    return unwrapped, int((extra_counts > 0).sum())


def find_run_starts(cells: pd.DataFrame, line_starts: tuple[int, ...]) -> Array:
    """Return the rows after the first at which a run of the experiment starts.

    jsPsych's `trial_index` restarts with each run. Without it, each line of a JATOS file is a run.
    """
    if name := next((name for name in cells if split_words(name) == "trial index"), None):
        counter = convert_to_floats(cells[name])
        rows = np.flatnonzero(np.isfinite(counter))
        steps = np.diff(counter[rows])
        if (steps > 0).any():
            starts = rows[1:][steps < 0]
            is_shuffled = len(starts) > len(rows) / _MIN_RUN_LENGTH
            if detect_software(cells.columns) is Software.JSPSYCH and not is_shuffled:
                return starts
    return np.array(line_starts, dtype=int)
