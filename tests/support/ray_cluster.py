"""A real Ray cluster of several nodes on this machine, in a process of its own.

It starts as the product's embedded Ray does: on loopback, with a token, and with nothing that probes the network.
"""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys

import psutil

HEALTH_CHECKS = {  # a frozen node is given up in about ten seconds, and not in a minute
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 3,
}


class RayCluster:
    def __init__(self):
        self.environment = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._host = subprocess.Popen([sys.executable, __file__], env=os.environ | self.environment, **pipes)
        self._signalled = []
        self.address = self._read()

    def add_node(self, cpus=1, gpus=0, **environment):
        """Gives its raylet."""
        print(json.dumps([cpus, gpus, environment]), file=self._host.stdin, flush=True)
        return psutil.Process(self._read())

    def send(self, raylet, number):
        """To every process of a node."""
        self._signalled += (processes := [raylet, *raylet.children(recursive=True)])
        _signal(processes, number)

    def close(self):
        processes = [*psutil.Process(self._host.pid).children(recursive=True), *self._signalled]
        _signal(processes, signal.SIGKILL)
        self._host.communicate()

    def _read(self):
        return json.loads(next(line for line in self._host.stdout if line.startswith("= "))[2:])


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _serve():
    from unittest import mock

    from ray.cluster_utils import Cluster

    from warptune.orchestrator.cluster.session.embedded import SYSTEM_CONFIG, trimmed
    from warptune.tasks.core.host import scratch_folder

    family, store = [], {"object_store_memory": 200 << 20}
    with socket.socket() as unused, scratch_folder("/tmp") as folder:
        unused.bind(("127.0.0.1", 0))
        with trimmed(unused.getsockname()[1], family), mock.patch("ray._private.utils.write_ray_address"):
            cluster = Cluster()  # whose processes end with this one
            cluster.add_node(num_cpus=0, temp_dir=str(folder), _system_config=SYSTEM_CONFIG | HEALTH_CHECKS, **store)
            print("=", json.dumps(cluster.address), flush=True)
            for line in sys.stdin:
                cpus, gpus, environment = json.loads(line)
                with mock.patch.dict(os.environ, environment | {"TMPDIR": str(folder)}):
                    cluster.add_node(num_cpus=cpus, num_gpus=gpus, **store)
                print("=", family[-1].pid, flush=True)


if __name__ == "__main__":
    _serve()
