"""Runs `publish`."""

from collections.abc import Iterator, Sequence
from typing import Any

from warptune.cli.handlers.database import diff
from warptune.cli.terminal.output import Exit, Output, warn, warn_of
from warptune.cli.views.filters import opened
from warptune.storage.db.locations import locate
from warptune.storage.formats.exporting import prepare_export
from warptune.storage.formats.registry import PUBLISHABLE
from warptune.storage.lookup.rules import METHODS
from warptune.storage.publish.gate import Release
from warptune.storage.queries.diff import ChangeKind
from warptune.storage.queries.marks import named
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import Entry

_UNCHANGED = (ChangeKind.WITHIN_NOISE, ChangeKind.INCOMPARABLE)
_MOST_NAMED = 20
_FLAGS = {"max_configs": "--max-configs", "geometry": "--where"}  # those not spelt as their keyword


def run(
    name: str, path: str, format: str, options: dict[str, Any], *, force: bool, dry_run: bool, as_json: bool
) -> Exit:
    """Publishes through the format's gate. `options` are the `Format.options` that the user gave."""
    output = Output()
    _check(format, options)
    with opened(name) as db:
        release = prepare_export(db, path, format, force=force, **options)
    warn_of(f"{release.path}: {warning}" for warning in release.warnings)
    warn_of(_held_back(release.held_back))
    if locate(path) != release.path:  # a format may name the file itself, in the folder that it was given
        path = str(release.path)
    allowed = (release.passes and not db.damage) or force
    if allowed and not dry_run:
        release.write()
    if as_json:
        head = {"path": path, "format": format, "entries": release.entries, "written": allowed and not dry_run}
        output.document(head | _document(release, dry_run) | {"problems": db.damage})
    elif dry_run:
        changed = [one for one in release.diff.changes if one.is_new_winner or one.kind not in _UNCHANGED]
        changes = [*diff.table(changed, {}), diff.summary(release.diff)] if release.is_compared else []
        output.lines([*changes, *_heuristics(release), f"{path} was not written."])
    elif allowed:
        how = f", rolling back to {db.snapshot}" if release.is_rollback else ""
        changes = [diff.summary(release.diff)] if release.is_compared else []
        output.lines([f"Published {count(release.entries, 'config')} to {path}{how}.", *changes])
        output.lines(_heuristics(release))
    if db.damage and not allowed:
        warn(f"failed: {path} was not written, since {db.path} is damaged. Repair it, or give --force.")
    elif not allowed:
        _explain(release, path, dry_run)
    return Exit.DONE if allowed else Exit.FAILED


def _check(format: str, options: dict[str, Any]) -> None:
    if options.get("max_configs", 1) < 1:
        raise OptionError(f"--max-configs must be at least 1, not {options['max_configs']}.")
    if "rule" in options and options["rule"] not in METHODS:
        raise OptionError(f"--rule: unknown value {options['rule']!r}. {suggest(options['rule'], METHODS)}")
    if format not in PUBLISHABLE:
        raise OptionError(f"--format: unknown value {format!r}. {suggest(format, PUBLISHABLE)}")
    for keyword in options:
        if keyword not in PUBLISHABLE[format].options:
            takers = ", ".join(name for name, other in PUBLISHABLE.items() if keyword in other.options)
            flag = _FLAGS.get(keyword, f"--{keyword}")
            raise OptionError(f"{flag} is not for {format}. Leave it out, or give --format with one of: {takers}.")


def _held_back(entries: Sequence[Entry]) -> Iterator[str]:
    yield from (f"held back {named(entry)}" for entry in entries[:_MOST_NAMED])
    if len(entries) > _MOST_NAMED:
        yield f"held back {len(entries) - _MOST_NAMED:,} more, which --json gives."
    if entries:
        yield "Mend the kernel or the operation's `work` and tune again, or give --force to publish what was held back."


def _heuristics(release: Release) -> Iterator[str]:
    for limit in release.limits:
        yield f"{limit.operation} on {limit.device}: {count(limit.configs, 'config')}, losing {limit.loss:.1%}."
        if limit.dropped:
            yield f"  No entry for {count(limit.dropped, 'geometry')}, where none is known to work."
    for report in release.reports:
        yield f"{report.operation} on {report.device}: predicting by {METHODS[report.method]}."
        losses = ", ".join(f"{name} {loss:.1%}" for name, loss in report.losses.items())
        yield f"  Loss on {report.held_out} held-out geometries: {losses}."
        if report.measured < 1:
            yield f"  {1 - report.measured:.0%} of its predictions were never timed there, so their loss is estimated."


def _document(release: Release, dry_run: bool) -> dict[str, object]:
    return {
        "rollback": release.is_rollback,
        "heuristics": [report._asdict() for report in release.reports],
        "limits": [limit._asdict() for limit in release.limits],
        "held_back": [entry.to_json() for entry in release.held_back],
        "objections": [change.to_json() for change in release.objections],
        "diff": release.diff.to_json() if dry_run else release.diff.totals_to_json(),
    }


def _explain(release: Release, path: str, dry_run: bool) -> None:
    warn(f"failed: {path} {'would be' if dry_run else 'was'} left as it is.")
    if removed := [change for change in release.objections if change.kind == ChangeKind.REMOVED]:
        warn(f"It covers {count(len(removed), 'geometry')} that the new file would not:")
        diff.list_on_stderr(removed, {})
    if slower := [change for change in release.objections if change.kind == ChangeKind.SLOWER]:
        warn(f"For {count(len(slower), 'geometry')} the new winner looks worse, and never beat the old:")
        diff.list_on_stderr(slower, {})
    if others := [change for change in release.objections if change.is_new_objective]:
        warn(f"It has another --objective for {count(len(others), 'geometry')}:")
        diff.list_on_stderr(others, {})
    warn("Merge in the perf-db that the file came from and tune these again, or give --force to replace it anyway.")
