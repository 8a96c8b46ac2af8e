"""The built-in `moe` with our own kernel. .ci/test_engines.py has the engines'."""

import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import warptune as wt
from support.moe_layers import DEEPSEEK, LAYERS, MIXTRAL, TINY, check, geometry, with_wrong_routing, write_config
from warptune.orchestrator.model.options import Options
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.planning.preflight import preflight
from warptune.orchestrator.planning.workload import make_workload
from warptune.orchestrator.search.sampling import can_list
from warptune.tasks.arrays.layouts import shaped
from warptune.tasks.builtins.moe import kernel, routing
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.spec.space import space_of
from warptune.tasks.spec.tolerance import as_bytes


@pytest.fixture
def moe(monkeypatch):
    monkeypatch.setenv("WARPTUNE_MOE_KERNEL", "builtin")
    return load_spec("moe")[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_our_kernel_matches_the_reference(tmp_path, moe, layer):
    outcome = check(tmp_path, moe, LAYERS[layer])
    assert outcome.status == "ok", outcome.detail


def test_a_wrong_routing_table_is_caught(tmp_path, moe):
    assert check(tmp_path, with_wrong_routing(moe), TINY).status == "wrong_result"


@pytest.mark.parametrize("alignment", [routing.Alignment(), routing.Alignment(True), routing.Alignment(False, False)])
def test_tables_hold_each_pair_once_in_a_block_of_its_expert(moe, alignment):
    rng = np.random.default_rng(0)
    for _ in range(50):
        sizes = {"M": int(rng.integers(1, 80)), "E": int(rng.integers(2, 40)), "ep": int(rng.integers(1, 4))}
        g, block = geometry(moe, TINY | sizes), int(rng.choice([16, 64]))
        experts = routing.choose_experts(g)
        made = routing.tables(alignment, g, wt.Values({"BLOCK_SIZE_M": block}), {"topk_ids": experts})
        places = np.flatnonzero(made["sorted_ids"] < experts.size)
        pairs = made["sorted_ids"][places]
        assert sorted(pairs) == list(range(experts.size))
        assert places[-1] < made["padded"][0] <= len(made["sorted_ids"])
        assert (made["expert_ids"][places // block] == np.where(experts < g.E, experts, -1).ravel()[pairs]).all()


def test_skewed_routing_crowds_an_expert(moe):
    layers = (geometry(moe, TINY | {"M": 1024, "E": 64, "routing": one}) for one in ("uniform", "skewed"))
    uniform, skewed = (np.bincount(routing.choose_experts(g).ravel()).max() for g in layers)
    assert skewed > 4 * uniform


def summed_as_on_hopper(x, w):
    """A model of its FP8 instruction, which cuts 32 products and the sum so far to 14 bits of the largest."""

    def cut(values, largest):
        step = np.exp2(np.frexp(largest)[1] - 14.0)
        return np.trunc(values / step) * step

    total = np.zeros((len(x), len(w), 1))
    for start in range(0, x.shape[1], 32):
        terms = np.concatenate([x[:, None, start : start + 32] * w[None, :, start : start + 32], total], -1)
        total = cut(terms, np.abs(terms).max(-1, keepdims=True)).sum(-1, keepdims=True)
        total = cut(total, total)
    return total[..., 0]


def test_long_fp8_sums_leave_room_for_hoppers_error_and_none_for_a_lost_tile(moe):
    g = geometry(moe, {"M": 32, "E": 1, "N": 14336, "K": 32, "top_k": 1, "dtype": "fp8_w8a8"})  # Mixtral's N
    a = moe.arguments(g, np.random.default_rng(0))
    x, w = a["down_x"].astype(np.float32), a["down_w"][0].astype(np.float32)
    scale = a["down_x_scale"] * a["down_w_scale"] * a["topk_weights"]
    # Errors have long tails, and a real layer has millions of results.
    assert 20 * ((summed_as_on_hopper(x, w) - x @ w.T) * scale).std() < moe.atol
    assert not np.allclose(x[:, 64:] @ w[:, 64:].T * scale, x @ w.T * scale, moe.rtol, moe.atol)


def test_a_process_keeps_no_weights_after_making_them(moe):
    weights = weakref.ref(moe.arguments(geometry(moe, TINY), np.random.default_rng(0))["up_w"])
    assert weights() is None


def test_planning_a_real_model_makes_no_weights(tmp_path, moe):
    tracemalloc.start()
    try:
        config = write_config(tmp_path, DEEPSEEK)
        workload, _ = make_workload([moe], [config], values="M=64")
        (device_op,) = Planner(workload, Options(), print).device_ops(typical_gpu())
        assert preflight(device_op) == {}
        assert len(device_op.builds[0].launches(device_op.problems[0].g, device_op.builds[0].default)) == 2
        assert tracemalloc.get_traced_memory()[1] < 1e8  # of 11 GB
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_token_counts_share_binaries(tmp_path, moe):
    workload, _ = make_workload([moe], [write_config(tmp_path, MIXTRAL)], values="tp=2")
    (device_op,) = Planner(workload, Options(), print).device_ops(typical_gpu())
    build = device_op.builds[0]
    keys = {build.compile_job(problem.defines[0], build.default).key() for problem in device_op.problems}
    assert len(device_op.problems) == 18 and len(keys) <= 4


@pytest.mark.parametrize(
    ("arch", "layer", "options"),
    [
        ("sm_90", {}, []),
        ("gfx942", {}, ["waves_per_eu", "matrix_instr_nonkdim", "kpack"]),
        ("gfx942", {"dtype": "fp8_w8a8", "fp8": "float8_e4m3fnuz"}, ["waves_per_eu"]),
        ("gfx950", {}, ["waves_per_eu", "matrix_instr_nonkdim"]),
        ("gfx1201", {}, ["waves_per_eu"]),
    ],
)
def test_amds_options_are_searched_where_they_change_the_code(moe, arch, layer, options):
    gpu, g = typical_gpu(arch), geometry(moe, TINY | layer)
    (solver,) = (one for one in moe.solvers if not one.refusal(gpu, g))
    config = solver.default | {"BLOCK_SIZE_M": 32}

    def is_searched(name):
        return not solver.refusal(gpu, g, wt.Values(config | {name: solver.params[name][1]}))

    assert not solver.refusal(gpu, g, wt.Values(solver.default))
    assert can_list(space_of(solver))
    assert list(filter(is_searched, list(solver.params)[6:])) == options


def test_baselines_take_the_defaults_place(moe):
    moe.solvers[0].baselines = lambda g: [{"BLOCK_SIZE_N": 128, "BLOCK_SIZE_M": 32} | usual, {"BLOCK_SIZE_M": 8}]
    moe.solvers[0]._take_device.discard("baselines")
    usual = {name: moe.solvers[0].default[name] for name in ("BLOCK_SIZE_K", "num_warps", "num_stages")}
    (device_op,) = Planner(make_workload([moe], [TINY])[0], Options(), print).device_ops(typical_gpu())
    (valid,) = device_op.problems[0].defaults
    assert "BLOCK_SIZE_M=32,BLOCK_SIZE_N=128" in device_op.describe(valid)


def test_a_named_file_is_not_imported_and_an_unknown_parameter_is_refused(tmp_path, monkeypatch):
    source = "import absent_package\n" + Path(kernel.__file__).read_text()
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "new.py").write_text(source.replace("top_k: tl.constexpr,", "top_k: tl.constexpr, NEW=0,"))
    monkeypatch.setenv("WARPTUNE_MOE_KERNEL", str(tmp_path / "mine.py"))
    assert [solver.name for solver in load_spec("moe")[0].solvers] == ["kernel_file", "kernel_file_rocm"]
    for name, message in (("new.py", r"new\.py takes NEW"), ("none.py", "holds no engine")):
        monkeypatch.setenv("WARPTUNE_MOE_KERNEL", str(tmp_path / name))
        with pytest.raises(wt.WarptuneError, match=message):
            load_spec("moe")


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["bfloat16", "FP8 by block"])
def test_the_reference_on_a_gpu_is_the_hosts(any_gpu, moe, layer):
    import cupy

    g = geometry(moe, LAYERS[layer])
    given = {
        name: one for name, one in moe.arguments(g, np.random.default_rng(0)).items() if isinstance(one, np.ndarray)
    }
    found = moe.gpu_reference(g, {name: shaped(cupy.asarray(as_bytes(one)), one) for name, one in given.items()})
    for name, expected in moe.reference(g, given).items():
        np.testing.assert_allclose(found[name].get(), expected, atol=5e-3)
