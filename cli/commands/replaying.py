"""The command that runs a search with no hardware."""

from typing import Annotated, Unpack

import typer

from warptune.cli.commands.app import Json, app, argument, examples, option, with_options
from warptune.orchestrator.options import SearchKeywords


@app.command(epilog=examples("replay space.parquet --budget 100 --seed 1", "replay perfdb --strategy mine.py:Climber"))
@with_options(budget="Trials per geometry.")
def replay(
    space: Annotated[str, argument("SPACE", "A recorded Parquet space, a perf-db or a Kernel Tuner cache.")],
    *,
    operation: Annotated[str | None, option("--operation", "NAME", "Which of a perf-db's operations.")] = None,
    device: Annotated[str | None, option("--device", "NAME", "Which of its devices; a part of the name.")] = None,
    as_json: Json = False,
    **options: Unpack[SearchKeywords],
) -> None:
    """Try the search on recorded times, with no hardware."""
    from warptune.cli.replay import run

    raise typer.Exit(run(space, operation, device, options, as_json=as_json))
