"""Narrows a perf-db by `--operation`, `--device` and `--where`."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.schema import TRIALS, WRONG
from warptune.storage.lookup.resolver import matching_devices
from warptune.storage.shapes import parse_assignments
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import Scalar, as_tuple, from_key

Where = Mapping[str, object] | str | Sequence[str]  # as `{"m": 64}`, `{"m": [64, 128]}` or the texts of `--where`


class Query(NamedTuple):
    """The perf-db and the filters that a command was given."""

    db: str
    operation: str | None = None
    device: str | None = None
    where: Where = ()

    @property
    def filters(self) -> str:
        where = [f"{name}={text}" for name, texts in wanted_values(self.where).items() for text in texts]
        given = [("--operation", self.operation), ("--device", self.device), *(("--where", one) for one in where)]
        return shlex.join(word for flag, value in given if value is not None for word in (flag, value))


class Filter:
    """Narrows a perf-db's rows. An unknown name is an error, so that a typo does not read as an empty answer."""

    def __init__(self, db: PerfDb, query: Query) -> None:
        operation, device, self._values = query.operation, query.device, wanted_values(query.where)
        for flag, given in (("--operation", operation), ("--device", device)):
            if not isinstance(given, str | None):
                raise OptionError(f"{flag} must be a name, not {given!r:.80}.")
        self.is_set = operation is not None or device is not None or bool(self._values)
        records = [record for run in db.runs() for record in run.operations]
        subjects = {(record.name, record.device) for record in records}
        if operation is not None or device is not None:  # imports may have trials and no record
            subjects.update(*(file.subjects for stream in (TRIALS, WRONG) for file in db.scanner.files(stream)))
        if operation is not None and operation not in (known := sorted({name for name, _ in subjects})):
            raise OptionError(f"--operation: {db.path} has no operation {operation!r}. {suggest(operation, known)}")
        self.operation = operation
        self._devices = None if device is None else _devices(db, device, sorted({one for _, one in subjects}))
        self.fields: defaultdict[str, list[Field]] = defaultdict(list)  # of all the operations that are left
        for record in records:
            for name, field in record.fields.items() if self.has_subject(record.name, record.device) else ():
                if field not in self.fields[name]:
                    self.fields[name].append(field)
        for name, texts in self._values.items():
            for text in texts:
                self._check(name, text)
            named = [field for field in self.fields.get(name, ()) if field.type is str]
            texts += [str(one) for field in named for one in _as(field, texts) if one not in texts]  # as for np.float32
        self._has_geometry = lru_cache(maxsize=65_536)(partial(has_values, wanted=self._values))

    def keeps(self, operation: str, device: str, geometry_key: str) -> bool:
        return self.has_subject(operation, device) and (not self._values or self._has_geometry(geometry_key))

    def has_subject(self, operation: str, device: str) -> bool:
        return self.operation in (None, operation) and (self._devices is None or device in self._devices)

    def _check(self, name: str, value: str) -> None:
        if not self.fields:
            return
        if name not in self.fields:
            raise OptionError(f"--where: there is no field {name!r}. {suggest(name, self.fields)}")
        if not any(_as(Field(field.type), [value]) for field in self.fields[name]):
            try:
                self.fields[name][0].convert(value)
            except ValueError as error:
                raise OptionError(f"--where: {name} {error}.") from None


def wanted_values(where: Where | None) -> dict[str, list[str]]:
    """The texts of the values that each field may have."""
    if isinstance(where, Mapping):
        return {str(name): list(map(str, as_tuple([None] if one is None else one))) for name, one in where.items()}
    found: dict[str, list[str]] = {}
    for text in as_tuple(where):
        for name, value in parse_assignments(str(text), "--where").items():
            found.setdefault(name, []).append(value)
    return found


def has_values(geometry_key: str, wanted: Mapping[str, Sequence[str]]) -> bool:
    """Whether a geometry has one of the `wanted_values` of each field."""
    geometry = from_key(geometry_key) if wanted else {}
    return all(name in geometry and geometry[name] in _as(Field(type(geometry[name])), wanted[name]) for name in wanted)


def _devices(db: PerfDb, wanted: str, known: list[str]) -> list[str]:
    if not (found := matching_devices(wanted, known)):
        raise OptionError(f"--device: no device in {db.path} has {wanted!r} in its name. {suggest(wanted, known)}")
    return found


def _as(field: Field, texts: Iterable[str]) -> list[Scalar]:
    """Those of `texts` that spell a value of this field."""
    values = []
    for text in texts:
        try:
            values.append(field.convert(text))
        except ValueError:
            continue
    return values
