"""The built-ins' `library` solvers: PyTorch's where it is installed, and what identifies their results."""

import contextlib
import functools
import importlib.metadata
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.conv_cases import CUDA_CASES, name_of
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builtins import torch_views
from warptune.tasks.builtins.conv import conv, cudnn
from warptune.tasks.builtins.topk import solvers, topk
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.spec.loading import load_spec

# Of version 0.1.0, if every package has the version "1".
RELEASED_IDS = {"gemm": "d2d1c7958e0164e1", "conv": "098d56490db93352", "topk": "ca2fa0385b26b215"}
DESCRIBE = """
import sys
from warptune.tasks.builder.builds import Build, make_build
from warptune.tasks.core.devices import cpu_device, typical_gpu
from warptune.tasks.spec.loading import load_spec
for (operation,) in map(load_spec, ("conv", "topk")):
    cpu, gpu = (make_build(operation, operation.solvers[-1], device) for device in (cpu_device(), typical_gpu()))
    print(cpu.id, gpu.id, "torch 9.9" in gpu.toolchain)
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("name", RELEASED_IDS)
def test_released_cpu_results_stay_current(monkeypatch, name):
    (operation,) = load_spec(name)
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "1")
    (library,) = (solver for solver in operation.solvers if solver.name == "library")
    assert make_build(operation, library, cpu_device()).id == RELEASED_IDS[name]


def test_pytorch_for_cuda_changes_only_the_gpus_baselines(tmp_path):
    for folder in ("torch/lib", "torch-9.9.dist-info"):
        (tmp_path / "site-packages" / folder).mkdir(parents=True)
    site = tmp_path / "site-packages"
    (site / "torch/__init__.py").touch()
    (site / "torch-9.9.dist-info/METADATA").write_text("Name: torch\nVersion: 9.9\n")

    def describe():
        text = subprocess.check_output([sys.executable, "-c", DESCRIBE], env=os.environ | {"PYTHONPATH": str(site)})
        return map(bytes.split, text.splitlines())

    for_cpus = describe()
    (site / "torch/lib/libtorch_cuda.so").touch()
    pairs = zip(for_cpus, describe(), strict=True)
    assert [(old[0] == new[0], old[1] == new[1], old[2], new[2]) for old, new in pairs] == 2 * [
        (True, False, b"False", b"True")
    ]


def test_pytorch_is_handed_cupys_memory_and_stream(monkeypatch):
    stub_gpu.install(monkeypatch)
    import cupy

    streams = SimpleNamespace(stream=contextlib.nullcontext, ExternalStream=lambda *its: its, default_stream=str)
    torch = SimpleNamespace(as_tensor=lambda given, device: cupy.asarray(given), cuda=streams)
    monkeypatch.setitem(sys.modules, "torch", torch)
    for name in ("_view", "_stream"):  # no later test may be given these
        monkeypatch.setattr(torch_views, name, functools.cache(getattr(torch_views, name).__wrapped__))
    array = cupy.asarray(np.arange(6, dtype=np.int64).reshape(2, 3))

    view, owner = torch_views.as_tensor(array), weakref.ref(array)
    assert (view.data.ptr, view.get().tolist()) == (array.data.ptr, [[0, 1, 2], [3, 4, 5]])
    del array
    assert owner() is None
    with torch_views.on_cupy_stream() as default, cupy.cuda.Stream() as own, torch_views.on_cupy_stream() as external:
        assert (default, external) == ("0", (own.ptr, 0))


def run_on_cpu_tensors(monkeypatch, module, call, operation, shape):
    """Gives the geometry, the arrays after the call, and the reference's results."""
    monkeypatch.setattr(module, "as_tensor", pytest.importorskip("torch").from_numpy)
    monkeypatch.setattr(module, "on_cupy_stream", contextlib.nullcontext)
    g = wt.Values(make_geometry(operation.fields, shape, operation.name))
    given = operation.arguments(g, np.random.default_rng(0))
    arrays = {name: np.full(a.shape, 77, a.dtype) if isinstance(a, wt.Out) else a for name, a in given.items()}
    call(g, wt.Values({}), **arrays)
    return g, arrays, operation.reference(g, arrays)


@pytest.mark.parametrize("shape", [shape for _, shape, _ in CUDA_CASES], ids=name_of)
def test_pytorchs_conv_is_given_the_right_problem(monkeypatch, shape):
    _, arrays, expected = run_on_cpu_tensors(monkeypatch, cudnn, cudnn.convolve, conv, shape)
    np.testing.assert_allclose(arrays["out"], expected["out"], atol=2e-2 if "dtype" in shape else 1e-4)


def test_pytorchs_conv_has_full_precision_in_any_program_and_leaves_its_settings(monkeypatch):
    torch = pytest.importorskip("torch", minversion="2.9")
    backend, seen = torch.backends.cudnn, []

    def note(*_):
        seen.append((backend.conv.fp32_precision, backend.benchmark, torch.is_autocast_enabled()))

    monkeypatch.setattr(backend.rnn, "fp32_precision", "ieee")  # after which `allow_tf32` cannot be read
    monkeypatch.setattr(cudnn, "convolve_tensors", note)
    torch.set_autocast_enabled(True)
    try:
        run_on_cpu_tensors(monkeypatch, cudnn, cudnn.convolve, conv, CUDA_CASES[0][1])
        note()
    finally:
        torch.set_autocast_enabled(False)
    assert seen == [("ieee", True, False), ("tf32", False, True)]


@pytest.mark.parametrize("largest", [True, False])
def test_pytorchs_topk_is_given_the_right_problem(monkeypatch, largest):
    shape = {"rows": 3, "length": 500, "k": 9, "largest": largest}
    assert topk.check(*run_on_cpu_tensors(monkeypatch, solvers, solvers.torch_topk, topk, shape)) is None
