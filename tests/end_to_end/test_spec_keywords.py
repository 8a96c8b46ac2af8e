"""`configs`, None and tuples, `flags(g, c)` and `build`, in one run with examples/loop_nest."""

import json
import os
import runpy
import shutil
import subprocess

import numpy as np
import pytest

import warptune as wt
from support.projects import ROOT, Project

MORE = """
import dataclasses, os

@dataclasses.dataclass
class Plan:
    factor: int
    process: int

def build(g, c):
    if c.how == "raises":
        raise RuntimeError("no such tile")
    return (n for n in ()) if c.how == "generator" else Plan(c.factor[0], os.getpid())

def call(g, c, y, x, n, built):
    assert (built.process == os.getpid()) == ("IN_PROGRAM" in os.environ)
    np.multiply(x, built.factor, out=y)

def doubling(name, solver):
    return wt.Operation(
        name=name, fields={"n": int}, shapes=[{"n": 8}, {"n": 64}], reference=lambda g, a: {"y": 2 * a["x"]},
        arguments=lambda g, rng: {"y": wt.Out(g.n, np.float32), "x": rng.random(g.n, np.float32), "n": np.int32(g.n)},
        solvers=[solver],
    )

built = doubling("built", wt.Python(name="s", build=build, call=call, configs=[
    {"how": None, "factor": (3,)}, {"how": None, "factor": (2,)}, {"how": "raises"}, {"how": "generator"},
]))
listed = doubling("listed", wt.C(
    name="s", source="twice.c", entry="twice", flags=lambda g, c: f"-Iinclude -DSIZE={g.n // c.get('PARTS', 1)}",
    configs=[{"F": "x[i]", "OFF": 1}, {"F": "fmaf(2,x[i],0)", "OFF": None}, {"F": "x[i]", "PARTS": 0}],
))
"""
TWICE = """
#include <math.h>
#include <twice.h>
#ifdef OFF
#undef F
#define F 0
#endif
void twice(real* y, const real* x, int n) { for (int i = 0; i < SIZE; i++) y[i] = F; }
"""
WINNER = {"F": "fmaf(2,x[i],0)", "OFF": None}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("keywords"))
    project.environment["WARPTUNE_CACHE_DIR"] = str(project.folder / "cache")
    shutil.copytree(ROOT / "examples/loop_nest", project.folder, dirs_exist_ok=True)
    project.write("spec.py", (project.folder / "spec.py").read_text() + MORE)
    project.write("twice.c", TWICE)
    project.write("include/twice.h", "typedef float real;")
    project.tune("--budget", 4)
    project.run("publish", "perfdb", "-o", "tuned.json")
    return project


def test_a_build_or_flags_that_fail_are_compile_errors(tuned):
    failed = {trial.config: trial.detail for trial in tuned.trials() if trial.status == "compile_error"}
    assert len(failed) == 3
    assert "no such tile" in failed['{"how":"raises"}']
    assert "cannot be pickled" in failed['{"how":"generator"}']
    assert "flags failed" in failed['{"F":"x[i]","PARTS":0}']


@pytest.mark.parametrize(("operation", "config"), [("built", {"how": None, "factor": (2,)}), ("listed", WINNER)])
@pytest.mark.parametrize("n", [64, 40])
def test_winners_and_predictions_are_called(tuned, monkeypatch, operation, config, n):
    monkeypatch.setenv("IN_PROGRAM", "1")
    kernel = wt.load(tuned.folder / "tuned.json", spec=tuned.folder / "spec.py").kernel(operation, n=n)
    y, x = np.zeros(n, np.float32), np.arange(n, dtype=np.float32)
    kernel(y, x, n)
    assert kernel.config == config and (y == 2 * x).all()


def test_a_recipe_that_depends_on_the_geometry_is_given_only_for_its_own(tuned):
    table = wt.load(tuned.folder / "tuned.json")
    assert table.select("listed", n=40).recipe is table.select("built", n=8).recipe is None
    assert table.select("matmul", n=40).recipe["entries"] == ["matmul"]
    arguments = table.select("listed", n=8).recipe["arguments"]
    assert "-DSIZE=8" in arguments
    tuned.run("publish", "perfdb", "-o", "tuned.py", "--format", "python")
    assert runpy.run_path(tuned.folder / "tuned.py")["select"]("listed", n=8).recipe["arguments"] == arguments
    assert "-DSIZE=8" in tuned.run("lookup", "tuned.json", "listed", "n=8")[0]
    subprocess.run([os.environ.get("CC", "cc"), *arguments, "-o", "twice.so"], cwd=tuned.folder, check=True)


def test_with_the_spec_predictions_and_defaults_have_recipes_too(tuned):
    for legal, match in (None, "predicted"), (lambda name, g, solver, config: config["F"] == "x[i]", "default"):
        answer = wt.load(tuned.folder / "tuned.json", spec=tuned.folder / "spec.py", legal=legal).select("listed", n=40)
        assert answer.match == match
        assert {"-DSIZE=40", f"-DF={answer.config['F']}"} <= set(answer.recipe["arguments"])


def test_a_c_program_builds_and_calls_the_winner_from_the_header_alone(tuned, tmp_path):
    tuned.run("publish", "perfdb", "-o", tmp_path / "tuned.h", "--format", "c-header")
    for name in ("program.c", "matmul.c"):
        shutil.copy(tuned.folder / name, tmp_path)
    subprocess.run(["cc", "-Wall", "-Werror", "program.c", "-o", "program", "-ldl", "-lm"], cwd=tmp_path, check=True)
    for n in (256, 77):
        config, _, verdict = subprocess.check_output(["./program", str(n)], cwd=tmp_path, text=True).partition(": ")
        answer = wt.load(tuned.folder / "tuned.json").select("matmul", n=n)
        assert json.loads(config) == json.loads(json.dumps(answer.config))
        assert f"-O{answer.config['LEVEL']}" in answer.recipe["arguments"][6:]
        assert verdict == "0 wrong elements\n"


def test_results_are_shown_compared_and_replayed(tuned):
    assert "factor=(2,),how=none" in tuned.run("show", "perfdb")[0]
    tuned.run("diff", "tuned.json", "perfdb")
    tuned.run("report", "perfdb", "-o", "report.html")
    assert "factor=(2,)" in tuned.run("replay", "perfdb", "--operation", "built")[0]
