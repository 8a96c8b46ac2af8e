"""Compiles Triton kernels, with no GPU, in a process of its own: LLVM and MLIR end theirs when they give up."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.errors import SetupError
from warptune.tasks.extras import install_hint

INSTALL_HINT = install_hint("cuda,triton")

# How kernels are specialised, and what they take besides their arguments, is private to Triton and changes.
_SERIES = "3.9"
_CHANGE_CODE = ("TRITON_DEFAULT_FP_FUSION", "TRITON_DEBUG", "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", "PTXAS_OPTIONS")
_COMPLAINT = re.compile(r"^.*(?:\berror\b|Assertion|UNREACHABLE).*$", re.MULTILINE | re.IGNORECASE)
_MOST_OUTPUT_BYTES = 1 << 20


def toolchain() -> str:
    try:
        import triton
    except ImportError as error:
        raise SetupError(f"Triton solvers need Triton ({error}). {INSTALL_HINT}") from error
    return supported(triton.__version__)


def supported(version: str) -> str:
    """The toolchain's name. Raises SetupError for another series."""
    if not version.startswith(f"{_SERIES}."):
        raise SetupError(f"Triton solvers need Triton {_SERIES}, and this is {version}. {INSTALL_HINT}")
    return f"triton {version}"


def settings() -> tuple[str, ...]:
    """This process's environment variables that change Triton's code, as NAME=value. They are a job's flags."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    names = {*get_cache_invalidating_env_vars(), *_CHANGE_CODE} & os.environ.keys()
    return tuple(f"{name}={os.environ[name]}" for name in sorted(names))


class TritonCompiler:
    """For jobs with these `flags`. Its process stays for the next job, and ends with this object or this thread."""

    def __init__(self, folder: Path, flags: tuple[str, ...]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._flags = Path(tempfile.mkdtemp(dir=folder)).absolute(), flags
        self._output = self._folder / "output"
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, job: CompileJob) -> Compiled:
        process = self._process if self._process and self._process.poll() is None else self._start()
        assert process.stdin and process.stdout
        os.truncate(self._output, 0)
        try:
            pickle.dump(job, process.stdin)
            process.stdin.flush()
            compiled: Compiled = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = process.wait()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            compiled = Compiled(None, f"error: Triton's compiler crashed ({how})", repeatable=False)
        if compiled.binary is not None:
            return compiled
        return Compiled(None, job.shortened(f"{compiled.log}\n{self._complaints()}"), compiled.repeatable)

    def _start(self) -> subprocess.Popen[bytes]:
        # The node's own settings must not change the code, but it may keep its tools elsewhere.
        kept = {
            name: value
            for name, value in os.environ.items()
            if name.endswith("_PATH") or not (name.startswith("TRITON_") or name in _CHANGE_CODE)
        }
        private = dict.fromkeys(("TRITON_HOME", "TMPDIR"), str(self._folder))
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", *self._flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=kept | private,
            )
        weakref.finalize(self, _end, self._process)
        return self._process

    def _complaints(self) -> str:
        """What it printed. Its errors come first, since MLIR buries them in pages of code."""
        with self._output.open(errors="replace") as file:
            output = file.read(_MOST_OUTPUT_BYTES)
        return "\n".join(dict.fromkeys(_COMPLAINT.findall(output))) or output


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
