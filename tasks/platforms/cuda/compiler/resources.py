"""What a binary's kernels take of a GPU, and whether that GPU could launch them. Needs no GPU."""

import math
from collections.abc import Callable, Sequence

from warptune.tasks.builder.compile import Compiler, Kernels, KernelUsage
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.devices import Device
from warptune.tasks.core.platform import platform_of
from warptune.tasks.platforms.cuda.compiler import elf, nvcc, nvrtc
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.triton.launch import split_binary

# The compute capabilities whose limits the CUDA programming guide gives. They differ only in shared memory.
_KNOWN = frozenset({70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121})
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MAX_THREADS, _MAX_REGISTERS = 1024, 65536  # per block
_REGISTER_UNIT, _THREAD_UNIT = 8, 128  # a thread gets registers in eights, and a block for four warps at a time

Refusal = Callable[[Device, KernelUsage, Launch, Sequence[int]], str]  # the last is the block that is really launched


def kernels_in(job: CompileJob, binary: bytes) -> Kernels:
    """Reads the cubin itself, so that one from the cache tells as much as a new one."""
    return by_entry(job, binary, lambda cubin: elf.kernels(cubin, platform_of(job.kind).capability(job.target)))


def by_entry(job: CompileJob, binary: bytes, read: Callable[[bytes], Kernels]) -> Kernels:
    """A binary's kernels, with what Triton adds at launch. `read` gives those of one module, by symbol."""
    kernels: dict[str, KernelUsage] = {}
    for symbols, cubin in map(nvrtc.unpack, split_binary(binary)):
        found = read(cubin)
        threads, dynamic_bytes = map(int, symbols[""].split()[:2]) if job.is_triton else (None, 0)
        kernels |= {
            entry: kernel._replace(shared_bytes=kernel.shared_bytes + dynamic_bytes, threads=threads)
            for entry in job.entries
            if (kernel := found.get(symbols.get(entry, "")))
        }
    return kernels


def launch_refusal(device: Device, kernels: Kernels, launches: Sequence[Launch]) -> str:
    """Why the driver is certain to refuse one of these launches. Empty if it is not, or if we cannot tell."""
    return first_refusal(device, kernels, launches, _refusal) if device.capability in _KNOWN else ""


def first_refusal(device: Device, kernels: Kernels, launches: Sequence[Launch], vendors_refusal: Refusal) -> str:
    """Why the first launch that cannot run cannot. Numbers have no commas, so that like causes are grouped."""
    for launch in launches:
        kernel = kernels.get(launch.entry or "")
        if not kernel or (kernel.threads and 0 in launch.grid):  # Triton skips an empty grid
            continue
        block = (kernel.threads, 1, 1) if kernel.threads else launch.block
        if (threads := math.prod(block)) > _MAX_THREADS:
            why = f"its block has {threads} threads, and the most is {_MAX_THREADS}"
        else:
            why = vendors_refusal(device, kernel, launch, block)
        if why:
            return f"{launch.entry} cannot launch on {device.arch}: {why}."
    return ""


def _refusal(device: Device, kernel: KernelUsage, launch: Launch, block: Sequence[int]) -> str:
    threads = math.prod(block)
    for name, sizes, limits in (("block", block, _MAX_BLOCK), ("grid", launch.grid, _MAX_GRID)):
        for axis, size, limit in zip("xyz", sizes, limits, strict=True):
            if not 1 <= size <= limit:
                return f"its {name}'s {axis} is {size}, and must be from 1 to {limit}"
    if why := bounds_refusal(device, kernel, threads, launch.shared):
        return why
    if (needed := _round_up(kernel.registers, _REGISTER_UNIT) * _round_up(threads, _THREAD_UNIT)) > _MAX_REGISTERS:
        return f"{threads} threads of {kernel.registers} registers take {needed}, and a block can have {_MAX_REGISTERS}"
    return ""


def bounds_refusal(device: Device, kernel: KernelUsage, threads: int, dynamic_bytes: int) -> str:
    """Why a block exceeds its kernel's launch bounds, or the device's shared memory."""
    if kernel.max_threads and threads > kernel.max_threads:
        return f"its block has {threads} threads, and its __launch_bounds__ allow {kernel.max_threads}"
    if dynamic_bytes < 0:
        return f"it asks for {dynamic_bytes} bytes of shared memory"
    if (shared_bytes := kernel.shared_bytes + dynamic_bytes) > device.shared_bytes:
        return f"it needs {shared_bytes} bytes of shared memory, and a block can have {device.shared_bytes}"
    return ""


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


_NVCC = Compiler(
    toolchain=nvcc.toolchain,
    compile_job=nvcc.compile_job,
    arguments=nvcc.arguments,
    target_flags=nvrtc.target_flags,
    tests_features=lambda tree: False,  # no result of it is from the plain target
)
COMPILER = Compiler(
    toolchain=nvrtc.toolchain,
    compile_job=nvrtc.compile_job,
    arguments=nvrtc.arguments,
    others={"nvcc": _NVCC},
    changes_folder=True,
    supports=nvrtc.supports,
    target_flags=nvrtc.target_flags,
    tests_features=nvrtc.tests_features,
    kernels_in=kernels_in,
    has_unknown_limits=lambda device: device.capability not in _KNOWN,
    launch_refusal=launch_refusal,
)
