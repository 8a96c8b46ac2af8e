"""Reads the symbols of a cubin, which is a 64-bit ELF file."""

import struct

_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link
_SYMBOL = struct.Struct("<IB11xQ")  # name, info, size
_SYMBOL_TABLE, _FUNCTION = 2, 2


def variable_sizes(cubin: bytes) -> dict[str, int]:
    (start,), (count,) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<H", cubin, 0x3C)
    sections = list(_SECTION.iter_unpack(cubin[start : start + count * _SECTION.size]))
    sizes = {}
    for kind, offset, length, link in sections:
        for name, info, size in _SYMBOL.iter_unpack(cubin[offset : offset + length]) if kind == _SYMBOL_TABLE else ():
            if size and info & 0xF != _FUNCTION:
                at = sections[link][1] + name
                sizes[cubin[at : cubin.index(0, at)].decode()] = size
    return sizes
