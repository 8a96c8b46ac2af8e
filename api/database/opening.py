"""`wt.open`."""

import importlib.util
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from warptune.database import tables
from warptune.database.access import PathName, path_text, reading, spelling_flags
from warptune.database.columns import expanded
from warptune.orchestrator.model.options import DEFAULT_DB
from warptune.storage.db.perfdb import UNTIMED, PerfDb
from warptune.storage.queries.filters import Filter, Query, Where
from warptune.storage.queries.selection import Operations, Selection, current_operations
from warptune.tasks.core.display import Summarised, Summary
from warptune.tasks.core.errors import OptionError, SetupError, WarptuneError, install_hint, suggest
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import Status
from warptune.tasks.core.values import as_tuple, as_value

if TYPE_CHECKING:
    import pandas as pd

Names = str | Iterable[str] | None
_Read = tuple[Iterable[pa.Table], Operations]  # a table, in one part or more
_TABLES = ("entries", "trials", "finals")


def open(db: PathName = DEFAULT_DB) -> "Database":
    """Opens a perf-db for reading. `db` is a folder, an `s3://` address, or `DB@SNAPSHOT` for a snapshot or tag."""
    return Database(db)


class Database(Summarised):
    """A perf-db, as `wt.open` gives it. It holds no open file, and each call sees what has been saved by then.

    Its tables have a typed column for each geometry field and each parameter, which is null in rows that lack it.
    A name that another column has becomes `geometry.NAME` or `config.NAME`. Values that no one type holds exactly
    become text. `geometry` and `config` hold each whole, as JSON.

    Every table can be narrowed by `operation`, `device` (a part of its name), `where` (such as `{"m": 64}`,
    `{"m": [64, 128]}` or `"m=64"`) and `solver` (one name or several). An unknown name is an error, so that a typo
    does not read as an empty table. Damaged files are left out, with a `wt.StorageWarning`.

    It can be given wherever the path of a perf-db can.
    """

    def __init__(self, db: PathName = DEFAULT_DB) -> None:
        self._given = path_text("db", db)
        opened = PerfDb.open(self._given)
        self._name = f"{opened.path.absolute()}{'' if opened.snapshot is None else f'@{opened.snapshot}'}"

    def __fspath__(self) -> str:
        return self._name

    def entries(
        self, *, operation: str | None = None, device: str | None = None, where: Where = (), solver: Names = None
    ) -> pa.Table:
        """The selected config of each geometry and device, as `warptune show` lists them.

        Beside the attributes of a `wt.Entry`, a row has its `speedup` over the default, and its rates.
        `operation`, `device`, `where` and `solver` narrow it, as `wt.Database` describes.
        """

        def read(db: PerfDb, wanted: Filter) -> _Read:
            selection = Selection(db)
            return [tables.entries(selection, wanted)], selection.operations

        return self._table(read, operation, device, where, solver=solver)

    def trials(
        self,
        *,
        operation: str | None = None,
        device: str | None = None,
        where: Where = (),
        solver: Names = None,
        status: Names = None,
        stale: bool | None = None,
    ) -> pa.Table:
        """Every trial, failed and stale ones too, run by run, as `warptune show --trials` lists them.

        `operation`, `device`, `where` and `solver` narrow it, as `wt.Database` describes.
        `status` is one or several, such as `"ok"`. `stale` keeps only the trials whose solver has changed since, or
        if it is false only the others.
        """

        def read(db: PerfDb, wanted: Filter) -> _Read:
            operations = current_operations(db)
            return tables.trials(db, operations, wanted), operations

        return self._table(read, operation, device, where, solver=solver, status=status, stale=stale)

    def finals(
        self,
        *,
        operation: str | None = None,
        device: str | None = None,
        where: Where = (),
        solver: Names = None,
        stale: bool | None = None,
    ) -> pa.Table:
        """A row for each contestant of each final, superseded ones too. The rows of one final share `run` and `seq`.

        `winner` and `default` say what a contestant was in its final, and `selected` whether it is an entry now.
        `speedup` is the winner's over it.
        `operation`, `device`, `where` and `solver` narrow it, as `wt.Database` describes.
        `stale` is as for `trials`.
        """

        def read(db: PerfDb, wanted: Filter) -> _Read:
            selection = Selection(db)
            return [tables.finals(db, selection, wanted)], selection.operations

        return self._table(read, operation, device, where, solver=solver, stale=stale)

    def frame(self, table: Literal["entries", "trials", "finals"] = "entries", **filters: Any) -> "pd.DataFrame":
        """A `table` as a pandas data frame. `filters` are the keywords that the method of that name takes.

        Unlike `to_pandas()`, it keeps a column of integers that has gaps as integers, and tuples as tuples.
        """
        if table not in _TABLES:
            raise OptionError(f"there is no table {table!r}. {suggest(str(table), _TABLES)}")
        if importlib.util.find_spec("pandas") is None:
            raise SetupError(f"a data frame needs pandas, though {table}() does not. {install_hint('pandas')}")
        return _as_frame(getattr(self, table)(**filters))

    def snapshots(self) -> list[str]:
        """The names of the snapshots and tags, oldest first. Each can be opened as `DB@NAME`."""
        with reading(self._name) as db:
            return db.snapshots()

    def _table(
        self,
        read: Callable[[PerfDb, Filter], _Read],
        operation: str | None,
        device: str | None,
        where: Where,
        **values: Names | bool,
    ) -> pa.Table:
        """Reads a table. `values` are those that each named column may have, or None for any."""
        if values.get("stale") not in (None, True, False):
            raise OptionError(f"stale must be True, False or None, not {values['stale']!r:.80}.")
        given = {column: as_tuple(one) for column, one in values.items() if one is not None}
        with spelling_flags(Database.trials), reading(self._name) as db:
            wanted = Filter(db, Query(self._name, operation, device, where))
            parts, operations = read(db, wanted)
            records = [record for subject, record in operations.items() if wanted.has_subject(*subject)]
            solvers = {name for record in records for name in record.solvers}
            known: dict[str, Collection[Any]] = {
                "solver": solvers,
                "status": {*map(str, Status), UNTIMED},
                "stale": {True, False},
            }
            table = pa.concat_tables(_narrowed(parts, given, known))
        fields = {name: field.type for record in records for name, field in record.fields.items()}
        return expanded(table, fields, [name for one in records for own in one.parameters.values() for name in own])

    def _summary(self) -> Summary:
        try:
            db = PerfDb.open(self._name)
            operations, runs = current_operations(db), {run.run for run in db.runs()}
        except WarptuneError as error:
            return Summary(f"perf-db {self._given}", notes=[str(error)])
        rows = ([name, device, ", ".join(record.solvers)] for (name, device), record in operations.items())
        title = f"perf-db {self._given}: {count(len(runs), 'run')}"
        return Summary(title, ["operation", "device", "solvers"], rows, len(operations), db.damage)


def _narrowed(
    parts: Iterable[pa.Table], wanted: Mapping[str, Collection[Any]], known: Mapping[str, Collection[Any]]
) -> Iterator[pa.Table]:
    """Yields the rows that have a wanted value in each column. Each value must be `known`, or in some part."""
    choices = {column: set(known[column]) for column in wanted}
    for part in parts:
        for column in wanted:
            choices[column].update(pc.unique(part[column]).to_pylist())
        for column, values in wanted.items():
            fitting = [choice for choice in choices[column] if choice in values]
            part = part.filter(pc.is_in(part[column], pa.array(fitting, part[column].type)))
        yield part
    for column, values in wanted.items():
        names = sorted(choices[column])
        if unknown := [value for value in values if value not in names]:
            raise OptionError(f"there is no {column} {unknown[0]!r}. {suggest(str(unknown[0]), names)}")


def _as_frame(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd

    nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_list(column.type) and not name.startswith("samples_u"):
            columns[name] = pd.Series(list(map(as_value, column.to_pylist())), dtype=object)
        else:
            columns[name] = column.to_pandas(types_mapper=nullable.get if column.null_count else None)
    return pd.DataFrame(columns, copy=False)
