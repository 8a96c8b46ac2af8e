"""Commands on perf-dbs."""

from typing import Annotated

from warptune.cli.commands.app import Db, Json, app, argument, examples, flag, option
from warptune.orchestrator.options import DEFAULT_DB


@app.command(epilog=examples("show perfdb", "show perfdb --trials --json"))
def show(
    db: Db = DEFAULT_DB,
    trials: Annotated[bool, flag("--trials", "List every trial, failed and stale ones too.")] = False,
    as_json: Json = False,
) -> None:
    """List the selected configs, or every trial."""
    from warptune.cli import database

    (database.show_trials if trials else database.show_selected)(db, as_json=as_json)


@app.command(epilog=examples("merge node1/perfdb node2/perfdb -o perfdb"))
def merge(
    sources: Annotated[list[str], argument("SOURCE...", "Perf-dbs, each a folder or DB@SNAPSHOT.")],
    target: Annotated[str, option("--output", "DB", "The perf-db to add to; made if missing.", "-o")],
    as_json: Json = False,
) -> None:
    """Join perf-dbs into one."""
    from warptune.cli import database

    database.merge(sources, target, as_json=as_json)


@app.command(epilog=examples("publish perfdb -o tuned.json"))
def publish(
    db: Db,
    path: Annotated[str, option("--output", "FILE", "The file to write.", "-o")],
    format: Annotated[str, option("--format", "NAME", "The file's format: json.")] = "json",
    as_json: Json = False,
) -> None:
    """Write the selected configs to a file for programs to use."""
    from warptune.cli import database

    database.publish(db, path, format, as_json=as_json)
