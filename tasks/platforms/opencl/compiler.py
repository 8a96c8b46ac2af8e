"""Builds OpenCL C with the driver of a device that this machine has."""

import os
import re
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from warptune.tasks.builder.compile import Compiler
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.compilers.lending import on_lent_cores
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.opencl import devices

_POCL_SIZES = "POCL_BINARY_SPECIALIZE_WG"
_POCL_SMALL_GRID = 65535  # work-items along any axis


def build(program: Any, options: Sequence[str] = ()) -> Any:
    """Builds a pyopencl program, with neither pyopencl's own cache nor its warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return program.build(list(options), cache_dir=False)


def compile_job(job: CompileJob, root: Path) -> Compiled:
    context = _context_for(job.target)  # first, so that the driver's own threads keep off ranks' cores
    with on_lent_cores():
        return _compile(context, job, root)


def _compile(context: Any, job: CompileJob, root: Path) -> Compiled:
    import pyopencl as cl

    (device,), tree = context.devices, job.tree
    # Drivers split options at spaces, and their caches miss a change to a header, so the text holds both.
    macros = "".join(f"#define {name} {text}\n" for name, text in job.macros)
    text = dict(tree.files)[tree.main].decode("utf-8-sig", "replace")
    name = re.sub(r'["\\\n]', "_", tree.main)
    program = cl.Program(context, f'// {tree.digest}\n{macros}#line 1 "{name}"\n{text}')
    folders = [(root / tree.main).parent, *(root / one for one in tree.include_folders)] if tree.files[1:] else []
    try:
        build(program, [*(f"-I{folder}" for folder in folders), *job.flags])
    except cl.Error as error:
        is_refusal = error.code in (cl.status_code.BUILD_PROGRAM_FAILURE, cl.status_code.INVALID_BUILD_OPTIONS)
        log = str(error).partition("Build on <")[2].partition(">:\n")[2].partition("\n(options: ")[0]
        return Compiled(None, job.shortened(log.strip() or str(error)), repeatable=is_refusal)
    # Or PoCL would compile again on the rank, for the size of the first launch's work-groups. It also puts a
    # version for any size into each binary, which takes as long again and cannot be turned off.
    os.environ[_POCL_SIZES] = ",".join({_pocl_size(*launch): None for launch in job.typical_launches})
    try:
        (binary,) = program.get_info(cl.program_info.BINARIES)
    finally:
        del os.environ[_POCL_SIZES]
    return Compiled(bytes(binary), job.shortened(program.get_build_info(device, cl.program_build_info.LOG)))


def _pocl_size(grid: Sequence[int], block: Sequence[int]) -> str:
    is_small = all(groups * size < _POCL_SMALL_GRID for groups, size in zip(grid, block, strict=True))
    return "-".join([*map(str, block), "goffs0", *["smallgrid"] * is_small])


@cache
def _context_for(target: str) -> Any:
    import pyopencl as cl

    with devices.nvidia_shown():
        for one, device in devices.installed().items():
            if target.startswith(f"{one.name} ") and target.endswith(f" {one.arch}"):  # a label may lie between
                return cl.Context([device])
    raise SetupError(f"only a machine with {target} can compile for it, and {os.uname().nodename} has none.")


def _driver_macro(device: Device, flags: Sequence[str]) -> tuple[str, ...]:
    """Puts the driver's version into the build's id. Nodes may differ in it, so it cannot be the toolchain."""
    return ("-DWARPTUNE_DRIVER=" + re.sub(r"\W", "_", device.arch),)


COMPILER = Compiler(
    toolchain=lambda: "OpenCL",
    compile_job=compile_job,
    arguments=lambda job: [*(f"-D{name}={text}" for name, text in job.macros), *job.flags],
    target_flags=_driver_macro,
    specialises=True,
)
