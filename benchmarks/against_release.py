"""Two installations of warptune on the exhaustive `cpu_gemm`, in turn, each with cold caches and start-up included.

    python benchmarks/against_release.py OLD/.venv/bin/python NEW/.venv/bin/python [--pairs 2]

Prints the ratio of their wall times, and that of their winners' times. With two pairs or more, it also prints how far
the old one's winners differ from run to run, which is the noise to judge that by.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

SPEC = Path(__file__).resolve().with_name("workloads") / "specs.py"


def tune(python):
    """The seconds that it took, and the winners' microseconds by geometry."""
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"WORKLOAD": "cpu_gemm", "WARPTUNE_CACHE_DIR": f"{folder}/cache"}

        def run(*words):
            command = [os.path.abspath(python), "-m", "warptune.cli", *words, "--json"]
            return subprocess.run(command, cwd=folder, env=settings, check=True, stdout=subprocess.PIPE).stdout

        started = time.perf_counter()
        run("tune", SPEC, "--strategy", "exhaustive")
        wall_s = time.perf_counter() - started
        return wall_s, {str(entry["geometry"]): entry["time_us"] for entry in json.loads(run("show", "perfdb"))}


def describe(these, those):
    ratios = [these[geometry] / time_us for geometry, time_us in those.items()]
    return f"{statistics.geometric_mean(ratios):.3f} (from {min(ratios):.2f} to {max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--pairs", type=int, default=1)
    options, earlier = parser.parse_args(), None
    for _ in range(options.pairs):
        (old_s, old), (new_s, new) = tune(options.old), tune(options.new)
        print(f"wall time, new over old: {new_s:.1f} s / {old_s:.1f} s = {new_s / old_s:.3f} (target: at most 1.1)")
        print(f"winners' times, new over old: {describe(new, old)}")
        if earlier:
            print(f"winners' times, old over its run before: {describe(old, earlier)}")
        earlier = old


if __name__ == "__main__":
    main()
