"""Compiles jobs of every kind in a folder of its own, and says what a binary's kernels take of a GPU."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

from warptune.tasks.builder.python import PythonBuilder
from warptune.tasks.compilers.jobs import Compiled, CompileJob, SourceTree, shorten_log
from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.platform import platform_of
from warptune.tasks.programs import archives
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.triton import compiler as triton


class KernelUsage(NamedTuple):
    """What one kernel of a binary takes of a GPU."""

    registers: int  # per thread
    spill_bytes: int  # a thread's local memory: spilled registers, and arrays that could not be held in registers
    shared_bytes: int  # per block, before what a launch adds
    max_threads: int | None = None  # by __launch_bounds__
    threads: int | None = None  # per block, if the compiler and not the launch decides, as in Triton


Kernels = Mapping[str, KernelUsage]  # by entry


class Resources(NamedTuple):
    """The most registers and memory that any of a config's launches takes. None unless it is a GPU binary."""

    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None  # static and dynamic


def resources_of(kernels: Kernels, launches: Sequence[Launch]) -> Resources:
    used = [(kernel, launch) for launch in launches if (kernel := kernels.get(launch.entry or ""))]
    each = [(kernel.registers, kernel.spill_bytes, kernel.shared_bytes + launch.shared) for kernel, launch in used]
    # A launch may ask for any amount, and the perf-db's column must hold it.
    return Resources(*(min(max(0, *amounts), 2**63 - 1) for amounts in zip(*each, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Compiler:
    """A platform's compiler, and what it can tell of sources and binaries."""

    toolchain: Callable[[], str]  # its name and version, which are part of a build's id
    compile_job: Callable[[CompileJob, Path], Compiled]  # the folder holds `job.tree`
    arguments: Callable[[CompileJob], list[str]] = lambda job: list(job.flags)  # to build the same without warptune
    others: Mapping[str, "Compiler"] = field(default_factory=dict)  # that a solver may name in its place
    changes_folder: bool = False  # the process's working folder, while it compiles
    specialises: bool = False  # for a job's `typical_launches`, which spares their first calls a compile
    supports: Callable[[str], bool] = lambda arch: True
    preprocess: Callable[[CompileJob, Path], str | None] = lambda job, root: None
    uses_threads: Callable[[SourceTree, Sequence[str]], bool] = lambda tree, flags: False
    target_flags: Callable[[Device, Sequence[str]], tuple[str, ...]] = lambda device, flags: ()
    tests_features: Callable[[SourceTree], bool] = lambda tree: True  # whether `target_flags` may change its code
    kernels_in: Callable[[CompileJob, bytes], Kernels] = lambda job, binary: {}
    has_unknown_limits: Callable[[Device], bool] = lambda device: False  # so that `launch_refusal` cannot tell
    launch_refusal: Callable[[Device, Kernels, Sequence[Launch]], str] = lambda device, kernels, launches: ""


def compiler_for(kind: Kind, name: str = "") -> Compiler:
    usual = cast(Compiler, platform_of(kind).compiler)
    return usual.others[name] if name else usual


def toolchain_of(compiler: str) -> str:
    """The toolchain of a kind of device, of one of its other compilers as `kind/name`, or of `triton`."""
    return triton.toolchain() if compiler == "triton" else compiler_for(*compiler.split("/")).toolchain()


def kernels_in(job: CompileJob, binary: bytes | None) -> Kernels:
    if binary is None or job.command is not None or job.is_python:
        return {}
    return compiler_for(job.kind).kernels_in(job, binary)


def launch_refusal(device: Device, kernels: Kernels, launches: Sequence[Launch]) -> str:
    """Why the device is certain to refuse one of these launches. Empty if it is not, or if we cannot tell."""
    return compiler_for(device.kind).launch_refusal(device, kernels, launches) if kernels else ""


class LocalBuilder:
    """Compiles jobs of every kind, under one folder."""

    def __init__(self, folder: Path, python: PythonBuilder | None = None) -> None:
        self._folder, self._python = folder, python
        self._roots: dict[SourceTree, Path] = {}
        self._tritons: dict[tuple[str, ...], triton.TritonCompiler] = {}  # by flags

    def compile(self, job: CompileJob) -> Compiled:
        if job.fault:
            return Compiled(None, job.fault, repeatable=False)
        if job.is_python:
            assert self._python is not None
            return self._python.compile(job)
        if job.command is not None:
            return archives.build(job, self._folder)
        if job.is_triton and not platform_of(job.kind).is_emulated:
            if job.flags not in self._tritons:
                self._tritons[job.flags] = triton.TritonCompiler(self._folder, job.flags)
            return self._tritons[job.flags].compile(job)
        return compiler_for(job.kind, job.compiler).compile_job(job, self.root_of(job.tree))

    def root_of(self, tree: SourceTree) -> Path:
        if tree not in self._roots:
            root = self._folder / f"tree{len(self._roots)}"
            tree.write(root)
            self._roots[tree] = root
        return self._roots[tree]


def compile_once(job: CompileJob, python: PythonBuilder | None = None) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        return LocalBuilder(Path(folder), python).compile(job)


def compile_apart(job: CompileJob) -> Compiled:
    """Compiles in a child process, since all threads of a user's program share its working folder."""
    done = subprocess.run([sys.executable, "-P", "-m", __name__], input=pickle.dumps(job), capture_output=True)
    if done.returncode:
        return Compiled(
            None, shorten_log(f"the compiler failed: {done.stderr.decode(errors='replace')}"), repeatable=False
        )
    compiled: Compiled = pickle.loads(done.stdout)
    return compiled


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(compile_once(pickle.load(sys.stdin.buffer))))
