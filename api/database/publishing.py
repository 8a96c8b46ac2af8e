"""`wt.publish`, and the same release in memory for `wt.load` and `lookup`."""

import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warptune.database.access import PathName, path_text, reading, spelling_flags, warn_of
from warptune.database.comparing import DiffResult
from warptune.storage.db.locations import locate
from warptune.storage.formats.exporting import prepare_export
from warptune.storage.formats.registry import PUBLISHABLE
from warptune.storage.lookup.published import read_published
from warptune.storage.lookup.resolver import Published
from warptune.storage.lookup.rules import METHODS
from warptune.storage.publish.gate import compose, forcing
from warptune.storage.publish.heuristics.learning import MaxConfigsCost, RuleScore
from warptune.storage.queries.diff import Change, ChangeKind, listed
from warptune.storage.queries.filters import Where, wanted_values
from warptune.storage.queries.marks import named
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.display import Summarised, Summary
from warptune.tasks.core.errors import OptionError, StorageError, suggest
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import Entry

_MOST_NAMED = 20
_FLAGS = {"max_configs": "--max-configs", "geometry": "--where"}  # those not spelt as their keyword
_IF_APART = "Merge in the perf-db that the file came from and tune these again, or give --force to replace it anyway."
_IF_REBUILT = (
    "The code or compiler has changed since. Mend or revert that and tune again, or give --force to accept it. "
    "If the machine was only busy, `warptune bench SPEC` times them again."
)
_CODE_SUFFIXES = {".h": "c-header", ".hpp": "c-header", ".py": "python"}


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class PublishResult(Summarised):
    """What `wt.publish` wrote, or would have."""

    path: str  # of the file, also where the format named it inside a folder
    format: str
    entries: int
    written: bool
    passes: bool  # whether the gate allows it, or it was forced
    rollback: str | None  # the snapshot, if publishing it undoes later results
    diff: DiffResult  # against what the file held
    is_compared: bool  # false for generated code, which holds no times
    objections: tuple[Change, ...]  # of the gate: each is removed, slower, or of another objective
    held_back: tuple[Entry, ...]  # for an impossible rate
    heuristics: tuple[RuleScore, ...]  # how well each operation's rule predicts
    limits: tuple[MaxConfigsCost, ...]  # what `max_configs` cost
    problems: tuple[str, ...]  # damage in the perf-db

    def to_json(self, *, changes: bool = False) -> dict[str, Any]:
        """The document of `warptune publish --json`. With `changes`, as under `--dry-run`, it lists every change."""
        every = {"changes": [change.to_json() for change in self.diff.changes]} if changes else {}
        return {name: getattr(self, name) for name in ("path", "format", "entries", "written")} | {
            "rollback": self.rollback is not None,
            "heuristics": [score._asdict() for score in self.heuristics],
            "limits": [limit._asdict() for limit in self.limits],
            "held_back": [entry.to_json() for entry in self.held_back],
            "objections": [change.to_json() for change in self.objections],
            "diff": self.diff.totals_to_json() | every,
            "problems": list(self.problems),
        }

    def _summary(self) -> Summary:
        verb = "Published" if self.written else "Would publish" if self.passes else "The gate refuses to publish"
        title = f"{verb} {count(self.entries, 'config')} to {self.path}."
        if not self.is_compared or all(change.kind == ChangeKind.ADDED for change in self.diff.changes):
            return Summary(title)
        reasons = [] if self.passes else [f"{reason}." for reason, _ in grounds(self.objections)]
        return self.diff._summary()._replace(title=f"{title} {self.diff.sentence}", notes=reasons)


class GateError(StorageError):
    """`wt.publish` left a file as it is, since the new one would be worse. `result` has the `objections`."""

    def __init__(self, message: str, result: PublishResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


def publish(
    db: PathName,
    output: PathName,
    *,
    format: str = "json",
    max_configs: int | None = None,
    rule: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    operation: str | None = None,
    device: str | None = None,
    where: Where = (),
    solver: str | None = None,
) -> PublishResult:
    """Writes the selected configs of `db` to the file `output`, for programs to use, as `warptune publish` does.

    `db` is a folder, an `s3://` address or `DB@SNAPSHOT`. `format` is `json`, `c-header`, `python`, `vllm`, `sglang`,
    `kernel-tuner`, `miopen-perfdb` or `miopen-finddb`. For the first three, `max_configs` keeps only that many configs
    for each operation and device, and `rule` names the method that predicts for untuned geometries. `operation` and
    `device` narrow any format but `json`. `where`, such as `{"E": 8}`, and `solver` narrow other tools' formats.

    If the file holds geometries that would be lost or get slower, or `db` is damaged, the file is left as it is and
    `wt.GateError` is raised, unless `force` is true. `dry_run` writes nothing, and its result says if it `passes`.
    """
    with spelling_flags(publish):
        name, path = path_text("db", db), path_text("output", output)
        given = {"max_configs": max_configs, "rule": rule, "operation": operation, "device": device, "solver": solver}
        options = _checked(format, given | {"geometry": wanted_values(where) or None})
        with reading(name) as opened:
            release = prepare_export(opened, path, format, force=force, **options)
        warn_of(f"{release.path}: {warning}" for warning in release.warnings)
        if format == "json" and (meant := _CODE_SUFFIXES.get(os.path.splitext(path)[1])):
            warn_of([f"{path} gets JSON, whatever its name. For code, publish with --format {meant} --force."])
        warn_of(_held_back(release.held_back, path))
        passes = bool(force) or (release.passes and not opened.damage)
        if passes and not dry_run:
            release.write()
        result = PublishResult(
            path=path if locate(path) == release.path else str(release.path),
            format=format,
            entries=release.entries,
            written=passes and not dry_run,
            passes=passes,
            rollback=opened.snapshot if release.is_rollback else None,
            diff=DiffResult(release.diff.changes),
            is_compared=release.is_compared,
            objections=release.objections,
            held_back=tuple(release.held_back),
            heuristics=tuple(release.reports),
            limits=tuple(release.limits),
            problems=tuple(opened.damage),
        )
        if not (passes or dry_run):
            raise GateError("\n".join(refusal(result, name)), result)
        return result


def published_in_memory(name: str) -> Published:
    """What publishing a perf-db to a new file, and reading that, would give."""
    with reading(name) as db:
        draft = compose(db, Selection(db), None)
    if db.damage:
        raise StorageError(f"{name} is damaged. Repair it, or {forcing(None)}.")
    warn_of(_held_back(draft.held_back, None))
    return read_published(name, lazy=True, data=draft.data)


def refusal(result: PublishResult, db: str, *, dry_run: bool = False) -> Iterator[str]:
    """The lines that say why a file was left as it is."""
    if result.problems:
        yield f"{result.path} was not written, since {db} is damaged. Repair it, or give --force."
        return
    yield f"{result.path} {'would be' if dry_run else 'was'} left as it is."
    for reason, changes in grounds(result.objections):
        yield from (f"{reason}:", *listed(changes, {}))
    yield from dict.fromkeys(_IF_REBUILT if _is_rebuilt(change) else _IF_APART for change in result.objections)


def _is_rebuilt(change: Change) -> bool:
    old, new = change.old, change.entry
    return change.kind == ChangeKind.SLOWER and old is not None and old.solver == new.solver and old.build != new.build


def grounds(objections: Sequence[Change]) -> Iterator[tuple[str, list[Change]]]:
    if removed := [change for change in objections if change.kind == ChangeKind.REMOVED]:
        yield f"It covers {count(len(removed), 'geometry')} that the new file would not", removed
    if slower := [change for change in objections if change.kind == ChangeKind.SLOWER]:
        yield f"For {count(len(slower), 'geometry')} the new winner looks worse, and never beat the old", slower
    if others := [change for change in objections if change.is_new_objective]:
        yield f"It has another --objective for {count(len(others), 'geometry')}", others


def _checked(format: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those options that were given, if they suit the format."""
    options = {name: value for name, value in given.items() if value is not None}
    if not isinstance(most := options.get("max_configs", 1), numbers.Integral) or most < 1:
        raise OptionError(f"--max-configs must be a whole number of at least 1, not {most!r}.")
    for flag, value in {"format": format, **options}.items():
        if flag not in _FLAGS and not isinstance(value, str):
            raise OptionError(f"--{flag} must be a name, not {value!r:.80}.")
    if "rule" in options and options["rule"] not in METHODS:
        raise OptionError(f"--rule: unknown value {options['rule']!r}. {suggest(options['rule'], METHODS)}")
    if format not in PUBLISHABLE:
        raise OptionError(f"--format: unknown value {format!r}. {suggest(format, PUBLISHABLE)}")
    for keyword in options:
        if keyword not in PUBLISHABLE[format].options:
            takers = ", ".join(name for name, other in PUBLISHABLE.items() if keyword in other.options)
            flag = _FLAGS.get(keyword, f"--{keyword}")
            raise OptionError(f"{flag} is not for {format}. Leave it out, or give --format with one of: {takers}.")
    return options


def _held_back(entries: Sequence[Entry], path: str | None) -> Iterator[str]:
    yield from (f"held back {named(entry)}" for entry in entries[:_MOST_NAMED])
    if len(entries) > _MOST_NAMED:
        yield f"held back {len(entries) - _MOST_NAMED:,} more. `warptune show` lists them with their marks."
    if entries:
        yield f"Mend the kernel or the operation's `work` and tune again, or {forcing(path)} to get what was held back."
