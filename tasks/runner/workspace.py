"""A solver's scratch memory on a rank's device."""

import numpy as np

from warptune.tasks.runner.backend import Backend, Comparison

GUARD_BYTES = 4096
# As floats these are NaN and huge, and as integers -1 and huge: no one use of stale memory gets by on both.
FIRST_POISON, SECOND_POISON = 0xFF, 0x7F
_GUARD = 0xA5
UNTYPED = np.dtype("V1")  # for checking a signature: any pointer may take a workspace


class Workspace:
    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._whole = backend, backend.allocate(size + 2 * GUARD_BYTES)
        self.array = self._whole[GUARD_BYTES : GUARD_BYTES + size]
        intact = backend.upload(np.full(GUARD_BYTES, _GUARD, np.uint8), writable=False)
        guards = (self._whole[:GUARD_BYTES], self._whole[GUARD_BYTES + size :])
        self._compare = backend.comparer([Comparison(guard, intact) for guard in guards])
        self.restore_guards()

    def restore_guards(self) -> None:
        self._backend.fill(self._whole, _GUARD)

    def poison(self, byte: int) -> None:
        if len(self.array):
            self._backend.fill(self.array, byte)

    def find_damage(self) -> str:
        failed = self._compare()
        if not failed:
            return ""
        place = "past the end" if 1 in failed else "before the start"
        return f"wrote {place} of its {len(self.array):,}-byte workspace"
