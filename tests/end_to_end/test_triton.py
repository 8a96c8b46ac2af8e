"""A Triton kernel from spec to program, through real Ray, Triton and CuPy, on a stub GPU."""

import sys

from support import stub_gpu

KERNEL = """
import triton
import triton.language as tl
import warptune as wt

@triton.constexpr_function
def checked(warps):
    import ctypes
    return ctypes.string_at(0) if warps == 2 else warps

@wt.tuned("tuned.json", "twice")
@triton.jit
def twice(y, x, n, num_warps: tl.constexpr):
    at = tl.program_id(0) * 32 * num_warps + tl.arange(0, 32 * checked(num_warps))
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)
"""
SPEC = """
import numpy as np
import warptune as wt
from kernel import twice
from triton import cdiv

operation = wt.Operation(
    name="twice",
    fields={"n": int},
    shapes=[{"n": 1024}, {"n": 4096}],
    arguments=lambda g, rng: {"y": wt.Out(g.n, np.float32), "x": rng.random(g.n, np.float32), "n": np.int32(g.n)},
    reference=lambda g, a: {"y": 2 * a["x"]},
    solvers=[
        wt.Triton(
            name="triton",
            kernel=twice,
            params={"num_warps": [1, 2, 4]},
            grid=lambda g, c: cdiv(g.n, 32 * c.num_warps),
        )
    ],
)
"""
TAUGHT = """
def twice(launch):
    n = launch.scalar(2, "i4")
    launch.array(0, "f4", n)[...] = 2 * launch.array(1, "f4", n)
    return 5 + abs(launch.block[0] - 128) / 8
"""
PROGRAM = "from kernel import twice; answer = twice.select(None, None, 4096); print(answer.match, dict(answer.config))"


def test_it_is_tuned_past_a_crash_of_the_compiler_and_a_program_gets_the_winner(project):
    home = project.folder / "home"
    home.mkdir()
    project.write("kernel.py", KERNEL)
    project.write("spec.py", SPEC)
    project.write("taught.py", TAUGHT)
    project.environment = stub_gpu.environment(project.folder, taught=str(project.folder / "taught.py"))
    project.environment["HOME"] = str(home)

    assert project.tune()["compiled"] == 3
    failed = [trial for trial in project.trials() if trial.status != "ok"]
    assert [(trial.config, trial.status) for trial in failed] == [('{"num_warps":2}', "compile_error")] * 2
    assert "crashed (Segmentation fault)" in failed[0].detail
    assert not list(home.iterdir())

    project.run("publish", "perfdb", "-o", "tuned.json")
    assert project.run("-c", PROGRAM, command=[sys.executable])[0] == "exact {'num_warps': 4}\n"
