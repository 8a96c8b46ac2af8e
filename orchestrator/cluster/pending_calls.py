"""Calls to Ray's actors: waiting for all outstanding ones at once, and calling a function on every node."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warptune.tasks.core.errors import describe_exception

OnValue = Callable[[Any], None]
OnError = Callable[[Exception], None]

_LIMIT_S = 150


class PendingCalls:
    """Ray calls that have no answer yet, each with its callbacks and its deadline."""

    def __init__(self) -> None:
        self._calls: dict[Any, tuple[OnValue, OnError, float, str]] = {}

    def expect(self, call: Any, on_value: OnValue, on_error: OnError, limit_s: float, if_late: str) -> None:
        """Awaits an object reference, or a generator's next item. After `limit_s` it fails with a TimeoutError."""
        self._calls[call] = on_value, on_error, time.monotonic() + limit_s, if_late

    def forget(self, call: Any) -> None:
        self._calls.pop(call, None)

    def expire(self) -> None:
        now = time.monotonic()
        for call in list(self._calls):
            if call in self._calls and now > self._calls[call][2]:  # an earlier failure may have had it forgotten
                _, on_error, _, if_late = self._calls.pop(call)
                on_error(TimeoutError(if_late))

    def wait(self, timeout_s: float) -> None:
        calls = list(self._calls)
        if not calls:
            return time.sleep(timeout_s)
        ready, others = ray.wait(calls, timeout=timeout_s)
        if ready and others:
            ready += ray.wait(others, num_returns=len(others), timeout=0)[0]
        for call in ready:
            if call not in self._calls:
                continue  # an earlier answer made its owner forget it
            on_value, on_error, _, _ = self._calls.pop(call)
            try:
                value = ray.get(next(call) if isinstance(call, ray.ObjectRefGenerator) else call)
            except (RayError, StopIteration) as error:
                on_error(error)
            else:
                on_value(value)


def start_actor(kind: Any, node: str, **resources: float) -> Any:
    """Starts an actor pinned to a node. It fails at once if that is gone, or if another job has taken `resources`."""
    at_once = {"_fail_on_unavailable": True} if resources else {}
    strategy = NodeAffinitySchedulingStrategy(node, soft=False, **at_once)
    return kind.options(scheduling_strategy=strategy, **{"num_cpus": 0} | resources).remote()


def explain(error: Exception) -> str:
    """Says in one line why a call failed."""
    if "No module named 'warptune" in str(error):
        return "this warptune is not installed there. Install it for Ray's Python."
    if isinstance(error, RayActorError) and not isinstance(error, RayTaskError):
        return "its process died, or its node was lost"
    cause = error.cause if isinstance(error, RayTaskError) else error
    return describe_exception(cause).strip().splitlines()[0][:500]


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
    """Calls one function on every live node, without reserving anything there."""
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
        return NodeAnswer(host, node, failure=f"{explain(error)}\nRay's logs on that node say more.")
