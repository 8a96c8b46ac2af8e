"""Runs a tuner as a user's first run would be: in a new process, with empty caches."""

import os
import shlex
import subprocess
import sys
import time

CACHES = ("WARPTUNE_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "POCL_CACHE_DIR")


def timed_run(caches, *arguments, given="", allowed=(0,)):
    """Gives Python's stdout and its wall time. `caches` is a new folder. Progress and errors pass through."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | dict.fromkeys(CACHES, str(caches))
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    ) as process:
        try:
            out = process.communicate(given)[0]
        except KeyboardInterrupt:  # the tuner got it too, and now saves and says how far it came
            sys.exit(f"{process.communicate()[0]}\n{shlex.join(command)} was interrupted")
    if process.returncode not in allowed or not out:
        sys.exit(f"{out}\n{shlex.join(command)} ended with status {process.returncode}")
    return out, time.perf_counter() - started
