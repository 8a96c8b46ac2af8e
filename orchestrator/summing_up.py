"""The parts of a run's result: winners, unsolved geometries, and the per-rank and global lines."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from warptune.orchestrator.problem import DeviceOperation, Problem
from warptune.orchestrator.results import GlobalLine, RankLine, Rates, Unsolved, Winner
from warptune.orchestrator.scheduling.contest import is_baseline
from warptune.storage.perfdb import PerfDb
from warptune.storage.selection import Selection
from warptune.tasks.records import Entry, Final, RankSummary
from warptune.tasks.values import as_key


def winners(db: PerfDb, device_ops: Sequence[DeviceOperation]) -> Iterator[Winner]:
    selection = Selection(db)
    problems = {(t.record.name, t.record.device, problem.key): problem for t in device_ops for problem in t.problems}
    entries = {(e.operation, e.device, as_key(e.geometry)): e for e in selection.entries(lambda *at: at in problems)}
    for place, problem in problems.items():
        if (entry := entries.get(place)) and entry.objective == problem.device_op.record.objective:
            yield _winner(problem, entry, selection.verdicts((*place, entry.cache, entry.objective))[0].final.record())


def unsolved(device_ops: Sequence[DeviceOperation], found: Sequence[Winner]) -> Iterator[Unsolved]:
    """A geometry that --time did not reach is not unsolved if the db already has its winner."""
    solved = {(winner.entry.operation, winner.entry.device, as_key(winner.entry.geometry)) for winner in found}
    for device_op in device_ops:
        for problem in device_op.problems:
            if problem.failure and not (
                problem.cut_short and (device_op.record.name, device_op.record.device, problem.key) in solved
            ):
                yield Unsolved(
                    operation=device_op.record.name,
                    device=device_op.record.device,
                    geometry=dict(problem.geometry),
                    reason=problem.failure.reason,
                    bad_spec=problem.failure.bad_spec,
                )


def rank_line(rank: RankSummary, sections: Mapping[str, float]) -> RankLine:
    return RankLine(
        rank=rank.rank,
        host=rank.host,
        device=rank.device,
        slot=rank.slot,
        trials=rank.trials,
        finals=rank.finals,
        restarts=rank.restarts,
        busy=rank.busy_s / rank.wall_s if rank.wall_s else 0.0,
        sections=sections,
        rates=Rates.of(rank.flops, rank.bytes, rank.points, rank.kernel_s),
        detail=rank.detail,
    )


def global_line(ranks: Sequence[RankSummary], measured: int, wall_s: float, setup_s: float) -> GlobalLine:
    work = [sum(getattr(rank, name) for rank in ranks) for name in ("flops", "bytes", "points")]
    mean_busy_s = statistics.fmean(rank.busy_s for rank in ranks) if ranks else 0.0
    return GlobalLine(
        wall_s=wall_s,
        setup_s=setup_s,
        trials_per_s=measured / wall_s,
        imbalance=max(rank.busy_s for rank in ranks) / mean_busy_s - 1 if mean_busy_s else 0.0,
        rates=Rates.of(work[0], work[1], work[2], wall_s),
        rates_without_setup=Rates.of(work[0], work[1], work[2], wall_s - setup_s),
    )


def _winner(problem: Problem, entry: Entry, final: Final) -> Winner:
    work, baselines = (
        problem.work,
        {solver.name for solver in problem.device_op.operation.solvers if is_baseline(solver)},
    )
    best_us = {one.solver: one.time_us for one in sorted(final.contestants, key=lambda one: -one.time_us)}
    return Winner(
        entry=entry,
        geometry=problem.text,
        rates=Rates.of(work.flops, work.bytes, work.points, entry.time_us / 1e6),
        baselines_us={solver: best_us[solver] for solver in sorted(baselines & best_us.keys())},
        tuned_us=min((time_us for solver, time_us in best_us.items() if solver not in baselines), default=None),
    )
