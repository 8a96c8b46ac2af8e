"""What the readers of other tools' logs share. A log is not written by hand, so a bad line is skipped, not an error."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from warptune.storage.shapes.source import Shape, ShapeFile
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.core.values import Scalar

Flags = Mapping[str, str | None]  # a command's, without their dashes

_MAX_LINE = 10_000
DASH = "[-\u2010-\u2015\u2212]"  # word processors change them

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\u200b")
_COUNT = re.compile(r"(?=[ 0-9]{7} [^ ]|[ 0-9]{4} [^ 0-9]) +([1-9][0-9]*) ")  # as GNU's and BSD's `uniq -c` write it
_FLAG = re.compile(rf"{DASH}{{1,2}}([A-Za-z_][\w-]*|[$#^%!@])(?:=(.*))?")
_SHELL = re.compile(r"[0-9]?[<>]|[|&;#]")
_REPEATED = re.compile(r"\[repeated\s([1-9][0-9]{0,11})x\sacross\scluster\]")  # Ray's, for lines that it held back
_MERGED = "Ray's repeat count is the weight, though Ray also merges lines of other sizes unless RAY_DEDUP_LOGS=0"
_CLOSED = re.compile(r"[^\"'`\u2018\u201c][^\"'`\u2019\u201d()\[\]{}\\]*+(?=.)")  # a word that text is joined to
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


class SkippedLine(Exception):
    """A log's line gives no geometry. The message is the same for every line with that fault."""


@dataclass(frozen=True, slots=True)
class Call:
    """One call of a library that a log records."""

    values: Mapping[str, Scalar]  # in the field names of the built-in
    remarks: Sequence[str] = ()  # on what the geometry leaves out or assumes


@dataclass(frozen=True, slots=True, kw_only=True)
class LogSchema:
    """The built-in whose field names a log's reader uses."""

    name: str
    sizes: tuple[str, ...]
    plain: Mapping[str, Scalar]  # the other fields, as an operation that lacks them is taken to have them


GEMM = LogSchema(name="gemm", sizes=("m", "n", "k"), plain={"a_t": False, "b_t": False, "batch": 1, "dtype": "float32"})
CONV = LogSchema(
    name="conv",
    sizes=("n", "c", "h", "w", "k", "filter_h", "filter_w"),
    plain=dict.fromkeys(("pad_h", "pad_w"), 0)
    | dict.fromkeys(("stride_h", "stride_w", "dilation_h", "dilation_w", "groups"), 1)
    | {"direction": "forward", "layout": "NCHW", "dtype": "float32"},
)


def read_log(source: ShapeFile, kind: str, schema: LogSchema, parse: Callable[[str], list[Call]]) -> Iterator[Shape]:
    """Yields a log's shapes. `parse` gives a line's calls, or raises `SkippedLine`."""
    if missing := [name for name in schema.sizes if name not in source.fields]:
        raise ShapesError(
            f"{source.name} is {kind}, but {source.operation} has no field {', '.join(missing)}. "
            f"Use it with `{schema.name}`, or with a spec that has the same fields."
        )

    @lru_cache(maxsize=4096)  # a log is mostly repeats
    def outcome(text: str) -> str | list[tuple[dict[str, Scalar], Sequence[str]]]:
        try:
            return [(_geometry(source, schema, call.values), call.remarks) for call in parse(text)]
        except SkippedLine as skip:
            return str(skip)

    for number, count, repeats, text in _lines(source):
        found = outcome(text)
        if isinstance(found, str):
            source.skip(number, found)
            continue
        for remark in dict.fromkeys(remark for _, remarks in found for remark in remarks):
            source.remark(number, remark)
        if repeats:
            source.remark(number, _MERGED)
        yield from (Shape(geometry, count * (repeats or 1)) for geometry, _ in found)


def has_line(pattern: re.Pattern[str], text: str) -> bool:
    """Whether `pattern` occurs outside comments, which may say where a table came from."""
    for match in pattern.finditer(text):
        if not text[max(match.start() - 300, 0) : match.start()].rpartition("\n")[2].lstrip().startswith(("#", "//")):
            return True
    return False


def flags_of(command: str) -> list[tuple[str, str | None]]:
    """Splits a command into flags' names, without dashes, and values.

    It ends where the shell would end it, at a bracket or closing quote, or at text that no flag follows.
    """
    flags: list[tuple[str, str | None]] = []
    words = command.split()
    for position, word in enumerate(words):
        if _SHELL.match(word) or word[0] in "([{":
            break
        closed = None if "=" in word.partition('"')[0] else _CLOSED.match(word)
        token = (closed[0] if closed else word).strip(_QUOTES + ",;").removesuffix(".")
        if flag := _FLAG.fullmatch(token):
            flags.append((flag[1], flag[2]))
        elif flags and flags[-1][1] is None:
            flags[-1] = flags[-1][0], token
        elif token:
            is_split_number = re.fullmatch("[0-9]{3}", token) and position == len(words) - 1  # as in -k 1 024
            if is_split_number or any(map(_FLAG.fullmatch, words[position:])):
                raise SkippedLine("a word that follows no flag")
            break
        if closed or word.endswith(";"):
            break
    return flags


def whole(flags: Mapping[str, str | None], name: str, default: int) -> int:
    text = flags.get(name, str(default))
    if text is None or not re.fullmatch(r"[0-9]{1,18}", text):
        raise SkippedLine(f"{'-' if len(name) == 1 else '--'}{name} is not a whole number, zero or more")
    return int(text)


def _lines(source: ShapeFile) -> Iterator[tuple[int, int, int, str]]:
    """The number, `uniq` count, Ray's repeat count (or 0) and text of each line. A backslash continues one."""
    lines = _COLOUR.sub("", source.text).split("\n")
    held: list[str] = []
    previous = ""
    for number, line in enumerate(lines, 1):
        held.append(line.rstrip().removesuffix("\\"))
        if line.rstrip().endswith("\\") and number < len(lines) and not held[0].lstrip().startswith("#"):
            continue
        first, text, held = number - len(held) + 1, " ".join(held), []
        count = _COUNT.match(text)
        repeated = _REPEATED.search(text)
        text = text[count.end() if count else 0 : repeated.start() if repeated else None].strip()
        if text.startswith(("#", "//")):
            source.skip(first, "comment")
        elif len(text) > _MAX_LINE:
            source.skip(first, f"over {_MAX_LINE:,} characters")
        elif text and number == len(lines) and not repeated and _is_start_of(text, previous):
            source.skip(first, "looks cut short; if it is whole, end it with a line break")
        elif text:
            yield first, int(count[1]) if count else 1, int(repeated[1]) if repeated else 0, text
            previous = text


def _is_start_of(text: str, other: str) -> bool:
    """Whether, numbers and letters standing alone aside, it reads like the first part of `other`."""
    short, long = (re.sub(r"[0-9]+|(?<= )[NT]\b", "0", one) for one in (text, other))
    return long.startswith(short) and len(short) < len(long)


def _geometry(source: ShapeFile, schema: LogSchema, values: Mapping[str, object]) -> dict[str, Scalar]:
    values = {**values, **source.fixed}
    for name, value in values.items():
        field = source.fields.get(name)
        if field is None and value != schema.plain[name]:
            raise SkippedLine(f"{name} is not {schema.plain[name]}, and {source.operation} has no such field")
        if field is not None:
            try:
                field.convert(value)
            except ValueError as error:
                raise SkippedLine(f"{name} {error}") from None
    given = {name: value for name, value in values.items() if name in source.fields}
    return make_geometry(source.fields, given, source.name)
