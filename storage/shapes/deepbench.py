"""Reads DeepBench's lists as they stand in its C++ headers. As tables, they need no reader of their own."""

import re
from collections.abc import Iterator

from warptune.storage.shapes.logs import CONV, GEMM, Call, SkippedLine, has_line, read_log
from warptune.storage.shapes.source import Shape, ShapeFile

_TUPLE = re.compile(r"make_tuple\s*\(([^()\n]{0,400})\)")
_VALUE = re.compile(r"[0-9]{1,18}|true|false")
_GEMM_ORDER = ("m", "n", "k", "a_t", "b_t")
_CONV_ORDER = ("w", "h", "c", "n", "k", "filter_w", "filter_h", "pad_w", "pad_h", "stride_w", "stride_h")


def is_deepbench_header(text: str) -> bool:
    return has_line(_TUPLE, text)


def read_deepbench_header(source: ShapeFile) -> Iterator[Shape]:
    lengths = [values.count(",") + 1 for values in _TUPLE.findall(source.text)]
    is_conv = lengths.count(len(_CONV_ORDER)) > lengths.count(len(_GEMM_ORDER))
    schema, order = (CONV, _CONV_ORDER) if is_conv else (GEMM, _GEMM_ORDER)
    return read_log(source, f"a DeepBench list for {schema.name}", schema, lambda text: _line(text, order))


def _line(text: str, order: tuple[str, ...]) -> list[Call]:
    tuples = [[value.strip() for value in values.split(",")] for values in _TUPLE.findall(text.partition("//")[0])]
    if not tuples:
        raise SkippedLine("no make_tuple(...)")
    if any(len(values) != len(order) or not all(map(_VALUE.fullmatch, values)) for values in tuples):
        raise SkippedLine(f"not the values {', '.join(order)}")
    return [Call(dict(zip(order, map(_typed, values), strict=True))) for values in tuples]


def _typed(text: str) -> int | bool:
    return int(text) if text.isdigit() else text == "true"
