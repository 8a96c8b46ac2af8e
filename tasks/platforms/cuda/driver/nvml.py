"""What NVML can tell of one GPU. Only reads, and gives nothing where NVML is absent or refuses."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.cuda.driver import libcuda
from warptune.tasks.runner.device.backend import Telemetry

FRESH_S = 0.05

# nvmlClocksEventReasons, without those that slow no running kernel: idle, application clocks, display.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x10: "sync boost", 0x60: "thermal", 0x80: "power brake"}


class Monitor:
    """Reads one GPU's clock, temperature, power and other users."""

    def __init__(self, pci_bus_id: str, has_context: bool = True) -> None:
        """Finds the GPU by bus id, since NVML's ordinals ignore CUDA_VISIBLE_DEVICES."""
        self._nvml: Any = None
        self._handle: Any = None
        self._telemetry, self._read_at = Telemetry(), -FRESH_S
        self._others_before, self._ours = 0, int(has_context)
        self._is_mig, self._instance = False, None
        try:
            import pynvml
        except ImportError:
            return
        try:
            pynvml.nvmlInit()
            self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
            # A bus id names the whole card, whose other MIG instances belong to others.
            self._is_mig = bool((self._ask("nvmlDeviceGetMigMode") or [0])[0])
            if self._is_mig:
                self._instance = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid.UUID(bytes=libcuda.uuid(0))}")
        except pynvml.NVMLError:
            return

    def telemetry(self) -> Telemetry:
        if self._nvml is not None and time.monotonic() - self._read_at >= FRESH_S:
            nvml = self._nvml
            # Each second name is the older one, which NVIDIA is retiring.
            reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
            self._telemetry = Telemetry(
                clock_mhz=self._ask("nvmlDeviceGetClockInfo", of=(nvml.NVML_CLOCK_SM,)),
                temperature_c=self._ask(
                    "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", of=(nvml.NVML_TEMPERATURE_GPU,)
                ),
                throttle=tuple(name for bits, name in _THROTTLES.items() if (reasons or 0) & bits),
            )
            self._read_at = time.monotonic()
        return self._telemetry

    def require_energy(self) -> None:
        """Raises SetupError unless a kernel's energy can be read."""
        if self._is_mig:
            raise SetupError(
                "--objective energy needs a whole GPU, and this is a MIG instance, whose card's power includes that "
                "of the others. Use a GPU without MIG, or tune for time."
            )
        if self.energy_j() is None:
            self.power_w()

    def energy_j(self) -> float | None:
        """The whole board's energy since the driver was loaded."""
        millijoules = self._ask("nvmlDeviceGetTotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1e3

    def power_w(self) -> float:
        """The board's power draw. Raises SetupError if it cannot be read, since only a run that needs it asks."""
        if milliwatts := self._ask("nvmlDeviceGetPowerUsage"):
            return float(milliwatts / 1e3)
        cause = (
            "NVML is missing. Install nvidia-ml-py, and check that nvidia-smi works"
            if self._nvml is None
            else "NVML gives neither for this GPU. Use one whose power nvidia-smi shows"
        )
        raise SetupError(f"--objective energy needs the GPU's energy or power, but {cause}, or tune for time.")

    def warnings(self) -> list[str]:
        """Warns of other processes that are seen twice running: a rank that was just replaced takes a moment to go."""
        others = self._count_others()
        lasting, self._others_before = min(others, self._others_before), others
        if not lasting:
            return []
        who = "another process is" if lasting == 1 else f"{lasting} other processes are"
        return [f"{who} using this GPU, which disturbs timings. nvidia-smi lists them."]

    def _count_others(self) -> int:
        # Counted, not matched: in a container NVML gives the host's ids. Ours is among the computing ones.
        handle = self._instance if self._is_mig else self._handle
        if handle is None:
            return 0
        computing = self._ask("nvmlDeviceGetComputeRunningProcesses", handle=handle) or []
        drawing = self._ask("nvmlDeviceGetGraphicsRunningProcesses", handle=handle) or []
        only_drawing = {process.pid for process in drawing} - {process.pid for process in computing}
        return max(len(computing) - self._ours, 0) + len(only_drawing)

    def _ask(self, *names: str, of: tuple[int, ...] = (), handle: Any = None) -> Any:
        """The answer of the first of these functions that gives one, or None."""
        for name in names:
            function: Callable[..., Any] | None = getattr(self._nvml, name, None)
            if function is not None:
                try:
                    return function(handle or self._handle, *of)
                except self._nvml.NVMLError:
                    continue
        return None
