"""The best rates that a perf-db holds for a device: the roofs of its roofline."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from warptune.storage.standings import Standing
from warptune.tasks.records import CacheMode

MEMORY_SUITE = ("fill", "saxpy", "reduce")
LARGE_BYTES = 256 << 20


class Evidence(Enum):
    """For a bandwidth, best first."""

    SUITE = auto()  # one of the memory suite's largest cases
    UNCACHED = auto()  # another case that is large or ran cold; arithmetic may have held it back
    CACHED = auto()  # a small case


@dataclass(frozen=True, slots=True)
class Peak:
    rate: float  # GB/s or GFLOP/s
    source: Standing


@dataclass(frozen=True, slots=True)
class Peaks:
    bandwidth: Peak | None
    evidence: Evidence
    gflops: dict[str, Peak]  # by dtype, highest first


def dtype_of(standing: Standing) -> str:
    return str(standing.entry.geometry.get("dtype", ""))


def may_fit_in_cache(standing: Standing) -> bool:
    return standing.bytes < LARGE_BYTES and standing.entry.cache != CacheMode.COLD


def peaks(standings: Sequence[Standing]) -> Peaks:
    """`standings` are all those of one device."""
    moving = [one for one in standings if one.gbytes_per_s]
    candidates = {
        Evidence.SUITE: _largest_of_suite(moving),
        Evidence.UNCACHED: [one for one in moving if not may_fit_in_cache(one)],
    }
    evidence, cases = next((pair for pair in candidates.items() if pair[1]), (Evidence.CACHED, moving))
    bandwidth = max((Peak(one.gbytes_per_s or 0.0, one) for one in cases), key=lambda peak: peak.rate, default=None)
    gflops: dict[str, Peak] = {}
    for peak in sorted((Peak(one.gflops, one) for one in standings if one.gflops), key=lambda peak: -peak.rate):
        gflops.setdefault(dtype_of(peak.source), peak)
    return Peaks(bandwidth, evidence, gflops)


def _largest_of_suite(standings: Sequence[Standing]) -> list[Standing]:
    """Some processors' caches hold even `LARGE_BYTES`, so a case counts only if none is over twice its size."""
    large = [one for one in standings if one.entry.operation in MEMORY_SUITE and one.bytes >= LARGE_BYTES]
    largest: defaultdict[str, float] = defaultdict(float)
    for one in large:
        largest[one.entry.operation] = max(largest[one.entry.operation], one.bytes)
    return [one for one in large if 2 * one.bytes >= largest[one.entry.operation]]
