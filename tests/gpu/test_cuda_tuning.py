"""Whole runs on a real GPU."""

import json
from pathlib import Path

import warptune as wt
from support.gpus import NEEDS_GPU, documented_statuses
from warptune.storage.db.perfdb import PerfDb

pytestmark = NEEDS_GPU
EXAMPLES = Path(__file__).parents[2] / "examples"


def tune(spec, db, **options):
    result = wt.tune(spec, db=db, **options)
    assert not result.unsolved
    return result, list(PerfDb.open(db).trials())


def test_traps_get_the_statuses_in_their_docstring(tmp_path):
    spec = EXAMPLES / "traps" / "traps_cuda.py"
    result, trials = tune(spec, tmp_path / "db", timeout=5)
    statuses = {json.loads(trial.config)["mode"]: trial.status for trial in trials}
    expected = documented_statuses(spec)
    assert statuses.keys() == expected.keys()
    assert {mode: status for mode, status in statuses.items() if status not in expected[mode]} == {}
    assert [entry.config for entry in result.selected] == [{"mode": 1}]


def test_transpose(tmp_path):
    shapes = [{"rows": 512, "cols": 512}, {"rows": 61, "cols": 1021}]
    result, trials = tune(EXAMPLES / "transpose" / "transpose.py", tmp_path / "db", shapes=shapes, budget=20)
    # Some tiles need more shared memory than a block may declare.
    assert {trial.status for trial in trials} <= {"ok", "compile_error"}
    assert {trial.solver for trial in trials if trial.status == "ok"} == {"tiled", "library"}
    assert len(result.selected) == 2 and all(0.5 < entry.time_us < 100 for entry in result.selected)


def test_gemm(tmp_path):
    shapes = [
        {"m": 1024, "n": 700, "k": 512},
        {"m": 512, "n": 1, "k": 500_000},
        {"m": 512, "n": 16, "k": 500_000, "a_t": True},
        {"m": 131, "n": 37, "k": 67, "b_t": True, "batch": 3},
        {"m": 3, "n": 5, "k": 2, "a_t": True, "b_t": True, "batch": 70_000},
    ]
    result, trials = tune("gemm", tmp_path / "db", shapes=shapes, budget=12, timeout=60)
    assert [trial for trial in trials if trial.status != "ok"] == []
    assert len(result.winners) == len(shapes)
    assert all("library" in winner.baselines_us for winner in result.winners)
