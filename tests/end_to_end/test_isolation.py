"""Only the guilty config is blamed, and embedded Ray keeps to itself."""

import ipaddress
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support.projects import COMMAND, descendants, finish, identities
from warptune.tasks.core.host import physical_cores

# The first config's compiler logs its CPUs, and stays until another config's kernel has seen it.
LINGERING_CC = """#!/bin/sh
case "$*" in *-z,defs*)
  mkdir "$LOG.first" 2>/dev/null || { until [ -s "$PIDS" ]; do sleep 0.05; done; exec cc "$@"; }
  echo $$ >"$PIDS"
  for _ in $(seq 600); do
    grep 'Cpus_allowed:' /proc/$$/status >>"$LOG"
    [ -e "$LOG.seen" ] && [ $((rounds += 1)) -gt 5 ] && break
    sleep 0.05
  done;;
esac
exec cc "$@"
"""
WATCH_COMPILERS = """#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include "factor.h"
static void watch(void) {
  static int pid;
  char seen[4096];
  cpu_set_t allowed;
  if (!pid) {
    FILE* file = fopen(getenv("PIDS"), "r");
    if (fscanf(file, "%d", &pid) != 1 || fclose(file)) abort();
    snprintf(seen, sizeof seen, "%s.seen", getenv("LOG"));
    if (!sched_getaffinity(pid, sizeof allowed, &allowed)) fclose(fopen(seen, "w"));
  }
  if (!sched_getaffinity(pid, sizeof allowed, &allowed) && CPU_ISSET(sched_getcpu(), &allowed)) abort();
}
"""


def statuses(project):
    return {json.loads(trial.config)["waste"]: trial.status for trial in project.trials()}


def test_a_config_that_leaves_a_trap_does_not_get_the_next_one_blamed(project):
    project.with_scale().edit("spec.py", "[0, 4, 9]", "[1, 2, 3, 9]")
    project.edit("scale.c", '#include "factor.h"', '#include <stdlib.h>\n#include "factor.h"')
    # Each of two configs leaves a trap for the other, since either may be compiled first.
    trap = 'if (waste < 3) { setenv(waste < 2 ? "T1" : "T2", "", 1); if (getenv(waste < 2 ? "T2" : "T1")) abort(); }\n'
    project.edit("scale.c", "  for (volatile", trap + "  for (volatile")
    project.edit("scale.c", "20000 * waste", "20000 * (waste == 3 ? 0 : waste + 5)")

    result = project.tune("--shape", "n=10", "--strategy", "exhaustive")

    assert result["ranks"][0]["restarts"] >= 1
    assert set(statuses(project).values()) == {"ok"}
    assert result["selected"][0]["config"] == {"waste": 3}


def test_a_leader_that_kills_another_finalist_is_the_one_that_is_blamed(project):
    project.with_scale().edit("spec.py", "[0, 4, 9]", "[0, 1, 9]")
    project.edit("scale.c", '#include "factor.h"', '#include <stdlib.h>\n#include "factor.h"')
    trap = 'if (waste == 0) setenv("DAMAGED", "1", 1); else if (getenv("DAMAGED")) abort();\n'
    project.edit("scale.c", "  for (volatile", trap + "  for (volatile")

    result = project.tune("--shape", "n=10")

    assert statuses(project) == {0: "crashed", 1: "ok", 9: "ok"}
    assert result["selected"][0]["config"] == {"waste": 1}


@pytest.mark.parametrize(
    ("cheat", "status"),
    [
        ("static float old[10]; if (!old[0]) __builtin_memcpy(old, x, sizeof old); x = old;", "wrong_result"),
        ("static float first; if (!first) first = x[0]; if (first != x[0]) __builtin_trap();", "crashed"),
    ],
)
def test_a_leader_that_fails_on_fresh_inputs_loses_its_final(project, cheat, status):
    project.with_scale().edit("spec.py", "[0, 4, 9]", "[0, 1, 9]")
    project.edit("scale.c", "  for (volatile", f"  if (waste == 0) {{ {cheat} }}\n  for (volatile")

    result = project.tune("--shape", "n=10")

    assert statuses(project)[0] == status
    assert result["selected"][0]["config"] == {"waste": 1}
    assert project.tune("--shape", "n=10")["selected"] == result["selected"]


def test_actors_that_are_killed_from_outside_cost_no_trial(project):
    hurry = project.with_naps(geometries=3, steps=20).gate()
    process = project.start("tune", "spec.py", "--strategy", "exhaustive")
    project.wait_for_trials(5, process)
    actors = [child for child in descendants(process) if child.cmdline()[0].startswith("ray::")]
    for actor in actors:
        os.kill(actor.pid, signal.SIGKILL)
    hurry()
    finish(process)

    assert len(actors) >= 2
    assert len(set(identities(project.trials()))) == len(project.trials()) == 60
    assert {trial.status for trial in project.trials()} == {"ok"}


def test_embedded_ray_is_on_loopback_with_a_token_and_leaves_the_home_folder_alone(project):
    home = project.folder / "home"
    home.mkdir()
    hurry = project.with_naps(geometries=2, steps=30).gate()
    project.environment = {"HOME": str(home), "RAY_ADDRESS": "not-used"}
    process = project.start("tune", "spec.py", "--strategy", "exhaustive")
    project.wait_for_trials(1, process)
    family = [psutil.Process(process.pid), *descendants(process)]
    commands = [" ".join(member.cmdline()) for member in family]
    sockets = [one for one in psutil.net_connections("inet") if one.pid in {member.pid for member in family}]
    (server,) = [member for member in family if member.name() == "gcs_server"]
    environment = server.environ()
    hurry()
    finish(process)

    addresses = {ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end}
    assert addresses and all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    assert environment["RAY_AUTH_MODE"] == "token"
    assert not [
        command for command in commands if "dashboard.py" in command or environment["RAY_AUTH_TOKEN"] in command
    ]
    assert list(home.iterdir()) == []


@pytest.mark.skipif(len(physical_cores()) < 2, reason="needs two cores")
def test_compilers_borrow_a_ranks_core_only_between_its_calls_and_references_are_made_once(project):
    project.with_scale().write("cc", LINGERING_CC)
    (project.folder / "cc").chmod(0o755)
    project.environment = {"CC": "./cc", "LOG": str(project.folder / "cpus"), "PIDS": str(project.folder / "pids")}
    project.edit("scale.c", '#include "factor.h"', WATCH_COMPILERS)
    project.edit("scale.c", "  for (volatile", "  watch();\n  for (volatile")
    project.edit(
        "spec.py",
        '{"out": 2 * a["x"]}',
        f'print(g.n, file=open("{project.folder}/calls", "a")) or {{"out": 2 * a["x"]}}',
    )

    (rank,) = project.tune()["ranks"]

    assert {trial.status for trial in project.trials()} == {"ok"}
    assert (project.folder / "cpus.seen").exists()
    masks = [int(line.split()[1].replace(",", ""), 16) for line in (project.folder / "cpus").read_text().splitlines()]
    assert any(mask >> int(rank["slot"].removeprefix("core ")) & 1 for mask in masks)
    # One for the search, and one for the finalists' fresh inputs.
    assert sorted((project.folder / "calls").read_text().split()) == ["100", "100", "1000", "1000"]


def test_a_spec_may_use_neighbouring_modules_and_things_that_do_not_pickle(project):
    project.with_scale().write("tasks.py", "def double(x):\n    return 2 * x\n")
    project.edit(
        "spec.py", "import numpy", "import threading, tasks\nLOCK = threading.Lock()\nprint('hello')\nimport numpy"
    )
    project.edit("spec.py", '2 * a["x"]', 'LOCK and tasks.double(a["x"])')
    (project.folder / "elsewhere").mkdir()
    shutil.move(project.folder / "spec.py", project.folder / "elsewhere")
    for name in ("scale.c", "factor.h", "tasks.py"):
        shutil.move(project.folder / name, project.folder / "elsewhere")

    assert project.json("tune", Path("elsewhere/spec.py"))["measured"] == 6


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_embedded_ray_never_addresses_another_host(project):
    trace = ["strace", "--seccomp-bpf", "-f", "-qq", "-e", "trace=connect,bind", "-o", "trace", *COMMAND]
    project.with_naps(geometries=1, steps=2).run("tune", "spec.py", command=trace)

    calls = [line for line in (project.folder / "trace").read_text().splitlines() if "AF_INET" in line]
    assert calls
    assert [call for call in calls if '127.0.0.1"' not in call and '"::1"' not in call] == []


@pytest.mark.skipif(len(physical_cores()) < 2, reason="needs two cores")
def test_openmp_gets_one_bound_thread_for_each_of_the_ranks_cores(project):
    project.with_scale().write(
        "factor.h", "#include <omp.h>\n#define FACTOR (omp_get_proc_bind() * omp_get_max_threads())"
    )

    result = project.tune("--shape", "n=10", "--budget", "1", "--cores", "2")

    assert len(result["selected"]) == 1 and result["ranks"][0]["slot"].startswith("cores ")


LEAVING = """
import gc, threading, time
from warptune.orchestrator.cluster.session.connect import Session

session = Session(None, 1)
session.started.result()
import ray

@ray.remote(num_cpus=0)
class Counter:
    def count(self):
        yield 0

def discard(streams):
    while streams:
        cycle = [streams.pop()]
        cycle.append(cycle)
        [[] for _ in range(50)]
        time.sleep(0.0005)

actor = Counter.remote()
streams = [actor.count.remote() for _ in range(1000)]
ray.get(streams[-1].completed())
gc.set_threshold(10, 1, 1)
threading.Thread(target=discard, args=[streams], daemon=True).start()
session.close()
print("left", gc.isenabled())
"""


def test_garbage_that_another_thread_collects_while_ray_shuts_down_does_not_end_the_process(project):
    out, _ = project.run("-c", LEAVING, command=[sys.executable])

    assert out.split() == ["left", "True"]
