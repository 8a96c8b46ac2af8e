"""Runs across a closed network: hosts in namespaces, with token authentication and none of the driver's files.

The tests share one cluster, which a cut link and a dead head take apart, so they come last. The driver is on w2.
"""

import contextlib
import json
import shutil
import sys

import pytest

from support import stub_gpu
from support.closed_network import ClosedNetwork, needs_namespaces
from support.mpi import needs_mpi
from support.projects import COMMAND, ROOT, Project, finish, identities, wait_until
from support.ray_cluster import HEALTH_CHECKS

pytestmark = needs_namespaces

JOIN = ("--address", "head:6379", "--strategy", "exhaustive", "--json")
HEAD = ("--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false")
# MPICH starts its ranks on other hosts through these, in place of ssh.
RSH = '#!/bin/bash\nexec 3<>"/dev/tcp/$1/514"; shift; echo "$*" >&3; exec cat <&3\n'
RSH_SERVER = """
import socket, subprocess
server = socket.create_server(("", 514))
while True:
    with server.accept()[0] as client:
        subprocess.Popen(client.makefile().readline(), shell=True, stdin=client, stdout=client, stderr=client)
"""
# Holds a compile actor back until each node has one. The first to start could otherwise compile everything alone.
MEETING_REFERENCE = """
import pathlib, socket, time

def reference(g, a):
    if b"ray::" in pathlib.Path("/proc/self/cmdline").read_bytes():
        pathlib.Path(f"/mnt/shared/met-{socket.gethostname()}").touch()
        while len(list(pathlib.Path("/mnt/shared").glob("met-*"))) < 2:
            time.sleep(0.02)
    return {"out": 2 * a["x"]}

"""
SCALE_CU = (
    'extern "C" __global__ void scale(float* out, const float* x, int n) { out[threadIdx.x] = 2 * x[threadIdx.x]; }'
)
CUDA_SOLVER = 'wt.Cuda(name="gpu", source="scale.cu", entry="scale", launch=lambda g, c: wt.Launch(grid=1, block=g.n))'
FAKE_HEAD = "f" * 51 + "00000"
FAKE_PROVIDER = {
    "RAY_FAKE_CLUSTER": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD,
}
AUTOSCALER = {
    "cluster_name": "fake",
    "max_workers": 3,
    "upscaling_speed": 10.0,
    "idle_timeout_minutes": 5,
    "provider": {
        "type": "fake_multinode",
        "gcs_address": "10.77.0.1:6379",
        "head_node_id": FAKE_HEAD,
        **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
        "launch_multiple": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}
        for name, resources, most in [
            ("ray.head.default", {"CPU": 0}, 0),
            ("cpu", {"CPU": 1, "object_store_memory": 200_000_000}, 2),
            ("gpu", {"CPU": 1, "GPU": 1, "object_store_memory": 200_000_000}, 1),
        ]
    },
    "auth": {},
    "file_mounts": {},
    **{name: [] for name in ("cluster_synced_files", "initialization_commands", "setup_commands")},
    **{f"{node}_{step}_commands": [] for node in ("head", "worker") for step in ("setup", "start_ray")},
}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    shared = tmp_path_factory.mktemp("shared")
    (shared / "rsh").write_text(RSH)
    (shared / "rsh").chmod(0o755)
    mpi = {"HYDRA_LAUNCHER": "rsh", "HYDRA_LAUNCHER_EXEC": "/mnt/shared/rsh"}
    with contextlib.closing(ClosedNetwork(["head", "w1", "w2", "laptop"], shared)) as network:
        for name in network.addresses:
            network.add_host(name, hidden=tmp_path_factory.getbasetemp() if name in ("head", "w1") else "")
        config = f"--system-config={json.dumps(HEALTH_CHECKS)}"
        assert network.start_ray("head", *HEAD, "--no-monitor", config).wait() == 0
        workers = [network.start_ray(name, "--address=head:6379", "--num-cpus=1", **mpi) for name in ("w1", "w2")]
        assert [worker.wait() for worker in workers] == [0, 0]
        yield network


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPTUNE_CACHE_DIR", str(tmp_path / "binaries"))
    return Project(tmp_path)


def start(network, project, *arguments, host="w2", **environment):
    command = [*network.on(host, project.folder, **environment), *COMMAND]
    return project.start("tune", "spec.py", *arguments, command=command)


def ended(process, status=0):
    out, err = finish(process, status)
    return json.loads(out), err


def assert_stored_once(project, count=None, db="perfdb"):
    trials = project.trials(db)
    assert len(set(identities(trials))) == len(trials) == (count or len(trials))
    assert {trial.status for trial in trials} == {"ok"}


def hosts(project, db="perfdb"):
    return {trial.host for trial in project.trials(db)}


@contextlib.contextmanager
def slow_trials(network, project, delay_s=0.1):
    """Keeps a run of naps going until the block ends."""
    delay = f"os.path.exists('/mnt/shared/slow') and time.sleep({delay_s})"
    project.edit("spec.py", "    out[:] =", f"    {delay}\n    out[:] =")
    network.run("w2", "touch", "/mnt/shared/slow")
    try:
        yield
    finally:
        network.run("w2", "rm", "/mnt/shared/slow")


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("math.h", "C compiler: a small test does not compile"),
        ("time.h", "the C compiler cannot build a small library"),
        ("errno.h", "what compiles on other nodes fails there"),
    ],
    ids=["before work", "on its rank", "on its compiler"],
)
def test_a_sick_node_is_named_and_fails_nothing(network, project, header, cause):
    project.with_scale().edit("scale.c", '#include "factor.h"', '#include <errno.h>\n#include "factor.h"')
    project.edit("spec.py", "[0, 4, 9]", "range(16)")
    if header == "errno.h":
        project.edit("spec.py", 'lambda g, a: {"out": 2 * a["x"]}', "reference")
        project.edit("spec.py", "scale = ", f"{MEETING_REFERENCE}scale = ")
    network.run("w1", "sh", "-c", f"echo '#error broken' >/mnt/bad.h; mount --bind /mnt/bad.h /usr/include/{header}")
    try:
        result, err = ended(start(network, project, *JOIN, "--shape", "n=100..111"))
    finally:
        network.run("w1", "umount", f"/usr/include/{header}")

    assert_stored_once(project, 12 * 16)
    assert len(result["selected"]) == 12
    assert ["w1" in line for line in err.splitlines() if cause in line] == [True], err


def test_a_file_that_only_the_driver_has_is_explained_once(network, project):
    project.with_scale().edit("spec.py", '2 * a["x"]', 'float(open("factor.txt").read()) * a["x"]')
    project.write("factor.txt", "2")

    out, _ = finish(start(network, project, *JOIN[:-1], "--shape", "n=1..8"), status=2)

    out = " ".join(out.split())
    assert out.count("wt.read_array") == out.count("This happened on w") == 1 and "7 more geometries" in out


def test_two_users_share_the_cluster_and_a_third_queues(network, project):
    project.with_naps(geometries=2, steps=40)
    with slow_trials(network, project, delay_s=0.4):  # both must last while two more runs start in turn
        users = [start(network, project, *JOIN, "--ranks", "1", "--db", db) for db in "ab"]
        wait_until(lambda: all(hosts(project, db) for db in "ab") or any(user.poll() for user in users))
        refused, err = ended(start(network, project, *JOIN, "--db", "c", "--wait", "0", "--exclude", "w2"), status=2)
        queued = ("--device", "cpu", "--wait", "3m", "--min-ranks", "2", "--budget", "5")
        users.append(start(network, project, *JOIN, "--db", "c", *queued))
        assert "2 nodes are held by other jobs" in next(line for line in users[2].stderr if "waiting" in line)
    for user in users:
        finish(user)

    assert refused["retryable"] and "1 node is held by other jobs" in err and "1 node is excluded" in err
    assert sorted([*hosts(project, "a"), *hosts(project, "b")]) == ["w1", "w2"]
    for db, count in {"a": 80, "b": 80, "c": 10}.items():
        assert_stored_once(project, count, db)


@needs_mpi
def test_mpi_spans_two_hosts_in_the_folder_that_the_driver_names(network, project):
    shutil.copytree(ROOT / "examples/mpi_stencil", project.folder, dirs_exist_ok=True)
    for name in ("w1", "w2"):
        network.spawn(name, sys.executable, "-c", RSH_SERVER)

    arguments = (*JOIN, "--shape", "n=50,ranks=2", "--budget", "1")
    result, _ = ended(start(network, project, *arguments, WARPTUNE_SHARED_DIR="/mnt/shared"))

    assert_stored_once(project, 1)
    assert sorted(rank["host"] for rank in result["programs"][0]["ranks"]) == ["w1", "w2"]


def test_a_ray_job_joins_its_cluster_and_a_machine_that_is_no_node_is_told_how(network, project):
    project.with_naps(geometries=1, steps=2)
    job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": '{"runtime_env": {}, "metadata": {}}', "RAY_ADDRESS": "head:6379"}

    finish(start(network, project, "--exclude", "w2", **job))
    result, err = ended(start(network, project, *JOIN, host="laptop"), status=2)

    assert hosts(project) == {"w1"}
    assert "is no node" in err and "--num-cpus 0" in err and not result["retryable"]


def test_the_work_of_a_node_that_is_cut_off_is_redone(network, project):
    project.with_naps(geometries=3, steps=30)
    with slow_trials(network, project):
        process = start(network, project, *JOIN)
        wait_until(lambda: hosts(project) == {"w1", "w2"} or process.poll())
        network.cut("w1")
    result, err = ended(process)

    assert_stored_once(project, 90)
    assert len(result["selected"]) == 3 and "on w1 has left the run: its node was lost" in err
    assert "warptune-" in network.run("w1", "ls", "/mnt/tmp")
    next(process for process in network.processes("w1") if process.name() == "raylet").kill()
    wait_until(lambda: "warptune-" not in network.run("w1", "ls", "/mnt/tmp"), 30)


def test_a_run_whose_head_dies_saves_and_says_how_to_resume(network, project):
    project.with_naps(geometries=3, steps=100)
    with slow_trials(network, project):
        process = start(network, project, *JOIN, RAY_gcs_rpc_server_reconnect_timeout_s="10")
        project.wait_for_trials(2, process)
        network.power_off("head")
        result, err = ended(process, status=2)

    assert_stored_once(project, result["measured"])
    assert (result["state"], result["retryable"], result["unsolved"]) == ("failed", True, [])
    assert "head has not answered" in result["error"] and "To resume, run:" in err
    assert [run["state"] for run in project.json("show", "perfdb", "--runs")] == ["failed"]


def test_rays_autoscaler_grows_a_cluster_from_no_workers(project, tmp_path):
    """The second run could use the CPU nodes that the first has left, and must wait for a GPU all the same."""
    project.with_scale().write("scale.cu", SCALE_CU)
    project.edit("spec.py", "solvers=[", f"solvers=[{CUDA_SOLVER}, ")
    project.write("autoscaler.json", json.dumps(AUTOSCALER))
    (tmp_path / "gpus").mkdir()
    gpus = stub_gpu.environment(tmp_path / "gpus")
    with contextlib.closing(ClosedNetwork(["head"], tmp_path)) as network:
        network.add_host("head")
        config = f"--autoscaling-config={tmp_path / 'autoscaler.json'}"
        assert network.start_ray("head", *HEAD, "--num-gpus=0", config, **FAKE_PROVIDER, **gpus).wait() == 0

        on_cpus, _ = ended(start(network, project, *JOIN, "--device", "cpu", "--min-ranks", "2", host="head"))
        on_gpu, err = ended(start(network, project, *JOIN, "--shape", "n=8", host="head"))

    assert len(on_cpus["ranks"]) == 2
    assert "no GPU yet" in err and [entry["solver"] for entry in on_gpu["selected"]] == ["gpu"]
    assert_stored_once(project, 2 * 3 + 1)
