"""What `flags(g, c)` and `build(g, c)` do to builds and compile jobs."""

import pytest

import warptune as wt
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.fingerprint import reads_geometry
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import SpecError


def build_of(solver):
    operation = wt.Operation(name="op", fields={"n": int}, arguments=print, reference=print, solvers=[solver])
    return make_build(operation, solver, cpu_device())


def with_flags(folder, flags, levels=(1, 2)):
    (folder / "k.c").write_text("#include <k.h>\nvoid k(void) {}")
    return build_of(wt.C(name="s", source=folder / "k.c", entry="k", params={"level": levels}, flags=flags))


def test_the_build_follows_the_function_and_its_headers_and_not_the_params(tmp_path):
    def flags(g, c):
        return [f"-I{include}", f"-O{c.level}", f"-DN={g.n}"]

    include = str(tmp_path)
    (tmp_path / "k.h").write_text("")
    first = with_flags(tmp_path, flags).id
    assert with_flags(tmp_path, flags, levels=(3, 1)).id == first
    assert with_flags(tmp_path, lambda g, c: [f"-I{include}"]).id != first
    (tmp_path / "k.h").write_text("int edited;")
    assert with_flags(tmp_path, flags).id != first


def test_headers_that_the_build_does_not_track_are_refused(tmp_path):
    build = with_flags(tmp_path, lambda g, c: [f"-Iv{c.level}"])
    assert not build.compile_job((), 0).fault
    assert "the same include folders" in build.compile_job((), 1).fault


def test_geometries_share_a_job_unless_the_function_reads_them(tmp_path):
    def jobs(build):
        return {build.compile_job(build.defines(wt.Values({"n": n})), 0).key() for n in (1, 2)}

    functions = lambda g, c: [f"-O{c.level}"], lambda g, c: [f"-O{g.n}"]
    assert [len(jobs(with_flags(tmp_path, one))) for one in functions] == [1, 2]
    assert [len(jobs(build_of(wt.Python(name="s", call=print, build=one)))) for one in functions] == [1, 2]
    assert all(map(reads_geometry, [lambda g, c: [g.n for _ in c], lambda *a: a, lambda g, c: locals(), print]))


def test_editing_build_makes_a_new_build():
    ids = {build_of(wt.Python(name="s", call=print, build=one)).id for one in (None, lambda g, c: 1, lambda g, c: 2)}
    assert len(ids) == 3


def test_bad_functions_are_refused(tmp_path):
    with pytest.raises(SpecError, match=r"flags must be a function of \(g, c\)"):
        with_flags(tmp_path, lambda c: [])
    assert "flags must be text or a list of texts" in with_flags(tmp_path, lambda g, c: [3]).compile_job((), 0).fault
    with pytest.raises(SpecError, match=r"build must be a function of \(g, c\)"):
        wt.Python(name="s", call=print, build=lambda g, c, x: 1)
    with pytest.raises(SpecError, match="Rename the argument"):
        wt.Python(name="s", call=print, build=lambda g, c: 1).with_built({"built": 1}, object)
