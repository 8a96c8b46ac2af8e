"""Views, structs, None and `prepare`, from the command line to a program's call."""

import shutil
from pathlib import Path

import numpy as np

import warptune as wt

SOURCE = """
typedef struct { int cols, ld; } Sizes;
void gather(float* y, const float* x, const int* rows, const float* bias, Sizes s, int padded) {
  for (int i = 0; i < padded; i++)
    for (int j = 0; j < s.cols && rows[i] >= 0; j++) y[i * s.ld + j] = bias ? 0 : x[rows[i] * s.ld + j];
  if (BLOCK == 3) y[s.cols] = 0;
}
"""
SPEC = """
import numpy as np
import warptune as wt

def arguments(g, rng):
    fused, sizes = rng.random((g.n, 12), np.float32), np.array((4, 12), "i4,i4")[()]
    return {"y": wt.Out(fused[:, :4]), "x": fused[:, 6:10], "rows": rng.permutation(g.n), "bias": None, "s": sizes}

def pad(g, c, a):
    rows = np.pad(a["rows"], (0, -g.n % c.BLOCK), constant_values=-1).astype(np.int32)
    return {"rows": rows, "padded": np.int32(len(rows))}

gather = wt.Operation(
    name="gather", fields={"n": int}, shapes=[{"n": 10}], arguments=arguments, keep_strides=True,
    reference=lambda g, a: {"y": a["x"][a["rows"]]},
    solvers=[wt.C(name="c", source="gather.c", entry="gather", params={"BLOCK": [4, 3, 8]}, prepare=pad)],
)

PROGRAM = "cp twice.bin y.bin"
twice = wt.Operation(
    name="twice", fields={"n": int}, shapes=[{"n": 10}], reference=lambda g, a: {"y": 2 * a["x"]},
    arguments=lambda g, rng: {"y": wt.Out(g.n, float), "x": rng.random(g.n)},
    solvers=[wt.Command(name="p", run=["sh", "-c", PROGRAM], prepare=lambda g, c, a: {"twice": 2 * a["x"]})],
)
"""


def copy_sample(project, name):
    shutil.copytree(Path(__file__).parent / "samples" / name, project.folder, dirs_exist_ok=True)


def test_all_kinds_of_argument_are_tuned_and_the_winner_is_called(project):
    project.write("gather.c", SOURCE)
    project.write("spec.py", SPEC)

    assert len(project.tune()["selected"]) == 2
    (failed,) = [trial for trial in project.trials() if trial.status != "ok"]
    assert "3" in failed.config and "between the elements" in failed.detail

    project.run("publish", "perfdb", "-o", "tuned.json")
    fused = np.arange(120, dtype=np.float32).reshape(10, 12)
    kernel = wt.load(project.folder / "tuned.json", project.folder / "spec.py").kernel("gather", n=10)
    kernel(fused[:, :4], fused[:, 6:10], np.arange(10)[::-1].copy(), None, (4, 12))
    assert np.array_equal(fused[:, :4], fused[::-1, 6:10])


def test_a_strided_input_is_repacked_with_a_note_unless_strides_are_kept(project):
    copy_sample(project, "strided-input-copied")
    assert "x is a strided view, and was repacked" in "".join(
        project.run("bench", "spec.py", "--config", "default", status=1)
    )
    project.edit("spec.py", "arguments=arguments", "arguments=arguments, keep_strides=True")
    assert "repacked" not in "".join(project.run("bench", "spec.py", "--config", "default"))


def test_a_struct_is_passed_by_value(project):
    copy_sample(project, "struct-by-value")
    assert "ok" in "".join(project.run("bench", "spec.py", "--config", "default"))


def test_a_value_with_commas_is_named_on_the_command_line(project):
    copy_sample(project, "config-value-with-comma")
    trial = project.json("bench", "spec.py", "--config", "F=fmaf(2,x[i],0)")
    assert (trial["status"], trial["config"]) == ("ok", {"F": "fmaf(2,x[i],0)"})
