"""A forked worker is what the raylet asked for, and lives no longer than its client."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from support.projects import alive, wait_until
from warptune.orchestrator.cluster.session import fork_server

WORKER = """
import ctypes, json, os, sys
import numpy.random
facts = dict(pid=os.getpid(), parent=os.getppid(), arguments=sys.argv[1:], cpus=sorted(os.sched_getaffinity(0)))
facts |= dict(random=numpy.random.rand(), names=[os.getenv(name) for name in ("OWN", "SERVERS", "RAY_JOB_ID")])
print(json.dumps(facts | {"loaded": sorted({"grpc", "cupy", "cuda.bindings"} & set(sys.modules))}), flush=True)
if os.getenv("OWN") == "stuck":
    ctypes.PyDLL(None).sleep(100)  # with the GIL
"""


@pytest.mark.slow
def test_workers_are_forked_as_asked_and_end_with_their_clients(tmp_path_factory, monkeypatch):
    folder, environment, cpu = tmp_path_factory.mktemp("fork"), dict(os.environ), max(os.sched_getaffinity(0))
    (folder / "worker.py").write_text(WORKER)
    monkeypatch.setenv("SERVERS", "only")

    def start(own):
        command = [*server.client, sys.executable, "wrapper.py", folder / "worker.py", "--a=b c", "--language=PYTHON"]
        pinned = ["taskset", "-c", str(cpu), *command]
        client = subprocess.Popen(pinned, env=environment | {"OWN": own}, stdout=subprocess.PIPE)
        with client.stdout:
            return client, json.loads(client.stdout.readline())

    with fork_server.started(folder) as server:
        (brief, first), (stuck, second) = start("brief"), start("stuck")
        worker = psutil.Process(second["pid"])
        assert brief.wait(30) == 0 and stuck.poll() is None
        stuck.kill(), stuck.wait()
        wait_until(lambda: not alive([worker]), 30)
    alone, third = start("without a server")

    assert alone.wait(30) == 0 and third["pid"] == alone.pid
    assert first["parent"] == second["parent"] == server.pid and first["random"] != second["random"]
    for facts, own in [(first, "brief"), (second, "stuck"), (third, "without a server")]:
        assert (facts["arguments"], facts["cpus"], facts["names"]) == (["--a=b c"], [cpu], [own, None, None])
        assert facts["loaded"] == []
