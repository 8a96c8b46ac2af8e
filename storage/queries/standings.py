"""Each selected entry with its rates, and the peak rates of a device: the roofs of its roofline."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from warptune.storage.queries.marks import is_impossible
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.records import CacheMode, Entry
from warptune.tasks.core.values import as_key

MEMORY_SUITE = ("fill", "saxpy", "reduce")
LARGE_BYTES = 256 << 20
_LEAST, _MOST = 1e-30, 1e30  # no figure outside these was measured, and it would not fit an axis


@dataclass(frozen=True, slots=True, kw_only=True)
class Standing:
    """A selected entry, with its work and each solver's best time in its final."""

    entry: Entry
    key: str  # of its geometry
    flops: float  # of one call, as are the bytes; 0 if the operation does not say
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
    """The standing of every selected entry, in the order of `Selection.entries`."""
    found = []
    for entry in selection.entries():
        key = as_key(entry.geometry)
        verdict = selection.verdict_of(entry)
        flops, size = _plausible(verdict.final.flops) or 0.0, _plausible(verdict.final.bytes) or 0.0
        slowest_first = sorted(verdict.eligible, key=lambda contestant: -contestant.time_us)
        times = {contestant.solver: contestant.time_us for contestant in slowest_first} | {entry.solver: entry.time_us}
        found.append(Standing(entry=entry, key=key, flops=flops, bytes=size, solvers_us=times))
    return found


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return _plausible(top / bottom) if top and bottom else None


def _plausible(figure: float | None) -> float | None:
    return figure if figure and _LEAST < figure < _MOST else None


class PeakSource(Enum):
    """The kind of case on which a peak bandwidth was measured, most trustworthy first."""

    SUITE = auto()  # one of the memory suite's largest cases
    UNCACHED = auto()  # another case that is large or ran cold; arithmetic may have held it back
    CACHED = auto()  # a small case


@dataclass(frozen=True, slots=True)
class Peak:
    """A highest rate, and the entry that reached it."""

    rate: float  # GB/s or GFLOP/s
    source: Standing


@dataclass(frozen=True, slots=True)
class Peaks:
    """A device's peak bandwidth and arithmetic rates."""

    bandwidth: Peak | None
    evidence: PeakSource
    gflops: dict[str, Peak]  # by dtype, highest first


def dtype_of(standing: Standing) -> str:
    return str(standing.entry.geometry.get("dtype", ""))


def may_fit_in_cache(standing: Standing) -> bool:
    return standing.bytes < LARGE_BYTES and standing.entry.cache != CacheMode.COLD


def peaks(standings: Sequence[Standing]) -> Peaks:
    """Finds the peak rates among all the standings of one device. An impossible rate is no roof."""
    standings = [one for one in standings if not is_impossible(one.entry)]
    moving = [one for one in standings if one.gbytes_per_s]
    candidates = {
        PeakSource.SUITE: _largest_of_suite(moving),
        PeakSource.UNCACHED: [one for one in moving if not may_fit_in_cache(one)],
    }
    evidence, cases = next((pair for pair in candidates.items() if pair[1]), (PeakSource.CACHED, moving))
    bandwidth = max((Peak(one.gbytes_per_s or 0.0, one) for one in cases), key=lambda peak: peak.rate, default=None)
    gflops: dict[str, Peak] = {}
    for peak in sorted((Peak(one.gflops, one) for one in standings if one.gflops), key=lambda peak: -peak.rate):
        gflops.setdefault(dtype_of(peak.source), peak)
    return Peaks(bandwidth, evidence, gflops)


def _largest_of_suite(standings: Sequence[Standing]) -> list[Standing]:
    """The memory suite's cases within a factor of 2 of the largest: some caches hold `LARGE_BYTES`."""
    large = [one for one in standings if one.entry.operation in MEMORY_SUITE and one.bytes >= LARGE_BYTES]
    largest: defaultdict[str, float] = defaultdict(float)
    for one in large:
        largest[one.entry.operation] = max(largest[one.entry.operation], one.bytes)
    return [one for one in large if 2 * one.bytes >= largest[one.entry.operation]]
