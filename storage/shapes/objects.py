"""Reads JSON and JSON Lines: objects of fields, or of `geometry` and `weight` as `shapes --json` writes them."""

import json
import re
from collections.abc import Collection, Iterator

from warptune.storage.shapes.source import Shape, ShapeFile
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import WEIGHT, as_weight

_START = re.compile(r'(?:[^\S\n]*+(?:(?:#|//).*+)?+\n)*+\s*+(?:\{|\[\s*+(?:[\[\]{"0-9/]|\Z))')
_GAP = re.compile(r"\s*")
_COMMENT = re.compile(r"^[^\S\n]*(?:#|//).*", re.MULTILINE)


class _Pairs(tuple[tuple[str, object], ...]):
    """A JSON object. A dict would hide a repeated key."""

    def __repr__(self) -> str:
        return "{...}"


def is_json(text: str) -> bool:
    return bool(_START.match(text))


def read_objects(source: ShapeFile) -> Iterator[Shape]:
    for line, document in _documents(source):
        if isinstance(document, _Pairs):
            document = _unwrapped(source, document, source.at(line))
        if isinstance(document, list):
            for number, item in enumerate(document, 1):
                yield _shape(source, item, f"{source.name}, item {number} of the list at line {line}")
        else:
            yield _shape(source, document, source.at(line))


def _unwrapped(source: ShapeFile, document: _Pairs, where: str) -> object:
    """The list in an object such as {"model": "x", "shapes": [...]}. Any other object comes back as it is."""
    lists = [value for _, value in document if isinstance(value, list) and (not value or isinstance(value[0], _Pairs))]
    if len(lists) != 1 or any(name == "geometry" or source.known_name(name) for name, _ in document):
        return document
    _values(source, _Pairs(pair for pair in document if pair[1] is not lists[0]), where)
    return lists[0]


def _documents(source: ShapeFile) -> Iterator[tuple[int, object]]:
    """Each top-level value, with the line that it starts on."""
    for number, content in enumerate(source.text.split("\n"), 1):
        if _COMMENT.match(content):
            source.skip(number, "comment")
    text = _COMMENT.sub("", source.text)
    decoder = json.JSONDecoder(object_pairs_hook=_Pairs)
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ShapesError(f"{source.at(error.lineno)}, column {error.colno}: {_explain(error)}") from None
        except (RecursionError, ValueError):
            raise ShapesError(f"{source.at(line)}: the JSON nests too deeply, or has an endless number.") from None
        yield line, document


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not after:
        return "the JSON ends early. Was the file cut short?"
    if (before.endswith(",") and after[0] in "]}") or "trailing comma" in error.msg:
        return "JSON allows no comma before a closing bracket. Remove it."
    return f"not valid JSON at {after.splitlines()[0][:30]!r}: {error.msg.removesuffix(' at')}."


def _shape(source: ShapeFile, item: object, where: str) -> Shape:
    if not isinstance(item, _Pairs):
        example = json.dumps(dict.fromkeys(list(source.fields)[:3], 64))
        raise ShapesError(f"{where}: expected an object that names its fields, such as {example}.")
    nested = [value for name, value in item if name == "geometry" and isinstance(value, _Pairs)]
    if len(nested) != 1:
        values = _values(source, item, where)
        if item and not values:
            raise ShapesError(
                f"{where}: no key names a field of {source.operation}, which has {', '.join(source.fields)}. "
                "--column OLD=FIELD renames a key."
            )
        return source.shape(values, where)
    shape = source.shape(_values(source, nested[0], where), where)
    rest = _values(source, _Pairs(pair for pair in item if pair[1] is not nested[0]), where, source.fields)
    if misplaced := [name for name in rest if name != WEIGHT]:
        raise ShapesError(f"{where}: {misplaced[0]!r} is beside 'geometry'. Move it inside.")
    return Shape(shape.geometry, as_weight(rest[WEIGHT], where)) if rest else shape


def _values(source: ShapeFile, pairs: _Pairs, where: str, elsewhere: Collection[str] = ()) -> dict[str, object]:
    names = source.known_names([name for name, _ in pairs], where, "key", elsewhere)
    return {name: value for name, (_, value) in zip(names, pairs, strict=True) if name is not None}
