"""Opens a perf-db for a command."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from warptune.cli.terminal.output import warn_of
from warptune.storage.db.perfdb import PerfDb

# Reading makes millions of objects and no cycles. At the default of 700, collecting takes a third of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


@contextmanager
def opened(name: str) -> Iterator[PerfDb]:
    """Opens a perf-db, and afterwards warns of the damage that reading it met."""
    db = PerfDb.open(name)
    collect_rarely()
    try:
        yield db
    finally:
        warn_of(db.damage)
        warn_of(db.notes, "note")


def collect_rarely() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
