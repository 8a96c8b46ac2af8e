"""PyTorch's tensors as NumPy and CuPy arrays and back, without copies. Importing this does not import PyTorch."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Array
from warptune.tasks.core.dtypes import is_array, number_kind
from warptune.tasks.core.errors import SetupError, describe_exception

_PACKED = {"float4_e2m1fn_x2": "uint8"}  # two values in each element


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def load_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise SetupError(
            f'arrays="torch" needs PyTorch ({describe_exception(error)}). Install it on every node.'
        ) from None
    return torch


def as_dtype(given: Any) -> np.dtype[Any]:
    """Like `np.dtype`, for PyTorch's dtypes too."""
    if type(given).__module__ != "torch":
        dtype: np.dtype[Any] = np.dtype(given)
        return dtype
    import ml_dtypes

    name = str(given).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, None) or _PACKED.get(name, name))


def as_numpy(value: Any) -> Any:
    """A tensor as a view of its whole storage, which is copied only from a GPU. Anything else stays as it is."""
    if not is_tensor(value):
        return value
    torch, dtype = sys.modules["torch"], as_dtype(value.dtype)
    tensor = value.detach().resolve_conj().resolve_neg()
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).cpu().numpy()
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tuple(tensor.shape), dtype, storage, tensor.storage_offset() * dtype.itemsize, strides)


def as_tensor(value: Any) -> Any:
    """A NumPy or CuPy array as a tensor. Scalars, structs and others that PyTorch has no type for stay as they are."""
    if not is_array(value) or is_tensor(value):
        return value
    torch = load_torch()
    dtype = getattr(torch, value.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        return value
    is_plain = value.dtype.type.__module__ == "numpy" and number_kind(value.dtype) in "bfc"
    bits = value if is_plain else value.view(f"i{value.dtype.itemsize}")
    if isinstance(bits, np.ndarray):
        tensor = torch.from_numpy(bits if bits.flags.writeable else _as_writable(bits))
    else:
        tensor = torch.from_dlpack(bits)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def as_tensors(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_tensor(value) for name, value in values.items()}


def share_cupy_stream() -> None:
    """Makes CuPy's current stream PyTorch's too, until further notice."""
    import cupy

    torch = load_torch()
    if not torch.cuda.is_available():
        raise SetupError(
            f'arrays="torch" on a GPU needs a PyTorch that can use it, and {torch.__version__} cannot. '
            "Install its CUDA build."
        )
    torch.cuda.set_stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr))


def release_cached_memory() -> None:
    """Gives the driver back what PyTorch keeps of a GPU's memory."""
    load_torch().cuda.empty_cache()


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seeds PyTorch's CPU generator for a while, if it is loaded, so that `torch.randn` follows a dataset's seed."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is None:
        yield
        return
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def _as_writable(array: Array) -> Array:
    """The same memory. PyTorch has no read-only tensors, and warns of it."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array))
