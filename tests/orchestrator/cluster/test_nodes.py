"""Which cores a reservation takes, and which of a node's GPUs pass its checks."""

import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from ray.exceptions import ActorDiedError

from warptune.orchestrator.cluster import membership, nodes
from warptune.orchestrator.cluster.pending_calls import explain
from warptune.orchestrator.cluster.session.head import Growth, NodeView
from warptune.orchestrator.cluster.shares import Share
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.scheduling.pipeline import Ledger
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.platform import platform_of
from warptune.tasks.doctor import Finding, State

CORES = tuple((1000 * os.getpid() + core,) for core in range(4))  # that no real run has claimed
NODE = nodes.Node(id="a", host="a", scratch=Path(), compiles_for=frozenset(), cores=CORES, gpus=(), usable_cores=2)


def test_two_runs_on_one_node_claim_different_cores_while_there_are_any():
    first, second = nodes._Reservation(), nodes._Reservation()
    with first._held, second._held:
        assert first.claim(CORES, 2) == CORES[:2]
        assert second.claim(CORES, 3) == (CORES[0], *CORES[2:])


def test_pods_of_one_machine_take_different_cores():
    reservations = nodes.Reservations(Mock(), {}, [], Mock(), Mock())
    for pod, machine in [("a", "one"), ("b", "one"), ("c", "two")]:
        reservations.holdings.append(holding := nodes.Holding(Share(NodeView(id=pod, host=pod), cpus=4), Mock()))
        reservations._described(holding, replace(NODE, id=pod, host=pod, boot_id=machine))

    assert [holding.node.cores for holding in reservations.holdings] == [CORES[:2], CORES[2:], CORES[:2]]


def test_a_faulty_gpu_is_left_out_alone_unless_it_is_the_last(monkeypatch):
    findings = [Finding("GPU 0", State.OK, ""), Finding("GPU 1", State.FAULT, "a wrong result")]
    monkeypatch.setattr(nodes, "platforms", lambda: [cuda])
    cuda = Mock(kind="cuda", check=lambda: findings)
    cuda.name = platform_of("cuda").name

    node = nodes.checked(replace(NODE, gpus=(("cuda", "0"), ("cuda", "1"))), {})

    assert (node.gpus, node.faults) == ((("cuda", "0"),), ("GPU 1: a wrong result",))
    with pytest.raises(SetupError, match="GPU 1: a wrong result"):
        nodes.checked(replace(NODE, gpus=(("cuda", "1"),)), {})


def test_a_dead_process_is_explained_without_rays_words():
    assert explain(ActorDiedError()) == "its process died, or its node was lost"


@pytest.mark.parametrize(("wait_s", "looks", "found"), [(None, 3, False), (60, 3, True), (0.2, 1000, False)])
def test_wait_gives_a_gpu_time_to_join_after_the_cpus(wait_s, looks, found, monkeypatch):
    head, ledger = Mock(growth=Growth.NONE, nodes=[NodeView(id="a", host="a", cpus=4)]), Ledger()
    monkeypatch.setattr(membership, "HeadMonitor", lambda asks_growth: head)

    def goes_on():
        if head.require_answer.call_count == looks:
            head.nodes.append(NodeView(id="b", host="b", cpus=4, gpus=1))
        return True

    assert membership.expects_gpus(Options(wait_s=wait_s), ledger, goes_on) == found
    assert ["waiting for a GPU" in note for note in ledger.notes] == [True] * bool(wait_s)
