"""From tuning, through a program's misses, back to tuning."""

import json
import subprocess

import warptune as wt
from support.projects import COMMAND, SCALE_C, SCALE_SPEC


def test_production_tells_the_tuner_what_to_tune_next(tmp_path):
    def run(*arguments):
        done = subprocess.run([*COMMAND, *arguments, "--json"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    for name, text in {"scale.py": SCALE_SPEC, "scale.c": SCALE_C, "factor.h": "#define FACTOR 2\n"}.items():
        (tmp_path / name).write_text(text)
    run("tune", "scale.py", "--ranks", "1")
    assert run("publish", "perfdb", "-o", "tuned.json")["heuristics"][0]["held_out"] == 2
    assert run("publish", "perfdb", "-o", "tuned.h", "--format", "c-header", "--max-configs", "1")["limits"]

    table = wt.load(tmp_path / "tuned.json", spec=tmp_path / "scale.py", misses=tmp_path / "misses.jsonl")
    answers = [table.select("scale", n=n) for n in (100, 300, 300)]
    table.flush()
    assert [(one.config["waste"], one.match) for one in answers] == [(0, "exact"), (0, "predicted"), (0, "predicted")]
    assert run("shapes", "scale.py", "misses.jsonl") == [{"geometry": {"n": 300}, "weight": 2}]
    assert run("lookup", "tuned.json", "scale", "n=300")["match"] == "predicted"

    (tmp_path / "factor.h").write_text("#define FACTOR 2.0f\n")
    stale = run("lookup", "tuned.json", "scale", "n=100", "--spec", "scale.py")
    assert (stale["match"], stale["config"], "stale" in stale["why"]) == ("default", {"waste": 9}, True)
