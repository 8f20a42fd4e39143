"""Expressions over columns, such as `not error` or `S == R`.

Python's parser builds the syntax tree, and this module interprets an allowlist of node types, so no code is
executed. As in R, a comparison with a missing value is missing, except in `evaluate_predicate`.
"""

import ast
import difflib
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from trialwise.arrays import Array
from trialwise.data.cells import (
    MISSING_MARKERS,
    convert_to_floats,
    convert_to_numpy_dtype,
    convert_to_text,
    factorize_labels,
    format_cell,
    format_values,
    infer_column_type,
)
from trialwise.data.tokens import Token, is_identifier, tokenize
from trialwise.errors import InputError, MissingColumnError

_KEYWORDS = ("and", "or", "not", "in")
# As keywords, these bind less tightly than comparisons, which is what `a == 1 & b == 2` means.
_LOGICAL_OPERATORS = {"&": " and ", "&&": " and ", "|": " or ", "||": " or ", "~": " not ", "!": " not "}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_STRING_LITERAL_MARKER = object()  # the name of a series that holds quoted text
_MATH_FUNCTIONS = {"abs": np.abs, "log": np.log, "exp": np.exp, "sqrt": np.sqrt}
_STRING_PREDICATES = {"contains": str.__contains__, "startswith": str.startswith, "endswith": str.endswith}
_GRAMMAR_HINT = (
    "Use columns, numbers, 'text', + - * /, == != < >, in, and, or, not, and the functions "
    f"{', '.join(['present', 'exactly', *_MATH_FUNCTIONS, *_STRING_PREDICATES])}. "
    "Write _ for a space in a name, and column('RT (ms)') for a name with other signs."
)
_SYNTAX_HINTS = {
    r"^[^=<>!]*=[^=]*$": "Write == to compare.",
    r"[=\[(,]\s*0\d": "Put quotes round an id that begins with 0, as in subject == '007'.",
}


def _normalize_name(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Resolve a column's name.

    Parameters
    ----------
    columns
        The names in the table.
    name
        The requested name. Without an exact match, letter case is ignored and _ matches a space.

    Returns
    -------
    str or None
        The name as `columns` spells it, or None if there is no such column.

    Raises
    ------
    InputError
        If several columns match.
    """
    columns = list(columns)
    if name in columns:
        return name
    matches = [column for column in columns if _normalize_name(str(column)) == _normalize_name(name)]
    if len(matches) > 1:
        raise InputError(
            f"{name!r} may mean any of the columns {format_values(matches)}. Type one as it is spelled."
        )
    return matches[0] if matches else None


def require_column(columns: Iterable[str], name: str) -> str:
    """Return the result of `find_column`, or raise `MissingColumnError` with the closest name."""
    columns = list(columns)
    if (column := find_column(columns, name)) is not None:
        return column
    close_matches = difflib.get_close_matches(name, map(str, columns), n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    raise MissingColumnError(
        f"There is no column {name!r}.{hint} The columns are {format_values(columns, 30)}."
    )


def quote_column_name(name: str) -> str:
    """Write a column's name for a formula or an expression, in backticks if it needs them."""
    return name if is_identifier(name) else f"`{name}`"


def format_column(name: str) -> str:
    """Write a column's name for an expression without backticks, which bash and PowerShell interpret."""
    identifier = name.replace(" ", "_")
    if is_identifier(identifier) and identifier not in _KEYWORDS:
        return identifier
    return quote_column_name(name) if "'" in name else f"column('{name}')"


def format_value(value: str) -> str:
    """Write a cell's value for an expression."""
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", value):
        return value
    return f'"{value}"' if "'" in value else f"'{value}'"


def format_membership(name: str, values: Sequence[str], negate: bool = False) -> str:
    """Write the condition that a column has one of these values or, with `negate`, none of them."""
    if len(values) == 1:
        return f"{format_column(name)} {'!=' if negate else '=='} {format_value(values[0])}"
    return f"{format_column(name)} {'not in' if negate else 'in'} [{', '.join(map(format_value, values))}]"


def evaluate_expression(table: pd.DataFrame, text: str) -> pd.Series:
    """Evaluate a column's name or an expression over columns.

    Parameters
    ----------
    table
        The columns that `text` may read.
    text
        A name, or an expression in the grammar of docs/data.md.

    Returns
    -------
    Series
        One value for each row. Booleans with missing values are 1.0, 0.0 and NaN.

    Raises
    ------
    InputError
        If `text` has a syntax error, an unknown column or an operand of the wrong type.
    """
    return convert_to_numpy_dtype(evaluate_nullable_expression(table, text))


def evaluate_nullable_expression(table: pd.DataFrame, text: str, blanks_differ: bool = False) -> pd.Series:
    """Evaluate as `evaluate_expression` does, but return Booleans with the nullable dtype "boolean".

    With `blanks_differ`, a missing value is unequal to every value, instead of making the comparison missing.
    """
    if (name := find_column(table.columns, text)) is not None:
        return table[name]
    try:
        with np.errstate(all="ignore"):
            return _ExpressionEvaluator(table, text, blanks_differ).evaluate().rename(text)
    except SyntaxError, RecursionError, OverflowError, MemoryError:
        hint = next(
            (hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, text)), _GRAMMAR_HINT
        )
        raise InputError(f"{text!r} is neither a column nor an expression. {hint}") from None


def evaluate_predicate(table: pd.DataFrame, text: str) -> Array:
    """Return the (row,) mask where `text` is true. A missing value satisfies `phase != 'practice'`."""
    values = evaluate_nullable_expression(table, text, blanks_differ=True)
    return _to_boolean(values, text).fillna(False).to_numpy(dtype=bool)


def find_referenced_columns(columns: Iterable[str], text: str) -> list[str]:
    """Return those of `columns` that the name or expression `text` reads, in order of use."""
    columns = list(columns)
    if (name := find_column(columns, text)) is not None:
        return [name]
    names = [token.name for token in tokenize(text) if token.name and not token.is_function]
    return [column for name in names if (column := find_column(columns, name))]


def _to_boolean(values: pd.Series, text: str) -> pd.Series:
    if not is_bool_dtype(values):
        values = infer_column_type(values)
        if len(invalid_values := values[values.notna() & ~values.isin([0, 1])].unique()):
            raise InputError(
                f"{text!r} needs true/false or 1/0, and finds {format_values(invalid_values, 4)}. "
                "Write a comparison, such as \"column == 'value'\"."
            )
    return values.astype("boolean")


def _mask_blanks(values: Any, *operands: pd.Series) -> pd.Series:
    is_blank = reduce(operator.or_, (operand.isna() for operand in operands))
    return pd.Series(values, index=is_blank.index, dtype="boolean").mask(is_blank)


def _fold_case(values: pd.Series) -> Any:
    codes, labels = factorize_labels(values)
    return np.array([text.casefold() for text in labels], dtype=object)[codes]


def _compare_equal(left: pd.Series, right: pd.Series) -> pd.Series:
    if right.name is _STRING_LITERAL_MARKER and len(right) and right.iloc[0] in MISSING_MARKERS:
        return left.isna().astype("boolean")  # subject == 'NA'
    is_numeric = [is_numeric_dtype(operand) for operand in (left, right)]
    is_equal = convert_to_floats(left) == convert_to_floats(right) if any(is_numeric) else False
    if not all(is_numeric):
        is_equal = is_equal | (_fold_case(left) == _fold_case(right))
    return _mask_blanks(is_equal, left, right)


class _ExpressionEvaluator:
    def __init__(self, table: pd.DataFrame, text: str, blanks_differ: bool) -> None:
        self.table = table
        self.text = text
        self.blanks_differ = blanks_differ
        self.operands: dict[str, pd.Series] = {}

    def evaluate(self) -> pd.Series:
        source = "".join(self._translate_token(token) + token.whitespace for token in tokenize(self.text))
        return self._visit(ast.parse(source.strip(), mode="eval").body)

    def _make_constant(self, value: Any) -> pd.Series:
        return pd.Series(value, index=self.table.index, dtype=object if isinstance(value, str) else None)

    def _translate_token(self, token: Token) -> str:
        """Replace a column or a string by a placeholder, so that Python sees no dots, keywords or escapes."""
        if token.text in _LOGICAL_OPERATORS:
            return _LOGICAL_OPERATORS[token.text]
        if token.kind == "string":
            operand = self._make_constant(format_cell(token.text[1:-1])).rename(_STRING_LITERAL_MARKER)
        elif token.name is None or token.text in _KEYWORDS or token.is_function:
            return token.text
        elif token.text.casefold() in ("true", "false") and token.text not in self.table:
            operand = self._make_constant(token.text.casefold() == "true")
        else:
            try:
                operand = self.table[require_column(self.table.columns, token.name)]
            except InputError as error:
                follows_comparison = re.search(r"[=\[(,]\s*$", self.text[: token.start])
                hint = " Put quotes round text." if follows_comparison else ""
                raise type(error)(f"{error}{hint}") from None
        key = f"_{len(self.operands)}"
        self.operands[key] = operand
        return f" {key} "

    def _visit_numeric(self, node: ast.expr) -> pd.Series:
        values = self._visit(node)
        numbers = pd.Series(convert_to_floats(values), index=values.index)
        if len(invalid_values := values[values.notna() & numbers.isna()].unique()):
            raise InputError(
                f"{self.text!r} needs numbers, and finds {format_values(invalid_values, 4)}. "
                "If that marks a missing value, declare it with `missing`."
            )
        return numbers

    def _resolve_blanks(self, match: pd.Series) -> pd.Series:
        return match.fillna(False) if self.blanks_differ else match

    def _visit_comparison(self, left: ast.expr, comparison: ast.cmpop, right: ast.expr) -> pd.Series:
        match comparison, right:
            case ast.Eq() | ast.NotEq(), _:
                is_equal = _compare_equal(self._visit(left), self._visit(right))
            case ast.In() | ast.NotIn(), ast.List(items) | ast.Tuple(items) | ast.Set(items) if items:
                values = self._visit(left)
                is_equal = reduce(operator.or_, (_compare_equal(values, self._visit(item)) for item in items))
            case ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), _:
                left_values, right_values = self._visit_numeric(left), self._visit_numeric(right)
                return _mask_blanks(
                    _OPERATORS[type(comparison)](left_values, right_values), left_values, right_values
                )
            case _:
                raise SyntaxError
        is_equal = self._resolve_blanks(is_equal)
        return ~is_equal if isinstance(comparison, ast.NotEq | ast.NotIn) else is_equal

    def _visit(self, node: ast.expr) -> pd.Series:
        match node:
            case ast.Name(name) if name in self.operands:
                return self.operands[name]
            case ast.Constant(int() | float() as value):
                return self._make_constant(float(value))
            case ast.UnaryOp(ast.Not(), operand):
                return ~_to_boolean(self._visit(operand), self.text)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._visit_numeric(operand)
            case ast.BoolOp(logic, operands):
                combine = operator.and_ if isinstance(logic, ast.And) else operator.or_
                return reduce(combine, (_to_boolean(self._visit(operand), self.text) for operand in operands))
            case ast.BinOp(left, arithmetic, right) if type(arithmetic) in _OPERATORS:
                return _OPERATORS[type(arithmetic)](self._visit_numeric(left), self._visit_numeric(right))
            case ast.Compare(left, comparisons, rights):
                return reduce(
                    operator.and_,
                    map(self._visit_comparison, [left, *rights[:-1]], comparisons, rights, strict=True),
                )
            case ast.Call(ast.Name("present"), [operand], []):
                return self._visit(operand).notna().astype("boolean")
            case ast.Call(ast.Name("exactly"), [left, right], []):
                left_values, right_values = self._visit(left), self._visit(right)
                return self._resolve_blanks(
                    _mask_blanks(
                        convert_to_text(left_values) == convert_to_text(right_values),
                        left_values,
                        right_values,
                    )
                )
            case ast.Call(ast.Name(name), [operand], []) if name in _MATH_FUNCTIONS:
                return _MATH_FUNCTIONS[name](self._visit_numeric(operand))
            case ast.Call(ast.Name(name), [left, right], []) if name in _STRING_PREDICATES:
                left_values, right_values = self._visit(left), self._visit(right)
                strings = _fold_case(left_values), _fold_case(right_values)
                matches = list(map(_STRING_PREDICATES[name], *strings, strict=True))
                return self._resolve_blanks(_mask_blanks(matches, left_values, right_values))
        raise SyntaxError
