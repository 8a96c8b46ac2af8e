"""Compares a kernel's parameter list with the spec's arguments. What it cannot read, it lets pass."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from warptune.tasks.core.dtypes import alignment_of, is_array, is_bfloat16, is_struct, kind_of
from warptune.tasks.core.errors import SpecError

_C_TYPES = {
    "b1": "_Bool",
    "i1": "signed char",
    "u1": "unsigned char",
    "i2": "short",
    "u2": "unsigned short",
    "i4": "int",
    "u4": "unsigned",
    "i8": "long long",
    "u8": "unsigned long long",
    "f2": "_Float16",
    "f4": "float",
    "f8": "double",
    "c8": "float _Complex",
    "c16": "double _Complex",
}
# In order of precedence: `long long int` is long.
_DTYPES = {
    **dict.fromkeys(("long", "int64_t", "uint64_t", "size_t", "ssize_t", "ptrdiff_t"), "int64"),
    **dict.fromkeys(("short", "int16_t", "uint16_t"), "int16"),
    **dict.fromkeys(("char", "int8_t", "uint8_t", "bool", "_Bool"), "int8"),
    **dict.fromkeys(("int", "unsigned", "signed", "int32_t", "uint32_t"), "int32"),
    **dict.fromkeys(("half", "__half", "_Float16"), "float16"),
    **dict.fromkeys(("__nv_bfloat16", "nv_bfloat16", "__bf16"), "bfloat16"),
    "float": "float32",
    "double": "float64",
}
_QUALIFIERS = {"const", "volatile", "register", "restrict", "__restrict", "__restrict__", "__grid_constant__"}
_QUALIFIERS |= {"global", "__global", "constant", "__constant"}  # OpenCL's
_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'\\?"\'|\[\[[^\[\]]*\]\]', re.S)
_DEFINED = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.M)


def c_type_of(argument: Any) -> str:
    return "void*" if argument is None or isinstance(argument, np.ndarray) else _c_type(argument.dtype)


def members_of(dtype: np.dtype[Any]) -> Iterator[tuple[np.dtype[Any], int]]:
    """The type and count of each member of a C struct with this layout. Only padding that C would not add is one."""
    end, alignment, byte = 0, 1, np.dtype(np.uint8)
    for one, offset, *_ in sorted((dtype.fields or {}).values(), key=lambda field: field[1]):
        if offset - end >= alignment_of(one):
            yield byte, offset - end
        yield one.base, math.prod(one.shape)
        end, alignment = offset + one.itemsize, max(alignment, alignment_of(one))
    if dtype.itemsize - end >= alignment:
        yield byte, dtype.itemsize - end


def _c_type(dtype: np.dtype[Any]) -> str:
    if dtype.type is np.void:
        members = (f"{_c_type(one)} m{n}[{count}];" for n, (one, count) in enumerate(members_of(dtype)))
        return f"struct {{ {' '.join(members)} }}"
    # A __bf16, which fewer compilers have, is passed as a _Float16 is.
    return _C_TYPES.get("f2" if is_bfloat16(dtype) else dtype.str[1:], "char" if dtype.itemsize == 1 else "long double")


def require_fit(where: str, source: str, entry: str, arguments: Mapping[str, Any]) -> None:
    """Raises a SpecError, which starts with `where`, unless some definition of `entry` takes `arguments`."""
    code = _NOT_CODE.sub(" ", source)
    name = entry.partition("<")[0].rpartition("::")[2].strip()
    if not re.search(rf"\b{re.escape(name)}\b", code) and "##" not in code:
        raise SpecError(f"{where} has no function {entry!r}. Set entry= to the kernel's name.")
    misfits = [_misfit(parameters, arguments) for parameters in _parameter_lists(code, name)]
    if misfits and all(misfits):
        raise SpecError(f"{where}: the arguments do not fit {entry}. {misfits[0]}")


def _parameter_lists(code: str, name: str) -> Iterator[list[str] | None]:
    """Each definition's parameters; None for one that the preprocessor or a template has a hand in."""
    macros = {macro for macro, text in _DEFINED.findall(code) if macro in _DTYPES or re.search(r"[,\\]", text)}
    for match in re.finditer(rf"\b{re.escape(name)}\s*\(((?:[^();{{}}]|\([^();{{}}]*\))*)\)\s*\{{", code):
        parameters = (
            [" ".join(part.split()) for part in match[1].split(",")] if match[1].strip() not in ("", "void") else []
        )
        has_macro = any(re.fullmatch(r"\w+", part) or re.search(r"\w \w+ [A-Z_]{2,}$", part) for part in parameters)
        has_macro = has_macro or not macros.isdisjoint(re.findall(r"\w+", match[1]))
        yield None if has_macro or re.search(r"[#(<]|\.\.\.", match[1]) else parameters


def _misfit(parameters: list[str] | None, arguments: Mapping[str, Any]) -> str:
    if parameters is None:
        return ""
    if len(parameters) != len(arguments):
        return (
            f"It takes {len(parameters)} ({', '.join(parameters)}), but arguments() gives {len(arguments)} "
            f"({', '.join(arguments)}). Return one value for each, in call order."
        )
    for parameter, (name, value) in zip(parameters, arguments.items(), strict=True):
        is_pointer, wanted = bool(re.search(r"[*\[&]", parameter)), _dtype_of(parameter)
        if is_pointer != (value is None or is_array(value)) and (is_pointer or wanted):
            given = "None" if value is None else "an array" if is_array(value) else "a scalar"
            given, fix = (
                "a struct by value" if is_struct(value) else given,
                "an array" if is_pointer else "a NumPy scalar",
            )
            return f"Its parameter `{parameter}` is given {name!r}, {given}. Give {fix}, or correct the order."
        if value is None:
            continue
        opaque = is_pointer and wanted and _may_reinterpret(parameter, wanted, value.dtype)
        if wanted and not opaque and wanted != _family(value.dtype, is_pointer):
            fix = f"{'ml_dtypes' if wanted == 'bfloat16' else 'np'}.{wanted}"
            return f"Its parameter `{parameter}` is given {name!r}, which is {value.dtype}. Make it {fix}."
    return ""


def _may_reinterpret(parameter: str, wanted: str, given: np.dtype[Any]) -> bool:
    """Whether kernels commonly read such an array through such a pointer: as bytes, packed words, bits or records."""
    kind = kind_of(given)
    if "float" in wanted:
        return kind == "V" or (wanted.endswith("16") and given.itemsize == 2 and kind != "f")
    size = np.dtype(wanted).itemsize
    as_bits = size == given.itemsize and bool(re.search(r"\b(unsigned|uint\d+_t)\b", parameter))
    return kind == "V" or as_bits or min(size, given.itemsize) <= 2


def _dtype_of(parameter: str) -> str | None:
    words = [word for word in re.findall(r"\w+", parameter.partition("[")[0]) if word not in _QUALIFIERS]
    if words and words[-1] not in ("char", "short", "int", "long", "float", "double"):
        words.pop()  # its name
    if not words or not all(word in _DTYPES for word in words) or {"long", "double"} <= set(words):
        return None
    return next(dtype for word, dtype in _DTYPES.items() if word in words)


def _family(dtype: np.dtype[Any], is_pointer: bool) -> str:
    """A type's class for matching arguments: signs do not count, and complex arrays are also real ones."""
    if dtype.kind == "c" and is_pointer:
        return f"float{4 * dtype.itemsize}"
    return f"int{8 * dtype.itemsize}" if dtype.kind in "biu" else dtype.name
