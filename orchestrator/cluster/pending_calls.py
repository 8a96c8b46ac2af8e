"""Waits for all of the driver's outstanding calls at once, and hands each answer to its owner."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warptune.tasks.core.errors import describe_exception

OnValue = Callable[[Any], None]
OnError = Callable[[Exception], None]


class PendingCalls:
    """Ray calls that have no answer yet, each with its callbacks."""

    def __init__(self) -> None:
        self._calls: dict[Any, tuple[OnValue, OnError]] = {}

    def expect(self, call: Any, on_value: OnValue, on_error: OnError) -> None:
        """Awaits an object reference, or the next item of a generator."""
        self._calls[call] = on_value, on_error

    def forget(self, call: Any) -> None:
        self._calls.pop(call, None)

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
            on_value, on_error = self._calls.pop(call)
            try:
                value = ray.get(next(call) if isinstance(call, ray.ObjectRefGenerator) else call)
            except (RayError, StopIteration) as error:
                on_error(error)
            else:
                on_value(value)


def start_actor(kind: Any, node: str, **resources: float) -> Any:
    """Starts an actor pinned to a node, so that it fails at once if that is gone, and does not wait for another."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return kind.options(scheduling_strategy=strategy, **{"num_cpus": 0} | resources).remote()


def explain(error: Exception) -> str:
    """One line for a failed call."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return describe_exception(cause).strip().splitlines()[0][:500]
