"""Lets PyTorch work on CuPy's arrays and stream, at little cost to the host. Importing this imports neither."""

import importlib.util
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def has_cuda_torch() -> bool:
    """Whether a PyTorch for NVIDIA's GPUs is installed. Told by its files, since importing it takes seconds."""
    try:
        found = importlib.util.find_spec("torch")
    except ValueError:  # a stand-in, as documentation tools make
        return False
    return bool(found and found.origin and (Path(found.origin).parent / "lib/libtorch_cuda.so").exists())


def as_tensor(array: Any) -> Any:
    """A view of a C-contiguous CuPy array, which it does not keep alive."""
    return _view(array.data.ptr, array.shape, array.dtype.str, array.data.device_id)


def on_cupy_stream() -> AbstractContextManager[Any]:
    """Makes CuPy's current stream PyTorch's too."""
    import cupy
    import torch

    context: AbstractContextManager[Any] = torch.cuda.stream(
        _stream(cupy.cuda.get_current_stream().ptr, cupy.cuda.runtime.getDevice())
    )
    return context


@lru_cache(256)
def _view(address: int, shape: tuple[int, ...], dtype: str, device: int) -> Any:
    import torch

    interface = {"data": (address, False), "shape": shape, "typestr": dtype, "strides": None, "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{device}")


@lru_cache(256)
def _stream(handle: int, device: int) -> Any:
    import torch

    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
