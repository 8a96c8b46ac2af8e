"""What a run costs besides its trials, for installations of warptune in turn, with cold caches.

    python benchmarks/start_up.py OLD/.venv/bin/python NEW/.venv/bin/python [--rounds 5]

`small` is one trial and its final, so nearly all of it is start-up and shut-down. `compiling` is 40 configs of
`cpu_gemm` on one small geometry, where the compilers set the pace. CPU time is that of all processes, sampled ten
times a second, so it misses part of the compilers'.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

SPEC = Path(__file__).resolve().with_name("workloads") / "specs.py"
RUNS = {
    "small": ["--budget", "1"],
    "compiling": ["--strategy", "random", "--budget", "40"],
}


def tune(python, arguments):
    """Its seconds, by the wall clock and of CPU time."""
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"WORKLOAD": "cpu_gemm", "WARPTUNE_CACHE_DIR": f"{folder}/cache"}
        command = [python, "-m", "warptune.cli", "tune", SPEC, "--shape", "m=32,n=64,k=32", *arguments]
        started, cpu_s, ended = time.monotonic(), {}, None
        with psutil.Popen(command, cwd=folder, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
            while ended is None:
                for process in [run, *run.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        cpu_s[process.pid] = sum(process.cpu_times()[:2])
                with contextlib.suppress(psutil.TimeoutExpired):
                    ended = run.wait(0.1)
            if ended:
                raise SystemExit(run.stderr.read().decode())
        return time.monotonic() - started, sum(cpu_s.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs="+", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    for name in options.runs:
        rounds = [[tune(python, RUNS[name]) for python in options.pythons] for _ in range(options.rounds)]
        for python, runs in zip(options.pythons, zip(*rounds, strict=True), strict=True):
            wall_s, cpu_s = map(statistics.median, zip(*runs, strict=True))
            print(f"{name}: {wall_s:.2f} s, {cpu_s:.2f} s of CPU, median of {len(runs)}: {python}", flush=True)


if __name__ == "__main__":
    main()
