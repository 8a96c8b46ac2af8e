"""How Triton types and specialises a kernel's arguments, tensor descriptors included."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

DIVISOR = 16  # of the integers and addresses that Triton takes note of
Specialisation = tuple[str, Any]  # a type and a hint, or `constexpr` and a value


def specialiser(kernel: Any) -> Callable[[Mapping[str, Any]], list[Specialisation]]:
    """A function of all arguments by name, which applies the JIT's own rules."""
    from triton.backends.compiler import BaseBackend
    from triton.runtime.jit import create_function_from_signature

    binder = create_function_from_signature(kernel.signature, kernel.params, BaseBackend)
    return lambda arguments: binder(**arguments)[1]


def type_name(dtype: object) -> str:
    """Triton's name for a dtype of any library, such as `fp16`."""
    from triton._utils import type_canonicalisation_dict

    return str(type_canonicalisation_dict.get(str(dtype).rpartition(".")[2], dtype))


def hidden_arguments(scratch: Any, null: Any) -> tuple[Any, ...]:
    """The pointers that follow a kernel's own arguments: to its scratch memory, and to a profiler's."""
    return null if scratch is None else scratch, null


def as_warmup_argument(argument: object) -> Any:
    """An argument for `warmup`, in which a dtype stands for an array."""
    from triton.runtime.jit import MockTensor

    return MockTensor.wrap_dtype(argument)


def is_descriptor(thing: object) -> bool:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return isinstance(thing, TensorDescriptor)


def descriptor_flags(descriptor: Any) -> tuple[bool, ...]:
    """Whether a descriptor pads with NaN and, in the versions that can, whether it rounds to TF32."""
    rounding = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
    return descriptor.padding == "nan", *rounding


def make_descriptor(base: Any, members: Mapping[str, Any]) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    known = {one.name for one in dataclasses.fields(TensorDescriptor)}
    return TensorDescriptor(base, **{name: value for name, value in members.items() if name in known})
