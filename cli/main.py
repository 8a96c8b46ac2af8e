"""The entry point: how each way of ending becomes an exit status."""

import sys

from warptune.cli.output import Exit, PipeClosed, warn
from warptune.tasks.errors import WarptuneError


def main() -> None:
    try:
        sys.exit(_run())
    except WarptuneError as error:
        warn(f"error: {error}")
        sys.exit(Exit.BAD_INPUT)
    except PipeClosed:
        sys.exit(Exit.DONE)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)


def _run() -> int | None:
    import typer  # here, so that an early Ctrl-C is quiet too

    from warptune.cli.commands import app

    try:
        status: int | None = app(prog_name="warptune", standalone_mode=False)
    except typer.TyperException as error:
        message, context = error.format_message(), getattr(error, "ctx", None)
        if not message.startswith("Usage:"):  # which is the help, for a command line with no command
            message = f"error: {message}" + (f"\nSee `{context.command_path} --help`." if context else "")
        warn(message)
        return Exit.BAD_INPUT
    return status
