"""`wt.apply`: gives a running program's kernels their published configs. docs/triton-programs.md describes it."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from warptune.interception.kernels import PLAIN, Hooked, Kernel, Launch
from warptune.interception.recording import Recorder
from warptune.interception.sites import Started, intercept
from warptune.storage.lookup.published import read_published
from warptune.storage.lookup.resolver import Answer, Published
from warptune.table import TableWarning
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.platform import platforms
from warptune.tasks.core.text import local_path
from warptune.tasks.core.values import as_key, distance
from warptune.tasks.recordings import folder
from warptune.tasks.recordings.arrays import NotRecordable

CHANGED = "has changed since it was recorded"


def apply(
    path: str | os.PathLike[str],
    *,
    strict: bool = False,
    misses: str | os.PathLike[str] | None = None,
    device: str | None = None,
) -> None:
    """Gives this process's Triton kernels the configs of a published recording, as `warptune run` does.

    `path`: the published file.
    `strict`: true makes a kernel that the file lacks an error, and not a warning.
    `misses`: a recording's folder, for the launches that have no entry.
    `device`: the name of another device whose results to use.
    """
    serve(read_published(path, lazy=True), strict, recorder_of_misses(misses), device, warn)


def recorder_of_misses(misses: str | os.PathLike[str] | None) -> Recorder | None:
    if misses is None:
        return None
    folder.create(place := local_path(misses).absolute())
    return Recorder(place, warn)


def serve(
    published: Published,
    strict: bool,
    recorder: Recorder | None,
    device: str | None,
    say: Callable[[str], None],
    on_miss: Callable[[str], None] | None = None,
) -> None:
    ids = {one.kernel: name for name, operation in published.operations.items() for one in operation.devices.values()}
    warned: set[str] = set()

    def policy_of(kernel: Kernel) -> Server | None:
        try:
            operation, reason = ids.get(kernel.id), CHANGED
        except NotRecordable as error:
            operation, reason = None, f"cannot be recorded, since {error}"
        if operation:
            local = device_of(published, operation, kernel, device)
            if local in published.tuned_devices(operation):
                return Server(published, operation, local, recorder, on_miss)
            reason = f"is not tuned for {local} in {published.name}"
        elif kernel.name not in published.operations:
            if not kernel.tuner:
                return None
            reason = reason if reason.startswith("cannot") else f"is not in {published.name}"
        if strict:
            raise OptionError(f"the kernel {kernel.name} {reason}. Record and tune it, or do without strict.")
        if kernel.name not in warned:
            warned.add(kernel.name)
            say(left_to_triton(kernel, reason))
        return Server(published, None, "", recorder) if recorder else None

    intercept(policy_of, any(one.startswith(PLAIN) for one in ids))


class Server:
    """The policy of `run`. With no `operation`, it leaves the choice to Triton, and only records misses."""

    def __init__(
        self,
        published: Published,
        operation: str | None,
        device: str,
        recorder: Recorder | None,
        on_miss: Callable[[str], None] | None = None,  # is given the kernel's name, if a launch has no entry
    ) -> None:
        self._published, self._operation, self._device, self._recorder = published, operation, device, recorder
        self._on_miss = on_miss

    def answer(self, launch: Launch) -> Answer:
        assert self._operation
        fields = self._published.operations[self._operation].on(self._device).fields
        geometry = {name: value for name, value in launch.geometry.items() if name in fields}
        return self._published.lookup(self._operation, geometry, self._device)

    def candidates(self, launch: Launch) -> Iterator[Any]:
        if self._operation is None:
            yield None
        else:
            yield from ranked(self._published, self.answer(launch), launch, takes_unlisted=False)

    def starting(self, launch: Launch, hooked: Hooked | None) -> Started:
        if self._recorder and (self._operation is None or self.answer(launch).match != "exact"):
            return self._recorder.starting(launch, hooked)
        if self._on_miss and not launch.is_warmup and self.answer(launch).match != "exact":
            self._on_miss(launch.kernel.name)
        return lambda config: None


def ranked(published: Published, answer: Answer, launch: Launch, takes_unlisted: bool) -> Iterator[Any]:
    """The entry, the prediction, the nearest entries and then the rest, as far as the kernel's list and pruning allow.

    A config that was wrong anywhere is used only where it was right, and only if there is no other.
    `takes_unlisted`: whether an entry may be outside the list without being from --widen.
    """
    kernel, wrong = launch.kernel, published.operations[answer.operation].wrong

    def same(values: Mapping[str, Any]) -> str:
        return kernel.key(kernel.unlisted(values))  # with Triton's defaults filled in

    allowed = {kernel.key(config): config for config in launch.allowed}
    entry = None
    if answer.match == "exact":
        entry = allowed.pop(same(answer.config), None)
        if entry is None and (takes_unlisted or answer.solver == folder.WIDER or not kernel.tuner):
            entry = kernel.unlisted(answer.config)
        if entry and as_key(answer.config) not in wrong:
            yield entry
    allowed = {key: config for key, config in allowed.items() if key not in wrong}

    def preferred() -> Iterator[Mapping[str, Any]]:
        yield from [answer.config] * (answer.match == "predicted")
        yield from (choice.config for choice in answer.ranking[:-1])
        keys = [key for key in published.index if key[:2] == (answer.operation, answer.device)]
        keys.sort(key=lambda key: distance(answer.geometry, dict(zip(answer.geometry, key[2:], strict=False))))
        yield from published.configs_of(keys)

    yield from (config for values in preferred() if (config := allowed.pop(same(values), None)))
    yield from allowed.values()
    if entry:
        yield entry
    elif len(wrong) and all(kernel.key(config) in wrong for config in launch.allowed):
        raise OptionError(
            f"every config that {kernel.name} allows for this launch gave a wrong result at another size. "
            "Record and tune this size too."
        )


def device_of(published: Published, operation: str, kernel: Kernel, named: str | None) -> str:
    """The id of the device that launches a kernel, unless the user has named one."""
    fitting = (one for one in platforms() if one.runs_triton and one.is_emulated == kernel.is_interpreted)
    return published.devices_for(operation, named or next((one.kind for one in fitting if one.discover()), None))[0]


def left_to_triton(kernel: Kernel, reason: str) -> str:
    outcome = "Triton autotunes it as before" if kernel.tuner else "it is launched untuned"
    return f"the kernel {kernel.name} {reason}, so {outcome}."


def warn(text: str) -> None:
    warnings.warn(text, TableWarning, stacklevel=2)
