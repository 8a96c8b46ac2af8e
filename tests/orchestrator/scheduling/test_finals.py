"""Who takes part in a final, in a simulated cluster."""

import pytest

from support.simulated import FAST, Cluster, Toy
from warptune.orchestrator.scheduling import dispatch
from warptune.storage.shapes import Shape
from warptune.tasks.core.records import Final


class Level(Toy):
    """All configs are within 2% of the last, which is the fastest."""

    def __init__(self, call_us):
        super().__init__(20, compile_s=0)
        self.call_us = call_us

    def time_us(self, device, n, x):
        return self.call_us * (1.02 - x / 1000)


def final_of(call_us, **options):
    cluster = Cluster(Level(call_us), [1], **options)
    cluster.add_rank(FAST)
    cluster.run()
    return cluster.stored[-1]


@pytest.mark.parametrize(
    ("call_us", "effort", "leaders"), [(100, "normal", None), (1e5, "normal", 3), (1e5, "thorough", None)]
)
def test_long_kernels_bring_fewer_leaders_beside_the_default(call_us, effort, leaders):
    final = final_of(call_us, effort=effort)
    assert len(final.contestants) == 1 + (leaders or FAST.platform.finalists)


def test_the_rank_is_told_who_stays_in_a_tie(monkeypatch):
    batches, send = [], dispatch.Dispatch
    monkeypatch.setattr(
        dispatch, "Dispatch", lambda rank, batch, gang: batches.append(batch) or send(rank, batch, gang)
    )
    final_of(100)
    assert [job.config["x"] for job in batches[-1].jobs if job.id in batches[-1].incumbents] == [0]


def test_a_final_records_its_geometrys_weight_and_valid_configs():
    cluster = Cluster(Toy(12), [Shape({"n": 1}, weight=7)], budget=5)
    cluster.add_rank(FAST)
    cluster.run()

    assert [(one.weight, one.valid_configs) for one in cluster.stored if isinstance(one, Final)] == [(7, 12)]
