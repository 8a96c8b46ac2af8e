"""What every device's back end promises: CUDA's on a real GPU and on the stub, and OpenCL's on PoCL."""

import ml_dtypes
import numpy as np
import pytest

from support import gpus, stub_gpu
from support.opencl import needs_pocl
from support.rigs import LONG, ONE, SHORT, CudaRig, OpenClRig, time_of
from warptune.tasks.arrays.layouts import Layout
from warptune.tasks.runner.device.backend import Comparison, LaunchError
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.spec.tolerance import mismatched


@pytest.fixture(params=["stub", pytest.param("real", marks=pytest.mark.gpu), pytest.param("opencl", marks=needs_pocl)])
def rig(request, monkeypatch):
    if request.param == "stub":
        stub_gpu.install(monkeypatch)
    elif request.param == "real" and gpus.WHY_NOT:
        pytest.skip(gpus.WHY_NOT)
    return OpenClRig() if request.param == "opencl" else CudaRig()


def test_bytes_go_up_across_and_down(rig):
    data = np.random.default_rng(0).integers(0, 256, 1001, np.uint8)
    source, target = rig.upload(data), rig.upload(np.zeros_like(data))
    rig.backend.copy(target[1:], source[:-1])
    assert source.data.ptr % 256 == 0
    assert rig.backend.download(target).tolist() == [0, *data[:-1]]
    assert rig.backend.download(rig.upload(data[:0])).size == 0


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
@pytest.mark.parametrize(("rtol", "atol"), [(0, 0), (0.01, 0), (0, 0.02), (2.0, 1e-7), (2.0**-7, 0), (1e300, 1e300)])
def test_floats_are_judged_as_on_the_host(rig, dtype, rtol, atol):
    limits = ml_dtypes.finfo(dtype)
    values = [0, -0.0, 1, -1, 1.005, 1.015, limits.smallest_subnormal, limits.tiny, limits.max, np.inf, -np.inf, np.nan]
    got, expected = (np.array(grid, dtype).ravel() for grid in np.meshgrid(values, values))
    rows = np.ones((2, got.size, 11), dtype)  # an odd length, so that every alignment comes up
    rows[:, np.arange(got.size), np.arange(got.size) % 11] = got, expected
    ones, others = (rig.upload(side.ravel()) for side in rows)
    pairs = [Comparison(ones[n : n + 11], others[n : n + 11], rtol, atol) for n in range(0, ones.size, 11)]
    comparer = rig.backend.comparer(pairs)
    with np.errstate(all="ignore"):
        assert comparer() == np.flatnonzero(mismatched(got, expected, rtol, atol)).tolist()


def test_comparer_sees_queued_work_and_forgets_old_failures(rig):
    zeros, ones, live = (rig.upload(np.full(100, value, np.uint8)) for value in (0, 1, 1))
    comparer = rig.backend.comparer([Comparison(live[:0], zeros[:0]), Comparison(live, zeros)])
    for source, failed in [(ones, [1]), (zeros, []), (ones, [1])]:
        rig.backend.copy(live, source)
        assert comparer() == failed
    assert rig.backend.comparer([])() == []


def test_run_starts_each_launch_once_and_in_order(rig):
    assert rig.compiled(0, [ONE, ONE, rig.twice, ONE]).run() > 0
    assert rig.calls() == 5


@pytest.mark.parametrize(
    "launch",
    [
        Launch(1, 1 << 14),
        Launch(0, 1),
        Launch(2**32 + 1, 1),
        Launch(1, 1, 1 << 20),
        Launch(1, 1, -1),
        Launch(1, 1, entry="absent"),
    ],
    ids=repr,
)
def test_refused_launch_leaves_the_device_usable(rig, launch):
    for attempt in (lambda kernel: kernel.run(), lambda kernel: kernel.sample(8, 1, None)):
        with pytest.raises(LaunchError):
            attempt(rig.compiled(0, [launch]))
    assert rig.calls() == 0
    assert time_of(rig.compiled(SHORT), 8) > 0


@pytest.mark.parametrize("binary", [b"", b"{}\nnot a cubin"])
def test_damaged_binary_is_a_launch_error(rig, binary):
    with pytest.raises(LaunchError):
        rig.backend.load(binary)


def test_a_strided_copy_moves_only_its_elements(rig):
    backend, source, wanted = rig.backend, np.arange(240, dtype=np.uint8), np.zeros(240, np.uint8)
    to, of = Layout((3, 4), (4, 40), np.dtype("u2"), 6), Layout((3, 4), (-60, 2), np.dtype("u2"), 200)
    target = rig.upload(wanted)
    backend.copy_strided(target, to, rig.upload(source), of)
    to.on(wanted)[...] = of.on(source)
    assert np.array_equal(backend.download(target), wanted)


def test_only_the_calls_are_timed_and_steps_keep_their_order(rig):
    short, long, log = rig.compiled(SHORT), rig.compiled(LONG), rig.upload(np.zeros(4, np.uint8))

    def before():
        long.run()
        rig.backend.flush_caches()
        rig.backend.fill(rig.counter.view(np.uint8), 0)

    assert 0 < 5 * min(short.sample(4, 5, before)) < time_of(long)
    short.sample(4, 1, before)
    short.interleave([None, (log, rig.counter.view(np.uint8)), None])
    assert (rig.backend.download(log.view(np.int32))[0], rig.calls()) == (5, 6)
