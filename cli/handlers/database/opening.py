"""Opens a perf-db for a command."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from warptune.cli.terminal.output import warn_of
from warptune.database.access import reading
from warptune.tasks.core.errors import StorageWarning

if TYPE_CHECKING:
    from warptune.storage.db.perfdb import PerfDb

# Reading makes millions of objects and no cycles. At the default of 700, collecting takes a third of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


@contextmanager
def on_perf_dbs() -> Iterator[None]:
    """Surrounds a command's work on perf-dbs, and writes each `StorageWarning` as a line on stderr."""
    collect_rarely()
    usual = warnings.showwarning

    def show(message: Warning | str, *place: Any, **more: Any) -> None:
        if isinstance(message, StorageWarning):
            warn_of([str(message)], "note" if message.is_note else "warning")
        else:
            usual(message, *place, **more)

    with warnings.catch_warnings(action="always", category=StorageWarning):
        warnings.showwarning = show
        yield


@contextmanager
def opened(name: str) -> Iterator["PerfDb"]:
    """Opens a perf-db, and afterwards warns of the damage that reading it met."""
    with on_perf_dbs(), reading(name) as db:
        yield db


def collect_rarely() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
