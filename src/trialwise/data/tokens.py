"""The tokenizer of column names, shared by expressions, formulas and the formula allowlist."""

import re
from dataclasses import dataclass
from typing import Literal, cast

type TokenKind = Literal["string", "quoted_name", "column_call", "name", "number", "symbol"]

_IDENTIFIER_PATTERN = re.compile(r"[^\W\d][\w.]*")
_TOKEN_PATTERN = re.compile(
    r"""(?P<string>"[^"]*"|'[^']*')"""
    r"|(?P<quoted_name>`[^`]*`)"
    r"|(?P<column_call>\bcolumn\(\s*'[^']*'\s*\))"
    rf"|(?P<name>(?<![\w.]){_IDENTIFIER_PATTERN.pattern})"
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
    r"|(?P<symbol>[=!<>]=|&&|\|\||\S)"
)


@dataclass(frozen=True)
class Token:
    """One token of an expression or a formula.

    Attributes
    ----------
    kind
        "name" is an identifier, which may contain dots. "quoted_name" is a name in backticks, and
        "column_call" one written as column('name'). "symbol" is an operator or any other character.
    text
        The token as typed.
    start
        Its index in the source text.
    whitespace
        The whitespace that follows it.
    next_text
        The `text` of the next token, or "" after the last.
    """

    kind: TokenKind
    text: str
    start: int
    whitespace: str
    next_text: str

    @property
    def name(self) -> str | None:
        """The name without its quotes, or None if the token is not a name."""
        match self.kind:
            case "name":
                return self.text
            case "quoted_name":
                return self.text[1:-1]
            case "column_call":
                return self.text.split("'")[1]
        return None

    @property
    def is_function(self) -> bool:
        """Whether the token is a name that is called."""
        return self.name is not None and self.next_text == "("

    @property
    def is_keyword_argument(self) -> bool:
        """Whether the token is a name that is followed by a single equals sign."""
        return self.name is not None and self.next_text == "="


def tokenize(text: str) -> list[Token]:
    """Split an expression or a formula into tokens.

    Parameters
    ----------
    text
        Any text. An unknown character or an unmatched quote becomes a symbol.

    Returns
    -------
    list of Token
        Their `text` and `whitespace` concatenate to `text` without its leading whitespace.
    """
    matches = list(_TOKEN_PATTERN.finditer(text))
    tokens = []
    for index, match in enumerate(matches):
        following = matches[index + 1] if index + 1 < len(matches) else None
        tokens.append(
            Token(
                kind=cast(TokenKind, match.lastgroup),
                text=match[0],
                start=match.start(),
                whitespace=text[match.end() : following.start() if following else None],
                next_text=following[0] if following else "",
            )
        )
    return tokens


def is_identifier(name: str) -> bool:
    """Return whether `name` is one token without quotes."""
    return _IDENTIFIER_PATTERN.fullmatch(name) is not None
