"""What `show` costs after one night, after many, and after a prune.

    python benchmarks/nightly.py [--nights 300] [--geometries 200] [--tag-every N]

The first night stores a search's trials, and every night a final for each geometry, as `bench` does. The rows are made
up, and go through the real writer. The target is 1.5 times the cost after one night.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Contestant, Final, OperationRecord, RankSummary, Run, Section, Trial
from warptune.tasks.core.values import as_key

DEVICE = "GPU (sm_90, 132 SMs)"
OPERATION = OperationRecord(
    name="scale",
    device=DEVICE,
    fields={"n": Field(int)},
    solvers=("tiled",),
    builds={"tiled": "b"},
    default_solver="tiled",
    default_config={"tile": 0},
)


def night(path, geometries, standing, rng):
    writer = RunWriter(PerfDb.create(path))
    writer.add(Run(state="started", operations=(OPERATION,)))
    for n in range(geometries):
        place = {"operation": "scale", "device": DEVICE, "geometry": as_key({"n": n})}
        timed = [
            {"solver": "tiled", "build": "b", "config": as_key({"tile": tile}), "time_us": 9 + tile + rng.random()}
            for tile in range(3 if n in standing else 40)
        ]
        for one in () if n in standing else timed:
            writer.add(Trial(**place, **one, status="ok"))
        contestants = tuple(Contestant(**one, samples_us=tuple(rng.random() for _ in range(9))) for one in timed[:3])
        final = Final(**place, contestants=contestants, winner=0, default=0, supersedes=standing.get(n, ()))
        standing[n] = (writer.add(final),)
    writer.add(RankSummary(rank=0, host="h", device=DEVICE))
    writer.add(Section(rank=0, name="timing", seconds=1.0))
    writer.add(Run(state="finished"))
    writer.close()


def cost(*arguments):
    """A command's CPU seconds and output."""
    process = subprocess.Popen([sys.executable, "-m", "warptune.cli", *arguments], stdout=subprocess.PIPE)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"FAILED: warptune {' '.join(map(str, arguments))}")
    return usage.ru_utime + usage.ru_stime, printed


def show(path, when):
    seconds, printed = min(cost("show", path) for _ in range(3))
    size = sum(file.stat().st_size for file in path.rglob("*.parquet")) / 1e6
    print(f"show {when}: {seconds:.2f} CPU s; {size:.1f} MB on disk", flush=True)
    return seconds, printed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"nights": 300, "geometries": 200, "tag-every": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rng, standing = parser.parse_args(), random.Random(0), {}
    with tempfile.TemporaryDirectory() as folder:
        path, fresh = Path(folder, "perfdb"), Path(folder, "fresh")
        night(fresh, options.geometries, {}, rng)
        for number in range(1, options.nights + 1):
            night(path, options.geometries, standing, rng)
            if options.tag_every and number % options.tag_every == 0:
                PerfDb.open(path).tag(f"night-{number}")
        _, before = show(path, f"after {options.nights} nights")
        seconds, printed = cost("db", "prune", path)
        print(f"prune: {seconds:.2f} CPU s. {printed.decode().splitlines()[0]}")
        (pruned_s, after), (fresh_s, _) = show(path, "after the prune"), show(fresh, "after one night")
    print(f"ratio: {pruned_s / fresh_s:.2f}")
    if before != after or pruned_s > 1.5 * fresh_s:
        raise SystemExit("FAILED: " + ("the selection changed" if before != after else "the target is 1.5"))


if __name__ == "__main__":
    main()
