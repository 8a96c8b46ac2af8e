import os
import subprocess
import sys

import pytest


@pytest.fixture
def warptune(tmp_path):
    """Runs the command line in a process of its own, in `tmp_path`."""

    def run(*arguments, status=0, env=None, python=(), **options):
        done = subprocess.run(
            [sys.executable, *python, "-m", "warptune.cli", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"} | (env or {}),
            encoding="utf-8",
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in (done.stderr or "")
        return done

    return run
