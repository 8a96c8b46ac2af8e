"""The entry point: how each way of ending becomes an exit status."""

import gc
import sys
import warnings
from typing import Any

from warptune.cli.terminal.output import Exit, PipeClosed, warn
from warptune.tasks.core.errors import SpecWarning, VersionWarning, WarptuneError

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # at Python's 700, collecting takes a fifth of the imports' time
_usual_warning = warnings.formatwarning


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    warnings.formatwarning = _plain_warning
    try:
        sys.exit(_run())
    except WarptuneError as error:
        warn(f"error: {error}")
        sys.exit(Exit.BAD_INPUT)
    except PipeClosed:
        sys.exit(Exit.DONE)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)


def _plain_warning(message: Warning | str, *place: Any, **more: Any) -> str:
    is_ours = isinstance(message, SpecWarning | VersionWarning)
    return f"warning: {message}\n" if is_ours else _usual_warning(message, *place, **more)


def _run() -> int | None:
    import typer  # here, so that an early Ctrl-C is quiet too

    from warptune.cli.commands import app

    # The base of its usage errors has moved between Typer's versions, and only the latest export it.
    refusal: type[Any] = [base for base in typer.BadParameter.__mro__ if hasattr(base, "format_message")][-1]
    try:
        status: int | None = app(prog_name="warptune", standalone_mode=False)
    except refusal as error:
        message, context = error.format_message(), getattr(error, "ctx", None)
        if not message.startswith("Usage:"):  # which is the help, for a command line with no command
            message = f"error: {message}" + (f"\nSee `{context.command_path} --help`." if context else "")
        warn(message)
        return Exit.BAD_INPUT
    return status
