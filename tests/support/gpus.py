"""For tests that need a GPU, and for those that run on a stub one too."""

import ast
import re
import tempfile
from pathlib import Path

import pytest

from support.stub_gpu import hooks
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.compilers.jobs import CompileJob, SourceTree
from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.cuda.driver.devices import require_cuda


def _why_not():
    try:
        require_cuda()
    except SetupError as error:
        return str(error).partition(". ")[0]
    return ""


WHY_NOT = _why_not()
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(bool(WHY_NOT), reason=WHY_NOT)]


def on_real_gpu(test):
    return NEEDS_GPU[0](NEEDS_GPU[1](test))


def to_device(array):
    import cupy

    return cupy.asarray(array)


def compile_job(job):
    hooks.watch_nvrtc()  # a later test may run the binary on the stub
    with tempfile.TemporaryDirectory() as folder:
        return LocalBuilder(Path(folder)).compile(job)


def compile_cuda(source, entries, arch):
    tree = SourceTree("test.cu", (("test.cu", source.encode()),))
    compiled = compile_job(CompileJob(kind="cuda", target=arch, toolchain="", tree=tree, entries=entries))
    assert compiled.binary, compiled.log
    return compiled.binary


def documented_statuses(spec):
    """The statuses that each mode may get, from the docstring of a spec of traps."""
    groups = re.findall(r"(\d+(?:, \d+)*): ([a-z_ ]+)\.", ast.get_docstring(ast.parse(spec.read_text())))
    return {int(mode): set(statuses.split(" or ")) for modes, statuses in groups for mode in modes.split(", ")}
