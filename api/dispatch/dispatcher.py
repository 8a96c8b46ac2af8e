"""Decides the calls that no plan covers, times them, and files plans for the next ones."""

import contextlib
import os
import random
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warptune.dispatch.contests import Attempt, Contest
from warptune.dispatch.geometries import as_geometry
from warptune.dispatch.settings import Settings, forced_by_environment, frozen_by_environment
from warptune.dispatch.signatures import DispatchError, Function
from warptune.dispatch.stopwatches import Stopwatch, device_id, gpu_ids, stopwatch_for
from warptune.storage.dispatched import GeometryKey, Result, geometry_key
from warptune.storage.lookup import is_gpu
from warptune.tasks.values import Scalar, as_text

Step = tuple[Function | None, Function | None]  # compatible, and the implementation

_MOST_KEYS = 4  # spellings of one geometry. NaN has endless ones

# Never held while users' functions run. One for all dispatchers, so that a fork can take it.
_LOCK = threading.RLock()
_DISPATCHERS = weakref.WeakSet["Dispatcher"]()


class _Explorations(threading.local):
    count = 0


_explorations = _Explorations()


class Dispatcher:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._settings = name, settings
        self.plans: dict[object, tuple[Callable[[], bool] | None, tuple[Step, ...]]] = {}
        # Replaced and never changed, since it is read without the lock.
        self._implementations: dict[str, tuple[Function | None, Function]] = {}
        # Apart, so that geometries that are seen once do not push out those that were worth deciding.
        self._open, self._decided = OrderedDict[GeometryKey, Contest](), OrderedDict[GeometryKey, Contest]()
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
                if contest := self._open.pop(key, None):
                    self._drop_plan(contest)

    def results(self) -> list[Result]:
        with _LOCK:
            contests = [*self._decided.values(), *self._open.values()]
            for contest in contests:
                self._collect(contest)
            default = next(iter(self._implementations), "")
            return [
                Result(self.name, device_id(one.gpu), dict(one.geometry), dict(one.standings), default)
                for one in contests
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
            contest = self._contest(geometry)
            choice = self._choose(contest, names, values, given if known is self._implementations else [])
        if isinstance(choice, Attempt):
            return self._time(contest, choice, known[choice.name][1], arguments, named)
        _, function = known[choice]
        return function(*arguments, **named)

    def _choose(self, contest: Contest, names: list[str], values: Sequence[Any], given: Any) -> str | Attempt:
        """`given` is what to file a plan under, if it can be a key."""
        if self._environment is None:
            self._environment = forced_by_environment(self.name, self._implementations), frozen_by_environment()
        forced, is_frozen = self._environment
        if (is_frozen if self._is_frozen is None else self._is_frozen) or forced in names:
            order = [one for one in (forced, contest.hint) if one in self._implementations]
            order += contest.by_promise(list(self._implementations))
            self._file_plan(contest, given, None, [], order[:1] if forced in names else order)
            return next(name for name in order if name in names)
        is_due = contest.due is not None and contest.due()
        if len(names) == 1 and (is_due or not (contest.hint in names or contest.is_measured(names[0]))):
            self._file_plan(contest, given, None, [one for one in self._implementations if one not in names], names)
            return names[0]
        if is_due or contest.attempts or not (contest.hint in names or contest.settle(names)):
            watch = stopwatch_for(self._settings.timer, self._settings.clock, values)
            if watch.is_capturing():
                return contest.hint if contest.hint in names else contest.by_promise(names)[0]
            if choice := self._explore(contest, names, watch, is_due):
                return choice
        return self._exploit(contest, names, given, forced)

    def _explore(self, contest: Contest, names: list[str], watch: Stopwatch, is_due: bool) -> str | Attempt | None:
        """None if the choice is settled after all."""
        self._collect(contest)
        if is_due:
            self._drop_plan(contest)
            if self._settings.epsilon and not contest.hint and contest.settle(names):
                contest.due = self._settings.next_due(self._rng)
                if len(contest.attempts) >= self._settings.samples:  # the GPU is far behind
                    return None
                return contest.begin(self._rng.choice(names), names, watch)
            contest.reopen()
        if contest.hint in names or contest.settle(names):
            return None
        name = contest.next_to_time(names)
        return contest.by_promise(names)[0] if name is None else contest.begin(name, names, watch)

    def _exploit(self, contest: Contest, names: list[str], given: Any, forced: str | None) -> str:
        if contest.due is None:
            contest.due = self._settings.next_due(self._rng)
            if contest.due:
                contest.due()  # this call counts
        preferred = [name for name in (forced, contest.hint) if name in self._implementations]
        if contest.hint in names:
            self._file_plan(contest, given, contest.due, preferred[:-1], preferred[-1:])
            return contest.hint
        untried = [name for name in self._implementations if not contest.is_finished(name)]
        order = [name for name in contest.standings if contest.is_measured(name)]
        self._file_plan(contest, given, contest.due, preferred + untried, order)
        return next(name for name in order if name in names)

    def _file_plan(
        self, contest: Contest, given: Any, due: Callable[[], bool] | None, guards: list[str], order: list[str]
    ) -> None:
        """The plan runs the first compatible one in `order`, unless one of `guards` is compatible."""
        known = self._implementations
        steps = [*((known[name][0], None) for name in guards), *(known[name] for name in order)]
        key = tuple(given.items()) if given.__class__ is dict else given
        with contextlib.suppress(Exception):  # an unhashable geometry is decided on each call
            hash(key)
            if key not in contest.keys and len(contest.keys) < _MOST_KEYS:
                contest.keys.append(key)
            if key in contest.keys:
                self.plans[key] = due, tuple(steps)

    def _drop_plan(self, contest: Contest) -> None:
        while contest.keys:
            self.plans.pop(contest.keys.pop(), None)

    def _collect(self, contest: Contest) -> None:
        if contest.attempts:
            contest.collect()
            self._drop_plan(contest)
            if contest.standings and self._open.get(key := geometry_key(contest.geometry)) is contest:
                self._decided[key] = self._open.pop(key)

    def _time(self, contest: Contest, attempt: Attempt, function: Any, arguments: Any, named: Any) -> Any:
        _explorations.count += 1
        explorations, has_returned = _explorations.count, False
        try:
            attempt.watch.start()
            result = function(*arguments, **named)
            attempt.watch.stop()
            has_returned = True
            return result
        finally:
            with _LOCK:
                contest.end(attempt, has_returned, is_disturbed=_explorations.count != explorations)
                if attempt.watch.gpu is None:
                    self._collect(contest)

    def _contest(self, geometry: dict[str, Scalar]) -> Contest:
        key = geometry_key(geometry)
        for contests in (self._decided, self._open):
            if key in contests:
                contests.move_to_end(key)
                return contests[key]
        most = self._settings.max_geometries
        if len(self._open) + len(self._decided) >= most:
            crowded = self._open if len(self._open) > most // 4 else self._decided
            self._drop_plan(crowded.popitem(last=False)[1])
        contest = self._open[key] = Contest(geometry, self._settings.samples, self._settings.warmup)
        if winners := self._hints.get(key):
            # The driver is asked only where it must be: a process that has asked cannot use a GPU after a fork.
            devices = [*(gpu_ids() if any(map(is_gpu, winners)) else ()), device_id(None)]
            contest.hint = next((winners[device] for device in devices if device in winners), None)
        return contest

    def _forget_attempts(self) -> None:
        for contest in (*self._open.values(), *self._decided.values()):
            contest.attempts = []


def _after_fork() -> None:
    """The threads and GPU events of the parent's calls do not exist here."""
    for dispatcher in _DISPATCHERS:
        dispatcher._forget_attempts()
    _LOCK.release()


os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_after_fork)
