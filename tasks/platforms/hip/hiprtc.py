"""Compiles CUDA or HIP to an AMD code object with hiprtc, which needs neither a GPU nor a driver."""

import contextlib
import ctypes
import os
import re
import threading
from functools import cache
from pathlib import Path

from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.values import digest
from warptune.tasks.platforms.cuda.compiler.nvrtc import no_such_kernel, pack
from warptune.tasks.platforms.hip import rocm

PRELUDE = Path(__file__).with_name("prelude.h").read_text()

_WORKING_FOLDER = threading.Lock()
# hiprtc has what these declare built in, and may lack the files.
_EMPTY_HEADERS = (b"hip/hip_runtime.h", b"hip/hip_fp16.h", b"cuda_runtime.h", b"cuda_fp16.h")
# Without -fuse-cuid=none, a random symbol makes every binary different.
_OPTIONS = ("-O3", "-std=c++17", "-fuse-cuid=none", "-DHIP_ENABLE_WARP_SYNC_BUILTINS")
_TEMPORARY_FOLDER = re.compile(r"[^\s'\"]*/comgr-[\w-]+/(?:input|include)/")


def toolchain() -> str:
    """The version in the library's name, since hiprtcVersion gives the same for all, and a hash of what we add."""
    version = re.sub(r".*\.so\.?|-.*", "", _path("hiprtc").name)
    return f"hiprtc {version}, prelude {digest(PRELUDE, *_OPTIONS)[:8]}"


def supports(arch: str) -> bool:
    return arch in _targets(_path("amd_comgr"))


def arguments(job: CompileJob) -> list[str]:
    """The options that decide a job's code."""
    return [f"--offload-arch={job.target}", *_OPTIONS, *(f"-D{name}={text}" for name, text in job.macros), *job.flags]


def source_of(job: CompileJob) -> str:
    """The text that is compiled. The macros come after the prelude and hiprtc's own header, which they could break."""
    macros = "".join(f"#define {name} {text}\n" for name, text in job.macros)
    return f'{PRELUDE}{macros}#include "{job.tree.main}"\n'


def compile_job(job: CompileJob, root: Path) -> Compiled:
    """Compiles a job whose tree is in `root`. `nvrtc.unpack` reads the binary."""
    if not supports(job.target):  # hiprtc would crash
        return Compiled(None, f"error: {toolchain()} cannot compile for {job.target}. Set ROCM_PATH to a later ROCm.")
    hiprtc, program, count = _load(_path("hiprtc")), ctypes.c_void_p(), len(_EMPTY_HEADERS)
    headers = _texts([b"\n"] * count), _texts(list(_EMPTY_HEADERS))
    if status := hiprtc.hiprtcCreateProgram(ctypes.byref(program), os.fsencode(source_of(job)), b"", count, *headers):
        return Compiled(None, f"error: hiprtc cannot read {job.tree.main} (status {status})")
    try:
        return _compile(hiprtc, program, job, root)
    finally:
        hiprtc.hiprtcDestroyProgram(ctypes.byref(program))


def _compile(hiprtc: ctypes.CDLL, program: ctypes.c_void_p, job: CompileJob, root: Path) -> Compiled:
    for entry in job.entries:
        hiprtc.hiprtcAddNameExpression(program, entry.encode())
    folders = [f"-I{folder or '.'}" for folder in ("", *job.tree.include_folders)]
    remarks = ["-Rpass-analysis=kernel-resource-usage"] * job.for_debugging
    options = [os.fsencode(one) for one in (f"--offload-arch={job.target}", *_OPTIONS, *folders, *remarks, *job.flags)]
    # Paths end up in asserts and logs, so hiprtc sees only relative ones.
    with _WORKING_FOLDER, contextlib.chdir(root):
        status = hiprtc.hiprtcCompileProgram(program, len(options), _texts(options))
    log = _plain_log(_read(hiprtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace"), job)
    if status:
        return Compiled(None, job.shortened(log or f"error: hiprtc failed with status {status}"))
    symbols = {}
    for entry in job.entries:
        symbol = ctypes.c_char_p()
        if hiprtc.hiprtcGetLoweredName(program, entry.encode(), ctypes.byref(symbol)) or not symbol.value:
            return Compiled(None, no_such_kernel(entry, job))
        symbols[entry] = symbol.value.decode()
    return Compiled(pack(symbols, _read(hiprtc, program, "Code")), job.shortened(log))


def _plain_log(log: str, job: CompileJob) -> str:
    """A log that starts at the first message, and in plain words if that is about hiprtc's own list of entries."""
    log = re.sub(r"(?m)^In file included from CompileSource.*\n|^\./", "", _TEMPORARY_FOLDER.sub("", log))
    first = re.search(r"(?m)^.*error: .*\n.*", log)
    wrong = [entry for entry in job.entries if first and "__amdgcn_name_expr" in first[0] and entry in first[0]]
    return f"{no_such_kernel(max(wrong, key=len), job)}\n{log}" if wrong else log


def _read(hiprtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    hiprtc[f"hiprtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        hiprtc[f"hiprtcGet{what}"](program, buffer)
    return buffer.raw[: size.value]


def _texts(texts: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*texts)


def _path(name: str) -> Path:
    if not (path := rocm.library_path(name)):
        raise SetupError(
            f"CUDA and HIP solvers for AMD's GPUs need hiprtc, and lib{name}.so was not found. "
            "Install ROCm 6.3 or later, or conda-forge's hip-runtime-amd, and set ROCM_PATH to its folder."
        )
    return path


@cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise SetupError(f"cannot load {path}: {error}. Set ROCM_PATH to a whole ROCm.") from error


@cache
def _targets(comgr_path: Path) -> set[str]:
    comgr, count, name = _load(comgr_path), ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    found = set()
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        found.add((name.value or b"").decode().removeprefix("amdgcn-amd-amdhsa--"))
    return found
