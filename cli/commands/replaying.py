"""The command that runs a search with no hardware."""

from typing import Annotated

import typer

from warptune.cli.commands.app import Json, app, argument, examples, option
from warptune.orchestrator.options import STRATEGIES


@app.command(epilog=examples("replay space.parquet --budget 100 --seed 1", "replay perfdb --strategy mine.py:Climber"))
def replay(
    space: Annotated[str, argument("SPACE", "A recorded Parquet space, a perf-db or a Kernel Tuner cache.")],
    budget: Annotated[int | None, option("--budget", "N", "Trials per geometry.")] = None,
    seed: Annotated[int, option("--seed", "N", "Seed of the search.")] = 0,
    strategy: Annotated[str, option("--strategy", "NAME", f"{', '.join(STRATEGIES)} or FILE.py:NAME.")] = "auto",
    operation: Annotated[str | None, option("--operation", "NAME", "Which of a perf-db's operations.")] = None,
    device: Annotated[str | None, option("--device", "NAME", "Which of its devices; a part of the name.")] = None,
    as_json: Json = False,
) -> None:
    """Run the search on times that were recorded earlier, and say how close it comes to the best."""
    from warptune.cli.replay import run

    raise typer.Exit(run(space, operation, device, strategy=strategy, budget=budget, seed=seed, as_json=as_json))
