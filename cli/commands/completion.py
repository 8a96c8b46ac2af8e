"""What the shell offers for a flag's value. It runs no spec, since a Tab must not run code."""

import glob
import os
from collections.abc import Callable, Sequence

from warptune.tasks.builtins import NAMES

Completer = Callable[[str], list[str]]

_PATHS = ("DB", "DIR", "FILE", "NEW", "OLD", "SOURCE", "SPACE")


def completer(metavar: str, choices: Sequence[str] = ()) -> Completer | None:
    if choices:
        return lambda incomplete: [choice for choice in choices if choice.startswith(incomplete)]
    return _specs if metavar == "SPEC" else _any_path if metavar in _PATHS else None


def _specs(incomplete: str) -> list[str]:
    built_in = [name for name in NAMES if name.startswith(incomplete)]
    if not built_in:
        return _any_path(incomplete)
    return built_in + [path for path in _paths(incomplete) if path.endswith((".py", os.sep))]


def _any_path(incomplete: str) -> list[str]:
    """Completes a path for fish. Given nothing, other shells complete paths themselves, and better."""
    return _paths(incomplete) if os.environ.get("_WARPTUNE_COMPLETE") == "complete_fish" else []


def _paths(incomplete: str) -> list[str]:
    return sorted(path + os.sep * os.path.isdir(path) for path in glob.glob(f"{glob.escape(incomplete)}*"))
