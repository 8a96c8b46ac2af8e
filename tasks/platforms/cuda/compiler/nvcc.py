"""Compiles CUDA to a cubin with nvcc, for files that NVRTC cannot take. Their host code is parsed, and never run."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.errors import SetupError, install_hint
from warptune.tasks.platforms.cuda.compiler import nvrtc

_UNIT, _PTX, _CUBIN = "warptune-unit.cu", "warptune-unit.ptx", "warptune-unit.cubin"
_ENTRY = re.compile(r"^.*\bwarptune_entry_(\d+) = ([\w$]+);$", re.MULTILINE)
_HASH_OF_PATH = re.compile(r"(_GLOBAL__N__|_INTERNAL_)[0-9a-f]{8}")  # in private names, so that equal code would differ
_ERROR_AT_A_LINE = re.compile(r"^(.*?)\(\d+\): error", re.MULTILINE)


def toolchain() -> str:
    return _version(_command())


def arguments(job: CompileJob) -> list[str]:
    """nvcc splits an option's value at commas, unless they are escaped."""
    macros = (re.sub(r'[\\,"]', r"\\\g<0>", f"-D{name}={text}") for name, text in job.macros)
    return [*nvrtc.target_of(job), *macros, f"./{job.tree.main}", *job.flags]


def compile_job(job: CompileJob, root: Path) -> Compiled:
    """Compiles a job whose tree is in `root`, to what `nvrtc.unpack` reads."""
    with tempfile.TemporaryDirectory(prefix="warptune-") as name:
        folder = Path(name)
        for path in root.iterdir():  # so that paths in asserts and logs are relative
            (folder / path.name).symlink_to(path)
        (folder / _UNIT).write_bytes(_unit(job))
        return _compile(job, folder)


def _unit(job: CompileJob) -> bytes:
    """The source, and a pointer to each entry: that instantiates a template, and shows its symbol in the PTX."""
    lines = [f"#define {name} {text}" for name, text in job.macros]
    lines += [f'#include "{job.tree.main}"']
    for number, entry in enumerate(job.entries):
        lines += [f'#line 1 "entry {number}"', f"__device__ void* warptune_entry_{number} = (void*)({entry});"]
    return os.fsencode("\n".join(lines) + "\n")


def _compile(job: CompileJob, folder: Path) -> Compiled:
    options = [*(f"-I{one or '.'}" for one in job.tree.include_folders), *nvrtc.target_of(job), *job.flags]
    if job.for_debugging:
        options += ["--generate-line-info", "--ptxas-options=--verbose"]
    front = _run(["--ptx", *options, _UNIT, "-o", _PTX], folder)
    if front.returncode or not (folder / _PTX).exists():
        return _refusal(job, front)
    ptx = _HASH_OF_PATH.sub(r"\g<1>00000000", (folder / _PTX).read_text("latin-1"))
    found = {job.entries[int(number)]: symbol for number, symbol in _ENTRY.findall(ptx)}
    for entry in job.entries:
        if f".entry {found.get(entry)}(" not in ptx:
            return Compiled(None, nvrtc.no_such_kernel(entry, job))
    (folder / _PTX).write_text(_ENTRY.sub("", ptx), "latin-1")
    only_ours = [f"--ptxas-options=--entry={','.join(found.values())}"]  # a `main` may instantiate many more
    back = _run(["--cubin", *options, *only_ours, _PTX, "-o", _CUBIN], folder)
    if back.returncode or not (folder / _CUBIN).exists():
        return _refusal(job, back)
    return Compiled(nvrtc.pack(found, (folder / _CUBIN).read_bytes()), job.shortened(front.stdout + back.stdout))


def _refusal(job: CompileJob, finished: subprocess.CompletedProcess[str]) -> Compiled:
    """Only an error at a line of the source is cached: a missing header or host compiler may yet be installed."""
    log = finished.stdout.strip() or f"nvcc ended with status {finished.returncode} and no output. Check the flags."
    first = _ERROR_AT_A_LINE.search(log)
    if first and (number := re.fullmatch(r"entry (\d+)", first[1])):
        log = f"{nvrtc.no_such_kernel(job.entries[int(number[1])], job)}\n{log}"
    return Compiled(None, job.shortened(log), repeatable=bool(first))


def _run(words: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [_command(), *words],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"LC_ALL": "C", "TMPDIR": str(folder)},
    )


def _command() -> str:
    homes = [f"{home}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    wheels = [f"{site}/nvidia/cu13/bin" for site in sys.path if site]
    found = shutil.which("nvcc", path=os.pathsep.join([*homes, *os.get_exec_path(), *wheels, "/usr/local/cuda/bin"]))
    if found is None:
        raise SetupError(f"there is no nvcc. Put a CUDA toolkit's on PATH, or set CUDA_HOME. {install_hint('nvcc')}")
    return os.path.abspath(found)


@cache
def _version(command: str) -> str:
    try:
        output = subprocess.run([command, "--version"], capture_output=True, text=True, errors="replace").stdout
    except OSError:
        output = ""
    if not (number := re.search(r"\bV(\d+(\.\d+)+)", output)):
        raise SetupError(f"{command} does not answer --version. Set CUDA_HOME to a working CUDA toolkit.")
    return f"nvcc {number[1]}"
