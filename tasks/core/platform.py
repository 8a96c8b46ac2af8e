"""`Platform`, which holds all that is particular to one kind of device, and the registry of them.

Look-ups and `--help` import this and the platforms' classes, so those name their heavy parts with `Lazy`.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from warptune.tasks.core.errors import SetupError, describe_exception

Kind = str  # a platform's name in the registry
Hardware = tuple[str, str, int]  # a device's name, architecture and count of units

HOST, DEFAULT_GPU = "cpu", "cuda"
UNKNOWN = ""  # the kind of a GPU whose results we hold, and for which no platform is installed
BUILT_IN = {
    DEFAULT_GPU: "warptune.tasks.platforms.cuda.platform:CudaPlatform",
    "hip": "warptune.tasks.platforms.hip.platform:HipPlatform",
    "opencl": "warptune.tasks.platforms.opencl.platform:OpenClPlatform",
    HOST: "warptune.tasks.platforms.cpu.platform:CpuPlatform",
    "interpreter": "warptune.tasks.platforms.interpreter.platform:InterpreterPlatform",
}
_ENTRY_POINTS = "warptune.platforms"


class Lazy:
    """A class attribute that is imported on use, from `module` or `module:name`."""

    def __init__(self, path: str) -> None:
        self._module, _, self._name = path.partition(":")

    def __get__(self, instance: object, owner: object = None) -> Any:
        module = import_module(self._module)
        return getattr(module, self._name) if self._name else module


class Platform:
    """One kind of device. The defaults are those of an accelerator."""

    name, noun, product = "GPU", "a GPU", "GPU"  # in messages
    unit = "units"  # what a device's id counts
    is_gpu = True
    is_emulated = False  # it is used only by name, and its times mean little, so calls are made only to check them
    is_ray_gpu = False  # whether Ray counts and reserves these devices, as its resource `GPU`
    visibility_variable = ""  # the environment variable that lists the devices that a process may use
    arch_pattern = ""  # a regular expression for what --arch takes
    typical_arch = ""
    is_in_lookups = True  # otherwise a look-up starts its drivers only for a file that has its results
    cross_compiles = True  # otherwise only a node with the device can compile for it
    also_builds: tuple[Kind, ...] = ()  # other kinds, whose solvers' sources its compiler takes too
    only_if_present = False  # unless --device names it, a run considers it only if this machine has one
    runs_triton = measures_energy = False
    arrays = "cupy"  # the module whose arrays Python solvers get
    finalists, finalist_margin = 6, 1.1  # how many leaders enter a final, and how far behind the first they may be
    slow_rank_factor = 1.25  # a rank that takes this many times the others' median is not trusted

    compiler: Any  # a `builder.compile.Compiler`
    binding: Any  # a `kernels.Binding`, for callable kernels
    open_backend: Any  # (operations, chosen solvers' names, scratch, neighbours, former_bytes) -> `runner.Backend`
    check: Any = tuple  # () -> `doctor.Finding`s

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def discover(self, may_initialise: bool = True) -> list[Hardware]:
        """The devices that this process may use, by ordinal. Users' programs do not let it initialise a driver."""
        return []

    def require(self) -> None:
        """Raises SetupError, with the fix, unless this machine can tune on such a device."""
        if not self.discover():
            raise SetupError(f"no {self.product} was found. Choose another --device.")

    def preload(self) -> None:
        """Imports what a rank will need, and leaves the device alone."""

    def visible(self) -> str | None:
        """The list of devices to which this process is confined, if there is one."""
        return os.environ.get(self.visibility_variable)

    def ray_environment(self) -> dict[str, str]:
        """The environment variables that Ray needs on a machine with such devices."""
        return {}

    def slots(self) -> list[str]:
        """For each device, the value of `visibility_variable` that gives another process that device alone."""
        count, visible = len(self.discover()), self.visible()
        return list(map(str, range(count)) if visible is None else map(str.strip, visible.split(",")[:count]))

    def is_last_resort(self) -> bool:
        """Whether `--device auto` takes every other platform first, as when its only device is the host's CPU."""
        return False

    def uses_host_cores(self, slot: str) -> bool:
        """Whether a device is the host's CPU, so that its rank needs cores of its own."""
        return False

    def is_taken(self, slot: str, kinds: Collection[Kind]) -> bool:
        """Whether a run of these kinds times this device as one of another kind."""
        return False

    def owns(self, arch: str, unit: str) -> bool:
        """Whether an id with these parts is this platform's. Platforms that share a unit go by `arch`."""
        return unit == self.unit

    def product_name(self, name: str, label: str) -> str:
        """What other programs call a device, given its name without WARPTUNE_DEVICE_LABEL, and that label."""
        return name

    def typical_units(self, arch: str) -> int:
        return 1

    def capability(self, arch: str) -> int:
        return 0

    def shared_bytes(self, arch: str) -> int:
        return 0

    def ceilings(self, arch: str) -> tuple[float, float] | None:
        """The GFLOP/s and GB/s that no kernel can pass on one unit, in any dtype and cache. None if unknown."""
        return None

    def triton_target(self, arch: str) -> tuple[str, int | str, int]:
        """Triton's back end, architecture and warp size, if `runs_triton` and it is not emulated."""
        raise NotImplementedError


@cache
def platform_of(kind: Kind) -> Platform:
    if kind == UNKNOWN:
        return Platform(kind)
    if not is_kind(kind):
        raise SetupError(f"no platform is installed for {kind!r} on {os.uname().nodename}. Install its package there.")
    path = BUILT_IN.get(kind) or _plugins()[kind]
    try:
        make: Callable[[Kind], Platform] = Lazy(path).__get__(None)
        return make(kind)
    except Exception as error:
        cause = describe_exception(error)
        raise SetupError(f"cannot load the platform {kind} ({path}): {cause}. Mend or remove its package.") from error


def is_kind(name: object) -> bool:
    return isinstance(name, str) and (name in BUILT_IN or (name.isidentifier() and name in _plugins()))


def all_kinds() -> list[Kind]:
    """Every kind, in the order that `--device auto` prefers: the host follows all GPUs."""
    return sorted({**BUILT_IN, **_plugins()}, key=lambda kind: kind in BUILT_IN and not platform_of(kind).is_gpu)


def platforms() -> list[Platform]:
    return list(map(platform_of, all_kinds()))


def by_preference(candidates: Iterable[Platform]) -> Iterator[Platform]:
    """Moves the last resorts to the end. It asks each only when its turn comes, since that may load a driver."""
    last = []
    for platform in candidates:
        if platform.is_last_resort():
            last.append(platform)
        else:
            yield platform
    yield from last


def find_platform(fits: Callable[[Platform], object]) -> Platform | None:
    """The first platform that fits. Entry points are read only if no built-in one does."""
    return next(filter(fits, map(platform_of, BUILT_IN)), None) or next(filter(fits, platforms()), None)


def visibility(kind: Kind = HOST, slot: str = "") -> dict[str, str]:
    """The environment variables that show a process one device, and hide all other GPUs."""
    variables = {one.visibility_variable: "" for one in platforms()} | {platform_of(kind).visibility_variable: slot}
    return {name: value for name, value in variables.items() if name}


def ray_environment() -> dict[str, str]:
    return {name: value for one in platforms() for name, value in one.ray_environment().items()}


@cache
def _plugins() -> dict[Kind, str]:
    from importlib.metadata import entry_points

    return dict(sorted((one.name, one.value) for one in entry_points(group=_ENTRY_POINTS)))
