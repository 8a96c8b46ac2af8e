"""The back end of a GPU that only outside programs use, and the choice between it and the usual one."""

from collections.abc import Iterable
from pathlib import Path

from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.platforms.cuda.driver import libcuda
from warptune.tasks.platforms.cuda.driver.devices import cuda_devices, gpu_slot, require_driver
from warptune.tasks.platforms.cuda.driver.nvml import Monitor
from warptune.tasks.platforms.cuda.timer import RACE_MARGIN
from warptune.tasks.runner.backend import Backend, Telemetry
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.operation import Operation


class GpuProgramBackend(CpuBackend):
    """Keeps and checks the arrays on the host. With no context here, a program has the whole GPU to itself."""

    race_margin = RACE_MARGIN

    def __init__(self, scratch: Path, neighbours: int) -> None:
        require_driver()
        super().__init__(scratch, neighbours)
        self.device, self.slot = cuda_devices()[0], gpu_slot()
        self._monitor = Monitor(libcuda.bus_id(0), has_context=False)

    def telemetry(self) -> Telemetry:
        return self._monitor.telemetry()

    def warnings(self) -> list[str]:
        return self._monitor.warnings()


def gpu_backend(
    operations: Iterable[Operation], solvers: Iterable[str], scratch: Path, neighbours: int, former_bytes: int
) -> Backend:
    """`solvers`: the names of those that were chosen; none for all. See `CudaBackend` for `former_bytes`."""
    names = set(solvers)
    needs_context = any(
        operation.gpu_reference or not isinstance(solver, Command)
        for operation in operations
        for solver in operation.solvers
        if solver.runs_on("cuda") and (not names or solver.name in names)
    )
    return CudaBackend(former_bytes) if needs_context else GpuProgramBackend(scratch, neighbours)
