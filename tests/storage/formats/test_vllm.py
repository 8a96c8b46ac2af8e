"""`publish --format vllm`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from support.perfdb_records import GPU, write_run
from support.projects import Project
from support.tuned import tuned
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.sglang import prepare_sglang
from warptune.storage.formats.vllm import prepare_vllm
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.fields import Field

SAMPLES = Path(__file__).parents[4] / "shared/formats/vllm-moe"
SMALL = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 4}
LARGE = SMALL | {"BLOCK_SIZE_M": 128}
LAYER = {"E": 8, "N": 7168, "K": 4096}


def make_db(path, layers=(LAYER,), counts=(1, 4, 16, 64, 256, 1024, 4096), configs=(SMALL, LARGE), tokens="M", **more):
    def time_us(geometry, solver, config):
        return 1.0 if config == configs[0 if geometry[tokens] < 100 else -1] else 2.0

    geometries = [{tokens: count} | layer for layer in layers for count in counts]
    fields = {name: Field(type(value)) for name, value in geometries[0].items()}
    write_run(path, *tuned(fields, geometries, [("moe", config) for config in configs], time_us, **more))
    return PerfDb.open(path)


def test_a_folder_gets_vllms_name_and_keys_in_numeric_order(tmp_path):
    make_db(tmp_path / "db")
    out, err = Project(tmp_path).run("publish", "db", "-o", "configs/", "--format", "vllm", "--json")

    name = "configs/E=8,N=7168,device_name=NVIDIA_H100.json"
    assert (json.loads(out)["path"], err) == (name, "")
    expected = [(str(4**n), SMALL if n < 4 else LARGE) for n in range(7)]
    assert list(json.loads((tmp_path / name).read_text()).items()) == expected


@pytest.mark.parametrize(
    ("device", "fields", "ending"),
    [
        ("NVIDIA H200 NVL", {"dtype": "bfloat16", "block_n": 0, "block_k": 0}, "NVIDIA_H200.json"),
        ("NVIDIA GH200 480GB", {"dtype": "float32"}, "NVIDIA_GH200_480GB,dtype=float32.json"),
        (
            "A/../B (x)",
            {"dtype": "fp8_w8a8", "block_n": 128, "block_k": 64},
            "A_.._B_(x),dtype=fp8_w8a8,block_shape=[128,64].json",
        ),
    ],
)
def test_names(tmp_path, device, fields, ending):
    db = make_db(tmp_path / "db", [{"e": 4, "n": 96} | fields], tokens="tokens", device=f"{device} (sm_90, 132 SMs)")
    assert prepare_vllm(db, str(tmp_path)).path == tmp_path / f"E=4,N=96,device_name={ending}"


def test_a_wrong_name_and_gaps_are_warned_of(tmp_path):
    misnamed, gaps = prepare_vllm(make_db(tmp_path / "db", counts=(8, 16, 512)), str(tmp_path / "moe.json")).warnings
    assert "only as E=8,N=7168,device_name=NVIDIA_H100.json" in misnamed
    assert "below 8 or between 16 and 512 or above 512" in gaps


def test_one_of_several_layers_is_chosen_by_shape(tmp_path):
    db = make_db(tmp_path / "db", [LAYER, LAYER | {"K": 64}, LAYER | {"E": 16}])
    with pytest.raises(StorageError, match=r"holds one layer.* --where: E=16,N=7168,K=4096; E=8,N=7168,K=4096"):
        prepare_vllm(db, str(tmp_path))
    assert prepare_vllm(db, str(tmp_path), geometry={"E": ["16"]}, device=GPU).path.name.startswith("E=16,")


@pytest.mark.parametrize(
    ("db", "options", "message"),
    [
        ({"tokens": "rows"}, {}, "no integer field named M"),
        ({"layers": [{"K": 1}]}, {}, "needs the fields E"),
        ({"layers": [LAYER | {"dtype": "../x"}]}, {}, "vLLM has no dtype '../x'"),
        ({"configs": [SMALL, {}]}, {}, "M=256,.* lacks BLOCK_SIZE_M"),
        ({"configs": [SMALL | {"num_stage": 2}]}, {}, "Did you mean 'num_stages'"),
        ({"configs": [SMALL | {"num_stages": True}]}, {}, "needs whole numbers"),
        ({}, {"solver": "other"}, "the winner is moe, not other"),
        ({}, {"geometry": {"E": "3"}}, "no layer to write that fits --where"),
    ],
)
def test_a_db_that_does_not_fit_is_refused(tmp_path, db, options, message):
    with pytest.raises(StorageError, match=message):
        prepare_vllm(make_db(tmp_path / "db", **db), str(tmp_path), **options)


def test_the_gate_keeps_token_counts_and_files_that_are_not_vllms(tmp_path):
    db, file = make_db(tmp_path / "db"), tmp_path / "moe.json"
    for counts, passes in [((1, 4), True), ((1, 2), False)]:
        file.write_text(json.dumps({"triton_version": "3.5.1"} | dict.fromkeys(counts, LARGE)))
        assert prepare_vllm(db, str(file)).passes == passes
    for text in ("[1]", '{"format": 1}', '{"1": 2}', "\xff", "[" * 100_000):
        file.write_text(text)
        with pytest.raises(StorageError, match=r"not vLLM's JSON.* --force"):
            prepare_vllm(db, str(file))
    assert prepare_vllm(db, str(file), force=True).passes


def test_energies_are_not_compared_with_a_file_that_has_none(tmp_path):
    start, *_, last = tuned({"M": Field(int)}, [{"M": 1}], [("moe", SMALL)], lambda *_: 1.0)
    frugal = replace(last, objective="energy", contestants=(replace(last.contestants[0], energy_uj=5.0),))
    write_run(tmp_path / "db", start, frugal)
    (file := tmp_path / "moe.json").write_text(json.dumps({1: LARGE}))

    changes = prepare_vllm(PerfDb.open(tmp_path / "db"), str(file)).diff

    assert ([change.kind for change in changes.changes], changes.mean_ratio) == (["incomparable"], None)


def test_a_snapshot_may_drop_only_token_counts_that_its_db_gained_later(tmp_path):
    make_db(tmp_path / "db", counts=(1,)).tag("v1")
    make_db(tmp_path / "db", counts=(2,))
    for counts, passes in [((1, 2), True), ((1, 2, 3), False)]:
        (file := tmp_path / "moe.json").write_text(json.dumps(dict.fromkeys(counts, SMALL)))
        assert prepare_vllm(PerfDb.open(f"{tmp_path}/db@v1"), str(file)).passes == passes


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared")
def test_vllms_own_files_come_out_with_their_names_and_contents(tmp_path):
    pattern = r"E=(\d+),N=(\d+),device_name=(.*?)(?:,dtype=(\w+))?(?:,block_shape=\[(\d+),(\d+)\])?\.json"
    for sample in SAMPLES.iterdir():
        e, n, device, dtype, block_n, block_k = re.fullmatch(pattern, sample.name).groups()
        layer = {"E": int(e), "N": int(n), "dtype": dtype or "float16"}
        layer |= {"block_n": int(block_n or 0), "block_k": int(block_k or 0)}
        configs = {key: one for key, one in json.loads(sample.read_text()).items() if key.isdigit()}
        geometries = [{"M": int(key)} | layer for key in configs]
        records = tuned(
            {name: Field(type(value)) for name, value in geometries[0].items()},
            geometries,
            [("moe", config) for config in configs.values()],
            lambda g, solver, config, configs=configs: 1.0 if config is configs[str(g["M"])] else None,
            device=f"{device.replace('_', ' ')} (sm_90, 132 SMs)",
        )
        write_run(tmp_path / sample.stem, *records)
        release = prepare_vllm(PerfDb.open(tmp_path / sample.stem), str(tmp_path))
        assert (release.path.name, json.loads(release.data)) == (sample.name, configs)


def test_split_k_is_written_where_vllm_needs_it_and_never_for_sglang(tmp_path):
    db = make_db(tmp_path / "db", [LAYER | {"dtype": "int4_w4a16"}])
    assert json.loads(prepare_vllm(db, str(tmp_path)).data)["1"] == SMALL | {"SPLIT_K": 1}
    db = make_db(tmp_path / "one", configs=[SMALL | {"SPLIT_K": 1}])
    assert json.loads(prepare_sglang(db, str(tmp_path)).data)["1"] == SMALL
    with pytest.raises(StorageError, match="a SPLIT_K that no kernel"):
        prepare_vllm(make_db(tmp_path / "two", configs=[SMALL | {"SPLIT_K": 2}]), str(tmp_path))


def test_what_an_older_vllm_would_miss_or_stop_at_is_warned_of(tmp_path):
    db = make_db(tmp_path / "db", [LAYER | {"dtype": "int4_w4a16"}], device="NVIDIA H200 NVL (sm_90, 132 SMs)")
    split, name = prepare_vllm(db, str(tmp_path)).warnings
    assert "SPLIT_K" in split and "calls it NVIDIA_H200_NVL" in name
    assert prepare_sglang(db, str(tmp_path)).warnings == []


def test_names_leave_out_what_the_engine_does(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPTUNE_DEVICE_LABEL", "300W")
    layer = LAYER | {"dtype": "int8_w8a8", "per_channel": True}
    db = make_db(tmp_path / "db", [layer], device="NVIDIA H200 NVL 300W (sm_90, 132 SMs)")
    assert prepare_vllm(db, str(tmp_path)).path.name == "E=8,N=7168,device_name=NVIDIA_H200.json"
    ending = "NVIDIA_H200_NVL,dtype=int8_w8a8,per_channel_quant=True.json"
    assert prepare_sglang(db, str(tmp_path)).path.name == f"E=8,N=7168,device_name={ending}"
