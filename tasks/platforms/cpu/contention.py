"""Measures how long this process's working threads were kept off their cores by other programs."""

import contextlib
import os
import resource
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from warptune.tasks.core.records import SHARED_CORE
from warptune.tasks.runner.device.backend import Telemetry

_NOTABLE = 0.1  # of the time between two readings
_OTHERS_SHARE, _LEAST_WORK = 0.25, 0.02  # of the process's CPU time, and of the time between two readings


class _Thread(NamedTuple):
    ran_s: float
    waited_s: float  # on a run queue. Sleep and I/O are no part of it


class _Reading(NamedTuple):
    at_s: float
    ran_s: float  # by the whole process, and by the children that it has waited for
    caller: int
    sleeps: int  # the caller's voluntary context switches
    threads: dict[int, _Thread]


class ContentionMonitor:
    """Compares each reading of the scheduler's counters with the one before."""

    def __init__(self) -> None:
        self._last = _read(())

    def telemetry(self) -> Telemetry:
        before, now = self._last, _read(self._last.threads)
        wall_s, ran_s = now.at_s - before.at_s, now.ran_s - before.ran_s
        spent = {
            id: _Thread(thread.ran_s - old.ran_s, thread.waited_s - old.waited_s)
            for id, thread in now.threads.items()
            if (old := before.threads.get(id))
        }
        if now.caller in spent and (now.caller, now.sleeps) == (before.caller, before.sleeps):
            # It never slept, so all the rest was taken from it, also by a hypervisor or by a CPU quota.
            spent[now.caller] = spent[now.caller]._replace(waited_s=wall_s - spent[now.caller].ran_s)
        working = {id: thread for id, thread in spent.items() if sum(thread) > _NOTABLE * wall_s}
        unplaced_s = max(0.0, ran_s - sum(thread.ran_s for thread in working.values()))
        waited_s = max(0.0, min(wall_s, _longest_wait(working) - unplaced_s))
        # Ray keeps dozens of idle threads, so the others are read only when some of them have been working.
        if unplaced_s > max(_OTHERS_SHARE * ran_s, _LEAST_WORK * wall_s):
            self._last = _read(map(int, os.listdir("/proc/self/task")))
        else:
            self._last = now._replace(
                threads={id: one for id, one in now.threads.items() if id in working or id == now.caller}
            )
        return Telemetry(throttle=(SHARED_CORE,) if waited_s > _NOTABLE * wall_s else (), waited_s=waited_s)


def _longest_wait(threads: dict[int, _Thread]) -> float:
    """The longest wait of one thread, less what the others ran where they outnumber its cores."""
    cores = {}
    for id in threads:
        with contextlib.suppress(ProcessLookupError):
            cores[id] = os.sched_getaffinity(id)
    longest_s = 0.0
    for id, own in cores.items():
        if (waited_s := threads[id].waited_s) > longest_s:
            rivals = [threads[other].ran_s for other, theirs in cores.items() if other != id and own & theirs]
            longest_s = max(longest_s, waited_s - (sum(rivals) if len(rivals) >= len(own) else 0))
    return longest_s


def _read(ids: Iterable[int]) -> _Reading:
    caller, threads = threading.get_native_id(), {}
    for id in {caller, *ids}:
        with contextlib.suppress(OSError):  # the thread has ended, or the system keeps no such counters
            with open(f"/proc/self/task/{id}/schedstat", "rb", buffering=0) as counters:
                waited_ns = int(counters.read(128).split()[1])
            # Linux's id of a thread's CPU clock. The file's own run time is only as new as the last tick.
            threads[id] = _Thread(time.clock_gettime(~id << 3 | 6), waited_ns / 1e9)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    ran_s = time.process_time() + children.ru_utime + children.ru_stime
    return _Reading(time.perf_counter(), ran_s, caller, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, threads)
