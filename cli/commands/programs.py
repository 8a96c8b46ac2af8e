"""Commands that run a user's Triton program."""

from typing import Annotated

from warptune.cli.commands.app import app, argument, examples, flag, option

Command = Annotated[list[str], argument("-- COMMAND...", "The program and its arguments.")]
Device = Annotated[str | None, option("--device", "KIND", "interpreter: run Triton's kernels with no GPU.")]


@app.command(epilog=examples("record -o recording -- python train.py"))
def record(
    program: Command,
    output: Annotated[str, option("--output", "DIR", "The recording to make or add to.", "-o")],
    with_plain: Annotated[bool, flag("--all", "Also record jit kernels that have no autotuner.")] = False,
    device: Device = None,
) -> None:
    """Record a program's Triton launches, for `tune`."""
    from warptune.cli.handlers.programs import record

    record(program, output, with_plain, device)


@app.command(epilog=examples("run tuned.json -- python train.py"))
def run(
    path: Annotated[str, argument("FILE", "A published file, such as tuned.json.")],
    program: Command,
    strict: Annotated[bool, flag("--strict", "An unknown or edited kernel is an error.")] = False,
    misses: Annotated[str | None, option("--misses", "DIR", "Record the launches that were not tuned.")] = None,
    device: Device = None,
) -> None:
    """Run a program with tuned configs, and no autotuning."""
    from warptune.cli.handlers.programs import run

    run(program, path, strict, misses, device)
