"""Arguments of `read` as text: for messages, and for commands in bash, PowerShell and cmd.exe."""

import re
import shlex

from trialwise.data.reading.errors import Options

_NEEDS_NO_QUOTES = re.compile(r"(?!-)[\w./:=+-]+|-\d+")
# One of the three shells expands these between double quotes.
_EXPANDED_IN_DOUBLE_QUOTES = re.compile(r'["$`]|\\(\\|$)|!(?!=)')


def quote_argument(text: str) -> str:
    """Quote one argument. Text that no quoting protects in all three shells gets POSIX quotes."""
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return shlex.quote(text) if _EXPANDED_IN_DOUBLE_QUOTES.search(text) else f'"{text}"'


def format_arguments(options: Options) -> str:
    """Write keyword arguments of `read` for a message. The command line translates each to its flag."""
    return " and ".join(f"`{name}={value!r}`" for name, value in options.items())


def format_options(options: Options) -> str:
    """Write keyword arguments of `read` as command-line options."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is True:
                words.append(flag)
            else:
                # Windows PowerShell drops an empty argument.
                words.append(f"{flag}=" if item == "" else f"{flag} {quote_argument(str(item))}")
    return " ".join(words)
