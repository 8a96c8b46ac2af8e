"""`--column` and `--set`: which field a file's column stands for, and values that hold in every geometry."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from warptune.storage.shapes.source import WEIGHT, ShapeList
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.fields import Field

Assignments = str | Iterable[str] | Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Overrides:
    """What the user says of the shapes, beside the shapes themselves."""

    columns: Mapping[str, str] = field(default_factory=dict)  # fields, by column or key; "" ignores one
    values: Mapping[str, object] = field(default_factory=dict)  # by field

    @classmethod
    def parse(cls, columns: Assignments, values: Assignments, operations: Iterable[Mapping[str, Field]]) -> "Overrides":
        """Reads both options, and checks them against the fields of each operation."""
        parsed = cls({old: str(new or "") for old, new in _pairs("--column", columns).items()}, _pairs("--set", values))
        fields = [pair for one in operations for pair in one.items()]
        names = dict(fields)
        for old, new in parsed.columns.items():
            if new not in (*names, WEIGHT, ""):
                raise OptionError(f"--column {old}={new}: there is no field {new!r}. {suggest(new, [*names, WEIGHT])}")
        for name in parsed.values:
            if name not in names:
                raise OptionError(f"--set: there is no field {name!r}. {suggest(name, names)}")
        for name, declared in fields:
            try:
                if name in parsed.values:
                    declared.convert(parsed.values[name])
            except ValueError as error:
                raise OptionError(f"--set: {name} {error}.") from None
        return parsed

    def values_for(self, fields: Mapping[str, Field]) -> dict[str, object]:
        return {name: value for name, value in self.values.items() if name in fields}

    def require_columns(self, found: Iterable[ShapeList]) -> None:
        """Refuses a `--column` that no file had, since its field would take the default unnoticed."""
        renamed = {old for one in found for old in one.renamed}
        for old, new in self.columns.items():
            if old not in renamed:
                raise OptionError(f"--column {old}={new}: no shape file has a column or key {old!r}. Check its name.")


def _pairs(flag: str, given: Assignments) -> dict[str, object]:
    """`a=1,b=2`, or several such texts, as a dict. A column's name may hold spaces, and a value commas."""
    if isinstance(given, Mapping):
        return {str(name): value for name, value in given.items()}
    pairs: dict[str, object] = {}
    for text in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        for part in re.split(r",(?=[^,=]*=)", str(text)):
            name, equals, value = map(str.strip, part.partition("="))
            if not (name and equals) or (flag == "--set" and not value):
                example = "dtype=float16,batch=8" if flag == "--set" else "B=batch"
                raise OptionError(f"{flag}: {part[:60]!r} is not name=value. Write it like {example}.")
            if name in pairs:
                raise OptionError(f"{flag}: {name} is given twice. Remove one.")
            pairs[name] = value
    return pairs
