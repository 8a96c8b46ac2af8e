"""Tunes the Triton kernel in matmul.py, on the layers of a small transformer.

warptune tune spec.py
warptune publish perfdb -o tuned.json
python program.py
"""

import numpy as np
import warptune as wt
from matmul import matmul_kernel, tiles

TOKENS = [16, 128, 1024, 4096]
LAYERS = [(1024, 1024), (3072, 1024), (4096, 1024), (1024, 4096)]  # outputs and inputs


def arguments(g, rng):
    return {
        "a": rng.standard_normal((g.m, g.k), np.float32).astype(g.dtype),
        "b": rng.standard_normal((g.k, g.n), np.float32).astype(g.dtype),
        "c": wt.Out((g.m, g.n), g.dtype),
        "M": np.int32(g.m),
        "N": np.int32(g.n),
        "K": np.int32(g.k),
    }


def applies(g):
    return max(g.m * g.k, g.k * g.n, g.m * g.n) < 2**31 or wt.Skip("its offsets have 32 bits")


def valid(g, c, device):
    if not 8 <= c.BLOCK_M * c.BLOCK_N // (32 * c.num_warps) <= 128:
        return wt.Skip("a thread should hold 8 to 128 sums")
    buffers = 2 * c.num_stages * c.BLOCK_K * (c.BLOCK_M + c.BLOCK_N)
    return buffers <= device.shared_bytes or wt.Skip("its buffers do not fit in shared memory")


triton_matmul = wt.Operation(
    name="triton_matmul",
    fields={"m": int, "n": int, "k": int, "dtype": wt.Field(str, default="float16", choices=["float16"])},
    shapes=[{"m": m, "n": n, "k": k} for m in TOKENS for n, k in LAYERS],
    arguments=arguments,
    reference=lambda g, a: {"c": a["a"].astype(np.float32) @ a["b"].astype(np.float32)},
    work=lambda g: wt.Work(flops=2 * g.m * g.n * g.k, bytes=2 * (g.m * g.k + g.k * g.n + g.m * g.n)),
    solvers=[
        wt.Triton(
            name="tiled",
            kernel=matmul_kernel,
            params={
                "BLOCK_M": [16, 64, 128],
                "BLOCK_N": [32, 64, 128, 256],
                "BLOCK_K": [32, 64, 128],
                "num_warps": [4, 8],
                "num_stages": [3, 4],
            },
            default={"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3},
            applies=applies,
            valid=valid,
            grid=lambda g, c: tiles(g.m, g.n, c.BLOCK_M, c.BLOCK_N),
        )
    ],
)
