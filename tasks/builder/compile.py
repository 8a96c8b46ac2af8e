"""Compiles jobs of every kind in a folder of its own."""

import importlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Protocol, cast

from warptune.tasks.compilers.jobs import Compiled, CompileJob, SourceTree, shorten_log
from warptune.tasks.core.devices import Kind
from warptune.tasks.programs import archives
from warptune.tasks.triton import compiler as triton


class Compiler(Protocol):
    """The modules `c` and `nvrtc`."""

    def toolchain(self) -> str: ...

    def compile_job(self, job: CompileJob, root: Path) -> Compiled: ...


def compiler_for(kind: Kind) -> Compiler:
    return cast(
        Compiler,
        importlib.import_module(f"warptune.tasks.platforms.{'cuda.compiler.nvrtc' if kind == 'cuda' else 'cpu.c'}"),
    )


def toolchain_of(compiler: str) -> str:
    """`compiler` is a kind of device, or `triton`."""
    return (triton if compiler == "triton" else compiler_for(cast(Kind, compiler))).toolchain()


class LocalBuilder:
    """Compiles jobs of every kind, under one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._roots: dict[SourceTree, Path] = {}
        self._tritons: dict[tuple[str, ...], triton.TritonCompiler] = {}  # by flags

    def compile(self, job: CompileJob) -> Compiled:
        if job.command is not None:
            return archives.build(job, self._folder)
        if job.is_triton:
            if job.flags not in self._tritons:
                self._tritons[job.flags] = triton.TritonCompiler(self._folder, job.flags)
            return self._tritons[job.flags].compile(job)
        return compiler_for(job.kind).compile_job(job, self.root_of(job.tree))

    def root_of(self, tree: SourceTree) -> Path:
        if tree not in self._roots:
            root = self._folder / f"tree{len(self._roots)}"
            tree.write(root)
            self._roots[tree] = root
        return self._roots[tree]


def compile_once(job: CompileJob) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        return LocalBuilder(Path(folder)).compile(job)


def compile_apart(job: CompileJob) -> Compiled:
    """In a process of its own, for users' programs: NVRTC needs the working folder changed, which all threads share."""
    done = subprocess.run([sys.executable, "-P", "-m", __name__], input=pickle.dumps(job), capture_output=True)
    if done.returncode:
        return Compiled(
            None, shorten_log(f"the compiler failed: {done.stderr.decode(errors='replace')}"), repeatable=False
        )
    compiled: Compiled = pickle.loads(done.stdout)
    return compiled


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(compile_once(pickle.load(sys.stdin.buffer))))
