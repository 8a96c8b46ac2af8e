"""The command that runs a search with no hardware."""

from typing import Annotated

import typer

from warptune.cli.commands.app import Json, Strategy, app, argument, examples, option


@app.command(epilog=examples("replay space.parquet --budget 100 --seed 1", "replay perfdb --strategy mine.py:Climber"))
def replay(
    space: Annotated[str, argument("SPACE", "A recorded Parquet space, a perf-db or a Kernel Tuner cache.")],
    budget: Annotated[int | None, option("--budget", "N", "Trials per geometry.")] = None,
    seed: Annotated[int, option("--seed", "N", "Seed of the search.")] = 0,
    strategy: Strategy = "auto",
    operation: Annotated[str | None, option("--operation", "NAME", "Which of a perf-db's operations.")] = None,
    device: Annotated[str | None, option("--device", "NAME", "Which of its devices; a part of the name.")] = None,
    as_json: Json = False,
) -> None:
    """Try the search on recorded times, with no hardware."""
    from warptune.cli.replay import run

    raise typer.Exit(run(space, operation, device, strategy=strategy, budget=budget, seed=seed, as_json=as_json))
