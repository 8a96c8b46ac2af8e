"""What each rank of an outside program did in a selected config's trial."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from warptune.orchestrator.results import Breakdown, ProgramRank, ProgramSection, Rates
from warptune.storage import timelines
from warptune.storage.perfdb import PerfDb
from warptune.tasks.records import Entry, Section
from warptune.tasks.values import as_key


def breakdowns(db: PerfDb, entries: Iterable[Entry]) -> Iterator[Breakdown]:
    """For the entries that have sections, from the latest trial of each."""
    by_trial: defaultdict[str, list[Section]] = defaultdict(list)
    for section in timelines.totals(db):
        if section.trial:
            by_trial[section.trial].append(section)
    latest = {
        (one.operation, one.device, one.geometry, one.cache, one.solver, one.build, one.config): trial
        for one in (db.trials() if by_trial else ())
        if (trial := f"{one.run}:{one.seq}") in by_trial
    }
    for one in entries if latest else ():
        key = (one.operation, one.device, as_key(one.geometry), one.cache, one.solver, one.build, as_key(one.config))
        if key in latest:
            yield break_down(one, by_trial[latest[key]])


def break_down(entry: Entry, sections: Sequence[Section]) -> Breakdown:
    by_rank: defaultdict[int, list[Section]] = defaultdict(list)
    by_name: defaultdict[str, list[Section]] = defaultdict(list)
    for section in sorted(sections, key=lambda section: section.rank):
        by_rank[section.rank].append(section)
        by_name[section.name].append(section)
    ranks = tuple(map(_rank, by_rank.values()))
    times = [rank.seconds for rank in ranks]
    return Breakdown(
        entry=entry,
        ranks=ranks,
        sections=tuple(_section(parts, len(ranks), sum(times)) for parts in by_name.values()),
        seconds=max(times),
        imbalance=_imbalance(max(times), statistics.fmean(times)),
        rates=_rates(sections, max(times)),
    )


def _rank(own: Sequence[Section]) -> ProgramRank:
    seconds = sum(section.seconds for section in own)
    return ProgramRank(
        rank=own[0].rank,
        host=own[0].host,
        seconds=seconds,
        shape=next((tuple(section.shape) for section in own if section.shape), ()),
        sections={section.name: section.seconds for section in own},
        rates=_rates(own, seconds),
    )


def _section(parts: Sequence[Section], ranks: int, all_seconds: float) -> ProgramSection:
    slowest, seconds = max(parts, key=lambda part: part.seconds), sum(part.seconds for part in parts)
    return ProgramSection(
        name=slowest.name,
        seconds=slowest.seconds,
        slowest_rank=slowest.rank,
        share=seconds / all_seconds if all_seconds else 0.0,
        imbalance=_imbalance(slowest.seconds, seconds / ranks),
        rates=_rates(parts, slowest.seconds),
    )


def _imbalance(slowest: float, mean: float) -> float:
    return max(0.0, slowest / mean - 1) if mean else 0.0


def _rates(sections: Sequence[Section], seconds: float) -> Rates:
    flops, bytes, points = (sum(getattr(one, name) for one in sections) for name in ("flops", "bytes", "points"))
    return Rates.of(flops, bytes, points, seconds)
