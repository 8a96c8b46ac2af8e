"""One config of one solver as a function of the caller's own arrays."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from warptune.tasks.builder.builds import Build, make_build
from warptune.tasks.builder.compile import compile_apart, compile_once
from warptune.tasks.builder.signature import require_fit
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.core.values import Scalar, Values, as_text
from warptune.tasks.platforms.cpu import binding as cpu
from warptune.tasks.platforms.cuda import binding as gpu
from warptune.tasks.runner.workspace import UNTYPED
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.parameters import (
    ArgumentError,
    ArrayParameter,
    Parameter,
    ScalarParameter,
    parameters_of,
    written_by,
)
from warptune.tasks.spec.solvers import C, Cuda, Python, Solver
from warptune.tasks.spec.space import Space
from warptune.tasks.triton.solver import Triton

__all__ = ["ArgumentError", "Kernel", "bind"]

_WORKSPACE = ArrayParameter("workspace", UNTYPED, None, is_fortran=False, is_output=True)
_COMPILING = threading.Lock()  # threads that want one binary wait for it, and then find it in the cache


class Kernel:
    """Takes what the operation's `arguments` gives, in order or by name, and writes to the outputs among them."""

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
    config: Mapping[str, Scalar],
    geometry: Mapping[str, object],
    device: Device,
    build: Build | None = None,
) -> Kernel:
    """Compiles the config for `device`, a device of this machine, unless the binary cache has it.

    The source is that of `build`, or else what the files hold now.
    """
    g = Values(make_geometry(operation.fields, geometry, operation.name))
    solver = _solver(operation, solver_name, device)
    space = Space(solver.params)
    index = _index(solver, space, {name: config[name] for name in config}, g, device)
    c, parameters = space.values(index), parameters_of(operation, g)
    names = [parameter.name for parameter in parameters]
    workspace = solver.workspace_bytes(device, g, c)
    passed = parameters if workspace is None else (*parameters, _WORKSPACE)
    if isinstance(solver, Python):
        run = _python_function(solver.call_on(device.kind), g, c, [parameter.name for parameter in passed])
    else:
        run = _compiled_function(build or make_build(operation, solver, device), index, g, passed)
    if workspace is not None:
        run = _with_workspace(run, partial(gpu.new_bytes if device.kind == "cuda" else cpu.new_bytes, workspace))
    start = gpu.OnGpu(parameters, run) if device.kind == "cuda" else _on_cpu(operation, g, parameters, run)
    return Kernel(f"{operation.name}({g!r})", solver.name, c, names, start)


def _solver(operation: Operation, name: str, device: Device) -> Solver:
    solvers = {solver.name: solver for solver in operation.solvers}
    if name not in solvers:
        raise OptionError(f"{operation.name} has no solver {name!r}. {suggest(name, solvers)}")
    solver = solvers[name]
    if not isinstance(solver, C | Cuda | Python | Triton):
        raise solver.error(
            "it is an outside program, which cannot run on this process's arrays. "
            "Use `select` for its config, and start the program with that."
        )
    if not solver.runs_on(device.kind):
        raise solver.error(f"it does not run on {device.id}.")
    return solver


def _index(solver: Solver, space: Space, config: dict[str, Scalar], g: Values, device: Device) -> int:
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
    """A new one for each call, so that threads and streams share nothing."""
    return lambda *values: run(*values, allocate())


def _compiled_function(build: Build, index: int, g: Values, parameters: Sequence[Parameter]) -> Callable[..., object]:
    job = build.compile_job(build.defines(g), index)
    binary = _binary(build, index, job, parameters)
    if job.kind == "cpu":
        return cpu.c_function(binary, job.entries[0], job.tree, parameters)
    constants = build.solver.constants if isinstance(build.solver, Cuda) else {}
    return gpu.Launcher(binary, job.target, build.launches(g, index), parameters, constants)


def _on_cpu(
    operation: Operation, g: Values, parameters: Sequence[Parameter], run: Callable[..., object]
) -> Callable[[Sequence[Any]], object]:
    converters = cpu.converters(parameters, lambda name: name in written_by(operation, g))
    return lambda given: run(*[convert(value) for convert, value in zip(converters, given, strict=True)])


def _binary(build: Build, index: int, job: CompileJob, parameters: Sequence[Parameter]) -> bytes:
    cache = BinaryCache.from_environment()
    with _COMPILING:
        compiled = cache.get(job.key())
        if compiled is None:
            if not job.is_triton:
                _require_fit(build, job, parameters)
            compiled = compile_apart(job) if build.compiler == "cuda" else compile_once(job)
            if compiled.repeatable:
                cache.put(job.key(), compiled)
    if compiled.binary is None:
        given = build.space.config(index) if job.is_triton else dict(job.macros)
        raise build.solver.error(f"it does not compile with {as_text(given)}:\n{compiled.log}")
    return compiled.binary


def _require_fit(build: Build, job: CompileJob, parameters: Sequence[Parameter]) -> None:
    """A kernel that was never tuned may not take the spec's arguments at all."""
    source = "\n".join([*(content.decode(errors="replace") for _, content in job.tree.files), *job.flags])
    likes = {one.name: one.value if isinstance(one, ScalarParameter) else np.empty(0, one.dtype) for one in parameters}
    for name in build.solver.constants.values() if isinstance(build.solver, Cuda) else ():
        likes.pop(name, None)
    for entry in job.entries:
        require_fit(f"solver {build.name!r}: {job.tree.main}", source, entry, likes)
