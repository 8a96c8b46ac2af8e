"""Calls one function on every live node, without reserving anything there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from warptune.orchestrator.cluster.switchboard import explain, start_actor

_LIMIT_S = 150


class Visit(NamedTuple):
    host: str
    node: str
    answer: Any = None
    failure: str = ""  # with its fix


class _Visitor:
    def call(self, function: Callable[[], object]) -> object:
        return function()


def visit_nodes(function: Callable[[], object]) -> list[Visit]:
    nodes = sorted((node["NodeManagerHostname"], node["NodeID"]) for node in ray.nodes() if node["Alive"])
    visitor = ray.remote(_Visitor)
    actors = [start_actor(visitor, node) for _, node in nodes]
    calls = [actor.call.remote(function) for actor in actors]
    try:
        answered, _ = ray.wait(calls, num_returns=len(calls), timeout=_LIMIT_S)
        return [_visit(*node, call if call in answered else None) for node, call in zip(nodes, calls, strict=True)]
    finally:
        for actor in actors:
            ray.kill(actor)


def _visit(host: str, node: str, call: Any) -> Visit:
    if call is None:
        return Visit(host, node, failure=f"no answer in {_LIMIT_S} s. Check the node's load and its firewall.")
    try:
        return Visit(host, node, ray.get(call))
    except RayError as error:
        if "No module named 'warptune" in str(error):
            return Visit(host, node, failure="this warptune is not installed there. Install it for Ray's Python.")
        return Visit(host, node, failure=f"{explain(error)}\nRay's logs on that node say more.")
