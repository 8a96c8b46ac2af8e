import json
import sqlite3
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.projects import ROOT

SAMPLES = (Path(__file__).with_name("samples"), ROOT.parent / "shared" / "formats")  # ours, and real ones if present
needs_kernel_tuner = pytest.mark.skipif(not find_spec("kernel_tuner"), reason="needs kernel-tuner")

CONTINUE = """
import json, numpy as np
from kernel_tuner import tune_kernel

results, _ = tune_kernel(
    "scale", 'extern "C" float scale(float* out) { return 123.f; }', 100, [np.zeros(100, np.float32)],
    {"waste": [0, 4, 9, 20], "flawed": [0, 1]}, lang="C", cache="cache.json", quiet=True,
)
print(json.dumps({f"{r['waste']},{r['flawed']}": r.get("time") for r in results}))
"""

REPLAY = """
import kernel_tuner.interface
print(len(kernel_tuner.interface.tune_cache("cache.json", quiet=True)[0]))
"""


def samples(pattern):
    return [pytest.param(path, id=path.name) for folder in SAMPLES for path in sorted(folder.glob(pattern))]


def looked_up(path):
    """What MIOpen would find in a text file, in today's forms. Irregular keys are left out."""
    found = {}
    for line in reversed(path.read_text().splitlines()):
        key, items = line.split("=", 1)
        if ".pdb" in path.name and "--" not in key:
            key = todays_key(key)
        for name, values in (item.split(":", 1) for item in reversed(items.split(";"))):
            if name.startswith("miopenConvolution"):
                solver, time, workspace = values.split(",")[:3]
                name, values = solver, f"{time},{workspace},{name}"
            found[key, name] = values
    return {(key, name): values for (key, name), values in found.items() if is_regular(key)}


def is_regular(key):
    ranks = {token.count("x") for token in key.split("-") if "x" in token}
    return "--" not in key and "x-" not in key and len(ranks) == 1


def todays_key(key):
    c, h, w, filters, k, _, _, n, pad, stride, dilation, bias, layout, dtype, tail = key.split("-")
    direction, _, groups = tail.partition("_g")
    parts = [2, c, h, w, 1, filters, 1, k, n, pad, 0, stride, 0, dilation, 0, bias, groups or 1]
    return "x".join(map(str, [*parts, layout, dtype, direction]))


def in_sqlite(path):
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as connection:
        keys = {row[0]: "x".join(map(str, row[4:] + row[1:4])) for row in connection.execute("SELECT * FROM config")}
        rows = connection.execute("SELECT config, solver, params FROM perf_db").fetchall()
    return {(keys[config], solver): params for config, solver, params in rows if is_regular(keys[config])}


@pytest.mark.parametrize("sample", samples("miopen-[fp]*/*"))
def test_miopens_records_come_back_equal(project, sample):
    project.run("merge", sample, "-o", "db")
    project.run("publish", "db", "--format", "miopen-finddb" if ".fdb" in sample.name else "miopen-perfdb", "-o", "out")
    expected = in_sqlite(sample) if sample.suffix == ".db" else looked_up(sample)
    assert expected
    assert looked_up(project.folder / "out") == expected


@pytest.mark.parametrize("sample", samples("kernel-tuner/*.json"))
def test_a_cache_comes_back_equal(project, sample):
    project.run("merge", sample, "-o", "db")
    project.run("publish", "db", "--format", "kernel-tuner", "-o", "cache.json")
    text = sample.read_text().rstrip()
    expected = json.loads(text[:-1] + "}}" if text.endswith(",") else text)
    assert json.loads((project.folder / "cache.json").read_text()) == expected


@needs_kernel_tuner
def test_kernel_tuner_continues_from_our_results(project):
    project.with_scale().edit("spec.py", '"waste": [0, 4, 9]', '"waste": [0, 4, 9], "flawed": [0, 1]')
    project.edit("scale.c", "FACTOR * x[i]", "FACTOR * x[i] + flawed")
    project.tune("--shape", "n=100")
    trials = [(json.loads(trial.config), trial) for trial in project.trials() if trial.status != "too_slow"]
    ours = {f"{c['waste']},{c['flawed']}": trial.time_us and trial.time_us / 1000 for c, trial in trials}
    assert ours["0,0"] and ours["0,1"] is None

    project.run("publish", "perfdb", "--format", "kernel-tuner", "-o", "cache.json")
    assert project.run("-c", REPLAY, command=[sys.executable])[0].split()[-1] == str(sum(map(bool, ours.values())))
    theirs = json.loads(project.run("-c", CONTINUE, command=[sys.executable])[0].splitlines()[-1])

    assert theirs == {f"{waste},{flawed}": 123 for waste in (0, 4, 9, 20) for flawed in (0, 1)} | ours
    project.run("merge", "cache.json", "-o", "back")
    assert len(project.trials("back")) == 8
