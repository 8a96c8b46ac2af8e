"""MIOpen's two spellings of a convolution, and its names for devices.

A key describes a pass: backwards, its "in" tensor is the convolution's output. A geometry describes the forward
problem, in the field names of the `conv` built-in. Functions raise ValueError, with the reason, for an irregular key.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import Scalar

Geometry = dict[str, Scalar]

_DIRECTIONS = {"F": "forward", "B": "backward_data", "W": "backward_weights"}
_TYPES = {
    "FP32": "float32",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP64": "float64",
    "FP8": "float8_e4m3fnuz",
    "BF8": "float8_e5m2fnuz",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
}
_LETTERS = {name: letter for letter, name in _DIRECTIONS.items()}
_TYPE_NAMES = {name: theirs for theirs, name in _TYPES.items()}

_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_X_KEY = re.compile(rf"((?:{_NUMBER}x){{21}})([A-Z][A-Za-wyz]*)x([A-Z][A-Z0-9]*)x([FBW])((?:x[A-Z0-9]+)*)")
_DASHED_KEY = re.compile(
    rf"((?:{_NUMBER}(?:x{_NUMBER})*-)+)([A-Z][A-Za-wyz]*(?:(?:-[A-Z][A-Za-wyz]*){{2}})?)-([A-Z][A-Z0-9]*)-([FBW])"
    r"(?:_g([2-9]|[1-9][0-9]{1,17}))?((?:_c[iwo][A-Z0-9]+)*)"
)
_DEVICE = re.compile(
    r"(?<![a-z])(gfx(?:1[0-9a-f]{3}|[6-9][0-9a-f]{2})(?:_nosramecc)?(?:_xnack)?)(?:_([0-9]{1,2})|([0-9a-f]{2,3}))(?![0-9a-z])"
)

_NO_DIGITS = str.maketrans("", "", "0123456789")
_X_NUMBERS = (
    *("dims", "c", "h", "w", "d", "filter_h", "filter_w", "filter_d", "k", "n", "pad_h", "pad_w", "pad_d"),
    *("stride_h", "stride_w", "stride_d", "dilation_h", "dilation_w", "dilation_d", "bias", "groups"),
)
_FLAT = {"d": 1, "filter_d": 1, "pad_d": 0, "stride_d": 1, "dilation_d": 1}  # the depth of a 2-D problem
_UNUSED = {"stride_d": 0, "dilation_d": 0}  # how a 2-D perf-db key spells those two
_SWAPPED = {"c": "k", "d": "out_d", "h": "out_h", "w": "out_w"}
_SWAPPED |= {after: before for before, after in _SWAPPED.items()}

FIELDS = {
    **dict.fromkeys(("n", "c", "h", "w", "k", "filter_h", "filter_w", "out_h", "out_w"), Field(int)),
    **dict.fromkeys(("pad_h", "pad_w"), Field(int, 0)),
    **dict.fromkeys(("stride_h", "stride_w", "dilation_h", "dilation_w", "groups"), Field(int, 1)),
    "direction": Field(str, "forward"),
    "layout": Field(str, "NCHW"),
    "dtype": Field(str, "float32"),
    "dims": Field(int, 2),
    **{name: Field(int, value) for name, value in (_FLAT | {"out_d": 1, "bias": 0}).items()},
    "suffix": Field(str, ""),  # what else the key says: cast types, or TF32
}


def parse_key(key: str) -> Geometry:
    """Parses a key of either form. An `x` key lacks the size of its "out" tensor, and so does its geometry."""
    return parse_dashed_key(key) if "-" in key.partition("x")[0] else _parse_x_key(key)


def parse_dashed_key(key: str) -> Geometry:
    match = _DASHED_KEY.fullmatch(key)
    if not match:
        raise ValueError("a key with a negative size" if "--" in key else "not the key of a convolution")
    if not (form := _dashed_forms().get(match[1].translate(_NO_DIGITS))):
        raise ValueError("a key whose sizes are neither 2-D nor 3-D")
    dims, names = form
    values: Geometry = {**_FLAT, "out_d": 1, "dims": dims, "groups": int(match[5] or 1)}
    values.update(zip(names, map(int, match[1].replace("x", "-").split("-")[:-1]), strict=True))
    first, *others = match[2].split("-")
    # MIOpen spells out three equal layouts unless they are its default ones.
    layout = first if others == [first, first] and first not in ("NCHW", "NCDHW") else match[2]
    if not others and first not in ("NCHW", "NCDHW"):
        layout = f"{first}-"  # as early versions wrote it; a different key to MIOpen
    return _forward(values, layout, match[3], match[4], match[6])


def dashed_key(geometry: Mapping[str, Scalar]) -> str:
    values, layout = _as_pass(geometry), str(geometry["layout"])
    sizes = ("x".join(str(values[name]) for name in group) for group in _dashed_names(values["dims"]))
    layouts = [layout.removesuffix("-")] if "-" in layout or layout in ("NCHW", "NCDHW") else [layout] * 3
    groups = f"_g{values['groups']}" if values["groups"] != 1 else ""
    return "-".join([*sizes, *layouts, *_type_and_direction(values)]) + f"{groups}{values['suffix']}"


def x_key(geometry: Mapping[str, Scalar]) -> str:
    """Writes a perf-db key. It has no place for cast types, nor for layouts other than that of the "in" tensor."""
    values = _as_pass(geometry)
    values |= _UNUSED if values["dims"] == 2 else {}
    numbers = (str(values[name]) for name in _X_NUMBERS)
    suffix = values["suffix"] if values["suffix"].startswith("x") else ""
    return "x".join([*numbers, values["layout"].partition("-")[0], *_type_and_direction(values)]) + str(suffix)


def device_of(file_name: str, *, by_backend: bool) -> str | None:
    """The device that a file's name gives: `gfx90a68` is a gfx90a with 0x68 CUs, and `gfx906_60` one with 60."""
    match = _DEVICE.search(file_name.lower())
    if not match:
        return None
    backend = ".OpenCL" if by_backend and ".opencl." in file_name.lower() else ""
    return f"{match[0]}{backend} ({match[1]}, {int(match[2]) if match[2] else int(match[3], 16)} CUs)"


def _parse_x_key(key: str) -> Geometry:
    match = _X_KEY.fullmatch(key)
    if not match:
        raise ValueError("a key with a negative size" if "x-" in key else "not the key of a convolution")
    values: Geometry = dict(zip(_X_NUMBERS, map(int, match[1].split("x")[:-1]), strict=True))
    if values["dims"] == 2:
        if not _UNUSED.items() <= values.items():
            raise ValueError("a 2-D key with a stride or dilation in depth")
        values |= dict.fromkeys(_UNUSED, 1)
    return _forward(values, match[2], match[3], match[4], match[5])


@cache
def _dashed_names(dims: int) -> list[list[str]]:
    axes = "dhw"[-dims:]
    filters, *rest = ([f"{name}_{axis}" for axis in axes] for name in ("filter", "pad", "stride", "dilation"))
    return [["c"], *([axis] for axis in axes), filters, ["k"], *([f"out_{a}"] for a in axes), ["n"], *rest, ["bias"]]


@cache
def _dashed_forms() -> dict[str, tuple[int, list[str]]]:
    """The dimensions and the numbers' names, by what stands between the numbers."""
    return {
        "".join("x" * (len(group) - 1) + "-" for group in groups): (dims, [name for group in groups for name in group])
        for dims, groups in ((dims, _dashed_names(dims)) for dims in (2, 3))
    }


def _forward(values: Geometry, layout: str, dtype: str, direction: str, suffix: str) -> Geometry:
    values |= {"layout": layout, "dtype": _TYPES.get(dtype, dtype), "direction": _DIRECTIONS[direction]}
    return _as_pass(values | {"suffix": suffix})


def _as_pass(values: Mapping[str, Scalar]) -> dict[str, Any]:
    """Swaps the tensors of a backward pass, which also undoes that."""
    if values["direction"] == "forward":
        return dict(values)
    return {_SWAPPED.get(name, name): value for name, value in values.items()}


def _type_and_direction(values: Mapping[str, Any]) -> tuple[str, str]:
    return _TYPE_NAMES.get(values["dtype"], values["dtype"]), _LETTERS[values["direction"]]
