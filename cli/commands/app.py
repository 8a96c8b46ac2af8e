"""The Typer application, and what its commands have in common."""

from typing import Annotated, Any

import typer

from warptune.cli.output import Output

app = typer.Typer(
    help="Finds the fastest correct kernel for every problem size and device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def examples(*commands: str) -> str:
    """An epilog for `--help`."""
    lines = "\n".join(f"  warptune {command}" for command in commands)
    return f"\b\nExamples:\n{lines}"  # \b keeps the lines as they are


def option(name: str, metavar: str, help: str, *aliases: str) -> Any:
    return typer.Option(*aliases, name, metavar=metavar, help=help)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


Spec = Annotated[str, argument("SPEC", "A spec's Python file, or a built-in such as gemm.")]
Db = Annotated[str, argument("DB", "A perf-db's folder, or DB@SNAPSHOT.")]
Json = Annotated[bool, flag("--json", "Print one JSON document on stdout, and nothing else.")]


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        Output().lines([f"warptune {version('warptune')}"])
        raise typer.Exit


@app.callback(
    epilog=examples("tune gemm --budget 40", "publish perfdb -o tuned.json", "lookup tuned.json gemm m=35 n=700 k=2048")
)
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
