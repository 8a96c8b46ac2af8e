"""Candidates on the GPU: compiled kernels, and Python solvers timed so that the two can be compared."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from warptune.tasks.platforms.cuda.context import Context, LoadedLaunch, Module
from warptune.tasks.platforms.cuda.timer import (
    GATE_US,
    HOST_CLOCK_ABOVE_US,
    HOST_US_PER_LAUNCH,
    LAUNCH_ALLOWANCE_US,
    SHORTEST_KERNEL_US,
    STRAY_US,
    WAIT_ALLOWANCE_US,
    WARM_UP_BELOW_US,
    Probe,
    Queuer,
    Timer,
)
from warptune.tasks.runner.device.backend import LaunchError, Step
from warptune.tasks.spec.solvers import Launch

_PROBES = 3
_HOST_BOUND = 1.1  # times what the GPU took


class CompiledKernel:
    """A binary's launches, bound to their arguments. Calls in a row are captured in a graph."""

    is_host_bound = False

    def __init__(
        self, context: Context, timer: Timer, module: Module, launches: Sequence[Launch], arguments: tuple[Any, ...]
    ) -> None:
        self._context, self._timer = context, timer
        steps = [LoadedLaunch(context.cupy, module, launch) for launch in launches]
        self._steps = [(step, step.parameters(arguments, context.allocate)) for step in steps]
        self._graphs: dict[int, Any] = {}
        self._rough_us = 0.0

    def run(self) -> float:
        with self._context.errors(of_candidate=True):
            (reading,) = self._timer.read(self._plain(1), 1, None, self._gate_us(1), warm_up=False)
        self._rough_us = reading.device_us
        return reading.device_us

    def sample(self, repeats: int, count: int, before: Callable[[], None] | None) -> list[float]:
        with self._context.errors(of_candidate=True):
            graph = self._graph(repeats) if repeats > 1 else None
            if graph is None:
                work, gate_us = self._plain(repeats), self._gate_us(repeats)
            else:
                work, gate_us = lambda: graph.launch(self._context.stream), GATE_US
            warm_up = self._rough_us < WARM_UP_BELOW_US
            readings = self._timer.measure(work, count, before, gate_us=gate_us, warm_up=warm_up)
        samples = [reading.device_us / repeats for reading in readings]
        self._rough_us = min(samples)  # that of `run` may have included a wait for the host
        return samples

    def interleave(self, steps: Sequence[Step]) -> None:
        def work() -> None:
            for step in steps:
                _copy(self._context, *step) if step else self._queue(1, self._context.stream)

        with self._context.errors(of_candidate=True):
            self._timer.read(work, 1, None, self._gate_us(len(steps)), warm_up=False)

    @contextlib.contextmanager
    def queueing(self, repeats: int) -> Iterator[Queuer]:
        """Gives a function that queues `repeats` calls, and does not wait for them."""
        with self._context.errors(of_candidate=True):
            graph = self._graph(repeats) if repeats > 1 else None
            yield self._plain(repeats) if graph is None else lambda: graph.launch(self._context.stream)

    def _gate_us(self, repeats: int) -> float:
        return GATE_US + HOST_US_PER_LAUNCH * (repeats * len(self._steps) - 1)

    def _plain(self, repeats: int) -> Queuer:
        return lambda: self._queue(repeats, self._context.stream)

    def _queue(self, repeats: int, stream: Any) -> None:
        for step, parameters in self._steps * repeats:
            try:
                step.queue(parameters, stream)
            except RuntimeError as error:
                raise LaunchError(f"{error} ({step})") from error

    def _graph(self, repeats: int) -> Any:
        """A graph of `repeats` calls, or None if they cannot be captured: plain ones then work, or show the fault."""
        if self._context.cupy.cuda.runtime.is_hip:  # CuPy does not support capture there, and cannot upload a graph
            return None
        if repeats not in self._graphs:
            try:
                self._graphs[repeats] = self._capture(repeats)
            except (RuntimeError, LaunchError):
                return None
        return self._graphs[repeats]

    def _capture(self, repeats: int) -> Any:
        stream = self._context.cupy.cuda.Stream(non_blocking=True)  # its own, so that a failure spoils no other
        stream.begin_capture()
        try:
            self._queue(repeats, stream)
        finally:
            graph = stream.end_capture()
        graph.upload(self._context.stream)  # or its first launch would, inside a sample
        return graph


class PythonKernel:
    """A call that may do anything, so it is never captured in a graph.

    Events behind a gate time it like a compiled kernel, but they miss work on the host and on other streams. So the
    host's clock sets a floor: all that it saw, less an allowance for launching. A call that waits for the GPU, or
    leaves work on other streams, or queues none on ours, gets no allowance.
    """

    def __init__(self, context: Context, timer: Timer, call: Queuer) -> None:
        self._context, self._timer, self._call = context, timer, call
        self.is_host_bound = False

    def run(self) -> float:
        with self._calling():
            return self._timer.probe(self._call, None).total_us

    def sample(self, repeats: int, count: int, before: Callable[[], None] | None) -> list[float]:
        def work() -> None:
            for _ in range(repeats):
                self._call()

        if before is not None:
            before = partial(self._finish, before)
        with self._calling():
            probes = [self._timer.probe(work, before)]
            if probes[0].total_us < HOST_CLOCK_ABOVE_US:
                probes += (self._timer.probe(work, before) for _ in range(_PROBES - 1))
                totals_us = self._gated(work, repeats, count, before, probes)
            else:
                probes += (self._timer.probe(work, before) for _ in range(count - 1))
                totals_us = [probe.total_us for probe in probes]
                self.is_host_bound = all(probe.host_us > probe.total_us / 2 for probe in probes)
        return [total_us / repeats for total_us in totals_us]

    def interleave(self, steps: Sequence[Step]) -> None:
        with self._calling():
            self._context.synchronize()
            for step in steps:
                self._finish(partial(_copy, self._context, *step) if step else self._call)

    @contextlib.contextmanager
    def queueing(self, repeats: int) -> Iterator[Queuer]:
        with self._calling():
            yield lambda: [self._call() for _ in range(repeats)]

    def _finish(self, work: Queuer) -> None:
        """Waits for `work`, since the call may use a stream that does not wait for ours."""
        work()
        self._context.synchronize()

    def _gated(self, work: Queuer, repeats: int, count: int, before: Queuer | None, probes: list[Probe]) -> list[float]:
        # The least of each, since a busy host only ever adds to them.
        host_us, total_us = min(probe.host_us for probe in probes), min(probe.total_us for probe in probes)
        strays = min(probe.stray_us for probe in probes) > STRAY_US
        idle_us = self._timer.idle_us + repeats * SHORTEST_KERNEL_US
        floor_us = total_us - repeats * LAUNCH_ALLOWANCE_US - WAIT_ALLOWANCE_US
        gate_us = GATE_US + 1.5 * host_us
        readings = self._timer.measure(work, count, before, gate_us=gate_us)
        totals_us = [
            max(one.device_us, floor_us if one.held and one.device_us > idle_us and not strays else total_us)
            for one in readings
        ]
        pairs = zip(readings, totals_us, strict=True)
        self.is_host_bound = not strays and all(not one.clean or us > _HOST_BOUND * one.device_us for one, us in pairs)
        return totals_us

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        # CuPy's current stream belongs to the thread, and the call may change it.
        with self._context.errors(of_candidate=True):
            self._context.stream.use()
            try:
                yield
            finally:
                self._context.stream.use()


def _copy(context: Context, target: Any, source: Any) -> None:
    target.data.copy_from_device_async(source.data, source.nbytes, context.stream)
