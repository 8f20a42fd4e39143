import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialwise.data.expressions import evaluate_expression
from trialwise.errors import InputError

TABLE = pd.DataFrame(
    {"a": [1, 2, np.nan], "key.rt": [4, 5, 6], "S": ["f", "j", "f"], "my R": ["F", "f", None], "if": 1}
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("my R", ["F", "f", None]),
        ("S == `my R`", [1, 0, None]),
        ("exactly(S, `my R`)", [0, 0, None]),
        ("a == 1 & key.rt == 4 | S == 'j'", [1, 1, 0]),
        ("!(a > 1)", [1, 0, None]),
        ("4 < key.rt <= 5", [0, 1, 0]),
        ("S not in ['j', 'k'] and present(a)", [1, 0, 0]),
        ("-abs(a - key.rt) * 2 + if", [-5, -5, None]),
        ("contains(S, 'J') or key.rt % 2 == 1e0", [0, 1, 0]),
    ],
)
def test_expression_evaluates_to_expected_values(text, expected):
    assert [None if pd.isna(value) else value for value in evaluate_expression(TABLE, text)] == expected


@pytest.mark.parametrize(
    "text",
    [
        "open('made', 'w')",
        "__import__('pathlib').Path('made').touch()",
        "a.to_csv('made')",
        "(a).__class__",
        "a[0]",
        "(lambda: 1)()",
        "[a for a in S]",
        "f'{a}'",
        "a = 1",
        "(" * 500 + "a" + ")" * 500,
        "-" * 5000 + "a",
        "S + 1",
        "not a",
    ],
    ids=lambda text: text[:20],
)
def test_unsupported_syntax_raises(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        evaluate_expression(TABLE, text)
    assert not list(tmp_path.iterdir())


TOKENS = "a S key.rt 1 9 'f' 'NA' '' ` ' ( ) [ ] , == != < ** - / not and in true present( log( contains( \0"


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS.split()), max_size=6))
def test_any_text_gives_series_or_input_error(tokens):
    try:
        assert evaluate_expression(TABLE, " ".join(tokens)).index.equals(TABLE.index)
    except InputError as error:
        assert str(error).endswith(".")
