"""The simulated GPU: its clock, memory, kernels and sticky error."""

import functools
from collections import Counter
from dataclasses import dataclass

from support import host_builds
from warptune.tasks.backends.cuda_context import HELPERS
from warptune.tasks.compilers import nvrtc

EVENT_US = 2.0  # on the device
LATENCY_US = 4.0  # from queueing to starting, on an idle stream
CYCLES_PER_US = 1980
MAX_SHARED = 227 * 1024
L2_BYTES = 1 << 16


class CudaError(RuntimeError):
    pass


@dataclass
class Code:
    """`run(grid, block, arguments)` acts on NumPy views, and returns its microseconds."""

    run: object
    dynamic_shared: int = 48 * 1024


@functools.cache
def _compare():
    return host_builds.build_cuda(HELPERS.read_text(), "compare")


class Gpu:
    def __init__(self):
        self.now_us = 0.0  # the host's clock
        self.host_us_per_call = 3.0
        self.free_bytes = 64 << 20
        self.pooled_bytes = 0
        self.streams = []
        self.current_stream = None
        self.ordinal, self.capabilities = 0, ["90", "90", "80"]  # further GPUs only check what is meant for which
        self.ordinals = {}  # of arrays that are not on the first, by address
        self.cubins = {}
        self.constants = {}  # each __constant__ variable's bytes
        self.log = []  # the names of kernels, copies and events, in the order that they were queued
        self.calls = Counter()
        self.fail_captures = False
        self.fault = None  # a kernel's, which no call sees until one waits
        self._noticed = False

    def teach(self, binary, **kernels):
        """Says what the entries of a compiled `binary` do."""
        symbols, cubin = nvrtc.unpack(binary)
        self.cubins[cubin] = {symbols[entry]: (entry, run) for entry, run in kernels.items()}

    def teach_helpers(self, binary):
        def compare(grid, block, arguments):
            _compare()(grid, block, arguments)
            return 5.0

        def evict(grid, block, arguments):
            zeros, count = arguments
            assert 16 * count == zeros.size > L2_BYTES and not zeros.any()
            return 70.0

        self.teach(binary, gate=lambda grid, block, a: a[0] / CYCLES_PER_US, compare=compare, evict=evict)

    def call(self, name):
        """Starts every call of the API."""
        self.calls[name] += 1
        self.now_us += self.host_us_per_call
        if self._noticed:
            raise CudaError(self.fault)

    def wait_for(self, streams):
        self.call("synchronize")
        if any(stream.captured is not None for stream in streams):
            raise CudaError("cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing")
        self.now_us = max([self.now_us, *(stream.idle_at_us for stream in streams)])
        if self.fault:
            self._noticed = True
            raise CudaError(self.fault)

    def execute(self, stream, name, work):
        self.log.append(name)
        duration_us = 0 if self.fault else work()
        stream.idle_at_us = max(stream.idle_at_us, self.now_us + LATENCY_US) + duration_us
