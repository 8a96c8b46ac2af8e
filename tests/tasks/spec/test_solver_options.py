"""Workspaces, constant memory, the device in a solver's functions, and reasons for a refusal."""

import weakref

import numpy as np
import pytest

import warptune as wt
from support import stub_gpu
from support.cpu_rank import Rank, c_solver, doubling
from support.gpus import to_device
from warptune.kernels import bind
from warptune.tasks.builder.builds import make_build
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.core.devices import cpu_device, parse_device, typical_gpu
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.platforms.cuda.compiler.elf import variable_sizes

STAGED = """
void kernel(float* out, const float* x, int n, float* staged) {
  for (int i = 0; i < n + (MODE == 1); i++) staged[i] = x[i % n];
  if (MODE == 2) staged[-1] = 0;
  for (int i = 0; i < n; i++) out[i] = 2 * staged[i];
}
"""
G = wt.Values({})


def test_a_workspace_is_guarded(tmp_path):
    solver = c_solver(tmp_path, STAGED, modes=(1, 2, 0), workspace=lambda g, c: 4000)
    past, before, right = Rank(tmp_path, doubling(solver)).run()
    assert past.detail == "wrote past the end of its 4,000-byte workspace"
    assert before.detail == "wrote before the start of its 4,000-byte workspace"
    assert right.status == "ok"


@pytest.mark.parametrize("needs", ["*flag == 0", "*flag < 0", "*flag > 0"])
def test_a_kernel_cannot_rely_on_what_its_workspace_holds(tmp_path, needs):
    source = f"""void kernel(float* out, const float* x, int n, int* flag) {{
      if ({needs}) for (int i = 0; i < n; i++) out[i] = 2 * x[i];
    }}"""
    assert Rank(tmp_path, doubling(c_solver(tmp_path, source, workspace=lambda g, c: 4))).statuses() == ["wrong_result"]


@pytest.mark.parametrize("size", [0, 12])
def test_a_python_solver_gets_its_workspace_by_name(tmp_path, size):
    def call(g, c, out, x, n, workspace):
        assert (workspace.dtype, len(workspace)) == (np.uint8, size)
        np.multiply(x, 2, out=out)

    operation = doubling(wt.Python(name="python", call=call, workspace=lambda g, c: size))
    assert Rank(tmp_path, operation).statuses() == ["ok"]


class SmallMemory(CpuBackend):
    """Refuses to hold more than a million bytes, as a GPU would."""

    def __init__(self, folder, capacity_bytes):
        super().__init__(folder)
        self.capacity_bytes, self.held = capacity_bytes, []

    def allocate(self, size):
        if size + sum(taken for memory, taken in self.held if memory() is not None) > 10**6:
            raise MemoryError
        array = super().allocate(size)
        self.held.append((weakref.ref(array.base), size))
        return array


@pytest.mark.parametrize("capacity_bytes", [900_000, 10**9])
def test_other_geometries_give_way_to_a_workspace(tmp_path, capacity_bytes):
    solver = wt.Python(
        name="python",
        call=lambda g, c, out, x, n, workspace: np.multiply(x, 2, out=out),
        params={"size": [0, 600_000, 2 * 10**6]},
        workspace=lambda g, c: c.size,
    )
    rank = Rank(tmp_path, doubling(solver, size=10_000), SmallMemory(tmp_path, capacity_bytes))
    assert [rank.statuses(0, problem=problem) for problem in range(3)] == [["ok"]] * 3
    assert rank.statuses(1, 2) == ["ok", "out_of_memory"]


def test_a_workspace_counts_against_the_ranks_share_of_memory(tmp_path):
    rank = Rank(tmp_path, doubling(wt.Python(name="python", call=print, workspace=lambda g, c: 10**7)))
    rank.backend.capacity_bytes = 10**7
    (outcome,) = rank.run()
    assert outcome.status == "out_of_memory" and "and its workspace it needs" in outcome.detail


def test_a_callable_kernel_brings_its_own_workspace(tmp_path):
    operation = doubling(c_solver(tmp_path, STAGED, workspace=lambda g, c: 32), size=8)
    out, x = np.zeros(8, np.float32), np.arange(8, dtype=np.float32)
    bind(operation, "c", {"MODE": 0}, {}, cpu_device())(out, x, 8)
    assert out.tolist() == (2 * x).tolist()


def test_the_workspace_is_part_of_what_was_measured(tmp_path):
    small, large = (
        make_build(operation, operation.solvers[0], cpu_device())
        for operation in (
            doubling(c_solver(tmp_path, STAGED, workspace=lambda g, c: 8)),
            doubling(c_solver(tmp_path, STAGED, workspace=lambda g, c: 16)),
        )
    )
    assert small.id != large.id
    assert small.executable(0, "binary", (), 8) != small.executable(0, "binary", (), 16)


@pytest.mark.parametrize("size", [1.5, -1, None])
def test_a_workspace_needs_a_whole_size(size):
    with pytest.raises(wt.WarptuneError, match="whole number of bytes"):
        wt.Python(name="p", call=print, workspace=lambda g, c: size).workspace_bytes(cpu_device(), G, G)


def test_functions_get_the_device_if_they_name_it():
    solver = wt.Python(
        name="p",
        call=print,
        applies=lambda g, device: device.capability >= 80 or wt.Skip("needs sm_80"),
        valid=lambda g, c, device: c.bytes <= device.shared_bytes,
    )
    assert [solver.refusal(typical_gpu(arch), G) for arch in ("sm_75", "sm_90")] == ["needs sm_80", ""]
    large = wt.Values({"bytes": 200_000})
    assert solver.refusal(typical_gpu("sm_80"), G, large).startswith("`valid` is false (test_solver_options.py, line")
    assert not solver.refusal(typical_gpu("sm_90"), G, large)


@pytest.mark.parametrize("device", [cpu_device(), typical_gpu(), wt.Device("cuda", "A (B, 3 SMs) C", "sm_120", 7)])
def test_a_device_is_known_from_its_name(device):
    assert parse_device(device.id) == device


@pytest.fixture
def weighted(tmp_path):
    (tmp_path / "k.cu").write_text(
        """__constant__ float weights[8];
        extern "C" __global__ void kernel(float* out, int n) { out[threadIdx.x] = 2 * weights[threadIdx.x]; }"""
    )

    def make(size, symbol="weights", argument="x"):
        options = {"constants": {symbol: argument}, "launch": lambda g, c: wt.Launch(1, size)}
        return doubling(wt.Cuda(name="cuda", source=tmp_path / "k.cu", entry="kernel", **options), size=size)

    return make


def on_stub_gpu(monkeypatch, operation):
    stub_gpu.install(monkeypatch)
    kernel = bind(operation, "cuda", {}, {}, stub_gpu.device())
    job = make_build(operation, operation.solvers[0], stub_gpu.device()).compile_job((), 0)
    binary = BinaryCache.from_environment().get(job.key()).binary
    assert variable_sizes(nvrtc.unpack(binary)[1])["weights"] == 32
    return kernel


def test_a_constant_is_copied_for_each_call_and_not_passed(monkeypatch, weighted):
    kernel = on_stub_gpu(monkeypatch, weighted(8))
    out = to_device(np.zeros(8, np.float32))
    for value in (1, 3):
        kernel(out, to_device(np.full(8, value, np.float32)), 8)
        assert out.get().tolist() == [2 * value] * 8


@pytest.mark.parametrize(
    ("size", "symbol", "message"),
    [(9, "weights", "32 bytes, and its argument has 36"), (8, "w", "no __constant__")],
)
def test_a_constant_that_does_not_fit_is_refused(monkeypatch, weighted, size, symbol, message):
    kernel = on_stub_gpu(monkeypatch, weighted(size, symbol))
    with pytest.raises(wt.WarptuneError, match=message):
        kernel(to_device(np.zeros(size, np.float32)), to_device(np.zeros(size, np.float32)), size)


@pytest.mark.parametrize("argument", ["n", "nothing"])
def test_a_constant_must_be_an_array(weighted, argument):
    with pytest.raises(wt.WarptuneError, match="no input array"):
        weighted(8, argument=argument).solvers[0].parameters({"x": np.zeros(8), "n": np.int32(8)}, None)
