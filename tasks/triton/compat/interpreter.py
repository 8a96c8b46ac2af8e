"""Runs kernels in Triton's interpreter, and makes it agree with the compiler."""

import contextlib
import itertools
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.triton.compat import language
from warptune.tasks.triton.compat.narrow_floats import mend_narrow_floats, tensor_of

_INTERPRETING = threading.RLock()


class Typed(NamedTuple):
    """An argument of an interpreted kernel that is no constant."""

    kind: str  # Triton's name for its type
    value: Any  # a NumPy scalar, which for a pointer is the address


class Described(NamedTuple):
    """A tensor descriptor for an interpreted kernel."""

    base: Typed
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    flags: Sequence[bool]


def interpret(kernel: Any, grid: tuple[int, int, int], arguments: Mapping[str, Any]) -> None:
    """Runs a kernel on host memory, with or without TRITON_INTERPRET. Triton can still compile afterwards."""
    from triton.runtime import interpreter

    with _interpreting(), np.errstate(all="ignore"):
        values = {name: _interpreted_argument(value) for name, value in arguments.items()}
        function = _rewritten(kernel.fn)
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            function(**values)


@cache
def mend_interpreter() -> None:
    """Makes this process's Triton interpreter run kernels as the compiler would. Compiled kernels are not affected.

    Floats and loop counters become tensors, and `and`, `or`, `min` and `max` work on blocks. libdevice's functions
    compute, where they returned None. bfloat16 and FP8 are numbers and not their bits, and are rounded to nearest.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    convert, patch = interpreter._implicit_cvt, interpreter._patch_lang
    transformer = interpreter.FunctionRewriter.ast_transformer

    def implicit_cvt(argument: Any) -> Any:
        if isinstance(argument, bool | float):
            return tensor_of(np.array([argument]), tl.int1 if isinstance(argument, bool) else tl.float32)
        return convert(argument)

    interpreter._implicit_cvt = implicit_cvt
    # All of the language is patched once for a launch, and not again for each helper that a program calls.
    interpreter._patch_lang = lambda function: patch(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = _call_helper
    interpreter.InterpretedFunction.rewritten_fn.clear()
    interpreter.FunctionRewriter.ast_transformer = types.SimpleNamespace(
        visit=lambda tree: transformer.visit(language.AsCompiled().visit(tree))
    )
    # The interpreter copies its globals into those of each function that it rewrites.
    vars(interpreter).update(language.GLOBALS)
    mend_narrow_floats(interpreter)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Patches Triton's language for the interpreter, and undoes it, which not every version does by itself."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    patched = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base, tl.condition, JITFunction]
    with _INTERPRETING:
        mend_interpreter()
        before = [dict(vars(one)) for one in patched]
        try:
            interpreter._patch_lang(None)
            JITFunction.__call__ = _call_helper
            yield
        finally:
            for one, members in zip(patched, before, strict=True):
                for name, member in list(vars(one).items()):
                    if name not in members:
                        delattr(one, name)
                    elif member is not members[name]:
                        setattr(one, name, members[name])


@cache
def _rewritten(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function).rewrite()


def _call_helper(helper: Any, /, *arguments: Any, **named: Any) -> Any:
    return _rewritten(helper.fn)(*arguments, **named)


def _interpreted_argument(argument: Any) -> Any:
    import triton.language as tl
    from triton.runtime import interpreter

    if isinstance(argument, Typed):
        kind = tl.str_to_ty(argument.kind, None)
        data = np.array([argument.value], interpreter._get_np_dtype(kind))
        return tl.tensor(interpreter.TensorHandle(data, kind), kind)
    if not isinstance(argument, Described):
        return argument
    descriptor = interpreter.interpreter_semantic.make_tensor_descriptor(
        base=_interpreted_argument(argument.base),
        shape=[tensor_of(np.array([size]), tl.int32) for size in argument.shape],
        strides=[*(tensor_of(np.array([stride]), tl.int64) for stride in argument.strides[:-1]), tl.constexpr(1)],
        block_shape=list(map(tl.constexpr, argument.block_shape)),
        padding_option="nan" if argument.flags[0] else "zero",
    )
    descriptor.handle.round_f32_to_tf32 = any(argument.flags[1:])
    return descriptor
