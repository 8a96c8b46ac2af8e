"""Commands that answer a question about a file."""

from typing import Annotated

from warptune.cli.commands.app import Json, Spec, app, argument, examples, option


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
    from warptune.cli.lookup import run

    run(path, operation, values or [], device, spec, as_json=as_json)


@app.command(epilog=examples("shapes gemm shapes.csv", "shapes conv miopen.log"))
def shapes(
    spec: Spec,
    path: Annotated[str, argument("FILE", "A table, JSON, or another tool's log.")],
    operation: Annotated[str | None, option("--operation", "NAME", "Which of the spec's operations it is for.")] = None,
    as_json: Json = False,
) -> None:
    """List the geometries that a file yields."""
    from warptune.cli.shapes import run

    run(spec, path, operation, as_json=as_json)
