"""A run under a batch system's limits, with a kernel that prints and leaks."""

import os
import resource
import subprocess

from support.projects import ROOT, Project, wait_until

SPEC = """
import os, time
import numpy as np
import warptune as wt

kept = {}

def leak(g, c, out):
    if g.id not in kept:
        kept[g.id] = np.ones(300 << 20, np.uint8)
        with open(LOG, "a") as log:
            print(os.getpid(), os.readlink("/proc/self/fd/1"), os.readlink("/proc/self/fd/2"), file=log)
    print("called")
    time.sleep(0.001)
    out[:] = g.id + 1

leaky = wt.Operation(
    name="leaky",
    fields={"id": int},
    arguments=lambda g, rng: {"out": wt.Out(4, np.float32)},
    reference=lambda g, a: {"out": np.full(4, g.id + 1)},
    shapes=[{"id": n} for n in range(6)],
    solvers=[wt.Python(name="leak", call=leak)],
)
"""


def test_under_ulimit_a_rank_that_leaks_is_replaced_and_what_it_prints_is_not_kept(tmp_path):
    project, log = Project(tmp_path), tmp_path / "calls.log"
    project.write("spec.py", SPEC.replace("LOG", repr(str(log))))

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (6_000_000 << 10,) * 2)

    out, err = project.run("tune", "spec.py", "--ranks", 1, preexec_fn=limit)

    assert "6 measured" in out and "since its memory kept growing" in err
    assert {trial.status for trial in project.trials()} == {"ok"}
    processes, *streams = map(set, zip(*map(str.split, log.read_text().splitlines()), strict=True))
    assert len(processes) > 1 and streams == [{os.devnull}] * 2


def test_a_node_is_started_again_until_it_is_told_to_end(tmp_path):
    log = tmp_path / "log"
    for name, body in {
        "ray": f'echo "$$ $*" >>{log}; [ "$(wc -l <{log})" -gt 2 ] || exit 1; exec /bin/sleep 300',
        "sleep": "true",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = [ROOT / "examples/cluster/start_node.sh", tmp_path / "token", "head:6379", "--num-cpus", "2"]

    with subprocess.Popen(command, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as node:
        try:
            wait_until(lambda: log.exists() and len(log.read_text().splitlines()) == 3)
        finally:
            node.terminate()

    last = log.read_text().splitlines()[-1]
    assert last.endswith("--address head:6379 --num-cpus 2")
    assert (node.returncode, os.path.exists(f"/proc/{last.split()[0]}")) == (0, False)
