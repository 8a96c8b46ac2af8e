"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from warptune.cli.output import Output
from warptune.orchestrator.options import DEFAULT_DB, DEFAULT_TIMEOUT_S, DEVICES, STRATEGIES

app = typer.Typer(
    help="Finds the fastest correct kernel for every problem size and device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_EXAMPLES = {
    "tune": ["gemm --shapes shapes.csv --budget 40", "my_spec.py --shape 'm=128..4096*2,n=64' --time 10m"],
    "show": ["perfdb", "perfdb --trials --json"],
    "merge": ["node1/perfdb node2/perfdb -o perfdb"],
    "publish": ["perfdb -o tuned.json"],
    "lookup": ["tuned.json gemm m=1024 n=700 k=512"],
    "shapes": ["gemm shapes.csv"],
}


def _examples(*commands: str) -> str:
    lines = "\n".join(f"  warptune {command} {example}" for command in commands for example in _EXAMPLES[command])
    return f"\b\nExamples:\n{lines}"  # \b keeps the lines as they are


def _option(name: str, metavar: str, help: str, *aliases: str) -> Any:
    return typer.Option(*aliases, name, metavar=metavar, help=help)


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def _argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


Spec = Annotated[str, _argument("SPEC", "A spec's Python file, or a built-in such as gemm.")]
Db = Annotated[str, _argument("DB", "A perf-db's folder, or DB@SNAPSHOT.")]
Json = Annotated[bool, _flag("--json", "Print one JSON document on stdout, and nothing else.")]


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        Output().lines([f"warptune {version('warptune')}"])
        raise typer.Exit


@app.callback(epilog=_examples(*_EXAMPLES))
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog=_examples("tune"))
def tune(
    spec: Spec,
    shapes: Annotated[
        list[str] | None, _option("--shapes", "FILE", "A CSV, TSV or JSON file of geometries. Repeatable.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        _option(
            "--shape", "K=V,...", "A geometry; a value may be a range such as 128..4096*2 or 64..256+64. Repeatable."
        ),
    ] = None,
    solver: Annotated[list[str] | None, _option("--solver", "NAME", "Tune only this solver. Repeatable.")] = None,
    db: Annotated[str, _option("--db", "DIR", "The perf-db to resume from and add to.")] = DEFAULT_DB,
    strategy: Annotated[str, _option("--strategy", "NAME", f"One of: {', '.join(STRATEGIES)}.")] = "auto",
    budget: Annotated[
        int | None, _option("--budget", "N", "Trials per geometry, those in the perf-db included.")
    ] = None,
    time: Annotated[
        str | None, _option("--time", "DURATION", "Limit for the whole run, such as 90s, 10m or 1h30m.")
    ] = None,
    timeout: Annotated[str, _option("--timeout", "SECONDS", "Limit for one trial.")] = f"{DEFAULT_TIMEOUT_S:g}",
    device: Annotated[str, _option("--device", "KIND", f"One of: {', '.join(DEVICES)}.")] = "auto",
    ranks: Annotated[int | None, _option("--ranks", "N", "How many benchmark actors to use.")] = None,
    cores: Annotated[int | None, _option("--cores", "N", "Cores for each CPU rank.")] = None,
    address: Annotated[str | None, _option("--address", "HOST:PORT", "Join this Ray cluster.")] = None,
    seed: Annotated[int, _option("--seed", "N", "Seed of the search.")] = 0,
    retune: Annotated[bool, _flag("--retune", "Measure afresh what the perf-db already holds.")] = False,
    cold: Annotated[bool, _flag("--cold", "Time with cold hardware caches.")] = False,
    cooldown: Annotated[str, _option("--cooldown", "SECONDS", "Rest after each trial.")] = "0",
    compile_only: Annotated[bool, _flag("--compile-only", "Fill the binary cache, and measure nothing.")] = False,
    arch: Annotated[
        list[str] | None, _option("--arch", "sm_NN", "With --compile-only: a GPU that is not here. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, _flag("--dry-run", "Print what would be measured, and stop.")] = False,
    profile: Annotated[bool, _flag("--profile", "Print where the time went.")] = False,
    as_json: Json = False,
) -> None:
    """Tune a spec, resuming from the perf-db."""
    from warptune.cli.tune import run

    status = run(
        spec,
        as_json=as_json,
        profile=profile,
        shapes=[*map(Path, shapes or ()), *(shape or ())],
        solvers=solver or (),
        db=db,
        strategy=strategy,
        budget=budget,
        time=time,
        timeout=timeout,
        device=device,
        ranks=ranks,
        cores=cores,
        address=address,
        seed=seed,
        retune=retune,
        cold=cold,
        cooldown=cooldown,
        compile_only=compile_only,
        archs=arch or (),
        dry_run=dry_run,
    )
    raise typer.Exit(status)


@app.command(epilog=_examples("show"))
def show(
    db: Db = DEFAULT_DB,
    trials: Annotated[bool, _flag("--trials", "List every trial, failed and stale ones too.")] = False,
    as_json: Json = False,
) -> None:
    """List the selected configs, or every trial."""
    from warptune.cli import database

    (database.show_trials if trials else database.show_selected)(db, as_json=as_json)


@app.command(epilog=_examples("merge"))
def merge(
    sources: Annotated[list[str], _argument("SOURCE...", "Perf-dbs, each a folder or DB@SNAPSHOT.")],
    target: Annotated[str, _option("--output", "DB", "The perf-db to add to; made if missing.", "-o")],
    as_json: Json = False,
) -> None:
    """Join perf-dbs into one."""
    from warptune.cli import database

    database.merge(sources, target, as_json=as_json)


@app.command(epilog=_examples("publish"))
def publish(
    db: Db,
    path: Annotated[str, _option("--output", "FILE", "The file to write.", "-o")],
    format: Annotated[str, _option("--format", "NAME", "The file's format: json.")] = "json",
    as_json: Json = False,
) -> None:
    """Write the selected configs to a file for programs to use."""
    from warptune.cli import database

    database.publish(db, path, format, as_json=as_json)


@app.command(epilog=_examples("lookup"))
def lookup(
    path: Annotated[str, _argument("FILE", "A file that publish wrote.")],
    operation: Annotated[str, _argument("OPERATION", "The operation's name.")],
    values: Annotated[list[str] | None, _argument("K=V...", "The geometry, apart or joined by commas.")] = None,
    device: Annotated[str | None, _option("--device", "NAME", "Ask for this device instead of this machine's.")] = None,
    as_json: Json = False,
) -> None:
    """Say which config a program would get, and why."""
    from warptune.cli.lookup import run

    run(path, operation, values or [], device, as_json=as_json)


@app.command(epilog=_examples("shapes"))
def shapes(
    spec: Spec,
    path: Annotated[str, _argument("FILE", "A CSV, TSV, JSON or JSON Lines file.")],
    operation: Annotated[
        str | None, _option("--operation", "NAME", "Which of the spec's operations it is for.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the geometries that a file yields."""
    from warptune.cli.shapes import run

    run(spec, path, operation, as_json=as_json)
