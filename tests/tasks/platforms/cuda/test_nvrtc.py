import codecs
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import warptune as wt
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import compile_once
from warptune.tasks.compilers.jobs import MAX_LOG_CHARACTERS, CompileJob, SourceTree
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.platforms.cuda.compiler import nvrtc

KERNEL = b'extern "C" __global__ void k(float* x) { x[0] = 1; }\n'
# Each of these puts a path or a process id in the cubin, unless that is prevented.
REVEALING = b"namespace { __device__ int n; __global__ void k(float* x) { assert(x[0]); x[0] = n++; } }\n"


def compile_source(source, headers=None, folders=(), **job):
    tree = SourceTree("src/k.cu", (("src/k.cu", source), *(headers or {}).items()), folders)
    with tempfile.TemporaryDirectory() as root:
        tree.write(Path(root))
        settings = {"kind": "cuda", "target": "sm_90", "toolchain": "", "tree": tree, "entries": ("k",)} | job
        return nvrtc.compile_job(CompileJob(**settings), Path(root))


def test_names_its_version_and_architectures():
    assert re.fullmatch(r"nvrtc 1[2-9]\.\d+", nvrtc.toolchain())
    assert [nvrtc.supports(arch) for arch in ("sm_80", "sm_90", "sm_30", "sm_9", "90")] == [True, True] + 3 * [False]


def test_missing_nvrtc_names_the_extra():
    code = "import sys; sys.modules['cuda.bindings'] = None; "
    code += f"import {nvrtc.__name__} as n; n.toolchain()"
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "SetupError" in last_line and "warptune[cuda]" in last_line


def test_binary_ignores_root_comments_and_unused_macros():
    before = os.getcwd()
    first = compile_source(REVEALING).binary
    assert first and first == compile_source(REVEALING + b"// more\n", macros=(("pad", "0"),)).binary
    assert compile_source(KERNEL).binary == compile_source(b"// new\n\n" + KERNEL).binary
    assert os.getcwd() == before


def test_binary_is_the_same_in_another_process():
    code = f"import runpy; t = runpy.run_path({__file__!r}); print(t['compile_source'](t['REVEALING']).binary.hex())"
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert bytes.fromhex(other) == compile_source(REVEALING).binary


def test_macros_flags_and_target_change_the_binary():
    source = b'extern "C" __global__ void k(float* x) { x[0] /= x[N]; }'
    one = {"macros": (("N", "1"),)}
    jobs = [one, {"macros": (("N", "2"),)}, one | {"flags": ("--use_fast_math",)}, one | {"target": "sm_80"}]
    binaries = {compile_source(source, **job).binary for job in jobs}
    assert len(binaries - {None}) == 4


def test_mangled_and_templated_entries_are_packed_with_the_cubin():
    source = b"namespace n { __global__ void plain(int*) {} } template <int N> __global__ void t(int* x) { *x = N; }"
    compiled = compile_source(source, entries=("n::plain", "t<size>"), macros=(("size", "3"),))
    symbols, cubin = nvrtc.unpack(compiled.binary)
    assert symbols == {"n::plain": "_ZN1n5plainEPi", "t<size>": "_Z1tILi3EEvPi"}
    assert cubin.startswith(b"\x7fELF") and all(symbol.encode() in cubin for symbol in symbols.values())


@pytest.mark.parametrize(
    "source", [b"", b"__device__ void k() {}", b"__global__ void k(int); __global__ void k(char);"]
)
def test_entry_that_is_no_kernel_is_explained(source):
    compiled = compile_source(source)
    assert compiled.binary is None
    assert compiled.log.startswith("src/k.cu: error: entry 'k' names no single __global__ function")


def test_log_has_relative_paths_and_true_line_numbers():
    compiled = compile_source(b'#include "h.h"\n\nbad;', {"src/h.h": b"\nworse;"}, macros=(("a", "1"), ("b", "2")))
    assert compiled.binary is None
    assert compiled.log.startswith("src/h.h(2): error") and "\nsrc/k.cu(3): error" in compiled.log


def test_long_log_is_cut():
    log = compile_source(b"bad;\n" * 90).log
    assert log.endswith("[cut]") and len(log) < MAX_LOG_CHARACTERS + 10


def test_includes_resolve_from_the_including_file_the_folders_and_the_wheels():
    headers = {"src/a/one.h": b'#include "../../two.h"', "two.h": b"#include <three.h>", "inc/three.h": KERNEL}
    source = b'#include <cuda_fp16.h>\n#include <cuda/std/cstdint>\n#include "a/one.h"\n'
    compiled = compile_source(source, headers, folders=("inc",))
    assert compiled.binary, compiled.log


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + KERNEL,
        b"#define A \\\r\n 1\r\n" + KERNEL.replace(b"\n", b"\r\n"),
        "// caf\xe9 \xb5s\n".encode("latin-1") + KERNEL,
        b"// \0\n" + KERNEL + b"// no newline",
    ],
    ids=["bom", "crlf", "latin-1", "nul"],
)
def test_files_as_people_save_them_compile_like_clean_ones(saved):
    clean = compile_source(KERNEL).binary
    assert compile_source(saved).binary == clean
    assert compile_source(b'#include "h.h"', {"src/h.h": saved}).binary == clean


def test_unknown_flag_is_a_compile_error():
    compiled = compile_source(KERNEL, flags=("--no-such-flag",))
    assert compiled.binary is None and "--no-such-flag" in compiled.log


def test_compiling_does_not_load_the_driver(tmp_path):
    (tmp_path / "driver.c").write_text("#include <stdlib.h>\n__attribute__((constructor)) void load() { exit(7); }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"], cwd=tmp_path, check=True)
    code = f"import runpy; t = runpy.run_path({__file__!r}); assert t['compile_source'](t['KERNEL']).binary"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, check=True)


def build_of(folder, body, arch, flags=()):
    (folder / "k.cu").write_text(f"__global__ void k(float* x) {{\n{body}\n}}")
    solver = wt.Cuda(name="k", source=folder / "k.cu", entry="k", flags=flags, launch=lambda g, c: wt.Launch(1, 128))
    operation = wt.Operation(
        name="k", fields={"n": int}, arguments=lambda g, rng: {}, reference=lambda g, a: {}, solvers=[solver]
    )
    return make_build(operation, solver, typical_gpu(arch))


@pytest.mark.parametrize(
    ("arch", "flags", "compiles"),
    [("sm_90", [], True), ("sm_90", ["-arch=sm_90a"], True), ("sm_90", ["-arch=sm_90"], False), ("sm_80", [], False)],
)
def test_wgmma_compiles_for_hopper_unless_flags_name_another_target(tmp_path, arch, flags, compiles):
    build = build_of(tmp_path, 'asm volatile("wgmma.fence.sync.aligned;");', arch, flags)
    compiled = compile_once(build.compile_job((), 0))
    assert (compiled.binary is not None) == compiles and ("wgmma" in compiled.log) != compiles


def test_every_architecture_has_its_target(tmp_path):
    archs = [f"sm_{number}" for number in range(75, 200) if nvrtc.supports(f"sm_{number}")]
    jobs = {arch: build_of(tmp_path, "*x = 1;", arch).compile_job((), 0) for arch in archs}
    assert [jobs[arch].flags for arch in ("sm_89", "sm_120")] == [(), ("--gpu-architecture=sm_120a",)]
    assert all(compile_once(job).binary for job in jobs.values())


@pytest.mark.parametrize(("macro", "is_same"), [("__CUDA_ARCH__", True), ("__CUDA_ARCH_FEAT_SM90_ALL", False)])
def test_the_target_is_part_of_a_build_only_if_the_source_can_tell(tmp_path, macro, is_same):
    plain, specific = (build_of(tmp_path, f"#ifdef {macro}\n*x = 1;\n#endif", arch) for arch in ("sm_80", "sm_90"))
    assert (plain.id == specific.id) == is_same
