"""Reads the problems in PyTorch TunableOp's files of results and of untuned calls. Their sizes are column-major."""

import re
from collections.abc import Iterator

from warptune.storage.shapes.blas import MIXED_TYPES
from warptune.storage.shapes.logs import GEMM, Call, SkippedLine, has_line, read_log
from warptune.storage.shapes.shape import Shape
from warptune.storage.shapes.source import ShapeFile

_TYPES = {
    "float": "float32",
    "double": "float64",
    "tf32": "tfloat32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
    **{f"Float8_{bits}": f"float8_{bits}" for bits in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}
_SIGN = re.compile(r"TunableOp_\S{1,80}_[NT]{2}\b|Validator\W{1,5}PT_VERSION")
_GAP = r"[\s\"',;|]"  # a spreadsheet may have saved it with other delimiters, or quotes
_ROW = re.compile(
    rf"\b(?:Scaled)?Gemm(?:AndBias|StridedBatched)?TunableOp_([\w:<>]{{1,80}})_([NT]{{2}}){_GAP}+"
    r"([nt]{2})_([0-9]{1,18})_([0-9]{1,18})_([0-9]{1,18})(?:_B_([0-9]{1,18}))?"
    rf"(?:_ld(?:_[0-9]+){{3}}(?:_\w+)?)?(?:{_GAP}|$)"
)
_A_TYPE = re.compile(f"({'|'.join(map(re.escape, _TYPES))})(?:_(.+))?")


def is_tunableop(text: str) -> bool:
    return has_line(_SIGN, text)


def read_tunableop(source: ShapeFile) -> Iterator[Shape]:
    return read_log(source, "a TunableOp file of matrix products", GEMM, _line)


def _line(text: str) -> list[Call]:
    row = _ROW.search(text)
    if not row:
        raise SkippedLine("a validator" if "Validator" in text else "not the signatures of a matrix product")
    if text.count("TunableOp_") > 1:
        raise SkippedLine("several rows that have run into each other")
    types, transposes, again, m, n, k, batch = row.groups()
    if transposes.lower() != again or ("StridedBatched" in row[0]) != (batch is not None):
        raise SkippedLine("signatures that contradict each other")
    first = _A_TYPE.fullmatch(types)
    if not first:
        raise SkippedLine(f"unknown type {types!r}")
    sizes = {"m": int(m), "n": int(n), "k": int(k), "batch": int(batch or 1)}
    values = {**sizes, "a_t": again[0] == "t", "b_t": again[1] == "t"}
    mixed = first[2] not in (None, f"{first[1]}_{first[1]}")
    return [Call({**values, "dtype": _TYPES[first[1]]}, [MIXED_TYPES] if mixed else [])]
