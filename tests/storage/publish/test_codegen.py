"""The header, as C and as C++, the Python file and `select` must give the same answers."""

import json
import random
import runpy
import subprocess
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from support.perfdb_records import CPU, GPU
from support.tuned import publish, tuned
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.rules import METHODS
from warptune.storage.publish.codegen import prepare_code
from warptune.storage.publish.codegen.model import identifiers
from warptune.tasks.core.errors import OptionError, StorageError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import as_key

NAME, TWIN = "op */ é", "op /* ü"  # one name, once sanitised
TEXTS = ['a"b\\', "*/ ??/ '''", "é\n%s", "", "never tuned"]
ODD_GPU = 'GPU "*/" (sm_1, 2 SMs)'
DEVICES = [GPU, ODD_GPU, "Other (sm_2, 1 SMs)", CPU]
FIELDS = {"int": Field(int), "class": Field(int, 3), "größe": Field(float), "gr_e": Field(str), "errno": Field(bool)}
CONFIGS = [
    (solver, {"default": number, "NULL": text, "é": number / 3, "è": [1, "x", 2**70][number % 3], "on": number > 4})
    for solver in ("return", 'say "*/"\\')
    for number, text in enumerate(TEXTS * 2)
] + [("bare", {})]
GEOMETRIES_EACH = 10_000 // len(METHODS)

DRIVER = r"""
#include <errno.h>
#include <stdio.h>
#include "tuned.h"
#include "tuned.h"
static const char *texts[] = {TEXTS}, *devices[] = {DEVICES};
static int legal(const wt_op_geometry *g, const wt_op_config *config, void *user) {
  (void)g;
  return config->p_default % 3 != *(int *)user;
}
int main(void) {
  static const char *matches[] = {"exact", "predicted", "default"};
  long long first, second;
  int device, refused, text, flag;
  double real;
  while (scanf("%d %d %lld %lld %la %d %d", &device, &refused, &first, &second, &real, &text, &flag) == 7) {
    wt_op_geometry g = {first, second, real, texts[text], 7 * flag};
    wt_op_answer answer = wt_op_select(devices[device], &g, refused < 4 ? legal : NULL, &refused);
    printf("%s\t%s\t%s\n", matches[answer.match], answer.config->solver, answer.config->json);
  }
  wt_op_2_geometry nothing = {0};
  printf("%s\n", wt_op_2_select(NULL, &nothing, NULL, NULL).config->p_NULL);
  return 0;
}
"""


def c_strings(texts):
    return ", ".join('"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"' for text in texts)


def random_geometry(rng, texts=TEXTS):
    def whole():
        edge = rng.choice([0, -1, 2**63 - 1, 1 - 2**63, 2**53 + 1, 2 ** rng.randrange(62) - 1])
        return rng.choice([edge, *(rng.choice([1, 8, 64]) * int(2 ** rng.uniform(0, 12)) for _ in range(4))])

    real = rng.choice([0.0, 5e-324, -1e300, 1e300, 0.1, 2.0**-24, *(rng.lognormvariate(0, 3) for _ in range(9))])
    return dict(zip(FIELDS, (whole(), whole(), real, rng.choice(texts), rng.random() < 0.5), strict=True))


def time_us(g, solver, config):
    if solver == "return" and (g["int"] > 500 or g["größe"] < 0.1):
        return None  # it does not apply
    side = [g["int"] * g["class"] > 10**5, g["int"] % 8 == 0, g["größe"] < 1]
    return 1.0 + zlib.crc32(repr((side, solver, config)).encode()) % 100 + zlib.crc32(repr((g, config)).encode()) % 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("generated"), random.Random(0)
    geometries = [random_geometry(rng, TEXTS[:3]) for _ in range(100)]
    publish(
        folder,
        tuned(FIELDS, geometries, CONFIGS, time_us, name=NAME, conditional=("return",)),
        tuned(FIELDS, geometries[:20], CONFIGS[::-1], time_us, name=NAME, device=ODD_GPU),
        tuned({}, [{}], CONFIGS[1:2], lambda *_: 1.0, name=TWIN),
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("rule", METHODS)
@pytest.mark.filterwarnings("ignore:.*has no device", "ignore:.*without the spec")  # both on purpose
def test_all_agree_on_random_geometries(folder, rule):
    entries = json.loads(publish(folder, rule=rule).data)["entries"]
    for format, name in (("c-header", "tuned.h"), ("python", "tuned.py")):
        prepare_code(PerfDb.open(folder / "db"), folder / name, format, rule=rule).write()
    rng = random.Random(rule)
    known = [entry["geometry"] for entry in entries if entry["operation"] == NAME]
    cases = [
        (rng.choice([0, 0, 0, 0, 1, 1, 2, 3]), rng.randrange(5), geometry)
        for geometry in [*known, *(random_geometry(rng) for _ in range(GEOMETRIES_EACH))]
    ]
    checks = [lambda *args, refused=refused: args[-1].get("default", 0) % 3 != refused for refused in range(4)] + [None]
    tables = [[wt.load(folder / "tuned.json", device=one, legal=legal) for legal in checks] for one in DEVICES]
    expected = [tables[device][refused].select(NAME, **geometry)[:3] for device, refused, geometry in cases]
    assert {match for *_, match in expected} == {"exact", "predicted", "default"}

    select = runpy.run_path(folder / "tuned.py")["select"]
    assert [select(NAME, DEVICES[device], checks[refused], **g) for device, refused, g in cases] == expected
    assert select(TWIN) == (*CONFIGS[1], "exact")

    (folder / "main.c").write_text(DRIVER.replace("TEXTS", c_strings(TEXTS)).replace("DEVICES", c_strings(DEVICES)))
    questions = "".join(
        f"{device} {refused} {g['int']} {g['class']} {g['größe'].hex()} {TEXTS.index(g['gr_e'])} {g['errno']:d}\n"
        for device, refused, g in cases
    )
    lines = [*(f"{match}\t{solver}\t{as_key(config)}" for solver, config, match in expected), TEXTS[1]]
    for compiler in (
        ["cc", "-std=c99", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"],
        ["c++", "-xc++", "-std=c++11", "-O2", "-ffast-math"],
    ):
        # Fast maths at link time would turn a denormal that is read into zero.
        subprocess.run([*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", "-c", "main.c"], cwd=folder, check=True)
        subprocess.run([compiler[0], "main.o", "-o", "main"], cwd=folder, check=True)
        assert subprocess.check_output([folder / "main"], input=questions, text=True).splitlines() == lines


def test_an_unlisted_gpu_gets_the_default_of_its_own_family(tmp_path):
    solvers = {GPU: "nvidia", "gfx90a68 (gfx90a, 104 CUs)": "amd"}
    publish(tmp_path, *(tuned({}, [{}], [(one, {})], lambda *_: 1.0, device=gpu) for gpu, one in solvers.items()))
    for format, name in (("c-header", "tuned.h"), ("python", "tuned.py")):
        prepare_code(PerfDb.open(tmp_path / "db"), tmp_path / name, format).write()
    main = (
        "int main(int n, char **words) { return *wt_op_select(words[1], &(wt_op_geometry){0}, 0, 0).config->solver; }"
    )
    subprocess.run(["cc", "-include", "tuned.h", "-xc", "-"], input=main, text=True, cwd=tmp_path, check=True)

    for device, solver in [("gfx942130 (gfx942, 304 CUs)", "amd"), ("Other (sm_80, 1 SMs)", "nvidia")]:
        assert runpy.run_path(tmp_path / "tuned.py")["select"]("op", device)[0] == solver
        assert subprocess.run([tmp_path / "a.out", device]).returncode == ord(solver[0])


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.text("a_2é ", max_size=4)))
def test_identifiers_are_distinct_and_plain(names):
    words = list(identifiers(sorted(names)).values())

    assert len(set(words)) == len(names)
    assert all(word.isascii() and f"p_{word}".isidentifier() and "__" not in f"p_{word}_x" for word in words)


@pytest.mark.slow
def test_code_replaces_only_its_own_files_and_can_hold_a_part(folder, tmp_path):
    db, path = PerfDb.open(folder / "db"), tmp_path / "mine.py"
    path.write_text("my code")

    with pytest.raises(StorageError, match="--force"):
        prepare_code(db, path, "python")
    with pytest.raises(OptionError, match="--device: there is no 'A100'"):
        prepare_code(db, path, "python", force=True, device="A100")
    prepare_code(db, path, "python", force=True, operation=NAME, device="sm_1").write()
    assert {name: list(one["defaults"]) for name, one in runpy.run_path(path)["OPERATIONS"].items()} == {
        NAME: [ODD_GPU]
    }
