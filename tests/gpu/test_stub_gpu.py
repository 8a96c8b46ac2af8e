"""The stub GPUs refuse what real ones do. Other tests count on that."""

import os
import subprocess
import sys

import numpy as np
import pytest

from support import stub_gpu
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices

SOURCE = """
__device__ int calls;
extern "C" __global__ void __launch_bounds__(64) count(int* out, long long offset) {
  __shared__ volatile int room[1000];
  room[offset % 1000] = ++calls;
  if (offset < 0) __trap();
  out[offset] = room[offset % 1000];
}
"""
CONTEXT = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
print(driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0))
"""


class Rig:
    def __init__(self, monkeypatch, **settings):
        self.gpu = stub_gpu.install(monkeypatch, **settings)
        import cupy

        self.cuda, self.out = cupy.cuda, cupy.zeros(1, np.int32)
        self.function = cupy._core.core.compile_with_cache(SOURCE, prepend_cupy_headers=False).get_function("count")

    def count(self, offset=0, threads=1, shared=0, stream=None):
        self.function((1,), (threads,), (self.out, np.int64(offset)), shared, stream)


def test_a_modules_variables_last_and_are_its_own(monkeypatch):
    for _ in range(2):
        rig = Rig(monkeypatch)
        rig.count()
        rig.count()
        assert rig.out.get() == 2


@pytest.mark.parametrize(("offset", "error"), [(2000, "IllegalAddress"), (-1000, "LaunchFailure")])
def test_a_fault_lasts_and_spares_the_other_gpu(monkeypatch, offset, error):
    rig = Rig(monkeypatch, gpus=2)
    rig.count(offset)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=error):
            rig.cuda.runtime.deviceSynchronize()
    rig.cuda.Device(1).synchronize()


def test_limits_come_from_the_binary(monkeypatch):
    rig = Rig(monkeypatch)
    rig.count(threads=64, shared=48 * 1024 - 4000)
    for refused in ({"threads": 65}, {"shared": 48 * 1024 - 3999}):
        with pytest.raises(RuntimeError, match="INVALID_VALUE"):
            rig.count(**refused)
    assert rig.out.get() == 64


def test_a_global_capture_refuses_to_allocate(monkeypatch):
    cuda = Rig(monkeypatch).cuda
    stream = cuda.Stream()
    stream.begin_capture(cuda.runtime.streamCaptureModeGlobal)
    with pytest.raises(RuntimeError, match="StreamCaptureUnsupported"):
        cuda.Memory(8)
    with pytest.raises(RuntimeError, match="StreamCaptureInvalidated"):
        stream.end_capture()


def test_a_graph_runs_only_when_launched_and_faults_on_freed_memory(monkeypatch):
    rig = Rig(monkeypatch)
    stream = rig.cuda.Stream()
    stream.begin_capture()
    rig.count(stream=stream)
    graph = stream.end_capture()
    graph.launch(stream)
    assert rig.out.get() == 1
    del rig.out
    sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    graph.launch(stream)
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        stream.synchronize()


@pytest.mark.parametrize(("non_blocking", "expected_us"), [(True, 1000), (False, 2000)])
def test_only_a_blocking_stream_waits_for_the_default_one(monkeypatch, non_blocking, expected_us):
    rig = Rig(monkeypatch)
    rig.gpu.teach(count=lambda launch: 1000)
    began_us = rig.gpu.now_us
    for stream in (None, rig.cuda.Stream(non_blocking=non_blocking)):
        rig.count(stream=stream)
    rig.cuda.runtime.deviceSynchronize()
    assert rig.gpu.now_us - began_us == pytest.approx(expected_us, abs=20)


def test_jitter_follows_the_seed(monkeypatch):
    def moment_us(seed):
        gpu = stub_gpu.install(monkeypatch, jitter_us=5, seed=seed)
        sys.modules["cupy"].cuda.runtime.deviceSynchronize()
        return gpu.now_us

    assert moment_us(1) == moment_us(1) != moment_us(2)


def test_gpus_are_chosen_by_index_or_uuid_and_only_once(monkeypatch):
    gpu = stub_gpu.install(monkeypatch, gpus=3, archs="sm_90,sm_90,sm_80")
    assert not stub_gpu.initialised(gpu.folder)
    for visible in (f"{gpu.gpus[2].uuid},0,7,1", "1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [device.arch for device in cuda_devices()] == ["sm_80", "sm_90"]
    assert stub_gpu.initialised(gpu.folder) == {os.getpid()}


@pytest.mark.parametrize(("exclusive", "result"), [(False, 0), (True, 46)])
def test_an_exclusive_gpu_refuses_a_second_process(monkeypatch, exclusive, result):
    Rig(monkeypatch, exclusive=exclusive)
    assert int(subprocess.check_output([sys.executable, "-c", CONTEXT])) == result
