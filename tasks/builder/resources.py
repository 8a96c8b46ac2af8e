"""What a binary's kernels take of a GPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warptune.tasks.spec.solvers import Launch


class KernelUsage(NamedTuple):
    registers: int  # per thread
    spill_bytes: int  # a thread's local memory: spilled registers, and arrays that could not be held in registers
    shared_bytes: int  # per block, before what a launch adds
    max_threads: int | None = None  # by __launch_bounds__
    threads: int | None = None  # per block, if the compiler and not the launch decides, as in Triton


Kernels = Mapping[str, KernelUsage]  # by entry


class Resources(NamedTuple):
    """The most registers and memory that any of a config's launches takes. None unless it is a GPU binary."""

    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None  # static and dynamic


def resources_of(kernels: Kernels, launches: Sequence[Launch]) -> Resources:
    used = [(kernel, launch) for launch in launches if (kernel := kernels.get(launch.entry or ""))]
    each = [(kernel.registers, kernel.spill_bytes, kernel.shared_bytes + launch.shared) for kernel, launch in used]
    # A launch may ask for any amount, and the perf-db's column must hold it.
    return Resources(*(min(max(0, *amounts), 2**63 - 1) for amounts in zip(*each, strict=True)))
