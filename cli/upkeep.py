"""Runs `db snapshots`, `db tag`, `db verify` and `db compact`."""

from dataclasses import asdict

from warptune.cli.database import opened
from warptune.cli.layout import columns
from warptune.cli.output import Exit, Output
from warptune.cli.text import MISSING, count
from warptune.storage import compacting, verifying
from warptune.storage.perfdb import PerfDb
from warptune.storage.snapshots import describe_snapshots
from warptune.tasks.errors import OptionError


def snapshots(name: str, *, as_json: bool) -> None:
    output = Output()
    with opened(name) as db:
        found = [one for one in describe_snapshots(db.path, db.scanner) if db.snapshot in (None, one.name)]
    if as_json:
        output.array(one._asdict() for one in found)
    else:
        rows = [[one.name, one.taken_at, MISSING if one.runs is None else f"{one.runs:,}"] for one in found]
        output.lines(columns(["snapshot", "taken", ">runs"], rows))


def tag(name: str, label: str, *, as_json: bool) -> None:
    output = Output()
    with opened(name) as db:
        db.tag(label)
    if as_json:
        output.document({"snapshot": label, "problems": db.problems})
    else:
        output.lines([f"Snapshot: {db.path}@{label}"])


def verify(name: str, *, as_json: bool) -> Exit:
    output = Output()
    report = verifying.verify(_whole(PerfDb.open(name), "verify"))
    if as_json:
        output.document(asdict(report))
    else:
        rows = ", ".join(f"{amount:,} in {table}" for table, amount in report.rows.items())
        lines = [f"Read {count(report.files, 'file')} and {count(report.snapshots, 'snapshot')}. Rows: {rows}."]
        if report.unfinished_writes:
            lines.append(f"Ignored {count(report.unfinished_writes, 'unfinished write')}.")
        verdict = f"Found {count(len(report.problems), 'problem')}." if report.problems else "No damage found."
        output.lines([*lines, *report.problems, verdict])
    return Exit.FAILED if report.problems else Exit.DONE


def compact(name: str, *, as_json: bool) -> None:
    output = Output()
    with opened(name) as db:
        report = compacting.compact(_whole(db, "compact"))
    if as_json:
        output.document(asdict(report) | {"problems": db.problems})
    else:
        dropped = (
            f"{count(report.repeated_rows, 'repeated row')} and {count(report.unfinished_writes, 'unfinished write')}"
        )
        output.lines([f"{count(report.files_before, 'file')} became {report.files_after:,}. Dropped {dropped}."])


def _whole(db: PerfDb, command: str) -> PerfDb:
    if db.snapshot is not None:
        raise OptionError(f"`db {command}` works on a whole perf-db, not on a snapshot. Give {db.path}.")
    return db
