"""A rank on one core, beside a real busy process or on its own."""

import contextlib
import hashlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.cpu_rank import Rank, doubling, python_solver
from support.simulated import FAST, Cluster, Toy
from warptune.tasks.core.records import SHARED_CORE, SHARED_WITH_COMPILERS, Final
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cpu.contention import ContentionMonitor
from warptune.tasks.runner import timing
from warptune.tasks.runner.device.backend import Telemetry

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this system has no schedstat")
DATA = bytes(1 << 20)


@pytest.fixture(autouse=True)
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def busy_process():
    """It inherits this thread's core."""
    with subprocess.Popen(
        [sys.executable, "-Sc", "print(flush=True)\nwhile 1: pass"], stdout=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def compute(_=None):
    hashlib.sha256(DATA).digest()  # without the GIL


def in_threads(pool):
    others = [pool.submit(compute), pool.submit(compute)]
    compute()
    return [other.result() for other in others]


def in_new_threads():
    with ThreadPoolExecutor(2) as pool:
        in_threads(pool)


def test_a_final_beside_a_busy_process_is_marked_and_never_sleeps(tmp_path, monkeypatch):
    def double(out, x, n):
        compute()
        np.multiply(x, 2, out=out)

    rank = Rank(tmp_path, doubling(python_solver(double, double)))
    monkeypatch.setattr(timing, "_THROTTLE_PAUSE_S", None)
    with busy_process():
        rank.run()
        outcomes = rank.run(final=True)

    assert SHARED_CORE in [outcome.throttle for outcome in outcomes]


def test_a_single_call_is_not_charged_for_another_programs_turn_but_is_for_its_own_sleep(tmp_path):
    backend, data, busy_us = CpuBackend(tmp_path), DATA * 32, []

    def work():
        started_s = time.thread_time()
        hashlib.sha256(data).digest()  # without the GIL, since to wait for that is to sleep
        busy_us.append(1e6 * (time.thread_time() - started_s))

    with busy_process():
        assert any(backend.bind_python(work).run() < 1.2 * busy_us[-1] for _ in range(50))
        assert backend.bind_python(lambda: (work(), time.sleep(0.05))).run() >= 50_000 + 0.9 * busy_us[-1]


def test_a_busy_process_is_noticed_while_only_another_thread_works():
    monitor, shares = ContentionMonitor(), []
    with ThreadPoolExecutor(1) as pool, busy_process():
        for _ in range(3):
            started = time.perf_counter()
            pool.submit(lambda: [compute() for _ in range(40)]).result()
            shares.append(monitor.telemetry().waited_s / (time.perf_counter() - started))

    assert shares[-1] > 0.25


@pytest.mark.parametrize(
    "kind", ["computes", "sleeps", "writes", "starts threads", "keeps threads", "starts a process"]
)
def test_a_kernels_own_doings_are_no_alarm(tmp_path, kind):
    """A fault would show in every reading, and a busy machine still leaves some undisturbed."""
    with ThreadPoolExecutor(2) as pool, (tmp_path / "file").open("wb", buffering=0) as file:
        kernel = {
            "computes": compute,
            "sleeps": lambda: time.sleep(0.002),
            "writes": lambda: (file.write(b"x"), os.fsync(file.fileno())),
            "starts threads": in_new_threads,
            "keeps threads": lambda: in_threads(pool),
            "starts a process": lambda: subprocess.run(["true"], check=True),
        }[kind]
        monitor, quiet, deadline = ContentionMonitor(), 0, time.monotonic() + 120
        while quiet < 10 and time.monotonic() < deadline:
            kernel()
            quiet += not monitor.telemetry().throttle

    assert quiet == 10


@pytest.mark.parametrize(
    ("shares_cores", "compile_s", "reason"),
    [(True, 0.05, SHARED_WITH_COMPILERS), (True, 0, SHARED_CORE), (False, 0.05, SHARED_CORE)],
)
def test_a_final_names_our_compilers_only_where_they_may_be_the_cause(shares_cores, compile_s, reason):
    class Disturbed(Toy):
        def trial(self, problem, job, rank):
            outcome, seconds = super().trial(problem, job, rank)
            return outcome._replace(throttle=SHARED_CORE), seconds

    cluster = Cluster(Disturbed(4, compile_s=compile_s), [1])
    cluster.scheduler.ranks[cluster.add_rank(FAST)].shares_cores = shares_cores
    cluster.run()

    assert [one.throttle for one in cluster.stored if isinstance(one, Final)] == [reason]


class SharedCore:
    """A clock, and a core of which another program takes the given share in each sample."""

    def __init__(self, monkeypatch):
        self.now = self.waited_s = 0.0
        monkeypatch.setattr(timing, "time", self)
        self.monitor = timing.ThrottleMonitor(self)

    def perf_counter(self):
        return self.now

    def telemetry(self):
        return Telemetry(throttle=(SHARED_CORE,) if self.waited_s else (), waited_s=self.waited_s)

    def take(self, count, seconds, shares):
        """Gives the number of repeats, and the reasons that lasted."""
        start, repeats = self.monitor.start(), 0
        while count:
            self.now, self.waited_s = self.now + seconds, seconds * next(shares, 0.0)
            is_repeated = self.monitor.should_repeat()
            count, repeats = count - (not is_repeated), repeats + is_repeated
        return repeats, self.monitor.lasting(start)


def test_a_passing_disturbance_is_repeated_and_leaves_no_mark(monkeypatch):
    assert SharedCore(monkeypatch).take(9, 0.002, iter([0, 0.9, 0.9])) == (2, [])


@pytest.mark.parametrize("pattern", [[0.5], [0.9, 0.9, 0]])
@pytest.mark.parametrize("seconds", [0.001, 1.0])
def test_a_core_that_stays_shared_is_marked_and_costs_few_repeats(monkeypatch, pattern, seconds):
    core = SharedCore(monkeypatch)
    repeats, reasons = core.take(2000, seconds, iter(pattern * 9000))

    assert 0 < repeats < 200 and reasons == [SHARED_CORE]
    assert core.take(9, seconds, iter(())) == (0, [])
