"""AMD's GPUs."""

import os
import re
from functools import cache

from warptune.tasks.core.platform import Hardware, Lazy, Platform
from warptune.tasks.platforms.discovery import answer_of_script

# Of the largest card of each architecture. For RDNA, HIP counts pairs of compute units.
TYPICAL_UNITS = {
    "gfx906": 60,
    "gfx908": 120,
    "gfx90a": 104,
    "gfx942": 304,
    "gfx950": 256,
    "gfx1030": 40,
    "gfx1100": 48,
    "gfx1101": 30,
    "gfx1102": 16,
    "gfx1150": 8,
    "gfx1151": 20,
    "gfx1200": 16,
    "gfx1201": 32,
}
_INSTINCTS = {"gfx942130": "MI300X", "gfx942e4": "MI300A", "gfx94250": "MI308X", "gfx950100": "MI355X"}
_LDS_KIB, _OTHER_LDS_KIB = {"gfx950": 160}, 64
_MOST_UNITS_IN_DECIMAL = 64
_RUNTIME_VARIABLE = "ROCR_VISIBLE_DEVICES"  # it applies before HIP's own


class HipPlatform(Platform):
    product, noun, unit, visibility_variable = "AMD GPU", "an AMD GPU", "CUs", "HIP_VISIBLE_DEVICES"
    arch_pattern, typical_arch = r"gfx(9|1[0-9])[0-9a-f]{2}", "gfx942"
    is_ray_gpu = runs_triton = only_if_present = True
    also_builds = ("cuda",)

    compiler = Lazy(f"{__package__}.resources:COMPILER")
    binding = Lazy("warptune.tasks.platforms.cuda.binding")
    open_backend = Lazy(f"{__package__}.backend:open_backend")
    check = Lazy(f"{__package__}.doctor:check")
    require = Lazy(f"{__package__}.backend:require_hip")

    def discover(self, may_initialise: bool = True) -> list[Hardware]:
        """Always asks from a child process, since PyTorch may have loaded a runtime of its own in this one."""
        from warptune.tasks.platforms.hip import rocm

        if self.visible() == "" or not rocm.is_expected() or not (runtime := rocm.library_path("amdhip64")):
            return []
        gpus = _gpus(rocm.__file__, str(runtime), self.visible(), os.environ.get(_RUNTIME_VARIABLE))
        return [(_miopen_name(arch, units), arch, units) for arch, units in gpus]

    def preload(self) -> None:
        import cupy  # noqa: F401

    def visible(self) -> str | None:
        """HIP reads CUDA's variable when its own is not set."""
        return os.environ.get(self.visibility_variable, os.environ.get("CUDA_VISIBLE_DEVICES"))

    def ray_environment(self) -> dict[str, str]:
        """Ray refuses to be imported if only ROCR_VISIBLE_DEVICES chooses the GPUs, as under Slurm."""
        if _RUNTIME_VARIABLE not in os.environ:
            return {}
        count = len(list(filter(None, os.environ[_RUNTIME_VARIABLE].split(","))))  # HIP numbers these from 0
        visible = self.visible()
        return {self.visibility_variable: ",".join(map(str, range(count))) if visible is None else visible}

    def owns(self, arch: str, unit: str) -> bool:
        return unit == self.unit and arch.startswith("gfx")

    def product_name(self, name: str, label: str) -> str:
        """Some products differ only in memory, so a label such as MI325X decides."""
        model = label if re.fullmatch(r"MI[0-9]+[A-Z]*", label) else _INSTINCTS.get(name)
        return f"AMD Instinct {model}" if model else name

    def typical_units(self, arch: str) -> int:
        return TYPICAL_UNITS.get(arch, 64)

    def shared_bytes(self, arch: str) -> int:
        return 1024 * _LDS_KIB.get(arch, _OTHER_LDS_KIB)

    def triton_target(self, arch: str) -> tuple[str, str, int]:
        return "hip", arch, 64 if arch.startswith("gfx9") else 32


def _miopen_name(arch: str, units: int) -> str:
    """What MIOpen calls its databases for this GPU, so that results imported from them have the same id."""
    return f"{arch}_{units}" if units <= _MOST_UNITS_IN_DECIMAL else f"{arch}{units:x}"


@cache
def _gpus(script: str, runtime: str, *variables: str | None) -> list[tuple[str, int]]:
    """`variables` are those that decide the answer."""
    return answer_of_script("-S", script, runtime) or []
