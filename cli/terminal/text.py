"""Lines and suggested commands, as text that is safe in a terminal and can be pasted into a shell."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable

from warptune.tasks.core.text import escape_controls


def printable(text: str) -> str:
    """One line, with control characters and those that the locale lacks written as escapes."""
    text = escape_controls(text)
    if text.isascii():
        return text
    encoding = (sys.__stderr__ and sys.__stderr__.encoding) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def shell_command(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if printable(word) == word:
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


def command(*words: str) -> str:
    return shell_command([*_program(), *words])


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _program() -> list[str]:
    """How to start warptune from the user's shell, whose PATH is not ours under `uv run`."""
    script = sys.argv[0]
    if script.endswith("__main__.py"):
        return [sys.executable, "-m", "warptune.cli"]
    if shutil.which("warptune") == script and "UV_RUN_RECURSION_DEPTH" not in os.environ:
        return ["warptune"]
    inside = os.path.join(os.getcwd(), "")
    return [script.removeprefix(inside) if os.sep in script.removeprefix(inside) else script]
