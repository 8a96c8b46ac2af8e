"""Builds C, or CUDA source for the CPU (see cuda_on_cpu.h), and calls it with NumPy arguments."""

import atexit
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from warptune.tasks.compilers.jobs import SourceTree

CUDA_ON_CPU = Path(__file__).with_name("cuda_on_cpu.h")
EMULATOR = CUDA_ON_CPU.with_suffix("")
GXX = ["g++", "-std=c++20", "-pipe", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-threadsafe-statics"]
# These pass unnoticed on a CPU, or give another result than on a GPU, unless they are looked for.
STRICT = [
    "-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "-fno-strict-aliasing",
]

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
    )


class CudaModule:
    """The kernels `entries` of a SourceTree. `macros` are pairs; `constants` name its `__constant__` arrays."""

    def __init__(self, tree, entries, macros=(), constants=(), flags=()):
        self._entries = list(entries)
        text = "".join(f"#define {name} {value}\n" for name, value in macros) + f'#include "{tree.main}"\n'
        for n, entry in enumerate(entries):
            text += f"{_EXPORT} const char* emulated_{n}(const emulator::Launch* emulated_launch)"
            text += f"{{ return emulator::start<{entry}>({entry}, *emulated_launch); }}\n"
        for name in constants:
            text += f"{_EXPORT} void* address_of_{name}() {{ return (void*)&{name}; }}\n"
            text += f"{_EXPORT} int size_of_{name}() {{ return sizeof {name}; }}\n"
        with tempfile.TemporaryDirectory() as root:
            files = tuple((name, _with_dynamic_shared(content)) for name, content in tree.files)
            SourceTree(tree.main, files, tree.include_folders).write(Path(root))
            folders = [f"-I{folder or '.'}" for folder in (EMULATOR, *tree.include_folders)]
            command = [*GXX, "-Og", *STRICT, *flags, *folders, "-include", CUDA_ON_CPU, _runtime(), "-x", "c++"]
            self._library = build(command, text, root, ["-nodefaultlibs", "-lm", "-lc", "-lgcc", "-Wl,-z,defs"])

    def launch(self, entry, grid, block, arguments, shared=0, reverse=False):
        """`reverse` runs the blocks, and each one's threads, from the last to the first."""
        values = [_by_value(argument) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = (ctypes.c_uint * len(values))(*map(ctypes.sizeof, values))
        launch = _Launch((*grid, 1, 1)[:3], (*block, 1, 1)[:3], shared, reverse, len(values), addresses, sizes)
        function = self._library[f"emulated_{self._entries.index(entry)}"]
        function.restype = ctypes.c_char_p
        if fault := function(ctypes.byref(launch)):
            raise KernelError(f"{entry}<<<{grid}, {block}, {shared}>>>: {fault.decode()}")

    def set_constant(self, name, array):
        address_of, size = self._library[f"address_of_{name}"], self._library[f"size_of_{name}"]()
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


@functools.cache
def _runtime():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # Fortified, _longjmp refuses to change stacks.
    flags = ["-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
    _compile([*GXX, *flags, "-c", EMULATOR / "runtime.cpp", "-o", f"{folder}/runtime.o"])
    return f"{folder}/runtime.o"


def _compile(command, **options):
    built = subprocess.run(command, text=True, capture_output=True, **options)
    assert built.returncode == 0, built.stderr


def _by_value(argument):
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    if argument.dtype.itemsize == 2:  # ctypes has no 16-bit floats
        argument = argument.view(np.uint16)
    return np.ctypeslib.as_ctypes_type(argument.dtype)(argument.item())
