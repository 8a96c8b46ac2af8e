"""From a perf-db to the file that programs read."""

import os

from warptune.storage.perfdb import PerfDb
from warptune.storage.published import write_published
from warptune.storage.selection import select_with_operations
from warptune.tasks.errors import StorageError


def publish(db: PerfDb, path: str | os.PathLike[str]) -> int:
    """Writes the selected configs, and gives their number. Damaged files that it met are in `db.problems`."""
    entries, operations = select_with_operations(db)
    if not entries:
        raise StorageError(f"{db.path} has nothing to publish, so {path} was not written: {_why_empty(db)}")
    write_published(path, operations.values(), entries)
    return len(entries)


def _why_empty(db: PerfDb) -> str:
    if db.problems:
        return " ".join(db.problems)
    if db.finals():
        return (
            "every result is stale, since its solver or operation has changed, or proved wrong. "
            "Run `warptune tune` again, or revert the change."
        )
    if db.runs():
        return (
            "no run got as far as a final, which needs a working config. "
            "See `warptune show --trials`, then run `warptune tune` again."
        )
    return "it holds no runs. Run `warptune tune` first."
