"""The allowlist for stored formulas. A formula is Python code, and a stored one is untrusted input."""

import re
from collections.abc import Collection

from trialwise.data.expressions import find_column
from trialwise.data.tokens import Token, tokenize

_ALLOWED_NAMES = {
    *("C", "I", "lag", "center", "scale", "standardize", "poly", "bs", "cr", "cc", "s", "abs"),
    *("Treatment", "Sum", "Helmert", "Diff", "Poly"),
    *(f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly")),
    *("log", "log2", "log10", "exp"),
    *(f"np.{name}" for name in ("log", "log1p", "exp", "sqrt", "abs", "sign", "sin", "cos", "tanh")),
    *("np.minimum", "np.maximum", "np.where", "np.pi"),
    *("True", "False", "None"),
}
_ALLOWED_OPERATORS = {"==", "!=", "<=", ">=", "&&", "||", *"-+*/:^%&|~<>,([{"}
_CLOSING_BRACKETS = {")", "]", "}"}
# Python or formulaic could end a quoted token that contains these elsewhere than `tokenize` does.
_UNSAFE_QUOTED_PATTERN = re.compile(r"[\\'\"`{}\n]")
# Directly after an operand, these start an attribute, or turn the operand into a string prefix.
_OPERAND_CONTINUATION_PATTERN = re.compile(r"[\w.'\"`]")


def is_safe_formula(formula: str, columns: Collection[str]) -> bool:
    """Return whether a formula can be evaluated without running arbitrary code.

    Parameters
    ----------
    formula
        The right-hand side of a formula.
    columns
        The names of the columns that it may read.

    Returns
    -------
    bool
        True if it contains only `columns`, literals, operators and the allowed transformations.
    """
    if formula.lstrip(" ") != formula.lstrip():
        return False
    tokens = tokenize(formula)
    assignment_indices = {index + 1 for index, token in enumerate(tokens) if token.is_keyword_argument}
    return all(
        _has_safe_whitespace(token) and (index in assignment_indices or _is_safe_token(token, columns))
        for index, token in enumerate(tokens)
    )


def _has_safe_whitespace(token: Token) -> bool:
    return token.name is not None or not token.whitespace.strip(" ")


def _is_safe_token(token: Token, columns: Collection[str]) -> bool:
    if token.text in _ALLOWED_OPERATORS:
        return True
    if not token.whitespace and _OPERAND_CONTINUATION_PATTERN.match(token.next_text):
        return False
    if token.kind in ("string", "quoted_name") and _UNSAFE_QUOTED_PATTERN.search(token.text[1:-1]):
        return False
    if token.kind in ("string", "number") or token.text in _CLOSING_BRACKETS:
        return token.next_text != "("
    if token.kind == "column_call" or token.name is None:
        return False
    if token.is_keyword_argument or token.text in _ALLOWED_NAMES:
        return True
    # Columns are renamed before a formula is evaluated, so one named `eval` is only a column.
    return not token.is_function and find_column(columns, token.name) is not None
