"""A third platform, which another package registers by an entry point."""

import contextlib
import json
import sys

import pytest

from support.projects import ROOT, SCALE_SPEC
from support.ray_cluster import RayCluster

SMALL, LARGE = "Toy Small (toy1, 4 tiles)", "Toy Large (toy2, 16 tiles)"
# Each generation computes the right answer with one config only.
TOY_C = """
void scale(float* out, const float* x, int n) {
  for (int i = 0; i < n; i++) out[i] = (generation == TOY_ARCH ? 2 : 3) * x[i];
}
"""
SOLVERS = """
from warptune_toy.runtime import Toy

def slowly(g, c, out, x, n):
    __import__("time").sleep(0.002)
    out[:] = 2 * x

SOLVERS = [
    Toy(name="tiled", source="toy.c", entry="scale", params={"generation": [1, 2]}),
    wt.Python(name="slowly", call=slowly, device="toy"),
    wt.C(name="loop", source="scale.c", entry="scale", params={"waste": [0]}),
]
"""
CALLER = """
import json, numpy as np, warptune as wt
table, out = wt.load("tuned.json", "spec.py", device="toy"), np.zeros(100, np.float32)
table.kernel("scale", n=100)(out, np.ones(100, np.float32), 100)
answers = [table.select("scale", n=100), wt.load("tuned.json").select("scale", n=100)]
print(json.dumps([[(one.match, one.device, one.config) for one in answers], sorted(set(out.tolist()))]))
"""


@pytest.fixture
def project(project):
    head, _, rest = SCALE_SPEC.replace(', {"n": 1000}', "").partition("scale = ")
    project.with_scale().write("spec.py", f"{head}{SOLVERS}scale = {rest.partition('solvers=')[0]}solvers=SOLVERS)")
    project.write("toy.c", TOY_C)
    project.environment = {"PYTHONPATH": str(ROOT / "tests/support/toy_platform"), "CUDA_VISIBLE_DEVICES": ""}
    return project


def winners(project):
    return {(one.device, one.config) for one in project.trials() if one.solver == "tiled" and one.status == "ok"}


def test_it_is_tuned_on_published_looked_up_and_called(project):
    project.tune("--device", "all")

    assert winners(project) == {(SMALL, '{"generation":1}'), (LARGE, '{"generation":2}')}
    on_toys = {(one.solver, one.device in (SMALL, LARGE)) for one in project.trials()}
    assert on_toys == {("tiled", True), ("slowly", True), ("loop", False)}

    project.run("publish", "-o", "tuned.json")
    project.environment["TOY_VISIBLE_DEVICES"] = "1"
    answers, values = json.loads(project.run(command=[sys.executable, "-W", "error", "-c", CALLER])[0])
    assert answers == [["exact", LARGE, {"generation": 2}]] * 2 and values == [2]


def test_each_node_of_a_cluster_brings_its_own_devices(project):
    with contextlib.closing(RayCluster()) as cluster:
        cluster.add_node(**project.environment, TOY_VISIBLE_DEVICES="1")
        project.environment |= cluster.environment | {"TOY_VISIBLE_DEVICES": ""}
        project.tune("--device", "toy", "--address", cluster.address)

    assert winners(project) == {(LARGE, '{"generation":2}')}


def test_it_is_planned_for_and_its_absence_is_explained(project):
    plan, _ = project.run("tune", "spec.py", "--dry-run", "--arch", "toy2", "--json")
    assert "toy (toy2, 1 tiles)" in plan and "it needs the CPU" in plan

    project.environment["TOY_VISIBLE_DEVICES"] = ""
    assert "no toy was found" in project.run("tune", "spec.py", "--device", "toy", status=2)[1]
    assert "Did you mean 'toy'?" in project.run("tune", "spec.py", "--device", "toys", status=2)[1]


def test_doctor_runs_its_checks(project):
    code = "from warptune.tasks.doctor import check_machine; print({one.check: one.detail for one in check_machine()})"
    found, _ = project.run(command=[sys.executable, "-c", code])
    assert all(check in found for check in ("'toys': '2 found'", "'OpenMP'", "'NVRTC'"))


def test_one_that_cannot_be_imported_is_named(project):
    project.write("broken/other-1.dist-info/METADATA", "Name: other\nVersion: 1\n")
    project.write("broken/other-1.dist-info/entry_points.txt", "[warptune.platforms]\nother = gone:Platform\n")
    project.environment["PYTHONPATH"] += f":{project.folder / 'broken'}"

    _, error = project.run("tune", "spec.py", status=2)
    assert "cannot load the platform other (gone:Platform)" in error
