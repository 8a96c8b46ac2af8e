"""Notices when a rank's process keeps memory that its geometries do not account for."""

from collections.abc import Iterable

from warptune.tasks.core.host import private_memory_bytes, usable_memory_bytes

_MOST_BYTES = 1 << 30


class LeakMeter:
    """Compares a process's memory with what it had after its first batch, by when its libraries are loaded."""

    def __init__(self) -> None:
        self._footprints: dict[tuple[int, int], int] = {}  # by problem and seed
        self._most_held = 0
        self._baseline: int | None = None
        self._limit = min(_MOST_BYTES, usable_memory_bytes() // 8)

    def hold(self, problem: int, seed: int, footprint: int) -> None:
        self._footprints[problem, seed] = footprint
        self._most_held = max(self._most_held, sum(self._footprints.values()))

    def release(self, problems: Iterable[int]) -> None:
        gone = set(problems)
        self._footprints = {key: size for key, size in self._footprints.items() if key[0] not in gone}

    def leaked_bytes(self) -> int:
        """The growth that is unaccounted for, at the end of a batch. 0 unless it is worth a new process."""
        now = private_memory_bytes()
        if self._baseline is None:
            self._baseline = now
        leaked = now - self._baseline - self._most_held
        return leaked if leaked > self._limit else 0
