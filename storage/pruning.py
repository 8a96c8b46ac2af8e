"""Pruning: drops the rows of old runs that nothing rests on.

One new file takes the rows out of view, so a kill leaves a perf-db either pruned or not. They are deleted afterwards,
except those that a tag holds. Every tag holds all that was in view, so keeping those in view would keep them for ever.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from warptune.storage.db.compaction import write_files
from warptune.storage.db.files import DataFile
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import batches, held_by
from warptune.storage.db.schema import FINALS, RUNS, STREAMS, TRIALS, WRONG, Stream, to_values
from warptune.storage.db.snapshots import (
    PRUNED,
    Contents,
    is_tag,
    list_snapshots,
    overlaps,
    readable_snapshots,
    tagged_rows,
    write_snapshot,
)
from warptune.storage.db.spans import Span, Spans
from warptune.storage.db.writer import RunWriter
from warptune.storage.queries.conflicts import BUILD, stale_rows
from warptune.storage.queries.selection import SUPERSEDED, Selection, deciding_runs
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Run, RunState
from warptune.tasks.core.values import grouped

_MEASUREMENT = (*BUILD, "geometry", "config", "cache", "objective", "status")
_MAY_RUN_FOR_S = 7 * 86400  # a run with no end may be going on in another perf-db, and be merged again

Running = Callable[[], Collection[str | None]]  # the ids of the live runs; None for one that has none yet


@dataclass(frozen=True, slots=True, kw_only=True)
class PruneReport:
    """What `prune` did, or would do."""

    runs: int  # that were dropped, as were the next three
    trials: int
    finals: int
    snapshots: int
    runs_kept: int
    tags: tuple[str, ...]  # that hold dropped rows, which stay on disk for them
    deleted: bool  # false in a dry run, and while a run may still read the rows
    snapshot: str | None


def prune(db: PerfDb, keep: int, *, dry_run: bool = False, running: Running = tuple) -> PruneReport:
    """Drops all but the newest `keep` runs, and what selection, resuming and other tools' formats need."""
    contents = db.contents()  # first, since rows that a merge adds later would be dropped without being judged
    selection = Selection(db)
    runs = grouped(db.runs(), lambda record: record.run)
    superseded = Run(state=RunState.FINISHED, options={SUPERSEDED: list(selection.superseded_finals())})
    dropped = _plan(db, contents, selection, runs, keep, running(), superseded)
    rows = {stream: _count(db, stream, dropped[stream]) for stream in (TRIALS, FINALS)}
    snapshots = _holding(db, dropped)
    if db.damage:
        raise StorageError(f"{db.path} was not pruned, since what is damaged may be needed. {db.damage[0]}")
    snapshot = _hide(db, dropped, superseded) if any(dropped.values()) and not dry_run else None
    # Asked after the rows have left the view, since a run that starts later never sees them.
    deleted = not dry_run and not running()
    if not dry_run:
        _delete_snapshots(db)
    if deleted:
        _delete_rows(db)
    tuning = {run for run, records in runs.items() if SUPERSEDED not in records[0].options}
    return PruneReport(
        runs=len(tuning & dropped[RUNS].runs),
        trials=rows[TRIALS],
        finals=rows[FINALS],
        snapshots=sum(not is_tag(name) for name in snapshots),
        runs_kept=len(tuning - dropped[RUNS].runs),
        tags=tuple(filter(is_tag, snapshots)),
        deleted=deleted,
        snapshot=snapshot,
    )


def _plan(
    db: PerfDb,
    contents: Contents,
    selection: Selection,
    runs: Mapping[str, Sequence[Run]],
    keep: int,
    running: Collection[str | None],
    superseded: Run,
) -> Contents:
    """The ids to drop. It selects without them, and puts runs back until nothing differs."""
    prunes = {run for run, records in runs.items() if SUPERSEDED in records[0].options}
    imports = {run for run, records in runs.items() if any(one.imported for one in records[0].operations)}
    own = [run for run in runs if run not in prunes and run not in imports]
    recent_us = (time.time() - _MAY_RUN_FOR_S) * 1e6
    unended = {run for run in own if runs[run][-1].state == RunState.STARTED and runs[run][-1].at_us > recent_us}
    standing = {verdict.final.run for contest in selection.finals for verdict in selection.verdicts(contest)}
    old = set(own[:-keep]) - unended - standing - deciding_runs(db, selection.operations) - set(running)
    with_trials = _with_newest_trials(db, selection, list(runs))
    before, step = _answers(selection), 1
    while True:
        by_stream = {**dict.fromkeys(STREAMS, old - with_trials), FINALS: old, WRONG: set[str]()}
        dropped = {stream: _of_runs(contents[stream], by_stream[stream]) for stream in STREAMS}
        if not any(dropped.values()):
            return dropped
        dropped[RUNS] |= _of_runs(contents[RUNS], prunes)  # the new one's record replaces theirs
        view = db.only({stream: contents[stream] - dropped[stream] for stream in STREAMS})
        after = _answers(Selection(view, superseded=Spans(superseded.options[SUPERSEDED])))
        if not (changed := {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}):
            return dropped
        naming = [run for run in own if run in old and changed & _subjects(runs[run])]
        old -= set(naming[-step:]) or old
        step *= 2


def _answers(selection: Selection) -> dict[tuple[str, str], str]:
    """All that is selected, by operation and device. As text, since a NaN would differ from itself."""
    contests = grouped(sorted(selection.finals), lambda contest: contest.subject)
    return {
        subject: repr(
            (
                record,
                [selection.objective(*subject)] if any(map(selection.entry, contests.get(subject, ()))) else [],
                [
                    (selection.entry(contest), [verdict.final.id for verdict in selection.verdicts(contest)])
                    for contest in contests.get(subject, ())
                    if selection.verdicts(contest)
                ],
            )
        )
        for subject, record in selection.operations.items()
    }


def _subjects(records: Sequence[Run]) -> set[tuple[str, str]]:
    return {(one.name, one.device) for record in records for one in record.operations}


def _of_runs(spans: Spans, runs: Collection[str]) -> Spans:
    return Spans(span for span in spans if span.run in runs)


def _with_newest_trials(db: PerfDb, selection: Selection, by_age: Sequence[str]) -> set[str]:
    """The runs that hold the newest trial of a config in a current build, which `tune` would otherwise repeat."""
    ages, newest = {run: age for age, run in enumerate(by_age)}, []
    plain = pa.schema({**dict.fromkeys(_MEASUREMENT, pa.string()), "age": pa.int64()})

    def latest(table: pa.Table) -> pa.Table:
        found = table.group_by(_MEASUREMENT, use_threads=False).aggregate([("age", "max")])
        return found.select([*_MEASUREMENT, "age_max"]).rename_columns(plain.names)

    for pieces, table in batches(db.scan(TRIALS, _MEASUREMENT, BUILD)):
        age = np.repeat([ages.get(span.run, -1) for span, _ in pieces], [len(part) for _, part in pieces])
        table = table.combine_chunks().append_column("age", pa.array(age))
        is_current = ~stale_rows(table, selection.operations)
        newest.append(latest(table.filter(pa.array(is_current)).select(plain.names).cast(plain)))
    return {by_age[age] for age in to_values(latest(pa.concat_tables(newest))["age"]) if age >= 0} if newest else set()


def _count(db: PerfDb, stream: Stream, wanted: Spans) -> int:
    return sum(len(table) for _, table in db.scanner.scan(stream, db.scanner.files(stream), wanted, ()))


def _holding(db: PerfDb, rows: Contents) -> list[str]:
    """The names of the snapshots that hold any of `rows`."""
    snapshots = list_snapshots(db.path, db.scanner) if any(rows.values()) else {}
    return [
        name
        for name, paths in snapshots.items()
        if any(overlaps(contents, rows) for contents in readable_snapshots(paths, db.scanner))
    ]


def _hide(db: PerfDb, dropped: Contents, superseded: Run) -> str:
    """Takes rows out of view, and gives the name of a snapshot of the rest."""
    writer = RunWriter(db)
    try:
        writer.add(superseded)
        writer.flush()
        earlier = db.pruned_lists
        write_snapshot(db.path, PRUNED, {stream: db.pruned[stream] | dropped[stream] for stream in STREAMS}, PRUNED)
        for path in earlier:
            with contextlib.suppress(OSError):  # one that is left over only repeats ids
                path.unlink()
    finally:
        snapshot = writer.close()
    return snapshot


def _delete_snapshots(db: PerfDb) -> None:
    """Deletes the untagged snapshots that hold pruned rows, since a snapshot cannot change."""
    files = list_snapshots(db.path, db.scanner)
    for name in _holding(db, db.pruned):
        for path in () if is_tag(name) else files[name]:
            with contextlib.suppress(OSError):  # readers refuse one that is left over
                path.unlink()


def _delete_rows(db: PerfDb) -> None:
    """Rewrites the files that hold pruned rows. Those that tags hold get files of their own, which few readers open."""
    pruned, tagged = db.pruned, tagged_rows(db.path, db.scanner)
    if db.damage:
        raise StorageError(f"the pruned rows of {db.path} were not deleted, since a tag may need them. {db.damage[0]}")
    for stream in STREAMS:
        hidden, unwanted = pruned[stream], pruned[stream] - tagged[stream]
        files = [
            file
            for file in db.scanner.files(stream)
            if file.spans & unwanted or (file.spans & hidden and file.spans - hidden)
        ]
        saved = Spans(_rewrite(db, stream, files, hidden, unwanted))
        for file in files:
            if not file.spans - saved - unwanted:
                with contextlib.suppress(OSError):  # a compaction has just taken it
                    file.path.unlink()


def _rewrite(db: PerfDb, stream: Stream, files: Sequence[DataFile], hidden: Spans, unwanted: Spans) -> Iterator[Span]:
    held = held_by(files)
    for part in (held - hidden, (held & hidden) - unwanted):
        yield from held_by(write_files(db.path, stream, db.scanner.scan(stream, files, part)))
