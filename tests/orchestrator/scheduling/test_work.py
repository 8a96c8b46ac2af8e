"""An operation's `work` decides whether a rate is possible, and no build covers it."""

from dataclasses import replace

import pytest

from support.perfdb_records import end, start, write_run
from support.simulated import FAST, Cluster, Toy
from warptune.storage.db.perfdb import PerfDb
from warptune.tasks.core.records import Final


@pytest.mark.parametrize("options", [{}, {"strategy": "random", "budget": 3}])
def test_tuning_again_stores_an_edited_work_and_measures_nothing(tmp_path, options):
    def tune(**changes):
        cluster = Cluster(Toy(6), [1], db=PerfDb.create(tmp_path), **options)
        cluster.add_rank(FAST)
        cluster.run()
        stored = [replace(one, **changes) if isinstance(one, Final) else one for one in cluster.stored]
        write_run(tmp_path, start(cluster.scheduler.plans[0].device_op.record), *stored, end())
        return cluster.stored

    first = tune(bytes=1e20)[-1]
    (again,) = tune()

    assert (again.bytes, again.contestants[again.winner].time_us) == (
        first.bytes,
        first.contestants[first.winner].time_us,
    )
    assert tune() == []
