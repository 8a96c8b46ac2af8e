"""The command that draws a perf-db as a page."""

from typing import Annotated

from warptune.cli.commands.app import Db, Json, OnlyDevice, OnlyOperation, Where, app, examples, option
from warptune.orchestrator.options import DEFAULT_DB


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
    from warptune.cli.report.command import run
    from warptune.cli.report.facts import Request

    run(Request(db=db, library=library, operation=operation, device=device, where=where or []), path, as_json=as_json)
