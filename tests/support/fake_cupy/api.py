"""The modules `cupy` and `cupy.cuda`, over one simulated GPU."""

import ctypes
import math
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np

from support.fake_cupy.arrays import make_arrays
from support.fake_cupy.gpu import EVENT_US, L2_BYTES, MAX_SHARED, Code, CudaError

INVALID_VALUE = "CUDA_ERROR_INVALID_VALUE: invalid argument"
MAX_DYNAMIC_SHARED, PREFERRED_CARVEOUT = 8, 9


def make_api(gpu):
    cupy, cuda = ModuleType("cupy"), ModuleType("cupy.cuda")
    cupy.cuda = cuda
    cupy.ndarray, cuda.Memory, cuda.MemoryPointer = make_arrays(gpu)
    cuda.Stream, cuda.Event, cuda.get_elapsed_time = _make_streams(gpu)
    cuda.Module, cuda.driver = _make_modules(gpu, cupy.ndarray)
    cuda.cublas, cuda.device = _make_cublas(gpu), SimpleNamespace(get_cublas_handle=lambda: 1)
    cuda.runtime = SimpleNamespace(deviceSynchronize=lambda: gpu.wait_for(gpu.streams), getDevice=lambda: gpu.ordinal)
    cuda.Device, cuda.get_current_stream = _make_device(gpu), lambda: gpu.current_stream
    cuda.UnownedMemory = lambda ptr, size, owner, device_id: SimpleNamespace(_bytes=ptr[:size])
    cupy.empty = lambda size, dtype: cupy.ndarray((size,), dtype, cuda.MemoryPointer(cuda.Memory(size), 0))
    cupy.from_dlpack = lambda foreign: foreign.__dlpack__(stream=gpu.current_stream.ptr)

    def free_all_blocks():
        gpu.free_bytes, gpu.pooled_bytes = gpu.free_bytes + gpu.pooled_bytes, 0

    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_all_blocks=free_all_blocks)
    return cupy


def _make_device(gpu):
    class Device:
        def __init__(self, ordinal):
            self.id, self.compute_capability = ordinal, gpu.capabilities[ordinal]
            self.attributes, self.mem_info = {"L2CacheSize": L2_BYTES}, (gpu.free_bytes, 1 << 30)
            self.pci_bus_id = "0000:3B:00.0"

        def __enter__(self):
            self._previous, gpu.ordinal = gpu.ordinal, self.id

        def __exit__(self, *_):
            gpu.ordinal = self._previous

    return Device


def _make_streams(gpu):
    class Graph:
        def __init__(self, nodes):
            self._nodes, self._uploaded = nodes, False

        def upload(self, stream=None):
            gpu.call("graph upload")
            self._uploaded = True

        def launch(self, stream=None):
            gpu.call("graph launch")
            if not self._uploaded:
                gpu.execute(stream or gpu.current_stream, "graph upload", lambda: 20.0)
                self._uploaded = True
            for node in self._nodes:
                gpu.execute(stream or gpu.current_stream, *node)

    class Stream:
        def __init__(self, non_blocking=False):
            gpu.call("stream")
            self.idle_at_us, self.captured = 0.0, None
            gpu.streams.append(self)
            self.ptr = len(gpu.streams)

        @staticmethod
        def from_external(foreign):
            version, ptr = foreign.__cuda_stream__()
            assert version == 0
            return gpu.streams[ptr - 1]

        def is_capturing(self):
            return self.captured is not None

        def use(self):
            gpu.current_stream = self

        def synchronize(self):
            gpu.wait_for([self])

        def begin_capture(self):
            gpu.call("capture")
            assert self.captured is None
            self.captured = []

        def end_capture(self):
            nodes, self.captured = self.captured, None
            if gpu.fail_captures:
                raise CudaError("cudaErrorStreamCaptureInvalidated: operation failed due to a previous error")
            return Graph(nodes)

    class Event:
        def record(self, stream=None):
            stream = stream or gpu.current_stream
            gpu.call("record")
            assert stream.captured is None
            gpu.execute(stream, "event", lambda: EVENT_US)
            self._at_us = stream.idle_at_us

        @property
        def done(self):
            assert all(stream.captured is None for stream in gpu.streams)
            return self._at_us <= gpu.now_us

    def get_elapsed_time(start_event, end_event):
        if not (start_event.done and end_event.done):
            raise CudaError("cudaErrorNotReady: device not ready")
        return (end_event._at_us - start_event._at_us) / 1e3

    return Stream, Event, get_elapsed_time


def _make_modules(gpu, ndarray):
    class Function:
        def __init__(self, name, code):
            self._name, self.ptr, self._ordinal = name, code, gpu.ordinal

        def __call__(self, grid, block, args, shared_mem=0, stream=None):
            assert type(grid) is type(block) is tuple and all(isinstance(a, ndarray | np.generic) for a in args)
            gpu.call("launch")
            if self._ordinal != gpu.ordinal:
                raise CudaError("CUDA_ERROR_INVALID_HANDLE: invalid resource handle")
            grid, block = (tuple(max(1, size) for size in (*sizes, 1, 1)[:3]) for sizes in (grid, block))
            if math.prod(block) > 1024 or max(grid[1:]) > 65535 or shared_mem > self.ptr.dynamic_shared:
                raise CudaError(INVALID_VALUE)
            stream, values = stream or gpu.current_stream, [a._host if isinstance(a, ndarray) else a for a in args]
            node = (self._name, lambda: self.ptr.run(grid, block, values))
            stream.captured.append(node) if stream.captured is not None else gpu.execute(stream, *node)

    class Module:
        def load(self, cubin):
            gpu.call("load")
            if type(cubin) is not bytes or cubin not in gpu.cubins:
                raise CudaError("CUDA_ERROR_INVALID_IMAGE: device kernel image is invalid")
            self._functions = {symbol: Function(name, Code(run)) for symbol, (name, run) in gpu.cubins[cubin].items()}

        def get_global_var(self, name):
            return gpu.constants[name]

        def get_function(self, name):
            gpu.call("function")
            if name not in self._functions:
                raise CudaError("CUDA_ERROR_NOT_FOUND: named symbol not found")
            return self._functions[name]

    def get_attribute(attribute, f):
        assert attribute == MAX_DYNAMIC_SHARED
        return f.dynamic_shared

    def set_attribute(f, attribute, value):
        if attribute == PREFERRED_CARVEOUT and 0 <= value <= 100:
            return
        if attribute != MAX_DYNAMIC_SHARED or value > MAX_SHARED:
            raise CudaError(INVALID_VALUE)
        f.dynamic_shared = value

    return Module, SimpleNamespace(funcGetAttribute=get_attribute, funcSetAttribute=set_attribute)


def _make_cublas(gpu):
    dtypes, modes = {0: np.dtype("f4"), 2: np.dtype("f2"), 14: np.dtype(ml_dtypes.bfloat16)}, {1: 0}

    def matrix(address, kind, pitch, stride, index, rows, columns, transposed=False):
        if transposed:
            return matrix(address, kind, pitch, stride, index, columns, rows).T
        assert pitch >= rows
        size = dtypes[kind].itemsize
        memory = (ctypes.c_char * (size * pitch * columns)).from_address(address + size * index * stride)
        return np.frombuffer(memory, dtypes[kind]).reshape(columns, pitch).T[:rows]

    def batched(handle, a_t, b_t, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]

        def multiply():
            for i in range(count):
                matrix(*c, i, m, n)[...] = matrix(*a, i, m, k, a_t).astype("f4") @ matrix(*b, i, k, n, b_t).astype("f4")
            return 30.0

        gpu.call("cublas")
        assert [ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta)] == [1, 0]
        assert (compute, algorithm) == (68, -1)
        gpu.execute(gpu.current_stream, "cublas", multiply)

    def single(*given):
        batched(*given[:10], 0, *given[10:13], 0, *given[13:17], 0, 1, *given[17:])

    constants = {"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "CUBLAS_COMPUTE_32F": 68, "CUBLAS_GEMM_DEFAULT": -1}
    return SimpleNamespace(
        **constants, gemmEx=single, gemmStridedBatchedEx=batched, getMathMode=modes.get, setMathMode=modes.__setitem__
    )
