"""Times queued work on the GPU, with the host's launch latency hidden behind a gate kernel."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter  # by name, so that a solver that patches `time` changes nothing
from typing import Any

import numpy as np

from warptune.tasks.platforms.cuda.context import Context

Queuer = Callable[[], object]

# What timing assumes of a GPU and its host.
SAMPLE_US = 100.0  # a pair of events adds about 2 us
MAX_REPEATS = 32
RACE_MARGIN = 1.25
CYCLES_PER_US = 2000  # a fast clock; on a slower one the gate only lasts longer
GATE_US = 30.0  # enough to queue one launch or graph, and its events
HOST_US_PER_LAUNCH = 10.0  # to queue each further launch
WARM_UP_BELOW_US = 200.0  # a longer kernel gains too little from a warm cache to pay for another run
# Of Python solvers.
LAUNCH_ALLOWANCE_US = 25.0  # of host time per call: what starting a kernel from Python may cost, and is not counted
WAIT_ALLOWANCE_US = 15.0  # per sample: starting on an idle GPU, and seeing that it is idle again
STRAY_US = 5.0  # other streams that finish this much later than ours were doing part of the work
SHORTEST_KERNEL_US = 0.3
HOST_CLOCK_ABOVE_US = 5000.0  # here launch latency is under 1%, and a second way of timing would only cost time

_MAX_GATE_US = 50_000.0
_ATTEMPTS = 4
_NEGLIGIBLE = 0.005  # of a sample


@dataclass(frozen=True, slots=True)
class Reading:
    """One sample, by the GPU's events and by the host's clock."""

    device_us: float
    host_us: float  # to queue the work
    held: bool  # all of it was queued before the GPU began

    @property
    def clean(self) -> bool:
        """Whether the time is free of waiting for the host."""
        return self.held or self.host_us < _NEGLIGIBLE * self.device_us


@dataclass(frozen=True, slots=True)
class Probe:
    """Work on an idle GPU with no gate, by the host's clock."""

    host_us: float  # until it returned
    total_us: float  # until every stream had finished
    stray_us: float  # of that, after our stream and the default one had


class Timer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._gate = context.helpers.function("gate")
        self._events: list[Any] = []
        self._joining = context.cupy.cuda.Event()

    @cached_property
    def idle_us(self) -> float:
        """What a sample of no work reads."""
        return min(reading.device_us for reading in self.measure(lambda: None, 3))

    @cached_property
    def idle_stray_us(self) -> float:
        """How late other streams seem to finish when they have no work: a first wait for them may cost more."""
        return statistics.median(self._probe(lambda: self._hold(1.0), None, 0.0).stray_us for _ in range(5))

    def probe(self, work: Queuer, before: Queuer | None = None) -> Probe:
        return self._probe(work, before, self.idle_stray_us)

    def measure(
        self, work: Queuer, count: int, before: Queuer | None = None, *, gate_us: float = GATE_US, warm_up: bool = False
    ) -> list[Reading]:
        """Takes `count` readings. Those for which the gate opened too early are taken again behind a longer one.

        If it never holds, as when `work` waits for the GPU, the readings that are not `clean` say so.
        """
        kept: list[Reading] = []
        spoiled: list[Reading] = []
        for _ in range(_ATTEMPTS):
            readings = self.read(work, count - len(kept), before, gate_us, warm_up)
            kept += (reading for reading in readings if reading.clean)
            spoiled = [reading for reading in readings if not reading.clean]
            if not spoiled:
                break
            gate_us = min(2 * max(gate_us, *(reading.host_us for reading in spoiled)), _MAX_GATE_US)
        return kept + spoiled

    def read(self, work: Queuer, count: int, before: Queuer | None, gate_us: float, warm_up: bool) -> list[Reading]:
        """One attempt to measure. `gate_us` is per sample. A warm-up is a gate too, but none may follow `before`."""
        stream = self._context.stream
        self._events += [self._context.cupy.cuda.Event() for _ in range(2 * count - len(self._events))]
        pairs = [(self._events[2 * n], self._events[2 * n + 1]) for n in range(count)]
        if before is None:
            self._hold(gate_us * (count + warm_up))
            if warm_up:
                work()
        queued = []
        for start, end in pairs:
            if before is not None:
                before()
                self._hold(gate_us)
            began = perf_counter()
            start.record(stream)
            work()
            end.record(stream)
            queued.append((1e6 * (perf_counter() - began), not start.done))
        self._context.synchronize()
        elapsed_ms = self._context.cupy.cuda.get_elapsed_time
        return [Reading(1e3 * elapsed_ms(*pair), *queueing) for pair, queueing in zip(pairs, queued, strict=True)]

    def _probe(self, work: Queuer, before: Queuer | None, idle_stray_us: float) -> Probe:
        if before is not None:
            before()
        synchronize = self._context.synchronize
        synchronize()
        times = [perf_counter()]
        for step in (work, self._wait_for_ours, synchronize, synchronize):
            step()
            times.append(perf_counter())
        _, returned, ours_done, all_done, again = (1e6 * (moment - times[0]) for moment in times)
        # The second wait is what one costs by itself.
        stray_us = max((all_done - ours_done) - (again - all_done) - idle_stray_us, 0.0)
        return Probe(returned, ours_done + stray_us, stray_us)

    def _wait_for_ours(self) -> None:
        """Waits for our stream, with an event on it: only then does it wait for the default one, which PyTorch uses."""
        self._joining.record(self._context.stream)
        self._context.stream.synchronize()

    def _hold(self, duration_us: float) -> None:
        self._gate((1,), (1,), (np.int64(duration_us * CYCLES_PER_US),), 0, self._context.stream)
