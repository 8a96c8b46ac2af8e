"""`wt.merge`."""

from collections.abc import Iterable

from warptune.database.access import PathName, path_text, warn_of
from warptune.storage import merge as union
from warptune.storage.merge import MergeResult
from warptune.tasks.core.values import as_tuple


def merge(sources: PathName | Iterable[PathName], output: PathName) -> MergeResult:
    """Adds to the perf-db `output` every row of `sources` that it lacks, as `warptune merge` does.

    `sources` is one source or several. Each is a perf-db, `DB@SNAPSHOT`, or a file of MIOpen's, Kernel Tuner's or
    `perf_dispatch`'s. `output` is made if it is missing. Merging twice adds nothing, so a merge that was cut short
    can be run again. What is damaged or skipped is left out with a `wt.StorageWarning`.
    """
    result = union.merge([path_text("a source", one) for one in as_tuple(sources)], path_text("output", output))
    warn_of(result.notes, is_note=True)
    warn_of(result.problems)
    return result
