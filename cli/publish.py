"""Runs `publish`."""

from collections.abc import Sequence
from dataclasses import dataclass

from warptune.cli import diff
from warptune.cli.database import opened
from warptune.cli.output import Exit, Output, warn
from warptune.cli.text import count
from warptune.storage.diffing import Kind
from warptune.storage.perfdb import PerfDb
from warptune.storage.publishing import Release, prepare
from warptune.tasks.errors import OptionError, suggest

_UNCHANGED = (Kind.WITHIN_NOISE, Kind.INCOMPARABLE)


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    path: str
    format: str
    force: bool
    dry_run: bool
    # For formats that hold less than a perf-db.
    operation: str | None
    device: str | None
    shape: Sequence[str]
    solver: str | None


def run(name: str, request: Request, *, as_json: bool) -> Exit:
    output = Output()
    if request.format != "json":
        _check_format(request.format)
    with opened(name) as db:
        release = _json(db, request) if request.format == "json" else _export(db, request)
    allowed = release.passes or request.force
    if allowed and not request.dry_run:
        release.write()
    if as_json:
        output.document(_document(release, request, allowed) | {"problems": db.problems})
    elif request.dry_run:
        changed = [one for one in release.diff.changes if one.is_new_winner or one.kind not in _UNCHANGED]
        output.lines([*diff.table(changed, {}), diff.summary(release.diff), f"{request.path} was not written."])
    elif allowed:
        how = f", rolling back to {db.snapshot}" if release.is_rollback else ""
        output.lines(
            [f"Published {count(release.entries, 'config')} to {request.path}{how}.", diff.summary(release.diff)]
        )
    if not allowed:
        _explain(release, request)
    return Exit.DONE if allowed else Exit.UNSOLVED


def _check_format(format: str) -> None:
    from warptune.storage.foreign import EXPORTS

    if format not in EXPORTS:
        raise OptionError(f"--format: unknown value {format!r}. {suggest(format, ['json', *EXPORTS])}")


def _json(db: PerfDb, request: Request) -> Release:
    if request.shape or any(value is not None for value in (request.operation, request.device, request.solver)):
        raise OptionError(
            "--operation, --device, --shape and --solver are for other tools' formats: a json file holds every "
            "selected config. Leave them out, or give --format."
        )
    return prepare(db, request.path, force=request.force)


def _export(db: PerfDb, request: Request) -> Release:
    from warptune.storage.exporting import prepare_export
    from warptune.storage.shapes import parse_assignments

    return prepare_export(
        db,
        request.path,
        request.format,
        force=request.force,
        operation=request.operation,
        device=request.device,
        geometry=parse_assignments(",".join(request.shape), "--shape"),
        solver=request.solver,
    )


def _document(release: Release, request: Request, allowed: bool) -> dict[str, object]:
    return {
        "path": request.path,
        "format": request.format,
        "entries": release.entries,
        "written": allowed and not request.dry_run,
        "rollback": release.is_rollback,
        "objections": [change.to_json() for change in release.objections],
        "diff": release.diff.to_json() if request.dry_run else release.diff.totals_to_json(),
    }


def _explain(release: Release, request: Request) -> None:
    warn(f"refused: {request.path} {'would be' if request.dry_run else 'was'} left as it is.")
    if removed := [change for change in release.objections if change.kind == Kind.REMOVED]:
        warn(f"It covers {count(len(removed), 'geometry', 'geometries')} that the new file would not:")
        diff.warn_of(removed, {})
    if slower := [change for change in release.objections if change.kind == Kind.SLOWER]:
        warn(f"For {count(len(slower), 'geometry', 'geometries')} the new winner looks slower, and never beat the old:")
        diff.warn_of(slower, {})
    warn("Merge in the perf-db that the file came from and tune these again, or give --force to replace it anyway.")
