"""The tuned `topk` against torch.topk, and its learned rule against a rule of thumb.

    python benchmarks/topk.py [--device cpu] [--small]

Two sets of geometries are tuned apart. The rule is published from the first and judged on the second, against "sort if
one row of 10,000 or more, otherwise radix select", which is given the best config of whichever it names. All times
are taken again here, in alternation, on plain normal values, by the clocks of retiming.py.

On a CPU, which has no target, `library` stands for the sort and `filter` for radix select. torch gets one thread, as
`filter` has. Without torch, topk's `library` stands in, and meets no target.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import retiming
import targets

import warptune as wt
from warptune.kernels import bind
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.publish.gate import prepare
from warptune.tasks.builtins.topk import topk
from warptune.tasks.core.values import as_key, from_key

TARGET = 2.0
FITTED = [
    *((1, length, k) for length in (3000, 30_000, 300_000, 10_000_000) for k in (10, 1000)),
    *((16, length, k) for length in (2048, 32_768, 524_288) for k in (8, 256)),
    *((256, length, k) for length in (512, 16_384) for k in (4, 128)),
    *((4096, length, k) for length in (256, 2048) for k in (8, 64)),
]
HELD_OUT = [
    *((1, 10_000, 10), (1, 100_000, 500), (1, 1_000_000, 100), (4, 5000, 20), (8, 1_000_000, 10), (32, 50_257, 200)),
    *((64, 128_256, 50), (128, 1000, 5), (512, 8192, 32), (1024, 1024, 100), (2048, 384, 6)),
]
SMALL_FITTED, SMALL_HELD_OUT = [(1, 40, 4), (2, 64, 4)], [(2, 48, 4)]


class Roles(NamedTuple):
    solvers: tuple[str, ...]
    sorts: tuple[str, ...]
    selects: tuple[str, ...]


ROLES = {
    "cuda": Roles(("sort", "single_block", "multi_block", "warp"), ("sort",), ("single_block", "multi_block")),
    "cpu": Roles(("filter", "library"), ("library",), ("filter",)),
}


def our_call(clock, geometry, solver, config, x):
    """A function of no arguments, and the values and indices that it writes."""
    g = wt.Values(geometry)
    outputs = [clock.place(np.zeros((g.rows, g.k), dtype)) for dtype in (np.float32, np.int64)]
    return partial(bind(topk, solver, config, geometry, clock.device), *outputs, x, g.rows, g.length, g.k, 1), *outputs


def peer_call(clock, geometry, x):
    if torch := retiming.import_torch(clock.device.kind):
        torch.set_num_threads(1)
        return partial(torch.topk, torch.from_numpy(x).to(clock.device.kind), geometry["k"], sorted=True)
    return our_call(clock, geometry, "library", {}, clock.place(x))[0]


def tune(kind, sizes, db, search):
    shapes = [{"rows": rows, "length": length, "k": k} for rows, length, k in sizes]
    result = wt.tune("topk", shapes=shapes, solvers=ROLES[kind].solvers, db=db, device=kind, **search)
    for group in result.failures:
        print(f"{group.count} trials of {group.solver} failed ({group.status}): {group.cause}, as in {group.example}")
    if result.unsolved:
        sys.exit(f"No working config: {result.unsolved}")
    return sorted(result.selected, key=lambda entry: [entry.geometry[name] for name in ("rows", "length", "k")])


def retime(clock, geometry, picks):
    """Microseconds of the peer, and of each pick: a solver and a config's key. Each must agree with a sort."""
    g = wt.Values(geometry)
    x = np.random.default_rng(0).standard_normal((g.rows, g.length), np.float32)
    calls, on_device = {"peer": peer_call(clock, geometry, x)}, clock.place(x)
    expected = {"values": np.sort(x)[:, ::-1][:, : g.k]}
    for solver, config in set(picks):
        calls[solver, config], values, indices = our_call(clock, geometry, solver, from_key(config), on_device)
        calls[solver, config]()
        if fault := topk.check(g, {"x": x, "values": clock.fetch(values), "indices": clock.fetch(indices)}, expected):
            sys.exit(f"{solver} {config} is wrong on {geometry}: {fault}")
    return dict(zip(calls, clock.times_us(calls.values()), strict=True))


def best_of_each_solver(trials, geometry):
    timed = (trial for trial in trials if trial.time_us and trial.geometry == as_key(geometry))
    return {one.solver: (one.solver, one.config) for one in sorted(timed, key=lambda one: -one.time_us)}


def speed_up(entry, times, rest=""):
    ours, size = times[entry.solver, as_key(entry.config)], "{rows} x {length}, k={k}".format_map(entry.geometry)
    print(f"{size:26}{entry.solver:14}{ours:10.1f}{times['peer']:10.1f}{times['peer'] / ours:8.2f}{rest}", flush=True)
    return times["peer"] / ours


def judge(clock, entry, trials, table):
    """The speed-up over the peer, and the shares of time that the learned rule and the rule of thumb lose."""
    geometry, best = entry.geometry, best_of_each_solver(trials, entry.geometry)
    answer = table.select("topk", **geometry)
    if answer.match != "predicted":
        sys.exit(f"The rule predicts nothing for {geometry}: {answer.why}")
    learned = (answer.solver, as_key(answer.config))
    picks = [(entry.solver, as_key(entry.config)), learned, *best.values()]
    times = retime(clock, geometry, picks)
    roles = ROLES[clock.device.kind]
    named = roles.sorts if geometry["rows"] == 1 and geometry["length"] >= 10_000 else roles.selects
    by_thumb = min((best[solver] for solver in named if solver in best), key=times.get)
    losses = [1 - min(map(times.get, picks)) / times[pick] for pick in (learned, by_thumb)]
    rest = f"   {learned[0]:13}{losses[0]:4.0%}   {by_thumb[0]:13}{losses[1]:4.0%}"
    return speed_up(entry, times, rest), *losses


def measure(kind, folder, is_small):
    peer = "torch" if retiming.import_torch(kind) else "library"
    search = {"budget": len(ROLES[kind].solvers)} if is_small else {"strategy": "exhaustive"}
    fitted = tune(kind, SMALL_FITTED if is_small else FITTED, folder / "fitted", search)
    held_out = tune(kind, SMALL_HELD_OUT if is_small else HELD_OUT, folder / "held-out", search)
    prepare(PerfDb.open(folder / "fitted"), folder / "tuned.json").write()
    table, trials = wt.load(folder / "tuned.json", topk, device=kind), list(PerfDb.open(folder / "held-out").trials())

    clock = retiming.clock_for(kind)  # only now, so that the ranks had the GPU to themselves
    print(f"{clock.device.id}\n{'':26}{'winner':14}{'us':>10}{peer:>10}{'ratio':>8}   {'learned':20}rule of thumb")
    ratios = [speed_up(one, retime(clock, one.geometry, [(one.solver, as_key(one.config))])) for one in fitted]
    more_ratios, *losses = zip(*(judge(clock, entry, trials, table) for entry in held_out), strict=True)
    ratio, (learned, by_thumb) = statistics.geometric_mean([*ratios, *more_ratios]), map(statistics.fmean, losses)
    speed = (
        f"topk: {ratio:.2f} times as fast as {peer}, as a geometric mean of {len(fitted) + len(held_out)} geometries"
    )
    rule = f"on {len(held_out)} held out, the learned rule loses {learned:.1%}, and the rule of thumb {by_thumb:.1%}"
    if kind == "cuda":
        targets.report(peer == "torch" and ratio >= TARGET, speed, f"{TARGET:g} times torch")
        targets.report(learned < by_thumb, rule, "less")
    else:
        print(speed, rule, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this script")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(options.device, Path(folder), options.small)


if __name__ == "__main__":
    main()
