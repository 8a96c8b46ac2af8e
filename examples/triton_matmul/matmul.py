"""c = a @ b for row-major float16 matrices. `spec.py` tunes this kernel, and `program.py` uses it."""

from pathlib import Path

import triton
import triton.language as tl
import warptune as wt


@triton.jit
def tile_of_this_program(M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr):
    """Programs go down a band of tile rows before they move right, so that neighbours share what L2 holds."""
    tiles_in_band = BAND * tl.cdiv(N, BLOCK_N)
    top = tl.program_id(0) // tiles_in_band * BAND
    height = tl.minimum(BAND, tl.cdiv(M, BLOCK_M) - top)
    place = tl.program_id(0) % tiles_in_band
    return top + place % height, place // height


@wt.tuned(Path(__file__).with_name("tuned.json"), "triton_matmul")  # where @triton.autotune would stand
@triton.jit
def matmul_kernel(
    a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr = 8
):
    tile_row, tile_column = tile_of_this_program(M, N, BLOCK_M, BLOCK_N, BAND)
    rows = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    depths = tl.arange(0, BLOCK_K)
    left = a + rows * K + depths[None, :]
    right = b + depths[:, None] * N + columns

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = start + depths < K
        x = tl.load(left, mask=(rows < M) & inside[None, :], other=0.0)
        y = tl.load(right, mask=inside[:, None] & (columns < N), other=0.0)
        total = tl.dot(x, y, total)
        left += BLOCK_K
        right += BLOCK_K * N
    tl.store(c + rows * N + columns, total.to(c.dtype.element_ty), mask=(rows < M) & (columns < N))


def tiles(m, n, block_m, block_n):
    return (triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)


def matmul(a, b, c, kernel=matmul_kernel):
    """For contiguous tensors of fewer than 2^31 elements."""
    (m, k), (_, n) = a.shape, b.shape
    kernel[lambda meta: tiles(m, n, meta["BLOCK_M"], meta["BLOCK_N"])](a, b, c, m, n, k)
