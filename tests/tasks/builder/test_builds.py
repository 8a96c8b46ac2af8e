import subprocess

import numpy as np
import pytest

import warptune as wt
from warptune.tasks.builder import sources
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import SetupError, SpecError
from warptune.tasks.platforms.cpu import c
from warptune.tasks.spec.loading import load_spec

FILES = {
    "spec.py": """import numpy as np, warptune as wt
PARAMS = {"TILE": [1, 2]}
SHAPES = [{"n": 1}]
op = wt.Operation(
    name="op", fields={"n": int}, shapes=SHAPES, rtol=None,
    arguments=lambda g, rng: {"y": wt.Out(g.n, np.int32)}, reference=lambda g, a: {"y": a["y"] + 7},
    solvers=[wt.C(name="c", source="src/k.c", entry="k", params=PARAMS, flags=["-I", "include", "-O2"],
                  valid=lambda g, c: True, defines=lambda g: {"HAS_" + name: 1 for name in PARAMS})],
)""",
    "src/k.c": """#include "../common/a.h"
#if TILE == 2
  #  include "only2.h"
#endif
#include <lib/c.h>
#define CHOSEN "chosen.h"
#include CHOSEN
void k(int* y) { *y = A + B + C + D + TILE; } // sums
""",
    "common/a.h": '#pragma once\n#include "b.h"\n#define A 1\n',
    "common/b.h": '#pragma once\n#include "a.h"\n#define B 1\n',
    "src/only2.h": "#define E 1\n",
    "src/chosen.h": "#define D 1\n",
    "src/unused.h": "#define F 1\n",
    "include/lib/c.h": "#define C 1\n",
}


@pytest.fixture
def project(tmp_path_factory):
    """Writes the files to a new folder, with one edit, and loads them."""

    def write(old="", new="", encode=str.encode, folder=None):
        folder = folder or tmp_path_factory.mktemp("project")
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((str.encode if name == "spec.py" else encode)(text.replace(old, new)))
        (op,) = load_spec(folder / "spec.py")
        return make_build(op, op.solvers[0], cpu_device())

    return write


def compiled(build, config=1):
    return LocalBuilder(build.solver.folder / "elsewhere").compile(build.compile_job((), config))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((f"#define {name} 1", f"#define {name} 2") for name in "ABCDE"),
        ("+ TILE", "- TILE"),
        ('"-O2"', '"-O1"'),
        ('entry="k"', 'entry="other"'),
        ('"HAS_"', '"WITH_"'),
        ("+ 7", "+ 8"),
        ("np.int32", "np.uint32"),
        ("rtol=None", "rtol=0.1"),
        ("rtol=None", "check_arguments=[lambda g, rng: {}]"),
        ("rtol=None", "allow_non_finite=True"),
    ],
)
def test_what_decides_results_makes_trials_stale(project, old, new):
    assert project(old, new).id != project().id


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[1, 2]", "[4, 1, 2]"),
        ('[{"n": 1}]', '[{"n": 1}, {"n": 2}]'),
        ("rtol=None", "check_arguments=[], allow_non_finite=False"),
        ("c: True", "c: c.TILE < 2"),
        ("#define F 1", "#define F 2"),
        ("op = ", "# a comment\nop = "),
    ],
)
def test_nothing_else_does(project, old, new):
    assert project(old, new).id == project().id


def test_the_compiler_counts(project, monkeypatch):
    before = project().id
    monkeypatch.setenv("CC", "cc -fwrapv")
    assert project().id != before


def test_a_comment_or_another_folder_gives_the_same_binary(project):
    first, edited = project(), project("// sums", "\n/* adds\n them */")
    assert first.id != edited.id
    assert first.executable(1, "binary", ()) == edited.executable(1, "binary", ())
    assert compiled(first).binary == compiled(edited).binary != compiled(first, 0).binary


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_sources_saved_on_windows(project, encoding):
    windows = compiled(project(encode=lambda text: text.replace("\n", "\r\n").encode(encoding)))
    assert windows.binary is not None and windows.binary == compiled(project()).binary


def test_a_static_library_of_ones_own_counts(project, tmp_path):
    def with_library(value):
        source = f"int own(void) {{ return {value}; }}"
        subprocess.run(["cc", "-fPIC", "-c", "-xc", "-", "-o", "own.o"], input=source, text=True, cwd=tmp_path)
        subprocess.run(["ar", "rcsD", "libown.a", "own.o"], cwd=tmp_path, check=True)
        return project('"-O2"', '"-L.", "-Wl,-u,own", "-lown"', folder=tmp_path)

    first, second = with_library(1), with_library(2)
    assert first.id != second.id
    assert None is not compiled(first).binary != compiled(second).binary


@pytest.mark.parametrize(
    ("old", "new", "repeatable"),
    [("+ TILE", "+ nonsense", True), ('"-O2"', '"-lnot_installed"', False), ("<lib/c.h>", "<not_installed.h>", False)],
)
def test_only_the_sources_own_errors_are_worth_caching(project, old, new, repeatable):
    result = compiled(project(old, new))
    assert (result.binary, result.repeatable) == (None, repeatable)
    assert new.strip('+ "<>-l') in result.log


def test_missing_and_oversized_sources(project, monkeypatch):
    with pytest.raises(SpecError, match=r"gone\.c does not exist"):
        project("src/k.c", "gone.c")
    monkeypatch.setattr(sources, "MAX_FILES", 3)
    with pytest.raises(SpecError, match="limit of 3 files"):
        project()


@pytest.mark.parametrize(("named", "message"), [("no-such-cc", "not found"), ("'cc", "quotes"), ("false", "--version")])
def test_a_bad_cc(monkeypatch, named, message):
    monkeypatch.setenv("CC", named)
    with pytest.raises(SetupError, match=message):
        c.toolchain()


@pytest.mark.parametrize("keep_strides", [False, True])
def test_the_place_of_a_view_that_the_spec_holds_counts_if_kernels_see_it(keep_strides):
    def id_of(view):
        solver = wt.Python(name="s", call=print)
        op = wt.Operation(
            name="op",
            fields={},
            arguments=lambda g, rng: {"y": wt.Out(view)},
            reference=print,
            solvers=[solver],
            keep_strides=keep_strides,
        )
        return make_build(op, solver, cpu_device()).id

    views = [np.zeros((4, pitch))[:, start : start + 2] for pitch, start in [(4, 0), (4, 0), (5, 0), (4, 1)]]
    assert len(set(map(id_of, views))) == (3 if keep_strides else 1)
