"""Commands that come before a run."""

from typing import Annotated

import typer

from warptune.cli.commands.app import (
    SHAPES_HELP,
    SPEC_HELP,
    Columns,
    FixedValues,
    Json,
    Spec,
    app,
    argument,
    command,
    examples,
    flag,
    option,
)
from warptune.orchestrator.model.options import DB_FORMS, DEFAULT_DB
from warptune.tasks.core.errors import OptionError


@command("init my_kernel", "init kernels/my_kernel --cuda")
def init(
    name: Annotated[str, argument("NAME", "The operation's name, which its files take too.")],
    c: Annotated[bool, flag("--c", "A C kernel. This is the default.")] = False,
    cuda: Annotated[bool, flag("--cuda", "A CUDA kernel.")] = False,
    opencl: Annotated[bool, flag("--opencl", "An OpenCL kernel.")] = False,
    triton: Annotated[bool, flag("--triton", "A Triton kernel.")] = False,
    as_json: Json = False,
) -> None:
    """Write a small spec that runs at once."""
    from warptune.cli.handlers.specs.init import run

    flags = {"c": c, "cuda": cuda, "opencl": opencl, "triton": triton}
    languages = [language for language, wanted in flags.items() if wanted]
    if len(languages) > 1:
        raise OptionError(f"--{languages[0]} and --{languages[1]} exclude each other. Give one.")
    run(name, languages[0] if languages else "c", as_json=as_json)


@command("doctor", "doctor --address head:6379 --db /shared/perfdb")
def doctor(
    db: Annotated[str, option("--db", "DB", f"The perf-db that a run would add to: {DB_FORMS}.")] = DEFAULT_DB,
    address: Annotated[str | None, option("--address", "HOST:PORT", "Check every node of this Ray cluster.")] = None,
    as_json: Json = False,
) -> None:
    """Check the set-up, and name the fix for each fault."""
    from warptune.cli.handlers.specs.doctor import run

    raise typer.Exit(run(db, address, as_json=as_json))


@app.command("list", epilog=examples("list", "list conv", "list my_spec.py --json"))
def list_operations(
    spec: Annotated[str | None, argument("SPEC", f"{SPEC_HELP}. By default, all built-ins.")] = None,
    as_json: Json = False,
) -> None:
    """List operations, their fields and their solvers."""
    from warptune.cli.handlers.specs.listing import list_operations

    list_operations(spec, as_json=as_json)


@command("shapes gemm shapes.csv", "shapes conv miopen.log")
def shapes(
    spec: Spec,
    path: Annotated[str, argument("FILE", f"{SHAPES_HELP}.")],
    operation: Annotated[
        str | None, option("--operation", "NAME", "Only this operation; by default, the one whose fields fit.")
    ] = None,
    column: Columns = None,
    values: FixedValues = None,
    as_json: Json = False,
) -> None:
    """List the geometries that a file yields."""
    from warptune.cli.handlers.specs.listing import list_shapes

    list_shapes(spec, path, operation, column or (), values or (), as_json=as_json)
