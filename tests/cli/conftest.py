import os
import subprocess
import sys

import pytest

from support import fork_server


@pytest.fixture
def warptune(tmp_path):
    """Runs the command line in a process of its own, in `tmp_path`."""

    def run(*arguments, status=0, env=None, python=(), **options):
        arguments, environment = list(map(str, arguments)), os.environ | (env or {})
        if not (python or options) and fork_server.suits(environment):
            done = fork_server.run(arguments, tmp_path, environment)
        else:
            done = subprocess.run(
                [sys.executable, *python, "-m", "warptune.cli", *arguments],
                cwd=tmp_path,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"} | (env or {}),
                encoding="utf-8",
                **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
            )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in (done.stderr or "")
        return done

    return run
