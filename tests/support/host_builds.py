"""Builds C, or CUDA source for the CPU (see cuda_on_cpu.h), and calls it with NumPy arguments."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

CUDA_ON_CPU = Path(__file__).with_name("cuda_on_cpu.h")
# A misaligned vector or an index past a shared array passes unnoticed on a CPU, unless it is looked for.
STRICT = ["-fsanitize=alignment,bounds", "-fno-sanitize-recover=all", "-fno-strict-aliasing"]

_CALLER = """
template <class... Types, size_t... N>
static void call_with(void (*kernel)(Types...), void** values, std::index_sequence<N...>) {
  kernel(*(Types*)values[N]...);
}
template <class... Types>
static void start(void (*kernel)(Types...), const unsigned* sizes, void** values) {
  launch({sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]},
         [=] { call_with(kernel, values, std::index_sequence_for<Types...>()); });
}
"""


def build(command, source):
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/built.so"
        built = subprocess.run(
            [*command, "-shared", "-fPIC", "-", "-o", library], input=source, text=True, capture_output=True
        )
        assert built.returncode == 0, built.stderr
        return ctypes.CDLL(library)


def macro_lines(macros):
    return "".join(f"#define {name} {int(value)}\n" for name, value in macros.items())


def build_cuda(source, entry, macros=None):
    """A function of (grid, block, arguments) that runs the kernel `entry`."""
    text = f"{_CALLER}{macro_lines(macros or {})}{source}\n"
    text += (
        f'extern "C" __attribute__((visibility("default"))) void run(unsigned* s, void** v) {{ start({entry}, s, v); }}'
    )
    command = ["g++", "-std=c++17", "-fvisibility=hidden", *STRICT, "-include", CUDA_ON_CPU, "-x", "c++"]
    library = build(command, text)

    def run(grid, block, arguments):
        values = [_by_value(argument) for argument in arguments]
        sizes = (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
        library.run(sizes, (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)))

    return run


def call_c(function, arguments):
    function(*map(_by_value, arguments))


def _by_value(argument):
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    return np.ctypeslib.as_ctypes_type(argument.dtype)(argument.item())
