"""Opens a published file for a program, which needs few of its entries: each is checked when it is first used."""

import gc
import json
import os
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from warptune.storage.answers import Row
from warptune.storage.documents import MAX_BYTES, without_repeats
from warptune.storage.lookup import Key, Published, PublishedOperation
from warptune.storage.published import explained, read_entry, read_header, read_published
from warptune.tasks.errors import WarptuneError

_START, _END, _BETWEEN = b'\n  "entries": [\n    ', b"\n  ]\n}\n", b",\n    "
# Neither can lie inside a string, whose quotes are escaped.
_BEFORE_GEOMETRY, _AFTER_GEOMETRY = b', "geometry": {', b'}, "solver": '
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
    if lines and data.count(b"\n", start + len(_START), -len(_END)) == len(lines) - 1:
        document, groups = _parse((data[:start] + b'"entries": []}').decode()), _groups_of_lines(lines)
        count, whole = len(lines), lambda number: _parse(lines[number].decode())
    else:
        document = json.loads(data)
        entries = document["entries"]
        groups = ((subject, [one["geometry"] for one in group]) for subject, group in groupby(entries, _subject))
        count, whole = len(entries), entries.__getitem__
    operations, rules = read_header(document)
    keys = chain.from_iterable(_keys(*subject, geometries, operations) for subject, geometries in groups)
    numbers = dict(zip(keys, range(count), strict=True))
    if len(numbers) < count:
        raise ValueError("a geometry is repeated")
    return Published(name, operations, _Entries(name, operations, numbers, whole), rules)


def _groups_of_lines(lines: list[bytes]) -> Iterator[tuple[tuple[str, str], list[Any]]]:
    """Parses only the geometries, and once what a run of lines has before them."""
    start, texts = b"\n", list[bytes]()
    runs = []
    for line in lines:
        if not line.startswith(start):
            start, texts = line[: line.index(_BEFORE_GEOMETRY) + len(_BEFORE_GEOMETRY)], []
            runs.append((start, texts))
        texts.append(line[len(start) : line.index(_AFTER_GEOMETRY, len(start))])
    for start, texts in runs:
        yield _subject(json.loads(start + b"}}")), json.loads(b"[{%b}]" % b"},{".join(texts))


def _keys(
    operation: str, device: str, geometries: list[Any], operations: Mapping[str, PublishedOperation]
) -> Iterator[Key]:
    if not isinstance(device, str):
        raise ValueError("a device is not text")
    fields = operations[operation].on(device).fields
    columns = [list(map(itemgetter(name), geometries)) for name in fields]
    is_typed = all(set(map(type, one)) == {field.type} for one, field in zip(columns, fields.values(), strict=True))
    if not is_typed or set(map(len, geometries)) != {len(fields)}:
        raise ValueError("a geometry needs converting")
    return zip([operation] * len(geometries), [device] * len(geometries), *columns, strict=True)


class _Entries(Mapping[Key, Row]):
    """Reading a damaged one raises `StorageError`."""

    def __init__(
        self,
        name: str,
        operations: Mapping[str, PublishedOperation],
        numbers: dict[Key, int],
        whole: Callable[[int], object],
    ) -> None:
        self._name, self._operations, self._numbers, self._whole = name, operations, numbers, whole

    def __getitem__(self, key: Key) -> Row:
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
