"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is quick."""

# isort: off
from warptune.cli.commands.app import app
from warptune.cli.commands import specs, measuring, programs, database  # as --help lists them

__all__ = ["app", "database", "measuring", "programs", "specs"]
