"""Runs a solver on the caller's NumPy arrays and CPU tensors."""

import ctypes
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import ALIGNMENT
from warptune.tasks.arrays.tensors import as_numpy, is_tensor
from warptune.tasks.builder.signature import members_of
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.core.dtypes import is_bfloat16
from warptune.tasks.core.errors import SetupError, SpecError
from warptune.tasks.spec.parameters import ArgumentError, ArrayParameter, Parameter, ScalarParameter, describe

_ALIGNED_ACCESS = re.compile(rb"\b_mm(256|512|)_(?:load|store|stream)_(?:p[sd]|si\d+|epi\d+)\b")
_DLPACK_CPU = 1
_IN_REGISTERS = 16  # bytes of a struct, at most

_libc = ctypes.CDLL(None)


def checked_call(
    parameters: Sequence[Parameter], run: Callable[..., object], is_written: Callable[[str], bool]
) -> Callable[[Sequence[Any]], object]:
    converters = [
        one.convert if isinstance(one, ScalarParameter) else partial(_checked, one, is_written) for one in parameters
    ]
    return lambda given: run(*[convert(value) for convert, value in zip(converters, given, strict=True)])


def compiled_function(
    binary: bytes, job: CompileJob, launches: object, parameters: Sequence[Parameter], constants: object
) -> Callable[..., None]:
    entry, tree = job.entries[0], job.tree
    try:
        function = _load(binary)[entry]
    except AttributeError:
        raise SpecError(f'the library exports no {entry}: it must not be static, and in C++ be extern "C".') from None
    function.restype = None
    bits = [int(width or 128) for _, content in tree.files for width in _ALIGNED_ACCESS.findall(content)]
    passers = [_passer(one, max(bits, default=8) // 8) for one in parameters]

    def call(*values: Any) -> None:
        function(*[passer(value) for passer, value in zip(passers, values, strict=True)])

    return call


def _checked(parameter: ArrayParameter, is_written: Callable[[str], bool], given: Any) -> Any:
    array = parameter.fit(given if type(given) is np.ndarray else _as_numpy(parameter.name, given))
    if not array.flags.writeable and (parameter.is_output or is_written(parameter.name)):
        raise ArgumentError(f"{parameter.name} is read-only, and the kernel writes to it.")
    return array


def _as_numpy(name: str, given: Any) -> Any:
    """A NumPy view, and never a copy, in which the results would be lost."""
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    try:
        if is_tensor(given) and given.is_cpu:
            return _view_of_tensor(given.detach())
        if hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] == _DLPACK_CPU:
            return np.from_dlpack(given)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArgumentError(f"{name} cannot be seen as a NumPy array: {error}") from None
    place = f" on {given.device}" if hasattr(given, "device") and not isinstance(given, np.generic) else ""
    raise ArgumentError(f"{name} must be a NumPy array or a tensor on the CPU, not {describe(given)}{place}.")


def _view_of_tensor(tensor: Any) -> Any:
    try:
        return tensor.numpy()
    except TypeError:  # PyTorch does not know NumPy's bfloat16 and FP8
        return as_numpy(tensor)


def _passer(parameter: Parameter, alignment: int) -> Callable[[Any], Any]:
    if isinstance(parameter, ArrayParameter):
        return partial(_address, parameter.name, min(max(alignment, parameter.dtype.alignment), parameter.alignment))
    dtype = parameter.dtype
    if parameter.value is None:
        return lambda _: None
    if _is_half(dtype):  # in the low half of the register that a float would take
        return lambda value: ctypes.c_float.from_buffer_copy(value.tobytes() + b"\0\0")
    kind = _as_ctype(dtype, parameter)
    if parameter.fixed is not None:
        fixed = kind(parameter.value.item())
        return lambda _: fixed
    return lambda value: kind.from_buffer_copy(value.tobytes())


def _address(name: str, alignment: int, array: Any) -> ctypes.c_void_p:
    try:
        address = ctypes.addressof(ctypes.c_char.from_buffer(array))  # several times quicker, where it works
    except (TypeError, ValueError):
        address = array.ctypes.data
    if address % alignment and array.size:
        raise ArgumentError(f"{name} must start at a multiple of {alignment} bytes. Pass an aligned copy.")
    return ctypes.c_void_p(address)


def _as_ctype(dtype: np.dtype[Any], parameter: Parameter) -> Any:
    if dtype.kind == "c":  # C passes a complex number as it does a struct of its parts
        dtype = np.dtype([("parts", np.finfo(dtype).dtype, 2)])
    if dtype.type is np.void:
        members = [(_as_ctype(one, parameter), count) for one, count in members_of(dtype)]
        fields = [(f"m{n}", kind if count == 1 else kind * count) for n, (kind, count) in enumerate(members)]
        return type("Struct", (ctypes.Structure,), {"_fields_": fields})
    if _is_half(dtype) and parameter.dtype.itemsize <= _IN_REGISTERS:
        raise SpecError(f"{parameter.name} is a small struct with 16-bit floats, which ctypes cannot pass. Widen them.")
    return np.ctypeslib.as_ctypes_type(
        np.dtype(f"u{dtype.itemsize}") if dtype.itemsize <= 2 and dtype.kind in "fV" else dtype
    )


def _is_half(dtype: np.dtype[Any]) -> bool:
    return bool(dtype == np.float16) or is_bfloat16(dtype)


@cache  # libraries cannot be unloaded safely, so each is loaded once
def _load(binary: bytes) -> ctypes.CDLL:
    rounding = ctypes.create_string_buffer(256)  # a fenv_t
    _libc.fegetenv(rounding)
    try:
        with tempfile.NamedTemporaryFile(prefix="warptune-", suffix=".so") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise SetupError(
            f"cannot load a compiled kernel: {error}. Point TMPDIR at a disk with free space that is not noexec."
        ) from None
    finally:
        _libc.fesetenv(rounding)  # loading a library built with -ffast-math changes how this thread treats floats


def new_bytes(size: int) -> Any:
    """A workspace, aligned as on a rank."""
    padded = np.empty(size + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :][:size]


def upload(data: Any) -> Any:
    array = new_bytes(len(data))
    array[:] = data
    return array


def download(array: Any) -> Any:
    return array


def from_device_tensor(name: str, tensor: Any) -> Any:
    return _as_numpy(name, tensor)


def on_current_stream() -> AbstractContextManager[object]:
    return nullcontext()
