"""On a real Ray cluster: every planned trial is stored exactly once, and no config is blamed for a machine."""

import json
import signal
import sys
from collections import Counter

import pytest

from support.projects import finish, identities, wait_until
from support.ray_cluster import RayCluster


@pytest.fixture
def cluster(project):
    cluster = RayCluster()
    project.environment = cluster.environment
    yield cluster
    cluster.close()


def start(project, cluster):
    return project.start("tune", "spec.py", "--address", cluster.address, "--strategy", "exhaustive")


def ranks_seen(project):
    return {trial.rank for trial in project.trials()}


def assert_whole(project, geometries, steps):
    trials = project.trials()
    assert len(set(identities(trials))) == len(trials) == geometries * steps
    assert {trial.status for trial in trials} == {"ok"}
    assert len(project.json("show", "perfdb")) == geometries


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_nodes_work_is_redone_on_one_that_joins(project, cluster, fault):
    hurry = project.with_naps(geometries=3, steps=50).gate()
    doomed = cluster.add_node()
    process = start(project, cluster)
    project.wait_for_trials(2, process)
    cluster.add_node()
    wait_until(lambda: ranks_seen(project) == {0, 1})
    cluster.send(doomed, fault)
    hurry()
    _, err = finish(process)

    assert_whole(project, 3, 50)
    assert "rank 0 on" in err and "its node was lost" in err


def test_a_killed_driver_resumes_and_the_cluster_is_free_again(project, cluster):
    hurry = project.with_naps(geometries=2, steps=30).gate()
    cluster.add_node(), cluster.add_node()
    process = start(project, cluster)
    project.wait_for_trials(4, process)
    process.kill()
    process.communicate()
    saved = len(project.trials())
    hurry()

    result = project.tune("--address", cluster.address, "--strategy", "exhaustive")

    assert (result["reused"], result["measured"]) == (saved, 60 - saved)
    assert_whole(project, 2, 30)


def test_each_kind_of_device_gets_its_own_winner_with_no_shared_files(project, cluster):
    project.with_scale().write("helper.py", "FACTOR = 2\n")
    project.edit("spec.py", '2 * a["x"]', 'factor() * a["x"]')
    project.edit(
        "spec.py", "def arguments", "def factor():\n    import helper\n    return helper.FACTOR\n\ndef arguments"
    )
    project.edit("scale.c", "20000 * waste", "rounds")
    project.edit(
        "scale.c", "  for (volatile", '  const int rounds = 20000 * abs(waste - atoi(getenv("BEST")));\n  for (volatile'
    )
    project.edit("scale.c", '#include "factor.h"', '#include <stdlib.h>\n#include "factor.h"')
    project.write("old-cc", '#!/bin/sh\necho "ancient cc 1.0"\n')
    (project.folder / "old-cc").chmod(0o755)
    cluster.add_node(WARPTUNE_DEVICE_LABEL="A", BEST="0")
    cluster.add_node(CC=str(project.folder / "old-cc"))
    cluster.add_node(WARPTUNE_DEVICE_LABEL="B", BEST="4")
    _, err = finish(start(project, cluster))

    winners = Counter(
        (entry["device"].partition(" (")[0][-1], entry["config"]["waste"]) for entry in project.json("show", "perfdb")
    )
    assert winners == {("A", 0): 2, ("B", 4): 2}
    assert "left out the node" in err and "ancient cc 1.0" in err


def test_a_slow_node_and_a_broken_one_are_set_aside(project, cluster):
    fault = '    time.sleep(float(os.environ.get("DRAG", 0)))\n    out[:] = g.id + int(os.environ.get("SKEW", 0))'
    project.with_naps(geometries=3, steps=50).edit("spec.py", "    out[:] = g.id", fault)
    project.edit("spec.py", '"ms": 5', '"ms": 15')
    for environment in ({}, {"DRAG": "0.08"}, {"SKEW": "1"}):
        cluster.add_node(**environment)

    result = project.tune("--address", cluster.address, "--strategy", "exhaustive")

    assert_whole(project, 3, 50)
    reasons = sorted(rank["detail"] for rank in result["ranks"])
    assert reasons[0] == "" and "as slow" in reasons[1] and "keeps failing" in reasons[2]


def test_a_node_is_given_back_as_work_runs_out(project, cluster):
    hurry = project.with_naps(geometries=1, steps=1).gate()
    project.edit("spec.py", 'default={"step": 1}', 'default={"step": 0}')
    project.edit("spec.py", "time.sleep(0.1)", "time.sleep(3)")
    for _ in range(3):
        cluster.add_node()
    process = start(project, cluster)

    def has_released():
        statuses = (path.read_text() for path in project.folder.glob("perfdb/live/*.json"))
        return process.poll() is not None or any('"released"' in status for status in statuses)

    wait_until(has_released)
    assert process.poll() is None
    hurry()
    _, err = finish(process)

    assert_whole(project, 1, 1)
    assert "has left" not in err and "left out" not in err


def test_a_cluster_that_cannot_be_used_gives_a_message_and_no_hang(project, cluster):
    arguments = ["tune", "gemm", "--shape", "m=8,n=8,k=8", "--address", cluster.address]
    out, err = project.run(*arguments, "--wait", "1s", "--json", status=2)  # with no worker up, a GPU may yet come
    assert (
        "waiting for a first node" in err and "has no GPU" in json.loads(out)["error"] and json.loads(out)["retryable"]
    )

    project.environment = cluster.environment | {"WARPTUNE_NODE_WAIT": "1s"}
    assert "free CPU" in project.run(*arguments, "--device", "cpu", status=2)[1]

    project.environment = cluster.environment | {"RAY_AUTH_TOKEN": "0" * 64}
    out, err = project.run(*arguments, "--json", status=2)
    assert "cannot join the Ray cluster" in err and "RAY_AUTH_TOKEN_PATH" in err and not json.loads(out)["retryable"]

    assert "ray job submit" in project.run(*arguments[:-1], "ray://127.0.0.1:10001", status=2)[1]


def test_joining_needs_none_of_rays_private_parts(project, cluster):
    cluster.add_node()
    program = "import sys, ray._private.state as state; del state.available_resources_per_node;"
    program += "sys.modules['warptune.orchestrator.cluster.session.embedded'] = None;"
    program += "from warptune.cli.main import main; main()"
    arguments = ["tune", "spec.py", "--address", cluster.address, "--strategy", "exhaustive"]

    project.with_naps(geometries=1, steps=3).run(*arguments, command=[sys.executable, "-c", program])

    assert_whole(project, 1, 3)


def test_doctor_checks_every_node(project, cluster):
    cluster.add_node(CC="cc -DOTHER", CUDA_VISIBLE_DEVICES="97")

    here, *nodes = project.json("doctor", "--address", cluster.address, status=2)

    def faults(machine):
        return [finding["detail"] for finding in machine["findings"] if finding["state"] == "fault"]

    assert faults(here) == []
    none, (other,) = sorted(map(faults, nodes))
    assert none == [] and "-DOTHER, but this machine has" in other
    assert sum("CUDA_VISIBLE_DEVICES='97'" in finding["detail"] for node in nodes for finding in node["findings"]) == 1
