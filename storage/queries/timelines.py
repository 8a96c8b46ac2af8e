"""The two kinds of row in `sections`: totals, and the far more numerous spans of the ranks' time lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import batches
from warptune.storage.db.schema import RANKS, SECTIONS, Stream, to_records, to_values
from warptune.storage.db.spans import Spans
from warptune.tasks.core.records import Section

_COLUMNS = ("rank", "host", "name", "start_s", "seconds")
_SHORTEST_S, _LONGEST_S = 1e-9, 1e9


class ActivitySpan(NamedTuple):
    """A stretch of time that a rank spent on one activity."""

    start_s: float
    seconds: float
    activity: str


@dataclass(frozen=True, slots=True)
class RunTimeline:
    """What each rank of a run did, and when."""

    run: str
    spans: dict[int, list[ActivitySpan]]  # by rank
    hosts: dict[int, str]


def totals(db: PerfDb) -> Iterator[Section]:
    """Yields the sections that are totals, in order of id."""
    for _, table in batches(db.scan(SECTIONS)):
        yield from to_records(SECTIONS, table.filter(table["start_s"].is_null()) if _has_spans(table) else table)


def timelines(db: PerfDb, runs: Iterable[str]) -> Iterator[RunTimeline]:
    """Yields the time lines of those `runs` that have one. Each is read only when it is asked for."""
    listings = {stream: db.listing(stream) for stream in (SECTIONS, RANKS)}

    def scan(stream: Stream, run: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        files, held = listings[stream]
        wanted = Spans(span for span in held if span.run == run)
        return (table for _, table in db.scanner.scan(stream, files, wanted, columns))

    for run in runs:
        spans, hosts = defaultdict(list), {}
        for table in filter(_has_spans, scan(SECTIONS, run, _COLUMNS)):
            for rank, host, name, start_s, seconds in zip(*(to_values(table[name]) for name in _COLUMNS), strict=True):
                if start_s is not None and 0 <= start_s < _LONGEST_S and _SHORTEST_S < seconds < _LONGEST_S:
                    spans[rank].append(ActivitySpan(start_s, seconds, name))
                    hosts[rank] = host
        if spans:
            for table in scan(RANKS, run, ("rank", "host")):  # one that was idle throughout has no span
                hosts.update(zip(to_values(table["rank"]), to_values(table["host"]), strict=True))
            yield RunTimeline(run, {rank: spans[rank] for rank in sorted(hosts)}, hosts)


def _has_spans(table: pa.Table) -> bool:
    return "start_s" in table.schema.names and table["start_s"].null_count < len(table)
