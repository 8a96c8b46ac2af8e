"""Other tools' results, in and out. docs/perf-db.md describes the formats and the rules."""

from warptune.storage.foreign.formats import EXPORTS, list_conflicts, read_foreign, read_kernel_tuner
from warptune.storage.foreign.imported import Imported
from warptune.storage.foreign.kernel_tuner import Cache, Result

__all__ = ["EXPORTS", "Cache", "Imported", "Result", "list_conflicts", "read_foreign", "read_kernel_tuner"]
