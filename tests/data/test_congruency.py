import re

import numpy as np
import pandas as pd
import pytest

import trialwise as tw


def read_congruency(values, congruent="kind"):
    table = pd.DataFrame({"rt": [0.5, 0.4, 0.7, 0.6], "correct": [1, 1, 0, 1], "kind": values})
    return tw.read(table, congruent=congruent)["congruent"]


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, None, 1],
        [True, False, None, True],
        [1, -1, None, 1],
        ["Congruent", "incongruent ", "neutral", "congruent"],
        ["comp", "incomp", "", "comp"],
    ],
)
def test_usual_codings_give_the_same_column(values):
    np.testing.assert_array_equal(read_congruency(values), [1, 0, np.nan, 1])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 2, 1], [1, 0, 0, 1]),
        ([2, 0, 1, 2], [1, 0, np.nan, 1]),
        ([1, -1, 0, 1], [1, 0, np.nan, 1]),
        (["same", "different", "none of them", "same"], [1, 0, np.nan, 1]),
    ],
)
def test_other_codings_are_refused_with_an_expression_that_reads_them(values, expected):
    with pytest.raises(tw.InputError, match="column 'kind'") as error:
        read_congruency(values)
    expression = re.search(r"`congruent=.(.*).`", str(error.value))[1]
    np.testing.assert_array_equal(read_congruency(values, expression), expected)


def test_a_column_without_congruency_is_refused():
    with pytest.raises(tw.InputError, match="every trial is neutral"):
        read_congruency(["neutral"] * 4)
