"""The Typer application, and what its commands have in common."""

import glob
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar, get_args

import typer

from warptune.cli.terminal.output import Output
from warptune.orchestrator.model.options import DB_FORMS, FIELDS
from warptune.tasks.builtins import NAMES
from warptune.tasks.core.errors import OptionError, suggest

LISTINGS = ("table", "csv", "json")
COMPARISONS = ("table", "markdown", "json")
SPEC_HELP = "A spec's Python file, a built-in such as gemm, or a recording"
SHAPES_HELP = "A table, JSON or another tool's log of geometries"
FAIL_SLOWER_HELP = "Status 1 if any geometry is slower by more than this"
DEVICE_HELP = "Only devices whose name contains this"
WHERE_HELP = "Only geometries with these values. Repeatable"

F = TypeVar("F", bound=Callable[..., None])

app = typer.Typer(
    help="Finds the fastest correct kernel for every problem size and device.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PATHS = ("DB", "DIR", "FILE", "NEW", "OLD", "SOURCE", "SPACE")


def examples(*commands: str) -> str:
    """An epilog for `--help`."""
    lines = "\n".join(f"  warptune {command}" for command in commands)
    return f"\b\nExamples:\n{lines}"  # \b keeps the lines as they are


def command(*lines: str) -> Callable[[F], F]:
    """Adds a command, with example command lines for its `--help`."""
    return app.command(epilog=examples(*lines))


def option(name: str, metavar: str, help: str, *aliases: str, choices: Sequence[str] = ()) -> Any:
    """A flag that takes a value. `choices` are for the shell's completion."""
    return typer.Option(*aliases, name, metavar=metavar, help=help, autocompletion=completer(metavar, choices))


def format_option(known: Sequence[str]) -> Any:
    first, *others, last = known
    return option("--format", "NAME", f"{', '.join([f'{first} (the default)', *others])} or {last}.", choices=known)


def output_format(format: str | None, as_json: bool, known: Sequence[str]) -> str:
    """The checked value of `--format`, where `--json` is short for `--format json`."""
    if format is None:
        return "json" if as_json else "table"
    if format not in known:
        raise OptionError(f"--format: unknown value {format!r}. {suggest(format, known)}")
    if as_json and format != "json":
        raise OptionError(f"--format {format} and --json exclude each other. Give one.")
    return format


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False, autocompletion=completer(metavar))


def with_options(**helps: str) -> Callable[[F], F]:
    """Gives a command a flag for each key of its `**options`, listed before its own keyword-only flags.

    `helps` replace the flags' usual help, by keyword.
    """

    def decorate(function: F) -> F:
        *own, gathered = inspect.signature(function).parameters.values()
        keys = get_args(gathered.annotation)[0].__annotations__
        added = [_parameter(keyword, helps) for keyword in FIELDS if keyword in keys]
        vars(function)["__signature__"] = inspect.Signature(sorted([*added, *own], key=lambda one: one.kind))
        return function

    return decorate


def _parameter(keyword: str, helps: dict[str, str]) -> inspect.Parameter:
    name, metavar, help, choices = get_args(FIELDS[keyword].type)[1]
    help = helps.get(keyword, help)
    default: Any = FIELDS[keyword].default
    kind: Any = {"": bool, "N": int}.get(metavar, str)
    if default == ():
        kind, default = list[str], None
    elif kind is str and default is not None:
        default = f"{default:g}" if isinstance(default, float) else str(default)
    annotation = Annotated[kind, option(name, metavar, help, choices=choices) if metavar else flag(name, help)]
    return inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def completer(metavar: str, choices: Sequence[str] = ()) -> Callable[[str], list[str]] | None:
    """What the shell offers for a flag's value. It runs no spec, since a Tab must not run code."""
    if choices:
        return lambda incomplete: [choice for choice in choices if choice.startswith(incomplete)]
    return _specs if metavar == "SPEC" else _any_path if metavar in _PATHS else None


def _specs(incomplete: str) -> list[str]:
    built_in = [name for name in NAMES if name.startswith(incomplete)]
    if not built_in:
        return _any_path(incomplete)
    return built_in + [path for path in _paths(incomplete) if path.endswith((".py", os.sep))]


def _any_path(incomplete: str) -> list[str]:
    """Completes a path for fish. Given nothing, other shells complete paths themselves, and better."""
    return _paths(incomplete) if os.environ.get("_WARPTUNE_COMPLETE") == "complete_fish" else []


def _paths(incomplete: str) -> list[str]:
    return sorted(path + os.sep * os.path.isdir(path) for path in glob.glob(f"{glob.escape(incomplete)}*"))


Spec = Annotated[str, argument("SPEC", f"{SPEC_HELP}.")]
Db = Annotated[str, argument("DB", f"A perf-db: {DB_FORMS}. DB@SNAPSHOT reads a snapshot.")]
WholeDb = Annotated[str, argument("DB", f"A perf-db: {DB_FORMS}.")]
Columns = Annotated[
    list[str] | None, option("--column", "OLD=FIELD", "Read a shape file's column as this field. Repeatable.")
]
FixedValues = Annotated[
    list[str] | None, option("--set", "K=V,...", "Give a field one value in every geometry. Repeatable.")
]
OnlyOperation = Annotated[str | None, option("--operation", "NAME", "Only this operation.")]
OnlyDevice = Annotated[str | None, option("--device", "NAME", f"{DEVICE_HELP}.")]
Where = Annotated[list[str] | None, option("--where", "K=V,...", f"{WHERE_HELP}.")]
AcrossDevices = Annotated[bool, flag("--across-devices", "Compare results from two different devices.")]
Json = Annotated[bool, flag("--json", "Print one JSON document on stdout, and nothing else.")]


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        Output().lines([f"warptune {version('warptune')}"])
        raise typer.Exit


@app.callback(
    epilog=examples(
        "init my_kernel", "tune my_kernel.py", "publish perfdb -o tuned.json", "lookup tuned.json my_kernel n=1000"
    )
)
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
