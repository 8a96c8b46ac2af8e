"""The values of `--format`. The commands' help imports this, so it imports nothing heavy."""

from collections.abc import Sequence

from warptune.tasks.errors import OptionError, suggest

LISTINGS = ("table", "csv", "json")
COMPARISONS = ("table", "markdown", "json")
CODE = ("c-header", "python")
FILES = ("json", *CODE, "miopen-perfdb", "miopen-finddb", "kernel-tuner", "vllm")


def require_known(format: str, known: Sequence[str]) -> None:
    if format not in known:
        raise OptionError(f"--format: unknown value {format!r}. {suggest(format, known)}")


def printed(format: str | None, as_json: bool, known: Sequence[str]) -> str:
    """How to print, where `--json` is short for `--format json`."""
    if format is None:
        return "json" if as_json else "table"
    require_known(format, known)
    if as_json and format != "json":
        raise OptionError(f"--format {format} and --json exclude each other. Give one.")
    return format
