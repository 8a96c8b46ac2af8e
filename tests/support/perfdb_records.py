"""Small records and perf-dbs for tests of storage."""

from dataclasses import replace

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Contestant, Final, OperationRecord, RankSummary, Run, Section, Trial
from warptune.tasks.core.values import as_key

GPU = "NVIDIA H100 (sm_90, 132 SMs)"
CPU = "Some Xeon (x86_64, 8 cores)"
FIELDS = {"n": Field(int, minimum=1), "dtype": Field(str, "float32")}


def geometry(n=64):
    return as_key({"n": n, "dtype": "float32"})


def operation(build="b1", **changes):
    record = OperationRecord(
        name="scale",
        device=GPU,
        fields=FIELDS,
        solvers=("tiled",),
        builds={"tiled": build},
        default_solver="tiled",
        default_config={"tile": 1},
    )
    return replace(record, **changes)


def start(*operations):
    return Run(state="started", operations=operations or (operation(),))


def end(state="finished"):
    return Run(state=state)


def trial(tile=1, n=64, **changes):
    values = {"operation": "scale", "device": GPU, "geometry": geometry(n), "solver": "tiled", "build": "b1"}
    values |= {"config": as_key({"tile": tile}), "status": "ok", "time_us": 1.5 + tile, "samples_us": (1.0, 2.0 + tile)}
    return Trial(**values | changes)


def wrong(tile=1, n=64, **changes):
    return trial(tile, n, status="wrong_result", time_us=None, samples_us=(), detail="out[3] is 0", **changes)


def contestant(tile, time_us, **changes):
    return Contestant(
        **{"solver": "tiled", "build": "b1", "config": as_key({"tile": tile}), "time_us": time_us} | changes
    )


def final(*contestants, n=64, **changes):
    """The first contestant wins."""
    values = {"operation": "scale", "device": GPU, "geometry": geometry(n), "winner": 0}
    return Final(contestants=contestants, **values | changes)


def one_of_each():
    """Records in which no field has its default."""
    return [
        Run(state="started", host="h", version="1", options={"seed": 3}, operations=(operation(cache="cold"),)),
        trial(
            cache="cold",
            detail="é",
            rank=2,
            host="h",
            toolchain="cc 12",
            executable="e1",
            copied=True,
            timeout_s=2.5,
            clock_mhz=1980,
            temperature_c=41,
            throttle="power",
        ),
        wrong(3),
        trial(4, status="from_the_future", time_us=None, samples_us=()),
        final(
            contestant(2, 1.0, executable="e2", samples_us=(1.0, 1.1)),
            contestant(1, 2.0, speedup=2.0, speedup_low=1.9, speedup_high=2.1, tied=True),
            cache="cold",
            default=1,
            noise=0.01,
            supersedes=("other:7",),
            rank=2,
            host="h",
        ),
        RankSummary(
            rank=2,
            host="h",
            device=GPU,
            slot="gpu 0",
            trials=3,
            finals=1,
            restarts=1,
            wall_s=3.0,
            busy_s=2.0,
            kernel_s=1.0,
            flops=4.0,
            bytes=5.0,
            points=6.0,
            detail="left",
        ),
        Section(rank=2, name="check", seconds=0.25),
        Run(state="finished", totals={"flops": 4.0}),
    ]


def write_run(path, *records):
    """Adds one run to the perf-db at `path`, and gives its rows' ids."""
    writer = RunWriter(PerfDb.create(path))
    ids = [writer.add(record) for record in records]
    writer.close()
    return ids


def everything(db):
    return db.runs(), list(db.trials()), db.finals(), db.ranks(), db.sections()


def rows(db):
    return sorted((record for table in everything(db) for record in table), key=lambda record: (record.run, record.seq))


def holds(read, stored):
    """Whether `read` has every value of `stored`. A later release may add keys."""
    if isinstance(stored, dict):
        return all(name in read and holds(read[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored
