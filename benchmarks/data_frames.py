"""Times `wt.open`'s tables on a made-up perf-db, each in a new process, beside plain pyarrow reading the same files.

python benchmarks/data_frames.py [--trials 1000000]
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

from report import PYARROW, Case, make_db, measure

CALLS = ("trials()", "trials(where={'k': 64})", "frame('trials')", "finals()", "entries()")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1_000_000)
    trials = parser.parse_args().trials
    programs = {call: f"import sys, warptune; warptune.open(sys.argv[1]).{call}" for call in CALLS}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, tempfile.TemporaryDirectory() as db:
        pool.submit(make_db, db, Case(runs=1, geometries=10_000, ranks=1, failing=0.04), trials).result()
        print(f"{f'{trials:,} trials':26} {'wall s':>7} {'CPU s':>6} {'peak MB':>7}")
        for name, program in ({"plain pyarrow": PYARROW} | programs).items():
            wall_s, cpu_s, peak_mb = measure("-c", program, db)
            print(f"{name:26} {wall_s:7.1f} {cpu_s:6.1f} {peak_mb:7.0f}", flush=True)


if __name__ == "__main__":
    main()
