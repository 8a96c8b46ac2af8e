"""The CUDA back end on a stub GPU: what only a simulation can stage. tests/gpu has the contract."""

import functools
import itertools
import sys

import numpy as np
import pytest

from support import stub_gpu
from support.gpus import compile_cuda
from support.stub_gpu.machine import EVENT_US, Code
from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.cuda import backend as cuda
from warptune.tasks.platforms.cuda.context import compile_helpers
from warptune.tasks.runner.device.backend import Comparison, CorruptedError
from warptune.tasks.spec.solvers import Launch

# CuPy's destructor raises for a stream that could not be created.
HALF_MADE_STREAM = pytest.mark.filterwarnings("ignore:Exception ignored.*Stream.__del__")


@pytest.fixture
def gpu(monkeypatch):
    return stub_gpu.install(monkeypatch)


@pytest.fixture
def backend(gpu):
    return cuda.CudaBackend()


@functools.cache
def binary():
    return compile_cuda("__global__ void k() {}", ("k",), "sm_90")


def module_of(gpu, backend, run):
    gpu.teach(k=lambda launch: run())
    return backend.load(binary())


def kernel_of(gpu, backend, run):
    return backend.bind(module_of(gpu, backend, run), "k", [Launch(1, 1)], {})


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
def test_helpers_compile(arch):
    assert b"\x7fELF" in compile_helpers(arch)


@pytest.mark.parametrize("host_us", [3, 40, 900])
@pytest.mark.parametrize("repeats", [1, 10])
@pytest.mark.parametrize("before", [None, lambda: None])
def test_time_does_not_depend_on_how_busy_the_host_is(gpu, backend, host_us, repeats, before):
    kernel = kernel_of(gpu, backend, lambda: 1.5)
    gpu.host_us_per_call = host_us
    assert kernel.sample(repeats, 4, before) == pytest.approx([1.5 + EVENT_US / repeats] * 4)


def test_repeats_are_captured_once_and_need_one_gate(gpu, backend):
    kernel = kernel_of(gpu, backend, lambda: 1.5)
    for _ in range(2):
        kernel.sample(10, 3, None)
    assert (gpu.calls["capture"], gpu.log.count("gate"), gpu.log.count("k")) == (1, 2, 2 * 10 * (3 + 1))


def test_long_kernel_runs_once_per_sample_even_if_the_gate_opens_early(gpu, backend):
    kernel = kernel_of(gpu, backend, lambda: 1e6)
    gpu.host_us_per_call = 200
    kernel.run()
    assert kernel.sample(1, 2, None) == pytest.approx([1e6] * 2, rel=0.001)
    assert gpu.log.count("k") == 3


def test_failed_capture_falls_back_on_plain_launches(gpu, backend):
    gpu.fail_captures = True
    assert kernel_of(gpu, backend, lambda: 1.5).sample(10, 2, None) == pytest.approx([1.7] * 2)


def test_python_solver_shorter_than_its_launch_is_timed_like_a_compiled_one(gpu, backend):
    function = module_of(gpu, backend, lambda: 1.5).function("k")

    def call():
        gpu.now_us += 15
        function((1,), (1,), ())

    assert backend.bind_python(call).sample(10, 3, None) == pytest.approx([1.7] * 3)


def test_short_work_on_another_stream_gets_no_allowance(gpu, backend):
    function, aside = (
        module_of(gpu, backend, lambda: 2.0).function("k"),
        sys.modules["cupy"].cuda.Stream(non_blocking=True),
    )
    assert min(backend.bind_python(lambda: function((1,), (1,), (), 0, aside)).sample(10, 3, None)) >= 2.0


def test_work_shared_with_another_stream_gets_no_allowance(gpu, backend):
    durations, aside = itertools.cycle([2.0, 40.0]), sys.modules["cupy"].cuda.Stream(non_blocking=True)
    function = module_of(gpu, backend, durations.__next__).function("k")
    kernel = backend.bind_python(lambda: [function((1,), (1,), (), 0, stream) for stream in (None, aside)])
    assert min(kernel.sample(3, 3, None)) >= 40.0


def test_python_solver_cannot_leave_another_stream_current(gpu, backend):
    ours = gpu.stream()
    backend.bind_python(sys.modules["cupy"].cuda.Stream(non_blocking=True).use).run()
    assert gpu.stream() is ours


@HALF_MADE_STREAM
def test_sticky_error_is_corruption_in_every_later_call(gpu, backend):
    array = backend.upload(np.zeros(8, np.uint8), True)
    comparer = backend.comparer([Comparison(array, array)])
    kernel = kernel_of(gpu, backend, lambda: gpu.fault() or 1)
    for call in [
        kernel.run,
        lambda: kernel.sample(4, 1, None),
        comparer,
        backend.flush_caches,
        lambda: backend.copy(array, array),
        lambda: backend.download(array),
        lambda: backend.upload(np.zeros(8, np.uint8), True),
        lambda: backend.load(binary()),
    ]:
        with pytest.raises(CorruptedError, match="illegal memory access"):
            call()


def test_python_solver_that_faults_and_then_raises_has_corrupted_the_gpu(gpu, backend):
    def call():
        gpu.fault()
        raise ValueError("something else")

    with pytest.raises(CorruptedError, match="illegal memory access"):
        backend.bind_python(call).run()


def test_upload_takes_back_what_cupys_pool_holds(gpu, backend):
    gpu.current.free_bytes = 1024
    sys.modules["cupy"].empty(1000, np.uint8)
    assert gpu.current.free_bytes == 0
    assert backend.upload(np.zeros(1000, np.uint8), True).size == 1000
    with pytest.raises(MemoryError, match="GPU is out of memory"):
        backend.upload(np.zeros(1025, np.uint8), True)


def test_comparing_is_one_launch_and_one_read(gpu, backend):
    array = backend.upload(np.zeros(1 << 20, np.uint8), True)
    comparer = backend.comparer([Comparison(array, array), Comparison(array.view("f2"), array.view("f2"))])
    gpu.log.clear()
    assert (comparer(), gpu.log, gpu.calls["get"]) == ([], ["compare", "get"], 1)


def test_comparing_reaches_the_end_of_an_array_larger_than_the_grid(backend):
    data = np.zeros(3 << 20, np.uint8)
    expected = backend.upload(data, False)
    data[-20] = 1
    assert backend.comparer([Comparison(backend.upload(data, True), expected)])() == [0]


def test_arrays_that_do_not_match_are_refused(backend):
    array = backend.upload(np.zeros(64, np.uint8), True)
    for got, expected in [(array, array[1:]), (array[::2], array[::2]), (array.view("i4"), array.view("i4"))]:
        with pytest.raises(ValueError, match="cannot compare"):
            backend.comparer([Comparison(got, expected)])
    with pytest.raises(ValueError, match="cannot copy"):
        backend.copy(array[1:], array)


def test_slot_is_the_first_visible_device(monkeypatch):
    stub_gpu.install(monkeypatch, gpus=6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert cuda.CudaBackend().slot == "GPU 5"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": 0}, "no NVIDIA driver or GPU.*nvidia-smi"),
        ({"driver": 12_040}, "supports CUDA 12.4.*580"),
        ({"archs": "sm_70"}, r"cannot compile for the Stub sm_70 \(sm_70\)"),
    ],
)
def test_unusable_machine_is_told_why(monkeypatch, settings, message):
    stub_gpu.install(monkeypatch, **settings)
    with pytest.raises(SetupError, match=message):
        cuda.require_cuda()


def test_gpu_without_the_extra_is_told_so(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(SetupError, match=r"has a GPU \(Stub GPU\).*warptune\[cuda\]"):
        cuda.require_cuda()


@HALF_MADE_STREAM
def test_gpu_that_gives_no_context_is_a_setup_error(gpu):
    gpu.fault(Code.DevicesUnavailable)
    with pytest.raises(SetupError, match="busy or unavailable"):
        cuda.CudaBackend()
