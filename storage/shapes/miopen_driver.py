"""Reads MIOpenDriver's command lines, as MIOpen logs them and as MITuna lists them."""

import re
from collections.abc import Iterator, Mapping

from warptune.storage.shapes.logs import CONV, DASH, Call, Flags, SkippedLine, flags_of, has_line, read_log, whole
from warptune.storage.shapes.source import Shape, ShapeFile

_PROGRAM = re.compile(r"MIOpenDriver(?:\.exe)?[\"']?(?=\s)", re.IGNORECASE)
_SIZE_FLAG = rf"{DASH}+(?:[nHW]|batchsize|in_[hw])\s+[0-9$]"
_BARE = rf"(?:conv[a-z0-9]{{0,6}}[^\S\n]+)?(?:{DASH}++\S++[^\S\n]++\S++[^\S\n]++){{0,60}}?{_SIZE_FLAG}"
_COMMAND = re.compile(rf"MIOpenDriver\S{{0,5}}[\s\\]+\w+[\s\\]+{DASH}|^[^\S\n]*+(?:[0-9]++ )?{_BARE}", re.MULTILINE)
_VERB = re.compile(rf"\s*(?:([A-Za-z]\w*)\s+)?({DASH}.*)")
_TYPES = {
    "conv": "float32",
    "convfp16": "float16",
    "convbfp16": "bfloat16",
    "convint8": "int8",
    "convfp8": "float8_e4m3fnuz",
    "convbfp8": "float8_e5m2fnuz",
}
_NUMBERS = {  # by our name: the driver's long flag, short flag and default
    "n": ("batchsize", "n", 100),
    "c": ("in_channels", "c", 3),
    "h": ("in_h", "H", 32),
    "w": ("in_w", "W", 32),
    "k": ("out_channels", "k", 32),
    "filter_h": ("fil_h", "y", 3),
    "filter_w": ("fil_w", "x", 3),
    "pad_h": ("pad_h", "p", 0),
    "pad_w": ("pad_w", "q", 0),
    "stride_h": ("conv_stride_h", "u", 1),
    "stride_w": ("conv_stride_w", "v", 1),
    "dilation_h": ("dilation_h", "l", 1),
    "dilation_w": ("dilation_w", "j", 1),
    "groups": ("group_count", "g", 1),
}
_LONG = (
    {short: long for long, short, _ in _NUMBERS.values()}
    | {"F": "forw", "m": "mode", "z": "pad_mode", "_": "spatial_dim", "Z": "tensor_vect"}
    | {"I": "in_layout", "f": "fil_layout", "O": "out_layout", "Y": "trans_output_pad_h", "X": "trans_output_pad_w"}
    | {"U": "in_cast_type", "R": "wei_cast_type", "T": "out_cast_type", "M": "math_type"}
)
_HARMLESS = {  # to a 2-D geometry
    *"!@$#^%LbtiVwsSPrGoCdeaD",
    *("in_d", "fil_d", "pad_d", "conv_stride_d", "dilation_d", "trans_output_pad_d", "vector_length", "bias", "time"),
    *("iter", "verify", "wall", "search", "solution", "printconv", "pad_val", "gpualloc", "dump_output"),
    *("verification_cache", "in_data", "weights", "in_bias", "dout_data"),
}
_ALLOWS_TF32 = "0"  # miopenMathDefault
_KNOWN = {*_LONG.values(), *_HARMLESS}
_DIRECTIONS = {1: "forward", 2: "backward_data", 4: "backward_weights"}  # by bit of --forw
_TRANSPOSED_DIRECTIONS = {1: "backward_data", 2: "forward", 4: "backward_weights"}


def is_driver_log(text: str) -> bool:
    return has_line(_COMMAND, text)


def read_driver_log(source: ShapeFile) -> Iterator[Shape]:
    return read_log(source, "a list of MIOpenDriver commands", CONV, _line)


def _line(text: str) -> list[Call]:
    dtype, flags = _command(text)
    sizes = {name: whole(flags, long, default) for name, (long, _, default) in _NUMBERS.items()}
    sizes["groups"] = sizes["groups"] or 1  # as in the driver
    _require_plain(flags, sizes)
    mode, passes = flags.get("mode", "conv"), whole(flags, "forw", 0)
    if mode not in ("conv", "trans") or passes > 7:
        raise SkippedLine("an unknown --mode or --forw")
    sizes = _untransposed(flags, sizes) if mode == "trans" else _padded(flags, sizes)
    if sizes["c"] % sizes["groups"] or sizes["k"] % sizes["groups"]:
        raise SkippedLine("the groups do not divide the channels")
    if any(sizes[axis] + 2 * sizes[f"pad_{axis}"] < _reach(sizes, axis) for axis in "hw"):
        raise SkippedLine("the filter is larger than the padded image")
    remarks = [f"ignored the unknown flag {name[:40]!r}" for name in flags if name not in _KNOWN]
    if dtype == "float32" and flags.get("math_type") == _ALLOWS_TF32:
        remarks.append("-M 0 allows TF32, which conv lacks, so listed as float32")
    if not passes:
        remarks.append("no single direction (-F), so all three, as in the driver")
    if mode == "trans":
        remarks.append("transposed, so listed as the ordinary convolution that does the same work")
        if any(sizes[f"stride_{axis}"] > 1 and f"trans_output_pad_{axis}" not in flags for axis in "hw"):
            remarks.append("MIOpen logs no output padding, so the image may be too small; -Y and -X give it")
    directions = _TRANSPOSED_DIRECTIONS if mode == "trans" else _DIRECTIONS
    return [
        Call({**sizes, "direction": direction, "layout": _layout(flags), "dtype": dtype}, remarks)
        for bit, direction in directions.items()
        if bit & (passes or 7)
    ]


def _command(text: str) -> tuple[str, Flags]:
    """Parses a command into its dtype and flags. Some lists start at the verb, and some at the flags."""
    parts = _PROGRAM.split(text)
    if len(parts) > 2:
        raise SkippedLine("several commands, which may have run into each other")
    command = _VERB.fullmatch(parts[-1])
    if not command or not (len(parts) == 2 or re.search(_SIZE_FLAG, text)):
        raise SkippedLine("not a MIOpenDriver command")
    verb = command[1] or "conv"
    if verb not in _TYPES:
        raise SkippedLine(f"{verb[:20]}, not a convolution")
    flags = {_LONG.get(name, name): value for name, value in flags_of(command[2])}
    if None in flags.values():
        raise SkippedLine("a flag with no value")
    return _TYPES[verb], flags


def _require_plain(flags: Flags, sizes: Mapping[str, int]) -> None:
    if whole(flags, "spatial_dim", 2) != 2:
        raise SkippedLine("not 2-D")
    if whole(flags, "tensor_vect", 0) and "c" not in _layout(flags):
        raise SkippedLine("vectorised tensors without their layout")
    if any(flags.get(f"{tensor}_cast_type", "-1") != "-1" for tensor in ("in", "wei", "out")):
        raise SkippedLine("cast types")
    if not all(size for name, size in sizes.items() if not name.startswith("pad")):
        raise SkippedLine("a size of zero")


def _layout(flags: Flags) -> str:
    layouts = [flags.get(f"{tensor}_layout") or "NCHW" for tensor in ("in", "fil", "out")]
    return layouts[0] if len(set(layouts)) == 1 else "-".join(layouts)


def _reach(sizes: Mapping[str, int], axis: str) -> int:
    return sizes[f"dilation_{axis}"] * (sizes[f"filter_{axis}"] - 1) + 1


def _padded(flags: Flags, sizes: dict[str, int]) -> dict[str, int]:
    mode = flags.get("pad_mode", "default")
    if mode not in ("default", "same", "valid"):
        raise SkippedLine("an unknown --pad_mode")
    if mode == "default" or not any(sizes[f"{name}_h"] == sizes[f"{name}_w"] == 1 for name in ("dilation", "filter")):
        return sizes
    pads = {}
    for axis in "hw":
        last_step = sizes[axis] % sizes[f"stride_{axis}"] or sizes[f"stride_{axis}"]
        pads[f"pad_{axis}"] = max(sizes[f"filter_{axis}"] - last_step, 0) // 2 if mode == "same" else 0
    return sizes | pads


def _untransposed(flags: Flags, sizes: dict[str, int]) -> dict[str, int]:
    """The convolution whose input is the transposed one's output."""
    if sizes["groups"] > 1:
        raise SkippedLine("transposed with groups, where MIOpen's logger and driver disagree on -k")
    ordinary = sizes | {"c": sizes["k"], "k": sizes["c"]}
    for axis in "hw":
        stride, extra = sizes[f"stride_{axis}"], whole(flags, f"trans_output_pad_{axis}", 0)
        if extra >= stride:
            raise SkippedLine("an output padding as large as the stride")
        ordinary[axis] = (sizes[axis] - 1) * stride - 2 * sizes[f"pad_{axis}"] + _reach(sizes, axis) + extra
    return ordinary
