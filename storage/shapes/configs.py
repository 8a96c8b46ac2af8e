"""Reads `--config`, whose values may hold commas, spaces and equals signs."""

import ast
import contextlib
import re
from collections.abc import Sequence

from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.values import Value, as_value, value_text

DEFAULT_CONFIG = "default"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_TOKEN = re.compile(rf"(?:^|[,\s])\s*(?P<name>\w+)\s*=(?!=)|{_QUOTED}|(?P<opens>[([{{])|(?P<closes>[)\]}}])")


def parse_config(text: str) -> dict[str, str]:
    """`tile=(8,4),f=fma(a,b,c)` as a dict of texts. Outside brackets and quotes, each `name=` starts a value."""
    names, depth = [], 0
    for token in _TOKEN.finditer(text):
        depth = max(0, depth + bool(token["opens"]) - bool(token["closes"]))
        if token["name"] and not depth:
            names.append(token)
    if stray := text[: names[0].start() if names else None].strip(", "):
        raise OptionError(f"--config: {stray[:60]!r} is not name=value. Write it like tile=16,unroll=4.")
    values: dict[str, str] = {}
    for token, end in zip(names, [*(one.start() for one in names[1:]), None], strict=False):
        if token["name"] in values:
            raise OptionError(f"--config: {token['name']} is given twice. Remove one.")
        values[token["name"]] = text[token.end() : end].strip().rstrip(", ")
    return values


def value_named(name: str, text: str, values: Sequence[Value]) -> Value:
    """The value that is printed as `text`, or written so in Python. Quotes tell the string '1' from the number."""
    for value in sorted(values, key=lambda value: isinstance(value, str)):
        if value_text(value) == text:
            return value
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return values[[*map(repr, values)].index(repr(as_value(ast.literal_eval(text))))]
    raise OptionError(f"--config: {name}={text} is outside the space. {suggest(text, map(value_text, values[:50]))}")
