"""What a run reserves of a shared cluster, and asks of its autoscaler."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.orchestrator.cluster.placement import CpuNeeds
from warptune.orchestrator.cluster.session.head import Demand, NodeView
from warptune.orchestrator.cluster.shares import Request

ON_GPUS, ON_CPUS = Request(gpus=True, needs=CpuNeeds()), Request(host=True, needs=CpuNeeds())


def node(name, cpus, gpus=0, **free):
    return NodeView(id=name, host=name, cpus=cpus, gpus=gpus, **{"free_cpus": cpus, "free_gpus": gpus} | free)


def taken(request, nodes, held=(), **changes):
    return [(s.node.id, s.cpus, s.gpus + s.cpu_ranks) for s in replace(request, **changes).shares(nodes, held)]


def test_gpu_ranks_take_their_part_of_as_few_nodes_as_may_be():
    nodes = [node("builder", 64), node("a", 96, 8, free_gpus=2), node("b", 96, 8), node("busy", 96, 8, free_gpus=0)]

    assert taken(ON_GPUS, nodes, most=1) == [("b", 12, 1)]
    assert taken(ON_GPUS, nodes, most=9) == [("b", 96, 8), ("a", 12, 1)]
    assert taken(ON_GPUS, nodes) == [("b", 96, 8), ("a", 96, 2), ("builder", 64, 0)]
    assert taken(ON_GPUS, [node("builder", 64), node("small", 4, 2)], most=2) == [("small", 4, 2), ("builder", 12, 0)]


def test_cpu_ranks_are_spread_and_take_a_whole_node_only_if_they_may_use_it():
    nodes = [node("a", 16), node("b", 16), node("c", 16)]

    assert taken(ON_CPUS, nodes, most=1) == [("a", 4, 1)]
    assert taken(ON_CPUS, nodes, most=4) == [("a", 8, 2), ("b", 4, 1), ("c", 4, 1)]
    assert taken(ON_CPUS, nodes, most=1, needs=CpuNeeds(threads=True)) == [("a", 16, 1)]
    assert taken(ON_CPUS, nodes, most=1, needs=CpuNeeds(threads=True, cores=6)) == [("a", 9, 1)]


def test_a_run_holds_nothing_while_it_waits_for_its_fewest_ranks():
    request, nodes = replace(ON_GPUS, fewest=4, most=6), [node("a", 8, 4, free_gpus=3)]

    assert taken(request, nodes) == []
    assert request.demand([], frozenset("x")) == Demand(cpus=0, gpus=1, needed=4, further=2, not_on=frozenset("x"))
    assert taken(request, [*nodes, node("b", 8, 1)]) == [("a", 6, 3), ("b", 8, 1)]


def test_gpus_that_come_free_on_a_node_in_use_are_taken_too():
    request = replace(ON_GPUS, most=4)
    held = request.shares([node("a", 8, 4, free_gpus=1)], [])

    assert taken(request, [node("a", 8, 4, free_cpus=6, free_gpus=3)], held) == [("a", 6, 3)]


@st.composite
def clusters(draw):
    sizes = draw(st.lists(st.tuples(st.integers(0, 12), st.sampled_from([0, 0, 1, 4])), max_size=5))
    return [
        node(str(n), cpus, gpus, free_cpus=draw(st.integers(0, cpus)), free_gpus=draw(st.integers(0, gpus)))
        for n, (cpus, gpus) in enumerate(sizes)
    ]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(clusters(), st.sampled_from([ON_GPUS, ON_CPUS]), st.none() | st.integers(1, 9), st.booleans(), st.integers(1, 2))
def test_no_run_takes_more_than_is_free_or_than_it_wants(nodes, request, most, threads, per_core):
    request, held = replace(request, most=most, needs=CpuNeeds(threads=threads), threads_per_core=per_core), []
    for _ in range(12):
        held += (new := request.shares(nodes, held))
        for share in new:
            free = nodes[int(share.node.id)]
            assert 0 <= share.cpus <= free.free_cpus and share.gpus <= free.free_gpus and (share.cpus or share.gpus)
            left = {"free_cpus": free.free_cpus - share.cpus, "free_gpus": free.free_gpus - share.gpus}
            nodes[int(free.id)] = replace(free, **left)

    ranks = sum(share.ranks for share in held)
    assert not new and ranks <= (most or ranks)
    assert (request.demand(held, frozenset()) is None) == (ranks >= (most or 1))
