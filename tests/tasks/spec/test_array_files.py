import io
import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from warptune.orchestrator.cluster.spec_bundle import pack
from warptune.tasks.builder.builds import make_build
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import SpecError
from warptune.tasks.spec import array_files
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.loading import load_spec

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SPEC = """
import numpy as np
import warptune as wt

X, Y = wt.read_array("data/x.npy"), wt.read_array("data/y.bin", dtype=np.float32, shape=(2, 3))
op = wt.Operation(
    name="op",
    fields={},
    arguments=lambda g, rng: {"y": wt.Out(X.shape, X.dtype), "x": X},
    reference=lambda g, a: {"y": Y},
    solvers=[wt.Python(name="twice", call=lambda g, c, y, x: np.multiply(x, 2, out=y))],
)
"""
ELSEWHERE = """
import pickle, sys, pathlib
from warptune.tasks.spec.dataset import make_dataset
dataset = make_dataset(pickle.load(sys.stdin.buffer).open(pathlib.Path())["op"], None, 0)
print(dataset.arguments["x"].sum(), dataset.expected["y"].sum())
"""


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/x.npy", X)
    (2 * X).tofile(tmp_path / "data/y.bin")
    (tmp_path / "spec.py").write_text(SPEC)
    return tmp_path / "spec.py"


def read(folder, file, content, *name, **options):
    (folder / file).write_bytes(content)
    return wt.read_array(folder / file, *name, **options)


@pytest.mark.parametrize(
    ("file", "content", "name", "options"),
    [
        ("x.npy", saved(np.save, X), (), {}),
        ("x.dat", saved(np.save, X.astype(">f4")), (), {"dtype": np.float32}),
        ("x.npy", saved(np.save, np.asfortranarray(X)), (), {}),
        ("x.npz", saved(np.savez, X), (), {}),
        ("x.npz", saved(np.savez_compressed, w=-X, x=X), ("x",), {}),
        ("x.bin", X.tobytes(), (), {"dtype": "float32", "shape": (-1, 3)}),
        ("x.bin", X.astype(">f4").tobytes(), (), {"dtype": ">f4", "shape": (2, 3)}),
    ],
    ids=range(7),
)
def test_each_format_gives_a_native_array_that_cannot_be_changed(tmp_path, file, content, name, options):
    array = read(tmp_path, file, content, *name, **options)
    assert array.tolist() == X.tolist() and array.dtype == np.float32 and not array.flags.writeable


@pytest.mark.parametrize(
    ("file", "content", "name", "options", "message"),
    [
        ("x.npy", b"", (), {}, "it is empty"),
        ("x.npy", saved(np.save, X)[:-4], (), {}, "must be a whole file"),
        ("x.npy", pickle.dumps(X), (), {}, "does not start as an .npy"),
        ("x.npy", saved(np.save, X), (), {"dtype": np.float64}, "holds float32, not float64"),
        ("x.npy", saved(np.save, X), (), {"shape": 7}, "size 6 into shape"),
        ("x.npy", saved(np.save, X), ("x",), {}, "no .npz archive"),
        ("x.npz", saved(np.savez, a=X, b=X), (), {}, "name one of its arrays.*a, b"),
        ("x.npz", saved(np.savez, weights=X), ("weight",), {}, "Did you mean 'weights'"),
        ("x.npz", saved(np.savez, X)[:-30], (), {}, "must be a whole file"),
        ("x.npz", saved(np.savez_compressed, np.zeros(10_000)), (), {}, "pass the limit"),
        ("x.bin", bytes(2000), (), {"dtype": "f4"}, "pass the limit"),
        ("x.bin", bytes(8), (), {}, "Give dtype="),
        ("x.bin", bytes(7), (), {"dtype": "f4"}, "7 bytes are no whole number of float32"),
        ("x.bin", bytes(8), (), {"dtype": object}, "not of Python objects"),
        ("x.bin", b"version https://git-lfs.github.com/spec/v1\n\n", (), {"dtype": "f4"}, "git lfs pull"),
        ("x.csv", b"1,2\n", (), {"dtype": "f4"}, "text is not read"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, monkeypatch, file, content, name, options, message):
    monkeypatch.setattr(array_files, "MAX_BYTES", 1000)
    with pytest.raises(SpecError, match=f"{file}: .*{message}"):
        read(tmp_path, file, content, *name, **options)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "not a regular file"), ("gone.npy", "No such file.*relative to the spec")):
        with pytest.raises(SpecError, match=message):
            wt.read_array(tmp_path / name)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_nothing_is_unpickled(tmp_path, save):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with pytest.raises(SpecError, match="not of Python objects"):
        read(tmp_path, "x", saved(save, np.array([Marker()])))
    assert not (tmp_path / "unpickled").exists()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from([np.save, np.savez_compressed]), st.integers(0, 150), st.binary(min_size=1, max_size=3))
def test_damage_gives_an_array_or_a_spec_error(tmp_path_factory, save, at, junk):
    whole = saved(save, X)
    try:
        assert read(tmp_path_factory.getbasetemp(), "x.npy", whole[:at] + junk + whole[at + len(junk) :]).size <= X.size
    except SpecError as error:
        assert "x.npy" in str(error)


def test_only_other_values_or_another_order_make_trials_stale(spec):
    def build():
        (operation,) = load_spec(spec)
        return make_build(operation, operation.solvers[0], cpu_device()).id

    builds = [build()]
    for x in (X + 1, np.asfortranarray(X), X):
        np.save(spec.parent / "data/x.npy", x)
        builds.append(build())
    X.tofile(spec.parent / "data/y.bin")
    builds.append(build())
    assert builds[0] == builds[3] and len(set(builds)) == 4


def test_arrays_reach_a_process_that_cannot_see_the_files(spec):
    parcel = pack(load_spec(spec), spec)
    (spec.parent / "data").rename(spec.parent / "gone")
    command = [sys.executable, "-c", ELSEWHERE]
    assert subprocess.check_output(command, input=pickle.dumps(parcel), cwd=spec.parent) == b"15.0 30.0\n"


def test_reading_inside_a_function_is_refused_since_edits_would_go_unnoticed(spec):
    spec.write_text(SPEC.replace('"x": X', '"x": wt.read_array("data/x.npy")'))
    with pytest.raises(SpecError, match="at the top of the spec"):
        make_dataset(load_spec(spec)[0], wt.Values({}), 0)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_bfloat16_is_read_as_numpy_saves_it(tmp_path, save):
    content = saved(save, X.astype(ml_dtypes.bfloat16))
    array = read(tmp_path, "x.dat", content, dtype=ml_dtypes.bfloat16)
    assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, X.tolist())
    for options in ({}, {"dtype": np.float32}):
        with pytest.raises(SpecError, match="2-byte values of a type that it does not name"):
            read(tmp_path, "x.dat", content, **options)
