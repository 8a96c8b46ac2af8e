"""The example that tunes a real Devito operator."""

import importlib.util

import pytest

from support.projects import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("devito"), reason="Devito is not installed")


def test_every_block_shape_within_the_grid_matches_the_reference_after_one_compile(project, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    project.environment = {"TMPDIR": str(scratch)}  # Devito keeps what it compiles there

    result = project.json("tune", ROOT / "examples/devito/spec.py", "--shape", "nx=17,ny=19,nz=13", "--cores", 1)

    trials = project.trials()
    assert len(trials) == 16  # 0, 4, 8 and 16, along x and y
    assert {trial.status for trial in trials} == {"ok"}
    assert len(list(scratch.glob("devito-jitcache*/*.so"))) == 1
    assert len(result["selected"]) == 1
    assert result["ranks"][0]["gpoints_per_s"] > 0
