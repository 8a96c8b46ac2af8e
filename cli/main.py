"""The entry point: how each way of ending becomes an exit status."""

import sys

from warptune.cli.output import Exit, PipeClosed, warn
from warptune.tasks.errors import WarptuneError


def main() -> None:
    try:
        from warptune.cli.commands import app  # inside, so that an early Ctrl-C is quiet too

        app(prog_name="warptune")
    except WarptuneError as error:
        warn(f"error: {error}")
        sys.exit(Exit.BAD_INPUT)
    except PipeClosed:
        sys.exit(Exit.DONE)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
