"""A solver on one kind of device: what identifies its results, and how to compile each of its configs."""

import importlib.metadata
import sys
from collections.abc import Mapping

from warptune.tasks.calling import call_spec
from warptune.tasks.compilers import c
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.compilers.jobs import Macros as Macros
from warptune.tasks.compilers.workshop import compiler_for
from warptune.tasks.devices import Device
from warptune.tasks.fingerprint import Fingerprint
from warptune.tasks.programs import archives
from warptune.tasks.programs.command import Command
from warptune.tasks.solvers import CompiledSolver, Cuda, Launch, Python, Solver
from warptune.tasks.sources import collect_files, collect_sources
from warptune.tasks.space import Constraint, Space
from warptune.tasks.spec import Operation
from warptune.tasks.triton import compiler as triton
from warptune.tasks.triton.calls import TritonCalls
from warptune.tasks.triton.solver import Triton
from warptune.tasks.values import Values, as_key, digest, from_key

_DISTRIBUTIONS = {"cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy", "nvidia-cublas")}


def compile_target(device: Device) -> str:
    """A cubin runs on every GPU of its architecture; a C library only on the kind of CPU that built it."""
    return device.arch if device.kind == "cuda" else f"{device.name} {device.arch}"


class Build:
    def __init__(self, operation: Operation, solver: Solver, device: Device) -> None:
        self.solver, self.name, self.device = solver, solver.name, device
        self.space = Space(solver.params)
        self.constraint = Constraint(solver, self.space, device)
        self.default = self.space.index(solver.default) or 0
        self.compiler = ""  # that every node must have
        self.is_compiled = not isinstance(solver, Python)  # a program's files reach its rank as a binary does
        self.is_threaded = False
        references = (operation.reference, operation.gpu_reference if device.kind == "cuda" else None)
        self._harness = Fingerprint(
            operation.arguments, *references, operation.check, operation.rtol, operation.atol
        ).digest
        self._constants = sorted(solver.constants.items()) if isinstance(solver, Cuda) else []
        if isinstance(solver, CompiledSolver):
            self._tree, self._flags = collect_sources(solver)
            self.compiler, self.toolchain = solver.kind, compiler_for(solver.kind).toolchain()
            self.is_threaded = solver.kind == "cpu" and c.uses_openmp(self._tree, self._flags)
            code = Fingerprint(solver.defines, solver.launch if isinstance(solver, Cuda) else None).digest
            identity = digest(self._tree.digest, repr((solver.entries, self._flags, self._constants)), code)
        elif isinstance(solver, Triton):
            self._tree = SourceTree("kernel.json", (("kernel.json", solver.code.encode()),))
            self.compiler, self.toolchain, self._flags = "triton", triton.toolchain(), triton.settings()
            self._calls = TritonCalls(operation, solver)
            code = Fingerprint(solver.defines, solver.grid, solver.heuristics).digest
            identity = digest(self._tree.digest, repr(self._flags), code)
        elif isinstance(solver, Command):
            self._tree, self.toolchain = collect_files(solver), ""
            code = Fingerprint(solver.run, solver.build, solver.ranks, solver.launcher).digest
            identity = digest(self._tree.digest, repr([name for name, _ in self._tree.files]), code)
        else:
            assert isinstance(solver, Python)
            call = Fingerprint(solver.call)
            self.toolchain = _library_versions(call.libraries, device)
            identity = call.digest
        self.id = digest(identity, self.toolchain, self._harness, Fingerprint(solver.workspace).digest)

    def defines(self, g: Values) -> Macros:
        """What compiling needs of a geometry. A build command may read all of it."""
        solver = self.solver
        if isinstance(solver, Triton):
            return self._calls.defines(g)
        if isinstance(solver, Command) and callable(solver.build):
            return (("geometry", as_key(dict(vars(g)))),)
        if not isinstance(solver, CompiledSolver) or solver.defines is None:
            return ()
        defines = call_spec(f"solver {self.name!r}: defines", solver.defines, g)
        if not isinstance(defines, Mapping) or defines.keys() & solver.params.keys():
            raise solver.error(f"defines must return a dict of macros that are not parameters, not {defines!r}.")
        return tuple(solver.macro(name, value) for name, value in defines.items())

    def launches(self, g: Values, config: int) -> tuple[Launch, ...]:
        if isinstance(self.solver, Triton):
            c = self.space.values(config)
            return (self._calls.launch(g, c, self.solver.ask("grid", self.device, g, c)),)
        if not isinstance(self.solver, Cuda):
            return ()
        return self.solver.with_entries(self.solver.ask("launch", self.device, g, self.space.values(config)))

    def workspace_bytes(self, g: Values, config: int) -> int | None:
        return self.solver.workspace_bytes(self.device, g, self.space.values(config))

    def width(self, g: Values, config: int) -> int:
        """How many ranks a trial takes. A SpecError here spares the driver one from `compile_job`."""
        if not isinstance(self.solver, Command):
            return 1
        self.solver.build_words(g, self.space.values(config))
        return self.solver.width(g, self.space.values(config))

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        solver = self.solver
        if isinstance(solver, Command):
            command = solver.build_words(Values(from_key(defines[0][1]) if defines else {}), self.space.values(config))
            target, stamp = compile_target(self.device), archives.tool_stamp(command)
            return CompileJob(
                kind=solver.device, target=target, toolchain=stamp, tree=self._tree, entries=(), command=command
            )
        entries: tuple[str, ...]
        if isinstance(solver, Triton):
            entries, macros = (solver.entry,), self._calls.macros(defines, self.space.values(config))
        else:
            assert isinstance(solver, CompiledSolver)
            entries = solver.entries
            macros = (*defines, *(solver.macro(name, value) for name, value in self.space.config(config).items()))
        return CompileJob(
            kind=self.device.kind,
            target=compile_target(self.device),
            toolchain=self.toolchain,
            tree=self._tree,
            entries=entries,
            flags=self._flags,
            macros=macros,
            is_triton=isinstance(solver, Triton),
        )

    def executable(self, config: int, binary: str, launches: tuple[Launch, ...], workspace: int | None = None) -> str:
        """Trials of one geometry and device with the same one would measure the same thing."""
        if isinstance(self.solver, Triton):
            return digest(f"{self._harness}{binary}{launches}{workspace}")
        if not isinstance(self.solver, CompiledSolver):
            return digest(self.id + self.space.key(config))
        started = [(one.entry, one.grid, one.block, one.shared) for one in launches] or self.solver.entries
        return digest(f"{self._harness}{binary}{started}{workspace}{self._constants}")


def _library_versions(packages: set[str], device: Device) -> str:
    """Of what a Python solver imports, and of the arrays that it is handed."""
    arrays, other = ("cupy", "numpy") if device.kind == "cuda" else ("numpy", "cupy")
    versions = []
    for package in sorted((packages | {arrays}) - sys.stdlib_module_names - {"warptune", other}):
        for name in _DISTRIBUTIONS.get(package, (package,)):
            try:
                versions.append(f"{name} {importlib.metadata.version(name)}")
            except (importlib.metadata.PackageNotFoundError, ValueError):
                continue
    return ", ".join(versions)
