"""Unmodified Triton programs through `record`, `tune` and `run`, on the interpreter."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from warptune.tasks.spec.loading import load_spec

SAMPLES = Path(__file__).parent / "samples" / "recorded"
INTERPRETER = ("--device", "interpreter")


def finish(project, *arguments):
    process = project.start(*arguments)
    out, err = process.communicate()
    return process.returncode, [json.loads(line) for line in out.splitlines()], err


@pytest.mark.slow
def test_wrong_configs_are_reported_and_never_served(project):
    shutil.copy(SAMPLES / "program.py", project.folder)
    program = ("--", sys.executable, "program.py")
    status, reports, err = finish(project, "record", "-o", "recording", *INTERPRETER, *program, 40, 100)
    assert status == 7 and "4 kernels, 8 geometries and 16 launches" in err
    assert reports == [{"scale": [16, True], "add_pairs": [16, True], "total": [16, True], "negate": [8, False]}] * 2
    assert {one.name: list(one.weights.values()) for one in load_spec(project.folder / "recording")} == {
        "scale": [3, 3],
        "total": [3, 3],
        "add_pairs": [1, 1],
        "negate": [1, 1],
    }

    (project.folder / "program.py").rename(project.folder / "away.txt")
    out, err = project.run("tune", "recording", *INTERPRETER)
    (project.folder / "away.txt").rename(project.folder / "program.py")
    tried = {(one.operation, json.loads(one.config)["BLOCK"], one.status) for one in project.trials()}
    assert {one for one in tried if one[2] != "ok"} == {("scale", 128, "wrong_result"), ("negate", 8, "wrong_result")}
    assert ("add_pairs", 256, "ok") not in tried
    assert "BUG IN THE KERNEL" in out and err.count("is the odd one out") == 1
    assert {one.operation for one in project.trials() if "BUG IN THE KERNEL" in one.detail} == {"negate"}
    project.run("publish", "perfdb", "-o", "tuned.json")
    entries = json.loads((project.folder / "tuned.json").read_text())["entries"]
    assert len(entries) == 8 and all("agreement" in entry["marks"] for entry in entries)

    project.edit("program.py", "at * stride, sums,", "at * stride, sums + 0,")
    status, reports, err = finish(project, "run", "tuned.json", "--misses", "new", *INTERPRETER, *program, 40, 200)
    assert status == 7 and [right for report in reports for _, right in report.values()] == [True] * 8
    assert err.count("add_pairs has changed since it was recorded") == 2  # once in each process
    missed = {one.name: sorted(shape["n"] for shape in one.shapes) for one in load_spec(project.folder / "new")}
    assert missed == {"scale": [200], "total": [200], "negate": [200], "add_pairs": [40, 200]}


def test_a_program_without_triton_keeps_its_sitecustomize_and_its_signal(project):
    project.write("own/sitecustomize.py", "import builtins; builtins.OWN = 5")
    project.environment["PYTHONPATH"] = str(project.folder / "own")
    code = "import os, sys; print(OWN, int('triton' in sys.modules), sep='\\n', flush=True); os.kill(os.getpid(), 15)"
    status, printed, _ = finish(project, "record", "-o", "recording", "--", sys.executable, "-c", code)
    assert (status, printed) == (-signal.SIGTERM, [5, 0])


PLAIN = """
import numpy as np, triton, triton.language as tl
from program import Tensor

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 8), 3.0)

out = np.zeros(8, "f4")
fill[(1,)](Tensor(out), num_warps=2)
print(out.sum())
"""


def test_all_adds_plain_kernels(project):
    shutil.copy(SAMPLES / "program.py", project.folder)
    project.write("plain.py", PLAIN)
    status, printed, err = finish(project, "record", "-o", "r", "--all", *INTERPRETER, "--", sys.executable, "plain.py")
    assert (status, printed) == (0, [24]), err
    (operation,) = load_spec(project.folder / "r")
    assert operation.solvers[0].configs[0]["num_warps"] == 2 and len(operation.solvers[0].configs) == 20


FORKING = """
import multiprocessing, time
from program import work

work(40)
child = multiprocessing.get_context("fork").Process(target=lambda: (work(40), work(50)))
child.start()
child.join()
print("waiting", flush=True)
time.sleep(200)
"""


@pytest.mark.slow
def test_a_forked_child_and_an_interrupted_parent_count_each_launch_once(project):
    shutil.copy(SAMPLES / "program.py", project.folder)
    project.write("forking.py", FORKING)
    process = project.start("record", "-o", "r", *INTERPRETER, "--", sys.executable, "forking.py")
    assert "waiting\n" in iter(process.stdout.readline, "")
    process.send_signal(signal.SIGINT)
    err = process.communicate()[1]
    assert process.returncode == -signal.SIGINT and "KeyboardInterrupt" in err
    assert err.count("holds 4 kernels, 8 geometries and 24 launches") == 1


def test_a_python_that_lacks_a_dependency_still_imports_triton(project):
    code = "import os, sys; os.environ.clear(); sys.modules['warptune.misses'] = None; import triton; print(1)"
    status, printed, err = finish(project, "record", "-o", "recording", "--", sys.executable, "-c", code)
    assert (status, printed) == (0, [1]) and "are left alone: ModuleNotFoundError" in err


def test_a_program_that_fails_with_no_gpu_is_pointed_to_the_interpreter(project):
    project.environment["CUDA_VISIBLE_DEVICES"] = ""
    status, _, err = finish(project, "record", "-o", "recording", "--", sys.executable, "-c", "import triton; 1 / 0")
    assert status == 1 and "before the program failed" in err and "With --device interpreter" in err


@pytest.mark.parametrize(
    ("name", "cause"), [("", "name is empty"), ("no-such-program", "cannot be started"), ("a.py", "`python a.py`")]
)
def test_a_missing_command_is_named(project, name, cause):
    status, _, err = finish(project, "record", "-o", "recording", "--", name)
    assert status and cause in err and "Traceback" not in err
