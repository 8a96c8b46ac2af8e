"""Runs `merge`."""

from collections.abc import Iterator, Sequence

from warptune.cli.database import collect_rarely
from warptune.cli.layout import INDENT
from warptune.cli.output import Output, warn, warn_of
from warptune.cli.text import choice, count, microjoules, microseconds
from warptune.storage.merging import MergeReport, merge
from warptune.storage.reviewing import Conflict
from warptune.tasks.values import as_text

_CONFLICTS_LISTED = 20


def run(sources: Sequence[str], target: str, *, as_json: bool) -> None:
    output = Output()
    collect_rarely()
    report = merge(sources, target)
    for note in report.notes:
        warn(f"note: {note}")
    warn_of(report.problems)
    if as_json:
        output.document(report.to_json())
    else:
        output.lines([f"Merged {count(len(sources), 'source')} into {target}.", *_lines(report, target)])


def _lines(report: MergeReport, target: str) -> Iterator[str]:
    yield f"  runs:   {report.new_runs:,} new, {report.duplicate_runs:,} already there"
    yield f"  trials: {report.new_trials:,} new, {report.duplicate_trials:,} already there"
    yield f"  finals: {report.new_finals:,} new, {report.duplicate_finals:,} already there"
    yield f"Stale in {target}: {count(report.stale_trials, 'trial')} and {count(report.stale_finals, 'final')}."
    listed = [*map(_conflict, report.conflicts), *([f"  {line}"] for line in report.import_conflicts)]
    yield f"In conflict: {len(listed):,}."
    for lines in listed[:_CONFLICTS_LISTED]:
        yield from lines
    if len(listed) > _CONFLICTS_LISTED:
        yield f"  ... and {len(listed) - _CONFLICTS_LISTED:,} more, which --json lists"
    yield f"Snapshot: {target}@{report.snapshot}"


def _conflict(conflict: Conflict) -> list[str]:
    selected = choice(conflict.solver, conflict.config or {}) if conflict.solver else "nothing"
    lines = [f"  {conflict.operation} on {conflict.device}, {as_text(conflict.geometry)}: selected {selected}"]
    for one in conflict.winners:
        origin = f"run {one.run}" + (f" on {one.host}" if one.host else "")
        wrong = ", but proved wrong" if one.wrong else ""
        score = microjoules(one.energy_uj) if one.energy_uj else microseconds(one.time_us)
        lines.append(f"{INDENT}{choice(one.solver, one.config)} won at {score} in {origin}{wrong}")
    return lines
