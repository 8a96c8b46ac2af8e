"""Precompiles the intrinsics' headers that a source starts with, which take GCC longer than most kernels do.

GCC itself passes over a precompiled header that a config's macros or flags could have changed.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePath

from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.values import digest

_WORTHWHILE_USES = 3  # in one process: making it takes about as long as two compiles
_MOST_KEPT = 8  # on a node, since each takes tens of megabytes and tuned flags need one each
_NEXT_INCLUDE = re.compile(rb"(?:\s|//[^\n\\]*\n|/\*(?:[^*]|\*(?!/))*\*/)*+#\s*include\s*<([\w.]+)>")
_INTRINSICS = re.compile(r"(\w+intrin|arm_neon|arm_sve)\.h")
_STANDARD = re.compile(r"(std\w+|string|math|float|limits|inttypes|time|omp)\.h|\w+")  # harmless to include twice
_uses = Counter[str]()


def leading_headers(job: CompileJob) -> list[str]:
    """The system's headers that come before all else in the source, up to the last one of intrinsics."""
    if any(flag.startswith(("-include", "-imacros", "--include", "--imacros")) for flag in job.flags):
        return []
    source, own = dict(job.tree.files)[job.tree.main], {PurePath(name).name for name, _ in job.tree.files}
    names, wanted, place = list[str](), 0, 0
    while (found := _NEXT_INCLUDE.match(source, place)) and (name := found[1].decode()) not in own:
        if _INTRINSICS.fullmatch(name):
            wanted = len(names) + 1
        elif not _STANDARD.fullmatch(name):
            break
        names, place = [*names, name], found.end()
    return names[:wanted]


def header_for(job: CompileJob, folder: Path, precompile: Callable[[Path, Path], bool]) -> Path | None:
    """A header to include first, once it is precompiled. A node's processes share `folder`, and none waits for it."""
    if not (names := leading_headers(job)):
        return None
    key = digest(job.toolchain, PurePath(job.tree.main).suffix, job.tree.digest, repr(job.flags), size=8)
    header = folder / f"header-{key}" / "first.h"
    made = header.with_suffix(".h.gch")
    _uses[key] += 1
    if _uses[key] == _WORTHWHILE_USES and len(list(folder.glob("header-*"))) < _MOST_KEPT:
        with contextlib.suppress(OSError):  # another process is making it, or the disk is full
            header.parent.mkdir()
            header.write_text("".join(f"#include <{name}>\n" for name in names))
            if precompile(header, partial := header.with_suffix(".part")):
                partial.rename(made)
    return header if made.exists() else None
