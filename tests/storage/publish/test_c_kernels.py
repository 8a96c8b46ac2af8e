"""The header alone is enough to compile each config's kernel and call the selected one."""

import re
import subprocess
import warnings

import pytest

import warptune as wt
from support.perfdb_records import CPU
from support.tuned import publish, tuned
from warptune.tasks.core.fields import Field

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
CONFIGS = [
    ("c", {"point": 1, "TILE": (2, 3), "CODE": 'sizeof "BAR"', "EXTRA": None}),
    ("c", {"point": 10, "TILE": (20, 30), "CODE": "'\\'' - 39", "EXTRA": 1000}),
    *(("numpy", {"text": text}) for text in ("fine", "it's", 'R"(a"', "a\n#endif", "/*", "\\", "??/")),
]
KERNEL = """
#ifndef EXTRA
#define EXTRA 0
#endif
#ifdef __cplusplus
extern "C"
#endif
int f(void) { const int tile[] = {TILE}; return point + tile[0] + TILE_1 + (int)(CODE) + EXTRA; }
"""
MAIN = r"""
#include <stdio.h>
#include "tuned.h"
typedef int F(void);
WT_KERNELS_op_c(F, f)
WT_KERNELS_op_loser(F, lost)
int main(void) {
  for (wt_op_geometry g = {0}; g.g_n < 3; g.g_n++) {
    const wt_op_config *config = wt_op_select(NULL, &g, NULL, NULL).config;
    printf("%d ", f_of(config) ? f_of(config)() : lost_of(config) ? -2 : -1);
  }
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def time_us(g, solver, config):
        return 1.0 if (solver, config) == CONFIGS[g["n"]] else 2.0

    folder, geometries = tmp_path_factory.mktemp("kernels"), [{"n": n} for n in range(len(CONFIGS))]
    builds = dict.fromkeys(["c", "numpy", "loser"], "b1")
    publish(
        folder,
        tuned({"n": Field(int)}, geometries, CONFIGS, time_us, device=CPU, builds=builds),
        *(tuned({}, [{}], [(solver, {})], lambda *_: 1.0, name=name) for name, solver in [("a", "b_c"), ("a_b", "c")]),
    )
    wt.publish(folder / "db", folder / "tuned.h", format="c-header")
    (folder / "f.c").write_text(KERNEL)
    (folder / "main.c").write_text(MAIN)
    return folder


def numbers(folder, name):
    return re.search(rf"^#define WT_NUMBERS_{name}\b(.*)", (folder / "tuned.h").read_text(), re.M)[1].split()


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]])
def test_each_geometry_calls_the_kernel_with_its_winners_macros(folder, language):
    compiler, objects = ["cc", *STRICT, *language], []
    for n in numbers(folder, "op_c"):
        objects.append(f"f_{n}.o")
        own = ["-include", "tuned.h", f"-DWT_CONFIG_op={n}", f"-Df=f_{n}", "-c", "f.c", "-o", objects[-1]]
        subprocess.run([*compiler, *own], cwd=folder, check=True)
    subprocess.run([*compiler, "main.c", "-xnone", *objects], cwd=folder, check=True)

    assert subprocess.check_output([folder / "a.out"], text=True) == "10 1060 -1 "


def test_a_number_that_has_no_macros_is_refused(folder):
    done = subprocess.run(["cc", "-E", "-DWT_CONFIG_op=99", "tuned.h"], cwd=folder, capture_output=True, text=True)

    assert done.returncode and "WT_CONFIG_op must be one of" in done.stderr
    assert len(numbers(folder, "op_numpy")) == 1


def test_solvers_whose_names_would_coincide_are_told_apart(folder):
    assert numbers(folder, "a_b_c") == numbers(folder, "a_b_c_2") == ["0"]


def test_json_under_a_headers_name_gets_a_warning(folder, tmp_path):
    with pytest.warns(UserWarning, match="gets JSON.*--format c-header"):
        wt.publish(folder / "db", tmp_path / "tuned.h")
    with warnings.catch_warnings(action="error"):
        wt.publish(folder / "db", tmp_path / "tuned.h", format="c-header", force=True)
