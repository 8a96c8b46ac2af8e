"""All that warptune uses of Triton's private parts, and assumes of its launcher. A self-test checks it.

Importing this does not import Triton.
"""

import ast
import contextlib
import copy
import ctypes
import dataclasses
import itertools
import shutil
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.triton import numerics

DIVISOR = 16  # of the integers and addresses that Triton takes note of
Target = tuple[str, int | str, int]  # the fields of a GPUTarget
Specialisation = tuple[str, Any]  # a type and a hint, or `constexpr` and a value

_COMPILER_OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"),
    *("ptx_options", "sched4reg", "enable_reflect_ftz"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint", "allow_flush_denorm"),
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

    code: bytes  # for the GPU
    symbol: str
    threads: int
    shared: int
    scratch: int  # bytes of global memory for each block
    blocks_in_cluster: int
    tensor_memory_columns: int
    tensor_maps: list[dict[str, Any]]  # the layout for each descriptor from the host; none on a GPU without TMA


class Tuner(NamedTuple):
    """What `@triton.autotune` was given."""

    configs: list[Any]
    reset_to_zero: list[str]
    pre_hook: Callable[..., object] | None  # the user's own, which replaces `reset_to_zero`
    pruning: tuple[Any, ...]  # empty if it prunes nothing
    prune: Callable[[Sequence[Any], dict[str, Any]], list[Any]]  # (configs, arguments by name)


def hidden_arguments(scratch: Any, null: Any) -> tuple[Any, ...]:
    """The pointers that follow a kernel's own arguments: to its scratch memory, and to a profiler's."""
    return null if scratch is None else scratch, null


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


def is_kernel(thing: object) -> bool:
    from triton.runtime.jit import JITFunction

    return isinstance(thing, JITFunction)


def is_function(thing: object) -> bool:
    """Whether a value is a function under `@triton.jit` or `@triton.constexpr_function`."""
    from triton.runtime.jit import JITCallable

    return isinstance(thing, JITCallable)


def as_compiled(thing: Any) -> Any:
    """What `@triton.jit` would have made of a function without TRITON_INTERPRET. Anything else is given back."""
    return _as_compiled(thing) if type(thing).__name__ == "InterpretedFunction" else thing


@cache
def _as_compiled(interpreted: Any) -> Any:
    from triton.runtime.jit import JITFunction

    return JITFunction(interpreted.fn, **interpreted.rewriter.kwargs)


def is_gluon(kernel: Any) -> bool:
    return bool(kernel.is_gluon())


def heuristics_of(decorated: Any) -> Mapping[str, Any]:
    from triton.runtime.autotuner import Heuristics

    return dict(decorated.values) if isinstance(decorated, Heuristics) else {}


def tuner_of(decorated: Any) -> Tuner | None:
    from triton.runtime.autotuner import Autotuner

    decorated = getattr(decorated, "replaced_tuner", decorated)  # of `@wt.tuned`
    if not isinstance(decorated, Autotuner):
        return None
    early, model = decorated.early_config_prune, decorated.perf_model
    is_overridden = type(decorated).prune_configs is not Autotuner.prune_configs

    def prune(configs: Sequence[Any], arguments: dict[str, Any]) -> list[Any]:
        tuner = copy.copy(decorated)
        tuner.configs, tuner.nargs = list(configs), arguments
        if early:  # it looks for an argument among the positional ones or the keywords, as its program passes it
            tuner.early_config_prune = lambda configs, named, **_: early(configs, named, **named)
        return list(tuner.prune_configs({}))

    pruning = (early, model, decorated.configs_top_k, type(decorated).prune_configs if is_overridden else None)
    return Tuner(
        configs=list(decorated.configs),
        reset_to_zero=list(decorated.reset_to_zero),
        pre_hook=decorated.pre_hook if decorated.user_defined_pre_hook else None,
        pruning=pruning if early or model or is_overridden else (),
        prune=prune,
    )


def is_config(thing: object) -> bool:
    from triton import Config

    return isinstance(thing, Config)


def make_config(values: Mapping[str, Any]) -> Any:
    """The `triton.Config` of a config of ours."""
    from triton import Config

    options = {name: values[name] for name in ("num_warps", "num_stages", "num_ctas", "maxnreg") if name in values}
    return Config({name: value for name, value in values.items() if name not in options}, **options)


def type_name(dtype: object) -> str:
    """Triton's name for a dtype of any library, such as `fp16`."""
    from triton._utils import type_canonicalisation_dict

    return str(type_canonicalisation_dict.get(str(dtype).rpartition(".")[2], dtype))


def is_descriptor(thing: object) -> bool:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return isinstance(thing, TensorDescriptor)


def descriptor_flags(descriptor: Any) -> tuple[bool, ...]:
    """Whether a descriptor pads with NaN and, in the versions that can, whether it rounds to TF32."""
    rounding = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
    return descriptor.padding == "nan", *rounding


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
    known = vars(make_backend(target).parse_options({}))
    if foreign := [name for name in options if name not in known and name not in kernel.arg_names]:
        raise ValueError(f"Triton has no option {foreign[0]} for this vendor's GPUs. Give it the value None there.")
    options = options | {"debug": kernel.debug or triton.knobs.runtime.debug}
    parsed, signature, constexprs, hints = kernel._pack_args(make_backend(target), options, constants, kinds, options)
    try:
        return binary_of(triton.compile(ASTSource(kernel, signature, constexprs, hints), target, vars(parsed)))
    finally:
        shutil.rmtree(triton.knobs.cache.dir, ignore_errors=True)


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
            return _tensor(np.array([argument]), tl.int1 if isinstance(argument, bool) else tl.float32)
        return convert(argument)

    interpreter._implicit_cvt = implicit_cvt
    # All of the language is patched once for a launch, and not again for each helper that a program calls.
    interpreter._patch_lang = lambda function: patch(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = _call_helper
    interpreter.InterpretedFunction.rewritten_fn.clear()
    interpreter.FunctionRewriter.ast_transformer = types.SimpleNamespace(
        visit=lambda tree: transformer.visit(_AsCompiled().visit(tree))
    )
    # The interpreter copies its globals into those of each function that it rewrites.
    vars(interpreter).update(warptune_callee=_callee, warptune_method=_method, warptune_logic=_logic)
    vars(interpreter).update(warptune_counters=_counters)
    _mend_narrow_floats(interpreter)


_INTERPRETING = threading.RLock()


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
        shape=[_tensor(np.array([size]), tl.int32) for size in argument.shape],
        strides=[*(_tensor(np.array([stride]), tl.int64) for stride in argument.strides[:-1]), tl.constexpr(1)],
        block_shape=list(map(tl.constexpr, argument.block_shape)),
        padding_option="nan" if argument.flags[0] else "zero",
    )
    descriptor.handle.round_f32_to_tf32 = any(argument.flags[1:])
    return descriptor


class _AsCompiled(ast.NodeTransformer):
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
    return (_tensor(np.array([n]), dtype) for n in range(*(bound.handle.data.item() for bound in bounds)))


def _libdevice(name: str, *arguments: Any) -> Any:
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_semantic as semantic

    tensors = [semantic.to_tensor(argument) for argument in arguments]
    result = numerics.libdevice(name)(*(_widened(tensor.handle).data for tensor in tensors))
    is_block = any(tensor.type.is_block() for tensor in tensors)
    dtype = tensors[0].dtype if result.dtype.kind == "f" else tl.int1 if result.dtype == bool else tl.int64
    return _tensor(result, dtype, is_block)


def _tensor(data: Any, dtype: Any, is_block: bool = False) -> Any:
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


def _widened(handle: Any) -> Any:
    import triton.language as tl

    if not _is_narrow(handle):
        return handle
    return _handle(numerics.from_bits(handle.data, handle.dtype.scalar.name), tl.float32)


def _mend_narrow_floats(interpreter: Any) -> None:
    import triton.language as tl

    def in_float32(original: Any, builder: Any, *operands: Any) -> Any:
        if (narrow := next(filter(_is_narrow, operands), None)) is None:
            return original(builder, *operands)
        data = original(builder, *map(_widened, operands)).data
        return _handle(data, tl.int1 if data.dtype == bool else narrow.dtype.scalar)

    def cast(original: Any, builder: Any, source: Any, target: Any, *rounding: Any) -> Any:
        names = {source.dtype.scalar.name, target.scalar.name}
        if not names & numerics.NARROW.keys() or "fp8e4b15" in names:
            return original(builder, source, target, *rounding)
        return _handle(_widened(source).data, target.scalar, rounding == (interpreter._ir.ROUNDING_MODE.RTZ,))

    def dot(original: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        return original(builder, _widened(a), _widened(b), *rest)

    def atomic(original: Any, builder: Any, kind: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if kind != interpreter._ir.ATOMIC_OP.FADD or values.dtype.scalar != tl.bfloat16:
            return original(builder, kind, pointers, values, mask, *rest)
        addends, old = _widened(values).data, np.zeros(pointers.data.shape, np.uint16)
        for index in zip(*np.nonzero(mask.data), strict=True):
            cell = ctypes.c_uint16.from_address(int(pointers.data[index]))
            old[index] = cell.value
            cell.value = int(numerics.to_bits(numerics.from_bits(old[index], "bf16") + addends[index], "bf16"))
        return interpreter.TensorHandle(old, tl.bfloat16)

    def combine(original: Any, operation: Any, tensors: Any) -> Any:
        def converted(tensor: Any, dtype: Any) -> Any:
            return _tensor(_widened(tensor.handle).data, dtype, tensor.type.is_block())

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


def make_descriptor(base: Any, members: Mapping[str, Any]) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    known = {one.name for one in dataclasses.fields(TensorDescriptor)}
    return TensorDescriptor(base, **{name: value for name, value in members.items() if name in known})


def values_of(config: Any) -> dict[str, Any]:
    """The values of a `triton.Config`, as a config of ours has them."""
    return {name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}


def autotuner_class() -> type:
    from triton.runtime.autotuner import Autotuner

    kind: type = Autotuner
    return kind


def unlaunchable_errors() -> tuple[type[Exception], ...]:
    """The errors for which Triton's autotuner passes over a config."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    return OutOfResources, CompileTimeAssertionFailure, PTXASError


Route = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # kernel, its own `run`, arguments


def route_tuners(route: Route) -> None:
    """Sends every launch of an autotuner to `route`. A subclass that ends in Triton's `run` still runs its own part."""

    def patch(kind: Any) -> None:
        code = getattr(vars(kind).get("run"), "__code__", None)
        if code and (kind is base or not {"super", "Autotuner"} & set(code.co_names)):
            _route(kind, route)
        for subclass in kind.__subclasses__():
            patch(subclass)

    patch(base := autotuner_class())
    setattr(base, "__init_subclass__", classmethod(patch))  # noqa: B010


def route_jit_functions(route: Route) -> None:
    """Sends every launch of a jit function to `route`, also those that an autotuner makes."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    _route(JITFunction, route)
    if hasattr(InterpretedFunction, "run"):
        return _route(InterpretedFunction, route)

    def untuned(kernel: Any, /, *arguments: Any, **named: Any) -> Any:  # in Triton 3.5, each has a `run` of its own
        return kernel.run(*arguments, **named)

    def launch(kernel: Any, grid: object, /, *arguments: Any, **named: Any) -> Any:
        return route(kernel, untuned, arguments, named | {"grid": grid, "warmup": False})

    InterpretedFunction.__getitem__ = lambda kernel, grid: partial(launch, kernel, grid)


def _route(kind: Any, route: Route) -> None:
    original = getattr(kind.run, "unrouted", kind.run)

    def run(kernel: Any, /, *arguments: Any, **named: Any) -> Any:
        return route(kernel, original, arguments, named)

    vars(run)["unrouted"] = original
    kind.run = run


def pruned(tuner: Any, configs: Sequence[Any], positional: dict[str, Any], named: dict[str, Any]) -> list[Any]:
    """The configs that an autotuner would time for a launch. `positional` are its positional arguments, by name."""
    tuner = copy.copy(tuner)
    tuner.configs, tuner.nargs = list(configs), positional
    return list(tuner.prune_configs(dict(named)))


def tuning_key(tuner: Any, arguments: Mapping[str, Any]) -> str:
    """What tells apart the launches for which an autotuner would time its configs again."""
    dtypes = [one.dtype for one in arguments.values() if hasattr(one, "dtype")]
    return repr([*(arguments.get(name) for name in tuner.keys), *dtypes])


def reset(tuner: Any, arguments: dict[str, Any]) -> None:
    """Does what an autotuner does between timing its configs and the real launch: `reset_to_zero`."""
    tuner.pre_hook(arguments, reset_only=True)


def time_without_driver(tuner: Any) -> None:
    """Lets an autotuner time interpreted kernels, for which Triton would ask a GPU's driver."""

    def do_bench(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        started = time.perf_counter()
        call()
        return [1e3 * (time.perf_counter() - started)] * len(quantiles)

    if getattr(tuner, "_do_bench", None) is None:
        vars(tuner).setdefault("do_bench", do_bench)


def as_one_config_tuner(target: Any, tuner: Any, prune: Callable[..., list[Any]]) -> None:
    """Gives `target` an autotuner's state, less its list. PyTorch's compiler never calls `run`, but it does prune."""
    state = {name: value for name, value in vars(tuner).items() if name != "configs"}
    vars(target).update(state, early_config_prune=prune, perf_model=None, configs_top_k=1.0)
