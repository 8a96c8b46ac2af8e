"""Weak checks, errors and further inputs, from the command line to the published file."""

import json
import shutil
from pathlib import Path

import pytest

import warptune as wt
from warptune.storage.db.perfdb import PerfDb

pytestmark = pytest.mark.slow
THIRDS = """
import time
import numpy as np
import warptune as wt

def third(g, c, y, x):
    time.sleep({"exact": 0.03, "half": 0.003, "positive": 0.001}[c.how])
    y[:] = (x / 3).astype(np.float16) if c.how == "half" else (abs(x) if c.how == "positive" else x) / 3

def drawn(sign):
    return lambda g, rng: {"y": wt.Out(g.n, np.float32), "x": sign * (1 + rng.random(g.n, np.float32))}

op = wt.Operation(
    name="third", fields={"n": int}, shapes=[{"n": 999}, {"n": 500}], arguments=drawn(1), check_arguments=[drawn(-1)],
    reference=lambda g, a: {"y": a["x"].astype(float) / 3},
    solvers=[wt.Python(name="s", call=third, params={"how": ["exact", "half", "positive"]})],
)
"""


def copy_sample(project, name):
    shutil.copytree(Path(__file__).parent / "samples" / name, project.folder, dirs_exist_ok=True)


def test_a_mask_hides_no_wrong_winner(project):
    copy_sample(project, "mask-hides-wrong-winner")
    (entry,) = project.tune()["selected"]
    assert (entry["config"], entry["checked"], entry["error"]) == ({"SKIP": 0}, True, 0)
    assert [trial.status for trial in project.trials() if "1" in trial.config] == ["wrong_result"]


def test_results_against_a_reference_without_finite_values_are_not_checked_unless_it_is_meant(project):
    copy_sample(project, "reference-all-nan-or-inf")
    result = project.tune()
    assert [entry["checked"] for entry in result["selected"]] == [False, False]
    notes = "normalise n=1000: the reference for y has no finite", "row_sums n=1000: the reference for y overflows"
    assert all(words in " ".join(result["notes"]) for words in notes)
    assert not any(trial.checked for trial in project.trials())
    assert "2 entries have a reference that overflows" in project.run("publish", "-o", "tuned.json")[1]
    assert not any(entry["checked"] for entry in json.loads((project.folder / "tuned.json").read_text())["entries"])

    project.edit("spec.py", 'name="normalise",', 'name="normalise", allow_non_finite=True,')
    assert {e["operation"]: e["checked"] for e in project.tune()["selected"]} == {"row_sums": False, "normalise": True}
    trials = project.json("show", "--trials")
    assert sorted((one["operation"], one["checked"], one["stale"]) for one in trials) == [
        ("normalise", False, True),
        ("normalise", True, False),
        ("row_sums", False, False),
    ]
    with pytest.warns(UserWarning, match="entries of normalise fall back to the default. An entry is stale"):
        wt.load(project.folder / "tuned.json", spec=project.folder / "spec.py")


@pytest.mark.parametrize("operation", ["quantise", "points"])
def test_fp8_and_structs_take_the_tolerance(project, operation):
    copy_sample(project, "tolerance-ignored-fp8-struct")
    assert project.json("bench", "spec.py", "--operation", operation, "--config", "default")["status"] == "ok"


def test_bench_tries_further_inputs_on_one_config(project):
    project.write("spec.py", THIRDS)
    assert project.json("bench", "spec.py", "--config", "how=half")["status"] == "ok"
    assert (
        "on check_arguments[0], y differs" in project.run("bench", "spec.py", "--config", "how=positive", status=1)[0]
    )


def test_an_inexact_winner_is_marked_refused_under_a_limit_and_selected_again_without_it(project):
    def winners(entries):
        return {(entry["config"]["how"], *sorted(entry["marks"].keys() - {"shared_core"})) for entry in entries}

    project.write("spec.py", THIRDS)
    result = project.tune()
    assert winners(result["selected"]) == {("half", "inexact")} and "--max-error" in " ".join(result["notes"])
    assert all(1e-4 < entry["error"] < 5e-4 for entry in result["selected"])
    assert "on check_arguments[0], y differs" in result["failures"][0]["cause"]
    assert "inexact: its error is" in project.run("show")[0]
    project.run("publish", "-o", "tuned.json")

    project.edit("spec.py", '["exact", "half",', '["half", "exact",')  # a default meets the winner in `bench`
    project.tune("--max-error", "1e-5")
    project.run("bench", "spec.py")
    assert winners(project.json("show")) == {("exact",)}
    assert all(
        len(final.contestants) == 1 for final in PerfDb.open(project.folder / "perfdb").finals() if final.max_error
    )
    project.run("publish", "-o", "tuned.json")
    assert project.tune("--max-error", "1e-5")["measured"] == 0
    project.run("publish", "-o", "tuned.json", "--max-configs", "1")
    assert "half" not in str(json.loads((project.folder / "tuned.json").read_text()) | {"operations": None})

    project.write("spec.py", THIRDS)
    result = project.tune()
    assert winners(result["selected"]) == {("half", "inexact")} and result["measured"] == 0
