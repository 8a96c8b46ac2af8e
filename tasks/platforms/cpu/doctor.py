"""`doctor`'s checks of the C compiler."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.platform import by_preference, platforms
from warptune.tasks.doctor import Finding, State, compile_probe, examine
from warptune.tasks.platforms.cpu import c
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.runner.device.backend import LaunchError

_PLAIN_C = "#include <math.h>\ndouble probe(double x) { return sqrt(x); }\n"
_OPENMP_C = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"


def check() -> Iterator[Finding]:
    preferred = next(one for one in by_preference(platforms()) if one.discover(may_initialise=False))
    yield (compiler := examine("C compiler", _c_compiler, needed=not preferred.is_gpu))
    if compiler.state == State.OK:
        yield examine("OpenMP", _openmp, needed=False)


def _c_compiler() -> str:
    toolchain = c.toolchain()
    _load(_PLAIN_C, "Install the C library's headers (on Debian: apt install libc6-dev).")
    return toolchain


def _openmp() -> str:
    _load(_OPENMP_C, "Threaded C solvers need it: use gcc, or install libomp-dev for clang.")
    return "compiles and loads"


def _load(source: str, fix: str) -> None:
    library = compile_probe("cpu", "", "probe.c", source, fix)
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        try:
            CpuBackend(Path(folder)).load(library)
        except LaunchError as error:
            raise SetupError(f"what it builds does not load: {error}. Check CC and LD_LIBRARY_PATH.") from None
