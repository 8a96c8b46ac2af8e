"""Plans a tightly constrained space of 10^12 configs, and prints what it cost. Run as a process of its own."""

import itertools
import sys
import time

import warptune as wt
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.commands import Prepare
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.storage.shapes import Shape
from warptune.tasks.core.devices import Device
from warptune.tasks.runner.messages import RankInfo

PARAMS = {f"p{n}": range(10, 0, -1) for n in range(12)}
RULES = {
    "small sum": lambda g, c: 12 < sum(c.values()) <= 22,
    "divisor chain": lambda g, c: c.p0 < c.p11 and all(b % a == 0 for a, b in itertools.pairwise(c.values())),
    "by geometry": lambda g, c: sum(c.values()) <= 20 + g.n % 5,
}


def first_proposals_s(rule, geometries):
    """No default is valid, so that the search has nothing to start from."""
    started, device = time.process_time(), Device("cpu", "CPU", "", 1)
    solver = wt.Python(name="huge", call=print, params=PARAMS, valid=rule)
    operation = wt.Operation(name="huge", fields={"n": int}, arguments=print, reference=print, solvers=[solver])
    planner = Planner({operation: [Shape({"n": n}) for n in range(geometries)]}, Options(budget=30), print)
    scheduler, (device_op,) = Scheduler(timeout_s=30), planner.device_ops(device)
    list(planner.admit(device_op, scheduler))
    scheduler.on_rank_ready(0, RankInfo(device=device, host="", slot="", capacity_bytes=1 << 40), 0.0)
    opened = [scheduler.states[command.problem] for command in scheduler.step(0.0) if isinstance(command, Prepare)]
    if not opened or not all(state.pending for state in opened):
        sys.exit("the search proposed nothing")
    return time.process_time() - started


if __name__ == "__main__":
    for name, rule in RULES.items():
        seconds = [f"{first_proposals_s(rule, count):.2f} s for {count:,}" for count in (1, 1000)]
        print(f"  {name:14} {', '.join(seconds)} geometries")
    # ru_maxrss would count the parent's memory too.
    with open("/proc/self/status") as status:
        peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(f"  peak memory of the process: {peak_kb / 1024:.0f} MB")
