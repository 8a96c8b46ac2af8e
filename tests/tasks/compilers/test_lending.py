"""Compilers run on a rank's core while it is lent, and never once it is reclaimed."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.projects import alive, wait_until
from warptune.tasks.compilers.lending import IdleCores

CPUS = sorted(os.sched_getaffinity(0))
OWN, RANKS = CPUS[0], CPUS[-1]
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")

# Like a compiler's driver it starts one child after another, and so is nearly always in the middle of a fork.
# Each child says whether it may use the rank's core, between two readings of the clock.
FORKER = f"""
import os, time
while not os.path.exists("enough"):
    if not os.fork():
        before, allowed, after = time.monotonic(), {RANKS} in os.sched_getaffinity(0), time.monotonic()
        os.write(1, b"%f %d %f " % (before, allowed, after))
        os._exit(0)
    os.wait()
"""


@pytest.fixture
def start(tmp_path):
    """Runs a command as a compile actor would. Gives a future, and the command's process."""

    def start(*command):
        future = actor.submit(IdleCores(tmp_path).run, command, "", cwd=tmp_path, encoding="utf-8")
        (entry,) = wait_until(lambda: list(tmp_path.glob("group-*")))
        return future, psutil.Process(int(entry.name.removeprefix("group-")))

    with ThreadPoolExecutor(1, initializer=lambda: os.sched_setaffinity(0, [OWN])) as actor:
        yield start
        (tmp_path / "enough").touch()


def test_no_process_of_a_forking_compiler_may_use_a_reclaimed_core(tmp_path, start):
    rank, pauses, reclaimed = IdleCores(tmp_path), random.Random(0), []
    compiling, _ = start(sys.executable, "-IS", "-c", FORKER)

    for _ in range(60):
        rank.lend([RANKS])
        time.sleep(pauses.uniform(0.002, 0.008))
        rank.reclaim([RANKS])
        since = time.monotonic()
        time.sleep(0.005)
        reclaimed.append((since, time.monotonic()))
    (tmp_path / "enough").touch()

    numbers = list(map(float, compiling.result().stdout.split()))
    seen = {
        (any(since < before and after < until for since, until in reclaimed), bool(allowed))
        for before, allowed, after in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
    }
    assert (True, True) not in seen
    assert {(False, True), (True, False)} <= seen  # it borrowed the core, and went on without it


def test_a_thread_has_a_lent_core_only_while_it_compiles_and_the_rank_is_idle(tmp_path):
    rank, seen = IdleCores(tmp_path), []

    def compile_beside_a_rank():
        rank.lend([RANKS])
        with IdleCores(tmp_path).borrowed():
            seen.append(os.sched_getaffinity(0))
            for step in (rank.reclaim, rank.lend):
                step([RANKS])
                seen.append(os.sched_getaffinity(0))
        rank.lend([RANKS])
        seen.append(os.sched_getaffinity(0))

    with ThreadPoolExecutor(1, initializer=lambda: os.sched_setaffinity(0, [OWN])) as actor:
        actor.submit(compile_beside_a_rank).result()

    assert seen == [{OWN, RANKS}, {OWN}, {OWN, RANKS}, {OWN}]


def test_a_compiler_that_a_dying_rank_leaves_stopped_goes_on(tmp_path, start):
    compiling, compiler = start("sh", "-c", "until [ -e enough ]; do sleep 0.01; done; echo done")

    os.killpg(compiler.pid, signal.SIGSTOP)
    (tmp_path / "enough").touch()

    assert compiling.result(timeout=60).stdout == "done\n"


def test_a_compiler_and_its_children_end_with_their_actor_even_while_stopped(tmp_path):
    code = "import pathlib, warptune.tasks.compilers.lending as m\n"
    code += "m.IdleCores(pathlib.Path()).run(['sh', '-c', 'trap \"\" HUP; sleep 100 & wait'], '', encoding='utf-8')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as process:
        actor = psutil.Process(process.pid)
        wait_until(lambda: list(tmp_path.glob("group-*")) and len(actor.children(recursive=True)) == 2)
        family = actor.children(recursive=True)
        os.killpg(family[0].pid, signal.SIGSTOP)
        process.kill()

    wait_until(lambda: not alive(family), 30)
