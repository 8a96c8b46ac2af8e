"""Commands on perf-dbs and published files."""

from typing import Annotated

import typer

from warptune.cli.commands.app import (
    COMPARISONS,
    DEVICE_HELP,
    FAIL_SLOWER_HELP,
    LISTINGS,
    WHERE_HELP,
    AcrossDevices,
    Db,
    Json,
    OnlyDevice,
    OnlyOperation,
    Where,
    WholeDb,
    app,
    argument,
    command,
    examples,
    flag,
    format_option,
    option,
    output_format,
)
from warptune.orchestrator.model.options import DB_FORMS, DEFAULT_DB
from warptune.storage.formats.registry import PUBLISHABLE
from warptune.storage.lookup.rules import METHODS
from warptune.tasks.core.errors import OptionError

_SIDE = "A perf-db, DB@SNAPSHOT or a published file."


@command(
    "show perfdb",
    "show perfdb --device H100 --where m=64 --format csv",
    "show --trials --status wrong_result --json",
    "show --why --where m=64 --config tile=16",
)
def show(
    db: Db = DEFAULT_DB,
    trials: Annotated[bool, flag("--trials", "List every trial, failed and stale ones too.")] = False,
    status: Annotated[
        list[str] | None, option("--status", "NAME", "With --trials: only this status, such as crashed. Repeatable.")
    ] = None,
    sections: Annotated[bool, flag("--sections", "List the ranks and sections of selected programs.")] = False,
    runs: Annotated[bool, flag("--runs", "List the runs, running and dead ones too.")] = False,
    why: Annotated[bool, flag("--why", "Say why one geometry's winner won, or why a config lost.")] = False,
    config: Annotated[
        str | None, option("--config", "K=V,...", "With --why: ask about this config, or `default`.")
    ] = None,
    solver: Annotated[str | None, option("--solver", "NAME", "With --why: ask about this solver.")] = None,
    spec: Annotated[str | None, option("--spec", "SPEC", "With --why: check for edits, and what it rules out.")] = None,
    operation: OnlyOperation = None,
    device: OnlyDevice = None,
    where: Where = None,
    format: Annotated[str | None, format_option(LISTINGS)] = None,
    as_json: Json = False,
) -> None:
    """List the selected configs or every trial, or say why one won."""
    from warptune.cli.handlers.database.show import show_sections, show_selected, show_trials
    from warptune.storage.queries.filters import Query

    format = output_format(format, as_json, LISTINGS)
    query = Query(db, operation, device, where or [])
    if status and not trials:
        raise OptionError("--status goes with --trials. Add it, or leave --status out.")
    if why:
        if trials or sections or runs or format == "csv":
            raise OptionError("--why does not go with --trials, --sections, --runs or --format csv. Leave those out.")
        from warptune.cli.handlers.database.why import run

        return run(query, config, solver, spec, as_json=format == "json")
    if (config, solver, spec) != (None, None, None):
        raise OptionError("--config, --solver and --spec go with --why. Add it, or leave them out.")
    if sections and (trials or runs or format == "csv"):
        raise OptionError("--sections does not go with --trials, --runs or --format csv. Leave those out.")
    if runs:
        if trials or operation or device or where or format == "csv":
            raise OptionError("--runs lists every run, and goes only with --json. Leave out the other flags.")
        from warptune.cli.handlers.measuring.watch import show_runs  # it imports the scheduler

        return show_runs(db, as_json=format == "json")
    if trials:
        return show_trials(query, format, status or ())
    (show_sections if sections else show_selected)(query, format)


@command("merge node1/perfdb node2/perfdb -o perfdb", "merge gfx90a68.HIP.fdb.txt -o perfdb")
def merge(
    sources: Annotated[
        list[str],
        argument("SOURCE", "Perf-dbs, DB@SNAPSHOT, or files that MIOpen, Kernel Tuner or perf_dispatch wrote."),
    ],
    target: Annotated[str, option("--output", "DB", f"The perf-db to make or add to: {DB_FORMS}.", "-o")],
    as_json: Json = False,
) -> None:
    """Join perf-dbs and other tools' results into one."""
    from warptune.cli.handlers.database.upkeep import run_merge

    run_merge(sources, target, as_json=as_json)


@command("diff tuned.json perfdb", "diff perfdb@v1 perfdb --format markdown --fail-slower 5")
def diff(
    old: Annotated[str, argument("OLD", _SIDE)],
    new: Annotated[str, argument("NEW", _SIDE)],
    format: Annotated[str | None, format_option(COMPARISONS)] = None,
    fail_slower: Annotated[float | None, option("--fail-slower", "PERCENT", f"{FAIL_SLOWER_HELP}.")] = None,
    across_devices: AcrossDevices = False,
    as_json: Json = False,
) -> None:
    """Compare two sets of selected configs."""
    from warptune.cli.handlers.database.diff import run

    raise typer.Exit(run(old, new, output_format(format, as_json, COMPARISONS), fail_slower, across_devices))


@command(
    "publish perfdb -o tuned.json --dry-run",
    "publish perfdb@v1 -o tuned.h --format c-header",
    "publish perfdb -o configs/ --format vllm --where E=8",
)
def publish(
    db: Db = DEFAULT_DB,
    *,
    path: Annotated[str, option("--output", "FILE", "The file to write.", "-o")],
    format: Annotated[str | None, format_option(list(PUBLISHABLE))] = None,
    max_configs: Annotated[
        int | None, option("--max-configs", "N", "Use only the N configs that lose least, per operation and device.")
    ] = None,
    rule: Annotated[
        str | None,
        option("--rule", "NAME", f"How to predict: {', '.join(METHODS)}. By default, the best.", choices=list(METHODS)),
    ] = None,
    force: Annotated[bool, flag("--force", "Replace the file even if the new one covers less or is slower.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Show what would be written, and change nothing.")] = False,
    operation: Annotated[str | None, option("--operation", "NAME", "Only this operation. Not for json.")] = None,
    device: Annotated[str | None, option("--device", "NAME", f"{DEVICE_HELP}. Not for json.")] = None,
    where: Annotated[list[str] | None, option("--where", "K=V,...", f"{WHERE_HELP}. For other tools' formats.")] = None,
    solver: Annotated[str | None, option("--solver", "NAME", "Only this solver. For other tools' formats.")] = None,
    as_json: Json = False,
) -> None:
    """Write the selected configs to a file for programs to use."""
    from warptune.cli.handlers.database.publish import run

    filters = {"operation": operation, "device": device, "where": where or (), "solver": solver}
    options = {"format": "json" if format is None else format, "max_configs": max_configs, "rule": rule, "force": force}
    raise typer.Exit(run(db, path, dry_run=dry_run, as_json=as_json, **options, **filters))


@command("report perfdb -o report.html", "report perfdb@v1 --operation gemm --device H100")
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
    """Draw speed-ups, searches and failures as one HTML page."""
    from warptune.cli.handlers.database.report import run
    from warptune.storage.queries.filters import Query

    run(Query(db, operation, device, where or []), library, path, as_json=as_json)


@command("lookup tuned.json gemm m=1024 n=700 k=512", "lookup perfdb my_kernel n=1000")
def lookup(
    path: Annotated[str, argument("FILE", "A published file, or a perf-db as it would be published now.")],
    operation: Annotated[str, argument("OPERATION", "The operation's name.")],
    values: Annotated[list[str] | None, argument("K=V", "The geometry, apart or joined by commas.")] = None,
    device: Annotated[
        str | None, option("--device", "NAME", "Answer for the device whose name contains this, or for a kind.")
    ] = None,
    spec: Annotated[str | None, option("--spec", "SPEC", "Check the answer against this spec or built-in.")] = None,
    as_json: Json = False,
) -> None:
    """Say which config a program would get, and why."""
    from warptune.cli.handlers.database.lookup import run

    run(path, operation, values or [], device, spec, as_json=as_json)


upkeep = typer.Typer(
    help="Name, check, tidy and prune a perf-db.",
    no_args_is_help=True,
    rich_markup_mode=None,
    epilog=examples("db tag perfdb v1", "db verify perfdb --json"),
)
app.add_typer(upkeep, name="db")


@upkeep.command(epilog=examples("db snapshots perfdb"))
def snapshots(db: WholeDb = DEFAULT_DB, as_json: Json = False) -> None:
    """List the snapshots and tags, oldest first."""
    from warptune.cli.handlers.database.upkeep import run_snapshots

    run_snapshots(db, as_json=as_json)


@upkeep.command(epilog=examples("db tag perfdb v1", "db tag perfdb@merge-5d41402abc4b2a76 v2"))
def tag(db: Db, name: Annotated[str, argument("NAME", "To use later as DB@NAME.")], as_json: Json = False) -> None:
    """Give the present state, or a snapshot, a lasting name."""
    from warptune.cli.handlers.database.upkeep import run_tag

    run_tag(db, name, as_json=as_json)


@upkeep.command(epilog=examples("db untag perfdb v1"))
def untag(db: WholeDb, name: Annotated[str, argument("NAME", "The tag.")], as_json: Json = False) -> None:
    """Remove a tag, so that prune can delete the rows kept for it."""
    from warptune.cli.handlers.database.upkeep import run_untag

    run_untag(db, name, as_json=as_json)


@upkeep.command(epilog=examples("db verify perfdb"))
def verify(db: WholeDb = DEFAULT_DB, as_json: Json = False) -> None:
    """Read every file. Status 1 if any is damaged or missing."""
    from warptune.cli.handlers.database.upkeep import run_verify

    raise typer.Exit(run_verify(db, as_json=as_json))


@upkeep.command(epilog=examples("db compact perfdb"))
def compact(db: WholeDb = DEFAULT_DB, as_json: Json = False) -> None:
    """Join small files. Safe while the perf-db is in use."""
    from warptune.cli.handlers.database.upkeep import run_compact

    run_compact(db, as_json=as_json)


@upkeep.command(epilog=examples("db prune perfdb --dry-run", "db prune perfdb --keep 60"))
def prune(
    db: WholeDb = DEFAULT_DB,
    keep: Annotated[int, option("--keep", "N", "Keep the newest N runs whole.")] = 30,
    dry_run: Annotated[bool, flag("--dry-run", "Show what would be dropped, and change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Drop old history. What is selected, and every tag, stay as they are."""
    from warptune.cli.handlers.database.upkeep import run_prune

    run_prune(db, keep, dry_run=dry_run, as_json=as_json)
