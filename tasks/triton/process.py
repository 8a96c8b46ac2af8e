"""The process in which Triton compiles: jobs arrive on stdin, and their results leave on stdout."""

import ctypes
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import warnings
from functools import cache
from typing import Any

from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.errors import describe_exception
from warptune.tasks.triton import packing

_PR_SET_PDEATHSIG = 1
_TENSOR_MEMORY_COLUMNS = 512

_kernel_in = cache(packing.unpack)


def compile_job(job: CompileJob) -> Compiled:
    """The binary is laid out as NVRTC's is, with the kernel's `Needs` as the symbol of the empty name."""
    try:
        kernel = _compile(job)
    except Exception as error:
        is_machines_fault = isinstance(error, OSError | MemoryError) or "failed with error code -" in str(error)
        return Compiled(None, _explain(error), repeatable=not is_machines_fault)
    made = kernel.metadata
    if refusal := _refusal(made):
        return Compiled(None, f"error: {refusal}")
    needs = f"{made.num_warps * made.warp_size} {made.shared} {made.global_scratch_size}"
    return Compiled(json.dumps({job.entries[0]: made.name, "": needs}).encode() + b"\n" + kernel.kernel)


def _compile(job: CompileJob) -> Any:
    """What `JITFunction.run` does once it has looked at its arguments."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    function = _kernel_in(job.tree.files[0][1].decode())
    target = GPUTarget("cuda", int(job.target.removeprefix("sm_")), 32)
    given = {name: _specialisation(text) for name, text in job.macros}
    kinds = [given.pop(name) for name in function.arg_names]
    constants = {name: value for name, (_, value) in zip(function.arg_names, kinds, strict=True)}
    options = {name.removeprefix("-"): value for name, (_, value) in given.items()}
    options["debug"] = function.debug or triton.knobs.runtime.debug
    parsed, signature, constexprs, hints = function._pack_args(make_backend(target), options, constants, kinds, options)
    try:
        return triton.compile(ASTSource(function, signature, constexprs, hints), target, vars(parsed))
    finally:
        shutil.rmtree(triton.knobs.cache.dir, ignore_errors=True)


def _specialisation(text: str) -> tuple[str, Any]:
    """A constant is packed code, which is a list. Anything else has a type, and perhaps a hint."""
    kind, _, hint = text.partition(" ")
    return ("constexpr", packing.unpack(text)) if text.startswith("[") else (kind, hint or None)


def _refusal(made: Any) -> str:
    if made.num_ctas != 1:
        return "clusters of blocks are not supported, so num_ctas can only be 1."
    if (made.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        return f"it needs {made.tmem_size} columns of tensor memory, and there are {_TENSOR_MEMORY_COLUMNS}."
    return ""


def _explain(error: BaseException) -> str:
    """The cause, and then the code that led to it, innermost first."""
    chain = [error]
    while chain[0].__cause__:
        chain.insert(0, chain[0].__cause__)
    in_code = [one for one in chain if hasattr(one, "error_message")]
    cause = getattr(chain[0], "error_message", None) if in_code[:1] == chain[:1] else describe_exception(chain[0])
    return "\n".join([f"error: {cause or type(chain[0]).__name__}", *map(str, in_code)])


def _serve(flags: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a compile that hangs ends with its actor
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    given = dict(flag.split("=", 1) for flag in flags)
    os.environ.update(given, TRITON_STORE_BINARY_ONLY="1")
    from triton._C.libtriton import get_cache_invalidating_env_vars

    for name in get_cache_invalidating_env_vars().keys() - given.keys():
        del os.environ[name]
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(compile_job(pickle.load(sys.stdin.buffer)), results)
        sys.stdout.flush()
        results.flush()


if __name__ == "__main__":
    _serve(sys.argv[1:])
