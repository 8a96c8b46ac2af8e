"""`wt.open`."""

import importlib.util
from collections.abc import Callable, Collection, Iterable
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

        def read(db: PerfDb, wanted: Filter) -> tuple[pa.Table, Operations]:
            selection = Selection(db)
            return tables.entries(selection, wanted), selection.operations

        return self._table(read, operation, device, where, solver)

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

        def read(db: PerfDb, wanted: Filter) -> tuple[pa.Table, Operations]:
            operations = current_operations(db)
            table = _among(tables.trials(db, operations, wanted), "status", status, [*map(str, Status), UNTIMED])
            return table, operations

        return self._table(read, operation, device, where, solver, stale)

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

        def read(db: PerfDb, wanted: Filter) -> tuple[pa.Table, Operations]:
            selection = Selection(db)
            return tables.finals(db, selection, wanted), selection.operations

        return self._table(read, operation, device, where, solver, stale)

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
        read: Callable[[PerfDb, Filter], tuple[pa.Table, Operations]],
        operation: str | None,
        device: str | None,
        where: Where,
        solver: Names,
        stale: bool | None = None,
    ) -> pa.Table:
        with spelling_flags("operation", "device", "where"), reading(self._name) as db:
            wanted = Filter(db, Query(self._name, operation, device, where))
            table, operations = read(db, wanted)
        records = [record for subject, record in operations.items() if wanted.has_subject(*subject)]
        table = _among(table, "solver", solver, [name for record in records for name in record.solvers])
        if stale is not None:
            table = table.filter(pc.equal(table["stale"], bool(stale)))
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


def _among(table: pa.Table, column: str, wanted: Names, known: Collection[str]) -> pa.Table:
    """The rows whose `column` has a wanted value. Each must be `known`, or in the table."""
    if wanted is None:
        return table
    names = as_tuple(wanted)
    choices = sorted({*known, *pc.unique(table[column]).to_pylist()})
    for name in names:
        if name not in choices:
            raise OptionError(f"there is no {column} {name!r}. {suggest(str(name), choices)}")
    return table.filter(pc.is_in(table[column], pa.array(names, pa.string())))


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
