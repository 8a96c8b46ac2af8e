"""SIMULATED: how busy the real scheduler keeps many ranks, in an exhaustive run of 50 ms trials.

    python benchmarks/scale.py SPACE.parquet --batch-ms 2.0 --trial-us 40

The configs' times are a recorded space's, scaled to that mean. The driver's costs are what driver.py prints, and the
scheduler's own CPU time, which grows with the ranks, is measured as it runs and added.
"""

import argparse
import statistics
import time

import pyarrow.parquet as pq

import warptune as wt
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.orchestrator.simulation.simulator import Costs, Simulation
from warptune.storage.shapes import Shape
from warptune.tasks.core.devices import Device
from warptune.tasks.runner.messages import Outcome

TRIAL_S, RUN_S, CONFIGS, COMPILE_S = 0.05, 90, 2000, 0.2
DEVICE = Device("cuda", "Simulated", "sm_90", 132)


class Recorded:
    def __init__(self, path):
        times = pq.read_table(path, columns=["time_us"])["time_us"].drop_null().to_pylist()
        self._times_us = [times[config * len(times) // CONFIGS] for config in range(CONFIGS)]
        self._scale = TRIAL_S / statistics.fmean(self._times_us)

    def compile(self, request):
        return str(request.config), COMPILE_S

    def trial(self, problem, job, rank):
        time_us = self._times_us[job.config["x"]]
        return Outcome(job.id, "ok", time_us, (time_us,)), self._scale * time_us


def simulate(world, ranks, costs):
    """Gives the busy share of the ranks and of the driver. There are four compilers to a rank."""
    solver = wt.Python(name="any", call=print, params={"x": range(CONFIGS)})
    operation = wt.Operation(name="any", fields={"n": int}, arguments=print, reference=print, solvers=[solver])
    shapes = [Shape({"n": n}) for n in range(max(1, round(ranks * RUN_S / TRIAL_S / CONFIGS)))]
    planner, scheduler = (
        Planner({operation: shapes}, Options(strategy="exhaustive"), print),
        Scheduler(timeout_s=30),
    )
    (device_op,) = planner.device_ops(DEVICE)
    device_op.builds[0].is_compiled = True
    list(planner.admit(device_op, scheduler))
    simulation, step = Simulation(scheduler, world, lambda _: None, 4 * ranks, costs), scheduler.step

    def charged_step(now):
        started = time.process_time()
        commands = step(now)
        simulation.spend(time.process_time() - started)
        return commands

    scheduler.step = charged_step
    for _ in range(ranks):
        simulation.add_rank(DEVICE)
    simulation.run()
    busy_s = statistics.fmean(rank.busy_s for rank in scheduler.ranks.values())
    return busy_s / simulation.now, simulation.driver_busy_s / simulation.now


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("space", help="a Parquet file with a time_us column, such as a perf-db's trials")
    parser.add_argument("--batch-ms", type=float, required=True)
    parser.add_argument("--trial-us", type=float, required=True)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256, 512])
    options = parser.parse_args()
    # A measured batch was one call and one report.
    costs = Costs(call_s=options.batch_ms / 2e3, trial_s=options.trial_us / 1e6, latency_s=0.001, setup_s=0.05)
    print("ranks  ranks busy  driver busy  (simulated)")
    for ranks in options.ranks:
        busy, driver = simulate(Recorded(options.space), ranks, costs)
        print(f"{ranks:5}  {busy:10.1%}  {driver:11.1%}", flush=True)


if __name__ == "__main__":
    main()
