"""From a perf-db to the file that programs read, through a gate that keeps a release from getting worse."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from warptune.storage.db.locations import Location, is_file, locate, reaching, read_regular, replace_file
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.published import read_published, render
from warptune.storage.publish.heuristics.learning import Learnt, MaxConfigsCost, RuleScore, learn
from warptune.storage.publish.recipes import Recipes
from warptune.storage.queries.diff import Change, ChangeKind, Diff, diff
from warptune.storage.queries.marks import is_impossible, mark_notes, named
from warptune.storage.queries.selection import Contest, Selection
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import Entry, Mark
from warptune.tasks.core.values import as_key, as_text

T = TypeVar("T")
Target = str | os.PathLike[str] | Location | None  # the file that messages name; None under `wt.load` and `lookup`


@dataclass(frozen=True, slots=True, kw_only=True)
class Release:
    """A file's next contents, and how they compare with what it holds now."""

    path: Location
    data: bytes
    entries: int
    diff: Diff
    objections: tuple[Change, ...]  # of the gate: each is removed, slower, or of another objective
    is_rollback: bool = False
    is_compared: bool = True  # false for code, which holds no times
    held_back: Sequence[Entry] = ()  # for an impossible rate
    warnings: Sequence[str] = ()
    reports: Sequence[RuleScore] = ()
    limits: Sequence[MaxConfigsCost] = ()

    @property
    def passes(self) -> bool:
        return self.is_rollback or not self.objections

    def write(self) -> None:
        replace_file(self.path, self.data)


class Draft(NamedTuple):
    """A JSON release's contents, before they are compared with any file's."""

    data: bytes
    entries: list[Entry]
    held_back: list[Entry]
    learnt: Learnt


def prepare(
    db: PerfDb,
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    max_configs: int | None = None,
    rule: str | None = None,
) -> Release:
    """Prepares a JSON release, and writes nothing. With `force`, a file that cannot be read counts as empty."""
    selection = Selection(db)
    data, entries, held_back, learnt = compose(db, selection, path, force, max_configs, rule)
    file = locate(path)
    old = read_present(file, force, lambda now: entries if now == data else read_published(path, data=now).entries)
    changes = diff(old, entries, selection.fields)
    objections = tuple(change for change in not_held_back(changes, held_back) if _is_objection(change, selection))
    return Release(
        path=file,
        data=data,
        entries=len(entries),
        diff=changes,
        objections=objections,
        is_rollback=is_rollback(db, changes, objections),
        held_back=held_back,
        warnings=_now_wrong(old, selection),
        reports=learnt.reports,
        limits=learnt.limits,
    )


def compose(
    db: PerfDb,
    selection: Selection,
    path: Target,
    force: bool = False,
    max_configs: int | None = None,
    rule: str | None = None,
) -> Draft:
    """Renders a JSON release."""
    offered, held_back = selected(db, selection, path, force)
    learnt = learn(db, selection, offered, max_configs, rule, held_back)
    recipes = Recipes(db, selection.operations)
    entries = list(map(recipes.in_entry, learnt.entries))
    if not force:
        require_not_wrong_since(db, entries, path)
    reports = [report._asdict() for report in learnt.reports]
    rules = [recipes.in_rule(one).to_json() for one in learnt.rules]
    wrong = selection.wrong_configs()
    wrong |= {name: sorted({*keys, *wrong.get(name, ())}) for name, keys in learnt.barred.items()}
    data = render(selection.operations.values(), entries, reports, rules, recipes.defaults, wrong)
    return Draft(data, entries, held_back, learnt)


def selected(db: PerfDb, selection: Selection, path: Target, force: bool) -> tuple[list[Entry], list[Entry]]:
    """The entries to publish, and those that are held back."""
    if entries := selection.entries():
        db.notes.extend(mark_notes(entries, (Mark.INEXACT, Mark.BAD_REFERENCE)))
        return hold_back(entries, path, force)
    raise StorageError(f"{db.path} has nothing to publish, so {_refused(path)}: {_why_empty(db)}")


def hold_back(entries: list[Entry], path: Target, force: bool) -> tuple[list[Entry], list[Entry]]:
    """Splits off the entries with an impossible rate, unless they are forced. Refuses to leave none."""
    held_back = [] if force else list(filter(is_impossible, entries))
    if len(held_back) == len(entries):
        raise all_held_back(held_back, path)
    return [entry for entry in entries if force or not is_impossible(entry)], held_back


def all_held_back(held_back: Sequence[Entry], path: Target) -> StorageError:
    return StorageError(
        f"{_refused(path)}, since all that it would hold is held back, such as {named(held_back[0])}. "
        f"Mend the kernel or the operation's `work` and tune again, or {forcing(path)}."
    )


def not_held_back(changes: Diff, held_back: Sequence[Entry]) -> list[Change]:
    """The changes of the other geometries. One that is held back may leave the file, or it would stop all the rest."""
    places = {Contest.of(entry).place for entry in held_back}
    return [change for change in changes.changes if not places or Contest.of(change.entry).place not in places]


def is_rollback(db: PerfDb, changes: Diff, objections: Sequence[Change]) -> bool:
    """Whether `db` is a snapshot that undoes its perf-db's later results, and the gate objects to nothing else."""
    if db.snapshot is None:
        return False
    seen = {final.id for finals in db.final_summaries().values() for final in finals}
    whole = PerfDb(db.path).final_summaries()

    def undoes(change: Change) -> bool:
        if (old := change.old) is None:
            return False
        finals = whole.get(Contest.of(old), ())
        return any(
            contestant.config == as_key(old.config) and (contestant.time_us == old.time_us or math.isnan(old.time_us))
            for final in finals
            if final.id not in seen
            for contestant in final.contestants()
        )

    return all(map(undoes, objections)) if objections else any(map(undoes, changes.changes))


def present_contents(path: Location) -> bytes:
    """A file's bytes: none if it is missing or blank, and cut short if it is too large to be ours."""
    if not is_file(path):
        return b""
    with reaching(path):
        data = read_regular(path) if path.is_file() else b""
    return b"" if data.isspace() else data


def read_present(path: Location, force: bool, read: Callable[[bytes], list[T]]) -> list[T]:
    """What `read` finds in the file that is to be replaced. With `force`, one that cannot be read counts as empty."""
    try:
        return read(present) if (present := present_contents(path)) else []
    except StorageError as error:
        if force:
            return []
        cause = str(error).partition(". Give ")[0].removesuffix(".")
        raise StorageError(
            f"{path} was not replaced, since what it holds cannot be compared: {cause}. --force replaces it."
        ) from None


def require_not_wrong_since(db: PerfDb, entries: Sequence[Entry], path: Target) -> None:
    """Refuses a snapshot's entries if one has given a wrong result since it was taken."""
    if db.snapshot is not None and (wrong := list(filter(Selection(PerfDb(db.path)).is_wrong, entries))):
        first = wrong[0]
        raise StorageError(
            f"{_refused(path)}: {len(wrong):,} of the configs in {db.snapshot} have since given a wrong "
            f"result, such as {first.solver} {as_text(first.config)} for {as_text(first.geometry)}. "
            f"Use a later snapshot, or {forcing(path)}."
        )


def _now_wrong(old: Sequence[Entry], selection: Selection) -> list[str]:
    """A warning if programs have been given a config that the current code gets wrong."""
    if not (wrong := list(filter(selection.is_wrong_now, old))):
        return []
    return [
        f"for {count(len(wrong), 'geometry')}, the config published before gives a wrong result with the code "
        f"that was last tuned, such as {named(replace(wrong[0], marks={}))}."
    ]


def forcing(path: Target) -> str:
    """How to override a refusal. Loading a perf-db cannot be forced."""
    return "use a file from `warptune publish --force`" if path is None else "give --force"


def _refused(path: Target) -> str:
    return "no table was loaded" if path is None else f"{path} was not written"


def _is_objection(change: Change, selection: Selection) -> bool:
    if change.kind == ChangeKind.SLOWER and change.old and change.is_new_winner:
        limit = selection.verdict_of(change.entry).final.max_error
        is_refused = limit is not None and (change.old.error or 0) > limit
        return not (is_refused or selection.is_wrong(change.old) or selection.has_beaten(change.entry, change.old))
    return change.kind == ChangeKind.REMOVED or change.is_new_objective


def _why_empty(db: PerfDb) -> str:
    if db.damage:
        return " ".join(db.damage)
    if db.final_summaries():
        return (
            "every result is stale, since its solver or operation has changed, or proved wrong. "
            "Run `warptune tune` again, or revert the change."
        )
    if db.runs() and all(operation.imported for run in db.runs() for operation in run.operations):
        return "it holds only other tools' records without times. Give their --format, such as miopen-perfdb."
    if db.runs():
        return (
            "no run got as far as a final, which needs a working config. "
            "See `warptune show --trials`, then run `warptune tune` again."
        )
    return "it holds no runs. Run `warptune tune` first."
