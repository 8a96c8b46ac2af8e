"""What the CUDA back end promises. Each test runs on a real GPU, and on the stub, which keeps it working."""

import bisect
import functools
import statistics
import sys
import time

import ml_dtypes
import numpy as np
import pytest

from support.gpus import compile_cuda
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.platforms.cuda.compiler import elf, nvrtc
from warptune.tasks.platforms.cuda.compiler.resources import COMPILER, launch_refusal
from warptune.tasks.runner.backend import Comparison, LaunchError
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.spec.tolerance import mismatched

SOURCE = """
__global__ void spin(int* calls, long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
  *calls += 1;
}
extern "C" __global__ void twice(int* calls, long long last) {
  extern __shared__ volatile int room[];
  room[last] = 2;
  *calls *= room[last];
}
__global__ void __launch_bounds__(96) bounded(int* calls, long long last) {
  __shared__ volatile int fixed[250];
  fixed[last] = 1;
  *calls = fixed[0];
}
__global__ void many_registers(volatile int* calls, long long) {
  int held[80];
  #pragma unroll
  for (int i = 0; i < 80; i++) held[i] = *calls;
  #pragma unroll
  for (int i = 0; i < 80; i++) *calls = held[79 - i];
}
"""
ENTRIES = ("spin", "twice", "bounded", "many_registers")
ONE = Launch(1, 1, entry="spin")
SHORT, LONG = 20_000, 2_000_000  # cycles: about 10 us and 1 ms


@functools.cache
def binary_for(arch):
    return compile_cuda(SOURCE, ENTRIES, arch)


class Rig:
    def __init__(self):
        self.backend = CudaBackend()
        self.cuda = sys.modules["cupy"].cuda
        self.module = self.backend.load(binary_for(self.backend.device.arch))
        self.counter = self.upload(np.zeros(1, np.int32))

    def upload(self, array):
        return self.backend.upload(array.view(np.uint8), writable=True).view(array.dtype)

    def calls(self):
        return self.backend.download(self.counter)[0]

    def compiled(self, number, launches=(ONE,)):
        return self.backend.bind(self.module, "spin", launches, {"calls": self.counter, "number": np.int64(number)})

    def spinner(self, cycles, stream=None):
        """What a Python solver would call."""
        function = self.module.function("spin")
        return lambda: function((1,), (1,), (self.counter, np.int64(cycles)), 0, stream)

    def sleep(self, duration_us):
        time.sleep(duration_us / 1e6)


@pytest.fixture
def rig(any_gpu):
    return Rig()


def time_of(kernel, repeats=1, before=None):
    kernel.run()
    samples = kernel.sample(repeats, 5, before)
    assert len(samples) == 5
    return statistics.median(samples)


def test_bytes_go_up_across_and_down(rig):
    data = np.random.default_rng(0).integers(0, 256, 1001, np.uint8)
    source, target = rig.upload(data), rig.upload(np.zeros_like(data))
    rig.backend.copy(target[1:], source[:-1])
    assert source.data.ptr % 256 == 0
    assert rig.backend.download(target).tolist() == [0, *data[:-1]]
    assert rig.backend.download(rig.upload(data[:0])).size == 0


def test_freed_memory_comes_back_and_too_much_is_a_memory_error(rig):
    allocate, most = rig.backend._context.allocate, rig.backend.capacity_bytes
    for _ in range(3):
        held = allocate(most)
        with pytest.raises(MemoryError), rig.backend._context.errors():
            allocate(most)
        del held
    assert rig.cuda.Device(0).mem_info[0] > most


@pytest.mark.parametrize("length", [1, 15, 16, 17, 4099, 70_001])
def test_one_wrong_byte_is_found_wherever_it_is(rig, length):
    data = np.random.default_rng(length).integers(0, 256, length, np.uint8)
    comparisons, wrong = [], []
    for got_offset, expected_offset in [(0, 0), (3, 3), (1, 8)]:
        for place in (None, 0, length // 2, length - 1):
            got = data.copy()
            if place is not None:
                got[place] ^= 0x80
                wrong.append(len(comparisons))
            # What lies around the two arrays differs, so that reading too far shows.
            one = rig.upload(np.pad(got, (got_offset, 32), constant_values=1))[got_offset:-32]
            other = rig.upload(np.pad(data, (expected_offset, 32), constant_values=2))[expected_offset:-32]
            comparisons.append(Comparison(one, other))
    assert rig.backend.comparer(comparisons)() == wrong


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(("rtol", "atol"), [(0, 0), (0.01, 0), (0, 0.02), (2.0, 1e-7)])
def test_floats_are_judged_as_on_the_host(rig, dtype, rtol, atol):
    limits = ml_dtypes.finfo(dtype)
    values = [0, -0.0, 1, -1, 1.005, 1.015, limits.smallest_subnormal, limits.tiny, limits.max, np.inf, -np.inf, np.nan]
    got, expected = (np.array(grid, dtype).ravel() for grid in np.meshgrid(values, values))
    rows = np.ones((2, got.size, 11), dtype)  # an odd length, so that every alignment comes up
    rows[:, np.arange(got.size), np.arange(got.size) % 11] = got, expected
    ones, others = (rig.upload(side.ravel()).reshape(side.shape) for side in rows)
    comparer = rig.backend.comparer([Comparison(ones[n], others[n], rtol, atol) for n in range(got.size)])
    assert comparer() == np.flatnonzero(mismatched(got, expected, rtol, atol)).tolist()


def test_comparer_sees_queued_work_and_forgets_old_failures(rig):
    zeros, ones, live = (rig.upload(np.full(100, value, np.uint8)) for value in (0, 1, 1))
    comparer = rig.backend.comparer([Comparison(live[:0], zeros[:0]), Comparison(live, zeros)])
    for source, failed in [(ones, [1]), (zeros, []), (ones, [1])]:
        rig.backend.copy(live, source)
        assert comparer() == failed
    assert rig.backend.comparer([])() == []


def test_run_starts_each_launch_once_and_in_order(rig):
    assert rig.compiled(0, [ONE, ONE, Launch(1, 1, 4, "twice"), ONE]).run() > 0
    assert rig.calls() == 5


def test_shared_memory_may_pass_48_kb_and_a_smaller_binding_does_not_take_it_away(rig):
    large = rig.compiled(15_000, [ONE, Launch(1, 1, 60_004, "twice")])
    rig.compiled(0, [Launch(1, 1, 50_000, "twice")])
    large.run()
    assert rig.calls() == 2


@pytest.mark.parametrize(
    "launch",
    [
        Launch(1, 2048),
        Launch((1, 70_000), 1),
        Launch(0, 1),
        Launch(2**32 + 1, 1),
        Launch(1, 1, 1 << 20),
        Launch(1, 1, -1),
        Launch(1, 1, entry="absent"),
    ],
    ids=repr,
)
def test_refused_launch_leaves_the_gpu_usable(rig, launch):
    for attempt in (lambda kernel: kernel.run(), lambda kernel: kernel.sample(8, 1, None)):
        with pytest.raises(LaunchError):
            attempt(rig.compiled(0, [launch]))
    assert rig.calls() == 0
    assert time_of(rig.compiled(SHORT), 8) > 0


@pytest.mark.parametrize(
    ("entry", "size"), [("twice", "shared"), ("bounded", "shared"), ("bounded", "block"), ("many_registers", "block")]
)
def test_the_compile_time_check_draws_each_limit_where_the_driver_does(rig, entry, size):
    if COMPILER.has_unknown_limits(device := rig.backend.device):
        pytest.skip(f"launches are not checked for {device.arch}")
    symbols, cubin = nvrtc.unpack(binary_for(device.arch))
    kernels = {entry: elf.kernels(cubin, device.capability)[symbols[entry]]}

    def launches(amount):
        return [Launch(**{"grid": 1, "block": 1, "shared": 4, "entry": entry, size: amount})]

    refused = bisect.bisect(range(1 << 20), False, 4, key=lambda n: bool(launch_refusal(device, kernels, launches(n))))
    rig.compiled(0, launches(refused - 1)).run()
    with pytest.raises(LaunchError):
        rig.compiled(0, launches(refused)).run()


@pytest.mark.parametrize("binary", [b"", b"{}\nnot a cubin"])
def test_damaged_binary_is_a_launch_error(rig, binary):
    with pytest.raises(LaunchError):
        rig.backend.load(binary)


def test_graphs_and_plain_launches_agree(rig):
    single = time_of(rig.compiled(LONG // 10))
    assert time_of(rig.compiled(LONG // 10), 8) == pytest.approx(single, rel=0.1)
    assert time_of(rig.compiled(LONG)) == pytest.approx(10 * single, rel=0.15)


@pytest.mark.parametrize("python", [False, True])
@pytest.mark.parametrize("repeats", [1, 4])
def test_before_is_untimed_and_no_call_comes_between_it_and_a_sample(rig, python, repeats):
    kernel = rig.backend.bind_python(rig.spinner(SHORT)) if python else rig.compiled(SHORT)
    zero = rig.upload(np.zeros(4, np.uint8))

    def before():
        rig.spinner(LONG)()
        rig.backend.flush_caches()
        rig.backend.copy(rig.counter.view(np.uint8), zero)

    assert time_of(kernel, repeats, before) < 100
    assert rig.calls() == repeats


@pytest.mark.parametrize(("cycles", "repeats"), [(SHORT, 8), (LONG, 1), (10 * LONG, 1)])
def test_python_solver_takes_as_long_as_the_kernel_that_it_starts(rig, cycles, repeats):
    compiled = time_of(rig.compiled(cycles), repeats)
    assert time_of(rig.backend.bind_python(rig.spinner(cycles)), repeats) == pytest.approx(compiled, rel=0.25)


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("trick", ["host", "host only", "other stream", "both streams", "wait"])
def test_python_solver_cannot_hide_its_work(rig, trick, repeats):
    true_us = time_of(rig.compiled(LONG // 2))
    aside = rig.spinner(LONG // 2, rig.cuda.Stream(non_blocking=True))
    steps = {
        "host": [lambda: rig.sleep(true_us), rig.spinner(SHORT)],
        "host only": [lambda: rig.sleep(true_us)],
        "other stream": [aside],
        "both streams": [rig.spinner(SHORT), aside],
        "wait": [aside, rig.cuda.runtime.deviceSynchronize],
    }[trick]
    assert 0.9 * true_us < time_of(rig.backend.bind_python(lambda: [step() for step in steps]), repeats) < 2 * true_us


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError("x"), LaunchError), (SystemExit(0), LaunchError), (MemoryError(), MemoryError)]
)
def test_python_solver_that_raises(rig, raised, seen):
    def call():
        raise raised

    with pytest.raises(seen):
        rig.backend.bind_python(call).run()


def test_telemetry_is_plausible_or_absent(rig):
    telemetry = rig.backend.telemetry()
    assert telemetry.clock_mhz is None or 50 < telemetry.clock_mhz < 5000
    assert telemetry.temperature_c is None or 0 < telemetry.temperature_c < 120
