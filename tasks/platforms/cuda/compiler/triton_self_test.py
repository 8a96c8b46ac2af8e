"""Checks that a kernel's binary and parameters are the JIT's, on the installed Triton. It runs as a process."""

import os
import re
import sys
import types

import numpy as np
import triton
import triton.language as tl

from warptune.tasks.builder.builds import make_build
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.core.errors import SetupError, describe_exception
from warptune.tasks.core.values import Values
from warptune.tasks.core.versions import TRITON
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.spec.operation import Operation
from warptune.tasks.triton import compat, process
from warptune.tasks.triton.solver import Triton

_SCALARS = {"even": 32, "odd": 7, "one": 1, "wide": 2**40, "real": 0.5, "brain": 1.5, "flag": True}
_CONFIG = {"BLOCK": 512, "num_warps": 2}  # enough for vector loads, which depend on the hints


@triton.jit
def scaled(x, by):  # type: ignore[no-untyped-def]
    return x * by


@triton.jit  # type: ignore[untyped-decorator]
def probe(x, even, odd, one, wide, real, brain: tl.bfloat16, flag, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = even + tl.arange(0, BLOCK) * one
    if flag:
        tl.store(x + at, scaled(tl.load(x + at), real) + brain + odd + wide)


def check(arch: str = "sm_90", **options: int) -> None:
    arguments = {"x": np.zeros(544, np.float32)} | {name: np.array(value)[()] for name, value in _SCALARS.items()}
    params = {name: [value] for name, value in (_CONFIG | options).items()}
    solver = Triton(name="probe", kernel=probe, params=params, grid=lambda g, c: 1)
    operation = Operation(
        name="probe", fields={"n": int}, arguments=lambda g, rng: arguments, reference=lambda g, a: {}, solvers=[solver]
    )
    build, g = make_build(operation, solver, typical_gpu(arch)), Values({"n": 1})
    ours = process.compile_job(build.compile_job(build.defines(g), 0))
    if ours.binary is None:
        raise SetupError(f"a small kernel does not compile: {ours.log.splitlines()[0]}")

    array = types.SimpleNamespace(dtype=tl.float32, data_ptr=lambda: 0, ptr_range=lambda: arguments["x"].nbytes)
    jitted = compat.compile_by_jit(
        probe, build.device.platform.triton_target(build.device.arch), array, *_SCALARS.values(), **_CONFIG, **options
    )
    if nvrtc.unpack(ours.binary)[1] != compat.binary_of(jitted).code:
        raise SetupError("a small kernel's binary differs from the JIT's")

    (launch,) = build.launches(g, 0)
    passed = launch.parameters(list(arguments.values()), None)  # type: ignore[attr-defined]
    sizes = [one.itemsize if isinstance(one, np.generic) else 8 for one in passed]
    if sizes != (taken := _parameter_sizes(jitted.asm)):
        raise SetupError(f"a small kernel takes parameters of {taken} bytes, and would be given {sizes}")


def _parameter_sizes(assembly: dict[str, str]) -> list[int]:
    if "amdgcn" in assembly:
        return list(map(int, re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", assembly["amdgcn"])))
    declared = re.findall(r"\.param .*?\.[a-z](\d+) .*probe_param_\d+(?:\[(\d+)\])?", assembly["ptx"])
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # the two compiles read the kernel from different files
    TRITON.admitted.add(triton.__version__)  # or making a solver would start this test again
    try:
        check()
    except Exception as error:
        sys.exit(describe_exception(error).splitlines()[0])
