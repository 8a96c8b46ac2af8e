"""Values that are None or tuples come back unchanged from every kind of published file."""

import runpy
import subprocess

import pytest

import warptune as wt
from support.perfdb_records import GPU
from support.tuned import publish, tuned
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.publish.codegen import prepare_code
from warptune.tasks.core.fields import Field

CONFIGS = [
    {"tile": (8, 4), "limit": None, "odd": (1, ("a", None))},
    {"tile": (16, 2), "limit": 0, "odd": 3},
    {"limit": 64},
]
MAIN = r"""
#include <stdio.h>
#include "tuned.h"
int main(void) {
  for (int n = 1; n <= 3; n++) {
    wt_op_geometry g = {n * 100};
    const wt_op_config *c = wt_op_select(NULL, &g, NULL, NULL).config;
    printf("%d %d %d %d %s\n", (int)c->p_tile[0], (int)c->p_tile[1], c->has_limit, (int)c->p_limit,
           c->p_odd ? c->p_odd : "-");
  }
}
"""


@pytest.fixture
def folder(tmp_path):
    def time_us(g, solver, config):
        return 1.0 if config == CONFIGS[g["n"] // 100 - 1] else 2.0

    geometries = [{"n": n} for n in (100, 200, 300)]
    publish(tmp_path, tuned({"n": Field(int)}, geometries, [("s", config) for config in CONFIGS], time_us))
    return tmp_path


def test_entries_predictions_and_defaults_keep_their_values(folder):
    prepare_code(PerfDb.open(folder / "db"), folder / "tuned.py", format="python").write()
    table, select = wt.load(folder / "tuned.json", device=GPU), runpy.run_path(folder / "tuned.py")["select"]
    assert [table.select("op", n=n).config for n in (100, 200, 300)] == CONFIGS
    assert table.select("op", n=90).match == "predicted"
    for n in (90, 100, 200, 300, 310):
        assert table.select("op", n=n).config == select("op", n=n).config in CONFIGS
    assert wt.load(folder / "tuned.json", device="cpu").select("op", n=1).config == CONFIGS[0]


def test_a_c_program_reads_tuples_as_arrays_and_tells_none_from_zero(folder):
    prepare_code(PerfDb.open(folder / "db"), folder / "tuned.h", format="c-header").write()
    (folder / "main.c").write_text(MAIN)
    subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "main.c", "-lm"], cwd=folder, check=True)
    printed = subprocess.check_output(folder / "a.out", text=True)
    assert printed.splitlines() == ["8 4 0 0 (1,(a,none))", "16 2 1 0 3", "0 0 1 64 -"]
