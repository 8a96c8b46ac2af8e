"""wt.Command through the command line, with a real MPI."""

import shutil
import signal

import pytest

from support.mpi import needs_mpi
from support.projects import ROOT, alive, descendants, finish, wait_until
from warptune.storage.db.perfdb import PerfDb

pytestmark = needs_mpi

DRIVER_C = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char** words) {
  float x;
  if (getenv("HANG")) { fclose(fopen(getenv("HANG"), "w")); pause(); }
  if (!fread(&x, sizeof x, 1, fopen("x.bin", "rb"))) return 1;
  x *= FACTOR;
  fwrite(&x, sizeof x, 1, fopen("out.bin", "r+b"));
  double seconds = 1.0 / atoi(getenv("WARPTUNE_RANKS"));
  fprintf(fopen(getenv("WARPTUNE_SECTIONS"), "w"), "{\"name\": \"all\", \"seconds\": %g}\n", seconds);
}
"""

DRIVER_SPEC = """
import numpy as np
import warptune as wt

double = wt.Operation(
    name="double",
    fields={"id": int},
    shapes=[{"id": 1}, {"id": 2}],
    arguments=lambda g, rng: {"out": wt.Out(1, np.float32), "x": 1 + rng.random(1, np.float32)},
    reference=lambda g, a: {"out": 2 * a["x"]},
    solvers=[
        wt.Command(
            name="driver",
            sources=["driver.c"],
            build=lambda g, c: ["cc", f"-DFACTOR={c.factor}", "driver.c", "-o", "driver"],
            run=["./driver"],
            ranks=lambda g, c: c.ranks,
            params={"factor": [2, 3, "oops"], "ranks": [2, 1]},
        )
    ],
)
"""


@pytest.fixture
def stencil(project):
    shutil.copytree(ROOT / "examples/mpi_stencil", project.folder, dirs_exist_ok=True)
    return project


@pytest.fixture
def driver(project):
    project.write("driver.c", DRIVER_C)
    project.write("spec.py", DRIVER_SPEC)
    return project


def test_the_example_runs_with_2_and_4_ranks(stencil):
    out, _ = stencil.run("tune", "spec.py", "--shape", "n=50,ranks=2", "--shape", "n=50,ranks=4", "--budget", 1)

    assert [trial.status for trial in stencil.trials()] == ["ok", "ok"]
    programs = stencil.json("show", "perfdb", "--sections")
    assert [[rank["shape"] for rank in program["ranks"]] for program in programs] == [
        [[50, 25], [50, 25]],
        [[50, 12], [50, 13], [50, 12], [50, 13]],
    ]
    lines = out.splitlines()
    assert [sum(line.startswith(word) for line in lines) for word in ("global ", "compute ", "halo ")] == [2, 2, 2]
    assert "50x13" in out


def test_a_slow_rank_shows_in_its_own_line_and_in_the_global_time(stencil):
    stencil.edit("spec.py", '"rank_rows": [1, 2, 4]', '"rank_rows": [2]')
    stencil.edit("stencil.py", "import os\n", "import os, time\n")
    stencil.edit(
        "stencil.py",
        "        u, spare = spare, u\n",
        "        u, spare = spare, u; time.sleep(0.4 * (ranks.rank == 2))\n",
    )

    result = stencil.tune("--shape", "n=40,ranks=4,steps=1", "--budget", 1)

    ((program,), (entry,), (trial,)) = result["programs"], result["selected"], stencil.trials()
    ranks, total = program["ranks"], program["global"]
    assert [rank["sections"]["compute"] >= 0.4 for rank in ranks] == [False, False, True, False]
    assert total["seconds"] == max(rank["seconds"] for rank in ranks) == pytest.approx(trial.time_us / 1e6)
    assert min(total["seconds"], entry["time_us"] / 1e6) >= 0.4
    assert total["imbalance"] == pytest.approx(4 * total["seconds"] / sum(rank["seconds"] for rank in ranks) - 1)
    assert total["gpoints_per_s"] == pytest.approx(40 * 40 / total["seconds"] / 1e9)
    assert (total["gflops"], total["intensity"]) == pytest.approx((5 * total["gpoints_per_s"], 5 / 8))
    compute, halo = program["sections"]
    assert (compute["slowest_rank"], compute["share"] + halo["share"]) == (2, pytest.approx(1))
    assert compute["imbalance"] > 1

    stencil.run("merge", "perfdb", "-o", "merged")
    assert stencil.json("show", "merged", "--sections") == [program]
    rows = [row for row in PerfDb.open(stencil.folder / "merged").sections() if row.trial]
    assert sorted((row.trial, row.rank, row.name) for row in rows) == [
        (f"{trial.run}:{trial.seq}", rank, name) for rank in range(4) for name in ("compute", "halo")
    ]
    (run,) = stencil.json("show", "perfdb", "--runs")
    assert not any("halo" in rank["sections"] for rank in run["ranks"])


def test_each_distinct_build_runs_once_among_mixed_widths(driver):
    result = driver.tune("--strategy", "exhaustive")

    assert (result["measured"], result["compiled"], len(result["ranks"])) == (12, 3, 2)
    assert sorted(trial.status for trial in driver.trials()) == sorted(4 * ["ok", "wrong_result", "compile_error"])
    assert [(one["config"], one["time_us"]) for one in result["selected"]] == 2 * [({"factor": 2, "ranks": 2}, 5e5)]
    again = driver.tune("--strategy", "exhaustive")
    assert (again["measured"], again["programs"]) == (0, result["programs"])


def test_ctrl_c_ends_every_rank_of_the_program(driver):
    driver.environment = {"HANG": str(driver.folder / "hanging")}
    process = driver.start("tune", "spec.py", "--budget", 1)
    wait_until((driver.folder / "hanging").exists)
    family = descendants(process)
    assert "driver" in [member.name() for member in alive(family)]

    process.send_signal(signal.SIGINT)
    finish(process, status=130)

    wait_until(lambda: not alive(family), 10)
    assert not driver.trials()
