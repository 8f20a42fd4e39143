from hypothesis import given
from hypothesis import strategies as st

from trialwise.data.expressions import find_referenced_columns
from trialwise.data.tokens import tokenize


def test_tokens_have_kinds_and_names():
    tokens = tokenize("key.rt >= 1e-3 && f(`a b`, to='`x`') != column( 'RT (ms)' )")
    assert [(token.kind, token.name or token.text) for token in tokens if token.kind != "symbol"] == [
        ("name", "key.rt"),
        ("number", "1e-3"),
        ("name", "f"),
        ("quoted_name", "a b"),
        ("name", "to"),
        ("string", "'`x`'"),
        ("column_call", "RT (ms)"),
    ]
    assert [token.text for token in tokens if token.is_function] == ["f"]
    assert [token.text for token in tokens if token.is_keyword_argument] == ["to"]


@given(st.text("ab1.e`'\" \n(=é", max_size=12))
def test_tokens_concatenate_to_the_source(text):
    assert "".join(token.text + token.whitespace for token in tokenize(text)) == text.lstrip()


def test_strings_functions_and_exponents_are_not_column_references():
    columns = ["log", "e3", "a", "my b"]
    assert find_referenced_columns(columns, "log(My_B) > 1e3 or `a` == 'log'") == ["my b", "a"]
