"""`wt.tuned`, on published files."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import triton
import triton.language as tl

import warptune as wt
from support.perfdb_records import GPU
from support.triton_kernels import EXAMPLE, Tensor, pretend_gpu, shift, shifting
from support.tuned import publish, tuned
from warptune.interception import recording
from warptune.tasks.recordings import folder
from warptune.tasks.spec.loading import load_spec

FIELDS = {"n": wt.Field(int), "dtype": wt.Field(str, "float32"), "unused": wt.Field(int, 0)}
SMALL, LARGE, DEFAULT = ({"BLOCK": size, "num_warps": warps} for size, warps in [(32, 1), (512, 8), (128, 4)])
X, HALF = Tensor(np.zeros(4, np.float32)), Tensor(np.zeros(4, np.float16))


def time_us(geometry, solver, config):
    if solver == "library":
        return 0.5 if geometry["n"] == 20 else 9.0
    return 1.0 if config == (SMALL if geometry["n"] < 1000 else LARGE) else 2.0


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    place = tmp_path_factory.mktemp("published")
    geometries = [{"n": n, "dtype": "float32", "unused": 0} for n in (10, 20, 40, 10**4, 10**5)]
    configs = [*(("triton", config) for config in (DEFAULT, SMALL, LARGE)), ("library", {})]
    publish(place, tuned(FIELDS, geometries, configs, time_us, name="shift"), rule="nearest")
    return place / "tuned.json"


@triton.jit
def upper(out, x, by, N, BLOCK: tl.constexpr, MODE: tl.constexpr = 0):
    pass


@pytest.fixture
def launches(monkeypatch):
    """The keywords that reach `upper`."""
    seen = []
    monkeypatch.setattr(upper, "run", lambda *_, **named: seen.append(named))
    return seen


def test_a_launch_gets_the_entry_or_the_prediction_or_the_default(file, launches):
    kernel = wt.tuned(file, "shift", device=GPU)(upper)
    calls = [(X, 10), (X, 10**4), (X, 10**6), (X, 20), (HALF, 10)]
    for x, n in calls:
        kernel[(3,)](x, x, 1, n)

    assert launches == [{"grid": (3,), "warmup": False} | one for one in (SMALL, LARGE, LARGE, SMALL, DEFAULT)]
    matches = [kernel.select(N=n, by=1, x=x, out=x).match for x, n in calls]
    assert matches == ["exact", "exact", "predicted", "predicted", "default"]


def test_heuristics_go_on_either_side(file, launches):
    decorate = wt.tuned(file, "shift", device=GPU)
    decorate(triton.heuristics({"MODE": lambda a: a["BLOCK"] + a["N"]})(upper))[(1,)](X, X, 1, N=10)
    triton.heuristics({"N": lambda a: 10**4})(decorate(upper))[(1,)](X, X, 1)
    assert (launches[0]["MODE"], launches[1]["BLOCK"]) == (42, 512)


def test_fields_may_come_from_anywhere_and_misses_are_counted(file, tmp_path):
    fields = {"n": lambda a: 10 * a["by"], "dtype": "x"}
    options = {"legal": lambda operation, g, solver, c: c != LARGE, "misses": tmp_path / "misses.jsonl"}
    kernel = wt.tuned(file, "shift", device=GPU, fields=fields, **options)(shift)
    assert kernel.select(HALF, X, 4, 7).geometry == {"n": 40, "dtype": "float32", "unused": 0}
    assert kernel.select(HALF, X, 1000, 7).config != LARGE
    assert "10000" in options["misses"].read_text()


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
def test_triton_compiles_the_published_config(file, monkeypatch, tmp_path):
    pretend_gpu(monkeypatch, tmp_path, 90)
    assert wt.tuned(file, "shift", device=GPU)(shift).warmup(X, X, 1, 10**4, grid=(1,)).metadata.num_warps == 8


def test_with_the_spec_stale_entries_give_way_to_its_default(file):
    operation = shifting()
    operation.fields = FIELDS
    with pytest.warns(wt.TableWarning, match="stale"):
        answer = wt.tuned(file, "shift", device=GPU, spec=operation)(shift).select(X, X, 1, 10)
    assert (answer.match, answer.config) == ("default", {"BLOCK": 64})


def test_a_spec_takes_a_decorated_kernel_before_anything_is_published(tmp_path):
    kernel = wt.tuned(tmp_path / "tuned.json", "shift")(shift)
    autotuned = triton.autotune([triton.Config({"BLOCK": 8})], key=["n"])(shift)
    assert len({shifting(one).solvers[0].kernels[0].code for one in (kernel, autotuned, shift)}) == 1
    with pytest.warns(wt.TableWarning), pytest.raises(wt.WarptuneError, match=r"does not exist\. Run `warptune tune`"):
        kernel[(1,)](X, X, 1, 10)


def test_before_anything_is_published_the_specs_default_serves(tmp_path, launches):
    with pytest.warns(wt.TableWarning, match="does not exist yet"):
        wt.tuned(tmp_path / "tuned.json", "shift", spec=shifting())(upper)[(1,)](X, X, 1, 10)
    assert launches[0]["BLOCK"] == 64


def test_above_an_autotuner_it_keeps_the_hooks_and_the_pruning(file, launches):
    hooked = []
    configs = [
        triton.Config({"BLOCK": one["BLOCK"]}, one["num_warps"], pre_hook=lambda a: hooked.append(a["BLOCK"]))
        for one in (DEFAULT, SMALL, LARGE)
    ]
    pruning = {"early_config_prune": lambda configs, a, **_: configs[: 2 if a["N"] > 10**5 else 3]}
    kernel = wt.tuned(file, "shift", device=GPU)(triton.autotune(configs, ["N"], pruning)(upper))
    for n in (10, 10, 10**4, 10**6):
        kernel[(1,)](X, X, 1, n)

    assert hooked == [one["BLOCK"] for one in launches]
    assert hooked[:3] == [32, 32, 512] and hooked[3] != 512
    assert kernel.best_config.kwargs["BLOCK"] == hooked[3]


def test_a_damaged_entry_does_not_end_the_program(file, launches, tmp_path):
    document = json.loads(file.read_text()) | {"rules": []}
    document["entries"][0]["time_us"] = "soon"
    (tmp_path / "tuned.json").write_text(json.dumps(document))
    configs = [triton.Config({"BLOCK": one["BLOCK"]}, one["num_warps"]) for one in (DEFAULT, SMALL, LARGE)]
    kernel = wt.tuned(tmp_path / "tuned.json", "shift", device=GPU)(triton.autotune(configs, ["N"])(upper))

    kernel[(1,)](X, X, 1, 10)

    assert launches[0]["BLOCK"] == SMALL["BLOCK"]  # of the nearest sound entry
    assert LARGE["BLOCK"] in [config.kwargs.get("BLOCK") for config in kernel.configs]


def test_under_record_it_keeps_its_config_and_is_recorded(file, launches, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_recorder", recording.Recorder(tmp_path, pytest.fail))
    folder.create(tmp_path)
    configs = [triton.Config({"BLOCK": one["BLOCK"]}, one["num_warps"]) for one in (DEFAULT, SMALL)]
    kernel = wt.tuned(file, "shift", device=GPU)(triton.autotune(configs, ["N"])(upper))
    kernel._kernel.is_interpreted = True  # so that its arrays are read on the host
    for n in (10, 10**4):  # the second's entry is not in the list
        kernel[(1,)](X, X, 1, n)

    assert [one["BLOCK"] for one in launches] == [32, 512]
    (operation,) = load_spec(tmp_path)
    assert {one["N"]: operation.trusted_config(one)["BLOCK"] for one in operation.shapes} == {10: 32, 10**4: 128}


@triton.jit
def sizeless(out, x, by, size):
    pass


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (print, {}, "must stand above @triton.jit"),
        (sizeless, {}, "no argument is named as the field n"),
        (shift, {"operation": "shifts"}, "Did you mean 'shift'"),
        (shift, {"fields": {"n": "nn"}}, "reads 'nn', which is no argument"),
        (shift, {"fields": {"m": "n"}}, "there is no field 'm'"),
        (shift, {"solver": "other"}, "no config for 'other'"),
    ],
)
def test_mistakes_are_named(file, kernel, options, message):
    with pytest.raises(wt.WarptuneError, match=message):
        wt.tuned(file, **{"operation": "shift", "device": GPU} | options)(kernel).select(X, X, 1, 10)


INTERPRETED = """
import json
import numpy as np
from triton.runtime.interpreter import GridExecutor
from matmul import matmul
from support.triton_kernels import Tensor

# These two only copy PyTorch's tensors to the host and back.
GridExecutor._init_args_hst = lambda self, *given: given
GridExecutor._restore_args_dev = lambda *_: None
rng, errors = np.random.default_rng(0), []
for m, n, k in [(1, 1, 1), (163, 37, 41)]:
    a, b = (rng.standard_normal(shape).astype("f2") for shape in [(m, k), (k, n)])
    padded = np.full(m * n + 64, np.nan, "f2")
    c = padded[: m * n].reshape(m, n)
    matmul(Tensor(a), Tensor(b), Tensor(c))
    assert np.isnan(padded[m * n :]).all()
    errors.append(float(np.abs(c - a.astype("f8") @ b).max()))
print(json.dumps(errors))
"""


def test_the_example_multiplies_in_tritons_interpreter(tmp_path):
    config = {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 32, "num_warps": 4}
    fields = dict.fromkeys("mnk", wt.Field(int))
    publish(tmp_path, tuned(fields, [dict.fromkeys("mnk", 1)], [("tiled", config)], lambda *_: 1, name="triton_matmul"))
    shutil.copy(EXAMPLE / "matmul.py", tmp_path)
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(EXAMPLE.parents[1] / "tests")}

    done = subprocess.run([sys.executable, "-c", INTERPRETED], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert all(error < 0.02 for error in json.loads(done.stdout))
