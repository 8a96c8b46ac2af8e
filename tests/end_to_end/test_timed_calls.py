"""Kernels that are right only when they are checked."""

SPEC = """import numpy as np
import warptune as wt

N = 100_000
twice = wt.Operation(
    name="twice",
    fields={"mode": int},
    shapes=[{"mode": 1}, {"mode": 2}],
    arguments=lambda g, rng: {"y": wt.Out(N, "f"), "x": rng.standard_normal(N, "f"), "n": np.int32(N)},
    reference=lambda g, a: {"y": 2 * a["x"]},
    solvers=[
        wt.C(name="c", source="twice.c", entry="k", params={"MODE": [0, 1, 2]}, valid=lambda g, c: c.MODE in (0, g.mode))
    ],
)
"""  # noqa: E501
SOURCE = """void k(float* y, const float* x, int n) {
  if (MODE == 1 && y[0] == 2 * x[0]) return;
  if (MODE == 2 && y[0] == 2 * x[0]) { y[1] = -7; return; }
  for (int i = 0; i < n; i++) y[i] = 2 * x[i];
}"""


def test_kernels_that_skip_a_right_looking_output_lose(project):
    (project.folder / "spec.py").write_text(SPEC)
    (project.folder / "twice.c").write_text(SOURCE)

    project.tune()

    assert [entry["config"] for entry in project.json("show", "perfdb")] == [{"MODE": 0}] * 2
    assert sorted(trial.status for trial in project.trials()) == ["ok", "ok", "wrong_result", "wrong_result"]
