"""What every reader of another tool's file is given, and what it makes: a run whose id follows from its rows."""

import bz2
import gzip
import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Contestant, Final, OperationRecord, Record, Run, RunState, Trial
from warptune.tasks.core.text import read_text
from warptune.tasks.core.values import digest

MAX_BYTES = 512 << 20
_SQLITE = b"SQLite format 3\0"
_FORMAT = "imported"  # the key of `Run.options` that names the format
_PLACES_LISTED = 5
_LONGEST_MS = 1e12


class ForeignFile(NamedTuple):
    """Another tool's file, unpacked and decoded."""

    path: Path
    text: str  # empty for SQLite
    is_sqlite: bool
    unpacked: bytes = b""  # of SQLite that was compressed

    @property
    def start(self) -> str:
        """How the text begins, for a message that refuses it."""
        text = "SQLite format 3" if self.is_sqlite else self.text.lstrip()
        return f"it starts with {text[:40]!r}" if text else "it is empty"


def open_foreign(name: str | os.PathLike[str]) -> ForeignFile:
    """Reads a file, which may be compressed with bzip2 or gzip, as MIOpen and Kernel Tuner ship theirs."""
    path = Path(name)
    try:
        with path.open("rb") as file:
            start = file.peek(3)
            packed = start.startswith((b"BZh", b"\x1f\x8b"))
            stream = file if not packed else bz2.open(file) if start.startswith(b"BZh") else gzip.open(file)  # noqa: SIM115
            data = None if path.stat().st_size > MAX_BYTES else stream.read(MAX_BYTES + 1)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise StorageError(
            f"cannot read {path}: {reason(error)}. Check the path, and that the file is whole."
        ) from None
    if data is None or len(data) > MAX_BYTES:
        raise StorageError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Split it, and merge the parts.")
    is_sqlite = data.startswith(_SQLITE)
    return ForeignFile(path, "" if is_sqlite else read_text(data), is_sqlite, data if is_sqlite and packed else b"")


@dataclass(frozen=True, slots=True)
class Imported:
    """Another tool's results, as the records of one run."""

    run_id: str
    records: list[Record]  # in order of `seq`, the run first
    notes: list[str]  # what was skipped, and why


class SkipCounter:
    """Counts a file's faults by reason, so that each is reported once."""

    def __init__(self, name: str, unit: str = "line") -> None:
        self.name, self._unit = name, unit
        self._places: dict[str, list[object]] = {}

    def add(self, place: object, reason: str) -> None:
        self._places.setdefault(reason, []).append(place)

    def notes(self) -> list[str]:
        return [self._note(reason, places) for reason, places in self._places.items()]

    def _note(self, reason: str, places: list[object]) -> str:
        distinct = list(dict.fromkeys(places))
        listed = ", ".join(map(str, distinct[:_PLACES_LISTED])) + (", ..." if len(distinct) > _PLACES_LISTED else ".")
        return f"{self.name}: skipped {len(places)} ({reason}): {self._unit}{'s' * (len(distinct) > 1)} {listed}"


def microseconds(milliseconds: object) -> float | None:
    """Converts from milliseconds. None unless it is a time that a kernel could take."""
    if isinstance(milliseconds, bool) or not isinstance(milliseconds, int | float):
        return None
    return float(Decimal(repr(milliseconds)).scaleb(3)) if 0 < milliseconds < _LONGEST_MS else None


def by_speed(trial: Trial) -> tuple[float, str, str, str]:
    """The sort key of trials: fastest first, untimed last, and ties by content, never by the order of import."""
    return trial.time_us or math.inf, trial.solver, trial.config, trial.detail


def as_run(
    format_name: str,
    options: Mapping[str, Any],
    operations: tuple[OperationRecord, ...],
    trials: Sequence[Trial],
    notes: list[str],
) -> Imported:
    """Makes a run whose id hashes its trials, so a file that was saved again or reordered is the same run."""
    trials = sorted(trials, key=lambda trial: (trial.geometry, by_speed(trial)))
    described = json.dumps({_FORMAT: format_name, **options}, sort_keys=True)
    by_geometry = [list(group) for _, group in groupby(trials, key=attrgetter("geometry"))]
    run_id = f"import-{digest(described, *map(_digest, by_geometry), size=12)}"
    run = Run(state=RunState.FINISHED, options=json.loads(described), operations=operations)
    records: list[Record] = [run, *trials, *(_final(fastest) for fastest, *_ in by_geometry if fastest.time_us)]
    for seq, record in enumerate(records, 1):
        # Nobody else holds these records yet, and copying a million of them would take longer than reading them.
        object.__setattr__(record, "run", run_id)
        object.__setattr__(record, "seq", seq)
    return Imported(run_id, records, notes)


def imports_in(db: PerfDb, format_name: str) -> dict[str, Run]:
    return {run.run: run for run in db.runs() if run.options.get(_FORMAT) == format_name}


def _digest(trials: list[Trial]) -> str:
    """Hashes one geometry's trials. The run's options name their operation and device."""
    return digest(json.dumps([trials[0].geometry, *((t.solver, t.config, t.detail) for t in trials)]), size=16)


def _final(fastest: Trial) -> Final:
    """Makes an unchecked final for a geometry's fastest result, since only a final selects."""
    winner = Contestant(solver=fastest.solver, build=fastest.build, config=fastest.config, time_us=fastest.time_us or 0)
    return Final(
        operation=fastest.operation,
        device=fastest.device,
        geometry=fastest.geometry,
        contestants=(winner,),
        winner=0,
        checked=False,
    )
