"""What a recording keeps of a launch, and how its configs vote. In this process, with no Ray."""

import itertools
import json
import random
import types

import numpy as np
import pytest
import triton
import triton.language as tl

import warptune as wt
from support.triton_kernels import Tensor
from warptune.interception import recording
from warptune.interception.kernels import Kernel
from warptune.interception.sites import Site
from warptune.orchestrator import debug_trial
from warptune.orchestrator.model.options import Options
from warptune.storage.shapes import Shape
from warptune.tasks.core.values import grouped
from warptune.tasks.recordings import arrays, folder
from warptune.tasks.spec.dataset import Witness
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.triton import compat

N = 40


def record(place, function, blocks, *arguments, n=N, **config):
    """Records one launch, which computes nothing. Gives what the user is told."""
    configs = [triton.Config({"BLOCK": one}, 1 << blocks[:at].count(one), **config) for at, one in enumerate(blocks)]
    tuner, said = triton.autotune(configs, [])(function), []
    kernel = Kernel(tuner, tuner, tuner.run)
    kernel.is_interpreted = True
    site = Site(kernel, recording.Recorder(place, said.append))
    site.start = lambda *_: None
    folder.create(place)
    site.run(arguments, {"grid": lambda meta: (triton.cdiv(n, meta["BLOCK"]),), "warmup": False})
    return said


def statuses(place, say=print):
    (operation,) = load_spec(place)
    workload, found = {operation: [Shape(operation.shapes[0])]}, {}
    for config in operation.solvers[0].configs:
        named = {name: str(value) for name, value in config.items()}
        trial = debug_trial.choose(workload, named, Options(device="interpreter"), say)
        found[config["BLOCK"]] = trial.measure(trial.compile().binary, say).status
    return found


def judged(place):
    """The blocks of the wrong configs, and what the user is told."""
    said = []
    return [block for block, status in statuses(place, said.append).items() if status != "ok"], " ".join(said)


@triton.jit
def padded(out, x, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < 40, other=0.0) + at, mask=at < (LIMIT if BLOCK == 16 else 64))


@pytest.mark.parametrize(
    ("start", "limit", "wrong"),
    [(7.0, 64, []), (7.0, 39, [16]), (0.0, 40, [64])],
    ids=["padding is free", "a skipped element is not", "nor is writing over the program's zeros"],
)
def test_configs_may_differ_in_what_they_leave_unwritten(tmp_path, start, limit, wrong):
    out, x = Tensor(np.full(64, start, "f4")), Tensor(np.linspace(1, 2, N, dtype="f4"))
    assert record(tmp_path, padded, (8, 16, 64), out, x, limit) == []
    found, said = judged(tmp_path)
    assert found == wrong and ("taken for padding" in said) == bool(start)


@triton.jit
def two_results(out, negated, x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < 40)
    tl.store(out + at, 2 * values, mask=at < 40)
    tl.store(negated + at, -values, mask=at < (39 if BLOCK == 16 else 40))


@pytest.mark.parametrize(
    ("x", "out", "negated"),
    [(1.5, 9, -1.5), (1.5, 3, -1.5), (0, 9, 9), (0, 0, 0)],
    ids=["one output is already right", "both are", "the input is zeros", "everything is"],
)
def test_the_programs_data_does_not_hide_a_fault(tmp_path, x, out, negated):
    record(tmp_path, two_results, (8, 16, 64), *(Tensor(np.full(N, one, "f4")) for one in (out, negated, x)))
    assert judged(tmp_path)[0] == [16]


@triton.jit
def scaled(out, x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < 40) * (3 if BLOCK == 64 else 2), mask=at < 40)


def test_a_fault_gets_no_more_votes_for_being_listed_with_more_warps(tmp_path, monkeypatch):
    # As on a GPU, where each has a binary of its own.
    monkeypatch.setattr("warptune.orchestrator.planning.witnesses.grouped", by_binary_apart)
    record(tmp_path, scaled, (16, 64, 64, 64), Tensor(np.ones(N, "f4")), Tensor(np.linspace(1, 2, N, dtype="f4")))
    wrong, said = judged(tmp_path)
    assert wrong == [64] and "no result has a majority" in said


def by_binary_apart(items, key):
    return grouped(items, lambda one: one.config if isinstance(one, Witness) else key(one))


@triton.jit
def partial_sums(out, x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, mask=at < 40, other=0.0)))


@pytest.mark.parametrize("start", [0, 7])
def test_a_result_for_each_block_is_not_called_a_bug(tmp_path, start):
    record(tmp_path, partial_sums, (16, 64, 128), Tensor(np.full(3, start, "f4")), Tensor(np.ones(N, "f4")))
    wrong, said = judged(tmp_path)
    assert wrong == [64, 128] and "a result for each block" in said and "BUG" not in said


@triton.jit
def queued(out, count, BLOCK: tl.constexpr):
    for at in range(tl.program_id(0) * BLOCK, (tl.program_id(0) + 1) * BLOCK):
        tl.store(out + tl.atomic_add(count, 1), at)


def test_a_result_that_depends_on_the_order_of_blocks_condemns_no_config(tmp_path, monkeypatch):
    rng = random.Random(0)
    as_on_a_gpu = lambda *axes: sorted(itertools.product(*axes), key=lambda _: rng.random())  # noqa: E731
    monkeypatch.setattr(compat.interpreter, "itertools", types.SimpleNamespace(product=as_on_a_gpu))
    record(tmp_path, queued, (2, 4), Tensor(np.zeros(N, "i4")), Tensor(np.zeros(1, "i4")))
    with pytest.raises(wt.WarptuneError, match="another result in each call"):
        statuses(tmp_path)


def test_recording_again_takes_an_edited_list(tmp_path):
    out = Tensor(np.ones(N, "f4"))
    for blocks in ((8, 16), (16, 32), (16, 32)):
        assert record(tmp_path, scaled, blocks, out, out) == []
    (operation,) = load_spec(tmp_path)
    assert [config["BLOCK"] for config in operation.solvers[0].configs] == [16, 32]
    assert list(operation.weights.values()) == [3]


def test_an_edited_kernel_is_added_under_a_name_that_the_user_is_told(tmp_path):
    out, edited = Tensor(np.ones(N, "f4")), triton.jit(padded.fn)
    edited.__name__ = "scaled"
    assert record(tmp_path, scaled, (8, 16), out, out) == []
    (said,) = record(tmp_path, edited, (8, 16), out, out, 40)
    assert f"is added as {load_spec(tmp_path)[1].name}." in said
    assert record(tmp_path, edited, (8, 16), out, out, 40) == []


def test_an_empty_launch_is_not_recorded(tmp_path):
    nothing = Tensor(np.ones(0, "f4"))
    assert record(tmp_path, scaled, (8, 16), nothing, nothing, n=0) == []
    assert folder.kernels_in(tmp_path) == []


def test_what_a_hook_keeps_elsewhere_is_of_the_config_that_runs(tmp_path):
    out, kept = Tensor(np.ones(N, "f4")), {}
    record(tmp_path, scaled, (8, 16), out, out, pre_hook=lambda a: kept.update(block=a["BLOCK"]))
    assert kept == {"block": 8}


def test_any_name_is_added_to_an_edited_spec_as_text(tmp_path, monkeypatch):
    out = Tensor(np.ones(N, "f4"))
    record(tmp_path, scaled, (8, 16), out, out)
    (tmp_path / "spec.py").write_text((tmp_path / "spec.py").read_text() + "# no end of line")
    monkeypatch.setattr(partial_sums, "__name__", '../a")\nb<16>')
    record(tmp_path, partial_sums, (8, 16), out, out)
    assert [one.name for one in load_spec(tmp_path)] == ["scaled", "___a___b_16_"]


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("kernel.json", lambda text: text.replace(b'"id"', b'"di"')),
        ("kernel.json", lambda text: json.dumps(json.loads(text) | {"code": "["}).encode()),
        ("*/launch.json", lambda text: text[:50]),
        ("*/arrays.npz", lambda text: text[:-9]),
    ],
)
def test_a_damaged_recording_is_named(tmp_path, file, edit):
    out = Tensor(np.ones(N, "f4"))
    record(tmp_path, scaled, (8, 16), out, out)
    (path,) = tmp_path.glob(f"kernels/scaled/{file}")
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(wt.WarptuneError, match=r"kernels/scaled/\S+ cannot be read"):
        load_spec(tmp_path)


def test_a_hook_that_cannot_be_data_is_named(tmp_path):
    out = Tensor(np.ones(64, "f4"))
    said = record(tmp_path, padded, (8, 16), out, out, 1, pre_hook=lambda a: a["out"].array[: a["BLOCK"]].fill(0))
    assert len(said) == 1 and "padded is left out" in said[0] and "pre_hook depends on the config" in said[0]
    with pytest.raises(wt.WarptuneError, match="lists no kernel"):
        load_spec(tmp_path)


def test_indices_and_masks_are_exact_and_large_floats_are_alike():
    rng = np.random.default_rng(0)
    given = {
        "index": rng.permutation(200_000),
        "mask": np.where(rng.random((400, 500)) < 0.3, -np.inf, 0).astype("f4"),
        "decay": -rng.random((4000, 50)).cumsum(1).astype("f4"),
    }
    places, values = arrays.save({name: Tensor(one) for name, one in given.items()}, True)
    restored = arrays.restore(arrays.layouts_of(places), arrays.as_archive(values), rng)

    assert all(np.array_equal(restored[name], given[name]) for name in ("index", "mask"))
    assert values["decay"].size <= 65_536 and (np.diff(restored["decay"]) <= 0).all()
    assert restored["decay"].mean() == pytest.approx(given["decay"].mean(), rel=0.3)
