"""The kernel that does what hooks ask for, so that it is timed and captured in a graph like any other launch."""

import triton
import triton.language as tl

BLOCK = 4096


@triton.jit  # type: ignore[untyped-decorator]
def warptune_fill(array, count, VALUE: tl.constexpr, AXES: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    # AXES holds a size and a stride for each of RANK axes, the last axis first. A contiguous array needs none.
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    offset, rest = index * (RANK == 0), index
    for axis in tl.static_range(RANK):
        offset += rest % AXES[2 * axis] * AXES[2 * axis + 1]
        rest //= AXES[2 * axis]
    tl.store(array + offset, VALUE, index < count)
