"""`init`, `list`, `doctor`, `bench --config`, the reasons of a dry run, and completion."""

import os
import signal
import sys
from pathlib import Path

import pexpect
import pytest

from support.projects import Project
from warptune.tasks.builtins import NAMES


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).with_scale()


@pytest.mark.parametrize("language", ["cuda", "triton"])
@pytest.mark.slow
def test_a_new_gpu_spec_compiles_and_runs_its_baseline_anywhere(project, language):
    from warptune.tasks.builder.builds import make_build
    from warptune.tasks.builder.compile import compile_once
    from warptune.tasks.core.devices import typical_gpu
    from warptune.tasks.core.values import Values
    from warptune.tasks.spec.loading import load_spec

    written = project.json("init", "kernels/mine", f"--{language}")

    assert (written["operation"], written["spec"]) == ("mine", "kernels/mine.py")
    assert {project.folder / file for file in written["files"]} == set((project.folder / "kernels").iterdir())
    assert project.json("bench", "kernels/mine.py", "--config", "default", "--device", "cpu")["status"] == "ok"
    (operation,) = load_spec(project.folder / "kernels/mine.py")
    build = make_build(operation, operation.solvers[0], typical_gpu())
    compiled = compile_once(build.compile_job(build.defines(Values({"n": 1000})), build.default))
    assert compiled.binary, compiled.log


@pytest.mark.parametrize(
    ("name", "message"),
    [("scale", "scale.c: file exists"), ("numpy", "would hide"), ("json", "would hide"), ('a"b', "cannot name")],
)
def test_init_refuses_and_leaves_the_folder_as_it_was(project, name, message):
    before = {path: path.read_bytes() for path in project.folder.iterdir()}
    assert message in project.run("init", name, status=2)[1]
    assert {path: path.read_bytes() for path in project.folder.iterdir()} == before


def test_list_gives_fields_solvers_and_spaces(project):
    assert {operation["spec"] for operation in project.json("list")} == set(NAMES)
    (scale,) = project.json("list", "spec.py")
    assert scale["fields"] == {"n": {"type": "int"}}
    assert [(one["name"], one["devices"], one["space"]) for one in scale["solvers"]] == [("loop", ["cpu"], 3)]
    assert "waste=9 of 0 | 4 | 9" in project.run("list", "spec.py")[0]


def test_a_dry_run_says_why_solvers_and_configs_are_left_out(project):
    rules = 'applies=lambda g: g.n > 100 or wt.Skip("too short"), valid=lambda g, c: c.waste or wt.Skip("no waste")'
    project.edit("spec.py", "default={", f"{rules}, default={{")
    project.edit("spec.py", "solvers=[", 'solvers=[wt.Python(name="gpu", call=print, device="cuda"), ')

    result = project.tune("--dry-run", "--device", "cpu", status=1)

    loop, gpu = result["plan"]
    assert (loop["trials"], loop["skipped"], loop["invalid"]) == (2, {"too short": 1}, {"no waste": 1 / 3})
    assert gpu["skipped"] == {"it needs a GPU": 2}
    assert [(lost["geometry"], lost["reason"]) for lost in result["unsolved"]] == [
        ({"n": 100}, "no solver applies to it (loop: too short)")
    ]


def test_one_operation_of_a_suite_can_be_chosen(project):
    plan = project.json("tune", "memory", "--operation", "reduce", "--shape", "n=8", "--dry-run")["plan"]
    assert {line["operation"] for line in plan} == {"reduce"}


def test_a_spec_without_its_suffix_is_suggested(project):
    assert "Did you mean spec.py?" in project.run("list", "spec", status=2)[1]


def test_one_trial_is_checked_and_timed_and_nothing_is_stored(project, own_binary_cache):
    trial = project.json("bench", "spec.py", "--config", "waste=4", "--shape", "n=7")
    assert (trial["geometry"], trial["config"], trial["status"]) == ({"n": 7}, {"waste": 4}, "ok")
    assert trial["time_us"] in trial["samples_us"]
    assert not (project.folder / "perfdb").exists() and not any(own_binary_cache.iterdir())

    project.write("factor.h", "#warning is three\n#define FACTOR 3.f\n")
    out, _ = project.run("bench", "spec.py", "--config", "default", status=1)
    assert "#warning is three" in out and "wrong_result" in out and "differs from the reference" in out


def test_one_trial_shows_the_whole_log(project):
    project.write("factor.h", "".join(f"#error fault number {n}\n" for n in range(200)))
    trial = project.json("bench", "spec.py", "--config", "waste=0", status=1)
    assert trial["status"] == "compile_error" and "fault number 199" in trial["log"]


def test_a_crash_is_left_to_the_debugger(project):
    project.write("factor.h", "#define FACTOR (*(volatile float*)0)\n")
    assert "loop waste=9" in project.run("bench", "spec.py", "--config", "default", status=-signal.SIGSEGV)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config", "wast=4"], "Did you mean 'waste'"),
        (["--config", "waste=5"], "Choose from: 0, 4, 9"),
        (["--config", "waste=4", "--ranks", "2"], "--ranks does not go with --config"),
        (["--config", "waste=4", "--exclude", "a"], "--exclude does not go with --config"),
        (["--shape", "n=4"], "--shape goes with --config"),
    ],
)
def test_one_trial_refuses_what_it_cannot_run(project, flags, message):
    assert message in project.run("bench", "spec.py", *flags, status=2)[1]


def states(machine):
    return {finding["check"]: finding["state"] for finding in machine["findings"]}


@pytest.mark.slow
def test_doctor_names_the_fix_for_each_fault(project):
    project.environment = {"CC": "no-such-cc", "WARPTUNE_CACHE_DIR": "spec.py/cache", "CUDA_VISIBLE_DEVICES": ""}
    (here,) = project.json("doctor", "--db", "scale.c/db", status=2)
    faults = {finding["check"]: finding["detail"] for finding in here["findings"] if finding["state"] == "fault"}
    assert faults.keys() == {"C compiler", "binary cache", "perf-db"}
    assert "set CC" in faults["C compiler"] and "--db" in faults["perf-db"]
    assert states(here).items() >= {"Ray": "ok", "NVRTC": "ok", "NVIDIA driver": "absent"}.items()


@pytest.mark.slow
def test_bash_completes_commands_flags_built_ins_and_files(project):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PS1": "ready> ", "TERM": "dumb", "HISTFILE": "/dev/null"}
    shell = pexpect.spawn("bash", ["--norc"], cwd=project.folder, env=environment, encoding="utf-8", timeout=60)
    shell.sendline('eval "$(warptune --show-completion)"')
    shell.send("warptune tun\t")
    shell.expect("tune ")
    steps = [("ge", "mm "), ("--strat", "egy "), ("exh", "austive "), ("--shapes fac", "tor.h ")]
    steps += [("--objective en", "ergy "), ("\x15warptune publish --format vl", "lm "), ("--rule tr", "ee ")]
    for typed, completed in steps:
        shell.send(f"{typed}\t")
        shell.expect_exact(completed)
    shell.close(force=True)
