"""Translation of the Python argument names in messages to the flags of the running command."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import typer

# A quoted value may contain backticks, as in `where="`trial type` == 1"`.
_VALUE_PATTERN = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[^`\n])+?"""
# The second alternative consumes other spans, so that a closing backtick never opens a match.
_BACKTICKED = re.compile(rf"`(?P<name>\w+)(?:=(?P<value>{_VALUE_PATTERN}))?`|`[^`\n]*`")


@dataclass(frozen=True)
class Flag:
    """An option's spelling, such as --pictures, and its negation, such as --no-pictures, if it has one."""

    text: str
    negation: str | None = None

    def format_assignment(self, value: Any) -> str:
        """Return the command-line text that sets this option to the Python object `value`."""
        from trialwise.data.reading.shell import quote_argument

        match value:
            case True:
                return self.text
            case False | None:
                return self.negation or f"no {self.text}"
            case "":
                return f"{self.text}="
            case dict():
                return self.format_assignment([f"{key}={item}" for key, item in value.items()])
            case list() | tuple():
                return " ".join(map(self.format_assignment, value))
            case _ if value is Ellipsis:
                return f"{self.text} ..."
            case _:
                return f"{self.text} {quote_argument(str(value))}"


@dataclass(frozen=True)
class FlagTranslator:
    """Rewrites `name` and `name=value`, in backticks, as flags.

    Parameters
    ----------
    flags : mapping of str to Flag
        The command's options, by Python argument name. Other backticked text is left unchanged.
    user_texts : iterable of str
        The values typed on the command line. A backticked span that occurs in one is a column's name.
    """

    flags: Mapping[str, Flag] = field(default_factory=dict)
    user_texts: Iterable[str] = ()

    def translate(self, message: str) -> str:
        """Return `message` with flags in place of argument names."""
        return _BACKTICKED.sub(self._translate_match, message)

    def _translate_match(self, match: re.Match[str]) -> str:
        flag = self.flags.get(match["name"])
        if flag is None or any(match[0] in text for text in self.user_texts):
            return match[0]
        if match["value"] is None:
            return flag.text
        try:
            return flag.format_assignment(ast.literal_eval(match["value"]))
        except ValueError, SyntaxError:  # a placeholder, as in `forecast=N`
            return f"{flag.text} {match['value']}"


active_translator: ContextVar[FlagTranslator] = ContextVar("active_translator")


def print_message(message: object, *, stderr: bool = False) -> None:
    """Print text that the library wrote, with the running command's flags in place of argument names."""
    typer.echo(active_translator.get().translate(str(message)), err=stderr)
