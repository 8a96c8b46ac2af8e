"""All that warptune uses of Triton's private parts, and assumes of its launcher. A self-test checks it.

Importing this does not import Triton.
"""

import dataclasses
import shutil
import types
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

DIVISOR = 16  # of the integers and addresses that Triton takes note of
Target = tuple[str, int | str, int]  # the fields of a GPUTarget
Specialisation = tuple[str, Any]  # a type and a hint, or `constexpr` and a value

_COMPILER_OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"),
    *("ptx_options", "sched4reg", "enable_reflect_ftz"),
)
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class JitParameter(NamedTuple):
    """A parameter of a JIT function."""

    name: str
    is_constexpr: bool
    has_default: bool
    default: Any


class Binary(NamedTuple):
    """A compiled Triton kernel, and what launching it takes."""

    cubin: bytes
    symbol: str
    threads: int
    shared: int
    scratch: int  # bytes of global memory for each block
    blocks_in_cluster: int
    tensor_memory_columns: int


def hidden_arguments(scratch: Any, null: Any) -> tuple[Any, ...]:
    """The pointers that follow a kernel's own arguments: to its scratch memory, and to a profiler's."""
    return null if scratch is None else scratch, null


@cache
def compiler_options() -> tuple[str, ...]:
    """The installed Triton's compiler options that a solver may set."""
    from triton.backends.nvidia.compiler import CUDAOptions

    known = {option.name for option in dataclasses.fields(CUDAOptions)}
    return tuple(name for name in _COMPILER_OPTIONS if name in known)


def variables_that_change_code() -> set[str]:
    """The environment variables that are set, and that Triton's native code reads."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    return set(get_cache_invalidating_env_vars())


def is_kernel(thing: object) -> bool:
    from triton.runtime.jit import JITFunction

    return isinstance(thing, JITFunction)


def is_function(thing: object) -> bool:
    """Whether a value is a function under `@triton.jit` or `@triton.constexpr_function`."""
    from triton.runtime.jit import JITCallable

    return isinstance(thing, JITCallable)


def is_interpreted(thing: object) -> bool:
    return type(thing).__name__ == "InterpretedFunction"


def is_gluon(kernel: Any) -> bool:
    return bool(kernel.is_gluon())


def heuristics_of(decorated: Any) -> Mapping[str, Any]:
    from triton.runtime.autotuner import Heuristics

    return dict(decorated.values) if isinstance(decorated, Heuristics) else {}


def source_of(function: Any) -> str:
    """A JIT function's definition, without decorators."""
    return str(function.src)


def scope_of(function: Any) -> Mapping[str, Any]:
    """A JIT function's globals, and what it closes over."""
    return dict(function.get_capture_scope())


def settings_of(kernel: Any) -> dict[str, Any]:
    """What `make_kernel` needs besides the source."""
    options = {name: getattr(kernel, name) for name in _JIT_OPTIONS}
    return {
        "annotations": {one.name: one.annotation for one in kernel.params if one.annotation},
        "options": {name: sorted(one, key=str) if "special" in name else one for name, one in options.items()},
    }


def make_kernel(function: Any, settings: Mapping[str, Any]) -> Any:
    """Makes a JIT function as `triton.jit` does, whether or not TRITON_INTERPRET is set."""
    from triton.runtime.jit import JITFunction

    function.__annotations__ = settings["annotations"]
    return JITFunction(function, **settings["options"])


def parameters_of(kernel: Any) -> list[JitParameter]:
    return [JitParameter(one.name, one.is_constexpr, one.has_default, one.default) for one in kernel.params]


def specialiser(kernel: Any) -> Callable[[Mapping[str, Any]], list[Specialisation]]:
    """A function of all arguments by name, which applies the JIT's own rules."""
    from triton.backends.compiler import BaseBackend
    from triton.runtime.jit import create_function_from_signature

    binder = create_function_from_signature(kernel.signature, kernel.params, BaseBackend)
    return lambda arguments: binder(**arguments)[1]


def compile_kernel(kernel: Any, gpu: Target, kinds: list[Specialisation], options: dict[str, Any]) -> Binary:
    """Compiles as `JITFunction.run` does once it has specialised its arguments. Empties Triton's cache folder."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    target = GPUTarget(*gpu)
    constants = {name: value for name, (_, value) in zip(kernel.arg_names, kinds, strict=True)}
    options = options | {"debug": kernel.debug or triton.knobs.runtime.debug}
    parsed, signature, constexprs, hints = kernel._pack_args(make_backend(target), options, constants, kinds, options)
    try:
        return binary_of(triton.compile(ASTSource(kernel, signature, constexprs, hints), target, vars(parsed)))
    finally:
        shutil.rmtree(triton.knobs.cache.dir, ignore_errors=True)


def binary_of(compiled: Any) -> Binary:
    made = compiled.metadata
    return Binary(
        cubin=compiled.kernel,
        symbol=made.name,
        threads=made.num_warps * made.warp_size,
        shared=made.shared,
        scratch=made.global_scratch_size,
        blocks_in_cluster=made.num_ctas,
        tensor_memory_columns=made.tmem_size or 0,
    )


def as_warmup_argument(argument: object) -> Any:
    """An argument for `warmup`, in which a dtype stands for an array."""
    from triton.runtime.jit import MockTensor

    return MockTensor.wrap_dtype(argument)


def compile_by_jit(kernel: Any, gpu: Target, /, *arguments: Any, **named: Any) -> Any:
    """Runs the JIT itself with no GPU. This process can launch no Triton kernel afterwards."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    stand_in = types.SimpleNamespace(
        get_current_device=lambda: gpu[1],
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*gpu),
    )
    driver.set_active(stand_in)
    return kernel.warmup(*arguments, grid=(1,), **named)
