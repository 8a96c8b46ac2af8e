"""The process in which Triton compiles: jobs arrive on stdin, and their results leave on stdout."""

import json
import os
import pickle
import resource
import sys
import warnings
from functools import cache, lru_cache

from warptune.tasks.compilers.jobs import Compiled, CompileJob, Macros
from warptune.tasks.core.errors import describe_exception
from warptune.tasks.core.lifeline import end_with_parent
from warptune.tasks.core.platform import platform_of
from warptune.tasks.triton import compat, packing
from warptune.tasks.triton.launch import join_binaries, parts_of

_TENSOR_MEMORY_COLUMNS = {"sm_107": 576}  # and 512 on the others

_kernel_in = cache(packing.unpack)


def compile_job(job: CompileJob) -> Compiled:
    """Compiles each launch to a line of JSON and the GPU's code.

    The line gives the entry's symbol, its `LaunchNeeds` under the empty name, and any tensor maps' layouts under `*`.
    """
    binaries, target = [], platform_of(job.kind).triton_target(job.target)
    for entry, code, macros in parts_of(job):
        try:
            made = _compile(code, macros, target)
        except Exception as error:
            is_machines_fault = isinstance(error, OSError | MemoryError) or "failed with error code -" in str(error)
            return Compiled(None, _explain(error), repeatable=not is_machines_fault)
        if refusal := _refusal(made, job.target):
            return Compiled(None, f"error: {refusal}")
        symbols = {entry: made.symbol, "": f"{made.threads} {made.shared} {made.scratch}"}
        maps = {"*": json.dumps(made.tensor_maps)} if made.tensor_maps else {}
        binaries.append(json.dumps(symbols | maps).encode() + b"\n" + made.code)
    return Compiled(join_binaries(binaries))


@lru_cache(64)  # a fill or an activation is the same in many configs
def _compile(code: str, macros: Macros, target: compat.Target) -> compat.Binary:
    kernel = _kernel_in(code)
    given = {name: _specialisation(text) for name, text in macros}
    kinds = [given.pop(name) for name in kernel.arg_names]
    options = {name.removeprefix("-"): value for name, (_, value) in given.items()}
    return compat.compile_kernel(kernel, target, kinds, options)


def _specialisation(text: str) -> compat.Specialisation:
    """Parses a macro: packed code for a constant, and otherwise a type and perhaps a hint."""
    kind, _, hint = text.rpartition(" ")
    return ("constexpr", packing.unpack(text)) if text.startswith("[") else (kind, hint or None)


def _refusal(made: compat.Binary, target: str) -> str:
    if made.blocks_in_cluster != 1:
        return "clusters of blocks are not supported, so num_ctas can only be 1."
    if made.tensor_memory_columns > (columns := _TENSOR_MEMORY_COLUMNS.get(target, 512)):
        return f"it needs {made.tensor_memory_columns} columns of tensor memory, and there are {columns}."
    return ""


def _explain(error: BaseException) -> str:
    """A compile error's cause, and then the code that led to it, innermost first."""
    chain = [error]
    while chain[0].__cause__:
        chain.insert(0, chain[0].__cause__)
    in_code = [one for one in chain if hasattr(one, "error_message")]
    cause = getattr(chain[0], "error_message", None) if in_code[:1] == chain[:1] else describe_exception(chain[0])
    return "\n".join([f"error: {cause or type(chain[0]).__name__}", *map(str, in_code)])


def _serve(flags: list[str]) -> None:
    end_with_parent()  # a compile that hangs ends with its actor
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    given = dict(flag.split("=", 1) for flag in flags)
    os.environ.update(given, TRITON_STORE_BINARY_ONLY="1")
    for name in compat.variables_that_change_code() - given.keys():
        del os.environ[name]
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(compile_job(pickle.load(sys.stdin.buffer)), results)
        sys.stdout.flush()
        results.flush()


if __name__ == "__main__":
    _serve(sys.argv[1:])
