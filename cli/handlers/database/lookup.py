"""Runs `lookup`."""

import shlex
import warnings
from collections.abc import Iterator, Sequence

from warptune.cli.handlers.database.opening import on_perf_dbs
from warptune.cli.terminal.output import Output, warn, warn_of
from warptune.cli.views.entries import against_default
from warptune.storage.lookup.resolver import Answer
from warptune.storage.shapes import parse_assignments
from warptune.table import Table, TableWarning, open_published
from warptune.tasks.core.formatting import microseconds, remarks
from warptune.tasks.core.values import as_text


def run(
    path: str, operation: str, values: Sequence[str], device: str | None, spec: str | None, *, as_json: bool
) -> None:
    output = Output(as_json)
    given = parse_assignments(",".join(values), operation)
    with on_perf_dbs():
        published = open_published(path, lazy=False)
    table = Table(published, spec=spec, device=device)
    with warnings.catch_warnings(action="ignore", category=TableWarning):  # its advice is for programs
        answer = table.select(operation, **given)
    if answer.doubt:
        warn(f"warning: {answer.doubt} Give --spec.")
    warn_of(table.problems())
    output.result(answer.to_json(), (f"{label:12}{text}" for label, text in _facts(answer) if text))


def _facts(answer: Answer) -> Iterator[tuple[str, str]]:
    yield "match", answer.match
    yield "why", answer.why
    yield "operation", answer.operation
    yield "device", answer.device
    yield "geometry", as_text(answer.geometry)
    yield "solver", answer.solver
    yield "config", as_text(answer.config)
    if answer.recipe:
        yield "compiler", str(answer.recipe.get("compiler", ""))
        yield "arguments", shlex.join(map(str, answer.recipe.get("arguments") or ()))
    if answer.entry:
        yield "time", "; ".join([microseconds(answer.entry.time_us), *remarks(answer.entry)])
        yield "vs default", against_default(answer.entry)
