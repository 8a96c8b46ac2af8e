"""One config of one solver as a function of the caller's own arrays."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from warptune.tasks.arrays.layouts import address_of, shaped
from warptune.tasks.arrays.tensors import as_tensor, as_tensors, is_tensor
from warptune.tasks.builder.builds import Build, make_build
from warptune.tasks.builder.compile import compile_apart, compile_once, compiler_for
from warptune.tasks.builder.signature import require_fit
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.devices import Device
from warptune.tasks.core.dtypes import is_array
from warptune.tasks.core.errors import OptionError, SpecError, suggest
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.core.values import Value, Values, as_text
from warptune.tasks.runner.device.buffers import UNTYPED
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.dataset.arguments import as_dataset
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.parameters import (
    ArgumentError,
    ArrayParameter,
    Parameter,
    ScalarParameter,
    parameters_of,
    written_by,
)
from warptune.tasks.spec.preparation import Arguments, derive, host_value
from warptune.tasks.spec.solvers import Cuda, Launch, Python, Solver
from warptune.tasks.spec.space import Space, space_of
from warptune.tasks.spec.tolerance import as_bytes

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

    # For `prepare` and arrays="torch".
    def upload(self, data: Any) -> Any: ...
    def download(self, array: Any) -> Any: ...
    def from_device_tensor(self, name: str, tensor: Any) -> Any: ...
    def on_current_stream(self) -> AbstractContextManager[object]: ...


class Kernel:
    """A compiled config, to call with the operation's arguments, in order or by name. It writes to the outputs.

    It takes NumPy, CuPy, PyTorch or other DLPack arrays, and copies none. One whose dtype, shape or device does not fit
    raises `WarptuneError`. A GPU call returns without waiting. Its `solver`, `config` and `names` say what it runs and
    takes.
    """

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
    """Makes a `Kernel` of any config, tuned or not. It is compiled unless the binary cache has it.

    `operation`: an `Operation`.
    `solver_name`: one of its solvers.
    `config`, `geometry`: dicts.
    `device`: a `Device` of this machine.
    `build`: used by `Table.kernel`, to compile the very source that it checked. Otherwise that is what the files hold
        now.
    """
    g = Values(make_geometry(operation.fields, geometry, operation.name))
    solver = _solver(operation, solver_name, device)
    space = space_of(solver)
    index = _index(solver, space, {name: config[name] for name in config}, g, device)
    c, parameters = space.values(index), parameters_of(operation, g)
    names = [parameter.name for parameter in parameters]
    workspace = solver.workspace_bytes(device, g, c)
    binding: Binding = device.platform.binding
    if isinstance(solver, Python):
        built = solver.with_built({}, partial(solver.ask, "build", device, g, c))
        call = partial(solver.call_on(device.kind), **built)
        function_for = partial(_python_function, call, g, c, operation.arrays == "torch")
    else:
        build = build or make_build(operation, solver, device)
        function_for = partial(_compiled_function, build, index, g)

    def runner(parameters: tuple[Parameter, ...]) -> Callable[..., object]:
        if workspace is None:
            return function_for(parameters)
        return _with_workspace(function_for((*parameters, _WORKSPACE)), partial(binding.new_bytes, workspace))

    def prepare(*values: Any) -> dict[str, Any]:
        arguments = _prepare(binding, operation, solver, g, c, parameters, *values)
        if build:
            build.require_as_planned(g, index, arguments)
        return arguments

    run = _with_prepared(cache(runner), parameters, prepare) if solver.prepare else runner(parameters)
    if operation.arrays == "torch" and (solver.prepare or isinstance(solver, Python)):
        run = partial(_inside, binding.on_current_stream, run)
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


def _python_function(
    call: Callable[..., object], g: Values, c: Values, takes_tensors: bool, parameters: Sequence[Parameter]
) -> Callable[..., object]:
    names = [parameter.name for parameter in parameters]
    if takes_tensors:
        return lambda *values: call(g, c, **as_tensors(dict(zip(names, values, strict=True))))
    return lambda *values: call(g, c, **dict(zip(names, values, strict=True)))


def _inside(context: Callable[[], AbstractContextManager[object]], run: Callable[..., object], *values: Any) -> object:
    with context():
        return run(*values)


def _with_prepared(
    runner: Callable[[tuple[Parameter, ...]], Callable[..., object]],
    parameters: Sequence[Parameter],
    prepare: Callable[..., dict[str, Any]],
) -> Callable[..., object]:
    """Calls `prepare` each time, since it may read any value. Only then are the kernel's parameters known."""

    def run(*values: Any) -> object:
        arguments = prepare(*values)
        callers = {id(value): one for one, value in zip(parameters, values, strict=True) if is_array(value)}
        passed = (
            replace(callers[id(value)], name=name) if id(value) in callers else _parameter_like(name, value)
            for name, value in arguments.items()
        )
        return runner(tuple(passed))(*arguments.values())

    return run


def _parameter_like(name: str, value: Any) -> Parameter:
    """A parameter that holds only the type, so that one function serves all values."""
    if is_array(value):
        return ArrayParameter(name, value.dtype, None, False, False, alignment=1)
    dtype = np.asarray(value).dtype
    return ScalarParameter(name, dtype, None if value is None else np.zeros((), dtype)[()])


def _prepare(
    binding: Binding,
    operation: Operation,
    solver: Solver,
    g: Values,
    c: Values,
    parameters: Sequence[Parameter],
    *values: Any,
) -> dict[str, Any]:
    """The caller's arguments, with what `prepare` makes of them, on their device."""
    given = {parameter.name: value for parameter, value in zip(parameters, values, strict=True)}

    def fetch(name: str) -> Any:
        if operation.arrays == "torch" or not is_array(given[name]):
            return as_tensor(given[name])
        return host_value(operation, binding.download(given[name]))

    outputs = [one.name for one in parameters if isinstance(one, ArrayParameter) and one.is_output]
    derived = derive(solver, g, c, Arguments(given, fetch, lambda name: address_of(given[name])), outputs)
    on_gpu = {name: one for name, one in derived.values.items() if is_tensor(one) and not one.is_cpu}
    rest = {name: one for name, one in derived.values.items() if name not in on_gpu}
    dataset = as_dataset(f"solver {solver.name!r}: prepare's", rest, operation.keep_strides)
    own = {**dataset.arguments, **{name: binding.from_device_tensor(name, one) for name, one in on_gpu.items()}}
    buffers = [binding.upload(buffer) for buffer in dataset.buffers]
    for name in dataset.arrays:
        if layout := dataset.layouts.get(name):
            own[name] = layout.on(buffers[layout.buffer])
        elif isinstance(one := own[name], Out):
            own[name] = shaped(binding.new_bytes(math.prod(one.shape) * one.dtype.itemsize), one)
        else:
            own[name] = shaped(binding.upload(as_bytes(one)), one)
    return derived.merged(given, own)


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
