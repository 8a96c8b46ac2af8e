"""Hosts in Linux namespaces, on a bridge with no route out. Needs root.

Each has its own name, address, processes, home, shared memory and temporary folder. All end with the test's process.
"""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.projects import wait_until

_HOST = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_UP = """
set -e
mount -t tmpfs private /mnt; mount -t tmpfs private /dev/shm; mkdir /mnt/home /mnt/tmp /mnt/shared
hostname "$1"; echo "$2" >/mnt/hosts; mount --bind /mnt/hosts /etc/hosts
mount --bind "$3" /mnt/shared; [ -z "$4" ] || mount -t tmpfs private "$4"
echo '{}' >/mnt/home/ray_bootstrap_config.yaml  # or a head asks cloud metadata addresses which cloud it is in
echo "$5" >/mnt/home/token
ip link set lo up; echo ready; cat
"""
ENVIRONMENT = {
    "HOME": "/mnt/home",
    "TMPDIR": "/mnt/tmp",
    "RAY_TMPDIR": "/mnt/tmp",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN_PATH": "/mnt/home/token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",
    "RAY_raylet_start_wait_time_s": "150",  # these two, and the fixed ports below, are for a busy machine
    "RAY_agent_register_timeout_ms": "150000",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}
_NODE = [
    *("--object-store-memory=200000000", "--include-log-monitor=false", "--metrics-export-port=7001"),
    *("--runtime-env-agent-port=7002", "--dashboard-agent-grpc-port=7003", "--dashboard-agent-listen-port=7004"),
]


def _can_make_hosts():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and os.geteuid() == 0 and subprocess.run([*_HOST, "true"], capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(not _can_make_hosts(), reason="needs root, namespaces and iproute2")


class ClosedNetwork:
    def __init__(self, names, shared):
        """`shared` is a folder that each host has as /mnt/shared."""
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        self._shared, self._token, self._hosts, self._processes = shared, secrets.token_hex(32), {}, []
        self._switch = self._hold(["unshare", "--net", "sh", "-c", "echo ready; cat"]).pid
        self._on_switch("ip link add br0 type bridge && ip link set br0 up")

    def add_host(self, name, hidden=""):
        """Boots a host, on which the folder `hidden` is empty."""
        hosts = "\n".join(["127.0.0.1 localhost", *(f"{address} {host}" for host, address in self.addresses.items())])
        holder = self._hold([*_HOST, "sh", "-c", _SET_UP, "sh", name, hosts, self._shared, hidden, self._token])
        (self._hosts[name],) = psutil.Process(holder.pid).children()
        link = f"ip link add v-{name} type veth peer name eth0 netns {self._hosts[name].pid}"
        self._on_switch(f"{link} && ip link set v-{name} master br0 up")
        self.run(name, "sh", "-c", f"ip address add {self.addresses[name]}/24 dev eth0 && ip link set eth0 up")

    def on(self, name, folder="/", **environment):
        """The words that put a command on a host."""
        settings = [f"{variable}={value}" for variable, value in (ENVIRONMENT | environment).items()]
        spaces = ["--net", "--uts", "--ipc", "--mount", "--pid"]
        return ["nsenter", "-t", str(self._hosts[name].pid), *spaces, "env", "-C", str(folder), *settings]

    def run(self, name, *command):
        return subprocess.run([*self.on(name), *command], check=True, capture_output=True, text=True).stdout

    def spawn(self, name, *command, **environment):
        self._processes.append(subprocess.Popen([*self.on(name, **environment), *map(str, command)]))
        return self._processes[-1]

    def start_ray(self, name, *arguments, **environment):
        """Returns the `ray start` process, which ends once the node is up."""
        address = f"--node-ip-address={self.addresses[name]}"
        return self.spawn(name, "ray", "start", address, *_NODE, *arguments, **environment)

    def processes(self, name):
        return self._hosts[name].children(recursive=True)

    def cut(self, name):
        self._on_switch(f"ip link set v-{name} nomaster")

    def power_off(self, name):
        self._hosts[name].kill()  # its first process, and so all of them

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()
        wait_until(lambda: not any(host.is_running() and host.children() for host in self._hosts.values()))

    def _hold(self, command):
        holder = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._processes.append(holder)
        assert holder.stdout.readline() == "ready\n"
        return holder

    def _on_switch(self, script):
        subprocess.run(["nsenter", "-t", str(self._switch), "--net", "sh", "-c", script], check=True)
