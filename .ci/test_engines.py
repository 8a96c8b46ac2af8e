"""The built-in moe with the kernels and loaders of the releases that .ci/engines unpacks."""

import json
import os
from pathlib import Path

import pytest
import triton

import warptune as wt
from support.moe_layers import DEEPSEEK, LAYERS, MIXTRAL, QWEN3, TINY, check, geometry, with_wrong_routing, write_config
from support.perfdb_records import write_run
from support.tuned import tuned
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.exporting import prepare_export
from warptune.storage.shapes import Overrides, read_shapes
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.builtins.moe import engines
from warptune.tasks.core.devices import devices_of, parse_device
from warptune.tasks.spec.loading import load_spec

H100, H200 = (parse_device(f"NVIDIA {name} (sm_90, 132 SMs)") for name in ("H100 80GB HBM3", "H200"))
MI300X = parse_device("gfx942130 (gfx942, 304 CUs)")
RELEASES = ("vllm-0.35.0", "vllm-0.11.0", "sglang-1.0.1")


@pytest.fixture(params=RELEASES)
def moe(request, monkeypatch, tmp_path):
    """As if that release were installed."""
    monkeypatch.syspath_prepend(Path(os.environ["ENGINES"], request.param))
    monkeypatch.delenv(engines.VARIABLE, raising=False)
    monkeypatch.setenv("WARPTUNE_CACHE_DIR", str(tmp_path / "cache"))
    (operation,) = load_spec("moe")
    assert engines.find_engine().title == request.param.replace("-", " ")
    return operation


def loaded(folder, device, g, monkeypatch):
    """What the engine's own `get_moe_configs` finds."""
    monkeypatch.setenv("SGLANG_MOE_CONFIG_DIR", str(folder))
    engines._chooser.cache_clear()
    source = engines._chooser(str(engines.find_engine().chooser), device)
    source._scope["envs"] = settings = engines._Unset()
    settings.VLLM_TUNED_CONFIG_FOLDER = str(folder)
    return source.function("get_moe_configs")(g.E, g.N, g.dtype if "fp8" in g.dtype else None, g.block_n, g.block_k)


def layer_of(folder, moe, model, **values):
    return wt.Values(
        read_shapes(write_config(folder, model), "moe", moe.fields, Overrides({}, values)).shapes[0].geometry
    )


def test_the_kernel_matches_the_reference_and_a_wrong_table_is_caught(tmp_path, moe):
    outcomes = {name: check(tmp_path, moe, layer) for name, layer in LAYERS.items()}
    assert {name: one.detail for name, one in outcomes.items() if one.status != "ok"} == {}
    assert check(tmp_path, with_wrong_routing(moe), TINY).status == "wrong_result"


def test_a_tiny_layer_is_tuned_and_the_engine_loads_its_file(tmp_path, moe, monkeypatch):
    solver, g, device = moe.solvers[0], geometry(moe, TINY | {"M": 3}), devices_of("interpreter")[0]
    result = wt.tune("moe", shapes=dict(g), db=tmp_path / "db", device="interpreter", strategy="random", budget=3)
    db = PerfDb.open(tmp_path / "db")
    (final,) = db.finals()
    assert not result.failures
    assert [json.loads(final.contestants[final.default].config)] == solver.baselines(g, device)

    prepare_export(db, f"{tmp_path}/out/", solver.name).write()
    configs = loaded(tmp_path / "out", device, g, monkeypatch)
    assert configs == {3: result.winners[0].entry.config}
    assert configs[3].keys() <= {*solver.kernel.arg_names, "num_warps", "num_stages"}
    assert solver.name == "vllm" or (tmp_path / f"out/configs/triton_{triton.__version__.replace('.', '_')}").is_dir()
    with pytest.raises(wt.WarptuneError, match=r"was tuned on .* --force"):
        prepare_export(db, f"{tmp_path}/out/", {"vllm": "sglang", "sglang": "vllm"}[solver.name])


def test_real_sizes_compile(tmp_path, moe):
    build, builder = make_build(moe, moe.solvers[0], H100), LocalBuilder(tmp_path)
    for g in (layer_of(tmp_path, moe, MIXTRAL, tp=2, M=512), layer_of(tmp_path, moe, DEEPSEEK, tp=8, M=1)):
        config = build.space.index(build.solver.defaults_for(H100, g)[0])
        compiled = builder.compile(build.compile_job(build.defines(g), config))
        assert compiled.binary, compiled.log


@pytest.mark.parametrize(("model", "tp", "device"), [(MIXTRAL, 2, H100), (QWEN3, 8, H100), (DEEPSEEK, 8, H200)])
def test_real_models_get_the_shipped_names_and_meet_the_shipped_configs(tmp_path, moe, monkeypatch, model, tp, device):
    solver, g = moe.solvers[0], layer_of(tmp_path, moe, model, tp=tp)
    ours = solver.default | {"num_stages": 7}
    write_run(tmp_path / "db", *tuned(moe.fields, [dict(g)], [(solver.name, ours)], lambda *_: 1.0, device=device.id))
    release = prepare_export(PerfDb.open(tmp_path / "db"), f"{tmp_path}/out/", solver.name)
    release.write()
    assert loaded(tmp_path / "out", device, g, monkeypatch) == {1: ours}

    shipped, _ = solver.baselines(g, device)
    assert solver.refusal(device, g, wt.Values(shipped)) == ""
    if solver.name == "vllm":
        file = engines.find_engine().chooser.with_name("configs") / release.path.name
        assert shipped.items() <= json.loads(file.read_text())["1"].items()


def test_on_amd_a_shipped_config_is_timed_and_published_with_its_options(tmp_path, moe, monkeypatch):
    solver, g = moe.solvers[1], layer_of(tmp_path, moe, MIXTRAL, tp=8)
    shipped, default = solver.baselines(g, MI300X)
    assert shipped["matrix_instr_nonkdim"] == 16
    assert [solver.refusal(MI300X, g, wt.Values(one)) for one in (shipped, default)] == ["", ""]
    build = make_build(moe, solver, MI300X)
    compiled = LocalBuilder(tmp_path).compile(build.compile_job(build.defines(g), build.space.index(shipped)))
    assert compiled.binary, compiled.log

    ours, engine = shipped | {"waves_per_eu": 4}, moe.solvers[0].name
    write_run(tmp_path / "db", *tuned(moe.fields, [dict(g)], [(solver.name, ours)], lambda *_: 1.0, device=MI300X.id))
    prepare_export(PerfDb.open(tmp_path / "db"), f"{tmp_path}/out/", engine).write()
    assert loaded(tmp_path / "out", MI300X, g, monkeypatch) == {1: ours}
