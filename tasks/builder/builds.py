"""A solver on one kind of device: what identifies its results, and how to compile each of its configs."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from warptune.tasks.builder.compile import compiler_for
from warptune.tasks.builder.fingerprint import Fingerprint, reads_geometry
from warptune.tasks.builder.sources import collect_files, collect_sources
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.compilers.jobs import Macros as Macros
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.values import Values, as_key, digest, from_key
from warptune.tasks.programs import archives
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.dataset.base import size_of
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.preparation import argument_specs
from warptune.tasks.spec.shape_inference import ArraySpec
from warptune.tasks.spec.solvers import CompiledSolver, Cuda, Launch, LaunchedSolver, Python, Solver, defines_of
from warptune.tasks.spec.space import Constraint, space_of
from warptune.tasks.triton import compiler as triton
from warptune.tasks.triton.calls import TritonCalls
from warptune.tasks.triton.launch import Part, as_job
from warptune.tasks.triton.solver import Triton

# Built-in functions that were rewritten and do what they did, so that their results stay current. Another edit ends it.
_FORMER_DIGESTS = {"537da41ea2d96da9": "36373a3b520d31ef"}  # gemm's library on a CPU
_SHAPES_SAMPLED = 8
_GEOMETRY = "whole geometry"  # no macro can have this name
_DISTRIBUTIONS = {
    "cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy-rocm-7-0", "cupy", "nvidia-cublas", "nvidia-cublas-cu12")
}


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
        extras += (*["keep_strides"] * operation.keep_strides, *["torch"] * (operation.arrays == "torch"))
        extras += (("prepare", solver.prepare),) if solver.prepare else ()
        code = (operation.arguments, *references, operation.check, operation.rtol, operation.atol, *extras)
        self._harness = Fingerprint(*code, with_strides=operation.keep_strides).digest
        identity = self._read_solver(operation)
        self.id = digest(identity, self.toolchain, self._harness, Fingerprint(solver.workspace).digest)

    def defines(self, g: Values) -> Macros:
        """What compiling needs of a geometry."""
        return ()

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        raise NotImplementedError

    def launches(self, g: Values, config: int) -> tuple[Launch, ...]:
        return ()

    def recipe(self, g: Values, config: int) -> str:
        """How to build a config without warptune, as `Trial.recipe` holds it."""
        return ""

    def workspace_bytes(self, g: Values, config: int) -> int | None:
        return self.solver.workspace_bytes(self.device, g, self.space.values(config))

    def require_as_planned(self, g: Values, config: int, prepared: Mapping[str, Any]) -> None:
        """Raises SpecError unless its launches fit what `prepare` has made of a caller's arguments."""

    def known_footprint(self, g: Values) -> int:
        """About what `Dataset.footprint` will be, if it has the arguments' shapes anyway. Otherwise 0."""
        return 0

    def width(self, g: Values, config: int) -> int:
        """How many ranks a trial takes."""
        return 1

    def executable(self, config: int, binary: str, launches: tuple[Launch, ...], workspace: int | None = None) -> str:
        """A hash that is equal for configs that would measure the same thing on one geometry and device."""
        return digest(self.id + self.space.key(config))

    def _harness_of(self, config: int) -> str:
        """A hash of a config's inputs and checks. With `prepare`, one binary and launch may serve different work."""
        return self._harness + (self.space.key(config) if self.solver.prepare else "")

    def _job(self, toolchain: str, entries: tuple[str, ...], **details: Any) -> CompileJob:
        kind, target = self.device.kind, self.device.compile_target
        return CompileJob(kind=kind, target=target, toolchain=toolchain, tree=self._tree, entries=entries, **details)

    def _read_solver(self, operation: Operation) -> str:
        """Finds its sources and its toolchain, and returns a hash of its own code."""
        raise NotImplementedError


class _PythonBuild(Build):
    solver: Python

    def defines(self, g: Values) -> Macros:
        return (("geometry", as_key(g if reads_geometry(self.solver.build) else {})),) if self.solver.build else ()

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        macros = (*defines, ("config", self.space.key(config)), ("device", self.device.id))
        return self._job(self._builder, self._names, macros=macros, is_python=True)

    def _read_solver(self, operation: Operation) -> str:
        call = Fingerprint(self.solver.call_on(self.device.kind))
        libraries = call.libraries | {operation.arrays}
        self.is_compiled = self.is_threaded = self.solver.build is not None
        if not self.is_compiled:
            self.toolchain = _library_versions(libraries, self.device)
            return _FORMER_DIGESTS.get(call.digest, call.digest)
        build = Fingerprint(self.solver.build)
        self.toolchain = _library_versions(libraries | build.libraries, self.device)
        self._tree, self._names = SourceTree("", ()), (operation.name, self.name)
        # A pickle may hold bytecode, and the solver's classes, which `call` may be alone in using.
        self._builder = digest(self.toolchain, sys.version, build.digest, call.digest)
        return digest(call.digest, build.digest)


class _SourceBuild(Build):
    """The build of a source file, by its platform's compiler."""

    solver: CompiledSolver

    def defines(self, g: Values) -> Macros:
        macros = self.solver.macros(defines_of(self.solver, self.solver.defines, g))
        return (*macros, (_GEOMETRY, as_key(g))) if self._flags_read_geometry else macros

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        try:
            job = self._as_written(defines, config)
            flags = self._sources.relative_flags(self.solver, job.flags)
            return replace(job, flags=flags, typical_launches=tuple(self._typical_launches(config)))
        except SpecError as error:
            return self._job(self.toolchain, self.solver.entries, fault=str(error))

    def recipe(self, g: Values, config: int) -> str:
        solver = self.solver
        if not solver.has_recipes:
            return ""
        source = os.path.relpath(solver.folder / solver.source, solver.folder)
        try:
            job = self._as_written(self.defines(g), config)
        except SpecError:
            return ""
        arguments = self._compiler.arguments(replace(job, tree=SourceTree(source, self._tree.files)))
        recipe = {"compiler": self.toolchain, "source": source, "entries": solver.entries, "arguments": arguments}
        return json.dumps(recipe | {"any_geometry": not (solver.defines or self._flags_read_geometry)})

    def _as_written(self, defines: Macros, config: int) -> CompileJob:
        """A config's job, with the paths in its flags as the spec gives them."""
        solver, c = self.solver, self.space.values(config)
        flags = solver.flags_for(self.device, Values(from_key(dict(defines).get(_GEOMETRY, "{}"))), c)
        return self._job(
            self.toolchain,
            solver.entries,
            compiler=solver.compiler_name,
            flags=(*self._compiler.target_flags(self.device, flags), *flags),
            macros=(*(macro for macro in defines if macro[0] != _GEOMETRY), *solver.macros(c)),
        )

    def launches(self, g: Values, config: int) -> tuple[Launch, ...]:
        if not isinstance(self.solver, LaunchedSolver):
            return ()
        return self.solver.with_entries(self.solver.ask("launch", self.device, g, self.space.values(config)))

    def executable(self, config: int, binary: str, launches: tuple[Launch, ...], workspace: int | None = None) -> str:
        started = [(one.entry, one.grid, one.block, one.shared) for one in launches] or self.solver.entries
        return digest(f"{self._harness_of(config)}{binary}{started}{workspace}{self._constants}")

    def _read_solver(self, operation: Operation) -> str:
        solver = self.solver
        compiler = self._compiler = compiler_for(self.device.kind, solver.compiler_name)
        is_tuned, given = callable(solver.flags), self._typical_flags(operation)
        self._flags_read_geometry = is_tuned and reads_geometry(solver.flags)
        self._sources = collect_sources(solver, given)
        self._tree, flags = self._sources.tree, self._sources.relative_flags(solver, given)
        self.compiler = "/".join(filter(None, [self.device.kind, solver.compiler_name]))
        self.toolchain, self.is_threaded = compiler.toolchain(), compiler.uses_threads(self._tree, flags)
        launch = solver.launch if isinstance(solver, LaunchedSolver) else None
        self._constants = sorted(solver.constants.items() if isinstance(solver, Cuda) else ())
        self._samples = (
            (operation.shapes[:_SHAPES_SAMPLED] or [operation.made_up_geometry(1024)]) if compiler.specialises else ()
        )
        code = Fingerprint(solver.defines, launch, *[solver.flags] * is_tuned).digest
        fixed = () if is_tuned else flags
        if (target_flags := compiler.target_flags(self.device, fixed)) and compiler.tests_features(self._tree):
            code += repr(target_flags)  # for any other source, results from the plain target hold
        return digest(self._tree.digest, repr((solver.entries, fixed, self._constants)), code)

    def _typical_launches(self, config: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        for g in self._samples:
            with contextlib.suppress(SpecError):
                yield from ((one.grid, one.block) for one in self.launches(Values(g), config))

    def _typical_flags(self, operation: Operation) -> tuple[str, ...]:
        """The flags of some config and geometry, which tell where its headers are."""
        for g in (*operation.shapes[:1], operation.made_up_geometry(1024)):
            for config in chain([self.default], islice(self.space.shuffled("flags"), 16)):
                with contextlib.suppress(SpecError):
                    return self.solver.flags_for(self.device, Values(g), self.space.values(config))
        return ()  # each job has the fault


class _TritonBuild(Build):
    solver: Triton
    compiler = "triton"

    def defines(self, g: Values) -> Macros:
        return self._calls.defines(g)

    def compile_job(self, defines: Macros, config: int) -> CompileJob:
        tree, entries, macros = as_job(self._calls.parts(defines, self.space.values(config)))
        return replace(self._job(self.toolchain, entries, flags=self._flags, macros=macros, is_triton=True), tree=tree)

    def launches(self, g: Values, config: int) -> tuple[Launch, ...]:
        return self._calls.launches(g, self.space.values(config))

    def require_as_planned(self, g: Values, config: int, prepared: Mapping[str, Any]) -> None:
        self._calls.require_as_planned(g, self.space.values(config), prepared)

    def known_footprint(self, g: Values) -> int:
        try:
            specs = argument_specs(self._operation, g)[0].values()
        except (SpecError, MemoryError):  # making the dataset will report it
            return 0
        return sum((2 + one.is_output) * size_of(one) for one in specs if isinstance(one, ArraySpec))

    def executable(self, config: int, binary: str, launches: tuple[Launch, ...], workspace: int | None = None) -> str:
        return digest(f"{self._harness_of(config)}{binary}{launches}{workspace}")

    def _read_solver(self, operation: Operation) -> str:
        solver, kernels = self.solver, self.solver.kernels
        self._tree = as_job([Part(kernel.name, kernel.code, ()) for kernel in kernels])[0]
        self.toolchain, self._flags = triton.toolchain(), triton.settings()
        self._operation, self._calls = operation, TritonCalls(operation, solver, self.device)
        if solver.pruning:
            self.constraint.prune(solver.pruning, self._calls.is_pruned)
        code = Fingerprint(solver.defines, solver.launch or solver.grid, *(one.heuristics for one in kernels)).digest
        return digest(self._tree.digest, repr(self._flags), code + self._hooks())

    def _hooks(self) -> str:
        """A hash of what runs before the launches. Empty if nothing does."""
        solver = self.solver
        tuners = [one.tuner for one in solver.kernels if one.tuner and (one.tuner.reset_to_zero or one.tuner.pre_hook)]
        resets = [(one.reset_to_zero, one.pre_hook, bool(solver.configs)) for one in tuners if self._calls.may_fill]
        digests = {hook: Fingerprint(hook).digest for hook in set(solver.hooks.values())}
        hooks = {key: digests[hook] for key, hook in solver.hooks.items()}
        is_uniform = len(hooks) == len(solver.configs or ()) and len(set(hooks.values())) == 1  # so the list may grow
        described = set(hooks.values()) if is_uniform else sorted(hooks.items())
        return Fingerprint(resets, described).digest if resets or hooks else ""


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
