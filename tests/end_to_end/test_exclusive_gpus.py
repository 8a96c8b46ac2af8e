"""Whole runs on a stub GPU that admits one process at a time."""

import pytest

from support import stub_gpu

pytestmark = pytest.mark.slow

SPEC = """
import ctypes, sys
import numpy as np
import warptune as wt

def call(g, c, out):
    if c.crash:
        ctypes.string_at(0)
    out.set(np.ones(4, np.float32))

op = wt.Operation(
    name="op",
    fields={"n": 4},
    arguments=lambda g, rng: {"out": wt.Out(4, np.float32)},
    reference=lambda g, a: {"out": np.ones(4)},
    shapes=[{}],
    solvers=[
        wt.Command(name="program", device="cuda", sources=["program.py"], run=[sys.executable, "program.py"]),
        wt.Python(name="python", device="cuda", call=call, params={"crash": [True, False]}),
    ],
)
"""
PROGRAM = """
import ctypes, struct
driver = ctypes.CDLL("libcuda.so.1")
assert not driver.cuInit(0) and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
open("out.bin", "wb").write(struct.pack("4f", 1, 1, 1, 1))
"""


@pytest.fixture
def exclusive(project):
    project.write("spec.py", SPEC)
    project.write("program.py", PROGRAM)
    project.environment = stub_gpu.environment(project.folder, exclusive=True)
    return project


def test_program_gets_the_gpu(exclusive):
    exclusive.tune("--device", "cuda", "--solver", "program")
    assert [(one.device, one.status) for one in exclusive.trials()] == [(stub_gpu.device().id, "ok")]
    exclusive.run("bench", "spec.py", "--config", "", "--device", "cuda", "--solver", "program")


def test_program_is_not_blamed_when_the_rank_holds_the_gpu(exclusive):
    exclusive.edit("spec.py", "[True, False]", "[False]")
    _, err = exclusive.run("tune", "spec.py", "--device", "cuda", status=2)
    assert "exclusive-process mode" in " ".join(err.split())
    assert {one.status for one in exclusive.trials()} <= {"ok"}


def test_replacement_waits_for_the_gpu_and_still_knows_the_culprit(exclusive):
    exclusive.environment = stub_gpu.environment(exclusive.folder, exclusive=True, linger_s=2)
    result = exclusive.tune("--device", "cuda", "--solver", "python")
    trials = {one.config: (one.status, one.detail) for one in exclusive.trials()}
    assert trials['{"crash":true}'] == ("crashed", "Segmentation fault")
    assert [one["config"] for one in result["selected"]] == [{"crash": False}]
