"""The little of PyTorch's CUDA side that callable kernels and dispatch use, over CuPy. Its real wheel is too large."""

import sys
from types import ModuleType, SimpleNamespace


def install_torch(monkeypatch):
    """It has a current stream of its own, `torch.stream`, and lists what `torch.empty` made in `torch.allocated`."""
    import cupy

    torch, first_gpu = ModuleType("torch"), SimpleNamespace(index=0)

    class Stream(cupy.cuda.Stream):
        device = first_gpu
        cuda_stream = property(lambda self: self.ptr)

    class Tensor:
        is_cuda, is_cpu, device = True, False, first_gpu

        def __init__(self, array, requires_grad=False):
            self.array, self.requires_grad = array, requires_grad

        def detach(self):
            return Tensor(self.array)

        def data_ptr(self):
            return self.array.data.ptr

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, **options):
            if self.requires_grad:
                raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
            return self.array.__dlpack__(**options)

    class Event:
        def __init__(self, enable_timing=False):
            self._event = cupy.cuda.Event(disable_timing=not enable_timing)

        def record(self, stream):
            self._event.record(stream)

        def query(self):
            return self._event.done

        def elapsed_time(self, end_event):
            return cupy.cuda.get_elapsed_time(self._event, end_event._event)

    def empty(size, dtype, device):
        torch.allocated.append(Tensor(cupy.ndarray(size, dtype, cupy.get_default_memory_pool().malloc(size))))
        return torch.allocated[-1]

    torch.Tensor, torch.stream, torch.empty, torch.uint8, torch.allocated = Tensor, Stream(), empty, "uint8", []
    torch.cuda = SimpleNamespace(
        Event=Event,
        current_stream=lambda device=None: torch.stream,
        is_current_stream_capturing=torch.stream.is_capturing,
        is_available=lambda: True,
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch
