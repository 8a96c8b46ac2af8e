"""The interpreter's binaries, which are kernels and their constants as text, and how they run on NumPy arrays."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from warptune.tasks.builder.compile import Compiler
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.errors import SpecError, describe_exception
from warptune.tasks.platforms.cpu.binding import (
    checked_call,
    download,
    from_device_tensor,
    new_bytes,
    on_current_stream,
    upload,
)
from warptune.tasks.spec.parameters import ArgumentError
from warptune.tasks.triton import compat, compiler, packing
from warptune.tasks.triton.launch import CompiledLaunch, Slot, parts_of

__all__ = [
    "COMPILER",
    "Module",
    "checked_call",
    "compiled_function",
    "download",
    "from_device_tensor",
    "new_bytes",
    "on_current_stream",
    "upload",
]

_unpack = cache(packing.unpack)


def _compile_job(job: CompileJob, folder: Path) -> Compiled:
    """Leaves out the compiler's options, so that configs that differ only in those are run once."""
    kernels = {
        entry: [code, {name: text for name, text in macros if text.startswith("[") and not name.startswith("-")}]
        for entry, code, macros in parts_of(job)
    }
    return Compiled(json.dumps(kernels).encode())


COMPILER = Compiler(toolchain=compiler.toolchain, compile_job=_compile_job)


class Module:
    """A binary's kernels, with their constants."""

    def __init__(self, binary: bytes) -> None:
        self._kernels = {
            entry: (_unpack(code), {name: _unpack(text) for name, text in constants.items()})
            for entry, (code, constants) in json.loads(binary).items()
        }

    def run(self, launches: Sequence[CompiledLaunch], *arguments: Any) -> None:
        try:
            values = [
                {slot.name: one for slot in launch.slots for one in _values(slot, arguments)} for launch in launches
            ]
        except ValueError as error:
            raise ArgumentError(str(error)) from None
        for launch, variables in zip(launches, values, strict=True):
            kernel, constants = self._kernels[launch.entry]
            compat.interpret(kernel, launch.grid, constants | variables)


def _values(slot: Slot, arguments: Sequence[Any]) -> list[Any]:
    passed = [np.uint64(one.ctypes.data) if isinstance(one, np.ndarray) else one for one in slot.passed(arguments)]
    if slot.descriptor:
        return [compat.Described(compat.Typed(slot.kind, passed[0]), *slot.descriptor)]
    return [compat.Typed(slot.kind, value) for value in passed]


def compiled_function(
    binary: bytes, job: CompileJob, launches: Sequence[Any], parameters: object, constants: object
) -> Callable[..., None]:
    return partial(_run, Module(binary), launches)


def _run(module: Module, launches: Sequence[CompiledLaunch], *arguments: Any) -> None:
    try:
        module.run(launches, *arguments)
    except (ArgumentError, MemoryError):
        raise
    except Exception as error:
        raise SpecError(f"the kernel failed in the interpreter: {describe_exception(error)}") from error
