"""warptune and `@triton.autotune` on examples/triton_matmul, both with cold caches and start-up included.

    python benchmarks/against_triton.py [--sample 4]     # on a GPU, with PyTorch

Both try every valid config. warptune tunes all 16 shapes. Triton tunes a sample, whose first shape pays for all the
compiles, and the other shapes are counted at the mean of the rest: `--sample 16` leaves nothing to extrapolate.
The two winners of each sampled shape are then launched by Triton and timed in alternation, both as warptune times
(back to back in a CUDA graph) and as Triton does (one launch after emptying L2).
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import targets
from cold_runs import timed_run

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "triton_matmul"
sys.path.insert(0, str(EXAMPLE))
ROUNDS, ROUND_MS = 5, 10
NOISE = 0.01  # between two timings of one config


def matrices(shape):
    import torch

    sizes = [(shape["m"], shape["k"]), (shape["k"], shape["n"]), (shape["m"], shape["n"])]
    return [torch.randn(size, dtype=torch.float16, device="cuda") for size in sizes]


def autotuned(configs):
    """The example's kernel as its users had it before. With one config, it is only launched."""
    import triton
    from matmul import matmul_kernel

    def as_config(values):
        options = {name: values[name] for name in ("num_warps", "num_stages")}
        return triton.Config({name: value for name, value in values.items() if name not in options}, **options)

    return triton.autotune([as_config(values) for values in configs], key=["M", "N", "K"])(matmul_kernel.fn)


def autotune(shapes, configs):
    """The peer, in a process of its own."""
    import torch
    from matmul import matmul

    kernel, results = autotuned(configs), []
    for shape in shapes:
        started = time.perf_counter()
        matmul(*matrices(shape), kernel)
        torch.cuda.synchronize()
        winner = configs[kernel.configs.index(kernel.best_config)]
        results.append({"seconds": time.perf_counter() - started, "config": winner})
    return results


def retimed_us(shape, configs):
    """Each config's time with warm caches, and each one's with cold."""
    from matmul import matmul
    from retiming import alternate
    from triton.testing import do_bench, do_bench_cudagraph

    arrays = matrices(shape)
    calls = [partial(matmul, *arrays, autotuned([config])) for config in configs]
    for bench in (do_bench_cudagraph, partial(do_bench, warmup=1)):
        samplers = [partial(bench, call, rep=ROUND_MS, return_mode="median") for call in calls]
        yield [1e3 * statistics.median(samples_ms) for samples_ms in alternate(samplers, ROUNDS)]


def compare_winners(shapes, ours, theirs):
    print("warptune's winner / Triton's, in us:")
    ratios = []
    for shape, their in zip(shapes, theirs, strict=True):
        our = next(entry for entry in ours if entry["geometry"] == shape)
        warm, cold = retimed_us(shape, [our["config"], their["config"]])
        ratios.append((warm[0] / warm[1], cold[0] / cold[1]))
        title, same = "{m} x {n} x {k}".format(**shape), "  the same config" * (our["config"] == their["config"])
        print(f"  {title:20} warm {warm[0]:7.2f} / {warm[1]:7.2f}   cold {cold[0]:7.2f} / {cold[1]:7.2f}{same}")
    warm, cold = zip(*ratios, strict=True)
    figure = "; ".join(
        f"{name}, {statistics.geometric_mean(column):.3f} times Triton's and {max(column):.3f} at worst"
        for name, column in (("warm", warm), ("cold", cold))
    )
    targets.report(statistics.geometric_mean(warm) <= 1 + NOISE, f"winners' times: {figure}", "no slower when warm")


def workload(device):
    import warptune as wt
    from warptune.tasks.spec.loading import load_spec
    from warptune.tasks.spec.space import space_of

    (operation,) = load_spec(EXAMPLE / "spec.py")
    solver, g = operation.solvers[0], wt.Values(operation.shapes[0])
    space = space_of(solver)
    valid = [index for index in space.indices() if not solver.refusal(device, g, space.values(index))]
    return operation.shapes, [space.config(index) for index in valid]


def compare(device, sample, folder):
    shapes, configs = workload(device)
    # A step of five reaches all 16, and its first four differ in both their tokens and their layer.
    sampled = [shapes[5 * n % len(shapes)] for n in range(sample)]
    tune = ["tune", EXAMPLE / "spec.py", "--strategy", "exhaustive", "--ranks", 1, "--db", folder / "db", "--json"]
    ours, our_s = timed_run(folder / "ours", "-m", "warptune.cli", *tune)
    given = json.dumps({"shapes": sampled, "configs": configs})
    theirs, spent_s = timed_run(folder / "theirs", __file__, "--peer", given=given)
    ours, theirs = json.loads(ours), json.loads(theirs)
    their_s = spent_s + (len(shapes) - sample) * statistics.fmean(result["seconds"] for result in theirs[1:])

    print(f"{len(shapes)} shapes, {len(configs)} configs, on one {device.name} and {len(os.sched_getaffinity(0))} CPUs")
    print(f"  warptune          {our_s:6.1f} s  {ours['measured']:,} trials, {ours['compiled']} compiles")
    print(f"  @triton.autotune  {their_s:6.1f} s  of which {spent_s:.1f} s were measured, on {sample} shapes")
    print("  warptune's phases:", ", ".join(f"{phase} {s:.1f} s" for phase, s in ours["profile"].items()))
    targets.report(their_s >= 10 * our_s, f"tuned {their_s / our_s:.1f} times as fast as by @triton.autotune", "10")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "theirs")
    compare_winners(sampled, ours["selected"], theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sample", type=int, default=4, choices=range(2, 17), metavar="N", help="Triton's shapes")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return json.dump(autotune(**json.load(sys.stdin)), sys.stdout)
    from warptune.tasks.platforms.cuda.driver.devices import cuda_devices

    if not cuda_devices() or not all(map(importlib.util.find_spec, ("torch", "triton"))):
        sys.exit("This needs an NVIDIA GPU, Triton, and PyTorch for CUDA, with which Triton's autotuner times.")
    with tempfile.TemporaryDirectory() as folder:
        compare(cuda_devices()[0], options.sample, Path(folder))


if __name__ == "__main__":
    main()
