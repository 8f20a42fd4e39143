import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.models.experimental_designs import (
    DESIGN_BUILDERS,
    build_cue_outcome_design,
    convert_to_design,
    read_design,
)


@pytest.mark.parametrize("name", DESIGN_BUILDERS)
@pytest.mark.parametrize("length", [1, 777])
def test_named_designs_have_the_requested_length(name, length):
    design = DESIGN_BUILDERS[name](length, np.random.default_rng(0))
    assert design["trial"].tolist() == list(range(1, length + 1)) and len(design.table) == length


def test_the_cues_predict_opposite_stimuli():
    first_block = build_cue_outcome_design(400, np.random.default_rng(0)).table[:50].groupby("cue")
    assert first_block["stimulus"].sum().tolist() == [23, 2]
    assert np.allclose(first_block["stimulus_probability"].mean(), [0.9, 0.1])


def test_convert_to_design_keeps_gaps_and_drops_outcomes():
    table = pd.DataFrame({"n": [1, 2, 5], "time": 0.5, "ok": [1, 0, 1], "day": [1, 1, 2]})
    design = convert_to_design(read_design(table, trial="n", rt="time", correct="ok"), 5)
    assert design["trial"].tolist() == [1, 2, 5, 6, 7]
    assert list(design.table) == ["n", "day"] and "rt" not in design
    with pytest.raises(tw.InputError, match="sessions"):
        convert_to_design(read_design(table, session="day"), 5)
