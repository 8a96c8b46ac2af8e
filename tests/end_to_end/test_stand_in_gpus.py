"""A GPU run's whole path, with real Ray and NVRTC but stand-ins for the driver and CuPy. Says nothing of real GPUs."""

import subprocess

from support.projects import ROOT

STAND_INS = ROOT / "tests/support/stand_in_gpus"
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
  if (i < n) y[i] = 2 * x[i];
}
"""


def test_each_visible_gpu_gets_a_rank_and_each_kind_its_own_binaries_and_winner(project):
    driver = project.folder / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", STAND_INS / "driver.c", "-o", driver], check=True)
    project.write("spec.py", SPEC)
    project.write("twice.cu", KERNEL)
    project.environment = {
        "PYTHONPATH": f"{STAND_INS}:{ROOT / 'tests'}",
        "STAND_IN_DRIVER": str(driver),
        "CUDA_VISIBLE_DEVICES": "2,0",
    }

    findings = {finding["check"]: finding["detail"] for finding in project.json("doctor")[0]["findings"]}
    assert findings["GPU 2"].startswith("Small") and findings["GPU 0"].startswith("Big")
    assert project.json("bench", "spec.py", "--config", "threads=96", status=1)["status"] == "crashed"

    assert project.tune("--compile-only", "--arch", "sm_90")["compiled"] == 4
    result = project.tune(status=1)

    small, big = "Small (sm_80, 2 SMs)", "Big (sm_90, 2 SMs)"
    assert [rank["device"] for rank in result["ranks"]] == [small, big]
    assert (result["compiled"], result["cached"]) == (4, 4)
    assert [(entry["device"], entry["config"]["threads"]) for entry in result["selected"]] == [(small, 128), (big, 128)]
    statuses = {(trial.config, trial.status) for trial in project.trials() if trial.status != "ok"}
    assert statuses == {('{"threads":96}', "crashed"), ('{"threads":160}', "wrong_result")}
    assert ["does not fit" in lost["reason"] for lost in result["unsolved"]] == [True, True]
