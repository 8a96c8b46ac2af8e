"""Which rank gets which work, and in batches of what size."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from warptune.orchestrator.problem import Measurement, Problem, Stage, Task
from warptune.orchestrator.scheduling.ledger import RankAccount
from warptune.tasks.dataset import RECHECK_SEED, SEARCH_SEED
from warptune.tasks.messages import Batch, Job
from warptune.tasks.records import Objective

BATCHES_PER_RANK = 2  # the second hides the round trip to the driver
# With many ranks, batches and reports grow longer, so that the driver's calls per second stay about the same.
_BATCH_S, _BATCH_S_PER_RANK = 0.25, 0.016
_REPORTS_PER_BATCH, _LONGEST_SILENCE_S = 2.5, 1.0
_LAST_BATCHES = 4
_FIRST_BATCH = 4
_LARGEST_BATCH = 512
# When compilers set the pace, single trials would cost more in calls than in measuring.
_WORTHWHILE_BATCH = 8
_LINGER_S = 1.0


class Purpose(Enum):
    SEARCH = auto()
    FINAL = auto()
    PROBE = auto()  # part of a final, to find out what killed it
    CONTROL = auto()


class SuspectedFailure(NamedTuple):
    """A failure that may yet turn out to be the rank's."""

    task: Task
    measurement: Measurement
    final: bool


@dataclass(eq=False, slots=True)
class InFlightBatch:
    """A batch that a rank has not finished."""

    problem: Problem
    tasks: dict[int, Task]  # without a result yet, by id
    purpose: Purpose
    peers: Sequence["Rank"] = ()  # whose devices it uses too
    suspects: Sequence[SuspectedFailure] = ()  # that this control decides
    seconds: float = 0.0  # of the rank's time, so far

    @property
    def final(self) -> bool:
        return self.purpose in (Purpose.FINAL, Purpose.PROBE)

    def settle(self, task: Task) -> None:
        """Takes a task out. One that leaves a final ends it."""
        self.tasks = {} if self.final else {id: other for id, other in self.tasks.items() if other is not task}


@dataclass(eq=False)
class Rank:
    account: RankAccount
    node: str = ""
    shares_cores: bool = False  # with compilers
    up: bool = True
    lent: bool = False  # to a trial that takes several devices, or waiting to be
    batches: deque[InFlightBatch] = field(default_factory=deque)
    releases: list[int] = field(default_factory=list)
    strikes: int = 0  # deaths in a row that no config or geometry explains
    suspects: list[SuspectedFailure] = field(default_factory=list)

    @property
    def number(self) -> int:
        return self.account.number

    def take_suspects(self) -> list[SuspectedFailure]:
        suspects, self.suspects = self.suspects, []
        return suspects


def has_work(problem: Problem, now: float, compile_room: int) -> bool:
    if not problem.datasets.get(SEARCH_SEED):
        return False
    if problem.stage == Stage.FINAL:
        return bool(problem.finalists) and not problem.compiling and problem.datasets.get(RECHECK_SEED, False)
    if problem.yields_to_finals:
        return False
    lingers = (
        problem.device_op.ignores_results
        and problem.compiling >= compile_room
        and now - problem.dispatched_at < _LINGER_S
    )
    return len(problem.ready) >= (_WORTHWHILE_BATCH if lingers else 1)


def choose(rank: Rank, problems: Iterable[Problem], awaits_quiet: bool, in_turn: bool) -> Problem | None:
    """The oldest problem whose arrays the rank has; else one that no rank has; else the fullest, to steal from.

    With `in_turn`, the first two kinds count alike. With `awaits_quiet`, no final shares its cores with compilers.
    """
    unheld = fullest = None
    most = 0.0
    for problem in problems:
        if problem.stage == Stage.FINAL and rank.shares_cores and awaits_quiet:
            continue
        if rank.number in problem.holders or (in_turn and not problem.holders):
            return problem
        if not problem.holders:
            unheld = unheld or problem
        elif (backlog := (len(problem.ready) or len(problem.finalists)) / len(problem.holders)) > most:
            fullest, most = problem, backlog
    return unheld or (None if rank.batches else fullest)


def batch_seconds(ranks: int, last_problems: Iterable[Problem] | None) -> float:
    """`last_problems`: those that are open, once no other waits. Batches then shrink with what is left."""
    seconds = _BATCH_S_PER_RANK * ranks
    if seconds > _BATCH_S and last_problems is not None:
        left_s = sum((problem.planned - problem.spent) * (problem.trial_s or 1.0) for problem in last_problems)
        seconds = min(seconds, max(seconds / _LAST_BATCHES, left_s / (ranks * _LAST_BATCHES)))
    return max(_BATCH_S, seconds)


def take_batch(problem: Problem, ranks: int, seconds: float) -> list[Task]:
    """Long enough to hide the call, and near the end short enough for the ranks to finish together."""
    if problem.stage == Stage.FINAL:
        finalists, problem.finalists = problem.finalists, []
        return finalists
    size = _FIRST_BATCH if problem.trial_s is None else int(seconds / max(problem.trial_s, 1e-9))
    size = max(1, min(size, _LARGEST_BATCH, math.ceil(len(problem.ready) / min(ranks, len(problem.holders) + 1))))
    return [problem.ready.popleft() for _ in range(size)]


def pick_gang(leader: Rank, ranks: Sequence[Rank], width: int) -> list[Rank]:
    """`width` ranks, on as few nodes as may be: the fullest first, and of equals the leader's own."""
    nodes: dict[str, list[Rank]] = {leader.node: []}
    for rank in sorted(ranks, key=lambda rank: (rank.lent, len(rank.batches))):
        nodes.setdefault(rank.node, []).append(rank)
    return [rank for node in sorted(nodes.values(), key=lambda node: -min(len(node), width)) for rank in node][:width]


def board(rank: Rank, batch: InFlightBatch, ranks: int) -> Batch:
    problem = batch.problem
    rank.batches.append(batch)
    if batch.purpose != Purpose.CONTROL:
        problem.holders.add(rank.number)
    releases, rank.releases = rank.releases, []
    return Batch(
        problem=problem.id,
        operation=problem.device_op.operation.name,
        geometry=problem.geometry,
        jobs=tuple(map(_job, batch.tasks.values())),
        leader_us=None if batch.purpose == Purpose.CONTROL else problem.best_us,
        final=batch.final,
        with_energy=problem.device_op.record.objective == Objective.ENERGY and batch.purpose != Purpose.CONTROL,
        release=tuple(releases),
        report_every_s=min(_LONGEST_SILENCE_S, batch_seconds(ranks, None) / _REPORTS_PER_BATCH),
    )


def _job(task: Task) -> Job:
    build = task.problem.device_op.builds[task.candidate.solver]
    config = vars(build.space.values(task.candidate.config))
    is_default = task.candidate in task.problem.defaults
    return Job(task.id, build.name, config, task.binary, task.launches, is_default, task.workspace)
