"""Compiles CUDA to a cubin with NVRTC, which needs neither a GPU nor a driver."""

import codecs
import contextlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from warptune.tasks.compilers.jobs import Compiled, CompileJob, SourceTree
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import SetupError, install_hint
from warptune.tasks.core.versions import NVRTC

INSTALL_HINT = install_hint("cuda")

_WORKING_FOLDER = threading.Lock()
_HAS_SEED_AND_CACHE = (12, 9)  # from here on there are --frandom-seed, a cache in the driver, and --no-cache
# Without a seed, private names hold the process id, unless a public function is defined whose name can serve.
_PUBLIC_FUNCTION = 'extern "C" __device__ void warptune() {}\n'
_PROBE = b"#include <cuda_fp16.h>\nnamespace { template <int n> __global__ void probe(__half* x) { *x = n; } }\n"
_FIRST_WITH_SPECIFIC_FEATURES = 90
_NEEDS_NVCC = re.compile(
    r"not allowed in JIT mode|considered a host|/(cub|thrust|cute|cutlass)/\S+\(\d+\): [a-z ]*error"
)
_FEATURE_MACRO = re.compile(rb"__CUDA_ARCH_(FEAT_|SPECIFIC__|FAMILY_SPECIFIC__|HAS_FEATURE__)")


def version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def toolchain() -> str:
    number = "{}.{}".format(*version())
    NVRTC.require(number, self_test)
    return f"nvrtc {number}"


def self_test() -> None:
    """Raises SetupError unless a small kernel compiles, and to the same binary in two processes."""
    from warptune.tasks.builder.compile import compile_apart

    tree = SourceTree("probe.cu", (("probe.cu", _PROBE),))
    job = CompileJob(kind="cuda", target="sm_90", toolchain="", tree=tree, entries=("probe<2>",))
    first, second = compile_apart(job), compile_apart(job)
    if first.binary is None:
        raise SetupError(f"a small kernel does not compile: {first.log.splitlines()[0]}")
    if first.binary != second.binary:
        raise SetupError("a small kernel compiles to a different binary each time")


def supports(arch: str) -> bool:
    _, numbers = _nvrtc().nvrtcGetSupportedArchs()
    return arch in (f"sm_{number}" for number in numbers)


def target_flags(device: Device, flags: Sequence[str]) -> tuple[str, ...]:
    """What to add to `flags` so that an sm_90 GPU gets `sm_90a`: only that has all its instructions, such as wgmma."""
    is_specific = device.capability >= _FIRST_WITH_SPECIFIC_FEATURES and not names_target(flags)
    return (f"--gpu-architecture=sm_{device.capability}a",) if is_specific else ()


def tests_features(tree: SourceTree) -> bool:
    """Whether the source can tell `sm_90a` from `sm_90`, and so may compile to other code for it."""
    return any(_FEATURE_MACRO.search(content) for _, content in tree.files)


def compile_job(job: CompileJob, root: Path) -> Compiled:
    """Compiles a job whose tree is in `root`. `unpack` reads the binary."""
    nvrtc = _nvrtc()
    _clean_headers(job.tree, root)
    macros = "".join(f"#define {name} {text}\n" for name, text in job.macros)  # -D would reach NVRTC's own header
    prelude = "" if version() >= _HAS_SEED_AND_CACHE else _PUBLIC_FUNCTION
    source = (prelude + macros).encode() + b"#line 1\n" + _as_plain_text(dict(job.tree.files)[job.tree.main])
    status, program = nvrtc.nvrtcCreateProgram(source, os.fsencode(job.tree.main), 0, [], [])
    if status:
        return Compiled(None, f"NVRTC cannot read {job.tree.main}: {status.name}")
    try:
        return _compile(program, job, root)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def arguments(job: CompileJob) -> list[str]:
    """The options that decide a job's code."""
    return [*target_of(job), *(f"-D{name}={text}" for name, text in job.macros), *job.flags]


def target_of(job: CompileJob) -> list[str]:
    return [] if names_target(job.flags) else [f"--gpu-architecture={job.target}"]


def pack(symbols: dict[str, str], cubin: bytes) -> bytes:
    return json.dumps(symbols, sort_keys=True).encode() + b"\n" + cubin


def unpack(binary: bytes) -> tuple[dict[str, str], bytes]:
    """Each entry's symbol, and the cubin."""
    symbols, _, cubin = binary.partition(b"\n")
    return json.loads(symbols), cubin


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError, OSError) as error:
        raise SetupError(f"CUDA solvers need NVRTC, NVIDIA's compiler, which is missing. {INSTALL_HINT}") from error
    return nvrtc


@cache
def _cuda_include_folders() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    return [folder for library in ("cudart", "cccl") if (folder := find_nvidia_header_directory(library))]


def _as_plain_text(content: bytes) -> bytes:
    """A source without a byte order mark, which NVRTC refuses, or NULs, at which it silently stops."""
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\0", b" ")


def _clean_headers(tree: SourceTree, root: Path) -> None:
    for name, content in tree.files:
        if name != tree.main and (plain := _as_plain_text(content)) != content:
            with tempfile.NamedTemporaryFile(dir=root, delete=False) as file:  # another compile may be reading it
                file.write(plain)
            os.replace(file.name, root / name)


def names_target(flags: Sequence[str]) -> bool:
    return any(flag.startswith(("-arch", "--gpu-architecture", "-gencode", "--generate-code")) for flag in flags)


def _options(job: CompileJob) -> list[str]:
    options = [f"-I{folder or '.'}" for folder in (*job.tree.include_folders, *_cuda_include_folders())]
    options += target_of(job)
    if job.for_debugging:
        options += ["--generate-line-info", "--ptxas-options=--verbose"]
    if version() >= _HAS_SEED_AND_CACHE:
        # To use the driver's cache, NVRTC initialises the driver. And a hit there has no log.
        ours = {"no-cache": "--no-cache", "frandom-seed": "--frandom-seed=0"}
        options += [option for name, option in ours.items() if not any(name in flag for flag in job.flags)]
    return [*options, *job.flags]


def _compile(program: Any, job: CompileJob, root: Path) -> Compiled:
    nvrtc = _nvrtc()
    for entry in job.entries:
        nvrtc.nvrtcAddNameExpression(program, entry.encode())
    options = _options(job)
    # Paths end up in asserts, symbols and logs, so NVRTC sees only relative ones.
    with _WORKING_FOLDER, contextlib.chdir(root):
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
    log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
    if status:
        return Compiled(None, job.shortened(_explain(log, job) or status.name))
    cubin = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    if not cubin:
        return Compiled(None, f"error: the flags {' '.join(job.flags)} make NVRTC give no cubin. Remove them.")
    symbols = {entry: nvrtc.nvrtcGetLoweredName(program, entry.encode())[1] for entry in job.entries}
    for entry, symbol in symbols.items():
        if not symbol:
            return Compiled(None, no_such_kernel(entry, job))
    return Compiled(pack({entry: symbol.decode() for entry, symbol in symbols.items()}, cubin), job.shortened(log))


def _explain(log: str, job: CompileJob) -> str:
    """Puts plain words first if the first error is in NVRTC's own list of entries, or if the source needs nvcc."""
    first_error = re.search(r"^(.*?)\(\d+\): (catastrophic )?error.*", log, re.MULTILINE)
    entry = re.search(r"#pragma nv_mangled_name (.*)", log)
    if first_error and first_error[1] == "__nv_name_map" and entry:
        return f"{no_such_kernel(entry[1].strip(), job)}\n{log[first_error.start() :]}"
    line = first_error[0] if first_error else ""
    missing = re.search(r'cannot open source file "(.*)"', line)
    is_system_header = missing and not any(f'"{missing[1]}"'.encode() in content for _, content in job.tree.files)
    if is_system_header or _NEEDS_NVCC.search(line):
        what = f"cannot find <{missing[1]}>, and takes no host headers" if missing else "takes only device code"
        return f'{job.tree.main}: error: NVRTC {what}. For host code, CUB, Thrust or CuTe, set compiler="nvcc".\n{log}'
    return log


def no_such_kernel(entry: str, job: CompileJob) -> str:
    return f"{job.tree.main}: error: entry {entry!r} names no single __global__ function. Check the solver's entry."


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    if buffer:
        get_bytes(program, buffer)
    return bytes(buffer)
