"""One config of one solver as a function of the caller's own arrays."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from warptune.tasks.builder.builds import Build, make_build
from warptune.tasks.builder.compile import compile_apart, compile_once, compiler_for
from warptune.tasks.builder.signature import require_fit
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import OptionError, SpecError, suggest
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.core.values import Value, Values, as_text
from warptune.tasks.runner.workspace import UNTYPED
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.parameters import (
    ArgumentError,
    ArrayParameter,
    Parameter,
    ScalarParameter,
    parameters_of,
    written_by,
)
from warptune.tasks.spec.solvers import Cuda, Launch, Python, Solver
from warptune.tasks.spec.space import Space, space_of

__all__ = ["ArgumentError", "Kernel", "bind"]

_WORKSPACE = ArrayParameter("workspace", UNTYPED, None, is_fortran=False, is_output=True)
_COMPILING = threading.Lock()  # threads that want one binary wait for it, and then find it in the cache


class Binding(Protocol):
    """What a platform gives so that its kernels run on a caller's arrays."""

    def checked_call(
        self, parameters: Sequence[Parameter], run: Callable[..., object], is_written: Callable[[str], bool]
    ) -> Callable[[Sequence[Any]], object]:
        """A function that checks the caller's arguments, and calls `run` with the platform's arrays and scalars."""

    def compiled_function(
        self,
        binary: bytes,
        job: CompileJob,
        launches: Sequence[Launch],
        parameters: Sequence[Parameter],
        constants: Mapping[str, str],
    ) -> Callable[..., object]: ...

    def new_bytes(self, size: int) -> Any: ...


class Kernel:
    """A callable kernel. It takes the operation's arguments, in order or by name, and writes to the outputs."""

    def __init__(
        self, title: str, solver: str, config: Values, names: Sequence[str], start: Callable[[Sequence[Any]], object]
    ) -> None:
        self.solver, self.config, self.names = solver, config, tuple(names)
        self._title, self._start = title, start

    def __call__(self, /, *arguments: Any, **named: Any) -> None:
        try:
            self._start(self._in_order(arguments, named) if named or len(arguments) != len(self.names) else arguments)
        except ArgumentError as error:
            raise ArgumentError(f"{self._title}: {error}") from None

    def __repr__(self) -> str:
        return f"<Kernel {self._title}: {self.solver} {self.config!r}>"

    def _in_order(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        rest = self.names[len(arguments) :]
        if len(arguments) + len(named) == len(self.names) and all(name in named for name in rest):
            return [*arguments, *(named[name] for name in rest)]
        faults = [
            *(f"{name} is {'given twice' if name in self.names else 'unknown'}" for name in named if name not in rest),
            *(f"{name} is missing" for name in rest if name not in named),
        ]
        fault = faults[0] if faults else f"{len(arguments)} arguments are too many"
        raise ArgumentError(f"{fault}. It takes: {', '.join(self.names)}.")


def bind(
    operation: Operation,
    solver_name: str,
    config: Mapping[str, Value],
    geometry: Mapping[str, object],
    device: Device,
    build: Build | None = None,
) -> Kernel:
    """Compiles the config for `device`, a device of this machine, unless the binary cache has it.

    The source is that of `build`, or else what the files hold now.
    """
    g = Values(make_geometry(operation.fields, geometry, operation.name))
    solver = _solver(operation, solver_name, device)
    space = space_of(solver)
    index = _index(solver, space, {name: config[name] for name in config}, g, device)
    c, parameters = space.values(index), parameters_of(operation, g)
    names = [parameter.name for parameter in parameters]
    workspace = solver.workspace_bytes(device, g, c)
    binding: Binding = device.platform.binding
    passed = parameters if workspace is None else (*parameters, _WORKSPACE)
    if isinstance(solver, Python):
        built = solver.with_built({}, partial(solver.ask, "build", device, g, c))
        run = _python_function(
            partial(solver.call_on(device.kind), **built), g, c, [parameter.name for parameter in passed]
        )
    else:
        run = _compiled_function(build or make_build(operation, solver, device), index, g, passed)
    if workspace is not None:
        run = _with_workspace(run, partial(binding.new_bytes, workspace))
    start = binding.checked_call(parameters, run, lambda name: name in written_by(operation, g))
    return Kernel(f"{operation.name}({g!r})", solver.name, c, names, start)


def _solver(operation: Operation, name: str, device: Device) -> Solver:
    solvers = {solver.name: solver for solver in operation.solvers}
    if name not in solvers:
        raise OptionError(f"{operation.name} has no solver {name!r}. {suggest(name, solvers)}")
    solver = solvers[name]
    if isinstance(solver, Command):
        raise solver.error(
            "it is an outside program, which cannot run on this process's arrays. "
            "Use `select` for its config, and start the program with that."
        )
    if not solver.runs_on(device.kind):
        raise solver.error(f"it does not run on {device.id}.")
    return solver


def _index(solver: Solver, space: Space, config: dict[str, Value], g: Values, device: Device) -> int:
    index = space.index(config)
    if index is None:
        raise solver.error(f"the config {as_text(config) or '{}'} is outside its params. Tune and publish again.")
    if reason := solver.refusal(device, g):
        raise solver.error(f"it does not apply to {g!r}: {reason}.")
    if reason := solver.refusal(device, g, space.values(index)):
        raise solver.error(f"the config {as_text(config)} is not valid for {g!r}: {reason}.")
    return index


def _python_function(call: Callable[..., object], g: Values, c: Values, names: Sequence[str]) -> Callable[..., object]:
    return lambda *values: call(g, c, **dict(zip(names, values, strict=True)))


def _with_workspace(run: Callable[..., object], allocate: Callable[[], Any]) -> Callable[..., object]:
    """Passes a new workspace to each call, so that threads and streams share nothing."""
    return lambda *values: run(*values, allocate())


def _compiled_function(build: Build, index: int, g: Values, parameters: Sequence[Parameter]) -> Callable[..., object]:
    job = build.compile_job(build.defines(g), index)
    if job.fault:
        raise SpecError(job.fault)
    binary = _binary(build, index, job, parameters)
    constants = build.solver.constants if isinstance(build.solver, Cuda) else {}
    binding: Binding = build.device.platform.binding
    return binding.compiled_function(binary, job, build.launches(g, index), parameters, constants)


def _binary(build: Build, index: int, job: CompileJob, parameters: Sequence[Parameter]) -> bytes:
    cache = BinaryCache.from_environment()
    with _COMPILING:
        compiled = cache.get(job.key())
        if compiled is None:
            if not job.is_triton:
                _require_fit(build, job, parameters)
            is_apart = not job.is_triton and compiler_for(job.kind, job.compiler).changes_folder
            compiled = compile_apart(job) if is_apart else compile_once(job)
            if compiled.repeatable:
                cache.put(job.key(), compiled)
    if compiled.binary is None:
        given = build.space.config(index) if job.is_triton else dict(job.macros)
        raise build.solver.error(f"it does not compile with {as_text(given)}:\n{compiled.log}")
    return compiled.binary


def _require_fit(build: Build, job: CompileJob, parameters: Sequence[Parameter]) -> None:
    """Checks the kernel's signature, since one that was never tuned may not take the spec's arguments."""
    source = "\n".join([*(content.decode(errors="replace") for _, content in job.tree.files), *job.flags])
    likes = {one.name: one.value if isinstance(one, ScalarParameter) else np.empty(0, one.dtype) for one in parameters}
    for name in build.solver.constants.values() if isinstance(build.solver, Cuda) else ():
        likes.pop(name, None)
    for entry in job.entries:
        require_fit(f"solver {build.name!r}: {job.tree.main}", source, entry, likes)
