import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support.projects import Project
from warptune.kernels import bind
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.parameters import parameters_of

SOURCE = """
void axpy(float* y, const float* x, float alpha, int count, int shift) {
  for (int i = 0; i < count; i++) y[i] += alpha * x[i] + shift + extra;
}
"""


def arguments(g, rng):
    y, x = (rng.standard_normal((g.rows, g.cols), np.float32) for _ in range(2))
    return {"y": y, "x": x, "alpha": np.float32(2), "count": np.int32(g.rows * g.cols), "shift": np.int32(0)}


def library(g, c, y, x, alpha, count, shift):
    y[:, :] += alpha * x + shift


def operation(folder, source=SOURCE, arguments=arguments, **options):
    (folder / "axpy.c").write_text(source)
    return wt.Operation(
        name="axpy",
        fields={"rows": int, "cols": int},
        arguments=arguments,
        reference=lambda g, a: {"y": a["y"] + a["alpha"] * a["x"]},
        solvers=[
            wt.C(name="c", source=folder / "axpy.c", entry="axpy", params={"extra": [0, 100]}, **options),
            wt.Python(name="library", call=library, params={"extra": [0]}),
        ],
    )


def bound(operation, solver="c", extra=0):
    return bind(operation, solver, {"extra": extra}, {"rows": 2, "cols": 3}, cpu_device())


@pytest.fixture(params=["c", "library"])
def kernel(request, tmp_path):
    return bound(operation(tmp_path), request.param)


def ones(shape=(2, 3), dtype=np.float32, **options):
    return np.ones(shape, dtype, **options)


def read_only(array):
    array.flags.writeable = False
    return array


def test_runs_in_order_or_by_name_on_any_fitting_array(kernel):
    y = ones()
    kernel(y, read_only(ones()), 2, 6, 0)
    kernel(y.reshape(-1), ones((1, 2, 3)), shift=np.int64(10), count=np.int32(6), alpha=0.5)
    assert y.tolist() == [[13.5] * 3] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": ones(dtype=np.float64)}, "x must be float32, not float64"),
        ({"x": ones(dtype=">f4")}, "x must be float32, not >f4"),
        ({"x": ones((2, 2))}, r"x must have the shape \(2, 3\), not \(2, 2\)"),
        ({"x": ones((3, 2))}, "x must have the shape"),
        ({"x": ones((2, 6))[:, ::2]}, "x must be contiguous in C"),
        ({"x": ones(order="F")}, "x must be contiguous in C"),
        ({"x": [1.0] * 6}, "x must be a NumPy array or a tensor on the CPU, not a builtins.list"),
        ({"x": None}, "x must be a NumPy array"),
        ({"y": read_only(ones())}, "y is read-only"),
        ({"count": 10**9}, "count is 6 for this geometry, not 1000000000"),
        ({"shift": 2**31}, "shift is int32, which cannot hold"),
        ({"shift": np.int64(2**40)}, "shift is int32, which cannot hold"),
        ({"shift": 1.5}, "shift must be a number that int32 can hold"),
        ({"alpha": "2"}, "alpha must be a number"),
        ({"alpha": ones()}, "alpha must be a number"),
        ({"beta": 1}, "beta is unknown. It takes: y, x, alpha, count, shift"),
    ],
)
def test_bad_argument(kernel, change, message):
    with pytest.raises(wt.WarptuneError, match=rf"axpy\(rows=2,cols=3\): {message}"):
        kernel(**{"y": ones(), "x": ones(), "alpha": 2, "count": 6, "shift": 0} | change)


def test_bad_count(kernel):
    for given, named, message in [(4, {}, "shift is missing"), (6, {}, "too many"), (4, {"y": 0}, "y is given twice")]:
        with pytest.raises(wt.WarptuneError, match=message):
            kernel(*[ones(), ones(), 2, 6, 0, 0][:given], **named)


def test_cpu_tensors(kernel):
    torch = pytest.importorskip("torch")
    y = torch.ones(2, 3)
    kernel(y, torch.ones(2, 3, requires_grad=True), 2, 6, 0)
    assert y.tolist() == [[3] * 3] * 2
    for x in (torch.ones(3, 2).T, torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(2, 3, device="meta")):
        with pytest.raises(wt.WarptuneError, match=": x "):
            kernel(y, x, 2, 6, 0)


def test_config_arrives_and_is_compiled_once(tmp_path, monkeypatch):
    bound(operation(tmp_path), extra=100)
    monkeypatch.delattr(LocalBuilder, "compile")
    bound(operation(tmp_path), extra=100)(y := ones(), ones(), 0, 6, 0)
    assert y[0, 0] == 101


@pytest.mark.slow
def test_tuned_machine_compiles_nothing(tmp_path, monkeypatch):
    Project(tmp_path).run(
        "tune", "gemm", "--shape", "m=8,n=8,k=8", "--solver", "blocked", "--budget", "1", "--db", "db"
    )
    monkeypatch.delattr(LocalBuilder, "compile")
    kernel = bind(gemm, "blocked", gemm.solvers[1].default, {"m": 8, "n": 8, "k": 8}, cpu_device())
    kernel(out := ones((8, 8)), ones((8, 8)), ones((8, 8)), 8, 8, 8, 1, False, False)
    assert (out == 8).all()


@pytest.mark.parametrize(
    ("options", "solver", "extra", "message"),
    [
        ({}, "libary", 0, "Did you mean 'library'"),
        ({}, "c", 7, "extra=7 is outside its params"),
        ({"applies": lambda g: g.rows > 9}, "c", 0, "does not apply to rows=2,cols=3"),
        ({"valid": lambda g, c: c.extra == 0}, "c", 100, "extra=100 is not valid"),
        ({"source": SOURCE + "oops"}, "c", 0, "does not compile"),
        ({"source": SOURCE.replace("float alpha", "double* alpha")}, "c", 0, "do not fit axpy"),
        ({"source": "static " + SOURCE}, "c", 0, "exports no axpy"),
    ],
)
def test_bad_choice(tmp_path, options, solver, extra, message):
    with pytest.raises(wt.WarptuneError, match=message):
        bound(operation(tmp_path, **options), solver, extra)


def test_other_hardware_and_outside_programs_are_refused(tmp_path):
    with pytest.raises(wt.WarptuneError, match="does not run on"):
        bind(gemm, "tiled", gemm.solvers[0].default, {"m": 8, "n": 8, "k": 8}, cpu_device())
    outside = operation(tmp_path)
    outside.solvers = (Command(name="program", run=["true"]),)
    with pytest.raises(wt.WarptuneError, match="outside program"):
        bound(outside, "program")


def test_scalars_of_every_kind_reach_c(tmp_path):
    source = """void axpy(double* y, _Float16 h, float _Complex c, double _Complex z, _Bool b, unsigned long u) {
      y[0] = h, y[1] = __imag__ c, y[2] = __imag__ z, y[3] = b, y[4] = u; }"""
    kinds = dict(zip("hczbu", (np.float16, np.complex64, np.complex128, np.bool_, np.uint64), strict=True))
    given = {"y": wt.Out(5, np.float64)} | {name: kind(0) for name, kind in kinds.items()}
    bound(operation(tmp_path, source, lambda g, rng: given))(y := np.zeros(5), 1.5, 1 + 2j, 3 + 4j, True, 2**63)
    assert y.tolist() == [1.5, 2, 4, 1, 2**63]


def test_bfloat16_arrays_and_scalars_reach_c(tmp_path):
    source = """typedef _Float16 bf16;  /* only moved, and passed alike */
    void axpy(bf16* y, const bf16* x, bf16 alpha) { y[0] = x[1], y[1] = alpha; }"""
    bfloat16 = ml_dtypes.bfloat16

    def arguments(g, rng):
        return {"y": wt.Out(2, bfloat16), "x": rng.random(2).astype(bfloat16), "alpha": bfloat16(0)}

    kernel, y, x = bound(operation(tmp_path, source, arguments)), np.zeros(2, bfloat16), np.array([1, 3], bfloat16)
    for alpha in (2.0**100, bfloat16(-1.5), 7):
        kernel(y, x, alpha)
        assert y.tolist() == [3, alpha]
    with pytest.raises(wt.WarptuneError, match="x must be bfloat16, not float16"):
        kernel(y, x.astype(np.float16), 1)


def test_kernel_with_aligned_loads_refuses_other_addresses(tmp_path):
    kernel = bound(operation(tmp_path, SOURCE + "#define LOAD _mm256_load_ps\n"))
    memory = ones(64)
    aligned = memory[-memory.ctypes.data % 32 // 4 :]
    kernel(aligned[:6], aligned[8:14], 2, 6, 0)
    with pytest.raises(wt.WarptuneError, match="x must start at a multiple of 32 bytes"):
        kernel(aligned[:6], aligned[9:15], 2, 6, 0)


def test_binding_a_huge_geometry_makes_no_inputs():
    tracemalloc.start()
    bind(gemm, "library", {}, {"m": 10**6, "n": 10**6, "k": 10**6}, cpu_device())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


@pytest.mark.parametrize(
    "make",
    [
        lambda g, rng: rng.uniform(0, 1, (g.rows, g.cols)).astype(np.float16, order="F"),
        lambda g, rng: rng.integers(0, 9, size=(g.rows, g.cols), dtype=np.int8).T * 0.5,
        lambda g, rng: rng.normal(size=(g.rows, 1)) > rng.random(g.cols),
        lambda g, rng: np.sort(rng.random((g.rows, g.cols)))[:, ::2],
        lambda g, rng: rng.permutation(g.rows).reshape(-1, 1),
        lambda g, rng: np.zeros((g.rows, g.cols), order="F"),
    ],
)
def test_parameters_are_those_of_the_real_arguments(tmp_path, make):
    made, g = operation(tmp_path, arguments=lambda g, rng: {"y": make(g, rng)}), wt.Values({"rows": 5, "cols": 7})
    real, (parameter,) = make_dataset(made, g, 0, with_reference=False).arguments["y"], parameters_of(made, g)
    assert (parameter.dtype, parameter.shape) == (real.dtype, real.shape)
    assert parameter.is_fortran != real.flags.c_contiguous


def test_sizes_that_depend_on_the_data_are_the_callers(tmp_path):
    def sparse(g, rng):
        places = np.flatnonzero(rng.random(100 * g.rows) < 0.5)
        return {"places": places, "count": np.int32(len(places)), "rows": np.int32(g.rows)}

    places, count, rows = parameters_of(operation(tmp_path, arguments=sparse), wt.Values({"rows": 5, "cols": 7}))
    assert (places.shape, count.fixed, rows.fixed) == (None, None, 5)
