"""Opens a published file for a program, which needs few of its entries: each is checked when it is first used."""

import gc
import json
import os
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from warptune.storage.documents import MAX_BYTES, without_repeats
from warptune.storage.lookup import Key, Published, PublishedOperation
from warptune.storage.published import explained, read_entry, read_header, read_published
from warptune.tasks.errors import WarptuneError
from warptune.tasks.records import Entry

_START, _END, _BETWEEN = b'\n  "entries": [\n    ', b"\n  ]\n}\n", b",\n    "
_AFTER_GEOMETRY = b'}, "solver": '  # cannot lie inside a string, whose quotes are escaped
_subject = itemgetter("operation", "device")
_parse = json.JSONDecoder(object_pairs_hook=without_repeats).decode


def skim_published(path: str | os.PathLike[str]) -> Published:
    """A file that is unusual in any way goes to `read_published`, which converts it or names its fault."""
    was_collecting = gc.isenabled()
    gc.disable()  # parsing makes many objects and no cycles
    try:
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_BYTES:
            with open(path, "rb") as file:
                return _skim(str(path), file.read())
    except (OSError, ValueError, LookupError, TypeError, RecursionError, WarptuneError):
        pass
    finally:
        if was_collecting:
            gc.enable()
    return read_published(path)


def _skim(name: str, data: bytes) -> Published:
    whole: Callable[[int], object]
    start = data.find(_START)
    lines = data[start + len(_START) : -len(_END)].split(_BETWEEN) if start >= 0 and data.endswith(_END) else []
    starts = [line.partition(_AFTER_GEOMETRY)[0] for line in lines]
    if lines and _is_one_entry_a_line(lines, starts):
        document = _parse((data[:start] + b'"entries": []}').decode())
        heads = json.loads(b"[%b}}]" % b"}},".join(starts))
        whole = lambda number: _parse(lines[number].decode())  # noqa: E731
    else:
        document = json.loads(data)
        heads = document["entries"]
        whole = heads.__getitem__
    operations, rules = read_header(document)
    numbers = {key: number for number, key in enumerate(_keys(heads, operations))}
    if len(numbers) != len(heads) or len(lines) not in (0, len(heads)):
        raise ValueError("a geometry is repeated")
    return Published(name, operations, _Entries(name, operations, numbers, whole), rules)


def _is_one_entry_a_line(lines: list[bytes], starts: list[bytes]) -> bool:
    return all(
        len(start) < len(line) and line[-1:] == b"}" and b"\n" not in line
        for line, start in zip(lines, starts, strict=True)
    )


def _keys(heads: list[Any], operations: Mapping[str, PublishedOperation]) -> Iterator[Key]:
    for (operation, device), group in groupby(heads, _subject):
        geometries = [head["geometry"] for head in group]
        fields = operations[operation].on(device).fields
        columns = [list(map(itemgetter(name), geometries)) for name in fields]
        is_typed = all(set(map(type, one)) == {field.type} for one, field in zip(columns, fields.values(), strict=True))
        if not (is_typed and isinstance(device, str) and set(map(len, geometries)) == {len(fields)}):
            raise ValueError("a geometry needs converting")
        yield from zip([operation] * len(geometries), [device] * len(geometries), *columns, strict=True)


class _Entries(Mapping[Key, Entry]):
    """Reading a damaged one raises `StorageError`."""

    def __init__(
        self,
        name: str,
        operations: Mapping[str, PublishedOperation],
        numbers: dict[Key, int],
        whole: Callable[[int], object],
    ) -> None:
        self._name, self._operations, self._numbers, self._whole = name, operations, numbers, whole

    def __getitem__(self, key: Key) -> Entry:
        number = self._numbers[key]
        with explained(self._name):
            try:
                document = self._whole(number)
            except (ValueError, RecursionError):
                raise ValueError(f"entry {number + 1} cannot be read as JSON") from None
            return read_entry(document, f"entry {number + 1}", self._operations)

    def __contains__(self, key: object) -> bool:
        return key in self._numbers

    def __iter__(self) -> Iterator[Key]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)
