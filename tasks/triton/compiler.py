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
from functools import cache
from importlib.metadata import version
from pathlib import Path

from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.errors import SetupError, install_hint
from warptune.tasks.core.values import digest
from warptune.tasks.core.versions import TRITON
from warptune.tasks.triton import compat

INSTALL_HINT = install_hint("triton")

_CHANGE_CODE = (
    *("TRITON_DEFAULT_FP_FUSION", "TRITON_FORCE_DISABLE_FP_FUSION", "TRITON_DEBUG"),
    *("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", "PTXAS_OPTIONS"),
)
_REPLACES_TOOL = re.compile(r"TRITON_(PTXAS.*|LIBDEVICE)_PATH")
_SELF_TEST_LIMIT_S = 120
_COMPLAINT = re.compile(r"^.*(?:\berror\b|Assertion|UNREACHABLE).*$", re.MULTILINE | re.IGNORECASE)
_MOST_OUTPUT_BYTES = 1 << 20


def toolchain() -> str:
    """Triton's version, and any of its tools that the environment replaces. Nodes may keep those in other places."""
    try:
        import triton
    except ImportError as error:
        raise SetupError(f"Triton solvers need Triton ({error}). {INSTALL_HINT}") from error
    TRITON.require(triton.__version__, lambda: _self_test_once(triton.__version__))
    replaced = sorted(filter(None, map(_REPLACES_TOOL.fullmatch, os.environ)), key=lambda match: match[0])
    tools = [_describe_tool(match[1].lower(), os.environ[match[0]]) for match in replaced]
    return ", ".join([f"triton {triton.__version__}", *filter(None, tools)])


@cache
def _describe_tool(name: str, path: str) -> str:
    """A replaced tool's version. Empty if it cannot be used: Triton then takes its own ptxas, or fails."""
    try:
        if name == "libdevice":
            return f"libdevice {digest(Path(path).read_bytes())[:8]}"
        said = subprocess.check_output([path, "--version"], stderr=subprocess.STDOUT, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError):
        return ""
    release = re.search(r"release (?:[\d.]+, V)?([\d.]+)", said)
    return f"{name} {release[1]}" if release else ""


def self_test() -> None:
    """Raises SetupError unless a small kernel's binary and parameters are those of Triton's JIT."""
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "warptune.tasks.platforms.cuda.compiler.triton_self_test"],
            env=_environment(Path(folder)),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SELF_TEST_LIMIT_S,
        )
    if done.returncode:
        raise SetupError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")


def _self_test_once(triton_version: str) -> None:
    """Runs the self-test unless the binary cache holds a pass: it takes seconds, and every actor asks."""
    binaries, key = BinaryCache.from_environment(), digest("Triton self-test", triton_version, version("warptune"))
    if binaries.get(key) is None:
        self_test()
        binaries.put(key, Compiled(b"passed"))


def settings() -> tuple[str, ...]:
    """This process's environment variables that change Triton's code, as NAME=value. They are a job's flags."""
    names = {*compat.variables_that_change_code(), *_CHANGE_CODE} & os.environ.keys()
    return tuple(f"{name}={os.environ[name]}" for name in sorted(names))


class TritonCompiler:
    """A process that compiles jobs with these `flags`, and ends with this object or this thread."""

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
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", *self._flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=_environment(self._folder),
            )
        weakref.finalize(self, _end, self._process)
        return self._process

    def _complaints(self) -> str:
        """The process's output, with its errors first, since MLIR buries them in pages of code."""
        with self._output.open(errors="replace") as file:
            output = file.read(_MOST_OUTPUT_BYTES)
        return "\n".join(dict.fromkeys(_COMPLAINT.findall(output))) or output


def _environment(folder: Path) -> dict[str, str]:
    """The compiling process's environment: the node's paths of tools, but no setting that changes code."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name.endswith("_PATH") or not (name.startswith("TRITON_") or name in _CHANGE_CODE)
    }
    return kept | dict.fromkeys(("TRITON_HOME", "TMPDIR"), str(folder))


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
