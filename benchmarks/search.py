"""How close the search comes to the optimum of recorded spaces, beside Kernel Tuner's strategies, and what it costs.

    python benchmarks/search.py FOLDER [--seeds 30] [--bayesian-seeds 10] [--only 1 2] [--alone] [--synthetic]

FOLDER holds recorded Parquet spaces (docs/search.md). It needs no GPU. Status 1 if a target is missed.
Part 5 is simulated; `against_kernel_tuner.py sgemm --search` measures the same thing on a GPU.
"""

import argparse
import math
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from searching.peer import STRATEGIES, Peer, curve, trials_to_reach
from searching.synthetic import synthetic_spaces
from threadpoolctl import threadpool_limits

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.search.effort import EFFORTS
from warptune.orchestrator.search.protocol import Candidate, Hint
from warptune.orchestrator.simulation.replay import SimulatedMachine, replay, trial_s
from warptune.orchestrator.simulation.simulator import Costs
from warptune.storage.replay_spaces import read_space
from warptune.tasks.core.values import as_key

LONE_BUDGET, SHARED_BUDGET, HELD_OUT_BUDGET, SCALING_BUDGET = 100, 30, 10, 15
LONE_FEW, SHARED_FEW = 40, 12
GPU_HOST = SimulatedMachine(compilers=15, costs=Costs(call_s=0.001, latency_s=0.001, setup_s=0.05, model_job_s=0.008))
START_UP_S = 8.0  # assumed, like GPU_HOST's costs
PEER_LONGEST, QUALITY = 1500, 0.99
missed = []


def target(what, value, bound, *, at_most=False, digits=3):
    is_met = value <= bound if at_most else value >= bound
    missed.extend([] if is_met else [what])
    verdict = "met" if is_met else "MISSED"
    print(f"  {what}: {value:.{digits}f} (target: {'at most' if at_most else 'at least'} {bound:g}) {verdict}")


def table(headers, rows):
    """Prints each row, and gives the columns' means."""
    means = np.mean(list(rows.values()), axis=0)
    print(f"  {'':22}", *(f"{header:>10}" for header in headers))
    for name, row in (*rows.items(), ("mean", means)):
        print(f"  {name:22}", *(f"{value:10.3f}" for value in row))
    return dict(zip(headers, means, strict=True))


def peer_fractions(space, budget, options):
    """By strategy."""
    if options.alone:
        return [math.nan] * len(STRATEGIES)
    found = {strategy: [] for strategy in STRATEGIES}
    for number, geometry in enumerate(space.geometries):
        peer, optimum_us = Peer(space.solvers[0], geometry), space.optimum_us(geometry)
        for strategy, fractions in found.items():
            for seed in range(options.bayesian_seeds if strategy == "Bayesian" else options.seeds):
                tried = peer.tune(strategy, budget, 1000 * number + seed)
                fractions.append(optimum_us / min(one.time_us or math.inf for one in tried))
    return [np.mean(fractions) for fractions in found.values()]


def lone(spaces, options):
    print(f"1. One geometry, {LONE_BUDGET} trials, and warptune's first {LONE_FEW}")
    rows, curves = {}, []
    for space in spaces:
        (geometry,) = space.geometries
        runs = [replay(space, Options(budget=LONE_BUDGET, seed=seed)) for seed in range(options.seeds)]
        curves += [curve(space, geometry, [s.trial.time_us for s in run.steps], LONE_BUDGET) for run in runs]
        ours = np.mean([run.fractions[geometry] for run in runs])
        rows[space.operation] = [*peer_fractions(space, LONE_BUDGET, options), ours]
        rows[space.operation].append(np.mean(curves[-options.seeds :], axis=0)[LONE_FEW - 1])
    means = table([*STRATEGIES, "warptune", "few"], rows)
    target("fraction of the optimum", means.pop("warptune"), 0.975)
    target(f"after {LONE_FEW} trials", means.pop("few"), 0.93)
    if options.alone:
        return
    best = max(means, key=means.get)
    needed = next((n for n, mean in enumerate(np.mean(curves, axis=0), 1) if mean >= means[best]), math.inf)
    target(f"trials to match Kernel Tuner's best, {best}", needed, 40, at_most=True, digits=0)


def shared(spaces, options):
    print(f"2. Many geometries, {SHARED_BUDGET} trials each; a run's `worst` geometry; and a `few`: {SHARED_FEW}")
    rows, means = {}, []
    for space in spaces:
        runs = (replay(space, Options(budget=SHARED_BUDGET, seed=seed)) for seed in range(options.seeds))
        fractions = np.array([list(run.fractions.values()) for run in runs])
        ours = [fractions.mean(), fractions.min(axis=1).mean()]
        few = (replay(space, Options(budget=SHARED_FEW, seed=seed)) for seed in range(options.seeds))
        ours.append(np.mean([list(run.fractions.values()) for run in few]))
        rows[space.operation] = [*peer_fractions(space, SHARED_BUDGET, options), *ours]
        means.append([fractions.mean(axis=1), fractions.min(axis=1)])
    columns = table([*STRATEGIES, "warptune", "worst", "few"], rows)
    errors = np.mean(means, axis=0).std(axis=1) / math.sqrt(max(options.seeds - 1, 1))
    target(f"fraction of the optimum (standard error {errors[0]:.4f})", columns["warptune"], 0.985, digits=4)
    target(f"on the worst geometry (standard error {errors[1]:.4f})", columns["worst"], 0.92, digits=4)
    target(f"with {SHARED_FEW} trials each", columns["few"], 0.95, digits=4)


def held_out(spaces, options):
    print(f"3. A new geometry, {HELD_OUT_BUDGET} trials, with the others fully known. Each is held out equally often")
    rows = {}
    for space in spaces:
        hints = {
            key: [Hint(geometry, Candidate(0, c), one.time_us) for c, one in space.solvers[0].readings[key].items()]
            for key, geometry in space.geometries.items()
        }
        runs = []
        for seed, key in enumerate([*hints] * math.ceil(options.seeds / len(hints))):
            alone = replace(space, geometries={key: space.geometries[key]})
            known = [hint for other in hints if other != key for hint in hints[other]]
            settings = Options(budget=HELD_OUT_BUDGET, seed=seed)
            runs.append([replay(alone, settings, hints=given).fractions[key] for given in ((), known)])
        rows[space.operation] = np.mean(runs, axis=0)
    target("fraction of the optimum", table(["empty db", "warptune"], rows)["warptune"], 0.97)


def multiplied(space, count):
    """With `count` geometries, each near a recorded one, whose times it takes."""
    rng, solver, geometries, readings = random.Random(0), space.solvers[0], {}, {}
    for key in rng.choices(list(space.geometries), k=count):
        geometry = {
            name: value if isinstance(value, str | bool) else value * rng.uniform(0.8, 1.25)
            for name, value in space.geometries[key].items()
        }
        geometries[as_key(geometry)], readings[as_key(geometry)] = geometry, solver.readings[key]
    return replace(space, geometries=geometries, solvers=[replace(solver, readings=readings)])


def cost(spaces, _):
    space, costs_ms = largest(spaces), {}
    print(f"4. CPU time of a whole replay, scheduler included: {space.operation}, {SCALING_BUDGET} trials each")
    for count in (10, 100, 1000):
        many, started = multiplied(space, count), time.process_time()
        run = replay(many, Options(budget=SCALING_BUDGET))
        costs_ms[count] = 1e3 * (time.process_time() - started) / len(run.steps)
        quality = np.mean(list(run.fractions.values()))
        print(f"  {count:5,} geometries: {costs_ms[count]:.2f} ms per trial, {quality:.3f} of the optimum")
    target("ms per trial", max(costs_ms.values()), 5, at_most=True, digits=2)
    print(f"  a trial at 1,000 geometries costs {costs_ms[1000] / costs_ms[100]:.2f} times one at 100")
    print("  CPU time to plan 10^12 tightly constrained configs and propose the first (targets: 2 s, 300 MB)")
    subprocess.run([sys.executable, Path(__file__).with_name("searching") / "huge.py"], check=True)


def simulated_time(spaces, options):
    space = largest(spaces)
    print(f"5. SIMULATED from the recorded compile and trial times, not measured: {space.operation}, no budget")
    print(f"  warptune has one GPU, {GPU_HOST.compilers} compilers, and {START_UP_S:g} s assumed for start-up")
    runs = [replay(space, Options(seed=seed), GPU_HOST) for seed in range(options.simulated_seeds)]
    quality = np.mean([list(run.fractions.values()) for run in runs])
    our_s = START_UP_S + np.mean([run.seconds for run in runs])
    trials, binaries = np.mean([(len(run.steps), run.compiled) for run in runs], axis=0)
    print(f"  warptune, {options.simulated_seeds} seeds: {trials:.0f} trials, {binaries:.0f} binaries")
    target("fraction of the optimum when it stops, simulated", quality, QUALITY)
    target("seconds, simulated", our_s, 20, at_most=True, digits=1)
    for strategy in () if options.alone else ("genetic", "Bayesian"):
        reached, tried = trials_to_reach(space, strategy, quality, PEER_LONGEST)
        their_s = sum(one.compile_s + trial_s(one) for one in tried)
        print(
            f"  Kernel Tuner, {strategy}, one seed, {len(tried)} trials: {reached:.3f} "
            f"in {their_s:.0f} s, {their_s / our_s:.0f} times as long"
        )


def efforts(spaces, options):
    print(f"6. SIMULATED, with no budget, by --effort, over {options.simulated_seeds} seeds. Start-up is left out")
    for effort in options.efforts:
        rows = {}
        for space in spaces:
            runs = [
                replay(space, Options(effort=effort, seed=seed), GPU_HOST) for seed in range(options.simulated_seeds)
            ]
            each = [
                (np.mean([*r.fractions.values()]), len(r.steps) / len(r.fractions), r.compiled, r.seconds) for r in runs
            ]
            rows[space.operation] = np.mean(each, axis=0)
        table([effort, "trials", "binaries", "seconds"], rows)


def largest(spaces):
    return max(spaces, key=lambda space: sum(map(len, space.solvers[0].readings.values())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--bayesian-seeds", type=int, default=10, help="for Kernel Tuner's slowest strategy")
    parser.add_argument("--simulated-seeds", type=int, default=5, help="for parts 5 and 6")
    parser.add_argument("--only", type=int, nargs="+", choices=range(1, 7), default=range(1, 7))
    parser.add_argument("--efforts", nargs="+", choices=EFFORTS, default=EFFORTS, help="for part 6")
    parser.add_argument("--alone", action="store_true", help="leave out Kernel Tuner, which takes most of the time")
    parser.add_argument(
        "--synthetic", action="store_true", help="made-up spaces that defy the prior, in place of FOLDER's"
    )
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.parquet"))
    spaces = synthetic_spaces() if options.synthetic else list(map(read_space, files))
    if not spaces:
        sys.exit(f"{options.folder} has no .parquet file.")
    sys.stdout.reconfigure(line_buffering=True)
    threadpool_limits(1)
    print(f"Fractions of the optimum over {options.seeds} seeds ({options.bayesian_seeds} for Bayesian).")
    print("The columns before warptune's are Kernel Tuner's strategies. Parts 1 to 4 use one rank and one compiler.")
    for number, part in enumerate((lone, shared, held_out, cost, simulated_time, efforts), 1):
        fitting = [space for space in spaces if (len(space.geometries) == 1) == (part is lone)]
        fitting = spaces if part is efforts else fitting
        if number in options.only and fitting:
            print()
            part(fitting, options)
    print(f"\n{time.process_time():.0f} s of CPU")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
