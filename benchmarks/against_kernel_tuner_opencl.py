"""warptune and Kernel Tuner's OpenCL back end, both exhaustive and checked, with cold caches and start-up included.

    python benchmarks/against_kernel_tuner_opencl.py [--small]

Both tune all of workloads/opencl_gemm.py on the first OpenCL device. Their picks are then timed in alternation.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import targets
from cold_runs import timed_run

WORKLOAD = Path(__file__).resolve().with_name("workloads") / "opencl_gemm.py"
ROUNDS, NOISE = 21, 1.02


def cold_run(folder, *arguments):
    os.environ["XDG_CACHE_HOME"] = caches = tempfile.mkdtemp(dir=folder)  # pyopencl's, and some drivers'
    return timed_run(caches, *arguments)


def times_us(workload, shape, configs):
    """With pyopencl alone, so that the judge owes nothing to either tuner."""
    import pyopencl as cl

    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    g, arguments, _ = workload.inputs(shape)
    placed = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=one) if one.ndim else one for one in arguments]
    calls = []
    for config in configs:
        launch = workload.solver.launch(g, workload.wt.Values(config))
        kernel = cl.Kernel(cl.Program(context, workload.source_for(g, config)).build(), "portable")
        calls.append(partial(kernel, queue, np.multiply(launch.grid, launch.block).tolist(), launch.block, *placed))
    rounds = [[call() for call in calls] for _ in range(ROUNDS)]
    queue.finish()
    return np.median([[event.profile.end - event.profile.start for event in one] for one in rounds], axis=0) / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true", help="two configs on two geometries, to try this script")
    if parser.parse_args().small:
        os.environ["SMALL_WORKLOADS"] = "1"
    sys.path.insert(0, str(WORKLOAD.parent))
    workload = importlib.import_module(WORKLOAD.stem)
    with tempfile.TemporaryDirectory() as folder:
        options = ("--device", "opencl", "--ranks", 1, "--strategy", "exhaustive", "--json")
        out, our_s = cold_run(folder, "-m", "warptune.cli", "tune", WORKLOAD, *options, "--db", f"{folder}/db")
        ours = json.loads(out)
        out, their_s = cold_run(folder, WORKLOAD)
        theirs = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
        ratios = []
        for line in theirs:
            pick = next(
                one["config"] for one in ours["selected"] if line["geometry"].items() <= one["geometry"].items()
            )
            if pick == line["config"]:
                ratios.append(1.0)
            else:
                our_us, their_us = times_us(workload, line["geometry"], [pick, line["config"]])
                ratios.append(our_us / their_us)
    phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in ours["profile"].items())
    print(f"warptune      {our_s:6.1f} s  {ours['measured'] + ours['reused']} trials; {phases}")
    print(f"Kernel Tuner  {their_s:6.1f} s  {sum(line['trials'] for line in theirs)} trials")
    targets.report(their_s >= 5 * our_s, f"{their_s / our_s:.1f} times as fast as Kernel Tuner", "5")
    ratio = statistics.geometric_mean(ratios)
    figure = f"our picks take {ratio:.3f} times as long as its picks, and {max(ratios):.3f} at worst"
    targets.report(ratio <= NOISE, figure, f"no slower, within {NOISE - 1:.0%}")


if __name__ == "__main__":
    main()
