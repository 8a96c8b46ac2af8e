"""warptune and Kernel Tuner on the same kernels, both with cold caches and start-up included.

    python benchmarks/against_kernel_tuner.py cpu_gemm
    python benchmarks/against_kernel_tuner.py transpose stencil sgemm [--search]     # on a GPU

warptune tunes every config on every geometry. Kernel Tuner does a sample, and its rate is extrapolated from that.
On a GPU, picks are timed again against the leaders, and `sgemm` is also tuned by the guided search.
"""

import argparse
import contextlib
import importlib
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import retiming
import targets
from cold_runs import timed_run

from warptune.storage.db.perfdb import PerfDb
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.core.values import Values, as_key, from_key
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices

WORKLOADS = Path(__file__).resolve().with_name("workloads")
sys.path.insert(0, str(WORKLOADS))
LEADERS = 12  # of warptune's exhaustive search: the true best is taken to be among them and the two tuners' picks
COMPILES_SAMPLED = 20


def run_warptune(name, folder, db, *options):
    os.environ["WORKLOAD"] = name
    tune = ("-m", "warptune.cli", "tune", WORKLOADS / "specs.py", "--json", "--db", folder / db)
    out, wall_s = timed_run(tempfile.mkdtemp(dir=folder), *tune, *options)
    return json.loads(out), wall_s


def run_kernel_tuner(folder, script, *options):
    """Gives a line for each geometry, and the seconds that went on starting up."""
    with contextlib.chdir(folder):  # where its C back end leaves files
        out, wall_s = timed_run(tempfile.mkdtemp(dir=folder), WORKLOADS / script, *options)
    lines = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    return lines, wall_s - sum(line["wall_s"] for line in lines)


def compare_speed(name, folder):
    ours, our_s = run_warptune(name, folder, "exhaustive", "--strategy", "exhaustive")
    if name == "cpu_gemm":
        lines, start_s = run_kernel_tuner(folder, "kernel_tuner_c_baseline.py", 8, 30)
    else:
        # All of one geometry of transpose, so that its pick can be judged.
        sample = ["--geometries", 1, *([] if name == "transpose" else ["--strategy", "random_sample", "--evals", 100])]
        lines, start_s = run_kernel_tuner(folder, "kernel_tuner_baseline.py", name, *sample)
    trials, sampled = ours["measured"] + ours["reused"], sum(line["trials"] for line in lines)
    their_s = start_s + trials * sum(line["wall_s"] for line in lines) / sampled
    print(f"{name}: {trials:,} trials ({ours['reused']:,} of them identical binaries), {ours['compiled']:,} compiles")
    print(f"  warptune      {our_s:8.1f} s  {trials / our_s:7.1f} trials/s")
    print(f"  Kernel Tuner  {their_s:8.1f} s  {trials / their_s:7.1f} trials/s  extrapolated from {sampled:,} trials")
    print(f"  ratio {their_s / our_s:.1f}x;", ", ".join(f"{phase} {s:.1f} s" for phase, s in ours["profile"].items()))
    return ours, our_s, their_s / our_s, lines


def floor_s(name, ours, trials):
    """Start-up, and the larger of all compiles over all cores and two runs of every trial on the device."""
    operation = importlib.import_module("specs").operation(name)
    build, g = make_build(operation, operation.solvers[0], cuda_devices()[0]), Values(operation.shapes[0])
    configs = [config for config in build.space.shuffled("floor") if build.constraint.allows(g, config)]
    configs = configs[:COMPILES_SAMPLED]
    with tempfile.TemporaryDirectory() as folder:
        builder, started = LocalBuilder(Path(folder)), time.perf_counter()
        for config in configs:
            builder.compile(build.compile_job(build.defines(g), config))
    compile_s = (time.perf_counter() - started) / len(configs) * ours["compiled"] / len(os.sched_getaffinity(0))
    device_s = sum(2e-6 * trial.time_us for trial in trials if trial.time_us and not trial.copied)
    return ours["profile"]["start-up"] + max(compile_s, device_s)


def launcher(workload, geometry, config, arguments):
    """Compiled by CuPy, so that the judge of both tuners' picks owes nothing to either."""
    import cupy

    macros = "".join(f"#define {name} {value}\n" for name, value in (workload.defines(geometry) | config).items())
    kernel = cupy.RawKernel(macros + Path(workload.__file__).with_suffix(".cu").read_text(), workload.__name__)
    tiles = (math.prod(config[name] for name in names) for names in workload.GRID_DIV)
    grid = tuple(-(-size // tile) for size, tile in zip(workload.problem_size(geometry), tiles, strict=True))
    return partial(kernel, grid, (config["block_size_x"], config["block_size_y"]), arguments)


def true_times_us(name, cases):
    """For each pair of a geometry and some configs, their times."""
    workload, clock, times = importlib.import_module("sizes").load(name), retiming.GpuGraphs(), []
    if os.environ.get("SMALL_WORKLOADS"):
        clock.rounds = clock.most_calls = 2
    for geometry, configs in cases:
        given = workload.arguments(geometry, np.random.default_rng(0))
        arguments = tuple(clock.place_all(given))
        times.append(clock.times_us([launcher(workload, geometry, config, arguments) for config in configs]))
    return times


def losses(name, trials, picks):
    """How much slower than the true best each pick is. `picks` are pairs of a geometry and a config."""
    ranked = defaultdict(list)
    for trial in sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us):
        ranked[trial.geometry].append(from_key(trial.config))
    cases = [(geometry, [config, *ranked[as_key(geometry)][:LEADERS]]) for geometry, config in picks]
    return [own[0] / min(own) - 1 for own in retiming.apart(true_times_us, name, cases)]


def picks_of(entries):
    return [(entry["geometry"], entry["config"]) for entry in entries]


def compare_on_gpu(name, folder, ours, our_s, their_lines):
    trials = list(PerfDb.open(folder / "exhaustive").trials())
    over_floor = our_s / floor_s(name, ours, trials)
    targets.report(over_floor <= 1.5, f"{name}: the exhaustive search takes {over_floor:.2f} times the floor", "1.5")
    lost = losses(name, trials, picks_of(ours["selected"]))
    mean, worst = statistics.fmean(lost), max(lost)
    figure = f"{name}: picks lose {mean:.2%} on average, and {worst:.2%} at worst"
    targets.report(mean <= 0.01 and worst <= 0.03, figure, "1% and 3%")
    if name == "transpose":
        print("  Kernel Tuner's lose", ", ".join(f"{loss:.2%}" for loss in losses(name, trials, picks_of(their_lines))))
    return trials


def compare_search(name, folder, trials, their_budgets):
    """Kernel Tuner's budget grows until it is as good on the first geometry."""
    ours, our_s = run_warptune(name, folder, "guided")
    quality = statistics.fmean(1 / (1 + loss) for loss in losses(name, trials, picks_of(ours["selected"])))
    figure = f"{name}: the guided search reaches {quality:.3f} of the optimum in {our_s:.1f} s"
    targets.report(quality >= 0.99 and our_s <= 20, figure, "0.99 in 20 s")
    for evals in their_budgets:
        sample = ["--geometries", 1, "--strategy", "genetic_algorithm", "--evals", evals]
        lines, start_s = run_kernel_tuner(folder, "kernel_tuner_baseline.py", name, *sample)
        theirs, their_s = (
            1 / (1 + losses(name, trials, picks_of(lines))[0]),
            start_s + len(ours["selected"]) * lines[0]["wall_s"],
        )
        print(f"  Kernel Tuner, {evals} trials: {theirs:.3f} in {their_s:.0f} s (extrapolated), {their_s / our_s:.0f}x")
        if theirs >= quality:
            break


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=["cpu_gemm", "transpose", "stencil", "sgemm"])
    parser.add_argument("--search", action="store_true", help="also run Kernel Tuner's search on sgemm")
    parser.add_argument("--small", action="store_true", help="tiny sizes of the GPU's workloads, to try this script")
    options, ratios = parser.parse_args(), []
    if options.small:
        os.environ["SMALL_WORKLOADS"] = "1"
    if set(options.workloads) != {"cpu_gemm"} and not cuda_devices():
        sys.exit("These workloads need an NVIDIA GPU. Without one, give cpu_gemm.")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            ours, our_s, ratio, lines = compare_speed(name, Path(folder))
            ratios.append(ratio)
            if name != "cpu_gemm":
                trials = compare_on_gpu(name, Path(folder), ours, our_s, lines)
                if name == "sgemm":
                    compare_search(name, Path(folder), trials, (200, 400, 800) if options.search else ())
    ratio = statistics.geometric_mean(ratios)
    figure = (
        f"{ratio:.1f} times Kernel Tuner's trials a second, as a geometric mean over {', '.join(options.workloads)}"
    )
    if "cpu_gemm" in options.workloads:
        print(figure)
    else:
        targets.report(ratio >= 50, figure, "50")


if __name__ == "__main__":
    main()
