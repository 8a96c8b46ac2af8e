"""The real planner, scheduler and perf-db, for made-up solvers whose times a function gives."""

import warptune as wt
from support.recorded_spaces import PARAMS, bowl_us
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.simulation.simulator import Costs, Simulation
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.storage.shapes import Shape
from warptune.tasks.core.devices import Device
from warptune.tasks.core.records import Run, Trial
from warptune.tasks.runner.messages import Outcome

CARD, OTHER_CARD = Device("cuda", "Card", "sm_90", 100), Device("cuda", "Other", "sm_80", 50)


def solver(name="bowl", call=print, params=PARAMS, **others):
    return wt.Python(name=name, call=call, params=params, **others)


class Tuning:
    def __init__(self, offered, sizes=(11,), db=None, device=CARD, time_us=None, trial_s=0.01, **options):
        self.trial_s = trial_s
        self.time_us, self.trials = time_us or (lambda n, job: bowl_us(n, job.config)), []
        operation = wt.Operation(name="op", fields={"n": int}, arguments=print, reference=print, solvers=offered)
        planner = Planner({operation: [Shape({"n": n}) for n in sizes]}, Options(**options), print)
        scheduler, (self.device_op,) = Scheduler(timeout_s=30), planner.device_ops(device)
        db, records = db and PerfDb.create(db), [Run(state="started", operations=(self.device_op.record,))]
        self.states = list(planner.admit(self.device_op, scheduler, db))
        self.had_work = not scheduler.is_finished
        simulation = Simulation(scheduler, self, records.append, 1, Costs())
        simulation.tick_s = max(simulation.tick_s, trial_s)
        simulation.add_rank(device)
        simulation.run()
        self.trials = [record for record in records if isinstance(record, Trial)]
        self.best_us = [state.best_us for state in self.states]
        self.plan = scheduler.plans[0]
        if db:
            writer = RunWriter(db)
            for record in records:
                writer.add(record)
            writer.close()

    def compile(self, request):
        return f"{request.build.name} {request.config}", 0.0

    def trial(self, problem, job, rank):
        """`time_us` may give a status in place of a time."""
        time_us = self.time_us(problem.g.n, job)
        if isinstance(time_us, str):
            return Outcome(job.id, time_us), self.trial_s
        return Outcome(job.id, "ok", time_us, (time_us,)), self.trial_s
