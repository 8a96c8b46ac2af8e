"""Perf-dbs whose times follow a function, for tests of what is published from them."""

from support.perfdb_records import GPU, write_run
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.publish.gate import prepare
from warptune.tasks.core.records import Contestant, Final, OperationRecord, Run, Trial
from warptune.tasks.core.values import as_key


def tuned(fields, geometries, configs, time_us, *, name="op", device=GPU, builds=None, checked=True, conditional=()):
    """A run's records. `configs` are (solver, config), the default first. `time_us` may give a status, or None."""
    builds = builds or {solver: "b1" for solver, _ in configs}
    record = OperationRecord(
        name=name,
        device=device,
        fields=fields,
        solvers=tuple(builds),
        builds=builds,
        default_solver=configs[0][0],
        default_config=configs[0][1],
        conditional=conditional,
        imported=not checked,
    )
    records = [Run(state="started", operations=(record,))]
    for geometry in geometries:
        place, working = {"operation": name, "device": device, "geometry": as_key(geometry), "checked": checked}, []
        for solver, config in configs:
            which = {"solver": solver, "build": builds[solver], "config": as_key(config)}
            if isinstance(outcome := time_us(geometry, solver, config), str):
                records.append(Trial(**place, **which, status=outcome))
            elif outcome is not None:
                records.append(Trial(**place, **which, status="ok", time_us=outcome))
                working.append(Contestant(**which, time_us=outcome))
        records.append(Final(**place, contestants=tuple(sorted(working, key=lambda one: one.time_us)[:2]), winner=0))
    return records


def publish(folder, *runs, **options):
    """Adds the runs to `folder`/db, and writes `folder`/tuned.json."""
    for records in runs:
        write_run(folder / "db", *records)
    release = prepare(PerfDb.open(folder / "db"), folder / "tuned.json", **options)
    release.write()
    return release
