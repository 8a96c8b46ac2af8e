"""The published JSON file. Programs import this, so it needs no NumPy or Arrow."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from warptune.storage.fileio import parse_json, read_json, require_format
from warptune.storage.lookup.resolver import Definition, EntryValues, Key, Published, PublishedOperation, RuleKey
from warptune.tasks.core.errors import ShapesError, SpecError, StorageError
from warptune.tasks.core.fields import Field, make_geometry
from warptune.tasks.core.text import local_path
from warptune.tasks.core.values import Scalar, Value, as_config, as_key, from_key, grouped

if TYPE_CHECKING:
    from warptune.storage.lookup.rules import DefaultRecipes
    from warptune.tasks.core.records import Entry, OperationRecord

FORMAT = 1

_REMEDY = "Give a file that `warptune publish` wrote, or publish it again."
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a whole number"}
_REQUIRED: Any = object()
_dump = json.JSONEncoder(allow_nan=False).encode


def entry_order(entry: Entry) -> tuple[object, ...]:
    """The sort key of entries."""
    return entry.operation, entry.device, geometry_order(entry.geometry)


def geometry_order(geometry: Mapping[str, Scalar]) -> list[tuple[bool, Scalar]]:
    """The sort key of geometries: their values, numbers as numbers."""
    return [(isinstance(value, str), value) for value in geometry.values()]


def exact_geometry(fields: Mapping[str, Field], given: Mapping[str, Scalar]) -> dict[str, Scalar] | None:
    """`given` in the fields' order, if it is a geometry as it stands, with nothing to convert or fill in."""
    geometry = {
        name: value
        for name, field in fields.items()
        if name in given
        and type(value := given[name]) is field.type
        and (field.choices is None or value in field.choices)
        and (field.minimum is None or isinstance(value, str) or value >= field.minimum)
    }
    return geometry if len(geometry) == len(given) == len(fields) else None


def render(
    operations: Iterable[OperationRecord],
    entries: Iterable[Entry],
    heuristics: Sequence[object] = (),
    rules: Sequence[object] = (),
    recipes: DefaultRecipes | None = None,
    wrong: Mapping[str, Sequence[str]] | None = None,
) -> bytes:
    """Writes a published file. The same operations and entries give the same bytes, in whatever order."""
    by_name = grouped(sorted(operations, key=lambda record: (record.name, record.device)), lambda record: record.name)
    barred = {name: {"wrong": list(map(from_key, keys))} for name, keys in (wrong or {}).items() if keys}
    described = (
        f"{_dump(name)}: {_dump(_describe(records, recipes or {}) | barred.get(name, {}))}"
        for name, records in by_name.items()
    )
    listed = (
        _dump(entry.to_json() | {"config": dict(sorted(entry.config.items()))})
        for entry in sorted(entries, key=entry_order)
    )
    members = [f'"format": {FORMAT}', f'"operations": {{{_lines(described)}}}']
    if rules:
        members += [f'"heuristics": [{_lines(map(_dump, heuristics))}]', f'"rules": [{_lines(map(_dump, rules))}]']
    members.append(f'"entries": [{_lines(listed)}]')
    return ("{\n  " + ",\n  ".join(members) + "\n}\n").encode()


def read_published(path: str | os.PathLike[str], *, lazy: bool = False, data: bytes | None = None) -> Published:
    """Reads and validates a published file.

    With `lazy`, an entry is validated only when it is used: a program needs few, and a damaged one costs only itself.
    `data` is the file's contents, if they have been read already.
    """
    document = read_json(local_path(path), _REMEDY) if data is None else parse_json(data, path, _REMEDY)
    with _explained(str(path)):
        operations, rules = _header(str(path), document)
        entries = _Entries(str(path), operations, _member(document, "entries", list, "the file"))
    return Published(str(path), operations, entries if lazy else dict(entries), rules)


class _Entries(Mapping[Key, EntryValues]):
    """A file's entries by geometry. Reading a damaged one raises `StorageError`."""

    def __init__(self, name: str, operations: Mapping[str, PublishedOperation], documents: list[Any]) -> None:
        self._name, self._operations, self._documents = name, operations, documents
        self._numbers: dict[Key, int] = {}
        self._typed: set[tuple[object, ...]] = set()
        for number, document in enumerate(documents, 1):
            earlier = self._numbers.setdefault(self._key(document, number), number)
            if earlier != number and self._read(earlier) != self._read(number):
                raise ValueError(f"entries {earlier} and {number} give different answers for one geometry and device")

    def __getitem__(self, key: Key) -> EntryValues:
        number = self._numbers[key]
        with _explained(self._name):
            return self._read(number)

    def __contains__(self, key: object) -> bool:
        return key in self._numbers

    def __iter__(self) -> Iterator[Key]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def _read(self, number: int) -> EntryValues:
        return _entry(self._documents[number - 1], f"entry {number}", self._operations)

    def _key(self, document: Any, number: int) -> Key:
        """An entry's key. A geometry with the names and types of one that needed no converting is taken as it is."""
        try:
            subject, given = (document["operation"], document["device"]), document["geometry"]
            if (subject, *given, *map(type, given.values())) in self._typed:
                return *subject, *given.values()
        except (KeyError, TypeError, AttributeError):
            pass  # `_place` names the fault
        subject, geometry = _place(document, f"entry {number}", self._operations)
        self._typed.add((subject, *geometry, *map(type, geometry.values())))
        return *subject, *geometry.values()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Gives a fault that is found inside the block the file's name and the remedy."""
    try:
        yield
    except (ValueError, ShapesError) as error:
        raise StorageError(f"{name}: {str(error).removesuffix('.')}. {_REMEDY}") from None
    except RecursionError:  # the parser just managed it, and describing the value did not
        raise StorageError(f"{name}: a value is nested too deeply. {_REMEDY}") from None


def _header(name: str, document: object) -> tuple[dict[str, PublishedOperation], dict[RuleKey, Any]]:
    """Reads the operations, and indexes the rules."""
    version = _member(document, "format", int, "the file")
    require_format(name, version, FORMAT)
    if version < 1:
        raise ValueError(f"there is no format {version}")
    described = _member(document, "operations", dict, "the file")
    operations = {name: _operation(one, f"operation {name!r}") for name, one in described.items()}
    rules = {}
    for number, rule in enumerate(_member(document, "rules", list, "the file", []), 1):
        where = f"rule {number}"
        rules[*_subject(rule, where, operations), frozenset(_values(rule, "where", where).items())] = rule
    return operations, rules


def _subject(document: object, where: str, operations: Mapping[str, PublishedOperation]) -> tuple[str, str]:
    operation, device = _member(document, "operation", str, where), _member(document, "device", str, where)
    if operation not in operations:
        raise ValueError(f'{where}: operation {operation!r} is not among "operations"')
    return operation, device


def _lines(items: Iterable[str]) -> str:
    return ",".join(f"\n    {item}" for item in items) + "\n  "


def _describe(records: list[OperationRecord], recipes: DefaultRecipes) -> dict[str, Any]:
    """The first device's definition, and each device's own. Fields are repeated only where they differ."""
    devices = {
        record.device: {
            "fields": {name: field.to_json() for name, field in record.fields.items()},
            "default_solver": record.default_solver,
            "default_config": dict(sorted(record.default_config.items())),
        }
        | ({"conditional": list(record.conditional)} if record.conditional else {})
        | ({"kernel": record.kernel} if record.kernel else {})
        | ({"default_recipe": recipe} if (recipe := recipes.get((record.name, record.device))) else {})
        for record in records
    }
    general = {name: value for name, value in devices[records[0].device].items() if name != "default_recipe"}
    for definition in devices.values():
        if definition["fields"] == general["fields"]:
            del definition["fields"]
    return general | {"devices": devices}


def _operation(document: object, where: str) -> PublishedOperation:
    general = _definition(document, where, None)
    devices = _member(document, "devices", dict, where, {})
    return PublishedOperation(
        general=general,
        wrong=frozenset(
            as_key(_config({"wrong": one}, "wrong", where)) for one in _member(document, "wrong", list, where, [])
        ),
        devices={name: _definition(devices[name], f"{where} on {name!r}", general) for name in sorted(devices)},
    )


def _definition(document: object, where: str, general: Definition | None) -> Definition:
    declared = _member(document, "fields", dict, where, None if general else _REQUIRED)
    return Definition(
        fields=general.fields
        if general and declared is None
        else {name: _field(field, f"{where}, field {name!r}") for name, field in declared.items()},
        default_solver=_member(document, "default_solver", str, where),
        default_config=_config(document, "default_config", where),
        conditional=_member(document, "conditional", list, where, []),
        default_recipe=_member(document, "default_recipe", dict, where, None),
        kernel=_member(document, "kernel", str, where, ""),
    )


def _field(document: Any, where: str) -> Field:
    _member(document, "type", str, where)
    _member(document, "choices", list, where, None)
    _number(document, "minimum", where)
    try:
        return Field.from_json(document)
    except KeyError:
        raise ValueError(f'{where}: "type" must be int, float, bool or str') from None
    except SpecError as error:
        raise ValueError(f"{where}: {error}") from None


def _place(
    document: object, where: str, operations: Mapping[str, PublishedOperation]
) -> tuple[tuple[str, str], dict[str, Scalar]]:
    """An entry's operation and device, and its geometry, typed again: a tool that reformats JSON may drop a `.0`."""
    operation, device = _subject(document, where, operations)
    fields, given = operations[operation].on(device).fields, _values(document, "geometry", where)
    return (operation, device), exact_geometry(fields, given) or make_geometry(fields, given, where)


def _entry(document: object, where: str, operations: Mapping[str, PublishedOperation]) -> EntryValues:
    (operation, device), geometry = _place(document, where, operations)
    time_us = _number(document, "time_us", where)
    if time_us is None or time_us <= 0:
        raise ValueError(f'{where}: "time_us" must be a number above zero')
    interval = _member(document, "speedup_interval", list, where, None)
    if interval is not None and not (len(interval) == 2 and all(map(_is_number, interval))):
        raise ValueError(f'{where}: "speedup_interval" must be two numbers')
    return {
        "operation": operation,
        "device": device,
        "geometry": geometry,
        "solver": _member(document, "solver", str, where),
        "build": _member(document, "build", str, where),
        "config": _config(document, "config", where),
        "time_us": time_us,
        "default_time_us": _number(document, "default_time_us", where),
        "noise": _number(document, "noise", where) or 0.0,
        "confirmed": _member(document, "confirmed", bool, where),
        "cache": _member(document, "cache", str, where, "warm"),
        "speedup_interval": interval and (float(interval[0]), float(interval[1])),
        "ties": _member(document, "ties", int, where, 0),
        "checked": _member(document, "checked", bool, where, True),
        "objective": _member(document, "objective", str, where, "time"),
        "energy_uj": _number(document, "energy_uj", where) or None,
        "default_energy_uj": _number(document, "default_energy_uj", where) or None,
        "error": _number(document, "error", where),
        "marks": _member(document, "marks", dict, where, {}),
        "recipe": _member(document, "recipe", dict, where, None),
    }


def _member(document: object, name: str, kind: type, where: str, default: object = _REQUIRED) -> Any:
    if not isinstance(document, dict):
        raise ValueError(f"{where} must be an object")
    value = document.get(name)
    if type(value) is kind:
        return value
    if value is None and default is not _REQUIRED:
        return default
    if name not in document:
        raise ValueError(f'{where} has no "{name}"')
    raise ValueError(f'{where}: "{name}" must be {_KINDS[kind]}')


def _number(document: Any, name: str, where: str) -> float | None:
    value = document.get(name)
    if value is not None and not _is_number(value):
        raise ValueError(f'{where}: "{name}" must be a number')
    return None if value is None else float(value)


def _values(document: object, name: str, where: str) -> dict[str, Scalar]:
    values: dict[str, Scalar] = _member(document, name, dict, where)
    for key, value in values.items():
        if not isinstance(value, (str, int)) and not (isinstance(value, float) and math.isfinite(value)):
            raise ValueError(f'{where}: {key!r} in "{name}" must be a number, text, true or false')
    return values


def _config(document: object, name: str, where: str) -> dict[str, Value]:
    values = _member(document, name, dict, where)
    try:
        return as_config(values)
    except ValueError as error:
        raise ValueError(f'{where}: in "{name}", {error}') from None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308
