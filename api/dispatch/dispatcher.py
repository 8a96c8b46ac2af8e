"""Decides the calls that no plan covers, times them, and files plans for the next ones."""

import contextlib
import math
import os
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from warptune.dispatch.geometries import as_geometry
from warptune.dispatch.settings import DispatchSettings, forced_by_environment, frozen_by_environment
from warptune.dispatch.signatures import DispatchError, Function
from warptune.dispatch.stopwatches import CallTimer, device_id, gpu_ids, timer_for
from warptune.storage.lookup.dispatch_file import DispatchResult, GeometryKey, geometry_key
from warptune.tasks.core.devices import is_gpu
from warptune.tasks.core.values import Scalar, as_text

_MARGIN = 1.02  # a challenger must beat the winner by this, so that equals do not take turns
_SHORTEST_US = 1e-3  # for a call that the clock could not see
_MOST_DISTURBED = 20

PlanStep = tuple[Function | None, Function | None]  # compatible, and the implementation

_MOST_KEYS = 4  # spellings of one geometry. NaN has endless ones

# Never held while users' functions run. One for all dispatchers, so that a fork can take it.
_LOCK = threading.RLock()
_DISPATCHERS = weakref.WeakSet["CallDispatcher"]()


@dataclass(eq=False, slots=True)
class TimedCall:
    """A timed call, from when it is chosen until its time is read."""

    name: str
    rivals: Sequence[str]
    timer: CallTimer
    is_warm: bool
    is_readable: bool = False  # it has returned, and counts


@dataclass(slots=True)
class _Score:
    samples_us: deque[float] = field(default_factory=deque)
    turns: int = 0
    returns: int = 0
    failures: int = 0  # in a row
    disturbed: int = 0


class GeometryState:
    """The samples, ranking and calls in flight of one geometry. Its caller holds the lock."""

    def __init__(self, geometry: dict[str, Scalar], samples: int, warmup: int) -> None:
        self.geometry, self._samples, self._warmup = geometry, samples, warmup
        self.standings: dict[str, tuple[float, ...]] = {}  # the samples of the last decision, best first
        self.gpu: int | None = None
        self.hint: str | None = None  # a file's winner, which is trusted until it is time to explore
        self.due: Callable[[], bool] | None = None  # whether it is
        self.keys: list[object] = []  # under which its plan is filed
        self.attempts: list[TimedCall] = []
        self._scores = defaultdict[str, _Score](_Score)
        self._has_new_samples = False

    def is_measured(self, name: str) -> bool:
        return len(self._scores[name].samples_us) >= self._samples

    def is_finished(self, name: str) -> bool:
        return self.is_measured(name) or self._scores[name].failures >= self._samples

    def settle(self, names: Sequence[str]) -> bool:
        """Whether the winner among `names` is known. One that keeps raising is given up, if another does not."""
        if not all(map(self.is_finished, names)) or not any(map(self.is_measured, names)):
            return False
        if self._has_new_samples:
            holder = next(iter(self.standings), None)
            measured = {name: tuple(one.samples_us) for name, one in self._scores.items() if self.is_measured(name)}
            order = sorted(measured, key=lambda name: median(measured[name]) / (_MARGIN if name == holder else 1))
            self.standings, self._has_new_samples = {name: measured[name] for name in order}, False
        return True

    def ranked(self, names: Sequence[str]) -> list[str]:
        """Ranks implementations by the last decision, then by what samples there are, then as given."""
        places = {name: place for place, name in enumerate(self.standings)}
        return sorted(
            names, key=lambda name: (places.get(name, math.inf), median(self._scores[name].samples_us or [math.inf]))
        )

    def next_to_time(self, names: Sequence[str]) -> str | None:
        """The next to time, round-robin, so that drift falls on all alike. None if enough are under way."""
        has_any = any(map(self.is_measured, names))
        wanted = [
            name
            for name in names
            if not (has_any and self.is_finished(name))
            and len(self._scores[name].samples_us) + sum(one.name == name for one in self.attempts) < self._samples
        ]
        return min(wanted, key=lambda name: self._scores[name].turns, default=None)

    def begin(self, name: str, rivals: Sequence[str], timer: CallTimer) -> TimedCall:
        score = self._scores[name]
        score.turns += 1
        self.attempts.append(TimedCall(name, rivals, timer, is_warm=score.returns >= self._warmup))
        return self.attempts[-1]

    def end(self, attempt: TimedCall, has_returned: bool, is_disturbed: bool) -> None:
        """Ends a timed call. One inside which a dispatcher explored does not count, unless that never stops."""
        if attempt not in self.attempts:  # of an earlier round
            return
        score = self._scores[attempt.name]
        score.returns += has_returned
        score.failures = 0 if has_returned else score.failures + 1
        score.disturbed += is_disturbed
        if has_returned and attempt.is_warm and (not is_disturbed or score.disturbed > _MOST_DISTURBED):
            attempt.is_readable = True
        else:
            self.attempts.remove(attempt)

    def collect(self) -> None:
        """Takes the times that are ready, and waits for none."""
        for attempt in [one for one in self.attempts if one.is_readable]:
            if (time_us := attempt.timer.read_us()) is not None:
                self.attempts.remove(attempt)
                samples = self._scores[attempt.name].samples_us
                samples.append(max(time_us, _SHORTEST_US))
                if len(samples) > self._samples:
                    samples.popleft()
                self.gpu, self._has_new_samples = attempt.timer.gpu, True
                self.settle(attempt.rivals)

    def reopen(self) -> None:
        self.hint, self.due, self.attempts = None, None, []
        self._scores = defaultdict(_Score, {name: _Score(returns=one.returns) for name, one in self._scores.items()})


class _Explorations(threading.local):
    count = 0


_explorations = _Explorations()


class CallDispatcher:
    """Chooses an implementation for each call of one prototype, by explore and exploit."""

    def __init__(self, name: str, settings: DispatchSettings) -> None:
        self.name, self._settings = name, settings
        self.plans: dict[object, tuple[Callable[[], bool] | None, tuple[PlanStep, ...]]] = {}
        # Replaced and never changed, since it is read without the lock.
        self._implementations: dict[str, tuple[Function | None, Function]] = {}
        # Apart, so that geometries that are seen once do not push out those that were worth deciding.
        self._open, self._decided = OrderedDict[GeometryKey, GeometryState](), OrderedDict[GeometryKey, GeometryState]()
        self._hints: dict[GeometryKey, dict[str, str]] = {}  # winners by device
        self._is_frozen: bool | None = None  # None leaves it to the environment
        self._environment: tuple[str | None, bool] | None = None
        self._rng = random.Random(name)
        with _LOCK:
            _DISPATCHERS.add(self)

    def add(self, name: str, function: Function, compatible: Function | None) -> None:
        with _LOCK:
            if name in self._implementations:
                raise DispatchError(f"{self.name} already has an implementation {name!r}. Rename one, or give name=.")
            self._implementations = {**self._implementations, name: (compatible, function)}
            self._environment = None
            self.plans.clear()

    def freeze(self, frozen: bool = True) -> None:
        with _LOCK:
            self._is_frozen = frozen
            self.plans.clear()

    def take_hints(self, hints: Mapping[GeometryKey, Mapping[str, str]]) -> None:
        with _LOCK:
            for key, winners in hints.items():
                self._hints.setdefault(key, {}).update(winners)
                if state := self._open.pop(key, None):
                    self._drop_plan(state)

    def results(self) -> list[DispatchResult]:
        with _LOCK:
            states = [*self._decided.values(), *self._open.values()]
            for state in states:
                self._collect(state)
            default = next(iter(self._implementations), "")
            return [
                DispatchResult(self.name, device_id(one.gpu), dict(one.geometry), dict(one.standings), default)
                for one in states
                if one.standings
            ]

    def decide(self, given: Any, /, *arguments: Any, **named: Any) -> Any:
        try:
            geometry = as_geometry(given)
        except ValueError as error:
            raise DispatchError(f"{self.name}: geometry returned {error}. Return sizes, flags and names.") from None
        known = self._implementations
        names = [name for name, (fits, _) in known.items() if fits is None or fits(*arguments, **named)]
        if not names:
            fix = f"Widen one of {', '.join(known)}, or register another" if known else "Register one"
            raise DispatchError(f"{self.name} has no implementation compatible with {as_text(geometry)}. {fix}.")
        values = (*arguments, *named.values())
        with _LOCK:
            state = self._state(geometry)
            choice = self._choose(state, names, values, given if known is self._implementations else [])
        if isinstance(choice, TimedCall):
            return self._time(state, choice, known[choice.name][1], arguments, named)
        _, function = known[choice]
        return function(*arguments, **named)

    def _choose(self, state: GeometryState, names: list[str], values: Sequence[Any], given: Any) -> str | TimedCall:
        """Chooses what to run or to time. `given` is what to file a plan under, if it can be a key."""
        if self._environment is None:
            self._environment = forced_by_environment(self.name, self._implementations), frozen_by_environment()
        forced, is_frozen = self._environment
        if (is_frozen if self._is_frozen is None else self._is_frozen) or forced in names:
            order = [one for one in (forced, state.hint) if one in self._implementations]
            order += state.ranked(list(self._implementations))
            self._file_plan(state, given, None, [], order[:1] if forced in names else order)
            return next(name for name in order if name in names)
        is_due = state.due is not None and state.due()
        if len(names) == 1 and (is_due or not (state.hint in names or state.is_measured(names[0]))):
            self._file_plan(state, given, None, [one for one in self._implementations if one not in names], names)
            return names[0]
        if is_due or state.attempts or not (state.hint in names or state.settle(names)):
            timer = timer_for(self._settings.timer, self._settings.clock, values)
            if timer.is_capturing():
                return state.hint if state.hint in names else state.ranked(names)[0]
            if choice := self._explore(state, names, timer, is_due):
                return choice
        return self._exploit(state, names, given, forced)

    def _explore(
        self, state: GeometryState, names: list[str], timer: CallTimer, is_due: bool
    ) -> str | TimedCall | None:
        """Chooses an implementation to time. None if the choice is settled after all."""
        self._collect(state)
        if is_due:
            self._drop_plan(state)
            if self._settings.epsilon and not state.hint and state.settle(names):
                state.due = self._settings.next_due(self._rng)
                if len(state.attempts) >= self._settings.samples:  # the GPU is far behind
                    return None
                return state.begin(self._rng.choice(names), names, timer)
            state.reopen()
        if state.hint in names or state.settle(names):
            return None
        name = state.next_to_time(names)
        return state.ranked(names)[0] if name is None else state.begin(name, names, timer)

    def _exploit(self, state: GeometryState, names: list[str], given: Any, forced: str | None) -> str:
        if state.due is None:
            state.due = self._settings.next_due(self._rng)
            if state.due:
                state.due()  # this call counts
        preferred = [name for name in (forced, state.hint) if name in self._implementations]
        if state.hint in names:
            self._file_plan(state, given, state.due, preferred[:-1], preferred[-1:])
            return state.hint
        untried = [name for name in self._implementations if not state.is_finished(name)]
        order = [name for name in state.standings if state.is_measured(name)]
        self._file_plan(state, given, state.due, preferred + untried, order)
        return next(name for name in order if name in names)

    def _file_plan(
        self, state: GeometryState, given: Any, due: Callable[[], bool] | None, guards: list[str], order: list[str]
    ) -> None:
        """Caches a plan, which runs the first compatible one in `order`, unless one of `guards` is compatible."""
        known = self._implementations
        steps = [*((known[name][0], None) for name in guards), *(known[name] for name in order)]
        key = tuple(given.items()) if given.__class__ is dict else given
        with contextlib.suppress(Exception):  # an unhashable geometry is decided on each call
            hash(key)
            if key not in state.keys and len(state.keys) < _MOST_KEYS:
                state.keys.append(key)
            if key in state.keys:
                self.plans[key] = due, tuple(steps)

    def _drop_plan(self, state: GeometryState) -> None:
        while state.keys:
            self.plans.pop(state.keys.pop(), None)

    def _collect(self, state: GeometryState) -> None:
        if state.attempts:
            state.collect()
            self._drop_plan(state)
            if state.standings and self._open.get(key := geometry_key(state.geometry)) is state:
                self._decided[key] = self._open.pop(key)

    def _time(self, state: GeometryState, attempt: TimedCall, function: Any, arguments: Any, named: Any) -> Any:
        _explorations.count += 1
        explorations, has_returned = _explorations.count, False
        try:
            attempt.timer.start()
            result = function(*arguments, **named)
            attempt.timer.stop()
            has_returned = True
            return result
        finally:
            with _LOCK:
                state.end(attempt, has_returned, is_disturbed=_explorations.count != explorations)
                if attempt.timer.gpu is None:
                    self._collect(state)

    def _state(self, geometry: dict[str, Scalar]) -> GeometryState:
        key = geometry_key(geometry)
        for states in (self._decided, self._open):
            if key in states:
                states.move_to_end(key)
                return states[key]
        most = self._settings.max_geometries
        if len(self._open) + len(self._decided) >= most:
            crowded = self._open if len(self._open) > most // 4 else self._decided
            self._drop_plan(crowded.popitem(last=False)[1])
        state = self._open[key] = GeometryState(geometry, self._settings.samples, self._settings.warmup)
        if winners := self._hints.get(key):
            # The driver is asked only where it must be: a process that has asked cannot use a GPU after a fork.
            devices = [*(gpu_ids() if any(map(is_gpu, winners)) else ()), device_id(None)]
            state.hint = next((winners[device] for device in devices if device in winners), None)
        return state

    def _forget_attempts(self) -> None:
        for state in (*self._open.values(), *self._decided.values()):
            state.attempts = []


def _after_fork() -> None:
    """Forgets the calls in flight, since their threads and GPU events do not exist in the child."""
    for dispatcher in _DISPATCHERS:
        dispatcher._forget_attempts()
    _LOCK.release()


os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_after_fork)
