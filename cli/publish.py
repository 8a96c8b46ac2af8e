"""Runs `publish`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from warptune.cli import diff, formats
from warptune.cli.database import opened
from warptune.cli.output import Exit, Output, warn, warn_of
from warptune.cli.text import count
from warptune.storage.diffing import Kind
from warptune.storage.heuristics.rule import METHODS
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
    max_configs: int | None
    rule: str | None
    # For formats that hold less than a perf-db.
    operation: str | None
    device: str | None
    where: Sequence[str]
    solver: str | None


def run(name: str, request: Request, *, as_json: bool) -> Exit:
    output = Output()
    _check(request)
    with opened(name) as db:
        writers = {"json": _json, "c-header": _code, "python": _code, "vllm": _vllm}
        release = writers.get(request.format, _export)(db, request)
    warn_of(f"{release.path}: {warning}" for warning in release.warnings)
    if request.format == "vllm":  # it may have been given a folder
        request = replace(request, path=str(release.path))
    allowed = (release.passes and not db.problems) or request.force
    if allowed and not request.dry_run:
        release.write()
    if as_json:
        output.document(_document(release, request, allowed) | {"problems": db.problems})
    elif request.dry_run:
        changed = [one for one in release.diff.changes if one.is_new_winner or one.kind not in _UNCHANGED]
        changes = [] if request.format in formats.CODE else [*diff.table(changed, {}), diff.summary(release.diff)]
        output.lines([*changes, *_heuristics(release), f"{request.path} was not written."])
    elif allowed:
        how = f", rolling back to {db.snapshot}" if release.is_rollback else ""
        changes = [] if request.format in formats.CODE else [diff.summary(release.diff)]
        output.lines([f"Published {count(release.entries, 'config')} to {request.path}{how}.", *changes])
        output.lines(_heuristics(release))
    if db.problems and not allowed:
        warn(f"failed: {request.path} was not written, since {db.path} is damaged. Repair it, or give --force.")
    elif not allowed:
        _explain(release, request)
    return Exit.DONE if allowed else Exit.FAILED


def _check(request: Request) -> None:
    if request.max_configs is not None and request.max_configs < 1:
        raise OptionError(f"--max-configs must be at least 1, not {request.max_configs}.")
    if request.rule is not None and request.rule not in METHODS:
        raise OptionError(f"--rule: unknown value {request.rule!r}. {suggest(request.rule, METHODS)}")
    formats.require_known(format := request.format, formats.FILES)
    if format not in ("json", *formats.CODE) and (request.max_configs is not None or request.rule is not None):
        raise OptionError(f"--max-configs and --rule are for json, c-header and python. Leave them out for {format}.")


def _json(db: PerfDb, request: Request) -> Release:
    if request.where or any(value is not None for value in (request.operation, request.device, request.solver)):
        raise OptionError(
            "--operation, --device, --where and --solver are for other tools' formats: a json file holds every "
            "selected config. Leave them out, or give --format."
        )
    return prepare(db, request.path, force=request.force, max_configs=request.max_configs, rule=request.rule)


def _code(db: PerfDb, request: Request) -> Release:
    from warptune.storage.generated import prepare_code

    if request.where or request.solver is not None:
        raise OptionError(f"--where and --solver are for other tools' formats. Leave them out for {request.format}.")
    return prepare_code(
        db,
        request.path,
        request.format,
        force=request.force,
        max_configs=request.max_configs,
        rule=request.rule,
        operation=request.operation,
        device=request.device,
    )


def _heuristics(release: Release) -> Iterator[str]:
    for limit in release.limits:
        yield f"{limit.operation} on {limit.device}: {count(limit.configs, 'config')}, losing {limit.loss:.1%}."
        if limit.dropped:
            yield f"  No entry for {count(limit.dropped, 'geometry', 'geometries')}, where none is known to work."
    for report in release.reports:
        yield f"{report.operation} on {report.device}: predicting by {METHODS[report.method]}."
        losses = ", ".join(f"{name} {loss:.1%}" for name, loss in report.losses.items())
        yield f"  Loss on {report.held_out} held-out geometries: {losses}."
        if report.measured < 1:
            yield f"  {1 - report.measured:.0%} of its predictions were never timed there, so their loss is estimated."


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
        geometry=parse_assignments(",".join(request.where), "--where"),
        solver=request.solver,
    )


def _vllm(db: PerfDb, request: Request) -> Release:
    from warptune.storage.foreign.vllm import prepare_vllm
    from warptune.storage.shapes import parse_assignments

    return prepare_vllm(
        db,
        request.path,
        force=request.force,
        operation=request.operation,
        device=request.device,
        geometry=parse_assignments(",".join(request.where), "--where"),
        solver=request.solver,
    )


def _document(release: Release, request: Request, allowed: bool) -> dict[str, object]:
    return {
        "path": request.path,
        "format": request.format,
        "entries": release.entries,
        "written": allowed and not request.dry_run,
        "rollback": release.is_rollback,
        "heuristics": [report._asdict() for report in release.reports],
        "limits": [limit._asdict() for limit in release.limits],
        "objections": [change.to_json() for change in release.objections],
        "diff": release.diff.to_json() if request.dry_run else release.diff.totals_to_json(),
    }


def _explain(release: Release, request: Request) -> None:
    warn(f"failed: {request.path} {'would be' if request.dry_run else 'was'} left as it is.")
    if removed := [change for change in release.objections if change.kind == Kind.REMOVED]:
        warn(f"It covers {count(len(removed), 'geometry', 'geometries')} that the new file would not:")
        diff.list_on_stderr(removed, {})
    if slower := [change for change in release.objections if change.kind == Kind.SLOWER]:
        warn(f"For {count(len(slower), 'geometry', 'geometries')} the new winner looks worse, and never beat the old:")
        diff.list_on_stderr(slower, {})
    if others := [change for change in release.objections if change.is_new_objective]:
        warn(f"It has another --objective for {count(len(others), 'geometry', 'geometries')}:")
        diff.list_on_stderr(others, {})
    warn("Merge in the perf-db that the file came from and tune these again, or give --force to replace it anyway.")
