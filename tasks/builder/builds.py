"""A solver on one kind of device: what identifies its results, and how to compile each of its configs."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from warptune.tasks.builder.compile import compiler_for
from warptune.tasks.builder.fingerprint import Fingerprint
from warptune.tasks.builder.sources import collect_files, collect_sources
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.compilers.jobs import Macros as Macros
from warptune.tasks.core.devices import Device
from warptune.tasks.core.values import Values, as_key, digest, from_key
from warptune.tasks.programs import archives
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import CompiledSolver, Cuda, Launch, Python, Solver, defines_of
from warptune.tasks.spec.space import Constraint, space_of
from warptune.tasks.triton import compiler as triton
from warptune.tasks.triton.calls import TritonCalls
from warptune.tasks.triton.solver import Triton

# Built-in functions that were rewritten and do what they did, so that their results stay current. Another edit ends it.
_FORMER_DIGESTS = {"537da41ea2d96da9": "36373a3b520d31ef"}  # gemm's library on a CPU
_DISTRIBUTIONS = {"cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy", "nvidia-cublas", "nvidia-cublas-cu12")}


class Build:
    """A solver on one kind of device. `make_build` picks the subclass for the solver's class."""

    compiler = ""  # that every node must have
    toolchain = ""
    is_compiled = True  # a program's files reach its rank as a binary does
    is_threaded = False
    _tree: SourceTree

    def __init__(self, operation: Operation, solver: Solver, device: Device) -> None:
        self.solver, self.name, self.device = solver, solver.name, device
        self.space = space_of(solver)
        self.constraint = Constraint(solver, self.space, device)
        self.default = self.space.index(solver.default) or 0
        references = (operation.reference, operation.gpu_reference if device.platform.arrays == "cupy" else None)
        # Nothing where they are not used, so that those specs keep their builds.
        extras = (*operation.check_arguments, *["allow_non_finite"] * operation.allow_non_finite)
        self._harness = Fingerprint(
            operation.arguments, *references, operation.check, operation.rtol, operation.atol, *extras
        ).digest
        identity = self._read_solver(operation)
        self.id = digest(identity, self.toolchain, self._harness, Fingerprint(solver.workspace).digest)

    def defines(self, g: Values) -> Macros:
        """What compiling needs of a geometry."""
        return ()

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        raise NotImplementedError

    def launches(self, g: Values, config: int) -> tuple[Launch, ...]:
        return ()

    def workspace_bytes(self, g: Values, config: int) -> int | None:
        return self.solver.workspace_bytes(self.device, g, self.space.values(config))

    def width(self, g: Values, config: int) -> int:
        """How many ranks a trial takes."""
        return 1

    def executable(self, config: int, binary: str, launches: tuple[Launch, ...], workspace: int | None = None) -> str:
        """A hash that is equal for configs that would measure the same thing on one geometry and device."""
        return digest(self.id + self.space.key(config))

    def _job(self, toolchain: str, entries: tuple[str, ...], **details: Any) -> CompileJob:
        kind, target = self.device.kind, self.device.compile_target
        return CompileJob(kind=kind, target=target, toolchain=toolchain, tree=self._tree, entries=entries, **details)

    def _read_solver(self, operation: Operation) -> str:
        """Finds its sources and its toolchain, and returns a hash of its own code."""
        raise NotImplementedError


class _PythonBuild(Build):
    solver: Python
    is_compiled = False

    def _read_solver(self, operation: Operation) -> str:
        call = Fingerprint(self.solver.call_on(self.device.kind))
        self.toolchain = _library_versions(call.libraries, self.device)
        return _FORMER_DIGESTS.get(call.digest, call.digest)


class _SourceBuild(Build):
    """The build of a source file, by its platform's compiler."""

    solver: CompiledSolver

    def defines(self, g: Values) -> Macros:
        return self.solver.macros(defines_of(self.solver, self.solver.defines, g))

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        macros = (*defines, *self.solver.macros(self.space.config(config)))
        return self._job(self.toolchain, self.solver.entries, flags=(*self._target_flags, *self._flags), macros=macros)

    def launches(self, g: Values, config: int) -> tuple[Launch, ...]:
        if not isinstance(self.solver, Cuda):
            return ()
        return self.solver.with_entries(self.solver.ask("launch", self.device, g, self.space.values(config)))

    def executable(self, config: int, binary: str, launches: tuple[Launch, ...], workspace: int | None = None) -> str:
        started = [(one.entry, one.grid, one.block, one.shared) for one in launches] or self.solver.entries
        return digest(f"{self._harness}{binary}{started}{workspace}{self._constants}")

    def _read_solver(self, operation: Operation) -> str:
        solver, compiler = self.solver, compiler_for(self.solver.kind)
        self._tree, self._flags = collect_sources(solver)
        self.compiler, self.toolchain = solver.kind, compiler.toolchain()
        self.is_threaded = compiler.uses_threads(self._tree, self._flags)
        launch, constants = (solver.launch, solver.constants) if isinstance(solver, Cuda) else (None, {})
        self._constants = sorted(constants.items())
        code = Fingerprint(solver.defines, launch).digest
        self._target_flags = compiler.target_flags(self.device, self._flags)
        if self._target_flags and compiler.tests_features(self._tree):
            code += repr(self._target_flags)  # for any other source, results from the plain target hold
        return digest(self._tree.digest, repr((solver.entries, self._flags, self._constants)), code)


class _TritonBuild(Build):
    solver: Triton
    compiler = "triton"

    def defines(self, g: Values) -> Macros:
        return self._calls.defines(g)

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        macros = self._calls.macros(defines, self.space.values(config))
        return self._job(self.toolchain, (self.solver.entry,), flags=self._flags, macros=macros, is_triton=True)

    def launches(self, g: Values, config: int) -> tuple[Launch, ...]:
        c = self.space.values(config)
        return (self._calls.launch(g, c, self.solver.ask("grid", self.device, g, c)),)

    def executable(self, config: int, binary: str, launches: tuple[Launch, ...], workspace: int | None = None) -> str:
        return digest(f"{self._harness}{binary}{launches}{workspace}")

    def _read_solver(self, operation: Operation) -> str:
        solver = self.solver
        self._tree = SourceTree("kernel.json", (("kernel.json", solver.code.encode()),))
        self.toolchain, self._flags = triton.toolchain(), triton.settings()
        self._calls = TritonCalls(operation, solver)
        code = Fingerprint(solver.defines, solver.grid, solver.heuristics).digest
        return digest(self._tree.digest, repr(self._flags), code)


class _ProgramBuild(Build):
    solver: Command

    def defines(self, g: Values) -> Macros:
        """The whole geometry, if a build command may read it."""
        return (("geometry", as_key(g)),) if callable(self.solver.build) else ()

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        g = Values(from_key(defines[0][1]) if defines else {})
        command = self.solver.build_words(g, self.space.values(config))
        return self._job(archives.tool_stamp(command), (), command=command)

    def width(self, g: Values, config: int) -> int:
        c = self.space.values(config)
        self.solver.build_words(g, c)  # a SpecError here spares the driver one from `compile_job`
        return self.solver.width(g, c)

    def _read_solver(self, operation: Operation) -> str:
        solver = self.solver
        self._tree = collect_files(solver)
        code = Fingerprint(solver.run, solver.build, solver.ranks, solver.launcher).digest
        return digest(self._tree.digest, repr([name for name, _ in self._tree.files]), code)


_BUILDS = {Python: _PythonBuild, CompiledSolver: _SourceBuild, Triton: _TritonBuild, Command: _ProgramBuild}


def make_build(operation: Operation, solver: Solver, device: Device) -> Build:
    return next(build for kind, build in _BUILDS.items() if isinstance(solver, kind))(operation, solver, device)


def _library_versions(packages: set[str], device: Device) -> str:
    """The versions of what a Python solver imports, and of the arrays that it is handed."""
    used = packages - sys.stdlib_module_names - {"", "warptune", "numpy", "cupy", "cupyx", "cupy_backends"}
    return ", ".join(version for package in sorted(used | {device.platform.arrays}) for version in _versions(package))


def _versions(package: str) -> list[str]:
    """Each distribution that provides an import name, with its version. `yaml` comes from PyYAML."""

    def installed(names: Iterable[str]) -> Iterator[str]:
        for name in names:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                yield f"{name} {importlib.metadata.version(name)}"

    versions = list(installed(_DISTRIBUTIONS.get(package, (package,))))
    if versions or package in _DISTRIBUTIONS or not (package in sys.modules or importlib.util.find_spec(package)):
        return versions
    return list(installed(sorted(set(_providers(tuple(sys.path)).get(package, ())))))


@functools.cache
def _providers(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    """Distributions by import name. It reads every distribution's list of files, so it is the last resort."""
    return importlib.metadata.packages_distributions()
