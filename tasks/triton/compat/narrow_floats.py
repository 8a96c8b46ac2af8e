"""The interpreter's tensors. It holds bfloat16 and FP8 as bits, and is made to compute with them as numbers."""

import ctypes
from typing import Any

import numpy as np

from warptune.tasks.triton import numerics


def tensor_of(data: Any, dtype: Any, is_block: bool = False) -> Any:
    import triton.language as tl

    return tl.tensor(_handle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_block else dtype)


def _handle(data: Any, dtype: Any, towards_zero: bool = False) -> Any:
    """Numbers as the interpreter holds them in a type: for a narrow float, as its bits."""
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    if dtype.name in numerics.NARROW:
        return TensorHandle(numerics.to_bits(data, dtype.name, towards_zero), dtype)
    return TensorHandle(data.astype(_get_np_dtype(dtype)), dtype)


def _is_narrow(handle: Any) -> bool:
    return hasattr(handle, "data") and handle.dtype.scalar.name in numerics.NARROW


def widened(handle: Any) -> Any:
    import triton.language as tl

    if not _is_narrow(handle):
        return handle
    return _handle(numerics.from_bits(handle.data, handle.dtype.scalar.name), tl.float32)


def mend_narrow_floats(interpreter: Any) -> None:
    import triton.language as tl

    def in_float32(original: Any, builder: Any, *operands: Any) -> Any:
        if (narrow := next(filter(_is_narrow, operands), None)) is None:
            return original(builder, *operands)
        data = original(builder, *map(widened, operands)).data
        return _handle(data, tl.int1 if data.dtype == bool else narrow.dtype.scalar)

    def cast(original: Any, builder: Any, source: Any, target: Any, *rounding: Any) -> Any:
        names = {source.dtype.scalar.name, target.scalar.name}
        if not names & numerics.NARROW.keys() or "fp8e4b15" in names:
            return original(builder, source, target, *rounding)
        return _handle(widened(source).data, target.scalar, rounding == (interpreter._ir.ROUNDING_MODE.RTZ,))

    def dot(original: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        return original(builder, widened(a), widened(b), *rest)

    def atomic(original: Any, builder: Any, kind: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if kind != interpreter._ir.ATOMIC_OP.FADD or values.dtype.scalar != tl.bfloat16:
            return original(builder, kind, pointers, values, mask, *rest)
        addends, old = widened(values).data, np.zeros(pointers.data.shape, np.uint16)
        for index in zip(*np.nonzero(mask.data), strict=True):
            cell = ctypes.c_uint16.from_address(int(pointers.data[index]))
            old[index] = cell.value
            cell.value = int(numerics.to_bits(numerics.from_bits(old[index], "bf16") + addends[index], "bf16"))
        return interpreter.TensorHandle(old, tl.bfloat16)

    def combine(original: Any, operation: Any, tensors: Any) -> Any:
        def converted(tensor: Any, dtype: Any) -> Any:
            return tensor_of(widened(tensor.handle).data, dtype, tensor.type.is_block())

        results = original(
            operation, [converted(one, tl.float32) if _is_narrow(one.handle) else one for one in tensors]
        )
        pairs = zip(results if isinstance(results, list | tuple) else [results], tensors, strict=True)
        mended = [converted(result, one.dtype) if _is_narrow(one.handle) else result for result, one in pairs]
        return type(results)(mended) if isinstance(results, list | tuple) else mended[0]

    def wrap(owner: Any, name: str, wrapper: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(original, *arguments))

    builder = interpreter.InterpreterBuilder
    for name in ("binary_op", "unary_op", "create_fma", "create_clampf", "create_erf", "create_rsqrt"):
        wrap(builder, name, in_float32)
    wrap(builder, "cast_impl", cast)
    wrap(builder, "create_fp_to_fp", cast)
    wrap(builder, "create_dot", dot)
    wrap(builder, "create_atomic_rmw", atomic)
    wrap(interpreter.ReduceOps, "apply_impl", combine)
    wrap(interpreter.ScanOps, "apply_impl", combine)
    builder.get_bf16 = lambda self, value: _handle(np.array([value], np.float32), tl.bfloat16)
