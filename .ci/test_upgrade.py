"""Release 1 tunes, on today's dependencies, and today's code goes on from its perf-dbs."""

import json
import statistics
import subprocess
import sys

import pytest

from support.projects import ROOT, Project
from support.recorded_spaces import bowl_rows, write_space
from warptune.storage.db.perfdb import PerfDb

RELEASE_1 = "949941672b0adbbd913e8e0a3139e01f648c1777"
JOBS = {  # the examples are those of release 1, as its users have them
    "gemm": "gemm --shape m=24,n=20,k=16 --budget 12",  # enough that some are too slow for release 1's final
    "conv": "conv --shape n=1,c=4,h=6,w=6,k=4,filter_h=3,filter_w=3 --budget 3",
    "stencil": "stencil --shape nx=9,ny=8,nz=7,order=4 --budget 3",
    "memory": "memory --shape n=1000 --budget 2",
    "transpose": "{examples}/transpose/transpose.py --budget 3",
    "traps": "{examples}/traps/traps.py",
    "from_kernel_tuner": "{examples}/from_kernel_tuner/spec.py --budget 3",
    "mpi_stencil": "{examples}/mpi_stencil/spec.py --shape n=50,ranks=2 --budget 1",
    "devito": "{examples}/devito/spec.py --shape nx=17,ny=19,nz=13 --budget 3 --cores 1",
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with release 1's tree, and its package as `warptune`."""
    folder = tmp_path_factory.mktemp("release-1")
    subprocess.run(
        ["tar", "-x"], input=subprocess.check_output(["git", "archive", RELEASE_1], cwd=ROOT), cwd=folder, check=True
    )
    package = folder / "site/warptune"
    package.parent.mkdir()
    (folder / "api").rename(package)
    for name in ("cli", "orchestrator", "storage", "tasks"):
        (folder / name).rename(package / name)
    subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
    return folder


@pytest.fixture
def old(release, tmp_path):
    project = Project(tmp_path)
    project.environment = {"PYTHONPATH": str(release / "site"), "WARPTUNE_CACHE_DIR": str(tmp_path / "cache")}
    imported, _ = project.run("-c", "import warptune; print(warptune.__file__)", command=[sys.executable])
    assert imported.startswith(str(release))
    return project


@pytest.fixture
def new(tmp_path):
    project = Project(tmp_path)
    project.environment = {"WARPTUNE_CACHE_DIR": str(tmp_path / "cache")}
    return project


def published(project, name):
    project.run("publish", "perfdb", "-o", name)
    return json.loads((project.folder / name).read_text())["entries"]


def assert_same(newer, older):
    """Lists of JSON objects. The newer may have more keys."""
    assert older
    assert [{key: one.get(key) for key in other} for one, other in zip(newer, older, strict=True)] == older


@pytest.mark.parametrize("job", JOBS)
def test_nothing_is_measured_again_and_the_same_is_published(old, new, release, job):
    arguments = [word.format(examples=release / "examples") for word in JOBS[job].split()] + ["--device", "cpu"]
    before, entries = old.json("tune", *arguments), published(old, "old.json")

    after = new.json("tune", *arguments)

    assert (after["measured"], after["compiled"], after["ranks"]) == (0, 0, [])
    assert after["reused"] == before["measured"] + before["reused"] > 0
    assert_same(after["selected"], before["selected"])
    assert_same(published(new, "new.json"), entries)


def test_bench_measures_release_1s_winners_again(old, new):
    before = old.with_scale().tune()
    trials, finals = len(new.trials()), len(list(PerfDb.open(new.folder / "perfdb").finals()))

    report = new.json("bench", "spec.py", "--against", before["snapshot"], "--fail-slower", 10_000)

    assert sum(report["counts"].values()) == 2
    shown = new.json("show", "perfdb")
    assert [(entry["config"], entry["confirmed"]) for entry in shown] == [({"waste": 0}, True)] * 2
    assert len(list(PerfDb.open(new.folder / "perfdb").finals())) == finals + 2
    assert len(new.trials()) == trials


@pytest.fixture
def replay(tmp_path):
    space = write_space(tmp_path / "space.parquet", bowl_rows(sizes=(3, 7, 11), fails=lambda c: c["y"] == 2))
    return ["replay", space, "--budget", 25]


def test_a_seeded_random_replay_gives_the_same_result(old, new, replay):
    before, after = (project.json(*replay, "--seed", 1, "--strategy", "random") for project in (old, new))

    assert after["measured"] == before["measured"]
    assert_same(after["selected"], before["selected"])


def test_the_model_spends_the_same_budget_as_well(old, new, replay):
    """Its picks are not release 1's. These optima are no powers of two, so the prior must yield to the results."""
    before, after = ([project.json(*replay, "--seed", seed) for seed in (1, 2, 3)] for project in (old, new))

    def slowdown(runs):
        return statistics.fmean(entry["time_us"] / entry["geometry"]["n"] for run in runs for entry in run["selected"])

    assert [run["measured"] for run in after] == [run["measured"] for run in before]
    assert slowdown(after) <= slowdown(before)
