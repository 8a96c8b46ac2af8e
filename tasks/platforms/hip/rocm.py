"""Finds ROCm's libraries, and asks its runtime about the GPUs. Run as a script, it prints the answer.

It imports nothing of warptune and little else, so that the script starts quickly.
"""

import ctypes
import os
import re
import sys
from pathlib import Path

INSTALL_CUPY = "Install the CuPy for your ROCm, such as cupy-rocm-7-0, and no other."

_COMPUTE_UNITS = 63  # hipDeviceAttributeMultiprocessorCount
_NAME_BYTES, _MOST_PROPERTY_BYTES = 256, 8192  # of hipDeviceProp_t


def is_expected() -> bool:
    """Whether this machine has AMD's kernel driver, or a user who names a ROCm."""
    return os.path.exists("/dev/kfd") or bool(os.environ.get("ROCM_PATH"))


def library_path(name: str) -> Path | None:
    """The file of one of ROCm's libraries. Only ROCM_PATH is searched, if it is set."""
    named = os.environ.get("ROCM_PATH")
    roots = [named] if named else filter(None, [os.environ.get("ROCM_HOME"), sys.prefix, "/opt/rocm", "/usr"])
    folders = (Path(root, folder) for root in roots for folder in ("lib", "lib64", "lib/x86_64-linux-gnu"))
    found = (path for folder in folders for path in sorted(folder.glob(f"lib{name}.so*")) if path.exists())
    return next(map(Path.resolve, found), None)


def gpus(runtime: str) -> list[tuple[str, int]]:
    """The architecture and compute units of each visible GPU. Initialises the library `runtime` in this process."""
    hip, count, units = ctypes.CDLL(runtime), ctypes.c_int(), ctypes.c_int()
    if hip.hipGetDeviceCount(ctypes.byref(count)):
        return []
    found = []
    for ordinal in range(count.value):
        properties = ctypes.create_string_buffer(_MOST_PROPERTY_BYTES)
        hip.hipGetDevicePropertiesR0600(properties, ordinal)
        hip.hipDeviceGetAttribute(ctypes.byref(units), _COMPUTE_UNITS, ordinal)
        # gcnArchName, as in `gfx942:sramecc+:xnack-`, is the only text after the product's name.
        arch = re.search(rb"(gfx[0-9a-f]{3,4})[:\0]", properties.raw[_NAME_BYTES:])
        found.append((arch[1].decode() if arch else "unknown", units.value))
    return found


if __name__ == "__main__":
    sys.stdout.write(f"\n{gpus(sys.argv[1])!a}")
