"""What tuning gains on the built-in operations: a Markdown table with one row for each.

    python benchmarks/operations.py [BUILT-IN]... [--device cpu|cuda] [--budget N] [--shapes FILE|k=v,...]... [--each]

Each operation is tuned from an empty db and binary cache. For each shape, the best config of our own solvers, the
default and `library` are then timed in alternation, by the clocks of retiming.py. Speed-ups are geometric means over
the shapes, and the rate is the median of the best config's. Status 1 if our own solvers leave a shape uncovered.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import retiming

import warptune as wt
from warptune.kernels import bind
from warptune.orchestrator.workload import make_workload
from warptune.storage.perfdb import PerfDb
from warptune.tasks.builtins import NAMES
from warptune.tasks.devices import local_devices
from warptune.tasks.loading import load_spec
from warptune.tasks.values import as_key, as_text, from_key

HEADERS = ("Operation", "Device", "Shapes", "Tuning time", "Over the default", "Over the library", "Typical rate")


def contestants(db, entry):
    """A solver and a config for "best", "default" and "library", as far as there is one that works."""
    key = as_key(entry.geometry)
    final = [final for final in db.finals() if final.geometry == key][-1]
    working = [trial for trial in db.trials() if trial.geometry == key and trial.time_us]
    # What the final says counts for more than the search's times.
    ranked = [one for group in (final.contestants, working) for one in sorted(group, key=lambda one: one.time_us)]
    found = {
        "best": next((one for one in [final.contestants[final.winner], *ranked] if one.solver != "library"), None),
        "default": None if final.default is None else final.contestants[final.default],
        "library": next((one for one in ranked if one.solver == "library"), None),
    }
    return {role: (one.solver, from_key(one.config)) for role, one in found.items() if one}


def retime(built_in, name, rank, cases):
    """For each geometry and its contestants, the microseconds of a call of each."""
    operation = next(operation for operation in load_spec(built_in) if operation.name == name)
    device = next(device for device in local_devices() if device.id == rank.device)
    if device.kind == "cpu":
        retiming.pin(tuple(map(int, re.findall(r"\d+", rank.slot))))
    clock = retiming.clock_for(device.kind)
    return [times_by_role(clock, operation, geometry, picks) for geometry, picks in cases]


def times_by_role(clock, operation, geometry, picks):
    values = clock.arguments(operation, geometry)
    # A config with two roles runs once: it is exactly as fast as itself.
    distinct = [pick for n, pick in enumerate(picks.values()) if pick not in list(picks.values())[:n]]
    times = clock.times_us([partial(bind(operation, *pick, geometry, clock.device), *values) for pick in distinct])
    return {role: times[distinct.index(pick)] for role, pick in picks.items()}


def measure(built_in, operation, geometries, options):
    """Gives the device, the seconds of tuning, and for each geometry that our own solvers cover its picks and times."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WARPTUNE_CACHE_DIR"], db, started = f"{folder}/cache", Path(folder, "db"), time.perf_counter()
        result = wt.tune(operation, shapes=geometries, db=db, device=options.device, budget=options.budget, ranks=1)
        tuning_s = time.perf_counter() - started
        for group in result.failures:
            warn(f"{operation.name}, {group.solver}: {group.count} {group.status}: {group.cause} ({group.example})")
        cases = [(entry.geometry, contestants(PerfDb.open(db), entry)) for entry in result.selected]
        cases = [(geometry, picks) for geometry, picks in cases if "best" in picks]
        if len(cases) < len(geometries):
            warn(f"{operation.name}: our own solvers have no working config for {len(geometries) - len(cases)} shapes")
        if not cases:
            return "", tuning_s, []
        times = retiming.apart(retime, built_in, operation.name, result.ranks[0], cases)
    return result.ranks[0].device, tuning_s, [(*case, some) for case, some in zip(cases, times, strict=True)]


def speed_up(results, rival):
    gains = [times_us[rival] / times_us["best"] for _, _, times_us in results if rival in times_us]
    if not gains:
        return "-"
    return f"{statistics.geometric_mean(gains):.2f}x" + (f" (of {len(gains)})" if len(gains) < len(results) else "")


def typical_rate(operation, results):
    """In points if it has them, else in flops if it does at least one for each byte, else in bytes."""
    works = [(operation.work_of(wt.Values(geometry)), times_us["best"]) for geometry, _, times_us in results]
    if any(work.points for work, _ in works):
        amount, unit = "points", "GPts/s"
    elif any(work.flops >= work.bytes for work, _ in works):
        amount, unit = "flops", "GFLOP/s"
    else:
        amount, unit = "bytes", "GB/s"
    rate = statistics.median(getattr(work, amount) / time_us / 1e3 for work, time_us in works)
    return f"{rate:,.0f} {unit}" if rate >= 100 else f"{rate:.3g} {unit}"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def warn(text):
    print(text, file=sys.stderr)


def report(built_in, options):
    """Returns whether every shape is covered."""
    is_covered = True
    for operation, shapes in make_workload(load_spec(built_in), options.shapes)[0].items():
        device, tuning_s, results = measure(built_in, operation, [shape.geometry for shape in shapes], options)
        is_covered &= len(results) == len(shapes)
        rows = [((operation.name, device, len(results), f"{tuning_s:.0f} s"), results)] if results else []
        for geometry, picks, times_us in results if options.each else ():
            solver, config = picks["best"]
            rows.append(((as_text(geometry), f"{solver} {as_text(config)}", 1, ""), [(geometry, picks, times_us)]))
        for cells, some in rows:
            print_row(*cells, speed_up(some, "default"), speed_up(some, "library"), typical_rate(operation, some))
    return is_covered


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("built_ins", nargs="*", metavar="BUILT-IN", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--budget", type=int, help="trials for each shape")
    parser.add_argument("--shapes", action="append", default=[], help="a file, or k=v,...; default: the built-in's")
    parser.add_argument("--each", action="store_true", help="also a row for each shape, with its best config")
    options = parser.parse_args()
    print_row(*HEADERS)
    print("|---" * len(HEADERS) + "|")
    try:
        covered = [report(built_in, options) for built_in in options.built_ins or NAMES]
    except wt.WarptuneError as error:
        sys.exit(str(error))
    return not all(covered)


if __name__ == "__main__":
    sys.exit(main())
