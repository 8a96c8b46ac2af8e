"""Reads the logs of rocBLAS, hipBLASLt and PyTorch's TunableOp. All describe column-major products, as `gemm` does."""

import re
from collections.abc import Iterator

from warptune.storage.shapes.logs import DASH, GEMM, Call, Flags, SkippedLine, flags_of, has_line, read_log, whole
from warptune.storage.shapes.source import Shape, ShapeFile

_PROGRAM = re.compile(r"(rocblas|hipblaslt)-bench(?:\.exe)?[\"']?(?=\s)", re.IGNORECASE)
_COMMAND = re.compile(
    rf"-bench(?:\.exe)?[\"']?[\s\\]+{DASH}.{{0,300}}?{DASH}\w+[\s=]+[0-9$]", re.IGNORECASE | re.DOTALL
)
_FUNCTION = re.compile(r"gemm(_batched|_strided_batched)?(_ex3?)?|(matmul)")
_SHORT = {"sizem": "m", "sizen": "n", "sizek": "k", "precision": "r", "function": "f", "batch": "batch_count"}
_SHORT |= {"transposeA": "transA", "transposeB": "transB"}
_DEFAULT_SIZE = 128
_TYPES = {
    **dict.fromkeys(("h", "f16_r"), "float16"),
    **dict.fromkeys(("s", "f32_r"), "float32"),
    **dict.fromkeys(("d", "f64_r"), "float64"),
    **dict.fromkeys(("c", "f32_c"), "complex64"),
    **dict.fromkeys(("z", "f64_c"), "complex128"),
    "bf16_r": "bfloat16",
    "xf32_r": "tfloat32",
    "i8_r": "int8",
    "i32_r": "int32",
    "f8_r": "float8_e4m3fn",
    "bf8_r": "float8_e5m2",
    "f8_fnuz_r": "float8_e4m3fnuz",
    "bf8_fnuz_r": "float8_e5m2fnuz",
    "f6_r": "float6_e2m3fn",
    "bf6_r": "float6_e3m2fn",
    "f4_r": "float4_e2m1fn",
}
_MIXED_TYPES = "the matrices' types differ, and dtype is that of A"

_TUNABLEOP_TYPES = {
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
_A_TYPE = re.compile(f"({'|'.join(map(re.escape, _TUNABLEOP_TYPES))})(?:_(.+))?")


def is_bench_log(text: str) -> bool:
    return bool(_PROGRAM.search(text)) and has_line(_COMMAND, text)


def read_bench_log(source: ShapeFile) -> Iterator[Shape]:
    return read_log(source, "a rocBLAS or hipBLASLt log of matrix products", GEMM, _line)


def _line(text: str) -> list[Call]:
    _, *parts = _PROGRAM.split(text)
    if not parts:
        raise SkippedLine("not a rocblas-bench or hipblaslt-bench command")
    if len(parts) > 2:
        raise SkippedLine("several commands, which may have run into each other")
    pairs = [(_SHORT.get(name, name), value) for name, value in flags_of(parts[1])]
    flags, is_lt = dict(pairs), parts[0].lower() == "hipblaslt"
    function = _FUNCTION.fullmatch(flags.get("f") or ("matmul" if is_lt else ""))
    if not function:
        raise SkippedLine("another function than gemm")
    if not flags.keys() & {"m", "n", "k"}:
        raise SkippedLine("no sizes")
    batched = bool(function[1] or function[3])
    members = _members(pairs) if "grouped_gemm" in flags else [flags]
    return [_call(member, "f16_r" if is_lt else "f32_r", batched=batched) for member in members]


def _members(pairs: list[tuple[str, str | None]]) -> list[Flags]:
    """Splits a grouped product, which repeats its flags for each member. A flag given once holds for all."""
    lists: dict[str, list[str | None]] = {}
    for name, value in pairs:
        lists.setdefault(name, []).append(value)
    count = max(len(lists.get(name, ())) for name in "mnk")
    if any(len(lists[name]) not in (1, count) for name in ("m", "n", "k", "batch_count") if name in lists):
        raise SkippedLine("a group whose members do not all have sizes")
    return [{name: values[min(index, len(values) - 1)] for name, values in lists.items()} for index in range(count)]


def _call(flags: Flags, default_type: str, *, batched: bool) -> Call:
    types = [flags.get(f"{matrix}_type", flags.get("r", default_type)) for matrix in "abcd"]
    dtype, *others = (_TYPES.get((name or "").lower()) for name in types)
    if dtype is None:
        raise SkippedLine(f"unknown type {(types[0] or '')[:20]!r}")
    remarks = [_MIXED_TYPES] if any(other != dtype for other in others) else []
    if dtype == "float32" and (flags.get("compute_type") in ("x", "xf32_r") or flags.get("math_mode") == "1"):
        dtype = "tfloat32"
    if dtype in ("float8_e4m3fn", "float8_e5m2"):
        fnuz = f"{dtype.removesuffix('fn')}fnuz"
        remarks.append(f"taken as {dtype}; MI300 logs its own type under that name, so there add --set dtype={fnuz}")
    values = {
        **{name: whole(flags, name, _DEFAULT_SIZE) for name in "mnk"},
        "a_t": _is_transposed(flags.get("transA", "N")),
        "b_t": _is_transposed(flags.get("transB", "N")),
        "batch": whole(flags, "batch_count", 1) if batched else 1,
    }
    if missing := [f"-{name}" for name in "mnk" if name not in flags]:
        remarks.append(f"no {' or '.join(missing)}, which the bench takes as {_DEFAULT_SIZE}")
    return Call({**values, "dtype": dtype}, remarks)


def _is_transposed(letter: str | None) -> bool:
    if letter is None or letter.upper() not in ("N", "T", "C"):
        raise SkippedLine("a transpose that is not N, T or C")
    return letter.upper() != "N"


def is_tunableop(text: str) -> bool:
    return has_line(_SIGN, text)


def read_tunableop(source: ShapeFile) -> Iterator[Shape]:
    """Reads the problems in TunableOp's files of results and of untuned calls."""
    return read_log(source, "a TunableOp file of matrix products", GEMM, _tunableop_line)


def _tunableop_line(text: str) -> list[Call]:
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
    return [Call({**values, "dtype": _TUNABLEOP_TYPES[first[1]]}, [_MIXED_TYPES] if mixed else [])]
