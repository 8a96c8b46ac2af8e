"""Stand-ins for a call's arguments, which heuristics, hooks and `launch` get where a program would pass tensors."""

import dataclasses
import math
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.core.dtypes import number_kind
from warptune.tasks.core.errors import SpecError
from warptune.tasks.triton import compat


class DType:
    """An array's dtype, which equals NumPy's, PyTorch's and Triton's of that name."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype  # so that `np.dtype` takes it
        self.is_floating_point = number_kind(dtype) == "f"

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dtype"), name)

    def __eq__(self, other: Any) -> bool:
        library = type(other).__module__.partition(".")[0]
        if library == "triton":
            return compat.type_name(self.dtype) == compat.type_name(other)
        if library == "torch":
            return str(other) == f"torch.{self.dtype}"
        return bool(self.dtype == other)

    def __hash__(self) -> int:
        """That of PyTorch's dtype if it is loaded, since a kernel's tables are then most likely keyed by those."""
        return hash(getattr(sys.modules.get("torch"), self.dtype.name, self.dtype))

    def __repr__(self) -> str:
        return str(self.dtype)


class Fill(NamedTuple):
    """A hook's wish that an array hold one value before the launch."""

    tensor: "Tensor"
    value: float


class Tensor:
    """An array on a rank, with what a PyTorch tensor tells of its layout, and no values."""

    is_cuda, requires_grad = True, False

    def __init__(self, name: str, spec: Any, position: int | None, fills: list[Fill] | None = None) -> None:
        """`position` is among the call's arguments. `fills` takes what a hook writes; otherwise nothing may."""
        self.name, self.spec, self.position, self._fills = name, spec, position, fills
        self.dtype, self.itemsize = DType(spec.dtype), spec.dtype.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        if self.spec.shape is None:
            raise SpecError(f"the shape of {self.name} depends on the inputs' values. Pad it to the most it can be.")
        return tuple(self.spec.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"an array has no {name!r} here, since only its layout is known. A hook may call zero_() and fill_(). "
            "Do other work in `prepare`, or in a launch of its own"
        )

    def __len__(self) -> int:
        return int(self.shape[0])

    def data_ptr(self) -> int:
        return int(self.spec.offset)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return int(self.itemsize)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        kept = self.spec.strides and tuple(stride // self.itemsize for stride in self.spec.strides)
        strides = kept or _dense_strides(self.shape, self.spec.is_fortran)
        return strides if axis is None else strides[axis]

    def is_contiguous(self) -> bool:
        dense = _dense_strides(self.shape, False)
        return all(
            size == 1 or ours == theirs for size, ours, theirs in zip(self.shape, self.stride(), dense, strict=True)
        )

    def spans_at_most(self, size: int) -> bool:
        """Whether all its items are known to lie within `size` bytes from the first on."""
        if size < 0 or self.spec.shape is None or min(self.stride(), default=0) < 0:
            return False
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.stride(), strict=True))
        return bool((last + 1) * self.itemsize <= size)

    def clone(self) -> "Tensor":
        """A copy that no kernel gets, such as a hook keeps to restore an argument from. Ranks do that themselves."""
        return Tensor(self.name, self.spec, None, [])

    def zero_(self) -> "Tensor":
        return self.fill_(0)

    def fill_(self, value: float) -> "Tensor":
        if self._fills is None or not isinstance(value, int | float):
            raise TypeError("only a pre_hook may fill an array, and only with a number")
        self._fills.append(Fill(self, value))
        return self


@dataclass(frozen=True, slots=True, eq=False)
class Number:
    """A scalar argument. It allows no arithmetic, since the caller of a kernel may pass another value."""

    name: str
    position: int
    value: Any  # that Triton specialises on
    is_random: bool
    is_hidden: bool = False  # from grids, heuristics and hooks too

    def __bool__(self, *_: object) -> bool:
        raise TypeError(f"{self.name} can only be passed on. Take its value from g")

    __eq__ = __ne__ = __bool__
    __hash__ = object.__hash__


def stand_in(name: str, position: int, variants: list[Any], needs_one_shape: bool) -> Tensor | Number | None:
    """What stands for an argument, given its spec in each of a rank's datasets."""
    first = variants[0]
    if not isinstance(first, np.generic):
        if needs_one_shape and first is not None and any(other.shape != first.shape for other in variants):
            first = dataclasses.replace(first, shape=None)
        return None if first is None else Tensor(name, first, position)
    is_random = any(first.tobytes() != other.tobytes() for other in variants)
    if is_random and first.dtype.kind in "iu":
        # As wide, and neither 1 nor a multiple of 16.
        return Number(name, position, max(abs(int(one)) for one in variants) | 3, True)
    return Number(name, position, first.item(), is_random)


def stands_for(planned: Any, value: Any) -> bool:
    """Whether a stand-in has the shape of an array, or the value of a scalar."""
    if isinstance(planned, Number):
        return bool(planned.value == value)
    tensor = planned.base if compat.is_descriptor(planned) else planned
    return tensor is None or tensor.spec.shape == getattr(value, "shape", None)


class _Describable(np.ndarray[Any, Any]):
    """A NumPy array with what `TensorDescriptor.from_tensor` asks of a tensor."""

    def data_ptr(self) -> int:
        return int(self.ctypes.data)

    def stride(self, axis: int | None = None) -> Any:
        strides = tuple(stride // self.itemsize for stride in self.strides)
        return strides if axis is None else strides[axis]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else array.view(_Describable)  # a sum is a scalar, as of a plain array


class DescribableArrays(Mapping[str, Any]):
    """The `a` of a Triton solver's `prepare`, in which NumPy arrays can be made into descriptors too."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments, self._views = arguments, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._arguments, name)

    def __getitem__(self, name: str) -> Any:
        value = self._arguments[name]
        return self._views.setdefault(name, value.view(_Describable)) if isinstance(value, np.ndarray) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def plain(self, value: Any) -> Any:
        """What `prepare` returned, as if it had been given the arrays themselves."""
        if not isinstance(value, _Describable):
            return value
        return next((self._arguments[name] for name, view in self._views.items() if view is value), np.asarray(value))


def for_users(given: Mapping[str, Any], fills: list[Fill] | None = None) -> dict[str, Any]:
    """Arguments as a program would pass them. Descriptors are copies, which a hook may change."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return Tensor(value.name, value.spec, value.position, fills)
        if compat.is_descriptor(value):
            return dataclasses.replace(value, base=convert(value.base), block_shape=list(value.block_shape))
        return value.value if isinstance(value, Number) and not value.is_hidden else value

    return {name: convert(value) for name, value in given.items()}


def for_triton(value: Any) -> Any:
    """An argument as Triton's binder takes it."""
    if isinstance(value, Tensor):
        return types.SimpleNamespace(dtype=value.spec.dtype, data_ptr=value.data_ptr)
    if compat.is_descriptor(value):
        return dataclasses.replace(value, base=for_triton(value.base), padding="zero")
    return value.value if isinstance(value, Number) else value


def _dense_strides(shape: tuple[int, ...], is_fortran: bool) -> tuple[int, ...]:
    return tuple(math.prod(shape[:n] if is_fortran else shape[n + 1 :]) for n in range(len(shape)))
