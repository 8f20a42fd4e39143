"""The terms of a mixed-model formula, such as "t * group + (1 + t | subject)". Parsing needs no data."""

import ast
import keyword
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trialwise.data.tokens import Token, tokenize
from trialwise.errors import InputError

# The factors that a term multiplies, as text. The intercept has none.
type FormulaTerm = tuple[str, ...]

_PLACEHOLDER_PATTERN = re.compile(r"\bname_(\d+)_")
_CLAUSE_PLACEHOLDER = "clause_{}_"


@dataclass(frozen=True)
class RandomEffectsClause:
    """A clause `(terms | grouping)`. `is_correlated` is False for a double bar."""

    terms: tuple[FormulaTerm, ...]
    grouping: str
    is_correlated: bool


@dataclass(frozen=True)
class MixedFormula:
    """The formula `text`, as its fixed-effects `terms` and its random-effects `clauses`."""

    text: str
    terms: tuple[FormulaTerm, ...]
    clauses: tuple[RandomEffectsClause, ...]

    @property
    def random_terms(self) -> list[FormulaTerm]:
        return [term for clause in self.clauses for term in clause.terms]


def find_clause_indices(tokens: Sequence[Token]) -> list[tuple[int, int, int]]:
    """Return the indices of the opening parenthesis, the bar and the closing parenthesis of each clause.

    A bar inside a function call or braces is Python's operator.
    """
    clauses = []
    open_indices: list[int] = []
    bar_indices: dict[int, int] = {}
    for index, token in enumerate(tokens):
        if token.text in ("(", "[", "{"):
            open_indices.append(index)
        elif token.text in ("|", "||") and open_indices:
            if all(tokens[k].text == "(" and not (k and tokens[k - 1].is_function) for k in open_indices):
                bar_indices.setdefault(open_indices[-1], index)
        elif token.text in (")", "]", "}") and open_indices and (start := open_indices.pop()) in bar_indices:
            clauses.append((start, bar_indices[start], index))
    return clauses


def parse_mixed_formula(formula: str) -> MixedFormula:
    """Split the right-hand side `formula` into its terms and clauses.

    Raises
    ------
    InputError
        If it has a syntax error, or a clause is not added to the other terms.
    """
    tokens = tokenize(formula)
    names = list(dict.fromkeys(token.text for token in tokens if _is_variable(token)))
    # Placeholders keep formulaic from interpreting dots and backticks in names.
    parts = [
        (f"name_{names.index(token.text)}_" if _is_variable(token) else token.text) + token.whitespace
        for token in tokens
    ]
    clauses = {}
    for index, (start, bar, end) in enumerate(find_clause_indices(tokens)):
        placeholder = _CLAUSE_PLACEHOLDER.format(index)
        clauses[placeholder] = RandomEffectsClause(
            _parse_terms("".join(parts[start + 1 : bar]), names, formula),
            formula[tokens[bar].start + len(tokens[bar].text) : tokens[end].start].strip(),
            tokens[bar].text == "|",
        )
        parts[start : end + 1] = [f" {placeholder} ", *[""] * (end - start)]
    terms = _parse_terms("".join(parts), names, formula)
    clause_terms = [term for term in terms if clauses.keys() & set(term)]
    if sorted(clause_terms) != sorted((placeholder,) for placeholder in clauses):
        raise InputError(
            f"In the formula {formula!r}, add each clause to the other terms, as in 'x + (1 + x | subject)'."
        )
    return MixedFormula(
        formula, tuple(term for term in terms if term not in clause_terms), tuple(clauses.values())
    )


def _is_variable(token: Token) -> bool:
    is_name = token.name is not None and not keyword.iskeyword(token.text)
    return is_name and not (token.is_function or token.is_keyword_argument)


def _parse_terms(text: str, names: Sequence[str], formula: str) -> tuple[FormulaTerm, ...]:
    import formulaic

    def restore_names(text: str) -> str:
        return _PLACEHOLDER_PATTERN.sub(lambda match: names[int(match[1])], text)

    try:
        parsed = formulaic.Formula(text)
        if not isinstance(parsed, formulaic.SimpleFormula):
            raise ValueError("give only the part to the right of '~', and write '|' as in (1 | subject).")
        return tuple(
            tuple(restore_names(_format_factor(factor)) for factor in term.factors if factor.expr != "1")
            for term in parsed
        )
    except Exception as error:  # formulaic raises several types for a syntax error
        cause = restore_names(str(error).splitlines()[0])
        raise InputError(f"Cannot use the formula {formula!r}: {cause}") from None


def _format_factor(factor: Any) -> str:
    """Return the text of formulaic's `factor`, with the braces that Python code other than a call needs."""
    is_code = factor.eval_method.value == "python"
    if is_code and not isinstance(ast.parse(factor.expr, mode="eval").body, ast.Call):
        return f"{{{factor.expr}}}"
    return factor.expr


def format_terms(terms: Iterable[FormulaTerm]) -> str:
    """Return a formula with exactly these `terms`, each once. Without any, it is "0"."""
    distinct: dict[frozenset[str], FormulaTerm] = {}
    for term in terms:
        distinct.setdefault(frozenset(term), term)
    texts = [":".join(term) for term in distinct.values() if term]
    if frozenset() not in distinct:
        texts.insert(0, "0")
    return " + ".join(texts) or "1"
