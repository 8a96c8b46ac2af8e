"""Commands that answer a question about a perf-db or a file, and measure nothing."""

from typing import Annotated, Unpack

import typer

from warptune.cli.commands.app import (
    Db,
    Json,
    OnlyDevice,
    OnlyOperation,
    Spec,
    Where,
    app,
    argument,
    examples,
    option,
    with_options,
)
from warptune.orchestrator.model.options import DEFAULT_DB, SearchKeywords


@app.command(epilog=examples("report perfdb -o report.html", "report perfdb@v1 --operation gemm --device H100"))
def report(
    db: Db = DEFAULT_DB,
    path: Annotated[str, option("--output", "FILE", "The page to write.", "-o")] = "report.html",
    library: Annotated[
        str | None, option("--library", "NAME", "The solver to compare with, if it is not named library.")
    ] = None,
    operation: OnlyOperation = None,
    device: OnlyDevice = None,
    where: Where = None,
    as_json: Json = False,
) -> None:
    """Draw speed-ups, rooflines and failures as one HTML page."""
    from warptune.cli.handlers.database.report import run
    from warptune.cli.report.facts import ReportRequest

    run(
        ReportRequest(db=db, library=library, operation=operation, device=device, where=where or []),
        path,
        as_json=as_json,
    )


@app.command(epilog=examples("lookup tuned.json gemm m=1024 n=700 k=512"))
def lookup(
    path: Annotated[str, argument("FILE", "A file that publish wrote.")],
    operation: Annotated[str, argument("OPERATION", "The operation's name.")],
    values: Annotated[list[str] | None, argument("K=V", "The geometry, apart or joined by commas.")] = None,
    device: Annotated[str | None, option("--device", "NAME", "Ask for this device instead of this machine's.")] = None,
    spec: Annotated[str | None, option("--spec", "SPEC", "Check the answer against this spec or built-in.")] = None,
    as_json: Json = False,
) -> None:
    """Say which config a program would get, and why."""
    from warptune.cli.handlers.database.lookup import run

    run(path, operation, values or [], device, spec, as_json=as_json)


@app.command(epilog=examples("shapes gemm shapes.csv", "shapes conv miopen.log"))
def shapes(
    spec: Spec,
    path: Annotated[str, argument("FILE", "A table, JSON, or another tool's log.")],
    operation: Annotated[str | None, option("--operation", "NAME", "Which of the spec's operations it is for.")] = None,
    as_json: Json = False,
) -> None:
    """List the geometries that a file yields."""
    from warptune.cli.handlers.specs.listing import list_shapes

    list_shapes(spec, path, operation, as_json=as_json)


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
    from warptune.cli.handlers.measuring.replay import run

    raise typer.Exit(run(space, operation, device, options, as_json=as_json))
