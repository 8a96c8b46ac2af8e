"""Triton kernels whose specs, heuristics and descriptors are written for PyTorch."""

import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import warptune as wt
from support.cpu_rank import Rank, operation
from warptune.kernels import bind
from warptune.tasks.platforms.interpreter.backend import InterpreterBackend

torch = pytest.importorskip("torch")


@triton.heuristics({"BY": lambda a: {torch.bfloat16: 2, torch.float32: 3}[a["out"].dtype]})
@triton.heuristics({"NARROW": lambda a: a["out"].dtype in (torch.float16, torch.bfloat16) and a["out"].size(1) == 16})
@triton.jit
def times(out, x, BY: tl.constexpr, NARROW: tl.constexpr):
    tl.static_assert(NARROW)
    tl.store(out + 16 * tl.arange(0, 8)[:, None] + tl.arange(0, 16), BY * x.load([0, 0]))


def test_heuristics_see_torchs_dtypes_and_prepare_describes_tensors(tmp_path):
    def prepare(g, c, a):
        return {"x": TensorDescriptor.from_tensor(a["x"], [8, 16])}

    op = operation(
        wt.Triton(name="t", kernel=times, prepare=prepare, grid=lambda g, c: 1),
        lambda rng: {"out": wt.Out((8, 16), torch.bfloat16), "x": torch.from_numpy(rng.random((8, 16))).bfloat16()},
        lambda a: {"out": 2 * a["x"]},
        arrays="torch",
    )
    rank = Rank(tmp_path, op, InterpreterBackend(tmp_path))
    assert [one.detail or one.status for one in rank.run()] == ["ok"]

    out, x = torch.rand(2, 8, 16).bfloat16()
    bind(op, "t", {}, {}, rank.backend.device)(out, x)
    assert torch.equal(out, 2 * x)
