import json
import os
import re
import shlex
from importlib.metadata import version

import pytest
import typer

from support.perfdb_records import GPU, contestant, final, operation, start, trial, write_run, wrong
from warptune.cli.commands import app

HOSTILE = "[red]é\x1b[2J"
SPEC = """
import atexit, ctypes, os, subprocess
import warptune as wt

print("from Python")
os.write(1, b"from a descriptor\\n")
ctypes.CDLL(None).printf(b"from C, flushed at exit\\n")
subprocess.run(["echo", "from a child"])
atexit.register(print, "from atexit")

def operation(name, fields):
    solver = wt.Python(name="p", call=lambda g, c: None)
    return wt.Operation(name=name, fields=fields, arguments=dict, reference=dict, solvers=[solver])

operations = [operation("a", {"m": int}), operation("b", {"m": int, "n": 4}), operation("c", {"rows": int})]
"""


def write_db(path, n=64):
    default = contestant(1, 4.0, speedup=2.0, speedup_low=1.9, speedup_high=2.1)
    write_run(path, start(), trial(1, n), trial(2, n), wrong(3, n), final(contestant(2, 2.0), default, n=n, default=1))


def imported(done):
    return set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def test_help_is_light(warptune):
    done = warptune("--help", python=["-X", "importtime"])
    assert imported(done) & {"typer", "rich", "numpy", "pyarrow", "ray", "matplotlib"} == {"typer"}
    assert "...\n" not in done.stdout.partition("Commands:")[2]  # a summary that was cut


def commands(group, path="warptune"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def test_every_command_has_json_and_examples_that_parse():
    found = dict(commands(typer.main.get_command(app)))
    assert found.keys() >= {"warptune init", "warptune tune", "warptune db tag"}
    for path, command in found.items():
        examples = re.findall(f"^  {path}\\b(.*)", command.epilog, re.MULTILINE)
        assert examples, path
        for example in examples:
            params = command.make_context(path, [*shlex.split(example), "--json"]).params
            assert params.get("as_json") or params["program"][-1] == "--json"  # a program's output is its own


def test_version(warptune):
    assert warptune("--version").stdout == f"warptune {version('warptune')}\n"


@pytest.mark.slow
def test_merge_show_publish_and_look_up(warptune, tmp_path):
    write_db(tmp_path / "a", 64)
    write_db(tmp_path / "b", 128)
    report = json.loads(warptune("merge", "a", "b", "-o", "db", "--json").stdout)
    assert (report["new_trials"], report["duplicate_trials"]) == (6, 0)
    assert "trials: 0 new, 3 already there" in warptune("merge", "a", "-o", "db").stdout

    shown = json.loads(warptune("show", f"db@{report['snapshot']}", "--json").stdout)
    assert [(entry["geometry"]["n"], entry["config"]) for entry in shown] == [(64, {"tile": 2}), (128, {"tile": 2})]
    assert warptune("show", "db").stdout.splitlines() == [
        f"scale on {GPU}",
        "geometry     time  vs default         config",
        "n=64      2.00 us  2.00x (1.90-2.10)  tiled tile=2",
        "n=128     2.00 us  2.00x (1.90-2.10)  tiled tile=2",
    ]

    assert json.loads(warptune("publish", "db", "-o", "t.json", "--json").stdout)["entries"] == 2
    ask = ("lookup", "t.json", "scale", "--device", "H100")
    exact = warptune(*ask, "n=128,dtype=float32", "--json", python=["-X", "importtime"])
    assert json.loads(exact.stdout) == shown[1] | {"match": "exact"}
    assert imported(exact) & {"json", "numpy", "pyarrow", "ray"} == {"json"}
    assert re.search(
        r"match +default\nwhy .*n=7.*not tuned(?s:.*)config +tile=1", warptune(*ask, "n=7", "dtype=x").stdout
    )
    assert warptune("lookup", "db", *ask[2:], "n=128", "--json").stdout == exact.stdout
    assert "'7' is not name=value" in warptune(*ask, "7", status=2).stderr


def test_trials_say_which_are_stale(warptune, tmp_path):
    write_db(tmp_path / "db")
    odd = trial(5, build="b2", status="from_the_future", samples_us=(float("nan"),), rank=3, host="h")
    write_run(tmp_path / "db", start(operation("b2")), odd)
    text = warptune("show", "db", "--trials", "--json").stdout
    rows = {row["config"]["tile"]: row for row in json.loads(text, parse_constant=pytest.fail)}
    assert {tile: row["stale"] for tile, row in rows.items()} == {1: True, 2: True, 3: True, 5: False}
    assert (rows[3]["status"], rows[3]["time_us"], rows[3]["detail"]) == ("wrong_result", None, "out[3] is 0")
    assert (rows[5]["geometry"], rows[5]["rank"], rows[5]["host"]) == ({"n": 64, "dtype": "float32"}, 3, "h")
    assert "scale n=64  tiled tile=3; stale\n    out[3] is 0\n" in warptune("show", "db", "--trials").stdout
    some = warptune("show", "db", "--trials", "--status", "wrong_result", "--status", "crashed", "--json")
    assert json.loads(some.stdout) == [rows[3]]
    assert "Did you mean 'crashed'?" in warptune("show", "db", "--trials", "--status", "crash", status=2).stderr
    assert "goes with --trials" in warptune("show", "db", "--status", "ok", status=2).stderr
    empty = warptune("show", "db", "--json")
    assert (json.loads(empty.stdout), "no selected configs" in empty.stderr) == ([], True)


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "[red]é\\x1b[2J"), ("", "[red]\\xe9\\x1b[2J")])
@pytest.mark.slow
def test_users_text_stays_text_in_any_locale(warptune, tmp_path, encoding, shown):
    env = {"PYTHONIOENCODING": encoding, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    write_run(tmp_path / "db", start(), trial(solver=HOSTILE, detail=HOSTILE, device=HOSTILE))
    assert warptune("show", "db", "--trials", env=env).stdout.count(shown) == 3
    assert json.loads(warptune("show", "db", "--trials", "--json", env=env).stdout)[0]["detail"] == HOSTILE
    assert "[/]\\x1b[2J" in warptune("show", "[/]\x1b[2J", status=2, env=env).stderr


def test_a_damaged_file_is_a_warning_beside_the_document(warptune, tmp_path):
    write_db(tmp_path / "db")
    damaged = sorted((tmp_path / "db/trials").glob("*.parquet"))[0]
    damaged.write_bytes(damaged.read_bytes()[:100])
    done = warptune("show", "db", "--trials", "--json")
    assert 0 < len(json.loads(done.stdout)) < 3
    assert re.search(f"warning: .*{re.escape(damaged.name)}", done.stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show nowhere --json", "error: there is no perf-db at nowhere"),
        ("publish db -o x --format jsn", "Did you mean 'json'?"),
        ("lookup gone.json gemm m=1", "gone.json"),
        ("shapes gone.py x.csv", "gone.py: No such file"),
        ("tune gemm --budget many", "--budget"),
        ("tune gemm --bugdet 1", "See `warptune tune --help`."),
        ("tune memory --operation sxpy", "Did you mean 'saxpy'?"),
        ("tune kernel.cu", "is a kernel's source"),
        ("bench gemm --config default --format csv", "Choose from: table, markdown, json"),
        ("show --format csv --json", "exclude each other"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_a_message_and_status_2(warptune, arguments, message):
    done = warptune(*arguments.split(), status=2)
    assert (done.stdout, done.stderr[:7], message in done.stderr) == ("", "error: ", True)


def test_no_command_gives_the_help(warptune):
    assert warptune(status=2).stderr.startswith("Usage: warptune")


def test_report_does_not_replace_another_kind_of_file(warptune, tmp_path):
    write_db(tmp_path / "db")
    (tmp_path / "spec.py").write_text("mine")
    assert "not an HTML page" in warptune("report", "db", "-o", "spec.py", status=2).stderr
    assert (tmp_path / "spec.py").read_text() == "mine"


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_not(warptune, tmp_path, closed_pipe):
    write_run(tmp_path / "db", start(), *map(trial, range(500)))
    assert warptune("show", "db", "--trials", stdout=closed_pipe).stderr == ""
    warptune("show", "nowhere", stdout=closed_pipe, stderr=closed_pipe, status=2)
    with open("/dev/full", "w") as full:
        assert warptune("--version", stdout=full, status=2).stderr.startswith("error: cannot write to stdout: No space")


def test_ctrl_c_is_a_quiet_130(warptune, tmp_path):
    (tmp_path / "spec.py").write_text("import signal; signal.default_int_handler(signal.SIGINT, None)")
    assert warptune("shapes", "spec.py", "x.csv", status=130).stderr.strip() == ""


def test_stdout_holds_one_document_whatever_the_spec_prints(warptune, tmp_path):
    (tmp_path / "spec.py").write_text(SPEC)
    (tmp_path / "x.csv").write_text("rows\n# old\n8\n8\n")
    done = warptune("shapes", "spec.py", "x.csv", "--json")
    assert json.loads(done.stdout) == [{"geometry": {"rows": 8}, "weight": 2}]
    assert done.stderr.count("from ") == 5
    assert "note: x.csv: skipped 1 line (comment): line 2." in done.stderr


def test_shapes_asks_which_operation_when_several_fit(warptune, tmp_path):
    (tmp_path / "spec.py").write_text(SPEC)
    (tmp_path / "x.csv").write_text("m\n8\n")
    assert "fits several operations: a, b" in warptune("shapes", "spec.py", "x.csv", status=2).stderr
    assert warptune("shapes", "spec.py", "x.csv", "--operation", "b").stdout.splitlines() == [
        "m  n  weight",
        "8  4       1",
        "1 geometry of b",
    ]
    assert "Choose from: a, b, c" in warptune("shapes", "spec.py", "x.csv", "--operation", "d", status=2).stderr
