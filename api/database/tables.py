"""A perf-db's entries, trials and finals as flat Arrow tables, still with geometries and configs as JSON."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from warptune.database.comparing import rates_of
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.scanner import batches, map_rows
from warptune.storage.db.schema import FINALS, RUNS, TRIALS, WRONG, Stream
from warptune.storage.queries.conflicts import BUILD, stale_rows
from warptune.storage.queries.filters import Filter
from warptune.storage.queries.selection import Operations, Selection
from warptune.tasks.core.formatting import speedup
from warptune.tasks.core.records import Contestant, Entry, Final, Trial
from warptune.tasks.core.text import escape_surrogates
from warptune.tasks.core.values import as_key

_PLACE = ("operation", "device", "geometry")
_RATES = ("gflops", "gbytes_per_s", "gpoints_per_s")
_FIRST_OF_TRIAL = ("status", "time_us", "stale")
_BY_ID = [("run", "ascending"), ("seq", "ascending")]

_ENTRIES = pa.schema(
    dict.fromkeys([*_PLACE, "solver", "config"], pa.string())
    | dict.fromkeys(["time_us", "default_time_us", "speedup", "speedup_low", "speedup_high", *_RATES], pa.float64())
    | {"noise": pa.float64(), "ties": pa.int64(), "confirmed": pa.bool_(), "checked": pa.bool_()}
    | dict.fromkeys(["cache", "objective", "build", "marks"], pa.string())
    | dict.fromkeys(["energy_uj", "default_energy_uj", "error"], pa.float64())
)
_CONTESTANT = pa.schema(FINALS.schema.field("contestants").type.value_type)
_OF_FINAL = pa.schema(one for one in FINALS.schema if one.name != "contestants")


def entries(selection: Selection, wanted: Filter) -> pa.Table:
    selected = selection.entries(wanted.keeps if wanted.is_set else None)
    return pa.Table.from_pylist([_entry_row(selection, entry) for entry in selected], _ENTRIES)


def trials(db: PerfDb, operations: Operations, wanted: Filter) -> Iterator[pa.Table]:
    """Yields the trials in order of id, in one part or more. Sorting or filtering the whole would copy it."""

    def parts(stream: Stream) -> Iterator[pa.Table]:
        for table in _kept(db, stream, wanted, ("solver", "build")):
            stale = pa.array(stale_rows(table, operations))
            yield _leading(_complete(table, stream.schema, Trial).append_column("stale", stale), *_FIRST_OF_TRIAL)

    empty = _leading(TRIALS.schema.append(pa.field("stale", pa.bool_())).empty_table(), *_FIRST_OF_TRIAL)
    wrong = pa.concat_tables([empty, *parts(WRONG)])
    for part in parts(TRIALS):
        earlier = bisect_left(range(len(wrong)), _id(part, -1), key=partial(_id, wrong))
        yield pa.concat_tables([part, wrong.slice(0, earlier)]).sort_by(_BY_ID) if earlier else part
        wrong = wrong.slice(earlier)
    yield wrong
    db.report_lost((RUNS, WRONG, TRIALS))


def finals(db: PerfDb, selection: Selection, wanted: Filter) -> pa.Table:
    """A row for each contestant of each final."""
    parts = list(_kept(db, FINALS, wanted)) or [FINALS.schema.empty_table()]
    table = pa.concat_tables(_contestants(part, selection.operations) for part in parts)
    selected = selection.entries(wanted.keeps if wanted.is_set else None)
    verdicts = map(selection.verdict_of, selected)
    ids = [f"{one.final.id}:{one.choice.solver}:{one.choice.config}" for one in verdicts if one.choice]
    own = pc.binary_join_element_wise(*(table[n].cast(pa.string()) for n in ("run", "seq", "solver", "config")), ":")
    table = table.append_column("selected", pc.is_in(own, pa.array(ids, pa.string())))
    return _leading(table, "time_us", "winner", "default", "tied", "selected", "stale")


def _entry_row(selection: Selection, entry: Entry) -> dict[str, Any]:
    final, *_, choice = selection.verdict_of(entry)
    rates = rates_of(entry, final.flops, final.bytes, final.points)
    low, high = entry.speedup_interval or (None, None)
    return entry.to_json() | {
        "geometry": as_key(entry.geometry),
        "config": choice and choice.config,
        "speedup": speedup(entry.default_time_us, entry.time_us),
        "speedup_low": low,
        "speedup_high": high,
        "marks": escape_surrogates("; ".join(entry.mark_texts)),
        **{name: getattr(rates, name, None) for name in _RATES},
    }


def _kept(db: PerfDb, stream: Stream, wanted: Filter, coded: tuple[str, ...] = ()) -> Iterator[pa.Table]:
    """Yields a stream's wanted rows, in tables of one chunk."""
    for _, table in batches(db.scan(stream, None, (*_PLACE, *coded), wanted.operation)):
        table = table.combine_chunks()
        table = table.filter(map_rows(table, _PLACE, wanted.keeps)) if wanted.is_set else table
        if len(table):
            yield table


def _contestants(table: pa.Table, operations: Operations) -> pa.Table:
    lists = table["contestants"].combine_chunks()
    owners = pc.list_parent_indices(lists)
    places = pc.subtract(
        pa.array(range(len(owners)), pa.int64()), pc.subtract(lists.offsets, lists.offsets[0]).take(owners)
    )
    own = _complete(pa.Table.from_struct_array(lists.flatten()), _CONTESTANT, Contestant)
    shared = _complete(table, _OF_FINAL, Final).take(owners)
    columns = {name: one[name] for one in (own, shared) for name in one.column_names}
    columns |= {name: pc.equal(columns[name], places).fill_null(False) for name in ("winner", "default")}
    builds = pa.table({name: columns[name].combine_chunks().dictionary_encode() for name in BUILD})
    return pa.table(columns | {"stale": stale_rows(builds, operations)})


def _complete(table: pa.Table, schema: pa.Schema, record: type[Trial | Final | Contestant]) -> pa.Table:
    """The table with exactly these columns. A record's default stands in for one that an older file lacks."""
    defaults: Mapping[str, Any] = {one.name: one.default for one in fields(record) if one.default is not MISSING}
    columns = [
        table[name].cast(kind) if name in table.column_names else pa.repeat(pa.scalar(defaults[name], kind), len(table))
        for name, kind in zip(schema.names, schema.types, strict=True)
    ]
    return pa.table(columns, schema=schema)


def _id(table: pa.Table, row: int) -> tuple[str, int]:
    return table["run"][row].as_py(), table["seq"][row].as_py()


def _leading(table: pa.Table, *names: str) -> pa.Table:
    return table.select(list(dict.fromkeys([*_PLACE, "solver", "config", *names, *table.column_names])))
