"""Runs `publish`."""

from collections.abc import Iterator
from typing import Any

from warptune.cli.handlers.database import diff
from warptune.cli.handlers.database.opening import on_perf_dbs
from warptune.cli.terminal.output import Exit, Output, warn
from warptune.database.publishing import GateError, PublishResult, publish, refusal
from warptune.storage.lookup.rules import METHODS
from warptune.tasks.core.formatting import count


def run(db: str, path: str, *, dry_run: bool, as_json: bool, **keywords: Any) -> Exit:
    output = Output(as_json)
    try:
        with on_perf_dbs():
            result = publish(db, path, dry_run=dry_run, **keywords)
    except GateError as error:
        result = error.result
    output.result(result.to_json(changes=dry_run and as_json), _lines(result, dry_run))
    if not result.passes:
        warn("failed: " + "\n".join(refusal(result, db, dry_run=dry_run)))
    return Exit.DONE if result.passes else Exit.FAILED


def _lines(result: PublishResult, dry_run: bool) -> Iterator[str]:
    totals = [result.diff.sentence] if result.is_compared else []
    if dry_run:
        yield from diff.table(result.diff.notable, {}) if result.is_compared else ()
        yield from (*totals, *_heuristics(result), f"{result.path} was not written.")
    elif result.written:
        how = f", rolling back to {result.rollback}" if result.rollback else ""
        yield from (f"Published {count(result.entries, 'config')} to {result.path}{how}.", *totals)
        yield from _heuristics(result)


def _heuristics(result: PublishResult) -> Iterator[str]:
    for limit in result.limits:
        yield f"{limit.operation} on {limit.device}: {count(limit.configs, 'config')}, losing {limit.loss:.1%}."
        if limit.dropped:
            yield f"  No entry for {count(limit.dropped, 'geometry')}, where none is known to work."
    for report in result.heuristics:
        yield f"{report.operation} on {report.device}: predicting by {METHODS[report.method]}."
        losses = ", ".join(f"{name} {loss:.1%}" for name, loss in report.losses.items())
        yield f"  Loss on {report.held_out} held-out geometries: {losses}."
        if report.measured < 1:
            yield f"  {1 - report.measured:.0%} of its predictions were never timed there, so their loss is estimated."
