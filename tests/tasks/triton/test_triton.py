"""Triton solvers, compiled for real with no GPU, and launched on a simulated one."""

import functools
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.language.extra import libdevice
from triton.runtime.jit import MockTensor

import warptune as wt
from support import stub_gpu
from support.cpu_rank import HarmlessWatchdog
from support.gpus import to_device
from support.projects import alive, descendants, wait_until
from support.triton_kernels import EXAMPLE, parameter_sizes, pretend_gpu, section, shift, shift_arguments, shifting
from warptune.kernels import bind
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.runner.messages import Batch, Job, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.triton import compat, compiler, packing

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
N = wt.Values({"n": 100})


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return LocalBuilder(tmp_path_factory.mktemp("builder"))


def build_of(operation, arch="sm_90"):
    return make_build(operation, operation.solvers[0], typical_gpu(arch))


def job_of(build, g=N, config=0):
    return build.compile_job(build.defines(g), config)


def assert_same_as_jit(builder, operation, arch, g, config, jitted):
    """Gives what the kernel is passed."""
    build = build_of(operation, arch)
    index = build.space.index(config)
    compiled, (launch,) = builder.compile(job_of(build, g, index)), build.launches(g, index)
    assert compiled.binary, compiled.log
    symbols, cubin = nvrtc.unpack(compiled.binary)
    made, symbol = jitted.metadata, symbols[launch.entry]
    assert section(cubin, f".text.{symbol}") == section(jitted.kernel, f".text.{made.name}")
    assert symbols[""] == f"{32 * made.num_warps} {made.shared} {made.global_scratch_size}"

    arguments = build.solver.parameters(make_dataset(operation, g, 0, with_reference=False).arguments, np.empty(0))
    passed = launch.parameters(list(arguments.values()), None)
    assert [one.itemsize if isinstance(one, np.generic) else 8 for one in passed] == parameter_sizes(cubin, symbol)
    return passed


@pytest.mark.parametrize(("capability", "m", "n", "k"), [(80, 1, 33, 48), (90, 128, 64, 32)])
@pytest.mark.slow
def test_the_example_compiles_to_what_the_jit_makes(builder, monkeypatch, tmp_path, capability, m, n, k):
    (operation,) = load_spec(EXAMPLE / "spec.py")
    solver, g = operation.solvers[0], wt.Values({"m": m, "n": n, "k": k, "dtype": "float16"})
    config = solver.default | {"BLOCK_N": 32}
    pretend_gpu(monkeypatch, tmp_path, capability)
    jitted = solver.kernel.fn.warmup(*[MockTensor("float16")] * 3, m, n, k, grid=(1,), **config)

    passed = assert_same_as_jit(builder, operation, f"sm_{capability}", g, config, jitted)
    assert list(passed[3:]) == [*([m] if m != 1 else []), n, k, 0, 0]


def test_the_example_has_a_hundred_configs_whose_binaries_its_sixteen_shapes_share():
    (operation,) = load_spec(EXAMPLE / "spec.py")
    shapes = [wt.Values(shape) for shape in operation.shapes]
    for build in (build_of(operation, arch) for arch in ("sm_80", "sm_90")):
        assert sum(build.constraint.allows(shapes[0], config) for config in range(build.space.size)) >= 100
        assert (len(set(shapes)), len(set(map(build.defines, shapes)))) == (16, 1)


SIZES = tl.constexpr((4, 32))
WIDE = tl.float64
scale = types.SimpleNamespace()  # cannot be sent, but is only the name of a local variable below


@triton.constexpr_function
def half(size):
    return size // 2


@triton.jit(noinline=True)
def cube(x):
    return x * x * x


@triton.jit
def negate(x):
    return -x


@(getattr(triton, "aggregate", None) or tl.core._aggregate)  # public from 3.8
class Span:
    start: tl.tensor

    @((lambda plain: plain) if triton.__version__.startswith("3.5.") else triton.constexpr_function)
    def __init__(self, start):
        self.start = start

    @triton.jit
    def offsets(self):
        return self.start + tl.arange(0, half(SIZES[1]))


def zoo_kernel(extra):
    @triton.heuristics({"EVEN": lambda a: a["n"] % a["BLOCK"] == 0 and a["x"].stride(0) == 1})
    @triton.jit(do_not_specialize=["loose"])
    def zoo(x, out, n, big, narrow, one, loose, wide: tl.int64, real, brain: tl.bfloat16, exact: tl.float64, flag, fixed: tl.constexpr, room, pitch, bias, KIND: tl.constexpr, THEN: tl.constexpr, BLOCK: tl.constexpr, num_warps: tl.constexpr, EVEN: tl.constexpr):  # noqa: E501 # fmt: skip
        at = Span(tl.program_id(0) * BLOCK).offsets()
        scale = cube(real) + big + narrow + one + loose + wide + brain + exact.to(WIDE) + fixed + extra + num_warps
        value = THEN(libdevice.erf(tl.load(x + at * pitch).to(KIND))) * scale
        if bias is not None:
            value += tl.load(bias)
        if flag:
            tl.store(out + at, value, EVEN | (at < n))
        rows = tl.make_tensor_descriptor(room, [16, 16], [16, 1], [16, 16])
        rows.store([0, 0], tl.zeros((16, 16), tl.uint8))

    return zoo


def test_every_kind_of_argument_and_helper_compiles_to_what_the_jit_makes(builder, monkeypatch, tmp_path):
    scalars = {
        "big": np.int64(2**40), "narrow": np.int64(7), "one": np.int32(1), "loose": np.int32(1), "wide": np.int8(32),
        "real": np.float64(0.5), "brain": np.float32(1.5), "exact": np.float32(2), "flag": np.bool_(True),
        "fixed": np.int32(5),
    }  # fmt: skip
    named = {"pitch": 3, "bias": None, "KIND": tl.float32, "THEN": negate}
    kernel, config = zoo_kernel(tl.constexpr(2.5)), {"BLOCK": 50, "num_warps": 2}
    operation = shifting(
        kernel,
        lambda g, rng: {"out": wt.Out(g.n, "f4"), "x": rng.random(g.n).astype("f2"), "size": np.int32(g.n)} | scalars,
        params={name: [value] for name, value in config.items()},
        defines=lambda g: named,
        workspace=lambda g, c: 256,
    )
    pretend_gpu(monkeypatch, tmp_path, 90)
    numbers = [one.item() for one in scalars.values()]
    x, out, room = map(MockTensor, ("float16", "float32", "uint8"))
    x.stride = lambda axis: 1
    jitted = kernel.run(x, out, 100, *numbers, room, grid=(1,), warmup=True, **named, **config)

    passed = assert_same_as_jit(builder, operation, "sm_90", N, config, jitted)
    assert jitted.metadata.global_scratch_size
    assert [one.dtype for one in passed[:2]] == ["f2", "f4"]
    assert [repr(one) for one in passed[2:] if isinstance(one, np.generic)] == [
        repr(one)
        for one in (
            *(np.int32(100), np.int64(2**40), np.int32(7), np.int32(1), np.int64(32), np.float32(0.5)),
            *(np.uint16(0x3FC0), np.float64(2), np.uint8(1), np.int32(3), np.uint64(0), np.uint64(0)),
        )
    ]


def test_geometries_share_a_binary_if_triton_would():
    def keys(operation, *sizes):
        return len({job_of(build_of(operation), wt.Values({"n": n})).key() for n in sizes})

    assert [keys(shifting(), *sizes) for sizes in [(16, 4096), (17, 1000), (1, 16, 17)]] == [1, 1, 3]
    aware = shifting(triton.heuristics({"MODE": lambda a: np.int64(a["n"] > a["BLOCK"])})(shift))
    assert [keys(aware, *sizes) for sizes in [(16, 32), (16, 128)]] == [1, 2]


def test_nothing_is_assumed_of_a_random_scalar():
    def arguments(g, rng):
        return shift_arguments(g, rng) | {"by": np.int32(16 * rng.integers(1, 10**6))}

    assert dict(job_of(build_of(shifting(arguments=arguments))).macros)["by"].split() == ["i32"]


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from([tl.bfloat16, tl.dot, tl])
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | inner.map(tl.constexpr)))
def test_constants_arrive_as_they_were(value):
    assert repr(packing.unpack(packing.pack("value", value))) == repr(value)


HELPERS = """
import triton
import triton.language as tl
FACTOR = tl.constexpr(2)
UNUSED = tl.constexpr(1)

@triton.jit
def times(x):
    '''Doubles.'''
    return FACTOR * x
"""
SPEC = """
import triton
import triton.language as tl
import triton_helpers
from support.triton_kernels import shifting

@triton.jit
def kernel(out, x, by, n: tl.int32, BLOCK: tl.constexpr):
    tl.store(out, triton_helpers.times(tl.load(x)))

operation = shifting(kernel, params={"BLOCK": [64]}, grid=lambda g, c: 1)
"""


def test_the_build_follows_what_the_kernel_reaches_and_compiles_without_its_files(builder, tmp_path, monkeypatch):
    def build(old="", new=""):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        monkeypatch.syspath_prepend(folder)
        files = {folder / "triton_helpers.py": HELPERS, folder / "spec.py": SPEC}
        for file, text in files.items():
            file.write_text(text.replace(old, new))
        made = build_of(load_spec(folder / "spec.py")[0])
        del sys.modules["triton_helpers"]
        for file in files:
            file.unlink()
        return made

    first = build()
    same = [("Doubles", "Other"), ("@triton.jit", "# Note\n\n@triton.jit"), ("expr(1)", "expr(5)"), ("[64]", "[64, 8]")]
    other = [
        ("expr(2)", "expr(3)"),
        ("R * x", "R + x"),
        ("int32", "int64"),
        ("jit\ndef t", "jit(noinline=True)\ndef t"),
    ]
    assert {build(*edit).id for edit in same} == {first.id}
    assert len({first.id, *(build(*edit).id for edit in [*other, ("c: 1", "c: 2")])}) == 6
    assert builder.compile(pickle.loads(pickle.dumps(job_of(first)))).binary

    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    unfused = build()
    monkeypatch.setattr(triton, "__version__", "3.5.77")
    assert len({first.id, unfused.id, build().id}) == 3


@triton.constexpr_function
def misbehave(mode):
    import time

    while mode == 2:
        print("stuck", flush=True)
        time.sleep(60)
    return mode


@triton.jit
def fragile(out, x, by, n, MODE: tl.constexpr):
    at = tl.arange(0, 3 if misbehave(MODE) == 3 else 4)
    if MODE == 1:
        at = tl.inline_asm_elementwise("mov.b32 $0, $7;", "=r,r", [at], tl.int32, True, 1)
    tl.store(out + at, 0)


def fragile_build():
    return build_of(shifting(fragile, params={"MODE": range(4), "num_ctas": [1]}, grid=lambda g, c: 1))


def test_a_crash_of_the_compiler_is_a_result_and_the_next_job_compiles(builder):
    build = fragile_build()
    refused, crashed, fine = (builder.compile(job_of(build, config=mode)) for mode in (3, 1, 0))
    assert refused.repeatable
    assert "power of 2" in refused.log.splitlines()[0] and "tl.arange(0, 3" in refused.log
    assert (crashed.binary, crashed.repeatable) == (None, False)
    assert "crashed (Aborted)\nLLVM ERROR: Invalid $ operand" in crashed.log
    assert fine.binary


def test_a_compiler_that_hangs_ends_with_the_process_that_started_it(tmp_path):
    script = "import pickle, sys; from pathlib import Path; from warptune.tasks.builder.compile import LocalBuilder;"
    script += "LocalBuilder(Path()).compile(pickle.load(sys.stdin.buffer))"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, cwd=tmp_path) as actor:
        try:
            actor.stdin.write(pickle.dumps(job_of(fragile_build(), config=2)))
            actor.stdin.close()
            wait_until(lambda: any("stuck" in file.read_text() for file in tmp_path.glob("*/output")), 60)
            (child,) = descendants(actor)
        finally:
            actor.kill()
    wait_until(lambda: not alive([child]), 10)


@triton.jit
def uses_an_object(out, x, by, n, BLOCK: tl.constexpr):
    tl.store(out, scale)


@triton.jit
def annotated(out: tl.pointer_type(tl.float32), x, by: tl.int64, n, BLOCK: tl.constexpr):
    pass


def with_arguments(**changed):
    return {"arguments": lambda g, rng: shift_arguments(g, rng) | changed}


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        ({"kernel": print}, "must be a function under @triton.jit"),
        ({"kernel": uses_an_object}, "scale holds a types.SimpleNamespace"),
        ({"params": {"BLOCK": [8], "num_warp": [1]}}, "Did you mean 'num_warps'"),
        ({"params": {"BLOCK": [8], "num_ctas": [1, 2]}}, "clusters"),
        ({"params": {}, "grid": lambda g, c: 1}, "Give BLOCK in arguments, params or defines"),
        ({"defines": lambda g: {"MODE": 0, "n": 1}}, r"takes \(out, x, by\), and the arguments are \(out, x, by, n\)"),
        ({"defines": lambda g: {"BLOCK": 1}}, "not parameters"),
        ({"workspace": lambda g, c: 1}, "MODE is a tl.constexpr, but its argument, workspace, is an array"),
        ({"grid": lambda g, c: g.n / 2}, "grid must return one to three whole numbers"),
        (with_arguments(x=np.zeros(1, "c8")), "complex64"),
        (with_arguments(out=wt.Out(2.5, "f4")), "wt.Out takes a shape of whole numbers"),
        (with_arguments(out=wt.Out(2**62, "f4"), by=1), "do not fit in this machine's memory"),
        ({"kernel": annotated} | with_arguments(out=np.int32(4)), r"annotated as \*fp32, and is given 4"),
        ({"kernel": annotated} | with_arguments(by=np.ones(1)), "annotated as i64, and is given an array"),
        ({"kernel": annotated} | with_arguments(by=np.float32(1.5)), "given 1.5. Give it a whole number"),
        ({"kernel": triton.heuristics({"MODE": lambda a: a["x"]})(shift)}, "the heuristic MODE returns an array"),
    ],
)
def test_mistakes_are_named(solver, message):
    with pytest.raises(wt.WarptuneError, match=message):
        build_of(shifting(**solver)).launches(N, 0)


def test_a_solver_travels_without_its_functions_and_keeps_its_workspace():
    (solver,) = shifting(workspace=lambda g, c: negate).solvers
    assert pickle.loads(pickle.dumps(solver)).parameters({"x": 1}, 2) == {"x": 1, "workspace": 2}


def test_replaced_tools_are_part_of_the_build_wherever_they_lie(monkeypatch, tmp_path):
    def build_with(variable, name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(tmp_path / name))
            return build_of(shifting())

    ptxas = "#!/bin/sh\necho 'Cuda compilation tools, release 12.9, V12.9.{}'"
    plain = build_of(shifting())
    first, moved, other = (
        build_with("TRITON_PTXAS_PATH", name, ptxas.format(n)) for name, n in [("a", 41), ("b", 41), ("c", 86)]
    )
    others = [other, build_with("TRITON_PTXAS_BLACKWELL_PATH", "d", ptxas.format(41))]
    others += [build_with("TRITON_LIBDEVICE_PATH", name, name) for name in "ef"]

    assert (plain.toolchain, first.toolchain) == (f"triton {triton.__version__}", f"{plain.toolchain}, ptxas 12.9.41")
    assert first.id == moved.id and build_with("TRITON_PTXAS_PATH", "g", "no program").id == plain.id
    assert len({one.id for one in (plain, first, *others)}) == 6
    assert len({job_of(one).key() for one in (plain, first, *others)}) == 6


@pytest.mark.slow
def test_the_compilers_other_options_compile_to_what_the_jit_makes(builder, monkeypatch, tmp_path):
    wanted = {"ptx_options": "--opt-level=0", "sched4reg": True, "enable_reflect_ftz": False}
    config = {"BLOCK": 64} | {name: wanted[name] for name in wanted.keys() & compat.compiler_options()}
    pretend_gpu(monkeypatch, tmp_path, 90)
    jitted, usual = (
        shift.warmup(*[MockTensor("float32")] * 2, 16, 100, grid=(1,), **one) for one in (config, {"BLOCK": 64})
    )

    assert section(jitted.kernel, ".text.shift") != section(usual.kernel, ".text.shift")
    operation = shifting(params={name: [value] for name, value in config.items()})
    assert_same_as_jit(builder, operation, "sm_90", N, config, jitted)


@pytest.mark.slow
def test_the_self_test_finds_it_equal_to_the_jit():
    compiler.self_test()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("launch.hidden_arguments = lambda scratch, null: (null,)", "takes parameters of .* and would be given"),
        ("process._specialisation = lambda text, old=process._specialisation: old(text.rstrip('D'))", "differs"),
    ],
)
def test_the_self_test_notices_a_wrong_assumption(monkeypatch, tmp_path, change, message):
    (tmp_path / "sitecustomize.py").write_text(f"from warptune.tasks.triton import launch, process\n{change}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(wt.WarptuneError, match=message):
        compiler.self_test()


def test_without_triton_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "triton", None)
    (tmp_path / "spec.py").write_text("import triton")
    for attempt in (shifting, lambda: load_spec(tmp_path / "spec.py")):
        with pytest.raises(wt.WarptuneError, match=r"warptune\[triton\]"):
            attempt()


def simulate_shift(launch):
    _, _, by, _, scratch, profile = launch.values
    assert (launch.grid, launch.block, len(by), bytes(profile)) == ((2, 1, 1), (256, 1, 1), 4, bytes(8))
    assert launch.scalar(3, np.int32) == 100
    assert bytes(scratch) == bytes(8) or launch.array(4, np.uint8).size == 2 * 128
    launch.array(0, np.float32, 100)[...] = launch.array(1, np.float32, 100) + launch.scalar(2, np.int32)
    return 7.0


def test_a_rank_and_a_program_launch_it_as_the_compiler_asks(builder, monkeypatch, tmp_path):
    gpu = stub_gpu.install(monkeypatch)
    operation = shifting(params={"BLOCK": [64], "num_warps": [8]})
    build = make_build(operation, operation.solvers[0], stub_gpu.device())
    compiled = builder.compile(job_of(build))
    gpu.teach(shift=simulate_shift)
    needs = {"plain": b"256 0 0", "large": b"256 200000 128", "too large": b"256 300000 0"}
    binaries = {name: compiled.binary.replace(b"256 0 0", one, 1) for name, one in needs.items()}
    launches = pickle.loads(pickle.dumps(build.launches(N, 0)))
    jobs = tuple(Job(n, "triton", {}, name, launches, True) for n, name in enumerate(needs))
    bench = Runner(CudaBackend(), {"shift": operation}, RunnerSettings(timeout_s=5), HarmlessWatchdog(tmp_path / "box"))

    batch = Batch(problem=0, operation="shift", geometry=dict(N), jobs=jobs)
    reports = bench.run(batch, binaries, functools.partial(make_dataset, operation, N))
    plain, large, too_large = (outcome for report in reports for outcome in report.outcomes)
    assert [plain.time_us, large.time_us] == pytest.approx([7, 7], abs=0.5)
    assert gpu.calls["graph launch"]
    assert too_large.status == "launch_error" and "300000 bytes of shared memory" in too_large.detail

    BinaryCache.from_environment().put(job_of(build).key(), compiled)
    kernel = bind(operation, "triton", {"BLOCK": 64, "num_warps": 8}, N, stub_gpu.device())
    out, x = (to_device(np.ones(100, np.float32)) for _ in range(2))
    kernel(out, x, 32, 100)
    assert out.get().tolist() == [33] * 100
    for by, message in [(5, "by must be a multiple of 16"), (2**40, "cannot hold")]:
        with pytest.raises(wt.WarptuneError, match=message):
            kernel(out, x, by, 100)

    gpu.calls.clear()
    nowhere = shifting(params={"BLOCK": [64], "num_warps": [8]}, grid=lambda g, c: 0)
    bind(nowhere, "triton", {"BLOCK": 64, "num_warps": 8}, N, stub_gpu.device())(out, x, 32, 100)
    assert not gpu.calls["launch"]
