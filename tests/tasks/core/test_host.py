import errno
import fcntl
import os
import resource
import socket
import subprocess
import sys

import pytest

from warptune import misses
from warptune.tasks.core import host
from warptune.tasks.runner.watchdog import Watchdog

MIB = 1 << 20
JOB = "system.slice/slurmstepd.scope/job_7"


@pytest.mark.parametrize(
    ("own", "files"),
    [
        pytest.param(
            f"0::/{JOB}/step_0",
            {
                f"{JOB}/memory.max": 64 * MIB,
                f"{JOB}/cpu.max": "50000 100000",
                f"{JOB}/step_0/memory.max": "max",
                f"{JOB}/step_0/cpu.max": "max 100000",
                "system.slice/other/memory.max": MIB,
            },
            id="v2",
        ),
        pytest.param(
            "5:memory:/slurm/job_7\n4:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/other\n0::/",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 64 * MIB,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/other/memory.limit_in_bytes": MIB,
                "cpu/slurm/cpu.cfs_quota_us": 50000,
                "cpu/slurm/cpu.cfs_period_us": 100000,
            },
            id="v1",
        ),
        pytest.param("0::/docker/abc", {"memory.max": 64 * MIB, "cpu.max": "50000 100000"}, id="container"),
    ],
)
def test_the_limits_are_those_of_the_own_cgroup_and_its_ancestors(own, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9000, 9008)))

    assert (host.usable_memory_bytes(), host.physical_cores()) == (64 * MIB, ((9000,),))


def test_ulimit_bounds_the_memory(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (MIB if kind == resource.RLIMIT_AS else -1, -1))

    assert host.usable_memory_bytes() == MIB


def test_a_file_system_without_locks_serves_and_nothing_live_is_swept(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with host.scratch_folder(str(tmp_path)) as live:
        Watchdog(live / "rank0")
        misses._append(live / "misses.jsonl", b"{}\n")
        monkeypatch.undo()
        os.utime(live / "owner.lock", (0, 0))
        with host.scratch_folder(str(tmp_path)):
            assert (live / "misses.jsonl").read_bytes() == b"{}\n"


def test_only_its_own_host_sweeps_a_folder_since_locks_may_be_local(tmp_path):
    for name, owner in {"warptune-11111111": socket.gethostname(), "warptune-22222222": "another-host"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "owner.lock").write_text(owner)
        os.utime(tmp_path / name / "owner.lock", (0, 0))

    with host.scratch_folder(str(tmp_path)):
        pass

    assert os.listdir(tmp_path) == ["warptune-22222222"]


def test_the_start_of_what_a_process_prints_is_kept_although_it_is_killed():
    script = """
import os, sys
from warptune.tasks.core.host import limit_output
limit_output(keeps_start=True)
os.write(1, b"out "), os.write(2, b"err ")
os.write(1, b"x" * int(sys.argv[1]))
os.kill(os.getpid(), 9)
"""
    little, much = (
        subprocess.run([sys.executable, "-c", script, str(size)], capture_output=True, timeout=60)
        for size in (1, 20 << 20)
    )

    assert (little.stderr, little.returncode, much.returncode) == (b"out err x", -9, -9)
    assert much.stderr.startswith(b"out err xxx") and 1 << 19 < len(much.stderr) <= 1 << 20
