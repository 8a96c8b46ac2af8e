"""`tune memory` and `bench memory`, against another machine's perf-db."""

import dataclasses
import statistics

import pytest

from support.perfdb_records import start, write_run
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.selection import current_operations, last_finals

OTHER = "Slow CPU (x86_64, 1 cores)"


def on_other_machine(record):
    slower = tuple(dataclasses.replace(one, time_us=1000 * one.time_us) for one in record.contestants)
    return dataclasses.replace(record, device=OTHER, contestants=slower)


def test_bench_gives_bandwidths_beside_those_of_another_machine(project):
    tuned = project.json("tune", "memory", "--shape", "n=1000,dtype=int64", "--solver", "library", "--device", "cpu")
    speeds = [rate["gbytes_per_s"] for rate in tuned["rates"]]
    sizes = {"fill": 8, "reduce": 8, "saxpy": 24}
    assert speeds == pytest.approx([sizes[entry["operation"]] / entry["time_us"] for entry in tuned["selected"]])
    assert tuned["mean_rates"][-1]["gbytes_per_s"] == pytest.approx(statistics.geometric_mean(speeds))

    db = PerfDb.open(project.folder / "perfdb")
    operations = [dataclasses.replace(record, device=OTHER) for record in current_operations(db).values()]
    finals = [final.record() for final in last_finals(db).values()]
    write_run(project.folder / "other", start(*operations), *map(on_other_machine, finals))
    report = project.json("bench", "memory", "--against", "other", "--across-devices", "--device", "cpu")

    mean = report["mean_rates"][-1]
    assert (report["counts"]["faster"], mean["operation"], mean["dtype"], mean["geometries"]) == (3, None, "int64", 3)
    assert mean["old"]["gbytes_per_s"] == pytest.approx(statistics.geometric_mean(speeds) / 1000)
