"""What the shared checking and timing code needs from a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from warptune.tasks.arrays.layouts import Array, Bytes, Layout
from warptune.tasks.core.devices import Device
from warptune.tasks.spec.solvers import Launch

DeviceArray = Any  # a NumPy or a CuPy array
Step = tuple[DeviceArray, DeviceArray] | None  # the target and the source of a small copy, or None for a call


class LaunchError(Exception):
    """A kernel could not be loaded or started, or a Python solver raised. The process is still usable."""


class CorruptedError(Exception):
    """This process can no longer be trusted, as after an illegal address on a GPU."""


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two flat device arrays of one dtype and length.

    Bytes (uint8) must be equal. Floats match where `got == expected`, where both are NaN, or where `expected` is
    finite and `abs(got - expected) <= atol + rtol * abs(expected)`: see `tolerance.mismatched`.
    The float dtypes are float16, bfloat16, float32 and float64; complex numbers arrive as pairs of those.
    """

    got: DeviceArray
    expected: DeviceArray
    rtol: float = 0.0
    atol: float = 0.0
    shifts: DeviceArray | None = None  # uint16: an element's `atol` is larger by 2 to this power


@dataclass(frozen=True, slots=True)
class Telemetry:
    """A device's condition at one moment."""

    clock_mhz: int | None = None
    temperature_c: int | None = None
    throttle: tuple[str, ...] = ()  # reasons for which the clock is being held down now
    waited_s: float = 0.0  # for a core that another program had, since the previous reading


class BoundKernel(Protocol):
    """A candidate, bound to its arguments. Its methods may raise LaunchError, CorruptedError or MemoryError."""

    is_host_bound: bool  # whether a GPU's latest samples were set by the host's work and waits, and not by its own

    def run(self) -> float:
        """Calls it exactly once and waits. Returns a rough time, in microseconds."""

    def sample(self, repeats: int, count: int, before: Callable[[], None] | None) -> list[float]:
        """`count` samples of microseconds per call, each over `repeats` calls back to back.

        `before` queues untimed work, and is called ahead of each sample. When it is given, no call may come
        between it and the sample (no warm-up): it restores in-place arguments or empties the caches.
        """

    def interleave(self, steps: Sequence[Step]) -> None:
        """Makes calls and copies in this order, with as little pause as a sample has, and waits."""


class EnergyMeter(Protocol):
    """Measures a kernel's energy on one device."""

    def measure(self, kernel: BoundKernel, repeats: int, call_us: float, before: Callable[[], None] | None) -> float:
        """One sample of microjoules per call. What `before` queues ahead of every `repeats` calls is not counted."""

    def longest_s(self, step_us: float) -> float:
        """How long a sample may take, if `repeats` calls take `step_us`."""


class Backend(Protocol):
    """One rank's device. Any method may raise CorruptedError or MemoryError."""

    device: Device
    slot: str  # which GPU or cores, for people
    capacity_bytes: int  # how much the arrays of all geometries together may take
    sample_us: float  # how long a sample must last for the timer to resolve it
    max_repeats: int
    quantile: float  # which of a trial's sorted samples stands for it, from 0 to 1
    race_margin: float  # a first sample this many times the leader's time cannot be noise
    wake_s: float  # how long calls may be slow after a pause
    fewest_samples: int  # of a short kernel, however far behind the leader it seems

    def allocate(self, size: int) -> DeviceArray:
        """Like `upload`, with any contents."""

    def fill(self, array: DeviceArray, byte: int) -> None:
        """Queues the filling of a flat uint8 array."""

    def upload(self, data: Bytes, writable: bool) -> DeviceArray:
        """A flat uint8 copy on the device, aligned to 256 bytes or more. It is freed with its last reference.

        A CPU may give `data` itself, if neither can be written.
        """

    def download(self, array: DeviceArray) -> Array:
        """The array on the host, after all queued work. Not always a copy."""

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        """Queues a copy between flat uint8 arrays of one length."""

    def copy_strided(self, target: DeviceArray, to: Layout, source: DeviceArray, of: Layout) -> None:
        """Queues a copy of the elements of a view of one flat uint8 array, to a like view of another."""

    def comparer(self, comparisons: Sequence[Comparison]) -> Callable[[], list[int]]:
        """A function that waits for queued work, and returns the indices of the comparisons that fail."""

    def flush_caches(self) -> None:
        """Queues work that pushes everything else out of the hardware caches."""

    def load(self, binary: bytes) -> object:
        """A module, from what the compiler returned. May raise LaunchError."""

    def set_constant(self, module: Any, symbol: str, array: DeviceArray) -> None:
        """Queues a copy to a `__constant__` variable. May raise LaunchError."""

    def bind(self, module: Any, entry: str, launches: Sequence[Launch], arguments: Mapping[str, Any]) -> BoundKernel:
        """Binds a module to device arrays, NumPy scalars and None. C calls `entry`; CUDA starts each launch's own."""

    def bind_python(self, call: Callable[[], object]) -> BoundKernel:
        """Wraps a Python call. All that it raises is a LaunchError, but for lack of memory or a corrupt device."""

    def require_room_for_programs(self) -> None:
        """Raises SetupError if this process's hold on the device keeps an outside program from using it."""

    def energy_meter(self) -> EnergyMeter:
        """The device's energy meter. Raises SetupError if it has none that can be read."""

    def telemetry(self) -> Telemetry:
        """The device's condition now. It is read after every trial, so it must be cheap."""

    def warnings(self) -> list[str]:
        """What may disturb timings now, such as another process on the GPU. Called every few seconds."""
