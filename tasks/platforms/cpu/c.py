"""The system's C compiler: `$CC`, or `cc`."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from warptune.tasks.builder.compile import Compiler
from warptune.tasks.compilers.jobs import Compiled, CompileJob, SourceTree, shorten_log
from warptune.tasks.compilers.lending import node_folder, run_compiler
from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.cpu.precompiled import header_for

# A solver's own flags come later and so override these.
_FLAGS = ("-O3", "-march=native", "-fPIC", "-pipe", "-fdiagnostics-color=never")
# Undefined names fail here and not on the rank, and a kernel's own functions win over the process's.
_LINK = ("-shared", "-Wl,--build-id=none,-z,defs,-Bsymbolic")
_OPENMP = re.compile(rb"pragma\s+omp\b|_Pragma\s*\(\s*\"omp|\bomp\.h\b")
_CPP_SUFFIXES = (".cc", ".cpp", ".cxx")
# Not worth caching: the same job may compile once the machine has recovered, or a library has been installed.
_MACHINES_FAULT = re.compile(
    r"signal terminated program|terminated with signal|unable to execute command|out of memory|Cannot allocate memory"
    r"|Resource temporarily unavailable|Too many open files|quota exceeded|No such file or directory|file not found"
    r"|cannot find -l|unable to find library"
)


def toolchain() -> str:
    return _version(_command())


def uses_openmp(tree: SourceTree, flags: Sequence[str]) -> bool:
    return "-fopenmp" in flags or any(_OPENMP.search(content) for _, content in tree.files)


def compile_job(job: CompileJob, root: Path) -> Compiled:
    """Compiles a job, whose tree is in `root`, to a shared library."""
    header = _precompiled_header(job, root)
    compiled = _build(["-include", str(header), *library_arguments(job)], root) if header else Compiled(None)
    if compiled.binary is None:  # a refusal and its log are always the plain command's
        compiled = _build(library_arguments(job), root)
    return replace(compiled, log=job.shortened(compiled.log))


def library_arguments(job: CompileJob) -> list[str]:
    libraries = ("-lstdc++", "-lm") if job.tree.main.endswith(_CPP_SUFFIXES) else ("-lm",)
    return [*_arguments(job), "-g" if job.for_debugging else "-s", *_LINK, *libraries]


def preprocess(job: CompileJob, root: Path) -> str | None:
    finished = _run([*_arguments(job), "-E", "-P"], root)
    return finished.stdout if finished.returncode == 0 else None


def build_timer(types: Sequence[str], folder: Path) -> bytes:
    """A library that calls a function of these C types in a loop: a call through ctypes takes a microsecond."""
    values = [f"a[{n}]" if kind == "void*" else f"*(t{n}*)a[{n}]" for n, kind in enumerate(types)]
    named = " ".join(f"typedef {kind} t{n};" for n, kind in enumerate(types))
    types = [f"t{n}" for n in range(len(types))]
    source = f"""#include <string.h>
#include <time.h>
{named}
double warptune_time(void (*kernel)({", ".join(types) or "void"}), void** a, long repeats) {{
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  while (repeats--) kernel({", ".join(values)});
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
}}
struct step {{ void *target, *source; size_t size; }};  /* a copy, or with no target a call */
void warptune_interleave(void (*kernel)({", ".join(types) or "void"}), void** a, struct step* step, long count) {{
  for (; count--; step++)
    if (step->target) memcpy(step->target, step->source, step->size);
    else kernel({", ".join(values)});
}}
"""
    compiled = _build(["-O2", "-fPIC", "-shared", "-x", "c", "-"], folder, source)
    if compiled.binary is None:
        raise SetupError(
            f"the C compiler cannot build a small library. Check it and its headers:\n{shorten_log(compiled.log)}"
        )
    return compiled.binary


def _precompiled_header(job: CompileJob, root: Path) -> Path | None:
    def precompile(header: Path, output: Path) -> bool:
        language = "c++-header" if job.tree.main.endswith(_CPP_SUFFIXES) else "c-header"
        arguments = _arguments(replace(job, macros=()), str(header))
        return _run(["-x", language, *arguments, "-c", "-o", str(output)], root).returncode == 0

    folder = node_folder()
    return header_for(job, folder, precompile) if folder and job.toolchain.startswith("gcc ") else None


def _arguments(job: CompileJob, source: str = "") -> list[str]:
    return [
        *_FLAGS,
        *(["-fopenmp"] if uses_openmp(job.tree, job.flags) else []),
        *(f"-I{folder}" for folder in job.tree.include_folders),
        *(f"-D{name}={text}" for name, text in job.macros),
        source or f"./{job.tree.main}",
        *job.flags,
    ]


def _build(arguments: list[str], root: Path, source: str = "") -> Compiled:
    with tempfile.TemporaryDirectory(dir=root) as folder:
        output = Path(folder, "kernel.so")
        finished = _run([*arguments, "-o", str(output)], root, source)
        if finished.returncode == 0 and output.exists():
            return Compiled(output.read_bytes(), finished.stderr)
    if "No space left on device" in finished.stderr:
        raise SetupError(f"the disk that holds {root} is full. Free some space, or point TMPDIR at another.")
    log = finished.stderr.strip() or f"the compiler ended with status {finished.returncode} and no message"
    return Compiled(None, log, repeatable=finished.returncode > 0 and not _MACHINES_FAULT.search(finished.stderr))


def _run(arguments: list[str], folder: Path, source: str = "") -> subprocess.CompletedProcess[str]:
    return run_compiler(
        [*_command(), *arguments],
        source,
        cwd=folder,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"LC_ALL": "C", "TMPDIR": str(folder)},
    )


def _command() -> tuple[str, ...]:
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise SetupError(f"CC is {os.environ['CC']!r}, which is no command ({error}). Correct its quotes.") from None
    found = next(filter(None, map(shutil.which, named[:1] or ("cc", "gcc", "clang"))), None)
    if found is None:
        cause = f"CC names {named[0]!r}, which was not found" if named else "there is no cc, gcc or clang on PATH"
        raise SetupError(f"no C compiler: {cause}. Install one (on Debian: apt install gcc), or set CC to its path.")
    return (os.path.abspath(found), *named[1:])


@cache
def _version(command: tuple[str, ...]) -> str:
    try:
        output = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace", check=True)
        banner = output.stdout.strip().splitlines()[0]
    except (OSError, IndexError, subprocess.CalledProcessError):
        raise SetupError(f"the C compiler {command[0]} does not answer --version. Set CC to a working one.") from None
    # GCC starts with the name that it was called by, and `cc` and `gcc` are one compiler.
    return " ".join([re.sub(r"^\S+ \(", "gcc (", banner) if "Free Software" in output.stdout else banner, *command[1:]])


COMPILER = Compiler(
    toolchain=toolchain,
    compile_job=compile_job,
    arguments=library_arguments,
    preprocess=preprocess,
    uses_threads=uses_openmp,
)
