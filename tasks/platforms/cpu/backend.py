"""The CPU back end: C functions through ctypes, Python functions on NumPy arrays."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from resource import RUSAGE_THREAD, getrusage
from time import perf_counter_ns, process_time_ns  # by name, so that a solver that patches `time` changes nothing
from typing import Any, NoReturn

import numpy as np

from warptune.tasks.arrays.layouts import Array, Bytes, Layout
from warptune.tasks.builder.signature import c_type_of
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import SetupError, describe_exception
from warptune.tasks.core.host import largest_cache_bytes, usable_memory_bytes
from warptune.tasks.platforms.cpu.c import build_timer
from warptune.tasks.platforms.cpu.contention import ContentionMonitor
from warptune.tasks.runner.device.backend import BoundKernel, Comparison, CorruptedError, LaunchError, Step, Telemetry
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.spec.tolerance import floats_match

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_FENCE = 16 * mmap.PAGESIZE
# Libraries cannot be unloaded safely, each takes five mappings, and Linux allows a process 65,530.
MOST_LIBRARIES = 8000
_PART_BYTES, _MOST_PARTS = 32 << 20, 8
_HUGE = 4 << 20  # NumPy asks for huge pages from here on, so users' own arrays have them


class CpuBackend:
    sample_us = 100.0
    max_repeats = 2000
    quantile = 0.25  # other work on the machine only ever adds time
    race_margin = 1.6
    wake_s = 0.0008  # after a millisecond without them, some Xeons run wide vectors four times too slowly for a while
    fewest_samples = 3  # one interruption can make a sample several times too slow

    def __init__(self, scratch: Path, neighbours: int = 1) -> None:
        """`neighbours`: how many ranks share this machine's memory."""
        self.device = cpu_device()
        self._cores = cores = sorted(os.sched_getaffinity(0))
        self.slot = f"core{'s' * (len(cores) > 1)} {','.join(map(str, cores))}"
        self.capacity_bytes = usable_memory_bytes() // (2 * neighbours)
        self._scratch = scratch
        self._loaded = 0
        self._contention = ContentionMonitor()
        self._timers: dict[tuple[str, ...], Any] = {}
        self._rounding = ctypes.create_string_buffer(256)  # a fenv_t
        _libc.fegetenv(self._rounding)

    def allocate(self, size: int) -> Bytes:
        """Allocates between unmapped pages, so that a far overrun is a crash and not damage to something else."""
        inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            memory = mmap.mmap(-1, inner + 2 * _FENCE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"{size:,} bytes could not be allocated") from error
        if inner >= _HUGE and Path("/sys/kernel/mm/transparent_hugepage").exists():
            memory.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(memory, np.uint8)
        _libc.mprotect(whole.ctypes.data, _FENCE, 0)
        _libc.mprotect(whole.ctypes.data + _FENCE + inner, _FENCE, 0)
        return whole[_FENCE : _FENCE + size]

    def fill(self, array: Bytes, byte: int) -> None:
        array.fill(byte)

    def upload(self, data: Bytes, writable: bool) -> Bytes:
        if not (writable or data.flags.writeable):  # as in Ray's object store, which this process has mapped anyway
            return data
        array = self.allocate(len(data))
        array[:] = data
        if not writable:
            _libc.mprotect(array.ctypes.data, len(array), mmap.PROT_READ)
        return array

    def download(self, array: Array) -> Array:
        return array

    def copy(self, target: Bytes, source: Bytes) -> None:
        if len(target) < 2 * _PART_BYTES or np.may_share_memory(target, source):
            target[:] = source
        else:
            self._together([partial(np.copyto, target[part], source[part]) for part in self._parts(target)])

    def copy_strided(self, target: Bytes, to: Layout, source: Bytes, of: Layout) -> None:
        to.raw().on(target)[...] = of.raw().on(source)

    def comparer(self, comparisons: Sequence[Comparison]) -> Callable[[], list[int]]:
        tests = list(map(self._test, comparisons))
        # Enumerating `comparisons` keeps the arrays behind those addresses alive.
        return lambda: [index for index, _ in enumerate(comparisons) if not tests[index]()]

    def flush_caches(self) -> None:
        self._ballast.max()

    def load(self, binary: bytes) -> ctypes.CDLL:
        self._loaded += 1
        if self._loaded > MOST_LIBRARIES:  # the rank is replaced, and the config runs on the new one
            raise CorruptedError(f"the process has loaded its limit of {MOST_LIBRARIES:,} libraries")
        # The loader knows libraries by path and inode, so each gets a name of its own and stays loaded.
        with tempfile.NamedTemporaryFile(dir=self._scratch, suffix=".so") as file, self._own_rounding():
            file.write(binary)
            file.flush()
            try:
                return ctypes.CDLL(file.name)
            except OSError as error:
                if os.statvfs(self._scratch).f_flag & os.ST_NOEXEC:
                    raise SetupError(f"{self._scratch} is mounted noexec. Point TMPDIR at another disk.") from None
                raise LaunchError(str(error).replace(file.name, "the library")) from None

    def set_constant(self, module: Any, symbol: str, array: Array) -> None:
        raise LaunchError("a CPU has no constant memory")

    def bind(self, module: Any, entry: str, launches: Sequence[Launch], arguments: Mapping[str, Any]) -> BoundKernel:
        try:
            function = ctypes.cast(module[entry], ctypes.c_void_p)
        except AttributeError:
            raise LaunchError(
                f'the library exports no {entry}: it must not be static, and in C++ be extern "C"'
            ) from None
        types = tuple(c_type_of(value) for value in arguments.values())
        if types not in self._timers:
            timer = self._timers[types] = self.load(build_timer(types, self._scratch))
            timer.warptune_time.restype = ctypes.c_double
            timer.warptune_time.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)
            timer.warptune_interleave.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)
        held = [value if isinstance(value, np.ndarray) else np.array(value) for value in arguments.values()]
        addresses = (ctypes.c_void_p * len(held))(*(0 if one.dtype.hasobject else one.ctypes.data for one in held))
        addresses.held = held  # type: ignore[attr-defined]
        timer = self._timers[types]
        interleave = partial(_interleave_c, partial(timer.warptune_interleave, function, addresses))
        return _CpuKernel(partial(timer.warptune_time, function, addresses), interleave, self._own_rounding)

    def bind_python(self, call: Callable[[], object]) -> BoundKernel:
        return _CpuKernel(partial(_time_python, call), partial(_interleave_python, call), self._own_rounding)

    def require_room_for_programs(self) -> None:
        pass

    def energy_meter(self) -> NoReturn:
        raise SetupError("--objective energy needs an NVIDIA GPU. Tune this device for time.")

    def telemetry(self) -> Telemetry:
        return self._contention.telemetry()

    def warnings(self) -> list[str]:
        return []

    def _test(self, one: Comparison) -> Callable[[], bool]:
        def of_part(part: slice) -> Callable[[], bool]:
            got, expected, shifts = one.got[part], one.expected[part], None if one.shifts is None else one.shifts[part]
            if got.dtype == np.uint8:
                return partial(_same_bytes, got.ctypes.data, expected.ctypes.data, len(got))
            return partial(floats_match, got, expected, one.rtol, one.atol, shifts)

        tests = list(map(of_part, self._parts(one.got)))
        return tests[0] if len(tests) == 1 else lambda: all(self._together(tests))

    def _parts(self, array: Array) -> list[slice]:
        """A large array's share for each of the rank's cores: restoring and checking it can outlast the kernel."""
        count = max(1, min(len(self._cores), _MOST_PARTS, array.nbytes // _PART_BYTES))
        return [slice(len(array) * n // count, len(array) * (n + 1) // count) for n in range(count)]

    def _together(self, steps: Sequence[Callable[[], Any]]) -> list[Any]:
        """Their results. The threads have ended by then, so none is left to disturb a sample."""
        # OpenMP may have bound this thread to one core, which new ones inherit.
        with ThreadPoolExecutor(len(steps), initializer=os.sched_setaffinity, initargs=(0, self._cores)) as pool:
            others = [pool.submit(step) for step in steps[1:]]
            return [steps[0](), *(other.result() for other in others)]

    @cached_property
    def _ballast(self) -> Bytes:
        return np.ones(2 * largest_cache_bytes(), np.uint8)

    @contextmanager
    def _own_rounding(self) -> Iterator[None]:
        """Restores this thread's floating-point mode, which a kernel or a -ffast-math library can change."""
        try:
            yield
        finally:
            _libc.fesetenv(self._rounding)


class _CpuKernel:
    is_host_bound = False

    def __init__(
        self,
        time_calls: Callable[[int], float],
        interleave: Callable[[Sequence[Step]], None],
        isolate: Callable[[], Any],
    ) -> None:
        """`time_calls(n)` makes n calls and gives their total microseconds."""
        self._time_calls, self._interleave, self._isolate = time_calls, interleave, isolate

    def run(self) -> float:
        """One call's time. If it lost its core, and never slept, at most the CPU time of all threads."""
        before, started_ns = getrusage(RUSAGE_THREAD), process_time_ns()
        (wall_us,) = self.sample(1, 1, None)
        busy_us, after = (process_time_ns() - started_ns) / 1e3, getrusage(RUSAGE_THREAD)
        was_preempted = after.ru_nivcsw > before.ru_nivcsw and after.ru_nvcsw == before.ru_nvcsw
        return min(wall_us, busy_us) if was_preempted else wall_us

    def sample(self, repeats: int, count: int, before: Callable[[], None] | None) -> list[float]:
        samples = []
        with self._isolate():
            for _ in range(count):
                if before:
                    before()
                samples.append(self._time_calls(repeats) / repeats)
        return samples

    def interleave(self, steps: Sequence[Step]) -> None:
        with self._isolate():
            self._interleave(steps)


def _interleave_c(run: Callable[[int, int], object], steps: Sequence[Step]) -> None:
    rows = [(step[0].ctypes.data, step[1].ctypes.data, len(step[0])) if step else (0, 0, 0) for step in steps]
    table = np.array(rows, np.uintp)
    run(table.ctypes.data, len(table))


def _interleave_python(call: Callable[[], object], steps: Sequence[Step]) -> None:
    # A memoryview's copy keeps the GIL, so a thread that the call started gets no turn before it.
    actions = [partial(step[0].data.__setitem__, slice(None), step[1].data) if step else call for step in steps]
    with _as_launch_error():
        for action in actions:
            action()


def _time_python(call: Callable[[], object], repeats: int) -> float:
    with _as_launch_error():
        started = perf_counter_ns()
        for _ in range(repeats):
            call()
        return (perf_counter_ns() - started) / 1e3


@contextmanager
def _as_launch_error() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise LaunchError(describe_exception(error)) from None


def _same_bytes(first: int, second: int, length: int) -> bool:
    return not _libc.memcmp(first, second, length)


def open_backend(operations: object, solvers: object, scratch: Path, neighbours: int, former_bytes: int) -> CpuBackend:
    return CpuBackend(scratch, neighbours)
