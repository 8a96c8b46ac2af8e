"""Builds libcuda, libcublas and libnvidia-ml, whose functions only pass their name and arguments on to Python."""

import functools
import hashlib
import importlib.util
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from support.stub_gpu import CACHE, HERE

MOST_ARGUMENTS = 24

# Every argument is an integer or a pointer, and reading more than were passed does no harm.
_DRIVER = """
long (*stub_handler)(const char*, long*);
int PyGILState_Ensure(void), PyRun_SimpleString(const char*);
void PyGILState_Release(int);
int stub_closed;  // Python is shutting down

long stub_call(const char* name, long* arguments) {
  if (stub_closed) return 0;
  if (!stub_handler) {
    const int state = PyGILState_Ensure();
    PyRun_SimpleString("exec('''import os, sys; sys.path.append(os.environ['STUB_GPU_TESTS'])\\n"
                       "from support.stub_gpu import hooks; sys.path.pop(); hooks.connect()''', {})");
    PyGILState_Release(state);
  }
  return stub_handler(name, arguments);
}
"""
_WORDS = [f"a{n}" for n in range(MOST_ARGUMENTS)]
_FORWARD = f"""
long stub_call(const char*, long*);
#define FORWARD(f) long f(long {", long ".join(_WORDS)}) {{ return stub_call(#f, (long[]){{{", ".join(_WORDS)}}}); }}
"""


@functools.cache
def build():
    """Gives their folder. Its runtime.json says where each function lies in CuPy's copy of the CUDA runtime."""
    backends = Path(importlib.util.find_spec("cupy_backends").origin).parent
    runtime, cublas = (next(backends.glob(f"cuda/{name}.*.so")) for name in ("api/runtime", "libs/cublas"))
    driver, nvml, blas = (_functions(f"{name}_api.py") for name in ("cuda", "nvml", "cublas"))
    wheel = next(backends.parent.glob("cupy_cuda*.dist-info")).name
    key = repr([driver, nvml, blas, Path(__file__).read_text(), runtime.name, wheel])
    folder = CACHE / f"libraries-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=CACHE))
        _link(scratch, "libcuda.so.1", driver, _DRIVER)
        _link(scratch, "libnvidia-ml.so.1", nvml)
        wanted = re.findall(r" (cublas\w+)@", _symbols(cublas, "--dynamic", "--undefined-only"))
        major = re.match(r"cupy_cuda(\d+)", wheel)[1]
        _link(scratch, f"libcublas.so.{major}", {*blas, *wanted})
        _link(scratch, f"libcublasLt.so.{major}", [])
        offsets = re.findall(r"^(\w+) [tT] (cuda[A-Z]\w+|PyInit_runtime)$", _symbols(runtime), re.MULTILINE)
        (scratch / "runtime.json").write_text(json.dumps({name: int(offset, 16) for offset, name in offsets}))
        try:
            os.rename(scratch, folder)
        except OSError:  # another process was quicker
            assert folder.exists()
    return folder


def _functions(file):
    return sorted(set(re.findall(r"\b((?:cu|nvml)[a-z]*[A-Z]\w+)(?=[(,]| =)", (HERE / file).read_text())))


def _symbols(library, *options):
    return subprocess.check_output(["nm", *options, library], text=True)


def _link(folder, name, functions, more=""):
    source = more + _FORWARD + "".join(f"FORWARD({function})\n" for function in functions)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver", "-x", "c", "-", "-o", name]
    needed = [] if more else ["-x", "none", "libcuda.so.1"]
    subprocess.run([*command, *needed], input=source, text=True, cwd=folder, check=True)
