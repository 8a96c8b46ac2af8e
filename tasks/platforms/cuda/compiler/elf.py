"""Reads a cubin, which is a 64-bit ELF file: its variables, and what each of its kernels needs."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from warptune.tasks.builder.compile import KernelUsage

_SECTION = struct.Struct("<II16xQQI20x")  # name, type, offset, size, link
_SYMBOL = struct.Struct("<IB11xQ")  # name, info, size
_ATTRIBUTE = struct.Struct("<BBH")  # format, kind, and its value or the length of what follows
_EXECUTABLE, _SYMBOL_TABLE, _FUNCTION = 2, 2, 2
_HAS_LENGTH = 4
_MAX_THREADS, _FRAME_SIZE, _REGISTERS = 0x05, 0x11, 0x2F  # EIATTR_*, as `cuobjdump -elf` prints them
_RESERVED_SHARED_BYTES, _RESERVED_FROM = 1024, 90  # the system's, which ptxas adds to a kernel's own from sm_90 on


class _Section(NamedTuple):
    name: str
    kind: int
    offset: int
    size: int
    link: int


class _Symbol(NamedTuple):
    name: str
    is_function: bool
    size: int


def variable_sizes(cubin: bytes) -> dict[str, int]:
    return {one.name: one.size for one in _symbols(cubin, _sections(cubin)) if one.size and not one.is_function}


def section(binary: bytes, name: str) -> bytes:
    return b"".join(binary[one.offset : one.offset + one.size] for one in _sections(binary) if one.name == name)


def kernels(cubin: bytes, capability: int) -> dict[str, KernelUsage]:
    """The functions for which the cubin gives a number of registers, by symbol."""
    listed = _sections(cubin)
    sections, symbols = {section.name: section for section in listed}, _symbols(cubin, listed)
    stated: dict[int, dict[str, int]] = {_REGISTERS: {}, _FRAME_SIZE: {}}
    for kind, words in _attributes(cubin, sections.get(".nv.info")):
        if kind in stated:
            stated[kind][symbols[words[0]].name] = words[1]
    is_linked = cubin[0x10] == _EXECUTABLE
    reserved = _RESERVED_SHARED_BYTES if is_linked and capability >= _RESERVED_FROM else 0
    found = {}
    for name, registers in stated[_REGISTERS].items():
        shared = sections.get(f".nv.shared.{name}")
        bounds = dict(_attributes(cubin, sections.get(f".nv.info.{name}"))).get(_MAX_THREADS)
        found[name] = KernelUsage(
            registers=registers,
            spill_bytes=stated[_FRAME_SIZE].get(name, 0),
            shared_bytes=max(0, shared.size - reserved) if shared else 0,
            max_threads=math.prod(bounds) if bounds else None,
        )
    return found


def _sections(cubin: bytes) -> list[_Section]:
    (start,), (count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3C)
    headers = list(_SECTION.iter_unpack(cubin[start : start + count * _SECTION.size]))
    return [_Section(_text(cubin, headers[names][2] + name), *rest) for name, *rest in headers]


def _symbols(cubin: bytes, sections: list[_Section]) -> list[_Symbol]:
    return [
        _Symbol(_text(cubin, sections[table.link].offset + name), info & 0xF == _FUNCTION, size)
        for table in sections
        if table.kind == _SYMBOL_TABLE
        for name, info, size in _SYMBOL.iter_unpack(cubin[table.offset : table.offset + table.size])
    ]


def _attributes(cubin: bytes, section: _Section | None) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The kind and the 32-bit words of each attribute of a section that has a length."""
    at, end = (section.offset, section.offset + section.size) if section else (0, 0)
    while at < end:
        form, kind, length = _ATTRIBUTE.unpack_from(cubin, at)
        at += _ATTRIBUTE.size
        if form == _HAS_LENGTH:
            yield kind, struct.unpack_from(f"<{length // 4}I", cubin, at)
            at += length


def _text(cubin: bytes, at: int) -> str:
    return cubin[at : cubin.index(0, at)].decode()
