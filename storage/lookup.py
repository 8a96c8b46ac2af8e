"""What a program gets from a published file, and why. Programs import this, so it needs no NumPy or Arrow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from warptune.tasks.devices import local_devices
from warptune.tasks.errors import OptionError, suggest
from warptune.tasks.fields import Field, make_geometry
from warptune.tasks.records import Entry
from warptune.tasks.values import Scalar, as_key, as_text


@dataclass(frozen=True, slots=True, kw_only=True)
class Definition:
    """An operation, as it was on one device."""

    fields: Mapping[str, Field]
    default_solver: str
    default_config: Mapping[str, Scalar]


@dataclass(frozen=True, slots=True, kw_only=True)
class PublishedOperation:
    general: Definition  # for a device of which the file knows nothing
    devices: Mapping[str, Definition]

    def on(self, device: str) -> Definition:
        """A CUDA solver is no default for a CPU, so a device that is not listed takes that of one of its kind."""
        alike = (definition for other, definition in self.devices.items() if _is_gpu(other) == _is_gpu(device))
        return self.devices.get(device) or next(alike, self.general)


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    match: str  # "exact" or "default"
    operation: str
    device: str
    geometry: dict[str, Scalar]
    solver: str
    config: dict[str, Scalar]
    entry: Entry | None = None  # if exact
    why: str = ""  # if not

    def to_json(self) -> dict[str, Any]:
        if self.entry:
            return self.entry.to_json() | {"match": self.match}
        known = {field.name: getattr(self, field.name, None) for field in fields(Entry)}
        return known | {"confirmed": False, "ties": 0, "match": self.match, "why": self.why}


class Published:
    def __init__(self, name: str, operations: Mapping[str, PublishedOperation], entries: Iterable[Entry]) -> None:
        self.name = name
        self.operations = operations
        self.entries = list(entries)
        self._tuned_on = sorted({(entry.operation, entry.device) for entry in self.entries})
        listed = {device for operation in operations.values() for device in operation.devices}
        self.devices = sorted(listed | {device for _, device in self._tuned_on})

    def lookup(self, operation: str, given: Mapping[str, object], device: str | None = None) -> Answer:
        """`device` is an id or a part of just one. Without it, this machine's devices are tried, GPUs first."""
        if operation not in self.operations:
            raise OptionError(f"{self.name} has no operation {operation!r}. {suggest(operation, self.operations)}")
        known = self.operations[operation]
        devices = self._local_for(operation) if device is None else [self._named(device)]
        for one in devices:
            geometry = make_geometry(known.on(one).fields, given, operation)
            if entry := self._index.get((operation, one, as_key(geometry))):
                return Answer(
                    match="exact",
                    operation=operation,
                    device=one,
                    geometry=geometry,
                    solver=entry.solver,
                    config=dict(entry.config),
                    entry=entry,
                )
        return self._default(operation, given, devices[0])

    @cached_property
    def _index(self) -> dict[tuple[str, str, str], Entry]:
        return {(entry.operation, entry.device, as_key(entry.geometry)): entry for entry in self.entries}

    @cached_property
    def _local(self) -> list[str]:
        return [device.id for device in local_devices()]

    def _local_for(self, operation: str) -> list[str]:
        """This machine's devices that the file knows for `operation`, or else the first of a kind that it knows."""
        listed = [*self.operations[operation].devices, *self._devices_with_entries(operation)]
        alike = [device for device in self._local if _is_gpu(device) in map(_is_gpu, listed)]
        return [device for device in self._local if device in listed] or (alike or self._local)[:1]

    def _devices_with_entries(self, operation: str) -> list[str]:
        return [device for name, device in self._tuned_on if name == operation]

    def _named(self, name: str) -> str:
        if name in self.devices:
            return name
        if not name.strip():
            raise OptionError(f"the device's name is empty. {suggest(name, self.devices)}")
        matches = [device for device in self.devices if name.strip().casefold() in device.casefold()]
        if len(matches) > 1:
            raise OptionError(f"{name!r} fits several devices in {self.name}. Give more of one: {'; '.join(matches)}.")
        return matches[0] if matches else name

    def _default(self, operation: str, given: Mapping[str, object], device: str) -> Answer:
        definition = self.operations[operation].on(device)
        geometry = make_geometry(definition.fields, given, operation)
        return Answer(
            match="default",
            operation=operation,
            device=device,
            geometry=geometry,
            solver=definition.default_solver,
            config=dict(definition.default_config),
            why=self._explain_miss(operation, geometry, device),
        )

    def _explain_miss(self, operation: str, geometry: dict[str, Scalar], device: str) -> str:
        tuned, key = self._devices_with_entries(operation), as_key(geometry)
        if elsewhere := [other for other in tuned if (operation, other, key) in self._index]:
            return f"{as_text(geometry)} was tuned only on other devices, not on {device}: {'; '.join(elsewhere)}."
        if device in tuned:
            return f"{as_text(geometry)} was not tuned on {device}, though other geometries of {operation} were."
        if tuned:
            return f"{operation} was tuned only on other devices, not on {device}: {'; '.join(tuned)}."
        return f"{operation} was not tuned on any device."


def _is_gpu(device: str) -> bool:
    return not device.endswith(" cores)")
