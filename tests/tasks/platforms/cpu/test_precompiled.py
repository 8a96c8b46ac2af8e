"""Precompiled headers save time, and change no binary and no refusal."""

import platform
from collections import Counter
from dataclasses import replace

import pytest

from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.compilers import lending
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.platforms.cpu import c, precompiled

INTRINSICS = "emmintrin.h" if platform.machine() == "x86_64" else "arm_neon.h"
SOURCE = f"""// Scales.
#include <stdlib.h>
#include <{INTRINSICS}>
void scale(float* x) {{
  for (int i = 0; i < 8 * width; i++) x[i] *= abs(width);
#ifdef _GNU_SOURCE
  x[0] = strtof32("1", 0) + sizeof(comparison_fn_t);
#endif
}}
"""


def job(source, *others, main="k.c", **fields):
    tree = SourceTree(main, ((main, source.encode()), *((name, b"") for name in others)))
    return CompileJob(kind="cpu", target="", toolchain=c.toolchain(), tree=tree, entries=("scale",), **fields)


@pytest.mark.parametrize(
    ("source", "headers"),
    [
        (
            "/* a\n * b */ // c\n#include <math.h> // d\n # include<immintrin.h>\n#include <time.h>",
            "math.h immintrin.h",
        ),
        ("#include <cstdint>\r\n#include <arm_neon.h>\r\n", "cstdint arm_neon.h"),
        ("#include <string.h>\n", ""),
        ("#define _GNU_SOURCE\n#include <immintrin.h>\n", ""),
        ("#if wide\n#include <immintrin.h>\n#endif\n", ""),
        ("/* #include <immintrin.h> */", ""),
        ("// continued \\\n#include <immintrin.h>\n", ""),
        ("#include <table.def>\n#include <immintrin.h>\n", ""),
        ('#include "first.h"\n#include <immintrin.h>\n', ""),
        ("#include <myintrin.h>\n#include <immintrin.h>\n", ""),
    ],
)
def test_only_system_headers_that_nothing_precedes_are_taken(source, headers):
    assert precompiled.leading_headers(job(source, "include/myintrin.h")) == headers.split()
    assert precompiled.leading_headers(job(source, flags=("-include", "first.h"))) == []


@pytest.mark.slow
@pytest.mark.skipif(not c.toolchain().startswith("gcc "), reason="needs GCC")
@pytest.mark.parametrize("main", ["k.c", "k.cpp"])
def test_binaries_and_refusals_are_those_of_the_plain_command(tmp_path, monkeypatch, main):
    configs = [(("width", "2"),), (("width", "3"), ("_GNU_SOURCE", "1")), (("width", "2"), ("size_t", "?"))]
    jobs, builder = [job(SOURCE, main=main, macros=macros) for macros in configs], LocalBuilder(tmp_path)
    plain = [builder.compile(one) for one in jobs]
    monkeypatch.setattr(lending, "_borrowed", lending.IdleCores(tmp_path / "node"))
    monkeypatch.setattr(precompiled, "_uses", Counter())
    monkeypatch.setattr(precompiled, "_WORTHWHILE_USES", 1)

    assert [builder.compile(one) for one in jobs] == plain
    assert [one.binary is None for one in plain] == [False, False, True]
    (made,) = (tmp_path / "node").glob("*/*.gch")
    assert (
        f"! {made}"
        in c._run(["-H", "-include", str(made)[:-4], *c.library_arguments(jobs[0])], tmp_path / "tree0").stderr
    )
    assert builder.compile(replace(jobs[0], flags=("-O1",))).binary != plain[0].binary
