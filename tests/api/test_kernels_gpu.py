"""Callable kernels and dispatch on stub GPUs, and on a real one."""

import sys

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.gpus import NEEDS_GPU, to_device
from support.stub_gpu.torch import install_torch
from warptune.kernels import bind
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices

SOURCE = """extern "C" __global__ void scale(float* out, const float* x, float by, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = by * x[i];
}"""
X = np.arange(8, dtype=np.float32)


def copy(g, c, out, x, by, n):
    out[...] = x


@pytest.fixture
def scale(tmp_path):
    (tmp_path / "scale.cu").write_text(SOURCE)
    launch = wt.Launch(1, 32, shared=60_000)  # more than a kernel gets unasked
    return wt.Operation(
        name="scale",
        fields={"n": int},
        arguments=lambda g, rng: {
            "out": wt.Out(g.n, np.float32),
            "x": rng.random(g.n, np.float32),
            "by": np.float32(1),
            "n": np.int32(g.n),
        },
        reference=lambda g, a: {"out": a["x"]},
        solvers=[
            wt.Cuda(name="cuda", source=tmp_path / "scale.cu", entry="scale", launch=lambda g, c: launch),
            wt.Python(name="copy", call=copy),
        ],
    )


@pytest.fixture
def gpu(monkeypatch):
    gpu = stub_gpu.install(monkeypatch, gpus=3, archs="sm_90,sm_90,sm_80")
    import cupy

    cupy.cuda.Stream().use()
    return gpu


@pytest.fixture
def kernel(gpu, scale):
    gpu.teach(scale=lambda launch: launch.emulate() and 1000.0)
    return bind(scale, "cuda", {}, {"n": 8}, stub_gpu.device())


def test_kernel_is_loaded_once_and_never_waited_for(gpu, kernel):
    out, x = to_device(0 * X), to_device(X)
    for by in (2, 3):
        kernel(out, x, by, 8)
    assert (gpu.calls["load"], gpu.calls["synchronize"]) == (1, 0)
    assert gpu.stream().idle_at_us > 2000
    assert out.get().tolist() == (3 * X).tolist()


def test_tensors_run_on_torchs_stream(gpu, kernel, monkeypatch):
    torch, own = install_torch(monkeypatch), gpu.stream()
    out, x = torch.Tensor(to_device(0 * X)), torch.Tensor(to_device(X), requires_grad=True)
    kernel(out, x, 2, 8)
    assert own.idle_at_us < 1000 < gpu.stream(torch.stream).idle_at_us
    assert gpu.stream() is own
    assert out.array.get(torch.stream).tolist() == (2 * X).tolist()


def test_python_solver_gets_cupy_arrays(gpu, scale, monkeypatch):
    tensor = install_torch(monkeypatch).Tensor
    bind(scale, "copy", {}, {"n": 8}, stub_gpu.device())(out := tensor(to_device(0 * X)), tensor(to_device(X)), 1, 8)
    assert out.array.get().tolist() == X.tolist()


def test_kernel_follows_its_arrays_to_another_gpu(gpu, kernel):
    def on(ordinal):
        with sys.modules["cupy"].cuda.Device(ordinal):
            return to_device(0 * X), to_device(X)

    first, second, older = map(on, range(3))
    kernel(*first, 1, 8)
    with pytest.raises(wt.WarptuneError, match="out is on GPU 0 and x is on GPU 1"):
        kernel(first[0], second[1], 2, 8)
    kernel(*second, 2, 8)
    assert (gpu.calls["load"], gpu.ordinal, second[0].get()[1]) == (2, 0, 2)
    with pytest.raises(wt.WarptuneError, match="GPU 2, an sm_80, and the kernel is for sm_90"):
        kernel(*older, 2, 8)


def test_bad_arrays_never_reach_the_gpu(gpu, kernel):
    long = to_device(np.zeros(16, np.float32))
    bad = {"not a numpy.ndarray on the CPU": X, "shape": long, "contiguous": long[::2], "16 bytes": long[1:9]}
    for message, x in (bad | {"float32, not int32": long[:8].view(np.int32)}).items():
        with pytest.raises(wt.WarptuneError, match=f": x must .*{message}"):
            kernel(long[:8], x, 1, 8)
    assert gpu.calls["launch"] == 0


def queueing(gpu, stream, **options):
    """The implementation that is quick to queue is slow to run."""
    run = wt.perf_dispatch(geometry=lambda x: 0, name="run", clock=lambda: gpu.now_us / 1e6, **options)(lambda x: None)

    def register(name, host_us, device_us):
        @run.register(name=name)
        def implementation(x):
            gpu.now_us += host_us
            if not stream.is_capturing():
                gpu.queue(gpu.stream(stream), name, lambda: device_us)
            return name

    register("slow", 1, 900)
    register("fast", 20, 100)
    return run


@pytest.fixture(params=["cupy", "torch"])
def library(request, gpu, monkeypatch):
    """Its name, an array of it, and its current stream."""
    if request.param == "cupy":
        return "cupy", to_device(X), sys.modules["cupy"].cuda.get_current_stream()
    torch = install_torch(monkeypatch)
    return "torch", torch.Tensor(to_device(X)), torch.stream


@pytest.mark.parametrize("how", ["array", "list", "timer"])
def test_dispatch_times_the_gpu_and_never_waits(gpu, library, how):
    name, x, stream = library
    gpu.calls.clear()
    run = queueing(gpu, stream, timer=name if how == "timer" else "auto")
    x = {"array": x, "list": [x], "timer": None}[how]
    for _ in range(40):  # far ahead of the GPU
        run(x)
    assert gpu.calls["record"] == 2 * 12
    gpu.now_us = gpu.stream(stream).idle_at_us
    assert {run(x) for _ in range(10)} == {"fast"}
    assert (gpu.calls["record"], gpu.calls["synchronize"]) == (2 * 12, 0)
    assert run.results()[0].samples_us["slow"] == pytest.approx([900] * 5, abs=10)


def test_dispatch_leaves_a_graph_capture_alone(gpu, library):
    _, x, stream = library
    gpu.calls.clear()
    run = queueing(gpu, stream)
    for _ in range(5):
        run(x)
    stream.begin_capture()
    assert len({run(x) for _ in range(20)}) == 1
    assert gpu.calls["record"] == 2 * 5
    stream.end_capture()


@pytest.mark.parametrize("solver", ["cuda", "copy"])
def test_cupy_arrays_on_a_stream(any_gpu, scale, solver):
    import cupy

    kernel = bind(scale, solver, {}, {"n": 8}, cuda_devices()[0])
    with cupy.cuda.Stream(non_blocking=True):
        kernel(out := cupy.zeros(8, np.float32), cupy.asarray(X), 1, 8)
        assert out.get().tolist() == X.tolist()


class TestOnRealGpu:
    pytestmark = NEEDS_GPU

    @pytest.mark.parametrize("solver", ["cuda", "copy"])
    def test_tensors_wait_for_their_stream(self, scale, solver):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("PyTorch was built without CUDA")
        kernel = bind(scale, solver, {}, {"n": 8}, cuda_devices()[0])
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                out, x = torch.zeros(2, 8, device="cuda")
                torch.cuda._sleep(200_000_000)
                kernel(out, x.fill_(5), 1, 8)
                assert out.tolist() == [5] * 8

    def test_dispatch_prefers_less_gpu_work_to_fewer_launches(self):
        import cupy

        small, large = cupy.zeros(8), cupy.zeros(1 << 27)
        run = wt.perf_dispatch(geometry=lambda x: x.shape, name="run")(lambda x: None)
        run.register(lambda x: large.fill(1), name="slow")
        run.register(lambda x: [x.fill(1), x.fill(1)], name="fast")
        for _ in range(20):
            run(small)
        cupy.cuda.runtime.deviceSynchronize()
        assert [(one.winner, one.device) for one in run.results()] == [("fast", cuda_devices()[0].id)]
