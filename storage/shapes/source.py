"""What every reader of a shape file is given, and the rules that they share for names, numbers and weights."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from warptune.storage.shapes.shape import Shape
from warptune.tasks.core.errors import ShapesError, suggest
from warptune.tasks.core.fields import Field, make_geometry

WEIGHT = "weight"
_MAX_WEIGHT = 1e18
_LINES_LISTED = 5
_REASONS_LISTED = 20
_ONE_GROUP = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])([0-9]{3})")
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([.,'\u2019_\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")
_ROUNDED = re.compile(r"[+-]?[1-9][.,]([0-9]+)E\+([0-9]{2})")


@dataclass(slots=True)
class ShapeFile:
    """A shape file's text, the fields that it is read for, and notes on what was skipped."""

    name: str  # of the file, for messages
    text: str  # every line ends in "\n" alone
    operation: str
    fields: Mapping[str, Field]
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, list[int]] = field(default_factory=dict)  # line numbers, by reason
    remarks: dict[str, list[int]] = field(default_factory=dict)  # of lines that were read, by remark

    def at(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def skip(self, line: int, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(line)

    def remark(self, line: int, text: str) -> None:
        self.remarks.setdefault(text, []).append(line)

    def all_notes(self) -> list[str]:
        return [*self._counted("skipped", self.skipped), *self._counted("read", self.remarks), *self.notes]

    def known_name(self, written: str) -> str | None:
        """The field, or `weight`, that a column or key stands for. Case counts only between fields that need it."""
        if written in self.fields or written == WEIGHT:
            return written
        alike = [name for name in {*self.fields, WEIGHT} if _folded(name) == _folded(written)]
        return alike[0] if len(alike) == 1 else None

    def known_names(self, written: Iterable[str], where: str, noun: str) -> list[str]:
        """The `known_name` of each column or key. An unknown or repeated one is an error."""
        names: list[str] = []
        for text in written:
            name = self.known_name(text)
            if name is None:
                choices = suggest(text[:60], dict.fromkeys([*self.fields, WEIGHT]))
                raise ShapesError(f"{where}: unknown {noun} {text[:60]!r} for {self.operation}. {choices}")
            if name in names:
                raise ShapesError(f"{where}: the {noun} {name!r} is there twice. Remove one.")
            names.append(name)
        return names

    def shape(self, values: Mapping[str, object], where: str, delimiter: str = "") -> Shape:
        """Makes a shape from values by known name. A blank one takes its field's default."""
        given: dict[str, object] = {}
        for name, value in values.items():
            if isinstance(value, str) and (value := value.strip()):
                if "\N{REPLACEMENT CHARACTER}" in value:
                    raise ShapesError(f"{where}: {name} is not UTF-8 text. Save the file as UTF-8.")
                kind = self.fields[name].type if name in self.fields else float
                if kind in (int, float):
                    whole = kind is int or (name not in self.fields and delimiter == ",")  # weights are mostly counts
                    value = _plain_number(value, f"{where}: {name}", whole=whole, delimiter=delimiter)
                elif kind is bool and value in ("0.0", "1.0"):  # as pandas writes a column that has gaps
                    value = value[0]
            if value is not None and value != "":
                given[name] = value
        weight = 1 if WEIGHT in self.fields else as_weight(given.pop(WEIGHT, 1), where)
        return Shape(make_geometry(self.fields, given, where), weight)

    def _counted(self, verb: str, by_reason: dict[str, list[int]]) -> list[str]:
        groups = list(by_reason.items())
        if len(groups) > _REASONS_LISTED:
            rest = sorted({line for _, lines in groups[_REASONS_LISTED:] for line in lines})
            groups[_REASONS_LISTED:] = [("other reasons", rest)]
        return [self._note(verb, reason, lines) for reason, lines in groups]

    def _note(self, verb: str, reason: str, lines: list[int]) -> str:
        listed = ", ".join(map(str, lines[:_LINES_LISTED])) + (", ..." if len(lines) > _LINES_LISTED else ".")
        noun = "line" if len(lines) == 1 else "lines"
        return f"{self.name}: {verb} {len(lines)} {noun} ({reason}): {noun} {listed}"


@lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def as_weight(value: object, where: str) -> int | float:
    try:
        weight = float(Field(float).convert(value))
    except ValueError as error:
        raise ShapesError(f"{where}: {WEIGHT} {error}.") from None
    if not 0 < weight <= _MAX_WEIGHT:
        raise ShapesError(f"{where}: {WEIGHT} must be more than 0 and at most {_MAX_WEIGHT:g}, not {weight:g}.")
    return int(weight) if weight.is_integer() else weight


def _plain_number(text: str, what: str, *, whole: bool, delimiter: str) -> str:
    """`text` as Python would write it. Text that is no number comes back for the field to refuse.

    `whole` says that a whole number is expected, and `delimiter` is the table's, which hints at its locale.
    """
    if text.isdigit():
        return text
    text = text.replace("\N{MINUS SIGN}", "-")
    if whole and (rounded := _ROUNDED.fullmatch(text)) and len(rounded[1]) < int(rounded[2]):
        raise ShapesError(f"{what} is {text!r}, which a spreadsheet may have rounded. Write all of its digits.")
    if one := _ONE_GROUP.fullmatch(text):
        return _thousands_or_decimal(text, what, one[1], whole, delimiter)
    if grouped := _GROUPED.fullmatch(text):
        return grouped[1].replace(grouped[2], "") + (f".{grouped[3]}" if grouped[3] else "")
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def _thousands_or_decimal(text: str, what: str, mark: str, whole: bool, delimiter: str) -> str:
    thousands, decimal = text.replace(mark, ""), text.replace(mark, ".")
    both_whole = whole and text.endswith("000")
    if mark == "," and whole and (delimiter == "," or not both_whole):
        return thousands
    if mark == "." and delimiter != ";" and not both_whole:
        return decimal
    if mark == "." and whole and not both_whole:
        return thousands
    other = f"{float(decimal):g}" if decimal.endswith("0") else f"{decimal}0"
    raise ShapesError(f"{what} is {text!r}, which is ambiguous. Write {thousands} or {other}.")
