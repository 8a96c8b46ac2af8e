"""Two installations of warptune in turn, each with cold caches and start-up included.

    python benchmarks/against_release.py OLD/.venv/bin/python NEW/.venv/bin/python JOB... [--pairs 2]

exhaustive  Every config of `cpu_gemm`. Compares the times that each run gives for its winners.
cpu_gemm    With no flags. The picks are timed again beside an exhaustive run's.
gemm        The built-in, with no flags. The picks are timed again beside the old installation's.

Picks are timed again in alternation, in a process of their own, where Python adds some microseconds to every call.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import retiming
import targets

from warptune.kernels import bind
from warptune.tasks.core.values import as_key, from_key
from warptune.tasks.spec.loading import load_spec

SPEC = Path(__file__).resolve().with_name("workloads") / "specs.py"
SPECS = {"cpu_gemm": str(SPEC), "gemm": "gemm"}
SMALL = ("--shape", "m=24,n=20,k=16", "--budget", "4")


def tune(python, spec, *flags):
    """Gives the seconds that it took, and the selected entries by geometry."""
    with tempfile.TemporaryDirectory() as folder:
        command = [os.path.abspath(python), "-m", "warptune.cli", "tune", spec, "--json", *flags]
        settings, started = os.environ | {"WARPTUNE_CACHE_DIR": f"{folder}/cache"}, time.perf_counter()
        out = subprocess.run(command, cwd=folder, env=settings, check=True, stdout=subprocess.PIPE).stdout
        wall_s, result = time.perf_counter() - started, json.loads(out)
    profile = ", ".join(f"{phase} {s:.1f}" for phase, s in result["profile"].items())
    print(f"  {python}: {wall_s:.1f} s, {result['measured']} trials, {result['compiled']} binaries; {profile}")
    return wall_s, {as_key(entry["geometry"]): entry for entry in result["selected"]}


def describe(ratios):
    return f"{statistics.geometric_mean(ratios):.3f} (from {min(ratios):.2f} to {max(ratios):.2f})"


def compare_exhaustive(options):
    """With two pairs or more, the old one's change from run to run shows the noise."""

    def winners(these, those):
        return describe([these[geometry]["time_us"] / entry["time_us"] for geometry, entry in those.items()])

    job, earlier = (SPECS["cpu_gemm"], "--strategy", "exhaustive", *options.flags), None
    for _ in range(options.pairs):
        (old_s, old), (new_s, new) = tune(options.old, *job), tune(options.new, *job)
        print(f"wall time, new over old: {new_s:.1f} s / {old_s:.1f} s = {new_s / old_s:.3f} (target: at most 1.1)")
        print(f"winners' times, new over old: {winners(new, old)}")
        if earlier:
            print(f"winners' times, old over its run before: {winners(old, earlier)}")
        earlier = old


def retime(spec, runs):
    """For each geometry, the microseconds of each run's pick. One that several picked is timed once."""
    retiming.pin((max(os.sched_getaffinity(0)),))
    (operation,), clock, table = load_spec(spec), retiming.Cpu(), []
    clock.rounds *= 3  # a difference of 2% must show
    for key in runs[0]:
        geometry, picks = from_key(key), [(run[key]["solver"], as_key(run[key]["config"])) for run in runs]
        distinct, values = list(dict.fromkeys(picks)), clock.arguments(operation, geometry)
        kernels = [bind(operation, solver, from_key(config), geometry, clock.device) for solver, config in distinct]
        times = clock.times_us([partial(kernel, *values) for kernel in kernels])
        table.append([times[distinct.index(pick)] for pick in picks])
    return table


def compare_defaults(name, options):
    spec, flags = SPECS[name], options.flags
    runs = [tune(python, spec, *flags) for _ in range(options.pairs) for python in (options.old, options.new)]
    old_s, new_s = (statistics.median(wall_s for wall_s, _ in runs[side::2]) for side in (0, 1))
    figure = f"{name}: {new_s:.1f} s against the old one's {old_s:.1f} s, or {new_s / old_s:.2f} of it"
    targets.report(new_s <= old_s / 3, f"{figure} (medians of {options.pairs})", "a third")
    picks = [selected for _, selected in runs]
    if name == "gemm":
        table = retiming.apart(retime, spec, picks)
        ratios = [row[n + 1] / row[n] for row in table for n in range(0, len(runs), 2)]
        figure = f"{name}: the picks' times over the old one's are {describe(ratios)}"
        return targets.report(statistics.geometric_mean(ratios) <= 1.02, figure, "1.02")
    with tempfile.TemporaryDirectory() as folder:
        db = options.exhaustive_db or Path(folder, "db")
        _, best = tune(options.new, spec, "--strategy", "exhaustive", "--db", str(db.resolve()), *flags)
        table = retiming.apart(retime, spec, [*picks, best])
        means = [statistics.fmean(row[-1] / row[n] for row in table) for n in range(len(runs))]
        old, new = (statistics.fmean(means[side::2]) for side in (0, 1))
        each = ", ".join(f"{mean:.3f}" for mean in means[1::2])
        figure = f"{name}: the picks reach {new:.3f} of an exhaustive run's ({each}), and the old one's {old:.3f}"
        targets.report(new >= 0.98, figure, "0.98")
        if options.kernel_tuner is not None:
            compare_kernel_tuner(options.kernel_tuner or db, min(new, 0.995), new_s, options.small)


def compare_kernel_tuner(space, quality, our_s, is_small):
    """Replays each of its strategies for the trials that it needs, and runs a sample of them for their price.

    Both favour it: a replay has no noise to mislead it, and the price leaves out a strategy's own computing.
    """
    from against_kernel_tuner import run_kernel_tuner
    from searching.peer import STRATEGIES, trials_to_reach

    from warptune.storage.replay_spaces import read_space

    with tempfile.TemporaryDirectory() as folder:
        sample = (1, 2) if is_small else (4, 30)
        lines, start_s = run_kernel_tuner(Path(folder), "kernel_tuner_c_baseline.py", *sample)
    trial_s = sum(line["wall_s"] for line in lines) / sum(line["trials"] for line in lines)
    recorded, seconds = read_space(space), {}
    for strategy in STRATEGIES:
        reached, tried = trials_to_reach(recorded, strategy, quality, 30 if is_small else 1250)
        their_s = start_s + trial_s * len(tried)
        print(f"  Kernel Tuner, {strategy}: {reached:.3f} in {len(tried):,} trials of {trial_s:.2f} s: {their_s:.0f} s")
        seconds |= {strategy: their_s} if reached >= quality else {}
    if best := min(seconds, key=seconds.get, default=None):
        figure = f"Kernel Tuner's best strategy, {best}, needs {seconds[best] / our_s:.0f} times as long (extrapolated)"
        targets.report(seconds[best] >= 50 * our_s, figure, "50")
    else:
        print(f"None of Kernel Tuner's strategies reached {quality:.3f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("jobs", nargs="+", choices=["exhaustive", *SPECS])
    parser.add_argument("--pairs", type=int, default=1)
    parser.add_argument("--exhaustive-db", type=Path, help="keep cpu_gemm's exhaustive run here, or reuse it")
    parser.add_argument(
        "--kernel-tuner",
        nargs="?",
        const="",
        metavar="SPACE",
        help="also its time to the same quality on cpu_gemm, replayed on the exhaustive run or on this recorded space",
    )
    parser.add_argument("--small", action="store_true", help="a tiny shape and budget, to try this script")
    options = parser.parse_args()
    options.flags = SMALL if options.small else ()
    os.environ["WORKLOAD"] = "cpu_gemm"
    sys.stdout.reconfigure(line_buffering=True)
    for job in options.jobs:
        compare_exhaustive(options) if job == "exhaustive" else compare_defaults(job, options)


if __name__ == "__main__":
    main()
