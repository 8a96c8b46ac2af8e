"""A dispatcher's options, and those that the environment sets."""

import itertools
import math
import os
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from warptune.dispatch.signatures import DispatchError
from warptune.dispatch.stopwatches import TIMERS, Clock
from warptune.tasks.core.errors import suggest

_LEAST = {"samples": 1, "warmup": 0, "max_geometries": 1, "explore_every": 1}
_NEVER = 2**62


@dataclass(frozen=True, slots=True, kw_only=True)
class DispatchSettings:
    """The checked options of `perf_dispatch`."""

    samples: int
    warmup: int
    explore_every: int | None
    explore_seconds: float | None
    epsilon: float
    max_geometries: int
    timer: str
    clock: Clock

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            is_unset = value is None and name == "explore_every"
            self._require(name, is_unset or (isinstance(value, int) and value >= least), f"an int, {least} or more")
        seconds = self.explore_seconds
        self._require("explore_seconds", seconds is None or (_is_number(seconds) and seconds > 0), "above zero")
        self._require("epsilon", _is_number(self.epsilon) and 0 <= self.epsilon < 1, "at least 0, and below 1")
        self._require("epsilon", not (self.epsilon and (self.explore_every or seconds)), "0 with explore_ options")
        self._require("timer", self.timer in TIMERS, f"one of {', '.join(TIMERS)}")
        self._require("clock", callable(self.clock), "a function that gives seconds")

    def next_due(self, rng: random.Random) -> Callable[[], bool] | None:
        """Makes a test, called once for each call, that turns true when it is time to explore again."""
        # The gaps between epsilon's calls are drawn, and not a number for each call.
        calls = math.log1p(-rng.random()) / math.log1p(-self.epsilon) if self.epsilon else self.explore_every
        counted = None if calls is None else partial(next, itertools.repeat(False, int(min(calls, _NEVER))), True)
        if self.explore_seconds is None:
            return counted
        clock, deadline = self.clock, self.clock() + self.explore_seconds
        return lambda: clock() >= deadline or (counted is not None and counted())

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise DispatchError(f"perf_dispatch: {name} must be {wanted}, not {getattr(self, name)!r}.")


def forced_by_environment(dispatcher: str, implementations: Collection[str]) -> str | None:
    """The implementation that WARPTUNE_DISPATCH forces, as `dispatcher=name`, or as a name for all."""
    forced = None
    for item in os.environ.get("WARPTUNE_DISPATCH", "").split(","):
        whose, _, name = (part.strip() for part in item.rpartition("="))
        if whose == dispatcher:
            if name not in implementations:
                raise DispatchError(
                    f"WARPTUNE_DISPATCH: {dispatcher} has no implementation {name!r}. {suggest(name, implementations)}"
                )
            return name
        if not whose and name in implementations:
            forced = forced or name
    return forced


def frozen_by_environment() -> bool:
    return os.environ.get("WARPTUNE_DISPATCH_FREEZE", "").strip().lower() not in ("", "0", "false", "no", "off")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
