"""Commands that start, follow or replay a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Unpack

import typer

from warptune.cli.commands.app import (
    COMPARISONS,
    FAIL_SLOWER_HELP,
    SHAPES_HELP,
    AcrossDevices,
    Columns,
    FixedValues,
    Json,
    OnlyOperation,
    Spec,
    WholeDb,
    argument,
    command,
    flag,
    format_option,
    option,
    output_format,
    with_options,
)
from warptune.orchestrator.model.options import DB_FORMS, DEFAULT_DB, BenchKeywords, SearchKeywords, TuneKeywords
from warptune.tasks.core.errors import OptionError


@command("tune gemm --shapes shapes.csv --budget 40", "tune my_spec.py --shape 'm=128..4096*2,n=64' --time 10m")
@with_options()
def tune(
    spec: Spec,
    shapes: Annotated[list[str] | None, option("--shapes", "FILE", f"{SHAPES_HELP}. Repeatable.")] = None,
    shape: Annotated[
        list[str] | None,
        option(
            "--shape", "K=V,...", "A geometry; a value may be a range such as 128..4096*2 or 64..256+64. Repeatable."
        ),
    ] = None,
    column: Columns = None,
    values: FixedValues = None,
    operation: OnlyOperation = None,
    *,
    profile: Annotated[bool, flag("--profile", "Print where the time went.")] = False,
    detach: Annotated[bool, flag("--detach", "Go on in the background, even after the terminal closes.")] = False,
    as_json: Json = False,
    **options: Unpack[TuneKeywords],
) -> None:
    """Tune a spec, resuming from the perf-db."""
    from warptune.cli.handlers.measuring.tune import TuneRequest, run, run_detached

    request = TuneRequest(
        spec, [*map(Path, shapes or ()), *(shape or ())], operation, options, column or (), values or ()
    )
    raise typer.Exit((run_detached if detach else run)(request, as_json=as_json, profile=profile))


@command(
    "bench gemm --against release --fail-slower 5", "bench gemm --config columns=6,vectors=2 --shape m=64,n=64,k=64"
)
@with_options(db=f"The perf-db whose selected configs to re-time: {DB_FORMS}.")
def bench(
    spec: Spec,
    operation: OnlyOperation = None,
    against: Annotated[
        str | None, option("--against", "OLD", "Compare with this snapshot, tag, perf-db or published file.")
    ] = None,
    fail_slower: Annotated[
        float | None, option("--fail-slower", "PERCENT", f"{FAIL_SLOWER_HELP}; 10 with --against.")
    ] = None,
    across_devices: AcrossDevices = False,
    format: Annotated[str | None, format_option(COMPARISONS)] = None,
    config: Annotated[
        str | None, option("--config", "K=V,...", "Run only this config, or `default`, in the foreground.")
    ] = None,
    shape: Annotated[str | None, option("--shape", "K=V,...", "With --config: the geometry.")] = None,
    solver: Annotated[str | None, option("--solver", "NAME", "With --config: the solver.")] = None,
    *,
    as_json: Json = False,
    **options: Unpack[BenchKeywords],
) -> None:
    """Re-time the selected configs, or debug one trial."""
    format = output_format(format, as_json, COMPARISONS)
    if config is None:
        _refuse({"shape": shape, "solver": solver}, "goes with --config. For the default config, add --config default.")
        from warptune.cli.handlers.measuring.bench import run

        raise typer.Exit(run(spec, operation, options, against, fail_slower, across_devices, format))
    comparison = {"against": against, "fail-slower": fail_slower, "across-devices": across_devices or None}
    markdown = {"format markdown": format == "markdown" or None}
    placement = {name: options.get(name) for name in ("ranks", "cores", "address", "wait", "exclude")}
    placement["min-ranks"] = None if options.get("min_ranks") == 1 else options.get("min_ranks")
    _refuse(comparison | markdown | placement, "does not go with --config. Leave it out.")
    from warptune.cli.handlers.measuring.bench import run_one

    raise typer.Exit(run_one(spec, config, shape, solver, operation, options, as_json=format == "json"))


@command("watch perfdb", "watch perfdb --json")
def watch(db: WholeDb = DEFAULT_DB, as_json: Json = False) -> None:
    """Show the live dashboard of a perf-db's runs until they end."""
    from warptune.cli.handlers.measuring.watch import watch

    raise typer.Exit(watch(db, as_json=as_json))


@command("stop perfdb")
def stop(db: WholeDb = DEFAULT_DB, as_json: Json = False) -> None:
    """End a perf-db's runs as Ctrl-C would."""
    from warptune.cli.handlers.measuring.watch import stop

    raise typer.Exit(stop(db, as_json=as_json))


@command("replay space.parquet --budget 100 --seed 1", "replay perfdb --strategy mine.py:Climber")
@with_options(budget="Trials per geometry.")
def replay(
    space: Annotated[str, argument("SPACE", "A recorded Parquet space, a perf-db or a Kernel Tuner cache.")],
    *,
    operation: Annotated[str | None, option("--operation", "NAME", "Only this operation of a perf-db.")] = None,
    device: Annotated[str | None, option("--device", "NAME", "Only the device whose name contains this.")] = None,
    as_json: Json = False,
    **options: Unpack[SearchKeywords],
) -> None:
    """Try the search on recorded times, with no hardware."""
    from warptune.cli.handlers.measuring.replay import run

    raise typer.Exit(run(space, operation, device, options, as_json=as_json))


def _refuse(flags: Mapping[str, object], why: str) -> None:
    for name, value in flags.items():
        if value is not None:
            raise OptionError(f"--{name} {why}")
