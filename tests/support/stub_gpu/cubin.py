"""What a driver reads from a cubin. Apart from the product's own reader, so that each checks the other."""

import ctypes
import struct
from dataclasses import dataclass

_PARAMETER, _LARGE_PARAMETER, _MOST_THREADS, _EXACT_THREADS, _REGISTERS = 0x17, 0x45, 0x05, 0x10, 0x2F
_ENTRY, _OBJECTS, _NO_BITS = 0x10, (1, 13), 8


@dataclass
class Kernel:
    parameter_sizes: list
    most_threads: int
    registers: int
    shared_bytes: int


def read_at(address):
    """A driver is not told the size. Tables of sections and of segments come last."""
    segments_at, sections_at, _, _, *counts = struct.unpack("<QQIHHHHH", ctypes.string_at(address + 32, 30))
    return ctypes.string_at(address, max(segments_at + counts[0] * counts[1], sections_at + counts[2] * counts[3]))


def capability(cubin):
    (flags,) = struct.unpack_from("<I", cubin, 48)
    return (flags >> 8 if cubin[8] >= 8 else flags) & 255


def parse(cubin):
    """Its Kernels, and its variables' sizes, by symbol."""
    (at,), (size, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<HHH", cubin, 58)
    headers = [struct.unpack_from("<IIQQQQ", cubin, at + n * size) for n in range(count)]

    def text(start):
        return cubin[start : cubin.index(0, start)].decode()

    places = {text(headers[names][4] + name): (start, size) for name, _, _, _, start, size in headers}

    def section(name):
        start, size = places.get(name, (0, 0))
        return cubin[start : start + size]

    symbols = [(text(places[".strtab"][0] + s[0]), *s[1:]) for s in struct.iter_unpack("<IBBHQQ", section(".symtab"))]
    registers = dict(struct.unpack("<II", value) for value in _values(section(".nv.info"), _REGISTERS))
    reserved = 1024 if capability(cubin) >= 90 else 0  # of shared memory, for the system
    kernels = {}
    for index, (name, _, other, *_) in enumerate(symbols):
        if other & _ENTRY and f".text.{name}" in places:
            info = section(f".nv.info.{name}")
            sizes = {n: word >> 18 for _, n, _, word in map(_parameter, _values(info, _PARAMETER))}
            sizes |= {n: word & 0xFFFF for _, n, _, word in map(_parameter, _values(info, _LARGE_PARAMETER))}
            bounds = [struct.unpack("<III", one) for one in _values(info, _MOST_THREADS, _EXACT_THREADS)]
            kernels[name] = Kernel(
                [sizes[n] for n in range(len(sizes))],
                min([1024, *(x * y * z for x, y, z in bounds)]),
                registers.get(index, 0),
                max(places.get(f".nv.shared.{name}", (0, 0))[1] - reserved, 0),
            )
    return kernels, {name: size for name, kind, _, _, _, size in symbols if kind & 15 in _OBJECTS}


def _parameter(value):
    return struct.unpack("<IHHI", value)


def _values(info, *attributes):
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        size *= form == 4  # other forms hold their value in its place
        if attribute in attributes:
            yield info[at + 4 : at + 4 + size]
        at += 4 + size
