"""Triton's compiler, for any GPU and with none present."""

import dataclasses
import shutil
import types
from functools import cache
from typing import Any, NamedTuple

from warptune.tasks.triton.compat.arguments import Specialisation

Target = tuple[str, int | str, int]  # the fields of a GPUTarget
_COMPILER_OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"),
    *("ptx_options", "sched4reg", "enable_reflect_ftz"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint", "allow_flush_denorm"),
)


class Binary(NamedTuple):
    """A compiled Triton kernel, and what launching it takes."""

    code: bytes  # for the GPU
    symbol: str
    threads: int
    shared: int
    scratch: int  # bytes of global memory for each block
    blocks_in_cluster: int
    tensor_memory_columns: int
    tensor_maps: list[dict[str, Any]]  # the layout for each descriptor from the host; none on a GPU without TMA


@cache
def compiler_options() -> tuple[str, ...]:
    """The installed Triton's compiler options that a solver may set, for one vendor's GPUs or the other's."""
    from triton.backends.amd.compiler import HIPOptions
    from triton.backends.nvidia.compiler import CUDAOptions

    known = {option.name for options in (CUDAOptions, HIPOptions) for option in dataclasses.fields(options)}
    return tuple(name for name in _COMPILER_OPTIONS if name in known)


def small_array_bytes(gpu: Target) -> int:
    """The size up to which the JIT gives an array the hint `S`, for 32-bit offsets. -1 if it never does."""
    from triton import knobs
    from triton.backends.amd.compiler import HIPBackend
    from triton.backends.compiler import GPUTarget

    return 2**31 - 1 if HIPBackend.supports_target(GPUTarget(*gpu)) and knobs.amd.use_buffer_ops else -1


def variables_that_change_code() -> set[str]:
    """The environment variables that are set, and that Triton's native code reads."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    return set(get_cache_invalidating_env_vars())


def compile_kernel(kernel: Any, gpu: Target, kinds: list[Specialisation], options: dict[str, Any]) -> Binary:
    """Compiles as `JITFunction.run` does once it has specialised its arguments. Empties Triton's cache folder."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    target = GPUTarget(*gpu)
    constants = {name: value for name, (_, value) in zip(kernel.arg_names, kinds, strict=True)}
    known = vars(make_backend(target).parse_options({}))
    if foreign := [name for name in options if name not in known and name not in kernel.arg_names]:
        raise ValueError(f"Triton has no option {foreign[0]} for this vendor's GPUs. Give it the value None there.")
    options = options | {"debug": kernel.debug or triton.knobs.runtime.debug}
    parsed, signature, constexprs, hints = kernel._pack_args(make_backend(target), options, constants, kinds, options)
    try:
        return binary_of(triton.compile(ASTSource(kernel, signature, constexprs, hints), target, vars(parsed)))
    finally:
        shutil.rmtree(triton.knobs.cache.dir, ignore_errors=True)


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


def binary_of(compiled: Any) -> Binary:
    made = compiled.metadata
    return Binary(
        code=compiled.kernel,
        symbol=made.name,
        threads=made.num_warps * made.warp_size,
        shared=made.shared,
        scratch=getattr(made, "global_scratch_size", 0),
        blocks_in_cluster=made.num_ctas,
        tensor_memory_columns=getattr(made, "tmem_size", None) or 0,
        tensor_maps=list(getattr(made, "tensordesc_meta", None) or ()),
    )
