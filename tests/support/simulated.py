"""The real planner and scheduler, on a made-up operation in a simulated cluster that has faults."""

import random
import zlib

import warptune as wt
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.simulation.simulator import Costs, SimulatedProcess, Simulation
from warptune.storage.shapes import Shape
from warptune.tasks.core.devices import Device
from warptune.tasks.core.records import Final, Trial
from warptune.tasks.core.values import from_key
from warptune.tasks.runner.messages import GeometryFailure, Outcome, PostMortem, Report

FAST, SLOW = Device("cuda", "Fast", "sm_90", 100), Device("cuda", "Slow", "sm_80", 50)
OPERATION_NAME = "toy"
NO_COMPILER = GeometryFailure("the C compiler cannot build a small library", bad_spec=True, bad_machine=True)
NO_ROOM = GeometryFailure("it does not fit in the device's memory")  # which could be the geometry's fault


def operation(configs):
    solver = wt.Python(name="toy", call=print, params={"x": range(configs)}, applies=lambda g: g.n > 0)
    return wt.Operation(name=OPERATION_NAME, fields={"n": int}, arguments=print, reference=print, solvers=[solver])


class Toy:
    """Each device has its own best config. With `traps`, some configs fail in each way."""

    def __init__(self, configs, trial_s=0.02, compile_s=0.05, traps=False):
        self.configs, self.trial_s, self.compile_s, self.traps = configs, trial_s, compile_s, traps
        self.slow_ranks, self.broken_ranks = set(), set()

    def status(self, x):
        kinds = {3: "compile_error", 5: "wrong_result", 7: "crashed"}
        return kinds.get(x % 11, "ok") if self.traps else "ok"

    def time_us(self, device, n, x):
        return 100 * n * (1 + (x + zlib.crc32(f"{device}{n}".encode())) % self.configs / 10)

    def best(self, device, n):
        return min((x for x in range(self.configs) if self.status(x) == "ok"), key=lambda x: self.time_us(device, n, x))

    def compile(self, request):
        return "" if self.status(request.config) == "compile_error" else f"binary{request.config}", self.compile_s

    def trial(self, problem, job, rank):
        x, slowness = job.config["x"], 4 if rank in self.slow_ranks else 1
        status = "wrong_result" if rank in self.broken_ranks else self.status(x)
        time_us = slowness * self.time_us(problem.device_op.record.device, problem.g.n, x) if status == "ok" else None
        return Outcome(job.id, status, time_us, (time_us,) if time_us else ()), slowness * self.trial_s


class Cluster(Simulation):
    patience_s = 150

    def __init__(self, world, shapes, devices=(FAST,), compilers=2, costs=None, deadline=None, db=None, **options):
        options = Options(**{"strategy": "exhaustive", "time_s": deadline} | options)
        shapes = [shape if isinstance(shape, Shape) else Shape({"n": shape}) for shape in shapes]
        planner = Planner({operation(world.configs): shapes}, options, print)
        scheduler = Scheduler(timeout_s=30, deadline=deadline)
        for device_op in (device_op for device in devices for device_op in planner.device_ops(device)):
            device_op.builds[0].is_compiled = world.compile_s > 0
            list(planner.admit(device_op, scheduler, db))
        self.stored = []
        self.lose_dataset = False
        self.sick = {}  # by rank, the failure with which it answers every batch
        super().__init__(scheduler, world, self.stored.append, compilers, costs or Costs(call_s=0.001, latency_s=0.001))

    @property
    def trials(self):
        return [record for record in self.stored if isinstance(record, Trial)]

    @property
    def winners(self):
        finals = [record for record in self.stored if isinstance(record, Final)]
        return [(f.device, from_key(f.geometry)["n"], from_key(f.contestants[f.winner].config)["x"]) for f in finals]

    def reports(self, rank, batch):
        """A crashing config takes the process with it, and the results that it has not sent."""
        process = self.processes[rank]
        if rank in self.sick:
            yield 0.001, Report(last=True, failure=self.sick[rank])
            return
        if self.lose_dataset:
            self.lose_dataset = False
            yield 0.1, Report(last=True, lost_dataset=0)
            return
        for seconds, report in super().reports(rank, batch):
            for outcome in report.outcomes:
                process.jobs = [*getattr(process, "jobs", ()), outcome.job]
                process.problem = batch.problem
                if outcome.status == "crashed":
                    self.crash(rank, doubtful=False)
                    return
            yield seconds, report

    def crash(self, rank, doubtful=True, comes_back=True, after_s=1.0):
        """By default, as when something outside kills the process in the middle of an innocent config."""
        if (process := self.processes.pop(rank, None)) is None:
            return
        jobs = getattr(process, "jobs", [None])
        death = PostMortem(
            job=jobs[-1],
            problem=getattr(process, "problem", None),
            first=len(jobs) == 1,
            status="crashed",
            doubtful=doubtful,
        )

        def if_still_there(event):
            return lambda: self.scheduler.ranks[rank].left_at is None and event()

        def restart():
            self.processes[rank] = SimulatedProcess()
            self.scheduler.on_rank_restarted(rank, death)

        self.answer(0.01, if_still_there(lambda: self.scheduler.on_rank_down(rank)))
        self.answer(
            after_s, if_still_there(restart if comes_back else lambda: self.scheduler.on_rank_lost(rank, "lost"))
        )

    def take_away(self, ranks, for_s):
        """As when a node is preempted. It comes back as a new one."""
        for rank in ranks:
            self.processes.pop(rank, None)
            self.scheduler.on_rank_lost(rank, "taken away")
            self.answer(for_s, lambda device=self.scheduler.ranks[rank].info.device: self.add_rank(device))

    def give_back(self, rank):
        """Releases a rank once the scheduler can spare it."""
        if self.scheduler.ranks[rank].left_at is not None or rank not in self.processes:
            return
        if self.scheduler.can_spare([rank]):
            del self.processes[rank]
            self.scheduler.release(rank)
        else:
            self.answer(0.2, lambda: self.give_back(rank))

    def freeze(self, rank):
        """Nothing is heard of it for a minute."""
        if self.processes.pop(rank, None):
            self.answer(
                60,
                lambda: self.scheduler.ranks[rank].left_at is None and self.scheduler.on_rank_lost(rank, "frozen"),
            )


def troubled(seed):
    """A cluster with a random schedule of faults. Each device's first rank is healthy, though it may crash or go."""
    rng = random.Random(seed)
    world = Toy(
        rng.randint(1, 24), rng.choice([0.002, 0.05, 0.3]), rng.choice([0, 0.01, 0.3]), traps=rng.random() < 0.7
    )
    devices = [FAST, SLOW][: rng.randint(1, 2)]
    cluster = Cluster(
        world,
        range(1, rng.randint(2, 5)),
        devices,
        rng.randint(1, 4),
        budget=world.configs,
        strategy=rng.choice(["exhaustive", "random"]),
    )
    keepers = [cluster.add_rank(device) for device in devices]
    others = [cluster.add_rank(rng.choice(devices)) for _ in range(rng.randint(0, 5))]
    horizon = world.configs * (world.trial_s + world.compile_s) + 0.05
    for rank in rng.sample(keepers + others, rng.randint(0, len(keepers + others))):
        cluster.at(rng.uniform(0, horizon), lambda rank=rank: cluster.crash(rank))
    for rank in others:
        fault = rng.choice(
            [lambda _: None, cluster.freeze, lambda rank: cluster.crash(rank, comes_back=False, after_s=13)]
        )
        cluster.at(rng.uniform(0, horizon), lambda rank=rank, fault=fault: fault(rank))
    node, sickness = others[: rng.randint(0, len(others))], rng.choice([None, NO_COMPILER, NO_ROOM])
    if sickness:
        cluster.at(rng.choice([0, rng.uniform(0, horizon)]), lambda: cluster.sick.update(dict.fromkeys(node, sickness)))
    if rng.random() < 0.5:  # with only refusing ranks left, nothing would show that they are wrong
        pool = others if sickness is NO_ROOM else keepers + others
        gone, for_s = rng.sample(pool, rng.randint(0, len(pool))), rng.uniform(0, 30)
        cluster.answer(rng.uniform(0, horizon), lambda: cluster.take_away(gone, for_s))
    for rank in others:
        cluster.answer(rng.uniform(0, 2 * horizon), lambda rank=rank: cluster.give_back(rank))
    for _ in range(rng.randint(0, 2)):
        cluster.answer(rng.uniform(0, horizon), lambda device=rng.choice(devices): cluster.add_rank(device))  # noqa: B008
        cluster.at(rng.uniform(0, horizon), lambda: setattr(cluster, "lose_dataset", True))
    return cluster
