"""Commands that warptune suggests, written so that they work when pasted into the user's shell."""

import os
import shutil
import sys

from warptune.cli.text import shell_command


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
