"""Asks NVIDIA's driver about its GPUs, and creates no context. Run as a script, it prints the answer.

It imports nothing of warptune and little else, so that the script starts quickly.
"""

import ctypes
import sys

Gpu = tuple[str, int, int, int]  # name, major and minor compute capability, SMs

_SM_COUNT, _COMPUTE_MODE, _MAJOR, _MINOR, _MPS_ENABLED = 16, 20, 75, 76, 133  # CUdevice_attribute
_EXCLUSIVE_PROCESS = 3


def library() -> ctypes.CDLL:
    """Loads the driver, which initialises nothing. Raises OSError on a machine without it."""
    return ctypes.CDLL("libcuda.so.1")


def is_initialised() -> bool:
    return not library().cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


def gpus() -> list[Gpu]:
    """The visible GPUs, by ordinal. Initialises the driver in this process."""
    driver, count = library(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        (_name(n), _attribute(n, _MAJOR), _attribute(n, _MINOR), _attribute(n, _SM_COUNT)) for n in range(count.value)
    ]


def admits_one_process(ordinal: int) -> bool:
    return _attribute(ordinal, _COMPUTE_MODE) == _EXCLUSIVE_PROCESS and not _attribute(ordinal, _MPS_ENABLED)


def bus_id(ordinal: int) -> str:
    text = ctypes.create_string_buffer(32)
    library().cuDeviceGetPCIBusId(text, len(text), _handle(ordinal))
    return text.value.decode()


def uuid(ordinal: int) -> bytes:
    """A GPU's UUID: a MIG instance's own, and not its card's."""
    octets = ctypes.create_string_buffer(16)
    library().cuDeviceGetUuid_v2(octets, _handle(ordinal))
    return octets.raw


def _handle(ordinal: int) -> ctypes.c_int:
    handle = ctypes.c_int()
    library().cuDeviceGet(ctypes.byref(handle), ordinal)
    return handle


def _name(ordinal: int) -> str:
    text = ctypes.create_string_buffer(256)
    library().cuDeviceGetName(text, len(text), _handle(ordinal))
    return text.value.decode()


def _attribute(ordinal: int, number: int) -> int:
    """A GPU's attribute, or 0 if this driver does not know it."""
    value = ctypes.c_int()
    library().cuDeviceGetAttribute(ctypes.byref(value), number, _handle(ordinal))
    return value.value


if __name__ == "__main__":
    sys.stdout.write(f"\n{gpus()!a}")
