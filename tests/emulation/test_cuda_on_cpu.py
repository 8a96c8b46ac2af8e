"""The emulator and the harness that the built-ins' tests rest on."""

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support import builtins, host_builds

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
typedef long long Long;

__device__ Long warp_operation(int which, int t, int lane) {
  const Long big = (1ll << 40) + t;
  __shared__ int cells[64];
  extern __shared__ __align__(16) int dynamic[];
  switch (which) {
    case 0: return __shfl_sync(~0u, big, 11, 8) - (1ll << 40);
    case 1: return __shfl_up_sync(~0u, (float)t, 3, 16);
    case 2: return __shfl_down_sync(~0u, (double)t, 3, 16);
    case 3: return __shfl_xor_sync(~0u, t, 9, 8);
    case 4: return __ballot_sync(lane < 8 ? 0xffu : ~0xffu, t % 2);
    case 5: return __match_any_sync(~0u, t / 4);
    case 6: return __reduce_min_sync(~0u, -t) + __reduce_add_sync(~0u, 1);
    case 7: return __syncthreads_count(t < 5) + 10 * __syncthreads_and(t < 63) + 100 * __syncthreads_or(t == 63);
    case 8: return t < 32 ? __any_sync(~0u, t == 31) + 2 * __all_sync(~0u, t) : lane < 3 ? __ballot_sync(~0u, 1) : 0;
    case 9: dynamic[t] = t; __syncthreads(); return dynamic[63 - t];
    case 10: return cells[t] + dynamic[t];
    case 11: cells[t] = t; return t ? cells[t - 1] : -1;
    case 20: if (lane) __syncwarp(); else __syncthreads(); break;
    case 21: if (t) __syncthreads();
             else __syncthreads(); break;
    case 22: return __shfl_sync(1, t, 0);
    case 23: return cells[t + 1];
    case 24: return dynamic[t + 1] = 0;
    case 25: { const float4 four = *(float4*)(dynamic + 1); return four.x; }
  }
  return 0;
}

extern "C" __global__ void kernel(Long* out, int which) {
  out[threadIdx.x] = warp_operation(which, threadIdx.x, threadIdx.x % 32);
}

extern "C" __global__ void narrow(const float* x, __half* halves, __nv_bfloat16* bfloats, float2* back) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  halves[i] = __float2half(x[i]), bfloats[i] = __float2bfloat16(__ldg(x + i));
  back[i] = make_float2(__half2float(halves[i]), bfloats[i]);
}
"""
T = np.arange(64)
LANE = T % 32


@pytest.fixture(scope="module")
def module():
    return host_builds.CudaModule(host_builds.SourceTree("a.cu", (("a.cu", SOURCE.encode()),)), ["kernel", "narrow"])


def run(module, which, reverse=False, block=64):
    out = np.zeros(64, np.int64)
    module.launch("kernel", (2,), (block,), [out, np.int32(which)], 256, reverse)
    return out.tolist()


@pytest.mark.parametrize("reverse", [False, True])
def test_threads_exchange_values_as_cuda_documents(module, reverse):
    expected = [
        T // 8 * 8 + 3,
        np.where(T % 16 < 3, T, T - 3),
        np.where(T % 16 > 12, T, T + 3),
        np.where(T & 8, T ^ 9, T),  # a group may read an earlier one, but not a later one
        np.where(LANE < 8, 0xAA, 0xAAAAAA00),
        15 << LANE // 4 * 4,
        32 - (T | 31),
        np.full(64, 105),
        np.where(T < 32, 1, 7 * (LANE < 3)),  # lanes that have exited are not waited for
        63 - T,
        np.full(64, -2),  # shared memory starts poisoned
    ]
    assert [run(module, which, reverse) for which in range(11)] == [row.tolist() for row in expected]


def test_a_missing_barrier_shows_in_reverse(module):
    assert run(module, 11) == (T - 1).tolist() != run(module, 11, reverse=True)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        (20, "__syncwarp with the mask 0xffffffff waits for ever"),
        (21, r"__syncthreads on line \d+ waits for ever"),
        (22, r"thread \(1, 0, 0\).*leaves out its own lane"),
        (23, r"thread \(63, 0, 0\): .*a.cu:\d+: an index is outside"),
        (24, "past 256 bytes of dynamic shared memory"),
        (25, "misaligned"),
    ],
)
def test_a_fault_is_named_and_spoils_no_later_launch(module, which, message):
    with pytest.raises(host_builds.KernelError, match=message):
        run(module, which)
    assert run(module, 9) == (63 - T).tolist()


def test_a_block_that_a_gpu_refuses_is_refused(module):
    with pytest.raises(host_builds.KernelError, match="refuses this block"):
        run(module, 0, block=1025)


def test_narrow_floats_round_as_numpy_does(module):
    bits = np.random.default_rng(0).integers(0, 1 << 32, 1 << 14, np.uint32)
    x = np.concatenate([bits, bits & 0xFFFFF000, bits & 0xFFFF8000]).view(np.float32)  # with ties
    x[:4] = np.inf, -0.0, 65520, 65519
    halves, bfloats = np.empty(x.size, np.float16), np.empty(x.size, ml_dtypes.bfloat16)
    back = np.empty((x.size, 2), np.float32)
    module.launch("narrow", (x.size // 256,), (256,), [x, halves, bfloats, back])
    with np.errstate(all="ignore"):
        for got, widened in zip((halves, bfloats), back.T, strict=True):
            np.testing.assert_array_equal(got.astype(np.float32), x.astype(got.dtype).astype(np.float32))
            np.testing.assert_array_equal(got.astype(np.float32), widened)


SUM = """
__constant__ int weight[1];
extern "C" __global__ void clear(int* out, const int* x, int n, int* total) { if (n != 2) *total = 0; }
extern "C" __global__ void add(int* out, const int* x, int n, int* total) {
  atomicAdd(total + (n == 3), x[blockIdx.x] * weight[0]);
  if (n == 4) *(volatile int*)(size_t)n = 0;
}
extern "C" __global__ void finish(int* out, const int* x, int n, int* total) { *out = *total; }
"""


def test_the_harness_runs_all_of_a_solver_and_survives_its_faults(tmp_path):
    (tmp_path / "sum.cu").write_text(SUM)
    solver = wt.Cuda(
        name="cuda",
        source=tmp_path / "sum.cu",
        entry=["clear", "add", "finish"],
        launch=lambda g, c: [wt.Launch(1, 1), wt.Launch(g.n, 1), wt.Launch(1, 1)],
        workspace=lambda g, c: 4,
        constants={"weight": "w"},
        applies=lambda g: g.n < 100,
    )
    operation = wt.Operation(
        name="sum",
        fields={"n": int},
        arguments=lambda g, rng: {
            "out": wt.Out(1, np.int32),
            "x": rng.integers(1, 9, g.n, np.int32),
            "w": np.array([3], np.int32),
            "n": np.int32(g.n),
        },
        reference=lambda g, a: {"out": 3 * a["x"].sum()},
        solvers=[solver],
    )
    assert builtins.check(operation, "cuda", [{"n": 1}, {"n": 37}, {"n": 100}]) == 2
    assert len(builtins.compile_for_gpus(operation, "cuda", {"n": 1})) == 2
    for n, message in {
        2: "out differs",
        3: "past the end of its",
        4: "(?s)n=4.*illegal address",
        100: "refuses",
    }.items():
        with pytest.raises(AssertionError, match=message):
            builtins.check(operation, "cuda", [{"n": n}])
