"""Facts about the machine that this process is on: cores, caches and memory."""

import os
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")


def physical_cores() -> tuple[tuple[int, ...], ...]:
    """The CPUs that this process may use, grouped by the core whose hardware threads they are."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu), []).append(cpu)
    return tuple(tuple(cpus) for cpus in cores.values())


def largest_cache_bytes() -> int:
    sizes = [_read(path) for path in (_CPUS / "cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=64 << 20)


def usable_memory_bytes() -> int:
    """Physical memory, or a container's limit if that is lower."""
    limits = (_read(_CGROUP / name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def pin_process(cpus: tuple[int, ...]) -> None:
    """Moves every thread of this process, and with them any that it starts later."""
    for thread in os.listdir("/proc/self/task"):
        try:
            os.sched_setaffinity(int(thread), cpus)
        except ProcessLookupError:
            continue  # it has ended


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
