"""A Triton spec from tuning to a program, on the interpreter."""

import sys

SPEC = """
import numpy as np, triton, triton.language as tl, warptune as wt

@triton.jit
def halved(x):
    return x / 2

@triton.autotune([triton.Config({"MODE": mode}, warps) for mode in range(4) for warps in (4, 8)][:7], [])
@triton.jit
def kernel(out, x, by, MODE: tl.constexpr, THEN: tl.constexpr):
    at = tl.arange(0, 8)
    while MODE == 2:
        pass
    tl.store(out + at + (MODE == 1) * 2**40, THEN(tl.load(x + at).cumsum(0)) * by.to(tl.float32) + (MODE == 3))

op = wt.Operation(
    name="op", fields={"n": int}, shapes=[{"n": 8}], reference=lambda g, a: {"out": a["x"].cumsum() / 2 * a["by"]},
    arguments=lambda g, rng: {"out": wt.Out(8, "f4"), "x": rng.random(8, "f4"), "by": np.float32(3)},
    solvers=[wt.Triton(name="t", kernel=kernel, grid=lambda g, c: 1, defines=lambda g: {"THEN": halved})],
)
"""
PROGRAM = """
import numpy as np, warptune as wt
table, out = wt.load("tuned.json", spec="spec.py", device="interpreter"), np.empty(8, "f4")
table.kernel("op", n=8)(out, np.ones(8, "f4"), 4.0)
others = [wt.load("tuned.json", device=one) for one in (None, "H100 (sm_90, 132 SMs)")]
print(out[-1], *(one.select("op", n=8).match for one in (table, *others)))
"""


def test_a_spec_is_tuned_past_a_crash_and_a_hang_and_only_the_interpreter_gets_the_winner(project):
    project.write("spec.py", SPEC)
    project.tune("--device", "interpreter", "--timeout", "2")
    statuses = {trial.config[8]: trial.status for trial in project.trials()}
    assert statuses.pop("2") in ("timeout", "too_slow")
    assert statuses == {"0": "ok", "1": "crashed", "3": "wrong_result"}

    planned = project.start("tune", "spec.py", "--device", "interpreter", "--dry-run")
    assert "leaked" not in "".join(filter(None, planned.communicate()))

    project.run("publish", "perfdb", "-o", "tuned.json")
    project.environment["TRITON_INTERPRET"] = "1"  # which makes other objects of the kernels, and the same build
    assert project.run("-c", PROGRAM, command=[sys.executable])[0] == "16.0 exact default default\n"
