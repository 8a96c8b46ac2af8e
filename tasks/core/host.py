"""The machine that this process is on: its cores, caches, memory and scratch space."""

import contextlib
import errno
import fcntl
import math
import os
import resource
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_PREFIX, _LOCK = "warptune-", "owner.lock"
_COPY_START = "exec 3<&0; { dd bs=512 count=2048; exec cat >/dev/null; } <&3 2>/dev/null &"  # head would buffer
_GRACE_S = 10  # a killed driver's workers take a moment to go


def physical_cores(within_quota: bool = True) -> tuple[tuple[int, ...], ...]:
    """The CPUs that this process may use, grouped by the core whose hardware threads they are.

    Under a CPU quota, only as many as that pays for.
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
    """Physical memory, or the lowest limit that this process's cgroups and `ulimit` set."""
    limits = [_read(group / name) for group in _cgroups("memory") for name in _MEMORY_LIMITS]
    limits += [str(resource.getrlimit(kind)[0]) for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def private_memory_bytes() -> int:
    """This process's resident memory, less what it shares with files and other processes."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def limit_output(keeps_start: bool) -> None:
    """Discards what this process prints: all of it, or all but its start, at most 1 MiB, which goes to stderr."""
    if keeps_start:  # in a process of its own, since a kernel may print for ever without returning
        reading, sink = os.pipe()
        subprocess.run(["sh", "-c", _COPY_START], stdin=reading, stdout=2, start_new_session=True, check=True)
        os.close(reading)
    else:
        sink = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(sink, stream)
    os.close(sink)


def try_lock(file: IO[Any], operation: int) -> bool:
    """Calls `flock`. False on a file system that has no locks, such as Lustre mounted without them."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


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
            # Only this host may sweep it, since a network file system's locks may be local to each.
            lock.write(socket.gethostname() if try_lock(lock, fcntl.LOCK_EX) else "not locked")
            lock.flush()
            _sweep(folder.parent)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sweep(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}????????/{_LOCK}"):
        with (
            contextlib.suppress(OSError),
            path.open("r+", errors="replace") as lock,
        ):  # NFS locks only what may be written
            status = os.fstat(lock.fileno())
            is_ours = status.st_uid == os.getuid() and lock.read(256) in ("", socket.gethostname())
            if is_ours and time.time() - status.st_mtime > _GRACE_S:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent, ignore_errors=True)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in either version. A container may see only the root."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUP / controller if controllers else _CGROUP, Path(path.lstrip("/"))
            yield from (root / one for one in (group, *group.parents))


def _cpu_quota() -> float:
    return min(map(_quota_of, _cgroups("cpu")), default=math.inf)


def _quota_of(group: Path) -> float:
    old_style = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
    quota, _, period = (_read(group / "cpu.max") or old_style).partition(" ")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def is_runnable(thread: int) -> bool:
    """Whether a thread is running, or waits only for a core."""
    try:
        return Path(f"/proc/{thread}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"
    except (OSError, IndexError):
        return False
