"""One process's view of the stub GPUs: the host's clock, and each GPU's streams, memory, energy and sticky error."""

import bisect
import contextlib
import ctypes
import fcntl
import mmap
import os
import random
import runpy
import sys
import threading
import time
from collections import Counter, defaultdict
from enum import IntEnum
from pathlib import Path

from support.stub_gpu import Settings, name_of

EVENT_US = 2.0  # on the device
COPY_US = 2.0
LATENCY_US = 4.0  # from queueing to starting, on an idle stream
CYCLES_PER_US = 1980
L2_BYTES = 1 << 16
IDLE_W, BUSY_W = 70.0, 600.0
GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # modes of capture

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_FIXED, _UNRESERVED = 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000
_FENCE = 1 << 20  # of unmapped bytes on both sides of an allocation
_POISONED = 16 << 20  # bytes at the start of new memory. The rest stays untouched, and so costs nothing


class Code(IntEnum):
    """The runtime's names. The driver has the same numbers."""

    InvalidValue = 1
    MemoryAllocation = 2
    InitializationError = 3
    DevicesUnavailable = 46
    NoDevice = 100
    InvalidDevice = 101
    InvalidKernelImage = 200
    NoKernelImageForDevice = 209
    InvalidResourceHandle = 400
    IllegalState = 401
    SymbolNotFound = 500
    NotReady = 600
    IllegalAddress = 700
    LaunchOutOfResources = 701
    Assert = 710
    MisalignedAddress = 716
    LaunchFailure = 719
    NotSupported = 801
    StreamCaptureUnsupported = 900
    StreamCaptureInvalidated = 901
    StreamCaptureImplicit = 906
    CapturedEvent = 907
    Unknown = 999


class CudaError(Exception):
    """Raised by a call, it is the call's result. Raised by queued work, it is the GPU's sticky error."""

    def __init__(self, code):
        self.code = code


def require(condition, code=Code.InvalidValue):
    if not condition:
        raise CudaError(code)


class Capture:
    def __init__(self, mode):
        self.mode, self.thread, self.nodes, self.is_spoiled = mode, threading.get_ident(), [], False

    def refuse(self, code=Code.StreamCaptureUnsupported):
        self.is_spoiled = True
        raise CudaError(code)


class Stream:
    def __init__(self, gpu, is_blocking=True):
        self.gpu, self.is_blocking, self.idle_at_us, self.capture = gpu, is_blocking, 0.0, None
        gpu.streams.append(self)


class Gpu:
    def __init__(self, index, arch, settings):
        self.index, self.arch, self.name = index, arch, name_of(arch)
        self.uuid, self.bus_id = (
            f"GPU-{0x57AB0000 + index:08x}-0000-4000-8000-{index:012x}",
            f"0000:{0x3B + index:02X}:00.0",
        )
        self.total_bytes = self.free_bytes = settings.memory_mb << 20
        self.shared_bytes = 1024 * {"sm_70": 96, "sm_75": 64, "sm_80": 163, "sm_90": 227, "sm_100": 227}.get(arch, 99)
        self.streams = []
        self.default_stream, self.thread_stream = Stream(self), Stream(self)
        self.has_context, self.lock = False, None
        self.fault, self.fault_at_us = None, 0.0
        self._moments_us, self._spent_uj = [0.0], [0.0]  # above idle

    def draw(self, watts, start_us, duration_us):
        """Work that overlaps other work is booked after it."""
        start_us = max(start_us, self._moments_us[-1])
        self._moments_us += [start_us, start_us + duration_us]
        self._spent_uj += [self._spent_uj[-1], self._spent_uj[-1] + (watts - IDLE_W) * duration_us]

    def energy_uj(self, at_us):
        after = bisect.bisect(self._moments_us, at_us)
        spent_uj = self._spent_uj[max(after - 1, 0)]
        if 0 < after < len(self._moments_us):
            start_us, end_us = self._moments_us[after - 1 : after + 1]
            spent_uj += (self._spent_uj[after] - spent_uj) * (at_us - start_us) / (end_us - start_us)
        return IDLE_W * at_us + spent_uj


class Memory:
    """Every allocation of the process. An address is never used twice, so a kernel that uses freed memory faults."""

    def __init__(self):
        self._starts, self._blocks = [], {}

    def allocate(self, size, gpu):
        """Pinned host memory has no GPU."""
        if gpu:
            require(size <= gpu.free_bytes, Code.MemoryAllocation)
            gpu.free_bytes -= size
        start = _libc.mmap(None, size + 2 * _FENCE, 0, _UNRESERVED, -1, 0) + _FENCE
        _libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, _UNRESERVED | _FIXED, -1, 0)
        ctypes.memset(start, 0xCD, min(size, _POISONED))
        self.add(start, size, gpu)
        return start

    def add(self, start, size, gpu):
        if start not in self._blocks:
            bisect.insort(self._starts, start)
        self._blocks[start] = size, gpu

    def remove(self, start):
        require(start in self._blocks)
        del self._starts[bisect.bisect_left(self._starts, start)]
        return self._blocks.pop(start)

    def free(self, start):
        size, gpu = self.remove(start)
        _libc.mmap(start, size, 0, _UNRESERVED | _FIXED, -1, 0)
        if gpu:
            gpu.free_bytes += size

    def find(self, address):
        """How many bytes follow in its allocation, and their GPU. None for ordinary host memory."""
        if at := bisect.bisect(self._starts, address):
            start = self._starts[at - 1]
            size, gpu = self._blocks[start]
            if address < start + size:
                return start + size - address, gpu
        return None


memory = Memory()


class Machine:
    """What a test may read or set is in the second half of `__init__`."""

    def __init__(self, settings, folder):
        self.settings, self.folder = settings, Path(folder)
        archs = settings.archs.split(",")
        self.gpus = [Gpu(n, archs[min(n, len(archs) - 1)], settings) for n in range(settings.gpus)]
        self.on_context = None
        self._visible, self._pid, self._local = None, None, threading.local()
        self._random = random.Random(settings.seed)
        self._now_us, self._left_at = 0.0, None

        self.host_us_per_call = 3.0
        self.stalls_us = defaultdict(list)  # by kind of call: what is added to the next ones
        self.calls = Counter()  # by kind: launch, record, synchronize, malloc, free, load, capture, graph launch, get
        self.log = []  # the names of kernels, copies and events, in the order that they were started
        self.fail_captures = False
        self.copy_us = COPY_US
        self.watts = BUSY_W  # of the work that is running, which may set it
        self.energy_period_us = 100_000.0
        self.energy_counter, self.has_power = "moving", True  # or "stuck", or "missing"
        self.throttle_bits = 0
        self.taught = runpy.run_path(settings.taught) if settings.taught else {}

    def teach(self, **kernels):
        """Functions to run for the kernels of these names. Each gets a `kernels.Launch`, and gives microseconds."""
        self.taught.update(kernels)

    # The host's clock

    @property
    def now_us(self):
        return self._now_us + (1e6 * (time.perf_counter() - self._left_at) if self._left_at else 0)

    @now_us.setter
    def now_us(self, value):
        self._now_us, self._left_at = value, self._left_at and time.perf_counter()

    @contextlib.contextmanager
    def inside(self):
        """The stub's own real time never counts."""
        self._now_us, self._left_at = self.now_us, None
        try:
            yield
        finally:
            self._left_at = time.perf_counter() if self.settings.real_host else None

    # GPUs and contexts

    @property
    def is_initialised(self):
        return self._visible is not None

    def initialise(self):
        """Gives the visible GPUs. As with the real driver, they are fixed from now on, and a forked child has none."""
        if self._visible is None:
            self._visible, self._pid = self._choose(os.environ.get("CUDA_VISIBLE_DEVICES")), os.getpid()
            if self.gpus:
                (self.folder / f"cuInit.{self._pid}").touch()
        require(self._visible, Code.NoDevice)
        require(self._pid == os.getpid(), Code.InitializationError)
        return self._visible

    def _choose(self, text):
        if text is None:
            return self.gpus
        chosen = []
        for word in map(str.strip, text.split(",")):
            named = [gpu for gpu in self.gpus if word == str(gpu.index) or (word[4:] and gpu.uuid.startswith(word))]
            if len(named) != 1:
                break
            chosen += named
        return chosen if len(set(chosen)) == len(chosen) else []

    def visible(self, ordinal):
        gpus = self.initialise()
        require(ordinal < len(gpus), Code.InvalidDevice)
        return gpus[ordinal]

    @property
    def ordinal(self):
        return getattr(self._local, "ordinal", 0)

    @ordinal.setter
    def ordinal(self, ordinal):
        self._local.ordinal = ordinal

    @property
    def current(self):
        return self.visible(self.ordinal)

    def open_context(self, gpu):
        if gpu.has_context:
            return
        if self.settings.exclusive:
            gpu.lock = gpu.lock or open(self.folder / f"lock-{gpu.index}", "w")  # noqa: SIM115
            try:
                fcntl.lockf(gpu.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise CudaError(Code.DevicesUnavailable) from None
            if any(self.folder.glob(f"context-{gpu.index}.*")):
                self._require_gone(gpu)
        (self.folder / f"context-{gpu.index}.{os.getpid()}").touch()
        gpu.has_context = True
        if self.on_context:
            self.on_context()

    def _require_gone(self, gpu):
        """An ended process's context lingers from when it is first noticed."""
        noticed = self.folder / f"noticed-{gpu.index}"
        noticed.exists() or noticed.touch()
        if time.time() - noticed.stat().st_mtime < self.settings.linger_s:
            fcntl.lockf(gpu.lock, fcntl.LOCK_UN)
            raise CudaError(Code.DevicesUnavailable)
        noticed.unlink()

    def processes(self, gpu):
        """The ids of the living processes that have a context on it."""
        pids = (int(path.suffix[1:]) for path in self.folder.glob(f"context-{gpu.index}.*"))
        return sorted(pid for pid in pids if os.path.exists(f"/proc/{pid}/exe"))

    def call(self, kind, share=1.0):
        """Starts each call that needs a context, and gives the current GPU."""
        gpu, settings = self.current, self.settings
        self.open_context(gpu)
        self.calls[kind] += 1
        self._now_us += share * self.host_us_per_call + (self.stalls_us[kind].pop(0) if self.stalls_us[kind] else 0)
        if settings.jitter_us or settings.stall_us:
            self._now_us += settings.jitter_us * self._random.expovariate(1)
            self._now_us += settings.stall_us * (self._random.random() < settings.stall_share)
        self._require_sound(gpu)
        return gpu

    def fault(self, code=Code.IllegalAddress):
        """Gives the current GPU a sticky error."""
        self.current.fault, self.current.fault_at_us = code, self.now_us

    def _require_sound(self, gpu):
        require(not gpu.fault or self._now_us < gpu.fault_at_us, gpu.fault)

    # Streams

    def stream(self, of_cupy=None):
        """The stub's side of one of CuPy's streams, or of its current one."""
        from support.stub_gpu.cuda_api import stream_of

        return stream_of(self, (of_cupy or sys.modules["cupy"].cuda.get_current_stream()).ptr)

    def exchange_capture_mode(self, mode):
        previous, self._local.mode = getattr(self._local, "mode", GLOBAL), mode
        return previous

    def forbid_in_capture(self):
        """For calls such as cudaMalloc, which only a relaxed capture, or a relaxed thread, allows."""
        mode = getattr(self._local, "mode", GLOBAL)
        for capture in (stream.capture for gpu in self.gpus for stream in gpu.streams if stream.capture):
            is_own = capture.thread == threading.get_ident()
            if RELAXED not in (mode, capture.mode) and (is_own or mode == capture.mode == GLOBAL):
                capture.refuse()

    def wait_for(self, streams):
        for stream in streams:
            if stream.capture:
                stream.capture.refuse()
        self.wait_until(streams[0].gpu, max(stream.idle_at_us for stream in streams))

    def wait_until(self, gpu, moment_us):
        self._now_us = max(self._now_us, moment_us)
        self._require_sound(gpu)

    def ordered_with(self, stream):
        """The streams whose earlier work comes before this one's next."""
        gpu = stream.gpu
        if stream is gpu.default_stream:
            return [other for other in gpu.streams if other.is_blocking]
        return [stream, gpu.default_stream] if stream.is_blocking else [stream]

    def queue(self, stream, name, work):
        """`work` does what was asked, and gives its microseconds."""
        if stream.capture:
            require(not stream.capture.is_spoiled, Code.StreamCaptureInvalidated)
            return stream.capture.nodes.append((name, work))
        gpu, earlier = stream.gpu, self.ordered_with(stream)
        for other in earlier:
            if other.capture:
                other.capture.refuse(Code.StreamCaptureImplicit)
        start_us = max(self._now_us + LATENCY_US, *[other.idle_at_us for other in earlier])
        self.log.append(name)
        self.watts = IDLE_W if name in ("event", "gate") else BUSY_W
        try:
            duration_us = 0.0 if gpu.fault else float(work())
        except CudaError as error:
            print(f"stub GPU: {name}: {error.code.name} {error.__cause__ or ''}", file=sys.stderr)
            gpu.fault, gpu.fault_at_us, duration_us = error.code, start_us, 0.0
        gpu.draw(self.watts, start_us, duration_us)
        stream.idle_at_us = start_us + duration_us


NO_MACHINE = Machine(Settings(gpus=0), "")
