"""The command that draws a perf-db as a page."""

from typing import Annotated

from warptune.cli.commands.app import Db, Json, app, examples, option
from warptune.orchestrator.options import DEFAULT_DB


@app.command(epilog=examples("report perfdb -o report.html", "report perfdb@v1 --operation gemm --device H100"))
def report(
    db: Db = DEFAULT_DB,
    path: Annotated[
        str, option("--output", "FILE", "The page to write; report.html by default.", "-o")
    ] = "report.html",
    library: Annotated[
        str | None, option("--library", "NAME", "The solver to compare with, if it is not named library.")
    ] = None,
    operation: Annotated[str | None, option("--operation", "NAME", "Only this operation.")] = None,
    device: Annotated[str | None, option("--device", "NAME", "Only devices whose name contains this.")] = None,
    where: Annotated[list[str] | None, option("--where", "K=V,...", "Only geometries with these values.")] = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page of speed-ups, rooflines, winners, time lines and failures."""
    from warptune.cli.report.command import run
    from warptune.cli.report.facts import Request

    run(Request(db=db, library=library, operation=operation, device=device, where=where or []), path, as_json=as_json)
