"""What tuning gains on the built-in operations: a Markdown table with one row for each.

    python benchmarks/operations.py [BUILT-IN]... [--device cpu|cuda|hip] [--budget N] [--shapes FILE|k=v,...]...

`warptune tune` tunes each operation from an empty db and binary cache. For each shape, the best config of our own
solvers, the default and `library` are then timed in alternation, by the clocks of retiming.py. Speed-ups are geometric
means over the shapes, and the rate is the median of the best config's.

Status 1 if our own solvers leave a shape uncovered, or if any result is wrong.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import retiming
import targets
from cold_runs import timed_run

import warptune as wt
from warptune.kernels import bind
from warptune.orchestrator.planning.workload import make_workload
from warptune.storage.db.perfdb import PerfDb
from warptune.tasks.builtins import NAMES
from warptune.tasks.core.devices import local_devices
from warptune.tasks.core.values import as_key, as_text, from_key
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.dataset.checks import custom_verdict
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.spec.tolerance import describe_mismatch

HEADERS = ("Operation", "Device", "Shapes", "Tuning time", "Over the default", "Over the library", "Typical rate")
UNSEEN_SEED = 2  # tuning draws its inputs with 0 and 1


def contestants(finals, trials, geometry):
    """A solver and a config for "best", "default" and "library", as far as there is one that works."""
    key = as_key(geometry)
    final = [final for final in finals if final.geometry == key][-1]
    working = [trial for trial in trials if trial.geometry == key and trial.time_us]
    # What the final says counts for more than the search's times.
    ranked = [one for group in (final.contestants, working) for one in sorted(group, key=lambda one: one.time_us)]
    found = {
        "best": next((one for one in [final.contestants[final.winner], *ranked] if one.solver != "library"), None),
        "default": None if final.default is None else final.contestants[final.default],
        "library": next((one for one in ranked if one.solver == "library"), None),
    }
    return {role: (one.solver, from_key(one.config)) for role, one in found.items() if one}


def retime(built_in, name, rank, cases, published):
    """For each geometry and its contestants, the microseconds of a call of each, and the published kernel's fault."""
    operation = next(operation for operation in load_spec(built_in) if operation.name == name)
    device = next(device for device in local_devices() if device.id == rank["device"])
    if device.kind == "cpu":
        retiming.pin(tuple(map(int, re.findall(r"\d+", rank["slot"]))))
    clock, table = retiming.clock_for(device.kind), published and wt.load(published, built_in, device=device.kind)
    results = []
    for geometry, picks in cases:
        values, fault = call_published(clock, table, operation, geometry) if table else (None, "")
        results.append((times_by_role(clock, operation, geometry, picks, values), fault))
    return results


def call_published(clock, table, operation, geometry):
    """Gives the arguments on the device, and how the outputs differ from the host's reference."""
    g, answer = wt.Values(geometry), table.select(operation, **geometry)
    dataset = make_dataset(operation, g, UNSEEN_SEED)
    given = {name: dataset.initial(name) for name in dataset.arguments}
    values = dict(zip(given, clock.place_all(given.values()), strict=True))
    table.kernel(operation, **geometry)(**values)
    got = {name: clock.fetch(values[name]) for name in dataset.expected}
    if answer.match != "exact":
        fault = f"the published file has no entry: {answer.why}"
    elif operation.check:
        fault = custom_verdict(operation, g, given | got, dataset.expected)
    else:
        expected, tolerances = dataset.expected, dataset.tolerances
        fault = "".join(describe_mismatch(name, got[name], expected[name], tolerances[name], None) for name in got)
    warn(f"{as_text(geometry)}: {answer.solver} {as_text(answer.config)}: {fault or 'right'}")
    return list(values.values()), fault


def times_by_role(clock, operation, geometry, picks, values):
    values = values or clock.arguments(operation, geometry)
    # A config with two roles runs once: it is exactly as fast as itself.
    distinct = [pick for n, pick in enumerate(picks.values()) if pick not in list(picks.values())[:n]]
    times = clock.times_us([partial(bind(operation, *pick, geometry, clock.device), *values) for pick in distinct])
    return {role: times[distinct.index(pick)] for role, pick in picks.items()}


def tune(built_in, operation, geometries, options, folder):
    """Gives the JSON of the run, and its seconds."""
    (folder / "shapes.json").write_text(json.dumps(geometries))
    out, tuning_s = timed_run(
        folder / "cache",
        *("-m", "warptune.cli", "tune", built_in, "--operation", operation.name, "--shapes", folder / "shapes.json"),
        *("--db", folder / "db", "--device", options.device, "--ranks", 1, "--json"),
        *(("--budget", options.budget) if options.budget else ()),
        allowed=(0, 1),  # 1 if a shape has no working config; the others are still worth measuring
    )
    result = json.loads(out)
    warn(f"{operation.name}: " + ", ".join(f"{phase} {s:.1f} s" for phase, s in result["profile"].items()))
    for group in result["failures"]:
        warn(operation.name + ", {solver}: {count} {status}: {cause} ({example})".format_map(group))
    return result, tuning_s


def measure(built_in, operation, geometries, options, folder):
    """Prints the operation's rows and figures, and returns whether every shape is covered and every result right."""
    result, tuning_s = tune(built_in, operation, geometries, options, folder)
    db, published = PerfDb.open(folder / "db"), folder / "tuned.json" if options.check else None
    finals, trials = list(db.finals()), list(db.trials())
    cases = [(entry["geometry"], contestants(finals, trials, entry["geometry"])) for entry in result["selected"]]
    cases = [(geometry, picks) for geometry, picks in cases if "best" in picks]
    wrong = sum(group["count"] for group in result["failures"] if group["status"] in ("wrong_result", "crashed"))
    is_sound, of_all = len(cases) == len(geometries) and not wrong, f"of {len(geometries)} shapes"
    covered = f"{operation.name}: our own solvers have a checked config for {len(cases)} {of_all}"
    targets.report(
        is_sound, f"{covered} after {tuning_s:.0f} s, and {wrong} trials were wrong or crashed", "all, and 0"
    )
    if not cases:
        return False
    if published:
        timed_run(folder / "cache", "-m", "warptune.cli", "publish", folder / "db", "-o", published)
    os.environ["WARPTUNE_CACHE_DIR"] = str(folder / "cache")
    rank = result["ranks"][0]
    times, faults = zip(*retiming.apart(retime, built_in, operation.name, rank, cases, published), strict=True)
    results = [(*case, some) for case, some in zip(cases, times, strict=True)]
    print_rows(operation, (operation.name, rank["device"], len(results), f"{tuning_s:.0f} s"), results, options.each)
    if published:
        right = faults.count("")
        is_sound &= right == len(geometries)
        targets.report(right == len(geometries), f"{operation.name}: table.kernel is right for {right} {of_all}", "all")
    if options.target:
        gains = gains_over("library", results)
        share = statistics.geometric_mean(gains) if gains else 0
        figure = f"{operation.name}: {share:.1%} of the library's speed, as a geometric mean over {len(gains)} {of_all}"
        targets.report(share >= options.target and len(gains) == len(geometries), figure, f"{options.target:.0%}")
    return is_sound


def gains_over(rival, results):
    return [times_us[rival] / times_us["best"] for _, _, times_us in results if rival in times_us]


def speed_up(results, rival):
    gains = gains_over(rival, results)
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


def print_rows(operation, title, results, each):
    rows = [(title, results)]
    for geometry, picks, times_us in results if each else ():
        solver, config = picks["best"]
        rows.append(((as_text(geometry), f"{solver} {as_text(config)}", 1, ""), [(geometry, picks, times_us)]))
    for cells, some in rows:
        print_row(*cells, speed_up(some, "default"), speed_up(some, "library"), typical_rate(operation, some))


def measure_all(options):
    for built_in in options.built_ins or [name for name in NAMES if name != "moe"]:  # which has its own benchmark
        for operation, shapes in make_workload(load_spec(built_in), options.shapes)[0].items():
            with tempfile.TemporaryDirectory() as folder:
                yield measure(built_in, operation, [dict(shape.geometry) for shape in shapes], options, Path(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("built_ins", nargs="*", metavar="BUILT-IN", help="default: all but moe")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda", "hip"])
    parser.add_argument("--budget", type=int, help="trials for each shape")
    parser.add_argument("--shapes", action="append", default=[], help="a file, or k=v,...; default: the built-in's")
    parser.add_argument("--each", action="store_true", help="also a row for each shape, with its best config")
    parser.add_argument("--check", action="store_true", help="publish, and check table.kernel on inputs that are new")
    parser.add_argument("--target", type=float, metavar="SHARE", help="of the library's speed")
    options = parser.parse_args()
    print_row(*HEADERS)
    print("|---" * len(HEADERS) + "|")
    try:
        are_sound = list(measure_all(options))
    except wt.WarptuneError as error:
        sys.exit(str(error))
    return not all(are_sound)


if __name__ == "__main__":
    sys.exit(main())
