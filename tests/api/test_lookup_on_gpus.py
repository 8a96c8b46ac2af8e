"""A look-up names the GPU as tuning does, and leaves CUDA uninitialised in the user's program."""

import json
import os
import subprocess
import sys

import pytest

import warptune as wt
from support import stub_gpu
from support.tuned import publish, tuned

PRELUDE = """
import json, os, sys
import warptune as wt
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices
select = lambda **options: wt.load("tuned.json", **options).select("op", n=1)
"""
SPEC = """
import numpy as np, warptune as wt
op = wt.Operation(
    name="op", fields={"n": int}, arguments=lambda g, rng: {"out": wt.Out(1, np.float32)}, reference=lambda g, a: {},
    solvers=[wt.Cuda(name="s", source="k.cu", entry="k", params={"arch": ["sm_90", "sm_80"]},
                     launch=lambda g, c: wt.Launch(1, 1))],
)
"""
NEW, OLD = (stub_gpu.device(arch) for arch in ("sm_90", "sm_80"))


@pytest.fixture
def run(tmp_path):
    """Gives what the program leaves in `answer`, and whether it initialised CUDA."""
    fields = {"n": wt.Field(int)}
    runs = (tuned(fields, [{"n": 1}], [("s", {"arch": one.arch})], lambda *_: 1.0, device=one.id) for one in (NEW, OLD))
    publish(tmp_path, *runs)
    (tmp_path / "spec.py").write_text(SPEC)
    (tmp_path / "k.cu").write_text('extern "C" __global__ void k(float* out) {}')

    def run(program, **variables):
        environment = os.environ | stub_gpu.environment(tmp_path, gpus=2, archs="sm_90,sm_80") | variables
        command = [sys.executable, "-c", f"{PRELUDE}{program}\nprint(json.dumps([answer, os.getpid()]))"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        answer, pid = json.loads(done.stdout)
        return answer, pid in stub_gpu.initialised(tmp_path)

    return run


@pytest.mark.parametrize("options", ["", "device='cuda'", "spec='spec.py'"])
def test_look_up_leaves_cuda_alone(run, tmp_path, options):
    assert run(f"answer = [select({options}).device for _ in range(3)]") == (3 * [NEW.id], False)
    assert len(stub_gpu.initialised(tmp_path)) == 1  # one child served them all


def test_gpu_can_still_be_chosen_afterwards(run):
    program = """
first = select()
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
answer = [first.config["arch"], select().config["arch"], [one.arch for one in cuda_devices()]]"""
    assert run(program)[0] == ["sm_90", "sm_80", ["sm_80"]]


def test_child_names_gpus_as_tuning_does(run):
    program = """
from warptune.tasks.core.devices import local_devices
answer = [[one.id for one in devices] for devices in (local_devices()[:-1], cuda_devices())]"""
    (child, own), _ = run(program, CUDA_VISIBLE_DEVICES="1,0", WARPTUNE_DEVICE_LABEL="capped")
    assert child == own == [one.id.replace(" (", " capped (") for one in (OLD, NEW)]


@pytest.mark.parametrize("start", ["cuda_devices()", "sys.executable = '/usr/bin/uwsgi'", "sys.executable = '/python'"])
def test_driver_is_asked_directly_if_it_is_up_or_no_child_can_start(run, tmp_path, start):
    assert run(f"{start}\nanswer = select().device") == (NEW.id, True)
    assert len(stub_gpu.initialised(tmp_path)) == 1
