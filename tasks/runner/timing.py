"""How many calls a sample takes, and how many samples a config gets."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from warptune.tasks.core.records import HOST_BOUND, SHARED_CORE, Status
from warptune.tasks.runner.device.arena import Arena
from warptune.tasks.runner.device.backend import Backend, BoundKernel, EnergyMeter, LaunchError, Step, Telemetry
from warptune.tasks.runner.device.buffers import SECOND_POISON
from warptune.tasks.runner.messages import RESTART_COST_S, TOO_SLOW_FACTOR, Outcome, RunnerSettings
from warptune.tasks.runner.watchdog import Watchdog

_MORE_SAMPLES = (2, 4)  # after the first, while the config stays close to the leader
_SAMPLING_US = 15_000  # no more are begun after this: slow kernels are less noisy, and the final decides anyway
_CHEAP_US = 1_000  # once a config's samples have taken longer, it must be ever closer to the leader to get more
_LONG_US = 2_000  # a call this long reads more than the caches hold, or uses it so often that fetching it hardly counts
_VERY_LONG_US = 20_000  # nor does it count that it was the first, which loads code and touches pages
AGAIN = "when it was called again, "
_AWAKE = 1.5  # once there are samples, a call within this factor of the fastest ends a warm-up
_RETAKES = 3
_TOO_SHORT = 2  # a sample is taken again if it should have had over this many times the calls
_TOO_LONG = 100
_THROTTLE_PAUSE_S = 0.05
_FIRST_CREDIT_S, _REPEATS_SHARE = 0.05, 0.05  # repeats on a shared core may take this long, plus this share of the time
_RECENT_S = 0.1  # many time slices
_LASTING_SHARE = 0.25  # one busy program takes half of a core


class WrongResultError(Exception):
    """A kernel failed a check. The message says how."""


def reject(fault: str, when: str = "") -> None:
    """Raises WrongResultError, unless `fault` is empty."""
    if fault:
        raise WrongResultError(when + fault)


def typical(samples: Sequence[float], quantile: float) -> float:
    return sorted(samples)[int(quantile * (len(samples) - 1) + 0.5)]


class ThrottleMonitor:
    """Says when to repeat samples. On a card that is always throttled, repeating would only waste the night."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._vain_repeats = 0
        self._read_at = time.perf_counter()
        self._waited_s = 0.0
        self._recent_share = 0.0  # of the time, lost to other programs
        self._credit_s = _FIRST_CREDIT_S  # for repeats on a shared core
        self._is_repeating = False
        self.latest = Telemetry()

    def should_repeat(self) -> bool:
        self._read()
        if not self.latest.throttle:
            self._vain_repeats = 0
        # Waiting lets a card cool, but frees no core.
        is_shared = SHARED_CORE in self.latest.throttle
        may_repeat = self._vain_repeats < _RETAKES and (self._credit_s > 0 or not is_shared)
        self._is_repeating = bool(self.latest.throttle) and may_repeat
        self._vain_repeats += self._is_repeating
        if self._is_repeating and not is_shared:
            time.sleep(_THROTTLE_PAUSE_S * self._vain_repeats)
        return self._is_repeating

    def start(self) -> tuple[float, float]:
        """The start of a trial or final, for `lasting`."""
        return self._read_at, self._waited_s

    def lasting(self, start: tuple[float, float]) -> list[str]:
        """The reasons that repeats did not cure. A shared core is judged over time: programs take turns at it."""
        seconds, waited_s = self._read_at - start[0], self._waited_s - start[1]
        if seconds > _RECENT_S and waited_s > _LASTING_SHARE * seconds:
            is_shared = True
        else:
            is_shared = self._recent_share > _LASTING_SHARE and waited_s > _LASTING_SHARE / 2 * seconds
        return [reason for reason in self.latest.throttle if reason != SHARED_CORE] + [SHARED_CORE] * is_shared

    def _read(self) -> None:
        self.latest, now = self._backend.telemetry(), time.perf_counter()
        seconds, self._read_at = now - self._read_at, now
        self._waited_s += self.latest.waited_s
        weight = -math.expm1(-seconds / _RECENT_S)
        self._recent_share += weight * (self.latest.waited_s / seconds - self._recent_share)
        self._credit_s += seconds * (_REPEATS_SHARE - self._is_repeating)


class KernelSampler:
    """Runs and times one kernel, on one arena at a time and always under a deadline."""

    def __init__(
        self,
        bind: Callable[[Arena], BoundKernel],
        arena: Arena,
        settings: RunnerSettings,
        watchdog: Watchdog,
        throttle: ThrottleMonitor,
    ) -> None:
        self._bind, self._kernel, self.arena = bind, bind(arena), arena
        self._settings, self._watchdog = settings, watchdog
        self._backend, self._throttle = arena.backend, throttle
        self._start = throttle.start()
        self._limit_s, self._first_call_s = settings.timeout_s, 0.0
        self._calls, self._kernel_us = 0, 0.0
        self._call_us = math.inf  # the fastest seen
        self._checked_us = 0.0  # the first call's
        self.samples: list[float] = []
        self.samples_uj: list[float] = []
        self._most_repeats = 1 if settings.cold else arena.backend.max_repeats
        self.most_in_a_row = 1  # of the calls in any one sample
        self._is_host_bound = False
        self.may_compile = False  # for arrays of a new shape, as a Python solver may
        self.note = ""  # why it was charged more than its samples took

    @property
    def time_us(self) -> float:
        return typical(self.samples, self._backend.quantile)

    @property
    def is_short(self) -> bool:
        """Whether further calls cost little."""
        return self._call_us < _LONG_US

    @property
    def is_tiny(self) -> bool:
        """Whether dozens of further calls cost little."""
        return self._call_us < _CHEAP_US

    def use(self, arena: Arena) -> None:
        """Turns to another dataset of the geometry."""
        arena.activate()
        self._kernel, self.arena = self._bind(arena), arena  # also on the same: others may have set its constants

    def limit_by(self, leader_us: float) -> None:
        self._limit_s = min(self._settings.timeout_s, max(RESTART_COST_S, TOO_SLOW_FACTOR * leader_us / 1e6))

    def allow_first_call(self, seconds: float) -> None:
        """Gives the next call this long besides the timeout, since it may compile."""
        self._first_call_s, self.may_compile = seconds, True

    def run_once(self) -> None:
        with self._deadline(self._first_call_s):
            rough_us = self._kernel.run()
        self._first_call_s = 0.0
        self._call_us = rough_us if 0 < rough_us < math.inf else self._backend.sample_us
        self._checked_us = self._checked_us or self._call_us

    def warm_up(self) -> None:
        """Untimed calls, after other work has used the caches and the core. A long kernel would not notice."""
        awake_at = time.perf_counter() + self._backend.wake_s
        # They are unchecked, so the checked call sets their number: ones that skip their work must not earn more.
        for _ in range(1 + int(1e6 * self._backend.wake_s / self._checked_us) if self.is_short else 0):
            fastest_us = self._call_us
            self.arena.restore_in_place()
            self.run_once()
            is_awake = self._calls > 0 and self._call_us < _AWAKE * fastest_us
            self._call_us = min(self._call_us, fastest_us)
            if is_awake or time.perf_counter() >= awake_at:
                return

    def pause(self) -> None:
        """Gives the kernel's threads a turn."""
        self._watchdog.let_threads_run()

    def time_one_call(self) -> float:
        """Microseconds of one call, after writes to every array that change only the in-place arguments."""
        self.arena.restore_in_place()
        self.arena.rewrite()
        return self.time_next_call()

    def time_next_call(self) -> float:
        """Microseconds of one call on the arrays as they are."""
        if self._settings.cold:
            self._backend.flush_caches()
        with self._deadline():
            rough_us = self._kernel.run()
        return rough_us if 0 < rough_us < math.inf else self._call_us

    def interleave(self, steps: Sequence[Step]) -> None:
        with self._deadline(2e-6 * len(steps) * self._call_us):
            self._kernel.interleave(steps)

    def race(self, leader_us: float | None) -> None:
        """Follows the checked call with samples, until the config is clearly behind or is known well enough."""
        margin, checked_us = self._backend.race_margin, math.inf if self._settings.cold else self._call_us
        # Far behind, the checked call may have compiled or filled a table. So only a second call rules a config out.
        is_just_behind = leader_us is not None and leader_us <= checked_us <= margin * leader_us
        if is_just_behind and checked_us >= _VERY_LONG_US and not self._throttle.should_repeat():
            return self._count_as_sample(checked_us)
        if self._backend.wake_s and not self._settings.cold:
            self.warm_up()
        self.take(1, "" if self.is_short else AGAIN)
        if _CHEAP_US <= checked_us < self.samples[0]:
            self._count_as_sample(checked_us)
        for count in _MORE_SAMPLES:
            # One sample can be slow by bad luck. The checked call is a second opinion, though a cold one.
            best_us, allowed = min(*self.samples, checked_us), 1 + (margin - 1) * min(1, _CHEAP_US / self._kernel_us)
            is_behind = leader_us is not None and best_us > allowed * leader_us
            may_be_unlucky = len(self.samples) < self._backend.fewest_samples and self._kernel_us < _LONG_US
            if (is_behind and not may_be_unlucky) or self._kernel_us > _SAMPLING_US:
                return
            self.take(count)
            margin = math.sqrt(margin)

    def take_checked(self, when: str) -> None:
        """Adds a sample that starts from poisoned outputs, and checks what it leaves."""
        if not self._settings.cold:
            self.warm_up()
        self.take(1, when)
        if self.arena.in_place and self.most_in_a_row > 1:
            self.arena.reset(SECOND_POISON)
            self.interleave([None])
            reject(self.arena.find_fault(), when)

    def retake_checked(self) -> None:
        """Replaces the samples with checked ones: as many, unless they take long."""
        for _ in range(min(self.discard_samples(), math.ceil(_SAMPLING_US / 3 / self._call_us))):
            self.take_checked(AGAIN)

    def discard_samples(self) -> int:
        """Forgets the samples of time, and says how many there were."""
        count, self.samples, self.most_in_a_row = len(self.samples), [], 1
        return count

    def time_singly(self) -> None:
        """Takes the samples again with one call each, so that every timed call is checked."""
        self._most_repeats = 1
        for _ in range(self.discard_samples()):
            self.take_checked(AGAIN)

    def charge(self, time_us: float, note: str) -> None:
        """Scales its samples up to this time."""
        factor, self.note = time_us / self.time_us, note
        self.samples = [factor * sample for sample in self.samples]
        self.samples_uj = [factor * sample for sample in self.samples_uj]

    def take(self, count: int, when: str = "") -> None:
        """Adds `count` samples. Throttled ones, and times that cannot be true, are taken again.

        With `when`, the start of a fault's description, the outputs are poisoned before and checked afterwards.
        """
        wanted = len(self.samples) + count
        for _ in range(_RETAKES):
            samples = self._sample(wanted - len(self.samples), when)
            while self._throttle.should_repeat():
                samples = self._sample(wanted - len(self.samples), when)
            self.samples += [sample for sample in samples if 0 < sample < math.inf]
            if len(self.samples) == wanted:
                return
        raise LaunchError(f"the timer gave no usable time: it read {samples[0]} us")

    def take_energy(self, meter: EnergyMeter) -> None:
        """Adds a sample of energy. It follows one of time, which has found how many calls may run in a row."""
        repeats = min(self._repeats(), self.arena.steady_repeats) if self.arena.in_place else self._repeats()
        for _ in range(_RETAKES):
            with self._deadline(meter.longest_s(repeats * self._call_us)):
                energy_uj = meter.measure(self._kernel, repeats, self._call_us, self._before())
            if 0 < energy_uj < math.inf:
                return self.samples_uj.append(energy_uj)
        raise LaunchError(f"the power sensor gave no usable energy: it read {energy_uj:.3g} uJ")

    def outcome(self, job: int) -> Outcome:
        telemetry = self._throttle.latest
        return Outcome(
            job,
            Status.OK,
            self.time_us,
            tuple(self.samples),
            detail=self.note or (HOST_BOUND if self._is_host_bound else ""),
            calls=self._calls,
            kernel_s=self._kernel_us / 1e6,
            clock_mhz=telemetry.clock_mhz,
            temperature_c=telemetry.temperature_c,
            throttle=",".join(self._throttle.lasting(self._start)),
            energy_uj=statistics.median(self.samples_uj) if self.samples_uj else None,
            samples_uj=tuple(self.samples_uj),
        )

    def _deadline(self, allowance_s: float = 0.0) -> AbstractContextManager[None]:
        return self._watchdog.deadline(self._limit_s, self._limit_s == self._settings.timeout_s, allowance_s)

    def _count_as_sample(self, call_us: float) -> None:
        self.samples.append(call_us)
        self._calls, self._kernel_us = self._calls + 1, self._kernel_us + call_us

    def _sample(self, count: int, when: str) -> list[float]:
        arena = self.arena
        while True:
            repeats = self._repeats()
            with self._deadline(2e-6 * count * repeats * self._call_us):
                samples = self._kernel.sample(repeats, count, self._before(poisoned=bool(when)))
            if when and arena.in_place and repeats > 1:  # the reference is that of one call
                reject(arena.find_damage(), when + "it ")
            elif when:
                reject(arena.find_fault(), when)
            if arena.in_place and repeats > arena.steady_repeats:
                if arena.has_drifted():
                    arena.memory.drifting_repeats = repeats
                    continue
                arena.steady_repeats = repeats
            usable = [sample for sample in samples if 0 < sample < math.inf]
            self._call_us = min([self._call_us, *usable])
            if repeats > 1 and usable and min(usable) > _TOO_LONG * self._call_us:
                self._call_us = min(usable)  # it was sized by a call that did no work
            if self._repeats() > _TOO_SHORT * repeats:
                continue  # it was sized by a call that had stalled, so the timer's own cost is much of it
            self._calls += count * repeats
            self.most_in_a_row = max(self.most_in_a_row, repeats)
            self._is_host_bound = self._kernel.is_host_bound
            self._kernel_us += repeats * sum(usable)
            return samples

    def _repeats(self) -> int:
        """How many calls in a row the next sample takes."""
        if self.arena.needs_restoring:
            return 1
        wanted = min(self._most_repeats, math.ceil(self._backend.sample_us / self._call_us))
        drifting = self.arena.memory.drifting_repeats
        return wanted if drifting is None else min(wanted, max(drifting // 2, self.arena.steady_repeats))

    def _before(self, poisoned: bool = False) -> Callable[[], None] | None:
        restore = partial(self.arena.reset, SECOND_POISON) if poisoned else self.arena.restore_in_place

        def restore_and_flush() -> None:
            restore()
            self._backend.flush_caches()

        if self._settings.cold:
            return restore_and_flush
        return restore if poisoned or self.arena.in_place or self.arena.needs_restoring else None


class EmulatedSampler(KernelSampler):
    """For an emulated device: calls a kernel only to check it. The time of each such call is a sample."""

    def run_once(self) -> None:
        super().run_once()
        self._count_as_sample(self._call_us)

    def race(self, leader_us: float | None) -> None:
        pass

    def take_checked(self, when: str) -> None:
        self.arena.reset(SECOND_POISON)
        self.run_once()
        reject(self.arena.find_fault(), when)
