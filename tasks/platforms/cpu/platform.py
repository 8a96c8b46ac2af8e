"""The host's CPU."""

import os
import platform
from functools import cache
from pathlib import Path

from warptune.tasks.core.platform import Hardware, Lazy, Platform


class CpuPlatform(Platform):
    name, noun, unit, arrays = "CPU", "the CPU", "cores", "numpy"
    is_gpu = cross_compiles = False  # because of -march=native
    finalists, finalist_margin, slow_rank_factor = 8, 1.3, 2.0  # it is shared with the rest of its machine, so noisier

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


@cache
def cpu_properties() -> dict[str, str]:
    """The first processor's lines of /proc/cpuinfo."""
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
