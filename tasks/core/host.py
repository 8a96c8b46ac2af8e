"""The machine that this process is on: its cores, caches, memory and scratch space."""

import contextlib
import fcntl
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")
_PREFIX, _LOCK = "warptune-", "owner.lock"
_GRACE_S = 10  # a killed driver's workers take a moment to go


def physical_cores(within_quota: bool = True) -> tuple[tuple[int, ...], ...]:
    """The CPUs that this process may use, grouped by the core whose hardware threads they are.

    In a container with a CPU quota, only as many as that pays for.
    """
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu), []).append(cpu)
    groups = [tuple(cpus) for cpus in cores.values()]
    if not within_quota:
        return tuple(groups)
    return tuple(groups[: max(1, math.ceil(min(len(groups), _cpu_quota() / len(groups[0]))))])


def largest_cache_bytes() -> int:
    sizes = [_read(path) for path in (_CPUS / "cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=64 << 20)


def usable_memory_bytes() -> int:
    """Physical memory, or a container's limit if that is lower."""
    limits = (_read(_CGROUP / name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def pin_process(cpus: tuple[int, ...]) -> None:
    """Pins every thread of this process to these CPUs, and with them any that it starts later."""
    for thread in os.listdir("/proc/self/task"):
        try:
            os.sched_setaffinity(int(thread), cpus)
        except ProcessLookupError:
            continue  # it has ended


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """A private temporary folder. Those of a process that was killed are removed by the next one."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (folder / _LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _sweep(folder.parent)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sweep(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}????????/{_LOCK}"):
        with contextlib.suppress(OSError), path.open() as lock:
            status = os.fstat(lock.fileno())
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _GRACE_S:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent, ignore_errors=True)


def _cpu_quota() -> float:
    old_style = f"{_read(_CGROUP / 'cpu/cpu.cfs_quota_us')} {_read(_CGROUP / 'cpu/cpu.cfs_period_us')}"
    quota, _, period = (_read(_CGROUP / "cpu.max") or old_style).partition(" ")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
