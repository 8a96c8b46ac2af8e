"""Tells from a GPU binary's spilled registers, before it is measured, that it has no chance."""

_CLOSE = 0.7  # of the leader's speed
_FEWEST_SLOW = 3  # binaries that spilled no more, and were nowhere close
_MARGIN = 2  # times the spill of any that was close


class SpillScreen:
    """Learns how much one solver may spill and still compete. Some kernels are fastest with a little."""

    def __init__(self) -> None:
        self._tolerated = 0  # bytes
        self._slow: dict[str, int] = {}  # spilled bytes, by binary

    def learn(self, binary: str, spill_bytes: int | None, speed: float) -> None:
        """Takes a binary's speed on some geometry, as a share of the leader's there."""
        if spill_bytes and speed >= _CLOSE:
            self._tolerated = max(self._tolerated, spill_bytes)
        elif spill_bytes:
            self._slow[binary] = spill_bytes

    def is_hopeless(self, spill_bytes: int | None) -> bool:
        if not spill_bytes or spill_bytes <= _MARGIN * self._tolerated:
            return False
        return sum(self._tolerated < other <= spill_bytes for other in self._slow.values()) >= _FEWEST_SLOW
