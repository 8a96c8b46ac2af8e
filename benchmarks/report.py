"""Times `report` as a whole command and weighs its page, beside plain pyarrow reading the same files.

    python benchmarks/report.py [--trials 1000000] [--keep DIR]

The perf-dbs are made up, each large in another way. Status 1 if a page passes 10 MB.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

LIMIT_BYTES = 10_000_000
SOLVERS = ("tiled", "split_k", "library")
PARAMS = {"tile": range(10), "unroll": range(6), "split": range(2), "order": "abcd", "pad": range(8), "warps": range(8)}
SPANS = 1000  # of a rank: those of a run of some hours

PYARROW = """
import pathlib, sys
import pyarrow.parquet as pq
for path in pathlib.Path(sys.argv[1]).glob("*/*.parquet"):
    pq.ParquetFile(path).read()
"""


class Case(NamedTuple):
    runs: int  # each of an operation and a device of its own
    geometries: int  # of a run
    ranks: int
    failing: float


CASES = {
    "10,000 geometries on 256 ranks": Case(runs=1, geometries=10_000, ranks=256, failing=0.04),
    "300 operations, devices and runs": Case(runs=300, geometries=33, ranks=4, failing=0.04),
    "20 runs of 3,000 geometries on 256 ranks": Case(runs=20, geometries=3000, ranks=256, failing=0.04),
    "every trial fails, each with its own log": Case(runs=1, geometries=1000, ranks=8, failing=1.0),
}


def make_db(path, case, trials):
    from warptune.storage.db.perfdb import PerfDb
    from warptune.storage.db.writer import RunWriter

    db, rng = PerfDb.create(path), random.Random(0)
    for run in range(case.runs):
        writer = RunWriter(db)
        for record in make_run(rng, f"gemm{run or ''}", f"GPU {run} (sm_90, 132 SMs)", case, trials // case.runs):
            writer.add(record)
        writer.close()


def make_run(rng, operation, device, case, trials):
    from warptune.tasks.core.fields import Field
    from warptune.tasks.core.records import OperationRecord, Run, Section
    from warptune.tasks.core.values import as_key

    record = OperationRecord(
        name=operation,
        device=device,
        fields={"m": Field(int), "n": Field(int), "k": Field(int), "dtype": Field(str, "float32")},
        solvers=SOLVERS,
        builds=dict.fromkeys(SOLVERS, "b"),
        default_solver="tiled",
        default_config={name: values[0] for name, values in PARAMS.items()},
    )
    yield Run(state="started", host="head", operations=(record,))
    space = [dict(zip(PARAMS, values, strict=True)) for values in itertools.product(*PARAMS.values())]
    tried = [space[0], *rng.sample(space[1:], -(-trials // case.geometries) - 1)]
    slowness = {as_key(one): (1 + one["tile"] / 4) * (1.3 - one["unroll"] / 20) * (1 + one["split"]) for one in tried}
    configs = list(slowness)
    for place in range(case.geometries):
        m, n = (round(2 ** rng.uniform(3, 13)) for _ in range(2))
        geometry = {"m": m, "n": n, "k": 64 + place, "dtype": rng.choice(("float16", "float32"))}
        where = {"operation": operation, "device": device, "geometry": as_key(geometry)}
        yield from (make_trial(rng, where, config, slowness[config], case.failing) for config in configs)
        if case.failing < 1:
            yield make_final(rng, where, geometry, configs)
    for rank in range(case.ranks):
        start_s = rng.uniform(20, 90)
        for _ in range(SPANS if case.runs == 1 else SPANS // 10):
            name = rng.choices(("search", "final", "load", "restart"), (700, 200, 99, 1))[0]
            seconds = rng.expovariate(0.1)
            yield Section(rank=rank, host=f"node{rank // 8}", name=name, start_s=start_s, seconds=seconds)
            start_s += 1.05 * seconds
    yield Run(state="finished", totals={"measured": trials})


def make_trial(rng, where, config, slowness, failing):
    from warptune.tasks.core.records import Trial

    if rng.random() >= failing:
        time_us = slowness * rng.uniform(5, 5.5)
        outcome = {"status": "ok", "time_us": time_us, "samples_us": (time_us,) * 7}
    elif rng.random() < 0.8:
        log = f"gemm.cu({rng.randrange(200)}): error: no instance of 'mma_{rng.getrandbits(24):x}'\n  mma(a, b);"
        outcome = {"status": "compile_error", "detail": log}
    else:
        outcome = {"status": "wrong_result", "detail": f"c is wrong: c[{rng.randrange(10**6)}] is 0"}
    return Trial(**where, solver=rng.choice(SOLVERS[:2]), build="b", config=config, **outcome)


def make_final(rng, where, geometry, configs):
    from warptune.tasks.core.records import Contestant, Final

    m, n, k, size = geometry["m"], geometry["n"], geometry["k"], 2 if geometry["dtype"] == "float16" else 4
    flops, moved = 2.0 * m * n * k, float(size * (m * k + k * n + m * n))
    best_us = 3 + max(flops * size / 2e8, moved / 3e6)
    factors = {"tiled": 1 + 200 / (m * n) ** 0.5, "split_k": 1.5, "library": 1 + 400 / m}
    times = [(solver, configs[-1], best_us * factor * rng.uniform(1, 1.2)) for solver, factor in factors.items()]
    times.append(("tiled", configs[0], times[0][2] * rng.uniform(1, 3)))
    contestants = tuple(
        Contestant(solver=solver, build="b", config=config, time_us=time_us, samples_us=(time_us,) * 20)
        for solver, config, time_us in times
    )
    winner = min(range(len(times)), key=lambda place: times[place][2])
    return Final(**where, contestants=contestants, winner=winner, default=len(times) - 1, flops=flops, bytes=moved)


def measure(*arguments):
    """Wall and CPU seconds, and peak MB."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} ended with status {process.returncode}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the perf-dbs and pages")
    arguments, sizes = parser.parse_args(), []
    print(f"{f'{arguments.trials:,} trials':42} {'page MB':>7} {'wall s':>7} {'CPU s':>6} {'peak MB':>7} over pyarrow")
    # Arrow stays out of this process, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, tempfile.TemporaryDirectory() as scratch:
        for number, (name, case) in enumerate(CASES.items()):
            db = Path(arguments.keep or scratch, f"db{number}")
            pool.submit(make_db, db, case, arguments.trials).result()
            peer_s, _, _ = measure("-c", PYARROW, db)
            wall_s, cpu_s, peak_mb = measure("-m", "warptune.cli", "report", db, "-o", db.with_suffix(".html"))
            sizes.append(db.with_suffix(".html").stat().st_size)
            figures = f"{sizes[-1] / 1e6:7.2f} {wall_s:7.1f} {cpu_s:6.1f} {peak_mb:7.0f} {wall_s / peer_s:12.1f}"
            print(f"{name:42} {figures}", flush=True)
    return max(sizes) >= LIMIT_BYTES


if __name__ == "__main__":
    sys.exit(main())
