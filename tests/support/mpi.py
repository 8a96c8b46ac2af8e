import importlib.util
import shutil

import pytest

from warptune.tasks.programs.processes import search_path

needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpiexec", path=search_path()) and importlib.util.find_spec("mpi4py")),
    reason="needs mpiexec, beside Python or on PATH, and mpi4py: pip install mpich mpi4py",
)
