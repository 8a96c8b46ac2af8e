"""The energy objective on a real GPU."""

import numpy as np

import warptune as wt
from support.gpus import NEEDS_GPU
from warptune.storage.db.perfdb import PerfDb

pytestmark = NEEDS_GPU

SOURCE = """
extern "C" __global__ void spin(float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  float x = y[i];
  for (int step = 0; step < 10000 * work; step++) x = x * 0.5f + 1.f;
  y[i] = x;
}
"""


def test_four_times_the_work_takes_about_four_times_the_energy(tmp_path):
    (tmp_path / "spin.cu").write_text(SOURCE)
    solver = wt.Cuda(
        name="spin",
        source=tmp_path / "spin.cu",
        entry="spin",
        params={"work": [4, 1]},
        launch=lambda g, c: wt.Launch(grid=4096, block=256),
    )
    operation = wt.Operation(
        name="spin",
        fields={},
        shapes=[{}],
        arguments=lambda g, rng: {"y": rng.random(4096 * 256, np.float32)},
        reference=lambda g, a: {"y": np.full_like(a["y"], 2)},
        solvers=[solver],
    )

    (entry,) = wt.tune(operation, db=tmp_path / "db", objective="energy", ranks=1).selected

    assert (entry.objective, entry.config) == ("energy", {"work": 1})
    assert 3 < entry.default_energy_uj / entry.energy_uj < 5 and entry.noise < 0.1
    assert all(10 < trial.energy_uj / trial.time_us < 1500 for trial in PerfDb.open(tmp_path / "db").trials())  # watts
