"""Samples on an emulated device, where calls are slow and times mean little."""

from warptune.tasks.runner.buffers import SECOND_POISON
from warptune.tasks.runner.timing import KernelSampler, reject


class EmulatedSampler(KernelSampler):
    """Calls a kernel only to check it. The time of each such call is a sample."""

    def run_once(self) -> None:
        super().run_once()
        self.samples.append(self._call_us)
        self._calls, self._kernel_us = self._calls + 1, self._kernel_us + self._call_us

    def race(self, leader_us: float | None) -> None:
        pass

    def take_checked(self, when: str) -> None:
        self.arena.reset(SECOND_POISON)
        self.run_once()
        reject(self.arena.find_fault(), when)
