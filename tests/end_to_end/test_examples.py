"""The whole job, on the specs that ship."""

import json
import os

import pexpect
import pyte

from support.projects import COMMAND, ROOT


def test_traps_gives_the_statuses_of_its_docstring_and_selects_mode_1(project):
    result = project.json("tune", ROOT / "examples/traps/traps.py")

    trials = project.json("show", "perfdb", "--trials")
    statuses = {trial["config"]["mode"]: trial["status"] for trial in trials}
    assert len(trials) == result["measured"] == 11
    assert statuses.pop(4) in ("timeout", "too_slow")
    assert statuses == {0: "ok", 1: "ok", 3: "crashed", 5: "crashed", 6: "compile_error"} | dict.fromkeys(
        (2, 7, 8, 9, 10), "wrong_result"
    )
    assert all(trial["detail"] for trial in trials if trial["status"] != "ok")
    assert [entry["config"] for entry in result["selected"]] == [{"mode": 1}]
    assert sum(group["count"] for group in result["failures"]) == 9
    assert project.json("tune", ROOT / "examples/traps/traps.py")["measured"] == 0


def test_transpose_is_tuned_merged_published_and_looked_up(project):
    spec, shapes = ROOT / "examples/transpose/transpose.py", ROOT / "examples/transpose/shapes.csv"
    first = project.json("tune", spec, "--device", "cpu", "--db", "a")
    second = project.json("tune", spec, "--device", "cpu", "--db", "b", "--shapes", shapes)
    project.run("merge", "a", "b", "-o", "all")
    project.run("publish", "all", "-o", "tuned.json")

    assert (first["measured"] + first["reused"], first["compiled"]) == (20, 9)
    assert (second["measured"] + second["reused"], second["compiled"], second["cached"]) == (30, 0, 9)
    assert len(json.loads((project.folder / "tuned.json").read_text())["entries"]) == 5
    for entry in first["selected"] + second["selected"]:
        answer = project.json("lookup", "tuned.json", "transpose", *(f"{k}={v}" for k, v in entry["geometry"].items()))
        assert answer["match"] == "exact"
        assert (answer["solver"], answer["config"]) == (entry["solver"], entry["config"])
    assert first["ranks"][0]["gbytes_per_s"] > first["global"]["gbytes_per_s"] > 0


def test_gemm_draws_its_dashboard_in_a_terminal(project):
    arguments = ["tune", "gemm", "--device", "cpu", "--shape", "m=35,n=70,k=64,a_t=1", "--budget", "8"]
    screen = pyte.Screen(80, 24)
    stream, frames = pyte.Stream(screen), []
    environment = os.environ | {"TERM": "xterm", "CI": ""}
    child = pexpect.spawn(COMMAND[0], [*COMMAND[1:], *arguments], cwd=project.folder, env=environment, encoding="utf-8")
    while child.expect([r"(?s).+", pexpect.EOF], timeout=120) == 0:
        stream.feed(child.after)
        frames.append("\n".join(screen.display))
    child.close()

    assert child.exitstatus == 0
    assert any("tuning" in frame and "m=35,n=70,k=64,a_t=true" in frame and "/8" in frame for frame in frames)
    assert "GFLOP/s" in frames[-1]
    assert "8 measured" in frames[-1]


def test_a_script_tunes_twice_in_one_process_and_prints_nothing(project):
    project.with_scale().write(
        "script.py",
        (project.folder / "spec.py").read_text()
        + """
import os, ray  # imported first, as by a program that uses it too
before = dict(os.environ)
first = wt.tune(scale, shapes=[{"n": 10}], db="db")
second = wt.tune(scale, shapes=["n=10", "n=20"], db="db")
assert [entry.config for entry in second.selected] == [{"waste": 0}] * 2
assert not ray.is_initialized() and not {name for name in os.environ.keys() - before if "AUTH" in name}
print(first.measured, second.measured, second.reused)
""",
    )

    assert project.run("script.py", command=COMMAND[:1]) == ("3 3 3\n", "")
