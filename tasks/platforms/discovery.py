"""Asks a driver about its devices from a child process, since a process that has started one can no longer fork."""

import contextlib
import os
import re
import sys
from typing import Any


def answer_of_script(*arguments: str) -> list[Any] | None:
    """The list that Python prints last when it is run with these arguments. None if it cannot be run."""
    import ast
    import subprocess

    # In a frozen or embedding program, `sys.executable` is that program.
    if re.match("python|pypy", os.path.basename(sys.executable or "")):
        with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, SyntaxError):
            command = [sys.executable, "-P", *arguments]
            child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60)
            return list(ast.literal_eval(child.stdout.rpartition(b"\n")[2].decode()))
    return None
