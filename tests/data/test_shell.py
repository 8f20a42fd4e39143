"""Suggested options mean the same in every shell."""

import re
import shlex

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialwise.data.expressions import evaluate_expression, format_membership
from trialwise.data.reading.shell import format_options

NAMES = st.text("ab 1.[]()-/é", min_size=1, max_size=8).filter(lambda name: name == name.strip())


@given(NAMES | st.sampled_from(["in", "not"]), st.sampled_from(["a b", "007", "-1", "<x> & y", "1,5"]))
def test_condition_needs_only_double_quotes(name, value):
    text = format_options({"where": format_membership(name, [value], negate=True)})
    # Between double quotes, bash, PowerShell and cmd.exe all take these characters literally.
    assert re.fullmatch(r'--where "([^"$`%\\!]|!=)*"', text)
    table = pd.DataFrame({name: [value, "other"]}, dtype=object)
    assert evaluate_expression(table, shlex.split(text)[1]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"subject": "", "signed_rt": True}, "--subject= --signed-rt"),
        ({"missing": ["rt=-1", "-9", "a,b"]}, '--missing rt=-1 --missing -9 --missing "a,b"'),
        ({"rt": "$(touch x)"}, "--rt '$(touch x)'"),
    ],
)
def test_format_options(options, expected):
    assert format_options(options) == expected
