"""The interpreter's back end: the CPU's memory and clock, with Triton kernels for candidates."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from warptune.tasks.core.devices import devices_of
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.interpreter.binding import Module
from warptune.tasks.runner.device.backend import BoundKernel, Telemetry
from warptune.tasks.spec.solvers import Launch


class InterpreterBackend(CpuBackend):
    max_repeats = 1

    def __init__(self, scratch: Path, neighbours: int = 1) -> None:
        super().__init__(scratch, neighbours)
        self.device, self.slot = devices_of("interpreter")[0], f"process {os.getpid()}"

    def load(self, binary: bytes) -> Any:
        return Module(binary)

    def bind(self, module: Any, entry: str, launches: Sequence[Launch], arguments: Mapping[str, Any]) -> BoundKernel:
        return self.bind_python(partial(module.run, launches, *arguments.values()))

    def telemetry(self) -> Telemetry:
        return Telemetry()  # a shared core is no reason to call a kernel again


def open_backend(
    operations: object, solvers: object, scratch: Path, neighbours: int, former_bytes: int
) -> InterpreterBackend:
    return InterpreterBackend(scratch, neighbours)
