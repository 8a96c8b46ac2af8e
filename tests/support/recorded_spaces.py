"""Small recorded spaces with a known optimum, in each form that `replay` reads."""

import itertools
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import RunWriter
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import OperationRecord, Run, Trial
from warptune.tasks.core.values import as_key

PARAMS = {"x": range(1, 13), "y": range(1, 9), "mode": ["a", "b", "c"], "flag": [False, True], "f": [0.1, 0.5]}


def bowl_us(n, c):
    """`n`, at x=n, y=6, mode=b, flag=false, f=0.1."""
    shape = math.log(c["x"] / n) ** 2 + math.log(c["y"] / 6) ** 2
    return n * (1 + shape + 0.3 * (c["mode"] != "b") + 0.2 * c["flag"] + (c["f"] - 0.1))


def configs(params=PARAMS):
    return [dict(zip(params, values, strict=True)) for values in itertools.product(*params.values())]


def bowl_rows(sizes=(11,), fails=lambda _: False):
    """x + y = 9 breaks a constraint."""
    return [
        {"n": n, **c, "compile_s": 0.1}
        | ({"status": "launch_error", "time_us": None} if fails(c) else {"status": "ok", "time_us": bowl_us(n, c)})
        for n in sizes
        for c in configs()
        if c["x"] + c["y"] != 9
    ]


def write_space(path, rows, geometry=("n",), params=tuple(PARAMS)):
    metadata = {"device": "Card", "geometry": json.dumps(geometry), "params": json.dumps(params)}
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), path)
    return path


def write_run(path, rows, operation="op", device="Card", build="b1"):
    """`rows`: (n, solver, config, time or status)."""
    solvers = {solver: config for _, solver, config, _ in reversed(rows)}
    record = OperationRecord(
        name=operation,
        device=device,
        fields={"n": Field(int)},
        solvers=tuple(solvers),
        builds=dict.fromkeys(solvers, build),
        parameters={solver: list(config) for solver, config in solvers.items()},
        default_solver=rows[0][1],
        default_config=rows[0][2],
    )
    writer = RunWriter(PerfDb.create(path))
    writer.add(Run(state="started", operations=(record,)))
    for n, solver, config, result in rows:
        outcome = {"status": result} if isinstance(result, str) else {"status": "ok", "time_us": result}
        place = {"operation": operation, "device": device, "geometry": as_key({"n": n})}
        writer.add(Trial(**place, solver=solver, build=build, config=as_key(config), **outcome))
    writer.close()
    return path
