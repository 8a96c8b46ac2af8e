"""Calls one function on every live node, without reserving anything there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from warptune.orchestrator.cluster.pending_calls import explain, start_actor

_LIMIT_S = 150


class NodeAnswer(NamedTuple):
    """One node's answer to a broadcast call."""

    host: str
    node: str
    answer: Any = None
    failure: str = ""  # with its fix


class _Caller:
    def call(self, function: Callable[[], object]) -> object:
        return function()


def broadcast(function: Callable[[], object]) -> list[NodeAnswer]:
    nodes = sorted((node["NodeManagerHostname"], node["NodeID"]) for node in ray.nodes() if node["Alive"])
    caller = ray.remote(_Caller)
    actors = [start_actor(caller, node) for _, node in nodes]
    calls = [actor.call.remote(function) for actor in actors]
    try:
        answered, _ = ray.wait(calls, num_returns=len(calls), timeout=_LIMIT_S)
        return [_answer(*node, call if call in answered else None) for node, call in zip(nodes, calls, strict=True)]
    finally:
        for actor in actors:
            ray.kill(actor)


def _answer(host: str, node: str, call: Any) -> NodeAnswer:
    if call is None:
        return NodeAnswer(host, node, failure=f"no answer in {_LIMIT_S} s. Check the node's load and its firewall.")
    try:
        return NodeAnswer(host, node, ray.get(call))
    except RayError as error:
        if "No module named 'warptune" in str(error):
            return NodeAnswer(host, node, failure="this warptune is not installed there. Install it for Ray's Python.")
        return NodeAnswer(host, node, failure=f"{explain(error)}\nRay's logs on that node say more.")
