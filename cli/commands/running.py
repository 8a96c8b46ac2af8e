"""Commands that measure."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from warptune.cli import formats
from warptune.cli.commands.app import (
    AcrossDevices,
    Json,
    OnlyOperation,
    Spec,
    Strategy,
    app,
    argument,
    examples,
    flag,
    format_option,
    option,
)
from warptune.orchestrator.options import DEFAULT_DB, DEFAULT_TIMEOUT_S, DEVICES, OBJECTIVES
from warptune.tasks.errors import OptionError

Timeout = Annotated[str, option("--timeout", "SECONDS", "Limit for one run of a kernel.")]
DeviceKind = Annotated[str, option("--device", "KIND", f"One of: {', '.join(DEVICES)}.", choices=DEVICES)]
Ranks = Annotated[int | None, option("--ranks", "N", "How many benchmark actors to use.")]
Cores = Annotated[int | None, option("--cores", "N", "Cores for each CPU rank.")]
Address = Annotated[str | None, option("--address", "HOST:PORT", "Join this Ray cluster.")]
Cold = Annotated[bool, flag("--cold", "Time with cold hardware caches.")]
LiveDb = Annotated[str, argument("DB", "The perf-db's folder, here or on a shared file system.")]


@app.command(
    epilog=examples(
        "tune gemm --shapes shapes.csv --budget 40", "tune my_spec.py --shape 'm=128..4096*2,n=64' --time 10m"
    )
)
def tune(
    spec: Spec,
    shapes: Annotated[
        list[str] | None, option("--shapes", "FILE", "A table, JSON or another tool's log of geometries. Repeatable.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        option(
            "--shape", "K=V,...", "A geometry; a value may be a range such as 128..4096*2 or 64..256+64. Repeatable."
        ),
    ] = None,
    operation: OnlyOperation = None,
    solver: Annotated[list[str] | None, option("--solver", "NAME", "Tune only this solver. Repeatable.")] = None,
    db: Annotated[str, option("--db", "DIR", "The perf-db to resume from and add to.")] = DEFAULT_DB,
    strategy: Strategy = "auto",
    objective: Annotated[
        str, option("--objective", "NAME", "What to minimise: time, or energy on a GPU.", choices=OBJECTIVES)
    ] = "time",
    budget: Annotated[
        int | None, option("--budget", "N", "Trials per geometry, those in the perf-db included.")
    ] = None,
    time: Annotated[
        str | None, option("--time", "DURATION", "Limit for the whole run, such as 90s, 10m or 1h30m.")
    ] = None,
    timeout: Timeout = f"{DEFAULT_TIMEOUT_S:g}",
    device: DeviceKind = "auto",
    ranks: Ranks = None,
    cores: Cores = None,
    address: Address = None,
    shard: Annotated[str | None, option("--shard", "I/N", "Do part I of N of the job; merge joins the parts.")] = None,
    seed: Annotated[int, option("--seed", "N", "Seed of the search.")] = 0,
    retune: Annotated[bool, flag("--retune", "Measure afresh what the perf-db already holds.")] = False,
    cold: Cold = False,
    cooldown: Annotated[str, option("--cooldown", "SECONDS", "Rest after each trial.")] = "0",
    compile_only: Annotated[bool, flag("--compile-only", "Fill the binary cache, and measure nothing.")] = False,
    arch: Annotated[
        list[str] | None, option("--arch", "sm_NN", "With --compile-only: a GPU that is not here. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Print what would be measured, and stop.")] = False,
    profile: Annotated[bool, flag("--profile", "Print where the time went.")] = False,
    detach: Annotated[bool, flag("--detach", "Go on in the background, even after the terminal closes.")] = False,
    as_json: Json = False,
) -> None:
    """Tune a spec, resuming from the perf-db."""
    from warptune.cli.detach import run as run_detached
    from warptune.cli.tune import run

    status = (run_detached if detach else run)(
        spec,
        as_json=as_json,
        profile=profile,
        shapes=[*map(Path, shapes or ()), *(shape or ())],
        operation=operation,
        solvers=solver or (),
        db=db,
        strategy=strategy,
        objective=objective,
        budget=budget,
        time=time,
        timeout=timeout,
        device=device,
        ranks=ranks,
        cores=cores,
        address=address,
        shard=shard,
        seed=seed,
        retune=retune,
        cold=cold,
        cooldown=cooldown,
        compile_only=compile_only,
        archs=arch or (),
        dry_run=dry_run,
    )
    raise typer.Exit(status)


@app.command(
    epilog=examples(
        "bench gemm --against release --fail-slower 5", "bench gemm --config columns=6,vectors=2 --shape m=64,n=64,k=64"
    )
)
def bench(
    spec: Spec,
    db: Annotated[str, option("--db", "DIR", "The perf-db whose winners to re-time.")] = DEFAULT_DB,
    operation: OnlyOperation = None,
    against: Annotated[
        str | None, option("--against", "OLD", "Compare with this snapshot, tag, perf-db or published file.")
    ] = None,
    fail_slower: Annotated[
        float | None, option("--fail-slower", "PERCENT", "Status 1 if any is this much slower; 10 with --against.")
    ] = None,
    across_devices: AcrossDevices = False,
    format: Annotated[str | None, format_option(formats.COMPARISONS)] = None,
    config: Annotated[
        str | None, option("--config", "K=V,...", "Run only this config, or `default`, in the foreground.")
    ] = None,
    shape: Annotated[str | None, option("--shape", "K=V,...", "With --config: the geometry.")] = None,
    solver: Annotated[str | None, option("--solver", "NAME", "With --config: the solver.")] = None,
    timeout: Timeout = f"{DEFAULT_TIMEOUT_S:g}",
    device: DeviceKind = "auto",
    ranks: Ranks = None,
    cores: Cores = None,
    address: Address = None,
    cold: Cold = False,
    as_json: Json = False,
) -> None:
    """Re-time the selected configs, or debug one trial."""
    format = formats.printed(format, as_json, formats.COMPARISONS)
    placement = {"ranks": ranks, "cores": cores, "address": address}
    shared: dict[str, Any] = {"operation": operation, "timeout": timeout, "device": device, "cold": cold}
    if config is None:
        _refuse({"shape": shape, "solver": solver}, "goes with --config. For the default config, add --config default.")
        from warptune.cli.bench import run

        raise typer.Exit(run(spec, db, against, fail_slower, across_devices, format, **shared, **placement))
    comparison = {"against": against, "fail-slower": fail_slower, "across-devices": across_devices or None}
    markdown = {"format markdown": format == "markdown" or None}
    _refuse(comparison | markdown | placement, "does not go with --config. Leave it out.")
    from warptune.cli.one_trial import run as run_one

    raise typer.Exit(run_one(spec, config, shape=shape, solver=solver, **shared, as_json=format == "json"))


@app.command(epilog=examples("watch perfdb", "watch perfdb --json"))
def watch(db: LiveDb = DEFAULT_DB, as_json: Json = False) -> None:
    """Show the live dashboard of a perf-db's runs until they end."""
    from warptune.cli.watch import watch

    raise typer.Exit(watch(db, as_json=as_json))


@app.command(epilog=examples("stop perfdb"))
def stop(db: LiveDb = DEFAULT_DB, as_json: Json = False) -> None:
    """End a perf-db's runs as Ctrl-C would."""
    from warptune.cli.watch import stop

    raise typer.Exit(stop(db, as_json=as_json))


def _refuse(flags: Mapping[str, object], why: str) -> None:
    for name, value in flags.items():
        if value is not None:
            raise OptionError(f"--{name} {why}")
