"""What a code object's kernels take of an AMD GPU, and whether that GPU could launch them. Needs no GPU."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import msgpack

from warptune.tasks.builder.compile import Compiler, Kernels, KernelUsage
from warptune.tasks.core.devices import Device
from warptune.tasks.platforms.cuda.compiler import elf, resources
from warptune.tasks.platforms.hip import hiprtc
from warptune.tasks.platforms.hip.platform import TYPICAL_UNITS
from warptune.tasks.spec.solvers import Launch

_NOTE = struct.Struct("<III")  # the lengths of its owner and of its content, and its type
_METADATA = 32  # NT_AMDGPU_METADATA
_MAX_WORK_ITEMS = 2**32 - 1  # along one axis of a grid


def metadata(code: bytes) -> list[dict[str, Any]]:
    """What a code object says of each of its kernels."""
    notes, at, kernels = elf.section(code, ".note"), 0, []
    while at < len(notes):
        owner, length, kind = _NOTE.unpack_from(notes, at)
        start = at + _NOTE.size + -(-owner // 4) * 4
        if kind == _METADATA:
            kernels += msgpack.unpackb(notes[start : start + length])["amdhsa.kernels"]
        at = start + -(-length // 4) * 4
    return kernels


def _usage(code: bytes) -> dict[str, KernelUsage]:
    return {
        kernel[".name"]: KernelUsage(
            registers=kernel[".vgpr_count"],
            spill_bytes=kernel[".private_segment_fixed_size"],
            shared_bytes=kernel[".group_segment_fixed_size"],
            max_threads=kernel[".max_flat_workgroup_size"],
        )
        for kernel in metadata(code)
    }


def _launch_refusal(device: Device, kernels: Kernels, launches: Sequence[Launch]) -> str:
    return resources.first_refusal(device, kernels, launches, _refusal) if device.arch in TYPICAL_UNITS else ""


def _refusal(device: Device, kernel: KernelUsage, launch: Launch, block: Sequence[int]) -> str:
    """Registers never are the cause: the compiler keeps within the launch bounds."""
    for axis, blocks, size in zip("xyz", launch.grid, block, strict=True):
        if min(blocks, size) < 1 or blocks * size > _MAX_WORK_ITEMS:
            return f"it has {blocks} blocks of {size} along {axis}, and must have from 1 to {_MAX_WORK_ITEMS} threads"
    return resources.bounds_refusal(device, kernel, math.prod(block), launch.shared)


COMPILER = Compiler(
    toolchain=hiprtc.toolchain,
    compile_job=hiprtc.compile_job,
    arguments=hiprtc.arguments,
    changes_folder=True,
    supports=lambda arch: arch in TYPICAL_UNITS or hiprtc.supports(arch),  # Triton needs no hiprtc
    kernels_in=lambda job, binary: resources.by_entry(job, binary, _usage),
    has_unknown_limits=lambda device: device.arch not in TYPICAL_UNITS,
    launch_refusal=_launch_refusal,
)
