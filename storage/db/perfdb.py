"""A perf-db: a folder of Parquet files that never change. docs/formats.md describes it."""

import contextlib
import heapq
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import pyarrow as pa

from warptune.storage.db import schema
from warptune.storage.db.files import FORMAT, DataFile, FileDamaged, FileGone, Piece
from warptune.storage.db.finals import Contest, FinalSummary, summarise
from warptune.storage.db.locations import (
    Location,
    ObjectPath,
    is_file,
    is_folder,
    is_there,
    locate,
    names_in,
    reaching,
    remedy,
    staging,
)
from warptune.storage.db.scanner import Scanner, batches, held_by, matching
from warptune.storage.db.snapshots import (
    FOLDER,
    PRUNED,
    Contents,
    ambiguity,
    flatten,
    is_tag,
    list_snapshots,
    overlaps,
    read_snapshot,
    union,
    write_snapshot,
)
from warptune.storage.db.spans import Spans
from warptune.storage.fileio import reason, require_format
from warptune.tasks.core.errors import StorageError, suggest
from warptune.tasks.core.records import Final, RankSummary, Run, Section, Trial

UNTIMED = "untimed"  # the status of an imported result with no time, or one that cannot be true

# The version is in the name, so that there is nothing in the file to damage or to write twice.
_MARKER = re.compile(r"warptune-format-([0-9]{1,9})")
_TAG = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_RECORDS_AT_ONCE = 4096
_SNAPSHOTS_SUGGESTED = 10
_WRONG_COLUMNS = ("operation", "device", "geometry", "solver", "build", "config")
Name = str | os.PathLike[str] | ObjectPath
_by_id = attrgetter("run", "seq")


class PerfDb:
    """A view of a perf-db. Each call sees what writers have saved by then, unless it is limited to a snapshot."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.snapshot: str | None = None
        self.damage: list[str] = []  # a message for each fault that reading has met
        self.notes: list[str] = []  # sound results that selection has left out
        self.scanner = Scanner(path, self.damage)
        self._limit: Contents | None = None
        self.pruned_lists: list[Location] = []
        self._pruned: Contents | None = None
        self._forget()

    def _forget(self) -> None:
        self._seen = dict.fromkeys(schema.STREAMS, Spans())
        self._loaded: dict[schema.Stream, list[Any]] = {stream: [] for stream in schema.STREAMS}
        self._finals: defaultdict[Contest, list[FinalSummary]] = defaultdict(list)
        self._wrong: defaultdict[tuple[str, ...], set[tuple[str, str, str]]] = defaultdict(set)

    @staticmethod
    def exists(path: Name) -> bool:
        return is_folder(locate(path)) and _is_perf_db(locate(path))

    @classmethod
    def open(cls, path: Name) -> "PerfDb":
        """Opens an existing perf-db, or as `DB@SNAPSHOT` a part of one. Writes nothing."""
        folder, snapshot = _split(path)
        if not is_there(folder):
            raise StorageError(f"there is no perf-db at {folder}. Check the path, or make one with `warptune tune`.")
        if not _is_perf_db(folder):
            raise StorageError(
                f"{folder} is not a perf-db: it has no warptune-format-{FORMAT} file. "
                "Give the folder that `warptune tune --db` or `warptune merge -o` wrote."
            )
        db = cls(folder)
        if snapshot is not None:
            db._limit = db._read_snapshot(snapshot)
            db.snapshot = snapshot
        return db

    @classmethod
    def create(cls, path: Name) -> "PerfDb":
        """Opens the perf-db for writing, and makes it if there is none."""
        folder, snapshot = _split(path)
        if snapshot is not None:
            raise StorageError(f"{path} names a snapshot, which cannot change. To add to the perf-db, give {folder}.")
        known = is_there(folder) and _is_perf_db(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not known or isinstance(folder, ObjectPath):  # there, only an upload shows that it may be written
                (folder / f"warptune-format-{FORMAT}").write_bytes(b"")
            for name in {FOLDER, *(stream.table for stream in schema.STREAMS)}:
                (folder / name).mkdir(exist_ok=True)
                with staging(folder / name) as probe:
                    probe.write_bytes(b"probe")
        except OSError as error:
            advice = remedy(folder, "Choose a folder that you can write to, on a disk with free space.")
            raise StorageError(f"cannot write a perf-db at {folder}: {reason(error)}. {advice}") from None
        return cls(folder)

    def only(self, contents: Contents) -> "PerfDb":
        """A view of these rows alone."""
        view = PerfDb(self.path)
        view.damage, view.scanner, view._limit = self.damage, self.scanner, contents
        return view

    @property
    def pruned(self) -> Contents:
        """The ids that pruning has taken out of view, as of the last `refresh`. Only tags still show them."""
        if self._pruned is None:
            self.refresh()
        assert self._pruned is not None
        return self._pruned

    def refresh(self) -> bool:
        """Takes note of any prune since the last call, and says whether there was one."""
        while True:
            paths = [self.path / PRUNED / name for name in self.scanner.names(PRUNED)]
            if self._pruned is not None and paths == self.pruned_lists:
                return False
            with contextlib.suppress(FileGone):  # another has just replaced it
                is_news, self._pruned = self._pruned is not None, union(self._read_pruned(paths))
                self.pruned_lists = paths
                if is_news:
                    self._forget()
                return is_news

    def _read_pruned(self, paths: Sequence[Location]) -> Iterator[Contents]:
        for path in paths:
            try:
                yield read_snapshot(path)
            except FileDamaged as damage:
                self.scanner.report(str(damage))

    def runs(self) -> list[Run]:
        """The records that start and end runs, oldest first."""
        return sorted(self._records(schema.RUNS), key=attrgetter("at_us", "run", "seq"))

    def finals(self) -> list[Final]:
        """Decodes every final. `final_summaries` is several times quicker."""
        return sorted((one.record() for finals in self.final_summaries().values() for one in finals), key=_by_id)

    def final_summaries(self) -> Mapping[Contest, Sequence[FinalSummary]]:
        """The finals' summaries, by contest. Later calls add to the same mapping."""
        for table in self._unseen(schema.FINALS):
            for contest, summary in summarise(table):
                self._finals[contest].append(summary)
        return self._finals

    def wrong_results(self) -> Mapping[tuple[str, ...], set[tuple[str, str, str]]]:
        """The solvers, builds and configs that gave a wrong result, by operation, device and geometry."""
        for table in self._unseen(schema.WRONG, _WRONG_COLUMNS):
            for row in zip(*(schema.to_values(table[name]) for name in _WRONG_COLUMNS), strict=True):
                self._wrong[row[:3]].add(row[3:])
        return self._wrong

    def ranks(self) -> list[RankSummary]:
        return self._records(schema.RANKS)

    def sections(self) -> list[Section]:
        return self._records(schema.SECTIONS)

    def trials(self, operation: str | None = None, device: str | None = None) -> Iterator[Trial]:
        """Yields the trials in order of id, holding few in memory."""
        streams = (self._trials(stream, operation, device) for stream in (schema.TRIALS, schema.WRONG))
        return heapq.merge(*streams, key=_by_id)

    def wrong_trials(self, operation: str, device: str) -> Iterator[Trial]:
        """Yields the trials that gave a wrong result, and reads no others."""
        return self._trials(schema.WRONG, operation, device)

    def snapshots(self) -> list[str]:
        """The snapshots' names, oldest first."""
        return list(list_snapshots(self.path, self.scanner))

    def tag(self, name: str) -> None:
        """Gives the rows in view a name. A name never moves, so giving it again to other rows is refused."""
        if not _TAG.fullmatch(name):
            raise StorageError(
                f"{name!r} cannot be a tag. Use up to 100 ASCII letters, digits, `_`, `.` and `-`, "
                "and start with neither of the last two."
            )
        if not is_tag(name) and name not in self.snapshots():
            raise StorageError(f"{name!r} cannot be a tag, since it is spelt as a run's or a merge's snapshot is.")
        contents = self._limit or self.contents()
        if name not in self.snapshots():
            path = write_snapshot(self.path, name, contents)
            if self.refresh():  # that prune may not have seen the tag
                path.unlink()
                raise StorageError(f"{self.path} was pruned while it was being tagged. Run the command again.")
        elif flatten(self._read_snapshot(name)) != flatten(contents):
            raise StorageError(f"{self.path}@{name} exists, holds other rows and cannot change. Choose another name.")

    def untag(self, name: str) -> None:
        """Removes a tag. The next prune deletes the rows that were kept only for it."""
        tags = {tag: paths for tag, paths in list_snapshots(self.path, self.scanner).items() if is_tag(tag)}
        if name not in tags:
            raise StorageError(f"{self.path} has no tag {name!r}. {suggest(name, list(tags)[-_SNAPSHOTS_SUGGESTED:])}")
        try:
            for path in tags[name]:
                path.unlink()
        except OSError as error:
            raise StorageError(f"cannot delete {path}: {reason(error)}. Check its permissions.") from None

    def report_lost(self, streams: Sequence[schema.Stream]) -> None:
        """Reports rows that the newest snapshot names and no file holds. `listing` checks a snapshot in view."""
        if self._limit is not None:
            return
        paths = [path for named in list_snapshots(self.path, self.scanner).values() for path in named]
        with contextlib.suppress(FileDamaged, FileGone):  # that changes no answer, and `db verify` names it
            newest = read_snapshot(max(paths, key=str)) if paths else dict.fromkeys(streams, Spans())
            for stream in streams:
                lost = newest[stream] - self.listing(stream)[1] - self.pruned[stream]
                if lost and not self.damage and not self._was_pruned_since():
                    self.scanner.report(
                        f"{self.path / stream.table} lacks rows of run {min(lost.runs)} that its newest snapshot has: "
                        "a file is missing. Merge a good copy into this perf-db."
                    )

    def _was_pruned_since(self) -> bool:
        return self.scanner.names(PRUNED) != [path.name for path in self.pruned_lists]

    def contents(self) -> Contents:
        """The ids in view, going by the files' footers."""
        while True:
            self.refresh()
            contents = {stream: self.listing(stream)[1] for stream in reversed(schema.STREAMS)}
            if not self._was_pruned_since():
                return contents

    def listing(self, stream: schema.Stream) -> tuple[list[DataFile], Spans]:
        """A stream's files, and those of their ids that are in view."""
        pruned, files = self.pruned[stream], self.scanner.files(stream)
        held = held_by(files)
        if self._limit is None:
            return files, held - pruned if pruned else held
        for run in sorted((self._limit[stream] - held).runs):
            self.scanner.report(
                f"{self.path}@{self.snapshot} lacks rows of run {run}: a file in {self.path / stream.table} "
                "is missing or damaged. Restore it from a copy."
            )
        return files, held & self._limit[stream]

    def scan(
        self,
        stream: schema.Stream,
        columns: Sequence[str] | None = None,
        coded: Sequence[str] = (),
        operation: str | None = None,
        device: str | None = None,
    ) -> Iterator[Piece]:
        """A stream's rows in order of id. Files that hold only other operations or devices are left out whole."""
        files, wanted = self.listing(stream)
        if operation is not None or device is not None:
            files = [f for f in files if any(operation in (None, o) and device in (None, d) for o, d in f.subjects)]
            wanted &= held_by(files)
        return self.scanner.scan(stream, files, wanted, columns, coded)

    def _trials(self, stream: schema.Stream, operation: str | None, device: str | None) -> Iterator[Trial]:
        for _, table in self.scan(stream, operation=operation, device=device):
            table = matching(table, operation=operation, device=device)
            for start in range(0, len(table), _RECORDS_AT_ONCE):
                yield from schema.to_records(stream, table.slice(start, _RECORDS_AT_ONCE))

    def _records(self, stream: schema.Stream) -> list[Any]:
        """All of a small table, in order of id."""
        for table in self._unseen(stream):
            self._loaded[stream] += schema.to_records(stream, table.combine_chunks())
        return sorted(self._loaded[stream], key=_by_id)

    def _unseen(self, stream: schema.Stream, coded: Sequence[str] = ()) -> Iterator[pa.Table]:
        """The rows that no earlier call gave: their `coded` columns, or else all."""
        files, wanted = self.listing(stream)
        unseen = self.scanner.scan(stream, files, wanted - self._seen[stream], coded or None, coded)
        for pieces, table in batches(unseen):
            yield table
            self._seen[stream] |= Spans(span for span, _ in pieces)

    def _read_snapshot(self, name: str) -> Contents:
        files = list_snapshots(self.path, self.scanner)
        if name not in files:
            newest = list(files)[-_SNAPSHOTS_SUGGESTED:]
            raise StorageError(f"{self.path} has no snapshot {name!r}. {suggest(name, newest)}")
        try:
            first, *others = map(read_snapshot, files[name])
        except (FileDamaged, FileGone) as error:
            raise StorageError(f"cannot open {self.path}@{name}: {str(error) or 'it was just deleted.'}") from None
        if any(flatten(other) != flatten(first) for other in others):
            raise StorageError(ambiguity(self.path, name, files[name]))
        if overlaps(first, self.pruned) and not is_tag(name):
            raise StorageError(f"{self.path}@{name} has been pruned. Only tags outlast `warptune db prune`.")
        return first


def _split(path: Name) -> tuple[Location, str | None]:
    """Splits `DB@SNAPSHOT`. A folder's name may hold an @, so only one after an existing perf-db counts."""
    text = str(path) if isinstance(path, ObjectPath) else os.fspath(path)
    if not text or "\0" in text:
        raise StorageError(f"{text!r} cannot be the path of a perf-db. Give the name of a folder.")
    folder, _, snapshot = text.rpartition("@")
    if not folder or os.sep in snapshot or not PerfDb.exists(folder) or _is_taken(folder, snapshot):
        return locate(text), None
    return locate(folder), snapshot


def _is_taken(folder: str, snapshot: str) -> bool:
    """Whether a folder has the whole name. No bucket's name holds an @."""
    path = locate(folder)
    return not (isinstance(path, ObjectPath) and len(path.key.parts) == 1) and is_there(locate(f"{folder}@{snapshot}"))


def _is_perf_db(folder: Location) -> bool:
    if is_file(folder):
        raise StorageError(f"{folder} is a file, but a perf-db is a folder. Give the path of a folder.")
    with reaching(folder):
        versions = [int(match[1]) for match in map(_MARKER.fullmatch, names_in(folder)) if match]
    require_format(folder, max(versions, default=0), FORMAT)
    return bool(versions)
