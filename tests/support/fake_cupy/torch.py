"""The little of PyTorch's CUDA side that callable kernels and dispatch use, over the simulated GPU."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np


def to_device(array):
    cupy = sys.modules["cupy"]
    copy = cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(cupy.cuda.Memory(array.nbytes), 0))
    copy.set(np.asarray(array))
    return copy


def install_torch(monkeypatch):
    """It has a current stream of its own, `torch.stream`."""
    cuda, torch = sys.modules["cupy"].cuda, ModuleType("torch")
    stream = torch.stream = cuda.Stream()
    stream.cuda_stream, stream.device = stream.ptr, SimpleNamespace(index=0)

    class Tensor:
        is_cuda, is_cpu, device = True, False, stream.device

        def __init__(self, array, requires_grad=False):
            self.array, self.requires_grad = array, requires_grad

        def detach(self):
            return Tensor(self.array)

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream):
            if self.requires_grad:
                raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
            return self.array

    class Event:
        def __init__(self, enable_timing=False):
            assert enable_timing
            self._event = cuda.Event()

        def record(self, stream):
            self._event.record(stream)

        def query(self):
            return self._event.done

        def elapsed_time(self, end_event):
            return cuda.get_elapsed_time(self._event, end_event._event)

    torch.Tensor = Tensor
    torch.cuda = SimpleNamespace(
        Event=Event,
        current_stream=lambda device=None: stream,
        is_current_stream_capturing=stream.is_capturing,
        is_available=lambda: True,
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch
