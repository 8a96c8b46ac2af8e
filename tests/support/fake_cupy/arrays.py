"""Device arrays that, like CuPy's, never turn into NumPy's unasked."""

import weakref

import numpy as np

from support.fake_cupy.gpu import CudaError


def make_arrays(gpu):
    def release(size):
        gpu.free_bytes += size

    class Memory:
        def __init__(self, size):
            gpu.call("malloc")
            if size > gpu.free_bytes:
                raise CudaError("cudaErrorMemoryAllocation: out of memory")
            gpu.free_bytes -= size
            raw = np.full(size + 256, 0xCD, np.uint8)
            weakref.finalize(raw, release, size)  # every view keeps `raw` alive
            self._bytes = raw[-raw.ctypes.data % 256 :][:size]

    class MemoryPointer:
        def __init__(self, mem, offset):
            self._bytes = mem._bytes[offset:]

        @property
        def ptr(self):
            return self._bytes.ctypes.data

        @property
        def device_id(self):
            return gpu.ordinals.get(self.ptr, 0)

        def copy_from_device_async(self, src, size, stream=None):
            assert size <= min(self._bytes.size, src._bytes.size)
            _queue(stream, "copy", lambda: np.copyto(self._bytes[:size], src._bytes[:size]))

        def memset_async(self, value, size, stream=None):
            assert size <= self._bytes.size
            _queue(stream, "memset", lambda: self._bytes[:size].fill(value))

    def _queue(stream, name, action):
        gpu.call(name)
        gpu.execute(stream or gpu.current_stream, name, lambda: action() or 2.0)

    def wrap(host):
        array = object.__new__(ndarray)
        array._host = host
        return array

    class ndarray:
        def __init__(self, shape, dtype, memptr):
            self._host = memptr._bytes.view(dtype).reshape(shape)

        def __getattr__(self, name):
            if name in ("shape", "ndim", "size", "nbytes", "itemsize", "dtype", "flags"):
                return getattr(self._host, name)
            if name in ("view", "reshape", "swapaxes", "astype"):
                return lambda *arguments: wrap(getattr(self._host, name)(*arguments))
            raise AttributeError(name)

        @property
        def T(self):
            return wrap(self._host.T)

        @property
        def data(self):
            assert self.flags.forc
            pointer = object.__new__(MemoryPointer)
            pointer._bytes = self._host.ravel(order="A").view(np.uint8)
            return pointer

        def get(self, stream=None):
            gpu.calls["get"] += 1
            gpu.wait_for([stream or gpu.current_stream])
            return np.array(self._host, order="C")

        def set(self, arr, stream=None):
            assert type(arr) is np.ndarray and (arr.shape, arr.dtype) == (self.shape, self.dtype)
            _queue(stream, "set", lambda: np.copyto(self._host, arr))

        def __len__(self):
            return len(self._host)

        def __getitem__(self, index):
            return wrap(self._host[index])

        def __setitem__(self, index, value):
            _queue(None, "assign", lambda: self._host.__setitem__(index, value._host))

        def __matmul__(self, other):
            return wrap(self._host @ other._host)

        def __add__(self, other):
            return wrap(self._host + (other if isinstance(other, int) else other._host))

        __radd__ = __add__

        def __array__(self, *_, **__):
            raise TypeError("Implicit conversion to a NumPy array is not allowed.")

        def __array_function__(self, function, types, arguments, keywords):
            return wrap(np.empty_like(self._host, **keywords)) if function is np.empty_like else NotImplemented

    return ndarray, Memory, MemoryPointer
