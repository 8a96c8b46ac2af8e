"""Specs written with PyTorch. Only its CPU build is to be had without a GPU."""

import ml_dtypes
import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import Rank, operation, python_solver
from support.in_process import Tuning, source_solver
from warptune.tasks.arrays.tensors import as_numpy, as_tensor
from warptune.tasks.core.errors import SpecError
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.spec.dataset import make_dataset

torch = pytest.importorskip("torch")
G = wt.Values({})
DTYPES = ["bool", "uint8", "int64", "uint16", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DTYPES)
def test_conversions_keep_the_memory_type_and_strides(name):
    tensor = torch.arange(24).reshape(4, 6).to(getattr(torch, name))[1:, ::2].T
    array = as_numpy(tensor)
    array.flags.writeable = False
    back = as_tensor(array)
    assert array.dtype == np.dtype(getattr(ml_dtypes, name, name))
    assert array.astype(complex).tolist() == tensor.to(torch.complex128).tolist()
    assert (back.dtype, back.stride(), back.data_ptr()) == (tensor.dtype, tensor.stride(), tensor.data_ptr())


def test_the_generator_of_torch_follows_the_seed_and_is_left_as_it_was():
    op, state = operation(python_solver(print), lambda rng: {"x": torch.randn(8)}, None), torch.get_rng_state()
    first, again, other = (make_dataset(op, G, seed, False).arguments["x"].tolist() for seed in (0, 0, 1))
    assert first == again != other and torch.equal(state, torch.get_rng_state())


def fused_qkv(rng):
    q, k, _ = torch.randn(8, 3, 16, dtype=torch.bfloat16).unbind(1)
    return {"y": wt.Out((8, 16), torch.bfloat16), "q": q, "k": k, "w": torch.rand(16).to(torch.float8_e4m3fn)}


def scaled_product(a):
    assert (a["q"].stride(), a["k"].data_ptr() - a["q"].data_ptr(), a["y"].dtype) == ((48, 1), 32, torch.bfloat16)
    return {"y": a["q"].float() * a["k"].float() * a["w"].float()}


@pytest.mark.parametrize("check", [None, lambda g, a, wanted: torch.isclose(a["y"], wanted["y"], rtol=0.02)])
def test_references_checks_prepare_and_python_solvers_get_tensors(tmp_path, check):
    def call(g, c, y, q, k, w):
        assert (q.stride(), k.data_ptr() - q.data_ptr(), w.dtype) == ((48, 1), 32, torch.float32)
        y.copy_(q.float() * (q if c.wrong else k).float() * w)

    solver = wt.Python(name="p", call=call, params={"wrong": [0, 1]}, prepare=lambda g, c, a: {"w": a["w"].float()})
    tuning = Tuning(tmp_path, "cpu", operation(solver, fused_qkv, scaled_product, arrays="torch", check=check))
    assert tuning.rank.statuses() == ["ok", "wrong_result"]
    a = fused_qkv(None) | {"y": torch.empty(8, 16, dtype=torch.bfloat16)}

    tuning.winner(0)(**a)

    assert torch.equal(a["y"], scaled_product(a)["y"].bfloat16())


def test_a_c_kernel_gets_a_tensor_with_its_strides_and_may_fill_a_transposed_one(tmp_path):
    def arguments(rng):
        return {"y": wt.Out(torch.empty(4, 3).T), "x": torch.rand(3, 8, requires_grad=True)[:, 1:5]}

    body = "for (int i = 0; i < 3; i++) for (int j = 0; j < 4; j++) y[3 * j + i] = 2 * x[8 * i + j];"
    solver = source_solver(tmp_path, "cpu", "float* y, const float* x", body)
    tuning = Tuning(tmp_path, "cpu", operation(solver, arguments, lambda a: {"y": np.multiply(a["x"], 2)}))
    y, x = torch.empty(4, 3).T, torch.rand(3, 8)[:, 1:5]
    tuning.winner(0)(y, x)
    assert torch.equal(y, 2 * x)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.empty(4, device="meta"), "makes 'x' on meta. Make it on the CPU"),
        (torch.eye(4).to_sparse(), "'x' is a tensor that no kernel can take"),
        (np.zeros(4)[::-1], r"strides of \(-8,\) bytes, which no tensor can have"),
    ],
    ids=["meta", "sparse", "reversed"],
)
def test_what_cannot_be_a_tensor_on_a_rank_is_refused(value, message):
    op = operation(python_solver(print), lambda rng: {"x": value}, None, arrays="torch", keep_strides=True)
    with pytest.raises(SpecError, match=message):
        make_dataset(op, G, 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="one process cannot have both NVIDIA's driver and the stub")
def test_a_gpu_rank_names_a_torch_that_cannot_use_it(tmp_path, monkeypatch):
    stub_gpu.install(monkeypatch)
    op = operation(python_solver(print), fused_qkv, scaled_product, arrays="torch")
    assert "Install its CUDA build" in Rank(tmp_path, op, CudaBackend()).reports()[-1].failure.reason
