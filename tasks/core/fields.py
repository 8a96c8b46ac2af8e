"""An operation's geometry fields, and the one place where given values become a geometry."""

import numbers
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warptune.tasks.core.errors import ShapesError, SpecError, suggest
from warptune.tasks.core.values import Scalar

WEIGHT = "weight"

_MAX_WEIGHT = 1e18
_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool, "str": str}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false (or 1 or 0)", str: "text"}
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "n", "no", "0"), False)  # T and N are BLAS's flags for transposing
_PLAIN_DTYPE = r"(?:b?float|u?int|complex)[0-9]+\w*|bool"
_DTYPE = r"(?:<class '|dtype\(')?((?:torch|numpy|np|cupy|cp|jax\.numpy|jnp|ml_dtypes|tl|tf)\.)?(\w+)(?:'[>)])?"
_DTYPE_ALIASES = {"half": "float16", "double": "float64", "bf16": "bfloat16", "tf32": "tfloat32"}
_DTYPE_ALIASES |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}
_TORCH_ALIASES = {"float": "float32", "short": "int16", "int": "int32", "long": "int64", "cfloat": "complex64"}
_LONGEST_NUMBER = 100
_MAX_INTEGER = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Field:
    """One field of a geometry, for when a type or a default alone does not say enough.

    `type`: `int`, `float`, `bool` or `str`.
    `default`: without one, every geometry must give a value.
    `choices`: the only values allowed. Predictions never reach from one choice to another.
    `minimum`: the least value allowed.
    """

    type: type
    default: Scalar | None = None
    choices: Sequence[Scalar] | None = None
    minimum: int | float | None = None

    def __post_init__(self) -> None:
        if self.type not in _WANTED:
            raise SpecError(f"a field's type must be int, float, bool or str, not {self.type!r}.")
        if self.choices is not None:
            if isinstance(self.choices, str) or not isinstance(self.choices, Iterable):
                raise SpecError(f"a field's choices must be a list, not {self.choices!r}.")
            listed = sorted(self.choices, key=repr) if isinstance(self.choices, set | frozenset) else self.choices
            object.__setattr__(self, "choices", tuple(_declared("choice", Field(self.type), one) for one in listed))
            if not self.choices:
                raise SpecError("a field's choices are empty. List at least one.")
        if self.minimum is not None:
            kind = int if isinstance(self.minimum, numbers.Integral) else float
            object.__setattr__(self, "minimum", _declared("minimum", Field(kind), self.minimum))
        if self.default is not None:
            object.__setattr__(self, "default", _declared("default", self, self.default))

    def convert(self, value: object) -> Scalar:
        """`value`, or its text, in this field's type. The ValueError's text reads on from the field's name."""
        converted = _convert(self.type, value)
        if self.type is str and converted not in (self.choices or (self.default,)):
            converted = self._as_dtype(value) or converted
        if converted is None and self.type is int and _is_too_large(value):
            raise ValueError(f"must be from -{_MAX_INTEGER:,} to {_MAX_INTEGER:,}, not {_shorten(value)}")
        if converted is None:
            raise ValueError(f"must be {_WANTED[self.type]}, not {_shorten(value)}")
        if self.choices is not None and converted not in self.choices:
            raise ValueError(f"must be one of {', '.join(map(str, self.choices))}, not {_shorten(value)}")
        if self.minimum is not None and not isinstance(converted, str) and converted < self.minimum:
            raise ValueError(f"must be at least {self.minimum}, not {_shorten(value)}")
        return converted

    def _as_dtype(self, value: object) -> str | None:
        """The plain name of a library's dtype, such as `torch.bfloat16`, if this field is known to hold such names."""
        if not self.choices and not re.fullmatch(_PLAIN_DTYPE, str(self.default)):
            return None
        match = re.fullmatch(_DTYPE, str(value))
        if not match or not (match[1] or self.choices):  # without choices, "half" may be the spec's own word
            return None
        name = (_DTYPE_ALIASES | _TORCH_ALIASES if match[1] == "torch." else _DTYPE_ALIASES).get(match[2], match[2])
        is_known = name in self.choices if self.choices else re.fullmatch(_PLAIN_DTYPE, name)
        return name if is_known else None

    def to_json(self) -> dict[str, Any]:
        optional = {"default": self.default, "choices": self.choices and list(self.choices), "minimum": self.minimum}
        return {"type": self.type.__name__} | {name: value for name, value in optional.items() if value is not None}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Field":
        return cls(_TYPES[document["type"]], document.get("default"), document.get("choices"), document.get("minimum"))


def as_field(declared: object) -> Field:
    """A field as a spec may declare it: a type, a default value, or a `Field`."""
    if isinstance(declared, Field):
        return declared
    if isinstance(declared, type):
        return Field(declared)
    if isinstance(declared, int | float | str):
        return Field(type(declared), declared)
    raise SpecError(f"a field must be a type, a default value or a wt.Field, not {declared!r}.")


def make_geometry(fields: Mapping[str, Field], given: Mapping[str, object], where: str) -> dict[str, Scalar]:
    """A value for every field, typed and in the fields' order. `where` starts any message."""
    for name in given:
        if name not in fields:
            raise ShapesError(f"{where}: unknown field {_shorten(name)}. {suggest(str(name), fields)}")
    geometry: dict[str, Scalar] = {}
    for name, field in fields.items():
        if name in given:
            try:
                geometry[name] = field.convert(given[name])
            except ValueError as error:
                raise ShapesError(f"{where}: {name} {error}.") from None
        elif field.default is not None:
            geometry[name] = field.default
        else:
            required = ", ".join(other for other, field in fields.items() if field.default is None)
            raise ShapesError(f"{where}: {name} is missing. Give a value for each of: {required}.")
    return geometry


def weighted_geometry(
    fields: Mapping[str, Field], given: Mapping[str, object], where: str
) -> tuple[dict[str, Scalar], int | float]:
    """A shape's geometry and its `weight`, which is 1 if it is not given or is the name of a field."""
    if WEIGHT in fields or WEIGHT not in given:
        return make_geometry(fields, given, where), 1
    weight = as_weight(given[WEIGHT], where)
    return make_geometry(fields, {name: given[name] for name in given if name != WEIGHT}, where), weight


def as_weight(value: object, where: str) -> int | float:
    try:
        weight = float(Field(float).convert(value))
    except ValueError as error:
        raise ShapesError(f"{where}: {WEIGHT} {error}.") from None
    if not 0 < weight <= _MAX_WEIGHT:
        raise ShapesError(f"{where}: {WEIGHT} must be more than 0 and at most {_MAX_WEIGHT:g}, not {weight:g}.")
    return int(weight) if weight.is_integer() else weight


def _declared(what: str, field: Field, value: object) -> Scalar:
    try:
        return field.convert(value)
    except ValueError as error:
        raise SpecError(f"a field's {what} {error}.") from None


def _convert(kind: type, value: object) -> Scalar | None:
    if kind is str:
        return value if isinstance(value, str) else None
    if kind is bool:
        return _BOOLEANS.get(str(value).strip().lower())
    number: Any = _parse_number(value.strip()) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        return None
    return _as_number(kind, getattr(number, "item", lambda: number)())  # the limits overflow NumPy's narrow floats


def _is_too_large(value: object) -> bool:
    number = _convert(float, value)
    return isinstance(number, float) and abs(number) >= _MAX_INTEGER


def _as_number(kind: type, number: Any) -> int | float | None:
    if kind is float:
        return float(number) + 0.0 if abs(number) < 1e308 else None  # -0.0 is no other geometry than 0.0
    return int(number) if abs(number) <= _MAX_INTEGER and int(number) == number else None


def _parse_number(text: str) -> int | float | None:
    if len(text) > _LONGEST_NUMBER:
        return None
    if re.fullmatch(r"[+-]?[0-9]+", text):
        return int(text)
    return float(text) if re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text) else None


def _shorten(value: object) -> str:
    text = reprlib.repr(value) if isinstance(value, list | dict) else repr(value)  # they may nest too deeply for repr
    return text if len(text) <= 60 else text[:57] + "..."
