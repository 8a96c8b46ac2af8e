"""Views, None, structs and `prepare`: checked and timed on a rank, and then called through a published file."""

import pickle

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import Rank, operation, python_solver
from support.gpus import NEEDS_GPU
from support.in_process import Tuning, source_solver
from warptune.tasks.arrays.layouts import Layout, into_buffers
from warptune.tasks.builder.builds import make_build
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import SpecError
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.runner.device.arena_cache import ArenaCache
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.parameters import ArgumentError
from warptune.tasks.spec.preparation import prepared_specs

G = wt.Values({})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.slow), pytest.param("real", marks=NEEDS_GPU)])
def kind(request, monkeypatch):
    if request.param == "cuda":
        stub_gpu.install(monkeypatch)
    return "cpu" if request.param == "cpu" else "cuda"


def random_view(rng, base):
    view = base[tuple(slice(int(rng.integers(2)), None, int(rng.integers(1, 3))) for _ in base.shape)]
    view = np.flip(view, 0) if rng.random() < 0.3 else view
    return view.transpose(rng.permutation(view.ndim))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c16", "i2,i2,i2"])
def test_views_keep_values_strides_distances_and_alignment_through_pickling(dtype):
    rng = np.random.default_rng(0)
    for _ in range(20):
        base = rng.integers(0, 100, (5, 4, 6 * np.dtype(dtype).itemsize), np.uint8).view(dtype).copy()
        given = {"a": random_view(rng, base), "b": random_view(rng, base), "c": np.broadcast_to(base[1, 1], (3, 6))}
        op = operation(python_solver(print), lambda _, given=given: given, None, keep_strides=True)
        dataset = pickle.loads(pickle.dumps(make_dataset(op, G, 0, with_reference=False)))
        (buffer,) = dataset.buffers
        shifts = set()
        for name, view in given.items():
            kept = dataset.arguments[name]
            assert (kept.tobytes(), kept.strides) == (view.tobytes(), view.strides)
            shifts.add((view.ctypes.data - base.ctypes.data) - (kept.ctypes.data - buffer.ctypes.data))
        assert len(shifts) == 1 and shifts.pop() % 256 == 0


@pytest.mark.slow
def test_a_gpu_copies_between_any_two_layouts(any_gpu):
    rng, backend = np.random.default_rng(0), CudaBackend()
    for dtype in ["u1", "u2", "u4", "u8"] * 4:
        view = random_view(rng, rng.integers(1, 200, (5, 4, 8)).astype(dtype))
        (buffer,), layouts = into_buffers({"view": view, "again": view})
        dense = np.zeros(view.shape, dtype, order=rng.choice(["C", "F"]))
        target = backend.allocate(dense.nbytes)
        backend.copy_strided(target, Layout.of(dense), backend.upload(buffer, False), layouts["view"])
        assert np.array_equal(Layout.of(dense).on(backend.download(target)), view)


def test_a_view_is_repacked_with_a_note_unless_strides_are_kept(tmp_path):
    def arguments(rng):
        x = rng.random((8, 24), np.float32)[:, :20]
        return {"y": wt.Out(x.shape, np.float32), "x": x, "ld": np.int32(x.strides[0] // 4)}

    body = "for (int i = 0; i < 8; i++) for (int j = 0; j < 20; j++) y[i * 20 + j] = 2 * x[i * ld + j];"
    solver = source_solver(tmp_path, "cpu", "float* y, const float* x, int ld", body)
    found = []
    for keep in (False, True):
        reports = Rank(tmp_path, operation(solver, arguments, lambda a: {"y": 2 * a["x"]}, keep_strides=keep)).reports()
        found.append([note for one in reports for note in one.notes] + [o.status for r in reports for o in r.outcomes])
    (note, status), kept = found
    assert "x is a strided view, and was repacked" in note and "keep_strides=True" in note
    assert (status, kept) == ("wrong_result", ["ok"])


def fused(buffer):
    """Rows of 16: an input, an in-place argument and an output of 4 each, from the second column on."""
    return buffer[:, 1:5], buffer[:, 5:9], buffer[:, 10:14]


def test_views_of_one_buffer_are_checked_and_their_gaps_guarded(tmp_path, kind):
    def arguments(rng):
        buffer = np.zeros((6, 16), np.float32)
        q, k, out = fused(buffer)
        q[...], k[...] = rng.random((2, 6, 4)) + 1
        return {"q": q, "k": k, "out": wt.Out(out), "bias": np.broadcast_to(rng.random(4, np.float32), (6, 4))}

    body = """
      if (k - q != 4 || (unsigned long long)q % 16 != 4) return;
      for (int i = 0; i < 6; i++)
        for (int j = 0; j < 4; j++) {
          if (MODE != 1 || i + j < 8) out[16 * i + j] = q[16 * i + j] + bias[j];
          k[16 * i + j] += q[16 * i + j];
        }
      if (MODE == 2) out[4] = 0;
      if (MODE == 3) q[17] = 0;
      if (MODE == 4) out[5 * 16 + 4] = 0;
      if (MODE == 5) k[0] = 0;"""
    solver = source_solver(tmp_path, kind, "float* q, float* k, float* out, const float* bias", body, range(6))
    op = operation(solver, arguments, lambda a: {"out": a["q"] + a["bias"], "k": a["k"] + a["q"]}, keep_strides=True)
    tuning = Tuning(tmp_path, kind, op)

    right, unwritten, gap, changed, past, wrong = tuning.details()
    assert right == "ok" and unwritten.startswith("out ") and wrong.startswith("k differs")
    assert gap == "wrote between the elements of q, k, out: +52 bytes from the start of q"
    assert changed == "changed its input q: first at element 5"
    assert past == "wrote past the end of the buffer of q, k, out: 0 bytes after it"

    kernel, buffer = tuning.winner(0), tuning.to_device(np.ones((6, 16), np.float32))
    bias = Layout((6, 4), (0, 4), np.dtype(np.float32)).on(tuning.to_device(np.arange(4, dtype=np.float32)).view("u1"))
    kernel(*fused(buffer), bias)
    assert tuning.to_host(buffer).tolist() == [[1] * 5 + [2] * 4 + [1, 1, 2, 3, 4, 1, 1]] * 6
    with pytest.raises(ArgumentError, match=r"bias was tuned with strides of \(0, 4\) bytes, not \(16, 4\)"):
        kernel(*fused(buffer), tuning.to_device(np.ones((6, 4), np.float32)))


@pytest.mark.slow
def test_a_gpu_reference_gets_the_views(any_gpu):
    def on_gpu(g, a):
        assert (a["k"].data.ptr - a["q"].data.ptr, a["q"].strides, a["bias"]) == (16, (64, 4), None)
        return {"k": np.full((6, 4), 3)}

    def arguments(rng):
        q, k, _ = fused(rng.random((6, 16), np.float32))
        return {"q": q, "k": wt.Out(k), "bias": None}

    op = operation(python_solver(print), arguments, None, gpu_reference=on_gpu, keep_strides=True)
    arena = ArenaCache(CudaBackend()).build(op, G, make_dataset(op, G, 0, with_reference=False), None)
    assert arena.dataset.expected["k"].sum() == 72 and arena.find_fault().startswith("k ")


def test_one_array_may_be_passed_twice_and_be_written_in_part(tmp_path):
    def arguments(rng):
        x = np.append(rng.random(50), [np.nan, 1e300])
        return {"y": x, "x": x}

    def reference(a):
        a["y"][:50] = 2 * a["x"][:50]
        return {"y": a["x"]}

    solver = python_solver(lambda y, x: np.multiply(x[:50], 2, out=y[:50]), lambda y, x: np.multiply(x, 2, out=y))
    assert Rank(tmp_path, operation(solver, arguments, reference, keep_strides=True, rtol=0)).statuses() == [
        "ok",
        "wrong_result",
    ]


SMALL = np.dtype([("n", "i4"), ("a", "f4")])
LARGE = np.dtype([("flag", "i1"), ("a", "f8"), ("inner", SMALL), ("w", "f4", 3)], align=True)
STRUCTS = "typedef struct { int n; float a; } S; typedef struct { char flag; double a; S inner; float w[3]; } L;\n"
STRUCTS += "typedef struct { char at[128]; } R;\n"


def test_structs_go_by_value_and_none_as_a_null_pointer(tmp_path, kind):
    def arguments(rng):
        structs = {"s": np.array([(8, 2)], SMALL)[0], "l": np.array((1, 3, (0, 5), (0, 0, 7)), LARGE)[()]}
        structs["raw"] = np.void(bytes(range(128)))
        return {"y": wt.Out(8, np.float32), "x": rng.random(8, np.float32), "bias": None, **structs}

    def reference(a):
        assert a["bias"] is None
        return {"y": a["s"]["a"] * a["x"] + 15}

    body = """if (bias || raw.at[127] != 127) return;
      for (int i = 0; i < s.n; i++) y[i] = s.a * x[i] + l.flag * l.a + l.inner.a + l.w[2];"""
    solver = source_solver(
        tmp_path, kind, "float* y, const float* x, const float* bias, S s, L l, R raw", body, [0], STRUCTS
    )
    tuning = Tuning(tmp_path, kind, operation(solver, arguments, reference))
    kernel, y = tuning.winner(0), tuning.to_device(np.zeros(8, np.float32))
    x, large = tuning.to_device(np.ones(8, np.float32)), (1, 10, (0, 100), (0, 0, 1000))
    raw = np.void(bytes(range(128)))

    kernel(y, x, None, np.array([(3, 4)], SMALL)[0], large, raw)

    assert tuning.to_host(y).tolist() == [1114] * 3 + [0] * 5
    with pytest.raises(ArgumentError, match="bias was tuned as None"):
        kernel(y, x, x, (3, 4), large, raw)
    with pytest.raises(ArgumentError, match="s must be one record"):
        kernel(y, x, None, 3, large, raw)


def routed(solver):
    """Sums the elements of x at which `keep` is set."""
    return operation(
        solver,
        lambda rng: {"y": wt.Out(1, np.float32), "x": 1 + rng.random(40, np.float32), "keep": rng.random(40) < 0.5},
        lambda a: {"y": a["x"][a["keep"]].sum()},
    )


def routing_table(g, c, a):
    """The kept indices in place of the mask, padded to whole blocks."""
    kept, block = np.flatnonzero(a["keep"]).astype(np.int32), 3 + c.MODE
    table = np.pad(kept, (0, -len(kept) % block), constant_values=-1)
    blocks = len(table) // block
    where = np.array((a.address("x"), block), np.dtype([("x", "u8"), ("block", "i4")], align=True))[()]
    partial = np.zeros(blocks, np.float32) if c.MODE == 1 else wt.Out(blocks, np.float32)
    return {"keep": table, "blocks": np.int32(blocks), "partial": partial, "map": where, "again": a["y"]}


def test_prepared_arguments_follow_the_config_and_the_inputs_and_are_guarded(tmp_path, kind):
    body = """
      float sum = 0;
      for (int b = 0; b < blocks; b++) {
        if (MODE != 1 && MODE != 2) partial[b] = 0;
        for (int i = b * map.block; i < (b + 1) * map.block; i++) partial[b] += keep[i] < 0 ? 0 : map.x[keep[i]];
        sum += partial[b];
      }
      *again = sum;
      if (MODE == 3) partial[blocks] = 0;
      if (MODE == 4) keep[-1] = 0;"""
    parameters = "float* y, const float* x, int* keep, int blocks, float* partial, Map map, float* again"
    struct = "typedef struct { const float* x; int block; } Map;\n"
    solver = source_solver(tmp_path, kind, parameters, body, range(5), struct, prepare=routing_table)
    tuning = Tuning(tmp_path, kind, routed(solver))

    scratch, zeroed, stale, past, before = tuning.details()
    assert (scratch, zeroed) == ("ok", "ok") and stale.startswith("y ")
    assert past.startswith("wrote past the end of partial") and before.startswith("wrote before the start of keep")

    kernel, y = tuning.winner(0, 1), tuning.to_device(np.zeros(1, np.float32))
    for count in (7, 30):
        kernel(y, tuning.to_device(np.arange(40, dtype=np.float32)), tuning.to_device(np.arange(40) < count))
        assert tuning.to_host(y) == sum(range(count))


def test_prepare_is_untimed_and_runs_once_for_each_dataset(tmp_path):
    seen = []

    def prepare(g, c, a):
        seen.append(a["x"].tobytes())
        return {"picked": a["x"][a["keep"]], "nothing": None}

    def call(g, c, y, x, keep, picked, nothing):
        y[0] = picked.sum()

    (outcome,) = Rank(tmp_path, routed(wt.Python(name="p", call=call, prepare=prepare))).run(final=True)
    assert outcome.status == "ok" and 2 < len(seen) == len(set(seen)) < outcome.calls


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda g, c, a: [1], "prepare must return a dict"),
        (lambda g, c, a: {"n": 3}, "prepare's 'n' is a Python int"),
        (lambda g, c, a: {"y": np.zeros(1)}, "replaces 'y', which the kernel must write"),
        (lambda g, c, a: {"z": a["y"][:1]}, "'z' is a view of 'y', which the kernel writes"),
        (lambda g, c, a: a["x"].fill(0), "prepare failed.*read-only"),
        (lambda g, c, a: {"at": np.uint64(a.address("z"))}, "'z' is no argument"),
    ],
)
def test_a_faulty_prepare_is_named_in_the_driver_and_costs_a_rank_only_the_config(tmp_path, prepare, message):
    op = routed(wt.Python(name="p", call=print, prepare=prepare))
    with pytest.raises(SpecError, match=message):
        prepared_specs(op, op.solvers[0], G, G)
    assert Rank(tmp_path, op).statuses() == ["launch_error"]


def test_configs_that_differ_only_in_prepare_are_different_trials(tmp_path):
    def executables(**settings):
        solver = source_solver(tmp_path, "cpu", "float* y", "", range(2), **settings)
        build = make_build(routed(solver), solver, cpu_device())
        return build.id, {build.executable(config, "binary", ()) for config in range(2)}

    (plain, same), (prepared, different) = executables(), executables(prepare=routing_table)
    assert (len(same), len(different)) == (1, 2)
    assert len({plain, prepared, executables(prepare=lambda g, c, a: {})[0]}) == 3


BASE = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": wt.Out(BASE[:, :2]), "x": BASE[0]}, "'y' is a wt.Out that overlaps 'x'"),
        ({"y": wt.Out(np.broadcast_to(BASE[0], (3, 4)))}, "overlaps itself"),
        ({"y": wt.Out(4)}, "wt.Out takes a shape of whole numbers and a NumPy dtype, or one array"),
        ({"p": np.zeros(1, "i4,f8")[0]}, r"'p' is a struct without C's padding.*align=True"),
    ],
)
def test_arguments_that_cannot_be_passed_are_refused(arguments, message):
    with pytest.raises(SpecError, match=message):
        make_dataset(operation(python_solver(print), lambda rng: arguments, None, keep_strides=True), G, 0)
