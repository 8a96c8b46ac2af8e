"""Triton's interpreter, which runs kernels on the host."""

import math
import os

from warptune.tasks.core.platform import Hardware, Lazy, Platform

_MOST_RANKS = 8
# Specs leave out configs that a device cannot hold, so it answers as an H100 does.
_CAPABILITY, _SHARED_BYTES = 90, 227 * 1024


class InterpreterPlatform(Platform):
    name = product = "Triton interpreter"
    noun, unit, typical_arch, arrays = "Triton's interpreter", "thread", "numpy", "numpy"
    is_gpu = False
    is_emulated = runs_triton = True
    finalists, slow_rank_factor = 2, math.inf

    compiler = Lazy(f"{__package__}.binding:COMPILER")
    binding = Lazy(f"{__package__}.binding")
    open_backend = Lazy(f"{__package__}.backend:open_backend")

    def discover(self, may_initialise: bool = True) -> list[Hardware]:
        """One for every other CPU. Its id is the same on every machine."""
        count = min(max(1, len(os.sched_getaffinity(0)) // 2), _MOST_RANKS)
        return [(self.name, self.typical_arch, 1)] * count

    def preload(self) -> None:
        import triton.runtime.interpreter  # noqa: F401

    def capability(self, arch: str) -> int:
        return _CAPABILITY

    def shared_bytes(self, arch: str) -> int:
        return _SHARED_BYTES
