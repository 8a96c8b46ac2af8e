"""wt.Command on a real rank, with real processes and no Ray."""

import os
import resource
import subprocess
import sys
import tarfile

import numpy as np
import psutil
import pytest

import warptune as wt
from support.cpu_rank import Rank, doubling, operation
from support.mpi import needs_mpi
from support.projects import alive, wait_until
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.core.devices import cpu_device, typical_gpu
from warptune.tasks.core.errors import SpecError
from warptune.tasks.programs import mpi, processes
from warptune.tasks.runner.messages import DeviceSlot

PRELUDE = """
import array, json, os, signal, subprocess, sys, time
rank = int(os.environ["WARPTUNE_RANK"])
def double():
    with open("out.bin", "r+b") as out:
        array.array("f", (2 * v for v in array.array("f", open("x.bin", "rb").read()))).tofile(out)
def report(name="all", seconds=0.5, **more):
    print(json.dumps(dict(name=name, seconds=seconds, **more)), file=open(os.environ["WARPTUNE_SECTIONS"], "a"))
def leave_a_daemon(log):
    daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
    print(os.getpid(), daemon.pid, file=open(log, "a"))
"""


def program(*bodies, **settings):
    return wt.Command(
        name="program",
        run=lambda g, c: [sys.executable, "-S", "-c", PRELUDE + bodies[c.body]],
        params={"body": range(len(bodies))},
        **settings,
    )


def gang_of(width):
    cpus = sorted(os.sched_getaffinity(0))
    return tuple(DeviceSlot("here", cpus=(cpus[rank % len(cpus)],)) for rank in range(width))


def survivors(log):
    pids = [int(pid) for pid in log.read_text().split()]
    assert pids
    return alive(process for process in psutil.process_iter() if process.pid in pids)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ("report()", "wrong_result", "out is not all written"),
        ("os.remove('out.bin')", "wrong_result", "out.bin is missing"),
        ("double(); open('out.bin', 'ab').write(b'1')", "wrong_result", "4,001 bytes, not the 4,000"),
        ("double(); open('x.bin', 'r+b').write(bytes(4))", "wrong_result", "changed its input x"),
        ("double(); sys.exit('no luck')", "crashed", "the program exited with status 1\nno luck"),
        ("double(); os.kill(os.getpid(), signal.SIGSEGV)", "crashed", "signal 11 (Segmentation fault)"),
        ("print('x' * 10**7 + 'the end'); sys.exit(3)", "crashed", "xxthe end"),
        ("double(); report(seconds='1')", "launch_error", 'rank 0: line 1: "seconds" must be a number'),
        ("double(); report(seconds=0)", "launch_error", "add up to no time"),
    ],
)
def test_a_failure_is_a_row_and_an_earlier_output_does_not_hide_it(tmp_path, body, status, detail):
    good, bad = Rank(tmp_path, doubling(program("double(); report()", body))).run(leader_us=1)
    assert (good.status, good.samples_us) == ("ok", (500_000,))
    assert bad.status == status
    assert detail in bad.detail
    assert len(bad.detail) < 2200


def test_a_missing_program_is_a_launch_error(tmp_path):
    (outcome,) = Rank(tmp_path, doubling(wt.Command(name="p", run=["./absent; echo"]))).run()
    assert (outcome.status, outcome.detail) == (
        "launch_error",
        "cannot start ./absent; echo: No such file or directory",
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its tarfile cannot work without the filters")
def test_a_program_runs_on_a_python_without_tar_filters(tmp_path, monkeypatch):
    extract = tarfile.TarFile.extractall
    monkeypatch.delattr(tarfile, "data_filter", raising=False)
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path: extract(self, path))
    assert Rank(tmp_path, doubling(program("double()"))).statuses() == ["ok"]


def test_a_disk_that_cannot_hold_the_arguments_blames_no_config(tmp_path):
    rank, limits = Rank(tmp_path, doubling(program("double()"), size=10**6)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * 10**6, limits[1]))
    try:
        report = rank.reports()[-1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not report.outcomes and "File too large. Free some space, or point TMPDIR" in report.failure.reason


def test_without_sections_the_process_is_timed(tmp_path):
    (outcome,) = Rank(tmp_path, doubling(program("time.sleep(0.1); double()"))).run()
    assert [section.name for section in outcome.sections] == ["process"]
    assert len(outcome.samples_us) == 2
    assert outcome.time_us > 100_000


def test_the_manifest_describes_the_files_and_in_place_arguments_are_restored(tmp_path):
    body = """
assert json.load(open("arguments.json")) == {
    "a": {"dtype": "int32", "shape": [2, 3], "order": "F"}, "k": {"dtype": "int32", "shape": [], "order": "C"}}
a, (k,) = (array.array("i", open(name, "rb").read()) for name in ("a.bin", "k.bin"))
assert list(a) == [0, 3, 1, 4, 2, 5]
open("a.bin", "wb").write(array.array("i", (v + k for v in a)))
"""
    arguments = {"a": np.asfortranarray(np.arange(6, dtype=np.int32).reshape(2, 3)), "k": np.int32(7)}
    (outcome,) = Rank(tmp_path, operation(program(body), lambda rng: arguments, lambda a: {"a": a["a"] + 7})).run()
    assert (outcome.status, outcome.detail) == ("ok", "")


@pytest.mark.slow
def test_a_final_takes_few_runs_and_catches_a_remembered_answer(tmp_path):
    log, memo = tmp_path / "runs", tmp_path / "memo"
    honest = f"double(); report(); open('{log}', 'a').write('.')"
    cheat = f"""
if not os.path.exists('{memo}'):
    double(); open('{memo}', 'wb').write(open('out.bin', 'rb').read())
open('out.bin', 'wb').write(open('{memo}', 'rb').read()); report(seconds=0.49)
"""
    good, bad = Rank(tmp_path, doubling(program(honest, cheat))).run(final=True)
    assert good.status == "ok" and 4 <= len(good.samples_us) == len(log.read_text()) <= 5
    assert bad.status == "wrong_result"
    assert bad.detail.startswith("when it was run again, out differs")


def test_a_program_does_not_inherit_the_rank_that_srun_gave_to_ray(tmp_path, monkeypatch):
    inherited = ("PMI_RANK", "PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    for name in (*inherited, "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "0")

    printed = processes.run_tree(["env"], tmp_path, tmp_path, {}, 60).output

    assert [name for name in (*inherited, "SLURM_JOB_ID") if f"{name}=0" in printed.splitlines()] == ["SLURM_JOB_ID"]


@needs_mpi
def test_each_rank_gets_its_own_device_and_the_slowest_gives_the_time(tmp_path):
    body = """
double(); report("a", 1 + rank, shape=sorted(os.sched_getaffinity(0))); report("a", 1)
report("gpu " + os.environ["CUDA_VISIBLE_DEVICES"], 0)
"""
    gang = tuple(place._replace(gpu=f"GPU-{rank}") for rank, place in enumerate(gang_of(4)))
    leader = Rank(tmp_path, doubling(program(body, ranks=3)))
    leader.backend.device = typical_gpu()
    (outcome,) = leader.run(gang=gang)
    assert outcome.time_us == 4e6
    assert [(one.rank, one.name, one.seconds, one.shape) for one in outcome.sections] == [
        row for rank in range(3) for row in ((rank, "a", 2 + rank, gang[rank].cpus), (rank, f"gpu GPU-{rank}", 0, ()))
    ]


@needs_mpi
@pytest.mark.parametrize("launcher", [None, lambda hosts: ["env", *mpi.default_launcher(hosts)]], ids=["own", "given"])
@pytest.mark.slow
def test_a_rank_that_fails_or_stays_silent_is_named(tmp_path, launcher):
    bodies = ("os.abort() if rank == 1 else time.sleep(300)", "double(); rank or report()")
    crashed, silent = Rank(tmp_path, doubling(program(*bodies, ranks=2, launcher=launcher))).run(gang=gang_of(2))
    assert (crashed.status, crashed.detail.splitlines()[0]) == ("crashed", "rank 1 was killed by signal 6 (Aborted)")
    assert silent.status == "launch_error"
    assert "rank 1 reported no section" in silent.detail


@needs_mpi
def test_any_text_may_be_printed_and_the_failing_ranks_own_is_kept(tmp_path):
    chatter = "[(os.write(2, f'rank {rank}: 3 \xb5s'.encode()), time.sleep(0.02)) for _ in range(3)]; double()"
    good, bad = Rank(tmp_path, doubling(program(chatter, f"{chatter}; sys.exit(rank)", ranks=2))).run(gang=gang_of(2))
    assert good.status == "ok"
    assert bad.detail == "rank 1 exited with status 1\n" + 3 * "rank 1: 3 \xb5s"


@needs_mpi
def test_an_mpi_abort_is_a_crash_with_its_message(tmp_path):
    body = "from mpi4py.MPI import COMM_WORLD as world; world.Abort(7) if world.rank else world.Barrier()"
    solver = wt.Command(name="p", run=[sys.executable, "-c", body], ranks=2)
    (outcome,) = Rank(tmp_path, doubling(solver)).run(gang=gang_of(2))
    assert outcome.status == "crashed"
    assert "MPI_Abort" in outcome.detail


@needs_mpi
@pytest.mark.slow
def test_a_hang_ends_the_whole_tree(tmp_path):
    body = f"leave_a_daemon('{tmp_path}/pids'); time.sleep(300 * rank)"
    (outcome,) = Rank(tmp_path, doubling(program(body, ranks=2)), timeout_s=2).run(gang=gang_of(2))
    assert outcome.status == "timeout"
    assert "ranks still running: 1" in outcome.detail
    assert not survivors(tmp_path / "pids")


def test_the_tree_ends_with_the_process_that_asked_for_it(tmp_path):
    log = tmp_path / "pids"
    words = [sys.executable, "-c", f"{PRELUDE}leave_a_daemon('{log}'); time.sleep(300)"]
    script = f"run_tree({words!r}, Path.cwd(), Path.cwd(), dict(WARPTUNE_RANK='0'), None)"
    imports = "from pathlib import Path; from warptune.tasks.programs.processes import run_tree"
    with subprocess.Popen([sys.executable, "-c", f"{imports}; {script}"], cwd=tmp_path) as rank:
        wait_until(lambda: log.exists() and log.read_text())
        for process in (*psutil.Process(rank.pid).children(), rank):  # as Ray ends a worker
            process.kill()
    wait_until(lambda: not survivors(log), 10)


@needs_mpi
def test_a_gang_across_hosts_needs_a_shared_folder_and_tells_the_launcher(tmp_path, monkeypatch):
    told = []
    solver = program(
        f"assert os.getcwd().startswith('{tmp_path}/shared/'); double(); report()",
        ranks=2,
        launcher=lambda hosts: told.append(hosts) or mpi.default_launcher(["here"] * len(hosts)),
    )
    monkeypatch.setenv("UCX_TLS", "^tcp")
    rank, gang = Rank(tmp_path, doubling(solver)), (DeviceSlot("a"), DeviceSlot("b"))
    assert "Set WARPTUNE_SHARED_DIR" in rank.reports(gang=gang)[-1].failure.reason
    (tmp_path / "shared").mkdir()
    monkeypatch.setenv("WARPTUNE_SHARED_DIR", str(tmp_path / "shared"))
    assert [section.host for section in rank.run(gang=gang)[0].sections] == told[-1] == ["a", "b"]
    assert not list((tmp_path / "shared").iterdir())
    assert mpi.default_launcher(["a", "a", "b"])[1:] == ["-n", "3", "-host", "a,a,b"]


def built(folder, **settings):
    solver = wt.Command(**{"name": "p", "run": ["./p"]} | settings)
    solver.folder = folder
    return make_build(doubling(solver), solver, cpu_device())


def test_sources_and_commands_enter_the_build_and_params_do_not(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.c").write_text("1")
    first = built(tmp_path, sources=["src"]).id
    (tmp_path / "src/.a.c.swp").write_text("1")
    assert built(tmp_path, sources=["src"], params={"x": [1]}).id == first
    changed = [
        built(tmp_path, sources=["src"], **one).id for one in ({"run": ["./q"]}, {"build": ["make"]}, {"ranks": 2})
    ]
    (tmp_path / "src/a.c").write_text("2")
    changed.append(built(tmp_path, sources=["src"]).id)
    (tmp_path / "src/a.c").rename(tmp_path / "src/b.c")
    assert len({first, *changed, built(tmp_path, sources=["src"]).id}) == 6


def test_a_failed_build_gives_its_log_and_is_not_cached(tmp_path):
    (tmp_path / "make.sh").write_text('#!/bin/sh\necho "error: $1" >&2; exit 4')
    job = built(tmp_path, sources=["make.sh"], build=["./make.sh", "$HOME; x"]).compile_job((), 0)
    compiled = LocalBuilder(tmp_path).compile(job)
    assert (compiled.binary, compiled.repeatable) == (None, False)
    assert compiled.log == "error: $HOME; x\nthe build exited with status 4"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run": "./p --fast"}, "run must be a list of arguments"),
        ({"build": ["make", None]}, "build: None is not"),
        ({"ranks": 0}, "ranks must be a whole number"),
        ({"device": "gpu"}, "device must be"),
        ({"launcher": print}, "Say how many"),
        ({"sources": ["absent.c"]}, "must be a file or a folder inside"),
        ({"sources": ["."]}, "must be a file or a folder inside"),
    ],
)
def test_a_wrong_command_is_refused(tmp_path, settings, message):
    with pytest.raises(SpecError, match=message):
        built(tmp_path, **settings)
