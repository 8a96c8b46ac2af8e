"""Callable kernels with workspaces, captured in CUDA graphs on the stub GPU."""

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.stub_gpu.torch import install_torch
from warptune.kernels import bind

SOURCE = """
extern "C" __global__ void there(float* out, const float* x, float* work) { work[threadIdx.x] = x[threadIdx.x]; }
extern "C" __global__ void back(float* out, const float* x, float* work) { out[threadIdx.x] = work[threadIdx.x]; }
"""
X = np.arange(8, dtype=np.float32)


def through_a_temporary(g, c, out, x):
    out[...] = x.copy()


@pytest.fixture
def gpu(monkeypatch):
    return stub_gpu.install(monkeypatch)


@pytest.fixture(params=["cuda", "python"])
def kernel(gpu, tmp_path, request):
    (tmp_path / "copy.cu").write_text(SOURCE)
    gpu.teach(
        there=lambda launch: np.copyto(launch.array(2, "f4", 8), launch.array(1, "f4", 8)) or 2.0,
        back=lambda launch: np.copyto(launch.array(0, "f4", 8), launch.array(2, "f4", 8)) or 2.0,
    )
    operation = wt.Operation(
        name="copy",
        fields={},
        arguments=lambda g, rng: {"out": wt.Out(8, np.float32), "x": X},
        reference=lambda g, a: {"out": a["x"]},
        solvers=[
            wt.Cuda(
                name="cuda",
                source=tmp_path / "copy.cu",
                entry=["there", "back"],
                launch=lambda g, c: [wt.Launch(1, 8), wt.Launch(1, 8)],
                workspace=lambda g, c: X.nbytes,
            ),
            wt.Python(name="python", call=through_a_temporary),
        ],
    )
    return bind(operation, request.param, {}, {}, stub_gpu.device())


def captured(stream, mode, call):
    import cupy

    with stream:
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        call()
        return stream.end_capture()


@pytest.mark.parametrize("mode", ["Global", "ThreadLocal", "Relaxed"])
@pytest.mark.slow
def test_graph_keeps_its_workspace(kernel, mode):
    import cupy

    out, x, stream = cupy.asarray(0 * X), cupy.asarray(0 * X), cupy.cuda.Stream(non_blocking=True)
    kernel(out, x)
    graph = captured(stream, mode, lambda: kernel(out, x))

    with stream:
        bystander = cupy.asarray(-X)  # the pool would give it the workspace
    x.set(X)
    graph.launch(stream)
    stream.synchronize()
    assert (out.get().tolist(), bystander.get().tolist()) == (X.tolist(), (-X).tolist())

    del bystander
    cupy.get_default_memory_pool().free_all_blocks()
    x.set(2 * X)
    graph.launch(stream)
    stream.synchronize()
    assert out.get().tolist() == (2 * X).tolist()


def test_capture_is_as_strict_after_the_call_as_before(kernel):
    import cupy

    out, x, stream = cupy.asarray(0 * X), cupy.asarray(X), cupy.cuda.Stream(non_blocking=True)
    kernel(out, x)
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        kernel(out, x)
        with pytest.raises(RuntimeError, match="StreamCaptureUnsupported"):
            cupy.cuda.Memory(8)
        with pytest.raises(RuntimeError, match="StreamCaptureInvalidated"):
            stream.end_capture()


def test_tensors_take_their_workspace_from_pytorch(kernel, monkeypatch):
    import cupy

    torch, allocator = install_torch(monkeypatch), cupy.cuda.get_allocator()
    out = torch.Tensor(cupy.asarray(0 * X))
    kernel(out, torch.Tensor(cupy.asarray(X)))

    torch.stream.synchronize()
    assert [one.array.view(np.float32).get().tolist() for one in (out, *torch.allocated)] == 2 * [X.tolist()]
    assert cupy.cuda.get_allocator() == allocator


def test_calls_outside_a_capture_reuse_their_memory(gpu, kernel):
    import cupy

    out, x = cupy.asarray(0 * X), cupy.asarray(X)
    with cupy.cuda.Stream():
        kernel(out, x)
        before = gpu.calls["malloc"]
        for _ in range(3):
            kernel(out, x)
    assert gpu.calls["malloc"] == before
