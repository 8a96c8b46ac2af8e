"""The parts of a run's result: winners, unsolved geometries, the per-rank and global lines, and programs' sections."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from warptune.orchestrator.model import results
from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.scheduling.finals import is_baseline
from warptune.orchestrator.scheduling.state import SearchState
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries import timelines
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.records import Entry, Final, RankSummary, Section
from warptune.tasks.core.values import as_key, grouped


def winners(db: PerfDb, problems: Iterable[Problem]) -> Iterator[results.Winner]:
    """The entries of the problems as this run built them, whether or not it got to store a result."""
    by_place = {_place(problem): problem for problem in problems}
    selection = Selection(db, {place[:2]: problem.device_op.record for place, problem in by_place.items()}.values())
    entries = {(e.operation, e.device, as_key(e.geometry)): e for e in selection.entries(lambda *at: at in by_place)}
    for place, problem in by_place.items():
        if (entry := entries.get(place)) and entry.objective == problem.device_op.record.objective:
            yield _winner(problem, entry, selection.verdict_of(entry).final.record())


def unsolved(states: Iterable[SearchState], found: Sequence[results.Winner]) -> Iterator[results.Unsolved]:
    """The geometries that failed, less those that --time did not reach and whose winner the db already has."""
    solved = {(winner.entry.operation, winner.entry.device, as_key(winner.entry.geometry)) for winner in found}
    for state in states:
        if state.failure and not (state.cut_short and _place(state.problem) in solved):
            yield results.Unsolved(
                operation=state.device_op.record.name,
                device=state.device_op.record.device,
                geometry=dict(state.problem.geometry),
                reason=state.failure.reason,
                bad_spec=state.failure.bad_spec,
            )


def _place(problem: Problem) -> tuple[str, str, str]:
    return problem.device_op.record.name, problem.device_op.record.device, problem.key


def rank_line(rank: RankSummary, sections: Mapping[str, float]) -> results.RankLine:
    return results.RankLine(
        rank=rank.rank,
        host=rank.host,
        device=rank.device,
        slot=rank.slot,
        trials=rank.trials,
        finals=rank.finals,
        restarts=rank.restarts,
        busy=rank.busy_s / rank.wall_s if rank.wall_s else 0.0,
        sections=sections,
        rates=results.Rates.of(rank.flops, rank.bytes, rank.points, rank.kernel_s),
        detail=rank.detail,
    )


def global_line(ranks: Sequence[RankSummary], measured: int, wall_s: float, setup_s: float) -> results.GlobalLine:
    mean_busy_s = statistics.fmean(rank.busy_s for rank in ranks) if ranks else 0.0
    return results.GlobalLine(
        wall_s=wall_s,
        setup_s=setup_s,
        trials_per_s=measured / wall_s,
        imbalance=_imbalance(max((rank.busy_s for rank in ranks), default=0.0), mean_busy_s),
        rates=_rates(ranks, wall_s),
        rates_without_setup=_rates(ranks, wall_s - setup_s),
    )


def _winner(problem: Problem, entry: Entry, final: Final) -> results.Winner:
    work = problem.work
    baselines = {solver.name for solver in problem.device_op.operation.solvers if is_baseline(solver)}
    best_us = {one.solver: one.time_us for one in sorted(final.contestants, key=lambda one: -one.time_us)}
    return results.Winner(
        entry=entry,
        geometry=problem.text,
        rates=results.Rates.of(work.flops, work.bytes, work.points, entry.time_us / 1e6),
        baselines_us={solver: best_us[solver] for solver in sorted(baselines & best_us.keys())},
        tuned_us=min((time_us for solver, time_us in best_us.items() if solver not in baselines), default=None),
    )


def breakdowns(db: PerfDb, entries: Iterable[Entry]) -> Iterator[results.Breakdown]:
    """What each rank of an outside program did, for the entries that have sections, from the latest trial of each."""
    by_trial = grouped((section for section in timelines.totals(db) if section.trial), lambda section: section.trial)
    latest = {
        (one.operation, one.device, one.geometry, one.cache, one.solver, one.build, one.config): trial
        for one in (db.trials() if by_trial else ())
        if (trial := f"{one.run}:{one.seq}") in by_trial
    }
    for one in entries if latest else ():
        key = (one.operation, one.device, as_key(one.geometry), one.cache, one.solver, one.build, as_key(one.config))
        if key in latest:
            yield break_down(one, by_trial[latest[key]])


def break_down(entry: Entry, sections: Sequence[Section]) -> results.Breakdown:
    ordered = sorted(sections, key=lambda section: section.rank)
    by_rank, by_name = grouped(ordered, lambda one: one.rank), grouped(ordered, lambda one: one.name)
    ranks = tuple(map(_rank, by_rank.values()))
    times = [rank.seconds for rank in ranks]
    return results.Breakdown(
        entry=entry,
        ranks=ranks,
        sections=tuple(_section(parts, len(ranks), sum(times)) for parts in by_name.values()),
        seconds=max(times),
        imbalance=_imbalance(max(times), statistics.fmean(times)),
        rates=_rates(sections, max(times)),
    )


def _rank(own: Sequence[Section]) -> results.ProgramRank:
    seconds = sum(section.seconds for section in own)
    return results.ProgramRank(
        rank=own[0].rank,
        host=own[0].host,
        seconds=seconds,
        shape=next((tuple(section.shape) for section in own if section.shape), ()),
        sections={section.name: section.seconds for section in own},
        rates=_rates(own, seconds),
    )


def _section(parts: Sequence[Section], ranks: int, all_seconds: float) -> results.ProgramSection:
    slowest, seconds = max(parts, key=lambda part: part.seconds), sum(part.seconds for part in parts)
    return results.ProgramSection(
        name=slowest.name,
        seconds=slowest.seconds,
        slowest_rank=slowest.rank,
        share=seconds / all_seconds if all_seconds else 0.0,
        imbalance=_imbalance(slowest.seconds, seconds / ranks),
        rates=_rates(parts, slowest.seconds),
    )


def _imbalance(slowest: float, mean: float) -> float:
    return max(0.0, slowest / mean - 1) if mean else 0.0


def _rates(parts: Sequence[Section | RankSummary], seconds: float) -> results.Rates:
    flops, bytes, points = (sum(getattr(one, name) for one in parts) for name in ("flops", "bytes", "points"))
    return results.Rates.of(flops, bytes, points, seconds)
