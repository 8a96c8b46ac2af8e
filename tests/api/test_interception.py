"""What a recording keeps of a launch, and how its configs vote. In this process, with no Ray."""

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
from warptune.tasks.recordings import arrays, folder
from warptune.tasks.spec.loading import load_spec

N = 40


def record(place, function, blocks, *arguments, **config):
    """Records one launch, which computes nothing. Gives what the user is told."""
    tuner, said = triton.autotune([triton.Config({"BLOCK": one}, **config) for one in blocks], [])(function), []
    kernel = Kernel(tuner, tuner, tuner.run)
    kernel.is_interpreted = True
    site = Site(kernel, recording.Recorder(place, said.append))
    site.start = lambda *_: None
    folder.create(place)
    site.run(arguments, {"grid": lambda meta: (triton.cdiv(N, meta["BLOCK"]),), "warmup": False})
    return said


def statuses(place):
    (operation,) = load_spec(place)
    workload, found = {operation: [Shape(operation.shapes[0])]}, {}
    for config in operation.solvers[0].configs:
        trial = debug_trial.choose(workload, {"BLOCK": str(config["BLOCK"])}, Options(device="interpreter"), print)
        found[config["BLOCK"]] = trial.measure(trial.compile().binary, print).status
    return found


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
    assert [block for block, status in statuses(tmp_path).items() if status != "ok"] == wrong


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
