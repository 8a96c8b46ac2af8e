"""A spec written with PyTorch, on a real GPU."""

import pytest

import warptune as wt
from support.cpu_rank import operation
from support.gpus import NEEDS_GPU
from support.in_process import Tuning

pytestmark = NEEDS_GPU


def test_a_solver_gets_tensors_on_the_ranks_stream(tmp_path):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")

    def arguments(rng, device="cpu"):
        q, k = torch.randn(64, 2, 32, dtype=torch.bfloat16, device=device).unbind(1)
        w = torch.rand(32, device=device).to(torch.float8_e4m3fn)
        return {"y": wt.Out((64, 32), torch.float32), "q": q, "k": k, "w": w}

    def product(a):
        return {"y": a["q"].float() * a["k"].float() * a["w"].float()}

    def call(g, c, y, **a):
        assert y.is_cuda and torch.cuda.current_stream().cuda_stream == cupy.cuda.get_current_stream().ptr
        y.copy_(product(a)["y"])

    solver = wt.Python(name="p", call=call, prepare=lambda g, c, a: {"w": a["w"].float()})
    kernel = Tuning(tmp_path, "cuda", operation(solver, arguments, product, arrays="torch")).winner(0)
    a = arguments(None, "cuda") | {"y": torch.empty(64, 32, device="cuda")}
    kernel(**a)
    assert torch.equal(a["y"], product(a)["y"])
