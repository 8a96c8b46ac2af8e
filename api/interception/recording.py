"""Adds a running program's launches to a recording."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from warptune.interception.capture import capture
from warptune.interception.kernels import Hooked, Kernel, Launch
from warptune.interception.sites import Count, Policy, Started, intercept
from warptune.misses import MissLog
from warptune.tasks.core.errors import describe_exception
from warptune.tasks.recordings import folder
from warptune.tasks.recordings.arrays import NotRecordable

MOST_BYTES = 256 << 20  # of a recording, which every node of a cluster is sent
MOST_GEOMETRIES = 256  # of one kernel

_TOO_MANY = f"it already has {MOST_GEOMETRIES} geometries"
_recorder: "Recorder | None" = None  # of `record`, if this process runs under it


class Recorder:
    """The policy of `record`: the first config that the kernel's pruning allows. No failure of its own is raised."""

    def __init__(self, place: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say = place, say
        self._said: set[tuple[str, str]] = set()
        self._logs: dict[Path, MissLog] = {}

    def candidates(self, launch: Launch) -> list[Any]:
        return launch.allowed if launch.kernel.tuner else [None]

    def starting(self, launch: Launch, hooked: Hooked | None) -> Started:
        if launch.is_warmup:
            return lambda config: None
        captured = self._guarded(launch.kernel, partial(self._capture, launch, hooked))
        if captured is None:
            return lambda config: None
        return lambda config: self._guarded(launch.kernel, partial(self._save, launch, config, *captured))

    def _capture(self, launch: Launch, hooked: Hooked | None) -> tuple[dict[str, Any] | None, bytes] | None:
        place = folder.place_of_kernel(self._folder, launch.kernel.name, launch.kernel.id)
        if (known := folder.place_of_launch(place, launch.geometry)).exists():
            if folder.recorded_with(known) == (set(map(launch.kernel.key, launch.allowed)), launch.grid_code):
                return None, b""
        elif (launch.kernel.name, _TOO_MANY) in self._said or len(folder.launches_of(place)) >= MOST_GEOMETRIES:
            raise NotRecordable(_TOO_MANY)
        captured = capture(launch, hooked)
        if captured and folder.size_of(self._folder) + len(captured[1]) > MOST_BYTES:
            raise NotRecordable(
                f"the recording would pass {MOST_BYTES >> 20} MiB. Record smaller sizes, or to another folder"
            )
        return captured

    def _save(self, launch: Launch, config: Any, document: dict[str, Any] | None, archive: bytes) -> Count:
        kernel = launch.kernel
        described = {"name": kernel.name, "id": kernel.id, "parameters": kernel.names, "code": kernel.code}
        is_new = not folder.place_of_kernel(self._folder, kernel.name, kernel.id).exists()
        place = folder.add_kernel(self._folder, described)
        if is_new and place.name.endswith(kernel.id[-6:]):
            self._say(
                f"the recording holds another {kernel.name}, so this one is added as {place.name}. "
                f"If it is an edit, delete the earlier line from {os.path.relpath(self._folder / folder.SPEC)}."
            )
        if document:
            ran = kernel.key(config or getattr(kernel.tuner, "best_config", launch.allowed[0]))
            # One from --widen is not in the kernel's list.
            listed = next((one for one in launch.allowed if kernel.key(one) == ran), launch.allowed[0])
            folder.add_launch(place, {"config": kernel.values(listed)} | document, archive)
        if place not in self._logs:
            self._logs[place] = MissLog(place / folder.CALLS, [kernel.name], self._say)
        count = partial(self._logs[place].count, kernel.name, launch.geometry)
        count()
        return count

    def _guarded(self, kernel: Kernel, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:
            reason = str(error) if isinstance(error, NotRecordable) else describe_exception(error)
            if (kernel.name, reason) not in self._said:
                self._said.add((kernel.name, reason))
                self._say(f"{kernel.name} is left out of the recording, for this launch and its like: {reason}.")
            return None


def record(place: Path, with_plain_kernels: bool, say: Callable[[str], None]) -> None:
    global _recorder
    _recorder = recorder = Recorder(place, say)
    intercept(lambda kernel: recorder, with_plain_kernels)


def also_recorded(policy: Policy) -> Policy:
    """For a kernel that chooses its own configs: under `record` it still does, and its launches are recorded."""
    return _AlsoRecorded(policy, _recorder) if _recorder else policy


class _AlsoRecorded:
    def __init__(self, policy: Policy, recorder: Recorder) -> None:
        self.candidates, self.starting = policy.candidates, recorder.starting
