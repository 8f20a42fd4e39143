import pandas as pd
import pytest

from trialwise.data.levels import encode_levels


@pytest.mark.parametrize(
    ("values", "codes", "levels"),
    [
        (["s10", "s2", None, " s2", ""], [1, 0, -1, 0, -1], ["s2", "s10"]),
        ([10.0, -1.5, float("nan"), 2.0], [2, 0, -1, 1], ["-1.5", "2", "10"]),
        ([True, False], [1, 0], ["False", "True"]),
        (["a", "A", "01", "1"], [3, 2, 0, 1], ["01", "1", "A", "a"]),
        ([None, None], [-1, -1], []),
    ],
)
def test_levels_are_in_natural_order(values, codes, levels):
    factor = encode_levels(pd.Series(values))
    assert (factor.codes.tolist(), factor.levels) == (codes, levels)


def test_category_order_is_used_only_on_request():
    column = pd.Series(pd.Categorical(["high", "low", None], categories=["low", "unused", "high"]))
    assert encode_levels(column).levels == ["high", "low"]
    factor = encode_levels(column, use_category_order=True)
    assert (factor.codes.tolist(), factor.levels) == ([1, 0, -1], ["low", "high"])
