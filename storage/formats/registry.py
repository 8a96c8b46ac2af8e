"""The table of file formats, from which `merge`, `publish` and the command line's choices derive.

`--help` imports this, so a format's functions are named here, and imported when they are first called.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from warptune.tasks.core.errors import StorageError

if TYPE_CHECKING:
    from warptune.storage.db.perfdb import PerfDb
    from warptune.storage.formats.imported import ForeignFile, Imported
    from warptune.storage.publish.gate import Release


class Format(NamedTuple):
    """One kind of file. `merge` takes those with `read`, and `publish` those with `prepare` or `write`."""

    name: str
    title: str = ""  # as "the file is not ..." goes on
    detect: Callable[[ForeignFile], bool] | None = None
    read: Callable[[ForeignFile], Imported] | None = None
    conflicts: Callable[[PerfDb], Iterable[str]] | None = None  # a line for each result that imports disagree on
    write: Callable[..., str] | None = None  # (db, **options) gives the text, which the gate reads back with `read`
    prepare: Callable[..., Release] | None = None  # (db, path, force, **options), for a format with its own gate
    options: tuple[str, ...] = ()  # the keywords that those two take
    holds_our_trials: bool = False  # `write` then takes `keep`, which filters them


def _lazy(target: str, **bound: object) -> Callable[..., Any]:
    return lambda *arguments, **keywords: pkgutil.resolve_name(target)(*arguments, **bound, **keywords)


_RULES = ("max_configs", "rule")
_FILTERS = ("operation", "device", "geometry", "solver")
_TABLE = (
    Format("json", prepare=_lazy("warptune.storage.publish.gate:prepare"), options=_RULES),
    *(
        Format(
            name,
            prepare=_lazy("warptune.storage.publish.codegen:prepare_code", format=name),
            options=(*_RULES, "operation", "device"),
        )
        for name in ("c-header", "python")
    ),
    *(
        Format(
            name,
            title,
            detect=_lazy("warptune.storage.formats.miopen.reader:is_miopen"),
            read=_lazy("warptune.storage.formats.miopen.reader:read_miopen"),
            conflicts=_lazy("warptune.storage.formats.miopen.writer:miopen_conflicts", format_name=name),
            write=_lazy("warptune.storage.formats.miopen.writer:export_miopen", format_name=name),
            options=_FILTERS,
        )
        for name, title in (("miopen-perfdb", "a MIOpen perf-db"), ("miopen-finddb", "a MIOpen find-db"))
    ),
    Format(
        "kernel-tuner",
        "a Kernel Tuner cache",
        detect=_lazy("warptune.storage.formats.kernel_tuner.reader:is_cache"),
        read=_lazy("warptune.storage.formats.kernel_tuner.reader:import_cache"),
        conflicts=_lazy("warptune.storage.formats.kernel_tuner.writer:kernel_tuner_conflicts"),
        write=_lazy("warptune.storage.formats.kernel_tuner.writer:export_kernel_tuner"),
        holds_our_trials=True,
        options=_FILTERS,
    ),
    Format("vllm", prepare=_lazy("warptune.storage.formats.vllm:prepare_vllm"), options=_FILTERS),
    Format("sglang", prepare=_lazy("warptune.storage.formats.sglang:prepare_sglang"), options=_FILTERS),
    Format(
        "perf-dispatch",
        "a file that perf_dispatch saved",
        detect=_lazy("warptune.storage.formats.perf_dispatch:is_dispatch_file"),
        read=_lazy("warptune.storage.formats.perf_dispatch:import_dispatch_file"),
    ),
)
FORMATS = {format.name: format for format in _TABLE}
PUBLISHABLE = {format.name: format for format in _TABLE if format.prepare or format.write}


def read_foreign(path: str | os.PathLike[str]) -> Imported:
    """Reads another tool's file as the records of one run, by the last format in the table that detects it."""
    from warptune.storage.formats.imported import open_foreign

    file = open_foreign(path)
    for format in reversed(FORMATS.values()):
        if format.detect and format.read and format.detect(file):
            return format.read(file)
    *titles, last = (format.title for format in FORMATS.values() if format.read)
    raise StorageError(
        f"{file.path} is not {', '.join(titles)} or {last}: {file.start}. "
        "Give one of those, or the folder of a perf-db."
    )


def list_conflicts(db: PerfDb) -> list[str]:
    """One line for each result that imported files disagree on, with the value that an export would hold."""
    return [line for format in FORMATS.values() if format.conflicts for line in format.conflicts(db)]
