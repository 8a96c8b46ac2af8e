"""Builds C, or CUDA source for the CPU (see cuda_on_cpu.h), and calls it with NumPy arguments."""

import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support import stub_gpu
from warptune.tasks.compilers.jobs import SourceTree

CUDA_ON_CPU = Path(__file__).with_name("cuda_on_cpu.h")
EMULATOR = CUDA_ON_CPU.with_suffix("")
CACHE = stub_gpu.CACHE / "host"
GXX = ["g++", "-std=c++20", "-pipe", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-threadsafe-statics"]
# These pass unnoticed on a CPU, or give another result than on a GPU, unless they are looked for.
STRICT = [
    "-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "-fno-strict-aliasing",
]

_LIBRARIES = ["-nodefaultlibs", "-lm", "-lc", "-lgcc", "-Wl,-z,defs"]
_EXPORT = 'extern "C" __attribute__((visibility("default")))'
_DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:(?:__shared__|__align__\(.*?\)+|alignas\(.*?\)+)\s+)+([^;\[]*?)(\w+)(\[\].*?);"
)


class KernelError(AssertionError):
    """The emulator stopped a kernel."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("reverse", ctypes.c_uint),
        ("count", ctypes.c_uint),
        ("values", ctypes.POINTER(ctypes.c_void_p)),
        ("sizes", ctypes.POINTER(ctypes.c_uint)),
        ("cycles", ctypes.POINTER(ctypes.c_longlong)),
    )


class CudaModule:
    """The kernels `entries` of a SourceTree. `macros` are pairs; `constants` name its `__constant__` arrays."""

    def __init__(self, tree, entries, macros=(), constants=(), flags=(), checks=STRICT):
        self._entries = list(entries)
        text = "".join(f"#define {name} {value}\n" for name, value in macros) + f'#include "{tree.main}"\n'
        for n, entry in enumerate(entries):
            text += f"{_EXPORT} const char* emulated_{n}(const emulator::Launch* emulated_launch)"
            text += f"{{ return emulator::start<{entry}>({entry}, *emulated_launch); }}\n"
        for name in constants:
            text += f"{_EXPORT} void* address_of_{name}() {{ return (void*)&{name}; }}\n"
            text += f"{_EXPORT} int size_of_{name}() {{ return sizeof {name}; }}\n"
        options = [*GXX, "-Og", "-shared", *checks, *flags]

        def make(library):
            root = library.with_name("source")
            files = tuple((name, _with_dynamic_shared(content)) for name, content in tree.files)
            SourceTree(tree.main, files, tree.include_folders).write(root)
            folders = [f"-I{folder or '.'}" for folder in (EMULATOR, *tree.include_folders)]
            inputs = [*folders, "-include", CUDA_ON_CPU, _runtime(), "-x", "c++", "-", *_LIBRARIES]
            _compile([*options, *inputs, "-o", library], input=text, cwd=root)

        with tempfile.TemporaryDirectory() as scratch:  # a copy has variables of its own
            self.library = ctypes.CDLL(shutil.copy(_cached([options, text, tree], make), scratch))

    def launch(self, entry, grid, block, arguments, shared=0, reverse=False):
        """`reverse` runs the blocks, and each one's threads, from the last to the first. Gives the cycles counted."""
        values = [_by_value(argument) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = (ctypes.c_uint * len(values))(*map(ctypes.sizeof, values))
        shape, cycles = ((*grid, 1, 1)[:3], (*block, 1, 1)[:3]), ctypes.pointer(ctypes.c_longlong())
        launch = _Launch(*shape, shared, reverse, len(values), addresses, sizes, cycles)
        function = self.library[f"emulated_{self._entries.index(entry)}"]
        function.restype = ctypes.c_char_p
        if fault := function(ctypes.byref(launch)):
            raise KernelError(f"{entry}<<<{grid}, {block}, {shared}>>>: {fault.decode()}")
        return cycles[0]

    def set_constant(self, name, array):
        address_of, size = self.library[f"address_of_{name}"], self.library[f"size_of_{name}"]()
        if array.nbytes > size:
            raise KernelError(f"{name} has {size} bytes, and is given {array.nbytes}")
        address_of.restype = ctypes.c_void_p
        ctypes.memmove(address_of(), array.ctypes.data, array.nbytes)


def build(command, source, folder=None, libraries=()):
    with tempfile.TemporaryDirectory() as scratch:
        library = f"{scratch}/built.so"
        _compile([*command, "-shared", "-fPIC", "-", "-o", library, *libraries], input=source, cwd=folder)
        return ctypes.CDLL(library)


def macro_lines(macros):
    return "".join(f"#define {name} {text}\n" for name, text in _macro_pairs(macros))


def build_cuda(source, entry, macros=None):
    """A function of (grid, block, arguments, shared=0, reverse=False) that runs the kernel `entry`."""
    tree = SourceTree("kernel.cu", (("kernel.cu", source.encode()),))
    return functools.partial(CudaModule(tree, [entry], _macro_pairs(macros or {})).launch, entry)


def call_c(function, arguments):
    function(*map(_by_value, arguments))


def _macro_pairs(macros):
    return [(name, int(value) if isinstance(value, bool) else value) for name, value in macros.items()]


def _with_dynamic_shared(content):
    """`extern __shared__ T name[];` is the one thing that no macro can turn into C++."""
    reference = r"typedef \1 \2_array\3; \2_array& \2 = *(\2_array*)emulator::dynamic_shared;"
    return _DYNAMIC_SHARED.sub(reference, content.decode()).encode()


def _cached(key, make):
    """The file that `make(path)` writes, which is kept for every later process while the emulator stays the same."""
    path = CACHE / hashlib.sha256(repr([key, _emulator_hash()]).encode()).hexdigest()
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            make(Path(scratch, "built"))
            Path(scratch, "built").replace(path)
    return path


@functools.cache
def _emulator_hash():
    files = [CUDA_ON_CPU, *sorted(EMULATOR.iterdir()), *sorted(stub_gpu.HERE.glob("include/cupy/*"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _runtime():
    # Fortified, _longjmp refuses to change stacks.
    command = [*GXX, "-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-c"]
    return _cached(command, lambda path: _compile([*command, EMULATOR / "runtime.cpp", "-o", path]))


def _compile(command, **options):
    built = subprocess.run(command, text=True, capture_output=True, **options)
    assert built.returncode == 0, built.stderr


def _by_value(argument):
    if isinstance(argument, ctypes.Array):  # a parameter's bytes
        return argument
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    if argument.dtype.itemsize == 2:  # ctypes has no 16-bit floats
        argument = argument.view(np.uint16)
    return np.ctypeslib.as_ctypes_type(argument.dtype)(argument.item())
