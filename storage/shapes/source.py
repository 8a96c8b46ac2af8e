"""What every reader of a shape file is given and gives back, and their shared rules for names, numbers and weights."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import WEIGHT, Field, weighted_geometry
from warptune.tasks.core.values import Scalar

K = TypeVar("K")

_LINES_LISTED = 5
_REASONS_LISTED = 20
_NAMES_LISTED = 30
_ONE_GROUP = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])([0-9]{3})")
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([.,'\u2019_\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")
_ROUNDED = re.compile(r"[+-]?[1-9][.,]([0-9]+)E\+([0-9]{2})")


@dataclass(frozen=True, slots=True)
class Shape:
    """A geometry, and its weight in the workload."""

    geometry: dict[str, Scalar]
    weight: int | float = 1  # how often it occurs

    def to_json(self) -> dict[str, Any]:
        return {"geometry": dict(self.geometry), "weight": self.weight}


@dataclass(frozen=True, slots=True)
class ShapeList:
    """The shapes that a file yields, and notes on its other lines."""

    shapes: list[Shape]  # in the order first seen
    notes: list[str]  # what was skipped, and why
    ignored: frozenset[str] = frozenset()  # columns and keys that are no field
    renamed: frozenset[str] = frozenset()  # those that `--column` named


def best_fits(found: Mapping[K, ShapeList]) -> dict[K, ShapeList]:
    """Of several operations' readings of one file, those that no other improves on by ignoring fewer columns."""
    return {key: one for key, one in found.items() if not any(other.ignored < one.ignored for other in found.values())}


def combine(lists: Iterable[Iterable[Shape]]) -> list[Shape]:
    """Each geometry once, in the order first seen, with the sum of its weights."""
    combined: dict[frozenset[tuple[str, Scalar]], Shape] = {}
    for shapes in lists:
        for shape in shapes:
            key = frozenset(shape.geometry.items())
            seen = combined.get(key)
            combined[key] = Shape(seen.geometry, seen.weight + shape.weight) if seen else shape
    return list(combined.values())


@dataclass(slots=True)
class ShapeFile:
    """A shape file's text, the fields that it is read for, and notes on what was skipped."""

    name: str  # of the file, for messages
    text: str  # every line ends in "\n" alone
    operation: str
    fields: Mapping[str, Field]
    columns: Mapping[str, str]  # of `--column`
    fixed: Mapping[str, object]  # of `--set`
    ignored: dict[str, str] = field(default_factory=dict)  # "column" or "key", by name
    renamed: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, list[int]] = field(default_factory=dict)  # line numbers, by reason
    remarks: dict[str, list[int]] = field(default_factory=dict)  # of lines that were read, by remark

    @property
    def required(self) -> list[str]:
        """The fields that the file must give."""
        return [name for name, one in self.fields.items() if one.default is None and name not in self.fixed]

    def at(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def skip(self, line: int, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(line)

    def remark(self, line: int, text: str) -> None:
        self.remarks.setdefault(text, []).append(line)

    def all_notes(self) -> list[str]:
        counted = [*self._counted("skipped", self.skipped), *self._counted("read", self.remarks)]
        return [*counted, *self._ignored_note(), *self.notes]

    def known_name(self, written: str) -> str | None:
        """The field, or `weight`, that a column or key stands for. Case counts only between fields that need it."""
        if self.columns and (old := self._renaming(written)) is not None:
            return self.columns[old] if self.columns[old] in (*self.fields, WEIGHT) else None
        if written in self.fields or written == WEIGHT:
            return written
        alike = [name for name in {*self.fields, WEIGHT} if _folded(name) == _folded(written)]
        return alike[0] if len(alike) == 1 else None

    def known_names(
        self, written: Sequence[str], where: str, noun: str, elsewhere: Collection[str] = ()
    ) -> list[str | None]:
        """The `known_name` of each column or key, or None for one that is ignored.

        A repeated one is an error. So is one that resembles a field which is given neither here nor `elsewhere`.
        """
        renamed = {text: old for text in written if self.columns and (old := self._renaming(text)) is not None}
        self.renamed.update(renamed.values())
        taken = {self.columns[old] for old in renamed.values()}  # a column that had the field's name gives way
        names: list[str | None] = []
        for text in written:
            name = self.known_name(text)
            if name is not None and name in names and (text in renamed or name not in taken):
                raise ShapesError(f"{where}: the {noun} {name!r} is there twice. Remove one.")
            names.append(None if name in taken and text not in renamed else name)
        for text, name in zip(written, names, strict=True):
            if name is None and text not in renamed:
                self._refuse_misspelt(text, {*self.fields, WEIGHT} - {*names, *elsewhere, *self.fixed}, where, noun)
                self.ignored[text] = noun
        return names

    def shape(self, values: Mapping[str, object], where: str, delimiter: str = "") -> Shape:
        """Makes a shape from values by known name. A blank one takes its field's default."""
        given = dict(self.fixed)
        for name, value in values.items():
            if name in self.fixed:
                continue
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
        return Shape(*weighted_geometry(self.fields, given, where))

    def _renaming(self, written: str) -> str | None:
        """The name under which `--column` lists a column."""
        if written in self.columns:
            return written
        is_other_field = written in self.fields and any(old in self.fields for old in self.columns)  # N beside n
        return None if is_other_field else next((old for old in self.columns if _folded(old) == _folded(written)), None)

    def _refuse_misspelt(self, written: str, absent: Iterable[str], where: str, noun: str) -> None:
        if meant := min((name for name in absent if _is_misspelling(written, name)), default=None):
            text = written[:60]
            raise ShapesError(
                f"{where}: unknown {noun} {text!r} for {self.operation}. Did you mean {meant!r}? Correct it, or add "
                f"--column {shlex.quote(f'{text}={meant}')}. To ignore it, add --column {shlex.quote(f'{text}=')}."
            )

    def _ignored_note(self) -> list[str]:
        if not self.ignored:
            return []
        names = [name[:60] for name in self.ignored]
        listed = ", ".join(names[:_NAMES_LISTED]) + ", ..." * (len(names) > _NAMES_LISTED)
        noun = next(iter(self.ignored.values())) + "s" * (len(names) > 1)
        return [f"{self.name}: ignored the {noun} {listed}. To read one as a field, add --column NAME=FIELD."]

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


@lru_cache(maxsize=4096)
def _is_misspelling(written: str, name: str) -> bool:
    """Whether a column's name is a slip for a field's, or a longer form of it, as `batch_size` is of `batch`."""
    a, b = (_folded(text[:100]).replace("_", "") for text in (written, name))
    has_same_letters = set(a) == set(b)  # swapped or doubled
    has_one_wrong = len(a) == len(b) > 3 and a[0] == b[0] and sum(map(str.__ne__, a, b)) == 1
    is_longer_form = len(b) > 3 and a.startswith(b) and name != WEIGHT  # weight_dtype is no count
    return has_same_letters or has_one_wrong or is_longer_form or difflib.SequenceMatcher(None, a, b).ratio() >= 0.85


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
