"""Rewrites a kernel's Python so that it means in the interpreter what it means to the compiler."""

import ast
import types
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from warptune.tasks.triton import numerics
from warptune.tasks.triton.compat.functions import as_compiled, is_kernel
from warptune.tasks.triton.compat.narrow_floats import tensor_of, widened


class AsCompiled(ast.NodeTransformer):
    """Passes a kernel's calls, loops and logic through the functions below."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func = self._call("method", node.func.value, ast.Constant(node.func.attr))
        else:
            node.func = self._call("callee", node.func)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        is_loop = isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range"
        self.generic_visit(node)
        if is_loop and isinstance(node.iter, ast.Call):
            node.iter.func = ast.Name("warptune_counters", ast.Load())
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = (ast.Lambda(nothing, value) for value in node.values)
        return self._call("logic", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def _call(self, name: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(ast.Name(f"warptune_{name}", ast.Load()), list(arguments), [])


def _callee(function: Any) -> Any:
    if function is min or function is max:
        return partial(_extreme, function)
    if isinstance(function, types.FunctionType) and function.__module__.endswith(".libdevice"):
        return partial(_libdevice, function.__name__)
    return function


def _method(owner: Any, name: str) -> Any:
    """An attribute that is about to be called. A jit function is a method of a tensor or an aggregate."""
    import triton.language as tl

    found = getattr(owner, name)
    is_method = isinstance(owner, tl.core.base_value) and found is getattr(type(owner), name, None)
    return partial(found, owner) if is_method and is_kernel(as_compiled(found)) else _callee(found)


def _extreme(function: Any, *values: Any, **named: Any) -> Any:
    import triton.language as tl

    if not any(isinstance(value, tl.tensor) for value in values):
        return function(*values, **named)
    return reduce(partial(tl.minimum if function is min else tl.maximum, **named), values)


def _logic(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` or `or`. Only a constant cuts it short."""
    import triton.language as tl

    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(lambda a, b: a.logical_and(b) if is_and else a.logical_or(b), tensors) if tensors else value


def _counters(arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> Iterator[Any]:
    """The values of `range` or `tl.range`, in the widest type of its bounds."""
    from triton.runtime.interpreter import interpreter_semantic as semantic

    given = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [semantic.to_tensor(bound) for bound in (*given, 1 if step is None else step)]
    dtype = reduce(semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    return (tensor_of(np.array([n]), dtype) for n in range(*(bound.handle.data.item() for bound in bounds)))


def _libdevice(name: str, *arguments: Any) -> Any:
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_semantic as semantic

    tensors = [semantic.to_tensor(argument) for argument in arguments]
    result = numerics.libdevice(name)(*(widened(tensor.handle).data for tensor in tensors))
    is_block = any(tensor.type.is_block() for tensor in tensors)
    dtype = tensors[0].dtype if result.dtype.kind == "f" else tl.int1 if result.dtype == bool else tl.int64
    return tensor_of(result, dtype, is_block)


# What the code that `AsCompiled` writes must find among its globals.
GLOBALS = {
    "warptune_callee": _callee,
    "warptune_method": _method,
    "warptune_logic": _logic,
    "warptune_counters": _counters,
}
