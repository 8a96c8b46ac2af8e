"""A gang's roll call, with actors that answer only when the test says so."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.exceptions import RayError

from warptune.orchestrator.cluster import pending_calls, rank_pool
from warptune.orchestrator.cluster.actors import NodeContext
from warptune.orchestrator.cluster.pending_calls import PendingCalls
from warptune.orchestrator.cluster.placement import Placement
from warptune.tasks.runner.messages import Batch, Outcome, PostMortem, Report, RunnerSettings

FAILED = Report(outcomes=(Outcome(0, "crashed"),), last=True)
BATCH = Batch(problem=0, operation="op", geometry={}, jobs=())


@pytest.mark.parametrize("ending", ["answers", "dies", "is silent"])
def test_pinging_peers_holds_back_only_its_leaders_report(monkeypatch, ending):
    calls, actors, scheduler, clock = PendingCalls(), [], Mock(), SimpleNamespace(monotonic=lambda: 0.0)

    def start_actor(kind, node):
        actors.append(Mock(__ray_ready__=Mock()))
        return actors[-1]

    def answer(method, value):
        calls._calls.pop(method.remote())[isinstance(value, Exception)](value)

    monkeypatch.setattr(rank_pool, "ray", Mock(spec=["remote", "kill"]))  # nothing that waits
    monkeypatch.setattr(rank_pool, "start_actor", start_actor)
    monkeypatch.setattr(rank_pool, "time", clock)
    monkeypatch.setattr(pending_calls, "time", clock)
    pool = rank_pool.RankPool(calls, scheduler, RunnerSettings(timeout_s=30), Mock(), Mock(), Mock())
    for node in "abc":
        pool.add(NodeContext(node, node, None, None), Placement(kind="cpu"))
    leader, peer, other = actors
    for actor in (leader, peer, other):
        answer(actor.start, (Mock(), PostMortem()))
    pool.dispatch(0, BATCH, (0, 1))
    pool.dispatch(2, BATCH, ())
    scheduler.reset_mock()

    answer(leader.run, FAILED)
    answer(other.run, FAILED)
    if ending == "is silent":
        clock.monotonic = lambda: 11.0
        calls.expire()
    else:
        answer(peer.__ray_ready__, RayError() if ending == "dies" else None)

    lost = [] if ending == "answers" else [("on_rank_down", 1)]
    heard = [(name, arguments[0]) for name, arguments, _ in scheduler.method_calls]
    assert heard == [("on_report", 2), *lost, ("on_report", 0)]
