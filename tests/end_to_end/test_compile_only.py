import shutil
import time
from pathlib import Path

import pytest

from support import stub_gpu
from warptune.tasks.core.values import as_config, as_text
from warptune.tasks.platforms.cuda.compiler import nvrtc

pytestmark = pytest.mark.slow

SOURCE = """
#if MODE == 1
#include <stdio.h>
#endif
extern __shared__ float dynamic[];
__global__ void __launch_bounds__(64) k(float* y) {
  __shared__ float fixed[250];
  fixed[threadIdx.x] = dynamic[threadIdx.x] = 1;
  __syncthreads();
  y[threadIdx.x] = fixed[0] * dynamic[0];
}
"""

SPEC = """
import numpy as np
import warptune as wt

def launch(g, c):
    return wt.Launch(grid=1 // (c.MODE != 3), block=c.BLOCK, shared=g.n)

def solver(name, **params):
    return wt.Cuda(name=name, source="k.cu", entry="k", launch=launch, params=params)

op = wt.Operation(
    name="k",
    fields={"n": int},
    shapes=[{"n": 256}],
    arguments=lambda g, rng: {"y": wt.Out(32, "f")},
    reference=lambda g, a: {"y": np.ones(32)},
    solvers=[solver("mixed", MODE=[0, 1, 3], BLOCK=[32, 128]), solver("host_header", MODE=[1], BLOCK=[32])],
)
"""

WITH_NONE = """
from maxnreg import o as limited
from optional_pointer import o as optional

limited.name, optional.name = "limited", "optional"
"""

TRITON_SPEC = """
import numpy as np
import triton
import triton.language as tl
import warptune as wt

@triton.jit
def mm(c, a, b, K, B: tl.constexpr):
    i = tl.arange(0, B)
    acc = tl.zeros((B, B), tl.float32)
    for k in range(0, K, B):
        acc = tl.dot(tl.load(a + i[:, None] * K + k + i), tl.load(b + (k + i[:, None]) * B + i), acc)
    tl.store(c + i[:, None] * B + i, acc)

def arguments(g, rng):
    a, b = (rng.standard_normal(shape).astype("f2") for shape in ((128, g.K), (g.K, 128)))
    return {"c": wt.Out((128, 128), "f"), "a": a, "b": b, "K": np.int32(g.K)}

op = wt.Operation(
    name="mm",
    fields={"K": int},
    shapes=[{"K": 2048}],
    arguments=arguments,
    reference=lambda g, a: {"c": a["a"].astype("f") @ a["b"]},
    solvers=[wt.Triton(name="t", kernel=mm, params={"B": [128], "num_stages": [8]}, grid=lambda g, c: 1)],
)
"""

FOR_HOPPER = ("--compile-only", "--arch", "sm_90")


@pytest.fixture
def cuda(project):
    project.write("spec.py", SPEC)
    project.write("k.cu", SOURCE)
    return project


def test_every_failure_is_reported_and_again_from_the_cache(cuda):
    first, second = (cuda.tune(*FOR_HOPPER, status=1) for _ in range(2))

    assert [(run["compiled"], run["cached"]) for run in (first, second)] == [(6, 0), (0, 6)]
    assert all(first[key] == second[key] for key in ("binaries", "failures", "unsolved"))
    expected = [
        ("mixed", "launch_error", "__launch_bounds__ allow 64", [(0, 128)]),
        ("mixed", "compile_error", "stdio.h", [(1, 32), (1, 128)]),
        ("mixed", "launch_error", "ZeroDivisionError", [(3, 32), (3, 128)]),
        ("host_header", "compile_error", "stdio.h", [(1, 32)]),
    ]
    assert len(first["failures"]) == len(expected)
    for solver, status, cause, configs in expected:
        [group] = [one for one in first["failures"] if one["solver"] == solver and cause in one["cause"]]
        assert (group["status"], group["count"]) == (status, len(configs))
        assert sorted((config["MODE"], config["BLOCK"]) for config in group["configs"]) == configs
    assert [(one["solver"], one["geometry"]) for one in first["unsolved"]] == [("host_header", {"n": 256})]
    [usable] = [line for line in first["binaries"] if line["status"] == "ok"]
    assert (usable["config"], usable["spill_bytes"]) == ({"MODE": 0, "BLOCK": 32}, 0)
    assert usable["shared_bytes"] == 1008 + 256  # the dynamic part is aligned to 16

    out, err = cuda.run("tune", "spec.py", *FOR_HOPPER, status=1)
    assert ["MODE=0,BLOCK=32", str(usable["registers"]), "0", "1,264"] in [line.split() for line in out.splitlines()]
    assert "stdio.h" in out and "MODE=1,BLOCK=128" in out and "show" not in out
    assert "failed: solver host_header has no usable config for 1 geometry." in err

    # Failures alone are no fault. But each geometry has its own launches.
    assert cuda.tune(*FOR_HOPPER, "--solver", "mixed")["unsolved"] == []
    shapes = ["--shape", f"n={232_448 - 1008}", "--shape", f"n={232_449 - 1008}"]
    [unsolved] = cuda.tune(*FOR_HOPPER, "--solver", "mixed", *shapes, status=1)["unsolved"]
    assert unsolved["geometry"] == {"n": 232_449 - 1008}


def test_an_ordinary_run_keeps_what_cannot_launch_from_its_ranks_and_stores_the_figures(cuda):
    cuda.environment = stub_gpu.environment(cuda.folder, gpus=1)
    cuda.edit("spec.py", "MODE=[0, 1, 3]", "MODE=[0]")
    cuda.tune("--solver", "mixed")
    cuda.edit("k.cu", "extern", "// The same binary, so its trial is copied.\nextern")
    cuda.tune("--solver", "mixed")

    trials = cuda.json("show", "--trials")
    found = [(one["config"]["BLOCK"], one["status"], one["rank"], one["shared_bytes"]) for one in trials]
    assert sorted(found) == 2 * [(32, "ok", 0, 1264)] + 2 * [(128, "launch_error", None, 1264)]
    assert all(one["registers"] > 0 and one["spill_bytes"] == 0 for one in trials)
    assert sorted(one["copied"] for one in trials if one["status"] == "ok") == [False, True]
    [refused] = {one["detail"] for one in trials if one["status"] == "launch_error"}
    assert cuda.json("bench", "spec.py", "--config", "BLOCK=128", "--solver", "mixed", status=1)["detail"] == refused


def test_a_note_says_where_launches_were_not_checked(cuda):
    if not nvrtc.supports("sm_107"):
        pytest.skip("warptune knows the limits of all that this NVRTC compiles for")
    cuda.edit("spec.py", "MODE=[0, 1, 3], BLOCK=[32, 128]", "MODE=[0], BLOCK=[32]")

    [note] = cuda.tune(*FOR_HOPPER, "--arch", "sm_107", "--solver", "mixed")["notes"]

    assert "launches were not checked for sm_107" in note


def test_a_triton_kernel_with_too_much_shared_memory_is_reported_both_times(project):
    project.write("spec.py", TRITON_SPEC)

    for cached in (0, 1):
        result = project.tune(*FOR_HOPPER, status=1)
        [line], [group] = result["binaries"], result["failures"]
        assert (result["cached"], line["status"], group["configs"]) == (cached, "launch_error", [line["config"]])
        assert line["registers"] > 128 and line["shared_bytes"] >= 7 * 2 * 2 * 128**2
        assert f"needs {line['shared_bytes']} bytes of shared memory" in group["cause"]


def test_a_dry_run_needs_no_gpu(cuda):
    result = cuda.tune("--dry-run", "--arch", "sm_80")

    assert [(line["device"], line["trials"]) for line in result["plan"]] == [
        ("GPU (sm_80, 108 SMs)", trials) for trials in (6, 1)
    ]
    assert "--arch goes with" in cuda.run("tune", "spec.py", "--arch", "sm_80", status=2)[1]


def test_the_time_limit_is_kept(cuda):
    cuda.edit("spec.py", "MODE=[0, 1, 3]", "MODE=range(4, 20_000)")
    started = time.monotonic()

    out, err = cuda.run("tune", "spec.py", *FOR_HOPPER, "--solver", "mixed", "--time", "4s")

    assert time.monotonic() - started < 60  # all of them take many minutes
    assert "Partial (--time ran out)" in out and "in the cache. To resume" in err


def test_none_and_tuples_compile(project):
    shutil.copytree(Path(__file__).parent / "samples/none-and-tuple-values", project.folder, dirs_exist_ok=True)
    project.write("spec.py", WITH_NONE)
    binaries = project.tune(*FOR_HOPPER)["binaries"]
    assert {line["status"] for line in binaries} == {"ok"}
    assert sorted((line["operation"], as_text(as_config(line["config"]))) for line in binaries) == [
        ("limited", "BLOCK=128,maxnreg=128"),
        ("limited", "BLOCK=128,maxnreg=none"),
        ("optional", "BLOCK=128"),
    ]
    in_c = project.json("tune", "tuple_value.py", *FOR_HOPPER)
    assert (in_c["compiled"] + in_c["cached"], in_c["failures"]) == (2, [])
