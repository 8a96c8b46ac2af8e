"""Each selected entry, with its work and the times of its rivals in the final that chose it."""

from dataclasses import dataclass

from warptune.storage.selection import Selection
from warptune.tasks.records import Entry
from warptune.tasks.values import as_key

_LEAST, _MOST = 1e-30, 1e30  # no figure outside these was measured, and it would not fit an axis


@dataclass(frozen=True, slots=True, kw_only=True)
class Standing:
    entry: Entry
    key: str  # of its geometry
    flops: float  # of one call; 0 if the operation does not say. Likewise the next
    bytes: float
    solvers_us: dict[str, float]  # the selected config's time, and each other solver's best in the final

    @property
    def gflops(self) -> float | None:
        return _ratio(self.flops / 1e3, self.entry.time_us)

    @property
    def gbytes_per_s(self) -> float | None:
        return _ratio(self.bytes / 1e3, self.entry.time_us)

    @property
    def intensity(self) -> float | None:
        return _ratio(self.flops, self.bytes)

    @property
    def over_default(self) -> float | None:
        return _ratio(self.entry.default_time_us, self.entry.time_us)

    def over(self, solver: str) -> float | None:
        return _ratio(self.solvers_us.get(solver), self.entry.time_us)

    def others_over(self, solver: str) -> float | None:
        """The speed-up over `solver` if it could not be selected."""
        if self.entry.solver != solver:
            return self.over(solver)
        return _ratio(
            self.entry.time_us, min((us for name, us in self.solvers_us.items() if name != solver), default=0)
        )


def standings(selection: Selection) -> list[Standing]:
    """In the order of `Selection.entries`."""
    found = []
    for entry in selection.entries():
        key = as_key(entry.geometry)
        verdict = selection.verdicts((entry.operation, entry.device, key, entry.cache, entry.objective))[0]
        flops, size = _plausible(verdict.final.flops) or 0.0, _plausible(verdict.final.bytes) or 0.0
        slowest_first = sorted(verdict.eligible, key=lambda rival: -rival.time_us)
        times = {rival.solver: rival.time_us for rival in slowest_first} | {entry.solver: entry.time_us}
        found.append(Standing(entry=entry, key=key, flops=flops, bytes=size, solvers_us=times))
    return found


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return _plausible(top / bottom) if top and bottom else None


def _plausible(figure: float | None) -> float | None:
    return figure if figure and _LEAST < figure < _MOST else None
