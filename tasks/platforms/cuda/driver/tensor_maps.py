"""Tensor maps for TMA, encoded as Triton's launcher encodes a descriptor that was made on the host."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from warptune.tasks.platforms.cuda.driver import libcuda
from warptune.tasks.runner.device.backend import LaunchError
from warptune.tasks.triton.launch import Descriptor

_BYTES = 128  # its size, and more than its alignment
_MAP = np.dtype([("words", np.uint64, _BYTES // 8)])
_HOST_TYPES = {8: 10, 9: 8, 10: 9}  # CUtensorMapDataType, where it is not the device's number
_TF32, _NO_INTERLEAVE, _PROMOTE_128_BYTES = 11, 0, 2
# Up to this driver, CUTLASS and Triton clear one bit in the map of a small tensor.
_LAST_FAULTY_DRIVER, _SMALL_BYTES, _FAULTY_BIT = 13010, 128 << 10, np.uint64(1 << 21)


def tensor_map(layout: Mapping[str, Any], descriptor: Descriptor, address: int) -> np.void:
    """The struct that a kernel takes by value. `layout` is the compiler's."""
    shape, rank, size = list(descriptor.shape[::-1]), len(descriptor.shape), layout["elem_size"]
    shape[0] *= 2 if layout["fp4_padded"] else 1
    strides = [size * stride for stride in descriptor.strides[::-1]]
    kind = _TF32 if any(descriptor.flags[1:]) else _HOST_TYPES.get(layout["elem_type"], layout["elem_type"])
    room = np.zeros(2 * _BYTES, np.uint8)
    words = room[-room.ctypes.data % _BYTES :][:_BYTES].view(np.uint64)
    driver, version, longs, ints = libcuda.library(), ctypes.c_int(), ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    status = driver.cuTensorMapEncodeTiled(
        *(ctypes.c_void_p(words.ctypes.data), kind, rank, ctypes.c_void_p(address)),
        *(longs(*shape), longs(*strides[1:]), ints(*layout["block_size"][::-1]), ints(*[1] * rank)),
        *(_NO_INTERLEAVE, layout["swizzle"], _PROMOTE_128_BYTES, int(descriptor.flags[0])),
    )
    if status:
        raise LaunchError(f"the driver refused a tensor map (error {status}) for {descriptor}")
    driver.cuDriverGetVersion(ctypes.byref(version))
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if version.value <= _LAST_FAULTY_DRIVER and span < _SMALL_BYTES:
        words[1] &= ~_FAULTY_BIT
    struct: np.void = words.view(_MAP)[0]
    return struct
