"""The host's CPU."""

import os
import platform
import re
from functools import cache
from pathlib import Path

from warptune.tasks.core.platform import Hardware, Lazy, Platform

# The most in one cycle of one core, in 8-bit integers.
_VECTOR_OPERATIONS = 512  # twice what two 512-bit dot-product units do
_MATRIX_OPERATIONS = 4096  # twice what Intel's AMX does, which leaves room for Arm's SME
_BYTES = 256  # four 64-byte loads or stores in L1
_MOST_GHZ = 6.5
_AMD_FAMILIES = (21, 22, 23, 25, 26)  # up to Zen 5
_FIRST_INTEL_WITH_AMX = 143  # Sapphire Rapids, among the models of family 6


class CpuPlatform(Platform):
    name, noun, unit, arrays = "CPU", "the CPU", "cores", "numpy"
    is_gpu = cross_compiles = False  # because of -march=native
    # A neighbour on the core's other hardware thread can nearly halve its speed for seconds, unseen.
    finalists, finalist_margin, slow_rank_factor = 8, 2.0, 2.0

    compiler = Lazy(f"{__package__}.c:COMPILER")
    binding = Lazy(f"{__package__}.binding")
    open_backend = Lazy(f"{__package__}.backend:open_backend")
    check = Lazy(f"{__package__}.doctor:check")

    def discover(self, may_initialise: bool = True) -> list[Hardware]:
        properties = cpu_properties()
        name = properties.get("model name") or f"CPU {properties.get('CPU part', platform.processor())}"
        # Virtual machines give whole generations one name, so the model number is part of the architecture.
        model = "-".join(properties[key] for key in ("cpu family", "model") if key in properties)
        return [(name, "-".join(filter(None, (platform.machine(), model))), os.cpu_count() or 1)]

    def ceilings(self, arch: str) -> tuple[float, float] | None:
        if arch != "aarch64" and arch.partition("-")[0] != "x86_64":
            return None
        found = re.fullmatch(r"x86_64-([0-9]{1,4})-([0-9]{1,4})", arch)
        family, model = map(int, found.groups()) if found else (0, 0)
        has_only_vectors = family in _AMD_FAMILIES or (family == 6 and model < _FIRST_INTEL_WITH_AMX)
        return _MOST_GHZ * (_VECTOR_OPERATIONS if has_only_vectors else _MATRIX_OPERATIONS), _MOST_GHZ * _BYTES


@cache
def cpu_properties() -> dict[str, str]:
    """The first processor's lines of /proc/cpuinfo."""
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
