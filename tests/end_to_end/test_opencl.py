"""OpenCL through Ray, on PoCL."""

import contextlib
import json
import sys

from support import stub_gpu
from support.opencl import TWO_DEVICES, needs_pocl
from support.projects import ROOT
from support.ray_cluster import RayCluster
from warptune.tasks.core.devices import parse_device

pytestmark = needs_pocl

CALLER = """
import numpy as np, pyopencl as cl, pyopencl.array as cla, warptune as wt
queue = cl.CommandQueue(cl.create_some_context(interactive=False))
a, b = np.random.default_rng(0).random((2, 1, 48, 48), np.float32)
out, table = cla.zeros(queue, a.shape, np.float32), wt.load("tuned.json", "gemm")
table.kernel("gemm", m=48, n=48, k=48)(out, cla.to_device(queue, a), cla.to_device(queue, b), 48, 48, 48, 1, 0, 0)
print(table.select("gemm", m=48, n=48, k=48).match, np.allclose(out.get(), b @ a))
"""
# Each kind computes the right answer with one config only.
MIXED = """
import numpy as np, warptune as wt
common = {"entry": "scale", "params": {"kind": [1, 2, 3]}}
launch = lambda g, c: wt.Launch(1, g.n)
scale = wt.Operation(
    name="scale", fields={"n": int}, shapes=[{"n": 64}],
    arguments=lambda g, rng: {"out": wt.Out(g.n, np.float32), "x": 1 + rng.random(g.n, np.float32)},
    reference=lambda g, a: {"out": 6 * a["x"]},
    solvers=[
        wt.C(name="cpu", source="scale.c", **common),
        wt.Cuda(name="cuda", source="scale.cu", launch=launch, **common),
        wt.OpenCL(name="opencl", source="scale.cl", launch=launch, **common),
    ],
)
"""
SOURCES = {
    "scale.c": "void scale(float* out, float* x) { for (int i = 0; i < 64; i++) out[i] = 6 * kind * x[i]; }",
    "scale.cu": "__global__ void scale(float* out, float* x) { out[threadIdx.x] = 3 * kind * x[threadIdx.x]; }",
    "scale.cl": "kernel void scale(global float* out, global float* x) { int i = get_global_id(0); "
    "out[i] = 2 * kind * x[i]; }",
}


def test_gemm_is_tuned_on_two_devices_published_and_called(project):
    project.environment = dict(TWO_DEVICES)
    shapes = [word for size in (48, 64, 80, 96) for word in ("--shape", f"m={size},n=48,k=48")]
    project.run("tune", "gemm", *shapes, "--device", "opencl", "--strategy", "exhaustive", "--budget", "3")

    trials = project.trials()
    assert {(one.solver, one.status) for one in trials} == {("portable", "ok")}
    assert len({one.rank for one in trials}) == 2
    project.run("publish", "-o", "tuned.json")
    assert project.run(command=[sys.executable, "-c", CALLER])[0].split() == ["exact", "True"]


def test_every_trap_gets_its_status(project):
    result = project.json("tune", ROOT / "examples/traps/traps_opencl.py", "--timeout", "5")

    statuses = {json.loads(one.config)["mode"]: one.status for one in project.trials()}
    assert statuses.pop(4) in ("timeout", "too_slow")
    wrong = dict.fromkeys((2, 5, 7, 8, 9, 10), "wrong_result")
    assert statuses == {0: "ok", 1: "ok", 3: "crashed", 6: "compile_error", 11: "launch_error"} | wrong
    assert [one["config"] for one in result["selected"]] == [{"mode": 1}]


def test_cuda_opencl_and_cpu_nodes_each_get_their_own_winners(project, tmp_path_factory):
    for name, text in {"spec.py": MIXED, **SOURCES}.items():
        project.write(name, text)
    no_opencl = {"WARPTUNE_OPENCL_DEVICES": ""}
    with contextlib.closing(RayCluster()) as cluster:
        cluster.add_node(cpus=2, gpus=1, **no_opencl, **stub_gpu.environment(tmp_path_factory.mktemp("gpus")))
        cluster.add_node(cpus=2)
        cluster.add_node(**no_opencl)
        project.environment |= cluster.environment
        result = project.tune("--device", "all", "--address", cluster.address)

    winners = {(parse_device(one["device"]).kind, one["solver"], one["config"]["kind"]) for one in result["selected"]}
    assert winners == {("cpu", "cpu", 1), ("cuda", "cuda", 2), ("opencl", "opencl", 3)}


def test_the_template_is_right(project):
    project.run("init", "mine", "--opencl")
    project.run("tune", "mine.py", "--budget", "1", "--shape", "n=30011")
    assert {one.status for one in project.trials()} == {"ok"}
