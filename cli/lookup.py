"""Runs `lookup`."""

from collections.abc import Iterator, Sequence

from warptune.cli.entries import against_default, remarks
from warptune.cli.output import Output
from warptune.cli.text import microseconds
from warptune.storage.published import Answer, read_published
from warptune.storage.shapes import parse_assignments
from warptune.tasks.values import as_text


def run(path: str, operation: str, values: Sequence[str], device: str | None, *, as_json: bool) -> None:
    output = Output()
    given = parse_assignments(",".join(values), operation)
    answer = read_published(path).lookup(operation, given, device)
    if as_json:
        output.document(answer.to_json())
    else:
        output.lines(f"{label:12}{text}" for label, text in _facts(answer) if text)


def _facts(answer: Answer) -> Iterator[tuple[str, str]]:
    yield "match", answer.match
    yield "why", answer.why
    yield "operation", answer.operation
    yield "device", answer.device
    yield "geometry", as_text(answer.geometry)
    yield "solver", answer.solver
    yield "config", as_text(answer.config)
    if answer.entry:
        yield "time", "; ".join([microseconds(answer.entry.time_us), *remarks(answer.entry)])
        yield "vs default", against_default(answer.entry)
