"""A GPU run's whole path, through real Ray, NVRTC and CuPy, on stub GPUs. Says nothing of real GPUs."""

import json
import sys

import pytest

from support import stub_gpu

pytestmark = pytest.mark.slow
SPEC = """
import numpy as np
import warptune as wt

twice = wt.Operation(
    name="twice",
    fields={"n": int},
    shapes=[{"n": 1000}, {"n": 20_000_000}],
    arguments=lambda g, rng: {"y": wt.Out(g.n, np.float32), "x": rng.random(g.n, np.float32), "n": np.int32(g.n)},
    reference=lambda g, a: 1 / 0,
    gpu_reference=lambda g, a: {"y": 2 * a["x"].get()},
    solvers=[
        wt.Cuda(
            name="kernel",
            source="twice.cu",
            entry="twice",
            params={"threads": [32, 96, 128, 160]},
            launch=lambda g, c: wt.Launch(grid=-(-g.n // c.threads), block=c.threads),
        )
    ],
)
"""
KERNEL = """
extern "C" __global__ void twice(float* y, const float* x, int n) {
  const int i = blockIdx.x * threads + threadIdx.x;
  if (threads == 96) y += 1ll << 44;
  if (i < n) y[i] = (threads == 160 ? 3 : 2) * x[i];
  for (const long long start = clock64(); threads != 128 && clock64() - start < 5000;) {}
}
"""
PROGRAM = """
import json
import cupy
import numpy as np
import warptune as wt

table, rng, errors = wt.load("tuned.json", spec="gemm"), np.random.default_rng(1), []
for m, n, k in [(24, 20, 16), (33, 2, 40)]:
    assert table.select("gemm", m=m, n=n, k=k).match == "exact"
    a, b = rng.standard_normal((1, k, m), np.float32), rng.standard_normal((1, n, k), np.float32)
    with cupy.cuda.Device(1):
        out = cupy.empty((1, n, m), np.float32)
        table.kernel("gemm", m=m, n=n, k=k)(out, cupy.asarray(a), cupy.asarray(b), m, n, k, 1, 0, 0)
        errors.append(float(abs(out.get() - b.astype(float) @ a).max()))
print(json.dumps(errors))
"""


def test_gemm_is_tuned_on_two_gpus_and_a_program_gets_right_products_from_the_winners(project):
    project.environment = stub_gpu.environment(project.folder, gpus=2, jitter_us=1)

    shapes = ["--shape", "m=24,n=20,k=16", "--shape", "m=33,n=2,k=40"]
    result = project.json("tune", "gemm", "--device", "cuda", *shapes, "--budget", 4)

    trials = project.trials()
    assert [rank["device"] for rank in result["ranks"]] == [stub_gpu.device().id] * 2
    assert [trial for trial in trials if trial.status != "ok"] == []
    assert {trial.solver for trial in trials} == {"tiled", "skinny", "library"}
    assert [entry["solver"] != "library" for entry in result["selected"]] == [True, True]

    project.run("publish", "perfdb", "-o", "tuned.json")
    errors = json.loads(project.run("-c", PROGRAM, command=[sys.executable])[0])
    assert len(errors) == 2 and max(errors) < 1e-4


def test_each_visible_gpu_gets_a_rank_and_each_kind_its_own_binaries_and_winner(project):
    project.write("spec.py", SPEC)
    project.write("twice.cu", KERNEL)
    project.environment = stub_gpu.environment(project.folder, gpus=3, archs="sm_90,sm_90,sm_80")
    project.environment["CUDA_VISIBLE_DEVICES"] = "2,0"

    findings = {finding["check"]: finding["detail"] for finding in project.json("doctor")[0]["findings"]}
    assert findings["GPU 2"].startswith("Older stub GPU") and findings["GPU 0"].startswith("Stub GPU")
    assert project.json("bench", "spec.py", "--config", "threads=96", status=1)["status"] == "crashed"

    assert project.tune("--compile-only", "--arch", "sm_90")["compiled"] == 4
    result = project.tune(status=1)

    small, big = "Older stub GPU (sm_80, 2 SMs)", "Stub GPU (sm_90, 2 SMs)"
    assert [rank["device"] for rank in result["ranks"]] == [small, big]
    assert (result["compiled"], result["cached"]) == (4, 4)
    assert [(entry["device"], entry["config"]["threads"]) for entry in result["selected"]] == [(small, 128), (big, 128)]
    statuses = {(trial.config, trial.status) for trial in project.trials() if trial.status != "ok"}
    assert statuses == {('{"threads":96}', "crashed"), ('{"threads":160}', "wrong_result")}
    assert ["does not fit" in lost["reason"] for lost in result["unsolved"]] == [True, True]
