"""The functions of CUDA's driver (cu) and runtime (cuda). Each gets the Machine, and annotates its 32-bit arguments."""

import ctypes
import functools
import itertools
import re
import struct
import uuid
from ctypes import c_float, c_int, c_size_t
from types import SimpleNamespace

from support.stub_gpu.machine import CYCLES_PER_US, EVENT_US, L2_BYTES, Capture, Code, Stream, memory, require

_TEXTS = {
    Code.InvalidValue: "invalid argument",
    Code.MemoryAllocation: "out of memory",
    Code.DevicesUnavailable: "CUDA-capable device(s) is/are busy or unavailable",
    Code.NoDevice: "no CUDA-capable device is detected",
    Code.IllegalAddress: "an illegal memory access was encountered",
    Code.LaunchOutOfResources: "too many resources requested for launch",
    Code.Assert: "device-side assert triggered",
    Code.LaunchFailure: "unspecified launch failure",
    Code.StreamCaptureUnsupported: "operation not permitted when stream is capturing",
}
_DRIVER_NAMES = {
    Code.MemoryAllocation: "OUT_OF_MEMORY",
    Code.InitializationError: "NOT_INITIALIZED",
    Code.DevicesUnavailable: "DEVICE_UNAVAILABLE",
    Code.InvalidKernelImage: "INVALID_IMAGE",
    Code.NoKernelImageForDevice: "NO_BINARY_FOR_GPU",
    Code.InvalidResourceHandle: "INVALID_HANDLE",
    Code.SymbolNotFound: "NOT_FOUND",
    Code.LaunchFailure: "LAUNCH_FAILED",
}
_TO_HOST = 2  # cudaMemcpyKind
_objects, _handles = {}, itertools.count(0x1000, 16)


def put(address, value, kind=c_size_t):
    if address:
        kind.from_address(address).value = value


def put_text(address, text):
    ctypes.memmove(address, text.encode() + b"\0", len(text) + 1)


def new_handle(out, value):
    _objects[handle := next(_handles)] = value
    put(out, handle)


def find(handle):
    require(handle in _objects, Code.InvalidResourceHandle)
    return _objects[handle]


def stream_of(m, handle):
    return m.current.thread_stream if handle == 2 else find(handle) if handle > 2 else m.current.default_stream


def _destroy(m, handle):
    _objects.pop(handle, None)


def _nothing(m):
    pass


# Errors


@functools.cache
def _lasting(text):
    return ctypes.create_string_buffer(text.encode())


def _words(code):
    return re.findall("[A-Z][a-z]*", Code(code).name) if code else ["Success"]


def cudaGetErrorName(m, code: c_int):
    return ctypes.addressof(_lasting("cudaError" + "".join(_words(code))))


def cudaGetErrorString(m, code: c_int):
    return ctypes.addressof(_lasting(_TEXTS.get(code, " ".join(_words(code)).lower())))


def cuGetErrorName(m, code: c_int, out):
    put(out, ctypes.addressof(_lasting("CUDA_ERROR_" + _DRIVER_NAMES.get(code, "_".join(_words(code)).upper()))))


def cuGetErrorString(m, code: c_int, out):
    put(out, cudaGetErrorString(m, code))


cudaGetLastError = _nothing

# Devices


def cuInit(m):
    m.initialise()


def cuGetExportTable(m):
    """NVRTC asks, for the driver's cache."""
    return Code.InvalidValue


def cuGetProcAddress_v2(m, name, out, version: c_int, flags, status):
    driver, name = ctypes.CDLL("libcuda.so.1"), ctypes.string_at(name).decode()
    function = getattr(driver, name + "_v2", None) or getattr(driver, name, None)
    put(out, ctypes.cast(function, ctypes.c_void_p).value or 0)
    put(status, function is None, c_int)


def cuDriverGetVersion(m, out):
    put(out, m.settings.driver, c_int)


cudaDriverGetVersion = cuDriverGetVersion


def cuTensorMapEncodeTiled(m, out, kind: c_int, rank: c_int, address, shape, strides, box):
    """The map's words are the address, a word of ones, the type, and then the shape, the strides and the box."""
    lists = [struct.unpack(f"{n}{code}", ctypes.string_at(at, n * struct.calcsize(code)))
             for at, n, code in ((shape, rank, "Q"), (strides, rank - 1, "Q"), (box, rank, "I"))]  # fmt: skip
    require(out % 64 == 0 and address % 16 == 0 and not any(one % 16 for one in lists[1]), Code.InvalidValue)
    for n, word in enumerate([address, 2**64 - 1, kind, *itertools.chain(*lists)]):
        put(out + 8 * n, word)


def cudaGetDeviceCount(m, out):
    put(out, len(m.initialise()), c_int)


def cuDeviceGetCount(m, out):
    require(m.is_initialised, Code.InitializationError)
    cudaGetDeviceCount(m, out)


def cuDeviceGet(m, out, ordinal: c_int):
    require(m.is_initialised, Code.InitializationError)
    m.visible(ordinal)
    put(out, ordinal, c_int)


def cuDeviceGetName(m, out, length: c_int, ordinal: c_int):
    put_text(out, m.visible(ordinal).name)


def cuDeviceGetUuid_v2(m, out, ordinal: c_int):
    ctypes.memmove(out, uuid.UUID(m.visible(ordinal).uuid[4:]).bytes, 16)


def cuDeviceGetPCIBusId(m, out, length: c_int, ordinal: c_int):
    put_text(out, m.visible(ordinal).bus_id)


def cuDeviceTotalMem_v2(m, out, ordinal: c_int):
    put(out, m.visible(ordinal).total_bytes)


def cuDeviceGetAttribute(m, out, attribute: c_int, ordinal: c_int):
    gpu = m.visible(ordinal)
    major, minor = divmod(int(gpu.arch[3:]), 10)
    limits = {1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 48 << 10, 9: 1 << 16, 10: 32}
    limits |= {12: 1 << 16, 39: 2048, 81: gpu.shared_bytes + 1024, 82: 1 << 16, 97: gpu.shared_bytes, 106: 32}
    traits = {13: 1000 * CYCLES_PER_US, 16: m.settings.sms, 20: 3 * m.settings.exclusive, 33: 0x3B + gpu.index}
    traits |= {36: 2_619_000, 37: 5120, 38: L2_BYTES, 41: 1, 75: major, 76: minor}
    put(out, (limits | traits).get(attribute, 0), c_int)


def cudaGetDeviceProperties(m, out, ordinal: c_int):
    """Only the name, the UUID and the memory's size."""
    ctypes.memset(out, 0, 1000)
    cuDeviceGetName(m, out, 256, ordinal)
    cuDeviceGetUuid_v2(m, out + 256, ordinal)
    cuDeviceTotalMem_v2(m, out + 288, ordinal)


cuDeviceGetUuid = cuDeviceGetUuid_v2
cudaDeviceGetPCIBusId = cuDeviceGetPCIBusId
cudaDeviceGetAttribute = cuDeviceGetAttribute
cudaGetDeviceProperties_v2 = cudaGetDeviceProperties


def cudaDeviceCanAccessPeer(m, out):
    put(out, 0, c_int)


def cudaGetDevice(m, out):
    m.initialise()
    put(out, m.ordinal, c_int)


def cudaSetDevice(m, ordinal: c_int):
    m.open_context(m.visible(ordinal))
    m.ordinal = ordinal


def cuCtxGetCurrent(m, out):
    require(m.is_initialised, Code.InitializationError)
    put(out, m.current.has_context * (m.ordinal + 1))


def cuCtxGetDevice(m, out):
    cudaGetDevice(m, out)


def cuDevicePrimaryCtxRetain(m, out, ordinal: c_int):
    m.open_context(m.visible(ordinal))
    put(out, ordinal + 1)


def cuCtxSetCurrent(m, context):
    m.ordinal = max(context - 1, 0)


def cudaDeviceSynchronize(m):
    m.wait_for(m.call("synchronize").streams)


cuCtxSynchronize = cudaDeviceSynchronize

# Memory


def cudaMemGetInfo(m, free, total):
    gpu = m.call("memory info")
    put(free, gpu.free_bytes)
    put(total, gpu.total_bytes)


def cudaMalloc(m, out, size):
    gpu = m.call("malloc")
    m.forbid_in_capture()
    put(out, size and memory.allocate(size, gpu))


def cudaHostAlloc(m, out, size):
    m.call("host malloc")
    m.forbid_in_capture()
    put(out, size and memory.allocate(size, None))


def cudaFree(m, address):
    """It never fails for a sticky error, which would only fill the log from CuPy's destructors."""
    if not address:
        m.call("context", 0)
    elif (found := memory.find(address)) and found[1] in m.gpus:
        m.calls["free"] += 1
        m.forbid_in_capture()
        m.now_us = max(m.now_us, *(stream.idle_at_us for stream in found[1].streams))
    if address:
        memory.free(address)


cudaFreeHost = cudaFree


def cudaPointerGetAttributes(m, out, address):
    found = memory.find(address)
    kind, ordinal = (0, -2) if not found else (2, m.initialise().index(found[1])) if found[1] else (1, m.ordinal)
    ctypes.memmove(out, struct.pack("iiQQ", kind, ordinal, address * (kind > 0), address * (kind < 2)), 24)


def _require_inside(address, size, code):
    require(not size or (memory.find(address) or [0])[0] >= size, code)


def _copy(m, target, source, size, kind, stream):
    ends = [(target, kind in (1, 3)), (source, kind in (2, 3))]
    known = [address for address, is_on_gpu in ends if is_on_gpu or memory.find(address)]
    name = "get" if kind == _TO_HOST else "copy" if len(known) == 2 and memory.find(source)[1] else "set"

    def copy():
        for address in known:
            _require_inside(address, size, Code.IllegalAddress)
        ctypes.memmove(target, source, size)
        return m.copy_us

    m.call(name)
    for address in known:
        _require_inside(address, size, Code.InvalidValue)
    m.queue(stream, name, copy)
    return target not in known


def cudaMemcpyAsync(m, target, source, size, kind: c_int, handle):
    stream = stream_of(m, handle)
    if _copy(m, target, source, size, kind, stream) and not stream.capture:  # pageable memory makes it wait
        m.wait_for([stream])


def cudaMemcpy(m, target, source, size, kind: c_int):
    _copy(m, target, source, size, kind, m.current.default_stream)
    m.wait_for([m.current.default_stream])


def cudaMemcpyPeerAsync(m, target, to: c_int, source, of: c_int, size, handle):
    _copy(m, target, source, size, 3, stream_of(m, handle))


def cudaMemcpyPeer(m, target, to: c_int, source, of: c_int, size):
    cudaMemcpy(m, target, source, size, 3)


def cudaMemsetAsync(m, address, value: c_int, size, handle):
    def fill():
        _require_inside(address, size, Code.IllegalAddress)
        ctypes.memset(address, value & 255, size)
        return m.copy_us

    m.call("memset")
    _require_inside(address, size, Code.InvalidValue)
    m.queue(stream_of(m, handle), "memset", fill)


def cudaMemset(m, address, value: c_int, size):
    cudaMemsetAsync(m, address, value, size, 0)


# Streams and events


def cudaStreamCreateWithFlags(m, out, flags: c_int):
    new_handle(out, Stream(m.call("stream"), is_blocking=not flags & 1))


def cudaStreamCreate(m, out):
    cudaStreamCreateWithFlags(m, out, 0)


cudaStreamCreateWithPriority = cudaStreamCreateWithFlags


def cudaStreamDestroy(m, handle):
    """Its work goes on."""
    if stream := _objects.pop(handle, None):
        stream.gpu.streams[:] = [
            one for one in stream.gpu.streams if one is not stream or (one.idle_at_us > m.now_us and not one.capture)
        ]


def cudaStreamGetFlags(m, handle, out):
    put(out, not stream_of(m, handle).is_blocking, c_int)


def cudaStreamSynchronize(m, handle):
    m.call("synchronize")
    stream = stream_of(m, handle)
    m.wait_for(m.ordered_with(stream) if stream is stream.gpu.default_stream else [stream])


def cudaStreamQuery(m, handle):
    m.call("query", 0.25)
    if capture := (stream := stream_of(m, handle)).capture:
        capture.refuse()
    require(stream.idle_at_us <= m.now_us, Code.NotReady)


def cudaEventCreateWithFlags(m, out, flags: c_int):
    new_handle(out, SimpleNamespace(gpu=m.call("event", 0), at_us=None, capture=None, has_time=not flags & 2))


def cudaEventCreate(m, out):
    cudaEventCreateWithFlags(m, out, 0)


def cudaEventRecord(m, event, handle):
    m.call("record")
    event, stream = find(event), stream_of(m, handle)
    require(event.gpu is stream.gpu, Code.InvalidResourceHandle)
    event.capture = stream.capture
    if not stream.capture:
        m.queue(stream, "event", lambda: EVENT_US * event.has_time)
        event.at_us = stream.idle_at_us


def _moment_us(m, handle):
    event = find(handle)
    if event.capture:
        event.capture.refuse(Code.CapturedEvent)
    return event.at_us or 0.0 if event.gpu in m.gpus else 0.0


def cudaEventQuery(m, event):
    if find(event).gpu in m.gpus:  # or CuPy has kept it from an earlier test
        m.call("query", 0.25)
        m.forbid_in_capture()
        require(_moment_us(m, event) <= m.now_us, Code.NotReady)


def cudaEventSynchronize(m, event):
    gpu = m.call("synchronize")
    m.forbid_in_capture()
    m.wait_until(gpu, _moment_us(m, event))


def cudaEventElapsedTime(m, out, start, end):
    m.call("elapsed", 0)
    require(all(find(one).has_time and find(one).at_us for one in (start, end)), Code.InvalidResourceHandle)
    require(max(_moment_us(m, start), _moment_us(m, end)) <= m.now_us, Code.NotReady)
    put(out, (_moment_us(m, end) - _moment_us(m, start)) / 1e3, c_float)


def cudaStreamWaitEvent(m, handle, event):
    m.call("wait")
    stream = stream_of(m, handle)
    if capture := find(event).capture:
        stream.capture = capture
    else:
        stream.idle_at_us = max(stream.idle_at_us, _moment_us(m, event))


cudaEventDestroy = _destroy

# Graphs. Their nodes run one after another.


def cudaStreamBeginCapture(m, handle, mode: c_int):
    m.call("capture")
    require(handle > 1, Code.StreamCaptureUnsupported)
    require(not (stream := stream_of(m, handle)).capture, Code.IllegalState)
    stream.capture = Capture(mode)


def cuThreadExchangeStreamCaptureMode(m, mode):
    put(mode, m.exchange_capture_mode(c_int.from_address(mode).value), c_int)


def cudaStreamIsCapturing(m, handle, out):
    capture = stream_of(m, handle).capture
    put(out, 1 + capture.is_spoiled if capture else 0, c_int)


def cudaStreamEndCapture(m, handle, out):
    require(capture := (origin := stream_of(m, handle)).capture, Code.IllegalState)
    for stream in origin.gpu.streams:
        if stream.capture is capture:
            stream.capture = None
    require(not capture.is_spoiled and not m.fail_captures, Code.StreamCaptureInvalidated)
    new_handle(out, capture.nodes)


def cudaGraphInstantiate(m, out, graph):
    new_handle(out, SimpleNamespace(nodes=find(graph), is_uploaded=False))


def cudaGraphUpload(m, graph):
    m.call("graph upload")
    find(graph).is_uploaded = True


def cudaGraphLaunch(m, handle, stream):
    m.call("graph launch")
    graph, stream = find(handle), stream_of(m, stream)
    if not graph.is_uploaded:
        m.queue(stream, "graph upload", lambda: 20.0)
        graph.is_uploaded = True
    for node in graph.nodes:
        m.queue(stream, *node)


cudaGraphInstantiateWithFlags = cudaGraphInstantiate
cudaGraphDestroy = cudaGraphExecDestroy = _destroy

# Kernels


def cuModuleLoadData(m, out, image):
    from support.stub_gpu.kernels import Module

    new_handle(out, Module(image, m.call("load")))


cuModuleUnload = _destroy


def cuModuleGetFunction(m, out, module, name):
    m.call("function")
    new_handle(out, find(module).function(ctypes.string_at(name).decode()))


def cuModuleGetGlobal_v2(m, out, size_out, module, name):
    address, size = find(module).variable(ctypes.string_at(name).decode())
    put(out, address)
    put(size_out, size)


def cuFuncGetAttribute(m, out, attribute: c_int, function):
    put(out, find(function).attributes.get(attribute, 0), c_int)


def cuFuncSetAttribute(m, function, attribute: c_int, value: c_int):
    find(function).set_attribute(attribute, value)


def cuLaunchKernel(
    m, function, gx: c_int, gy: c_int, gz: c_int, bx: c_int, by: c_int, bz: c_int, shared: c_int, stream, parameters
):
    gpu, function, stream = m.call("launch"), find(function), stream_of(m, stream)
    require(function.gpu_index == gpu.index == stream.gpu.index, Code.InvalidResourceHandle)
    launch = function.launch(m, (gx, gy, gz), (bx, by, bz), shared, parameters)
    m.queue(stream, launch.name, launch.run)
