"""What look-up costs a program, beside plain `json.load` of the same file and a plain Python call.

    python benchmarks/runtime.py [--entries 10000]

Status 1 if a target is missed. Start-up is the fastest of several fresh processes, without the interpreter's own.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import warptune as wt
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.storage.publish.gate import prepare
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.records import Contestant, Final, OperationRecord, Run
from warptune.tasks.core.values import as_key

PROCESSES = 9
TIMED = "import sys, time; started = time.perf_counter(); {}; print(time.perf_counter() - started)"
SELECT = "import warptune as wt; assert wt.load(sys.argv[1]).select('gemm', m={}, n=16, k=512).match == '{}'"


def publish(folder, entries):
    device, build = cpu_device().id, "5d41402abc4b2a76"
    configs = [{"BM": 16 << n % 8, "BN": 16 << n // 8, "BK": 16, "STAGES": 2} for n in range(64)]
    operation = OperationRecord(
        name="gemm",
        device=device,
        fields={"m": wt.Field(int), "n": wt.Field(int), "k": wt.Field(int), "dtype": wt.Field(str, "float32")},
        solvers=("tiled",),
        builds={"tiled": build},
        default_solver="tiled",
        default_config=configs[0],
    )
    writer = RunWriter(PerfDb.create(folder / "db"))
    writer.add(Run(state="started", operations=(operation,)))
    for number in range(entries):
        m, n = 8 * (1 + number % 100), 16 * (1 + number // 100)
        contestants = tuple(
            Contestant(solver="tiled", build=build, config=as_key(config), time_us=math.sqrt(m * n) * (1 + place / 7))
            for place, config in enumerate([configs[m.bit_length() % 8 + 8 * (n.bit_length() % 8)], configs[0]])
        )
        geometry = as_key({"m": m, "n": n, "k": 512, "dtype": "float32"})
        writer.add(
            Final(operation="gemm", device=device, geometry=geometry, contestants=contestants, winner=0, default=1)
        )
    writer.close()
    prepare(PerfDb.open(folder / "db"), folder / "tuned.json", rule="interpolation").write()  # the dearest to evaluate
    return folder / "tuned.json"


def start_ups_ms(file):
    cases = {
        "json.load": ("import json; json.load(open(sys.argv[1]))", file),
        "import, load and a hit": (SELECT.format(8, "exact"), file),
        "import, load and a prediction": (SELECT.format(9, "predicted"), file),
    }
    rounds = [
        [
            float(subprocess.check_output([sys.executable, "-c", TIMED.format(code), path]))
            for code, path in cases.values()
        ]
        for _ in range(PROCESSES)
    ]
    return {name: 1e3 * min(times) for name, times in zip(cases, zip(*rounds, strict=True), strict=True)}


def calls_ns(file):
    def plain(operation, m, n, k):
        return operation

    names = {"plain": plain, "table": wt.load(file), "logged": wt.load(file, misses=file.with_name("misses.jsonl"))}
    names["fresh"] = iter(range(10**6, 10**9))
    cases = {
        "a plain call": ("plain('gemm', m=8, n=16, k=512)", 2000),
        "a repeated hit": ("table.select('gemm', m=8, n=16, k=512)", 2000),
        "a repeated hit, logging misses": ("logged.select('gemm', m=8, n=16, k=512)", 2000),
        "a repeated prediction": ("table.select('gemm', m=9, n=16, k=512)", 2000),
        "a repeated miss, logged": ("logged.select('gemm', m=9, n=16, k=512)", 500),
        "a first prediction": ("table.select('gemm', m=next(fresh), n=16, k=512)", 1),
    }
    return {
        name: 1e9 * min(timeit.repeat(code, number=number, repeat=100, globals=names)) / number
        for name, (code, number) in cases.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entries", type=int, default=10_000)
    entries = parser.parse_args().entries
    with tempfile.TemporaryDirectory(prefix="warptune-runtime-") as folder:
        file = publish(Path(folder), entries)
        print(f"{entries:,} entries, {file.stat().st_size / 1e6:.1f} MB")
        starts, calls = start_ups_ms(file), calls_ns(file)
    for figures, unit in ((starts, "ms"), (calls, "ns")):
        peer_name, peer = next(iter(figures.items()))
        for name, cost in figures.items():
            print(f"{name:32} {cost:10.0f} {unit} {cost / peer:9.1f} x {peer_name}")
    most_ns = max(1000, 10 * calls["a plain call"])
    missed = [name for name, cost in starts.items() if cost >= 2.5 * starts["json.load"]]
    missed += [name for name in ("a repeated hit", "a repeated prediction") if calls[name] >= most_ns]
    for target in missed:
        print(f"missed: {target}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
