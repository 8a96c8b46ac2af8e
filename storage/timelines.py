"""The two kinds of row in `sections`: totals, and the far more numerous spans of the ranks' time lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from warptune.storage.perfdb import PerfDb
from warptune.storage.scanning import batches
from warptune.storage.spans import Spans
from warptune.storage.tables import SECTIONS, to_records, to_values
from warptune.tasks.records import Section

_COLUMNS = ("rank", "host", "name", "start_s", "seconds")
_LONGEST_S = 1e9


class Stint(NamedTuple):
    start_s: float
    seconds: float
    activity: str


@dataclass(frozen=True, slots=True)
class RunTimeline:
    run: str
    stints: dict[int, list[Stint]]  # by rank
    hosts: dict[int, str]


def totals(db: PerfDb) -> Iterator[Section]:
    """In order of id."""
    for _, table in batches(db.scan(SECTIONS)):
        yield from to_records(SECTIONS, table.filter(table["start_s"].is_null()) if _has_spans(table) else table)


def timelines(db: PerfDb, runs: Iterable[str]) -> Iterator[RunTimeline]:
    """Of those `runs` that have one. Each is read only when it is asked for."""
    files, held = db.listing(SECTIONS)
    for run in runs:
        stints, hosts = defaultdict(list), {}
        wanted = Spans(span for span in held if span.run == run)
        for _, table in db.scanner.scan(SECTIONS, files, wanted, _COLUMNS, ("host", "name")):
            columns = [to_values(table[name]) for name in _COLUMNS] if _has_spans(table) else []
            for rank, host, name, start_s, seconds in zip(*columns, strict=True):
                if start_s is not None and 0 <= start_s < _LONGEST_S and 0 < seconds < _LONGEST_S:
                    stints[rank].append(Stint(start_s, seconds, name))
                    hosts[rank] = host
        if stints:
            yield RunTimeline(run, dict(sorted(stints.items())), hosts)


def _has_spans(table: pa.Table) -> bool:
    return "start_s" in table.schema.names and table["start_s"].null_count < len(table)
