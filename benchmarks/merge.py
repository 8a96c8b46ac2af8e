"""Times `merge`, `show` and `publish` as whole commands, beside plain pyarrow reading and rewriting the same files.

    python benchmarks/merge.py [--trials 10000000 1000000] [--scratch DIR]

Ten million trials need about 2 GB of scratch space, which is deleted afterwards. Status 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

DATABASES = 20
CONFIGS = 1000  # trials of each geometry
SAMPLES, CONTESTANTS, ROUNDS = 7, 8, 20
SHARED = 0.1  # of a database's geometries, which the next one tunes too
DEVICE, BUILD = "NVIDIA H100 (sm_90, 132 SMs)", "5d41402abc4b2a76"

PYARROW = """
import pathlib, sys
import pyarrow.parquet as pq
for number, path in enumerate(sorted(pathlib.Path(sys.argv[1]).glob("*/*/*.parquet"))):
    pq.write_table(pq.ParquetFile(path).read(), f"{sys.argv[2]}/{number}.parquet")
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    stdout: str


def measure(*arguments):
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} ended with status {process.returncode}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, stdout)


def warptune(*arguments):
    return measure("-m", "warptune.cli", *arguments)


def make_source(path, index, geometries):
    """One run's files, as its writer would leave them, but built by column: records would take minutes."""
    import numpy as np

    from warptune.storage.db.compaction import write_files
    from warptune.storage.db.files import Piece
    from warptune.storage.db.perfdb import PerfDb
    from warptune.storage.db.schema import FINALS, RUNS, TRIALS, WRONG, to_row, to_table
    from warptune.storage.db.spans import Span
    from warptune.tasks.core.fields import Field
    from warptune.tasks.core.records import OperationRecord, Run
    from warptune.tasks.core.values import as_key

    rng, run, db = np.random.default_rng(index), f"20260101-000000-{index:06}-0badcafe", PerfDb.create(path)
    first = index * round(geometries * (1 - SHARED))
    keys = [
        as_key({"m": 8 * (1 + n % 97), "n": 16 * (1 + n // 97), "k": 512, "dtype": "float16"})
        for n in range(first, first + geometries)
    ]
    configs = [
        as_key({"BM": 16 << n % 5, "BN": 16 << n // 5 % 5, "BK": 8 << n // 25 % 4, "STAGES": n // 100})
        for n in range(CONFIGS)
    ]
    operation = OperationRecord(
        name="gemm",
        device=DEVICE,
        fields={"m": Field(int), "n": Field(int), "k": Field(int), "dtype": Field(str, "float32")},
        solvers=("tiled",),
        builds={"tiled": BUILD},
        default_solver="tiled",
        default_config=json.loads(configs[0]),
    )
    trials = make_trials(rng, run, keys, configs)
    is_wrong = trials["status"].to_numpy() == "wrong_result"
    started = Run(state="started", at_us=index, operations=(operation,))
    finals = [(*to_row(FINALS, make_final(rng, key, configs)), run, 2 + len(trials) + n) for n, key in enumerate(keys)]
    for stream, table in {
        RUNS: to_table(RUNS, [(*to_row(RUNS, started), run, 1)]),
        TRIALS: trials.filter(~is_wrong),
        WRONG: trials.filter(is_wrong),
        FINALS: to_table(FINALS, finals),
    }.items():
        parts = [table.slice(start, 8192) for start in range(0, len(table), 8192)]
        ends = [0, *(part["seq"][-1].as_py() for part in parts)]
        write_files(path, stream, (Piece(Span(run, ends[n] + 1, ends[n + 1]), part) for n, part in enumerate(parts)))
    db.tag(run)


def make_trials(rng, run, keys, configs):
    """In random order, with random times, a hash of its own for each, and 4% failures with logs."""
    import numpy as np
    import pyarrow as pa

    from warptune.storage.db.schema import TRIALS
    from warptune.tasks.core.records import Trial

    rows = len(keys) * CONFIGS
    order = np.concatenate(
        [start + rng.permutation(min(8 * CONFIGS, rows - start)) for start in range(0, rows, 8 * CONFIGS)]
    )
    outcome = rng.choice(3, rows, p=[0.96, 0.03, 0.01])
    ok = outcome == 0
    samples = rng.lognormal(4, 1, (ok.sum(), 1)) * rng.normal(1, 0.01, (ok.sum(), SAMPLES))
    times = np.full(rows, np.nan)
    times[ok] = np.median(samples, axis=1)
    details = np.full(rows, "", object)
    details[outcome == 1] = [
        f"ptxas error: 'gemm' uses too much shared data ({n:#x} bytes)"
        for n in rng.integers(50, 999, (outcome == 1).sum()) << 10
    ]
    details[outcome == 2] = [f"c[{int(n * 1e4)}] is {n:.6g}, not {2 * n:.6g}" for n in rng.random((outcome == 2).sum())]
    columns = {
        "geometry": pa.array(keys).take(order // CONFIGS),
        "config": pa.array(configs).take(order % CONFIGS),
        "status": pa.array(["ok", "compile_error", "wrong_result"]).take(outcome),
        "time_us": pa.array(times, mask=~ok),
        "samples_us": pa.ListArray.from_arrays(np.r_[0, np.cumsum(ok * SAMPLES)].astype("int32"), samples.ravel()),
        "detail": pa.array(details),
        "rank": rng.integers(0, 8, rows),
        "executable": pa.array(np.frombuffer(rng.bytes(8 * rows).hex().encode(), "S16")),
        "clock_mhz": 1980 - 15 * rng.integers(0, 4, rows),
        "temperature_c": rng.integers(55, 70, rows),
        "seq": 2 + np.arange(rows),
    }
    names = {"operation": "gemm", "device": DEVICE, "solver": "tiled", "build": BUILD, "toolchain": "nvrtc 13.0"}
    same = Trial(**names, geometry="", config="", status="", host="node", run=run)
    for field in TRIALS.schema:
        if field.name not in columns:
            columns[field.name] = pa.repeat(pa.scalar(getattr(same, field.name), field.type), rows)
    return pa.table(columns).select(TRIALS.schema.names).cast(TRIALS.schema)


def make_final(rng, key, configs):
    from warptune.tasks.core.records import Contestant, Final

    times = sorted(rng.lognormal(2, 0.1, CONTESTANTS).tolist())
    contestants = tuple(
        Contestant(
            solver="tiled",
            build=BUILD,
            config=configs[config],
            executable=rng.bytes(8).hex(),
            time_us=time_us,
            samples_us=tuple(rng.normal(time_us, 0.05, ROUNDS).tolist()),
            speedup=time_us / times[0],
            speedup_low=0.99 * time_us / times[0],
            speedup_high=1.01 * time_us / times[0],
        )
        for config, time_us in zip(rng.choice(CONFIGS, CONTESTANTS, replace=False), times, strict=True)
    )
    return Final(
        operation="gemm",
        device=DEVICE,
        geometry=key,
        contestants=contestants,
        winner=0,
        default=CONTESTANTS - 1,
        noise=0.005,
    )


def bytes_besides_samples(db):
    """Of every file in the perf-db."""
    import pyarrow.parquet as pq

    total = 0
    for path in db.glob("*/*.parquet"):
        metadata = pq.read_metadata(path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        columns = [group.column(index) for group in groups for index in range(group.num_columns)]
        total += path.stat().st_size - sum(c.total_compressed_size for c in columns if "samples_us" in c.path_in_schema)
    return total


def run(trials, folder, pool):
    """Prints the figures, and gives the targets that were missed."""
    geometries = max(1, trials // DATABASES // CONFIGS)
    sources = [folder / "sources" / f"db{index}" for index in range(DATABASES)]
    list(pool.map(make_source, sources, range(DATABASES), [geometries] * DATABASES))
    db, file = folder / "merged", folder / "tuned.json"
    (folder / "rewritten").mkdir()
    costs = {"pyarrow": measure("-c", PYARROW, folder / "sources", folder / "rewritten")}
    shutil.rmtree(folder / "rewritten")
    costs["merge"] = warptune("merge", *sources, "-o", db, "--json")
    costs["show"] = warptune("show", db)
    costs["show --json"] = warptune("show", db, "--json")
    costs["publish"] = warptune("publish", db, "-o", file)
    file.write_text(file.read_text() + "\n")  # so that the gate has to read and compare every entry
    costs["publish over a file"] = warptune("publish", db, "-o", file)
    costs["--version"] = warptune("--version")

    report, selected = json.loads(costs["merge"].stdout), json.loads(costs["show --json"].stdout)
    assert report["new_trials"] == DATABASES * geometries * CONFIGS and not report["problems"], report["problems"]
    assert selected == json.loads(file.read_text())["entries"]
    size = pool.submit(bytes_besides_samples, db).result() / report["new_trials"]
    print(f"\n{report['new_trials']:,} trials, {len(selected):,} geometries, {len(report['conflicts']):,} conflicts")
    print(f"{'':20} {'wall s':>7} {'CPU s':>7} {'peak MB':>8}")
    for name, cost in costs.items():
        print(f"{name:20} {cost.wall_s:7.2f} {cost.cpu_s:7.2f} {cost.peak_mb:8.0f}")
    wall_s, cpu_s = (costs["merge"][n] + costs["show"][n] for n in (0, 1))
    peer = costs["pyarrow"]
    print(f"merge and show over pyarrow: {wall_s / peer.wall_s:.2f} wall, {cpu_s / peer.cpu_s:.2f} CPU")
    print(f"bytes a trial besides samples: {size:.1f}", flush=True)
    targets = {
        "merge and show in twice pyarrow's time, or 15 s": wall_s <= max(2 * costs["pyarrow"].wall_s, 15),
        "merge in 1.5 GB": costs["merge"].peak_mb < 1500,
        "40 bytes a trial": size <= 40,
    } | {f"{name} in 2 s": cost.wall_s < 2 for name, cost in costs.items() if name.startswith(("show", "publish"))}
    return [f"{target}, at {trials:,} trials" for target, met in targets.items() if not met]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, nargs="+", default=[10_000_000, 1_000_000])
    parser.add_argument("--scratch", help="where to put the scratch folder")
    arguments = parser.parse_args()
    missed = []
    # Arrow stays out of this process, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for trials in arguments.trials:
            with tempfile.TemporaryDirectory(prefix="warptune-merge-", dir=arguments.scratch) as folder:
                missed += run(trials, Path(folder), pool)
    for target in missed:
        print(f"missed: {target}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
