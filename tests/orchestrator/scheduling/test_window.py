"""How many problems are open at once, when a call reads little of its arguments."""

import numpy as np

import warptune as wt
from support.planned import CARD, solver
from support.triton_kernels import shift, shift_arguments
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.commands import Prepare
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.storage.shapes import Shape
from warptune.tasks.runner.messages import RankInfo

GB = 10**9


def scheduler_for(operation, geometries, ranks, host_bytes):
    planner, scheduler = Planner({operation: list(map(Shape, geometries))}, Options(), print), Scheduler(timeout_s=30)
    list(planner.admit(*planner.device_ops(CARD), scheduler))
    scheduler.on_capacity(1, host_bytes, expects_ranks=False)
    for rank in range(ranks):
        scheduler.on_rank_ready(rank, RankInfo(device=CARD, host="", slot="", capacity_bytes=1 << 62), 0.0)
    return scheduler


def requested(scheduler):
    return [command for command in scheduler.step(0.0) if isinstance(command, Prepare)]


def lookups(arguments, solvers):
    return wt.Operation(
        name="lookup",
        fields={"n": int},
        arguments=arguments,
        reference=print,
        work=lambda g: wt.Work(bytes=4 * g.n),
        solvers=solvers,
    )


def test_the_shapes_of_a_triton_kernels_arguments_count_before_any_is_made():
    def arguments(g, rng):
        return shift_arguments(g, rng) | {"x": rng.random(GB // 4, np.float32)}

    kernel = wt.Triton(name="t", kernel=shift, params={"BLOCK": [64]}, grid=lambda g, c: 1)
    scheduler = scheduler_for(lookups(arguments, [kernel]), [{"n": n} for n in range(1, 20)], 8, 7 * GB)
    assert len({one.problem for one in requested(scheduler)}) == 3  # each takes its table twice


def test_what_one_geometry_took_beyond_its_work_is_expected_of_the_others():
    scheduler = scheduler_for(lookups(print, [solver()]), [{"n": n} for n in range(1, 20)], 1, 7 * GB)
    opened = []
    while commands := requested(scheduler):
        opened += commands
        for problem, seed in commands:
            scheduler.on_prepared(problem, seed, 2 * GB)
    assert len({one.problem for one in opened}) == 3
