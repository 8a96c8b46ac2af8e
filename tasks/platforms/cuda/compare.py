"""All of a trial's comparisons, in one launch and one small read-back."""

from collections.abc import Sequence

import numpy as np

from warptune.tasks.platforms.cuda.context import Context
from warptune.tasks.runner.backend import Comparison

THREADS = 256
_BYTES_PER_BLOCK = THREADS * 64
_BLOCKS_PER_SM = 16
_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")  # in the order of `Type` in cuda_helpers.cu

# The same layout as `Comparison` in cuda_helpers.cu.
ROW = np.dtype(
    [
        ("got", np.uint64),
        ("expected", np.uint64),
        ("shifts", np.uint64),
        ("count", np.uint64),
        ("rtol", np.float64),
        ("atol", np.float64),
        ("type", np.uint32),
        ("end_block", np.uint32),
    ]
)


class Comparer:
    def __init__(self, context: Context, comparisons: Sequence[Comparison], sm_count: int) -> None:
        self._context = context
        self._comparisons = tuple(comparisons)  # keeps the arrays alive: the table has only their addresses
        self._kernel = context.helpers.function("compare")
        self._blocks = self._stamp = 0
        rows = []
        for c in comparisons:
            _require_comparable(c)
            self._blocks += min(-(-c.got.nbytes // _BYTES_PER_BLOCK), _BLOCKS_PER_SM * sm_count)
            kind = _DTYPES.index(c.got.dtype.name)
            addresses = (c.got.data.ptr, c.expected.data.ptr, 0 if c.shifts is None else c.shifts.data.ptr)
            rows.append((*addresses, c.got.size, c.rtol, c.atol, kind, self._blocks))
        self._table = context.upload(np.array(rows, ROW).view(np.uint8))
        self._flags = context.upload(np.zeros(len(rows), np.uint64).view(np.uint8))

    def __call__(self) -> list[int]:
        stream = self._context.stream
        with self._context.errors():
            if not self._blocks:
                stream.synchronize()
                return []
            self._stamp += 1
            self._kernel((self._blocks,), (THREADS,), (self._table, self._flags, np.uint64(self._stamp)), 0, stream)
            flags = self._flags.get(stream).view(np.uint64).tolist()
        return [index for index, flag in enumerate(flags) if flag == self._stamp]


def _require_comparable(comparison: Comparison) -> None:
    got, expected = comparison.got, comparison.expected
    dense = got.flags.c_contiguous and expected.flags.c_contiguous
    if not dense or got.dtype.name not in _DTYPES or (got.dtype, got.size) != (expected.dtype, expected.size):
        raise ValueError(
            f"cannot compare {got.size} {got.dtype} with {expected.size} {expected.dtype}: "
            "both must be contiguous, and the same number of bytes or floats"
        )
