"""Autotuned kernels with their hooks, and solvers of several launches: interpreted, compiled, and on the stub GPU."""

import pickle
import struct
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

import warptune as wt
from support import stub_gpu
from support.cpu_rank import Rank, operation
from support.gpus import to_device
from support.triton_kernels import parameter_sizes
from warptune.kernels import bind
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import compile_once, kernels_in
from warptune.tasks.core.devices import typical_device, typical_gpu
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.interpreter.backend import InterpreterBackend
from warptune.validation import CurrentSpec

INTERPRETER, G = typical_device("interpreter"), wt.Values({})


def build_of(op, device=INTERPRETER):
    return make_build(op, op.solvers[0], device)


def interpreted(folder, op):
    """Each config's status."""
    configs = list(build_of(op).space.indices())
    outcomes = {one.job: one for one in Rank(folder, op, InterpreterBackend(folder)).run(*configs)}
    return [outcomes[config].detail or outcomes[config].status for config in configs]


@triton.jit
def column_sums(out, x, rows, ROWS: tl.constexpr, EVEN: tl.constexpr = False, HALF: tl.constexpr = False):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 4)
    tl.atomic_add(out + column, tl.sum(tl.load(x + 4 * row + column, row < rows, 0), 0))


def summing(kernel, start=None, **solver):
    def arguments(rng):
        out = wt.Out(4, "f4") if start is None else np.full(4, start, "f4")
        return {"out": out, "x": rng.random((24, 4), "f4"), "rows": np.int32(24)}

    solver = wt.Triton(name="t", kernel=kernel, grid=lambda g, c: triton.cdiv(24, c.ROWS), **solver)
    return operation(solver, arguments, lambda a: {"out": a["x"].sum(0)})


def zero(arguments):
    arguments["out"].zero_()


def rows(*counts, **settings):
    return [triton.Config({"ROWS": count}, **settings) for count in counts]


class Subclass(Autotuner):
    pass


ZEROED = {
    "reset_to_zero": summing(triton.autotune(rows(8, 16), [], reset_to_zero=["out"])(column_sums), start=5),
    "a config's hook": summing(column_sums, configs=rows(8, 16, pre_hook=zero)),
    "the tuner's hook": summing(triton.autotune(rows(8, 16), [], pre_hook=zero)(column_sums)),
    "params": summing(
        Subclass(column_sums, column_sums.arg_names, rows(2), [], ["out"], None), params={"ROWS": [8, 16]}
    ),
}


@pytest.mark.parametrize("op", ZEROED.values(), ids=ZEROED)
def test_hooks_run_before_each_call_in_tuning_and_in_a_program(tmp_path, op):
    assert interpreted(tmp_path, op) == ["ok", "ok"]
    kernel, out = bind(op, "t", op.solvers[0].default, {}, INTERPRETER), np.full(4, 7, "f4")
    for _ in range(2):
        kernel(out, np.ones((24, 4), "f4"), 24)
    assert out.tolist() == [24] * 4


@pytest.mark.parametrize("is_own", [False, True])
def test_a_replaced_solver_keeps_its_hooks(tmp_path, is_own):
    configs = rows(8, 16, pre_hook=zero)
    op = summing(triton.autotune(configs, [])(column_sums)) if is_own else summing(column_sums, configs=configs)
    (solver,) = op.solvers
    again, fewer = replace(solver), replace(solver, configs=solver.configs[:1], params={})
    assert again.hooks == solver.hooks and again.has_own_configs == is_own and len(fewer.hooks) == 1
    assert not replace(solver, configs=rows(8), params={}).hooks
    assert pickle.loads(pickle.dumps(again)).configs == solver.configs
    op.solvers = type(op.solvers)([again])
    assert interpreted(tmp_path, op) == ["ok", "ok"]


def test_only_the_config_with_the_hook_gets_it_and_hooks_are_part_of_the_build(tmp_path):
    mixed = summing(column_sums, configs=[*rows(8, pre_hook=zero), *rows(16)])
    first, second = interpreted(tmp_path, mixed)
    assert first == "ok" != second

    def id_of(configs):
        return build_of(summing(column_sums, configs=configs)).id

    assert id_of(rows(8, pre_hook=zero)) == id_of(rows(8, 16, pre_hook=zero))
    others = [rows(8), rows(8, pre_hook=zero), rows(8, pre_hook=lambda a: a["out"].fill_(1))]
    assert len({build_of(mixed).id, *map(id_of, others)}) == 4
    assert build_of(summing(column_sums, params={"ROWS": [8]})).id == id_of(rows(8))


@pytest.mark.parametrize(
    "hook", [{"reset_to_zero": ["out"]}, {"pre_hook": zero}, {"pre_hook": lambda a: a["out"].copy_(0)}]
)
def test_with_params_hooks_change_the_build_only_if_there_is_an_output_to_fill(tmp_path, hook):
    def operations(start):
        kernels = triton.autotune(rows(2), [], **hook)(column_sums), column_sums
        return [summing(kernel, start, params={"ROWS": [8]}) for kernel in kernels]

    assert len({build_of(op).id for op in operations(None)}) == 2
    hooked, plain = operations(0)
    assert build_of(hooked).id == build_of(plain).id
    out = np.full(4, 7, "f4")
    bind(hooked, "t", {"ROWS": 8}, {}, INTERPRETER)(out, np.ones((24, 4), "f4"), 24)
    assert out.tolist() == [31] * 4


@triton.jit
def doubled(x, BLOCK: tl.constexpr, bias=None):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at))


def test_an_argument_under_restore_value_starts_each_call_as_it_was(tmp_path):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (4, 8)], [], restore_value=["x"])(doubled)
    solver = wt.Triton(name="t", kernel=kernel, grid=lambda g, c: 8 // c.BLOCK)
    op = operation(solver, lambda rng: {"x": rng.random(8, "f4")}, lambda a: {"x": 2 * a["x"]})
    assert interpreted(tmp_path, op) == ["ok", "ok"]


def test_the_kernels_own_list_is_pruned_as_triton_would_with_heuristics_above_and_below():
    def early(configs, named, **keywords):
        assert keywords["HALF"] is False and "EVEN" not in named
        return [one for one in configs if one.kwargs["ROWS"] <= named["rows"]]

    pruning = {"early_config_prune": early, "perf_model": lambda ROWS, **_: -ROWS, "top_k": 2}
    below = triton.heuristics({"EVEN": lambda a: a["rows"] % a["ROWS"] == 0})(column_sums)
    tuned = triton.autotune([*rows(4, 8, 32), *rows(16, maxnreg=64)], [], pruning)(below)
    op = summing(triton.heuristics({"HALF": lambda a: a["x"].dtype != tl.float32 or a["x"].element_size() < 4})(tuned))
    build = build_of(op, typical_gpu())

    kept = [index for index in build.space.indices() if build.constraint.allows(G, index)]
    usual = {"num_warps": 4, "num_stages": 3}
    assert list(map(build.space.config, kept)) == [{"ROWS": 8, **usual}, {"ROWS": 16, **usual, "maxnreg": 64}]
    macros = [dict(build.compile_job(build.defines(G), index).macros) for index in kept]
    assert [(one["EVEN"], one.get("-maxnreg")) for one in macros] == [("[true]", None), ("[false]", "[64]")]
    spec = CurrentSpec(op)
    assert "prunes it" in spec.fault(INTERPRETER.id, {}, next(spec.defaults(INTERPRETER.id, {}, None)))


def test_a_spec_that_defines_what_the_autotuner_sets_does_not_take_its_list():
    kernel = triton.autotune(rows(8, 16), [])(column_sums)
    fixed, tuned = (summing(kernel, defines=lambda g, name=name: {name: g.n}).solvers[0] for name in ("ROWS", "EVEN"))
    assert (fixed.params, tuned.params["ROWS"]) == ({}, (8, 16))


@pytest.mark.parametrize(
    ("more", "defines"),
    [
        ({"ROWS": np.int32(8)}, None),
        ({"by_position": np.int32(8)}, None),
        ({}, lambda g: {"ROWS": {"small": 8}[g.size]}),
    ],
)
def test_a_spec_that_sets_the_autotuners_constants_is_built_as_if_there_were_no_list(more, defines):
    def build(kernel):
        return build_of(
            wt.Operation(
                name="op",
                fields={"size": str},
                shapes=[{"size": "small"}],
                arguments=lambda g, rng: {"out": np.zeros(4), "x": rng.random((24, 4)), "rows": np.int32(24), **more},
                reference=lambda g, a: {"out": a["x"].sum(0)},
                solvers=[wt.Triton(name="t", kernel=kernel, grid=lambda g, c: 3, defines=defines)],
            )
        )

    g = wt.Values({"size": "small"})
    tuned, plain = build(triton.autotune(rows(4, 16), [], reset_to_zero=["out"])(column_sums)), build(column_sums)
    assert (tuned.id, tuned.solver.params, tuned.launches(g, 0)) == (plain.id, {}, plain.launches(g, 0))
    assert tuned.compile_job(tuned.defines(g), 0) == plain.compile_job(plain.defines(g), 0)


def test_none_is_tritons_default_for_an_option():
    build = build_of(summing(column_sums, params={"ROWS": [8], "maxnreg": [None, 32]}), typical_gpu())
    assert ["-maxnreg" in dict(build.compile_job(build.defines(G), n).macros) for n in (0, 1)] == [False, True]


@triton.jit
def scale(target, source, by, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, by * tl.load(source + at))


@triton.jit
def relu(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), tl.maximum(tl.load(x + tl.arange(0, N)), 0))


def layer_launches(g, c, a):
    return [
        wt.TritonLaunch(scale, 64 // c.BLOCK, a["middle"], a["x"], a["by"], **c),
        wt.TritonLaunch(relu, 1, a["middle"], N=a["x"].numel()),
        wt.TritonLaunch(scale, lambda meta: (64 // meta["BLOCK"],), source=a["middle"], target=a["out"], by=3.0, **c),
    ]


def layer(launch=layer_launches, **solver):
    def arguments(rng):
        outputs = {name: wt.Out(64, "f4") for name in ("out", "middle")}
        return outputs | {"x": rng.standard_normal(64, "f4"), "by": np.float32(rng.random())}

    def reference(a):
        return {"middle": (middle := np.maximum(a["by"] * a["x"], 0)), "out": 3 * middle}

    solver = {"kernel": [scale, relu], "params": {"BLOCK": [16, 32]}} | solver
    return operation(wt.Triton(name="t", launch=launch, **solver), arguments, reference)


def test_each_launch_has_its_own_kernel_grid_and_arguments(tmp_path):
    assert interpreted(tmp_path, layer()) == ["ok", "ok"]
    out, middle, x = np.empty(64, "f4"), np.empty(64, "f4"), np.arange(-32, 32, dtype="f4")
    bind(layer(), "t", {"BLOCK": 32}, {}, INTERPRETER)(out, middle, x, -2.0)
    assert out.tolist() == np.maximum(-6 * x, 0).tolist()


def simulate_scale(launch):
    assert launch.grid == (4, 1, 1)
    launch.array(0, "f4", 64)[...] = launch.scalar(2, "f4") * launch.array(1, "f4", 64)
    return 5.0


def simulate_relu(launch):
    np.maximum(x := launch.array(0, "f4", 64), 0, out=x)
    return 2.0


@pytest.mark.slow
def test_a_gpu_times_the_launches_together_and_a_program_makes_them_all(monkeypatch, tmp_path):
    stub_gpu.install(monkeypatch).teach(scale=simulate_scale, relu=simulate_relu)
    (outcome,) = Rank(tmp_path, layer(), CudaBackend()).run(0)
    assert outcome.time_us == pytest.approx(12, abs=1), outcome.detail

    out, middle, x = (to_device(np.arange(-32, 32, dtype="f4")) for _ in range(3))
    bind(layer(), "t", {"BLOCK": 16}, {}, stub_gpu.device())(out, middle, x, 2.0)
    assert out.get().tolist() == np.maximum(6 * x.get(), 0).tolist()


@pytest.mark.slow
def test_a_hooks_fill_compiles_for_a_gpu():
    build = build_of(ZEROED["reset_to_zero"], typical_gpu())
    compiled = compile_once(job := build.compile_job(build.defines(G), 0))
    assert list(kernels_in(job, compiled.binary)) == ["warptune_fill", "column_sums"], compiled.log


@triton.jit
def negate_tiles(out, x, ROWS: tl.constexpr):
    out.store([tl.program_id(0) * ROWS, 0], -x.load([tl.program_id(0) * ROWS, 0]))


def negating(**solver):
    def arguments(rng):
        return {"out": wt.Out((24, 16), "f4"), "x": rng.random((24, 16), "f4")}

    return operation(wt.Triton(name="t", kernel=negate_tiles, **solver), arguments, lambda a: {"out": -a["x"]})


def by_descriptors(g, c, a):
    descriptors = (TensorDescriptor.from_tensor(a[name], [c.ROWS, 16]) for name in ("out", "x"))
    return wt.TritonLaunch(negate_tiles, triton.cdiv(24, c.ROWS), *descriptors, **c)


def describe(g, c, a, rows=None):
    return {name: TensorDescriptor.from_tensor(a[name], [rows or c.ROWS, 16]) for name in ("out", "x")}


def set_blocks(arguments):
    for name in ("out", "x"):
        arguments[name].block_shape = [arguments["ROWS"], 16]


def tiles(g, c):
    return triton.cdiv(24, c.ROWS)


DESCRIBED = {
    "launch": negating(params={"ROWS": [16, 8]}, launch=by_descriptors),
    "prepare": negating(params={"ROWS": [16, 8]}, prepare=describe, grid=tiles),
    "hook": negating(configs=rows(16, 8, pre_hook=set_blocks), prepare=partial(describe, rows=1), grid=tiles),
}


@pytest.mark.parametrize("op", DESCRIBED.values(), ids=DESCRIBED)
def test_descriptors_from_the_host_are_interpreted(tmp_path, op):
    assert interpreted(tmp_path, op) == ["ok", "ok"]
    out = np.empty((24, 16), "f4")
    bind(op, "t", op.solvers[0].default, {}, INTERPRETER)(out, np.ones_like(out))
    assert (out == -1).all()


@pytest.mark.slow
def test_without_tma_a_descriptor_is_passed_as_the_jit_takes_it_apart():
    build = build_of(DESCRIBED["launch"], typical_gpu("sm_80"))
    symbols, cubin = nvrtc.unpack(compile_once(build.compile_job(build.defines(G), 0)).binary)
    passed = build.launches(G, 0)[0].parameters([np.uint64(0)] * 2, None)
    assert [one.itemsize for one in passed] == parameter_sizes(cubin, symbols["negate_tiles"])


@pytest.mark.slow
def test_with_tma_a_descriptor_is_passed_as_a_tensor_map(monkeypatch):
    seen = []
    stub_gpu.install(monkeypatch).teach(negate_tiles=lambda launch: seen.extend(map(bytes, launch.values)) or 1.0)
    out, x = (to_device(np.ones((24, 16), "f4")) for _ in range(2))
    bind(DESCRIBED["launch"], "t", {"ROWS": 16}, {}, stub_gpu.device())(out, x)

    assert list(map(len, seen)) == [*[128, 4, 4, 8, 8] * 2, 8, 8]
    address, _, *layout = struct.unpack_from("8Q", seen[5])
    assert (address, layout) == (
        x.data.ptr,
        [7, 16, 24, 64, 16, 16],
    )  # float32; shape, strides and box, last axis first
    assert struct.unpack("iiqq", b"".join(seen[6:10])) == (24, 16, 16, 1)


@triton.jit
def gather(target, source, order, bias, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(order + at)
    value = tl.load(source + index, index >= 0)
    tl.store(target + at, value if bias is None else value + tl.load(bias), at < count)


def test_launches_share_prepared_tables_and_scratch_and_take_none(tmp_path):
    def prepare(g, c, a):
        padded = np.pad(a["order"], (0, -10 % c.BLOCK), constant_values=-1)
        return {"padded": padded, "middle": wt.Out(10, "f4"), "count": (a["order"] >= 0).sum()}

    def launch(g, c, a):
        pairs, grid = [("middle", "x"), ("out", "middle")], len(a["padded"]) // c.BLOCK
        return [
            wt.TritonLaunch(gather, grid, a[to], a[of], a["padded"], a["bias"], a["count"], **c) for to, of in pairs
        ]

    op = operation(
        wt.Triton(name="t", kernel=gather, params={"BLOCK": [4, 8]}, prepare=prepare, launch=launch),
        lambda rng: {"out": wt.Out(10, "f4"), "x": rng.random(10, "f4"), "order": rng.permutation(10), "bias": None},
        lambda a: {"out": a["x"][a["order"]][a["order"]]},
    )
    assert interpreted(tmp_path, op) == ["ok", "ok"]
    out, x = np.empty(10, "f4"), np.arange(10, dtype="f4")
    bind(op, "t", {"BLOCK": 8}, {}, INTERPRETER)(out, x, np.roll(np.arange(10), 1), None)
    assert out.tolist() == np.roll(x, 2).tolist()


@triton.jit
def mark(out, order, found, count):
    if tl.program_id(0) < count:
        tl.store(out + tl.load(found + tl.program_id(0)), 1)


def marking(grid):
    """Two of its flags are set in every dataset, though a caller may set more."""

    def prepare(g, c, a):
        found = np.flatnonzero(a["flags"])
        return {"found": found, "count": np.int32(len(found))}

    def launch(g, c, a):
        return wt.TritonLaunch(mark, grid(a), *a.values())

    op = operation(
        wt.Triton(name="t", kernel=mark, prepare=prepare, launch=launch),
        lambda rng: {"out": np.zeros(4, "i4"), "flags": rng.permutation([0, 0, 1, 1])},
        lambda a: {"out": a["flags"]},
    )
    return bind(op, "t", {}, {}, INTERPRETER)


@pytest.mark.parametrize("grid", [lambda a: len(a["found"]), lambda a: lambda meta: (meta["count"] + 0,)])
def test_a_grid_is_not_used_for_a_caller_whose_prepared_arguments_would_give_another(grid):
    out, flags = np.zeros(4, "i4"), np.array([1, 0, 1, 1])
    with pytest.raises(wt.WarptuneError, match=r"found depends on the inputs|unsupported operand"):
        marking(grid)(out, flags)
    marking(grid)(out, np.array([1, 0, 0, 1]))
    assert out.tolist() == [1, 0, 0, 1]
    marking(lambda a: len(a["flags"]))(out, flags)
    assert out.tolist() == [1, 0, 1, 1]


@triton.heuristics({"PITCH": lambda a: a["out"].stride(0)})
@triton.jit
def add_rows(out, x, PITCH: tl.constexpr, ROWS: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, 2)
    tl.atomic_add(out + PITCH * row + column, tl.load(x + 2 * row + column))


def test_a_view_is_zeroed_without_its_gaps_and_is_not_taken_to_be_aligned(tmp_path):
    op = operation(
        wt.Triton(name="t", kernel=add_rows, configs=rows(4, pre_hook=zero), grid=lambda g, c: 1),
        lambda rng: {"out": rng.random((4, 5), "f4")[:, 1:3], "x": rng.random((4, 2), "f4")},
        lambda a: {"out": a["x"]},
        keep_strides=True,
    )
    assert interpreted(tmp_path, op) == ["ok"]
    build = build_of(op, typical_gpu())
    macros = dict(build.compile_job(build.defines(G), 0).macros)
    assert (macros["1:out"], macros["1:x"]) == ("*fp32 ", "*fp32 D")


def launching(*arguments, **named):
    return lambda: layer(lambda g, c, a: wt.TritonLaunch(scale, 1, a["out"], *arguments, **named))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layer(kernel=scale), "launch starts relu. Add it to the list"),
        (lambda: layer(None, grid=lambda g, c: 1), "several kernels need launch"),
        (lambda: layer(grid=lambda g, c: 1), "Remove grid and defines, or launch"),
        (lambda: layer(lambda g, c, a: wt.Launch(1, 1)), "must return a wt.TritonLaunch"),
        (lambda: layer(lambda g, c, a: 2 * a["by"]), "unsupported operand"),
        (lambda: layer(lambda g, c, a: len(a["y"]), prepare=lambda g, c, a: {"y": a["x"][a["x"] > 0]}), "Pad it"),
        (launching(BLOCK=8), "gives scale no source, by"),
        (launching(target=None), "its target twice"),
        (launching(BLOK=8), "Did you mean 'BLOCK'"),
        (launching(np.ones(3), 1, 8), "source is an array that is none of the arguments"),
        (lambda: summing(column_sums, configs=rows(8, pre_hook=lambda a: a["out"].copy_(0))), "no 'copy_' here"),
        (lambda: summing(column_sums, configs=[triton.Config({"ROW": 8})]), "Did you mean 'ROWS'"),
        (lambda: summing(column_sums, configs=[{"EVEN": True}, {"ROWS": 8}]), "lacks ROWS"),
        (
            lambda: summing(triton.autotune(rows(8), [])(column_sums), prepare=lambda g, c, a: {"ROWS": a["rows"]}),
            "params={}",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(wt.WarptuneError, match=message):
        build = build_of(make())
        build.launches(G, build.default)
