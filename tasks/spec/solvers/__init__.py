"""The kinds of solver that a spec may list."""

from warptune.tasks.spec.solvers.base import Skip, Solver, callers_folder, defines_of
from warptune.tasks.spec.solvers.compiled import C, CompiledSolver
from warptune.tasks.spec.solvers.launched import Cuda, Hip, Launch, LaunchedSolver, OpenCL
from warptune.tasks.spec.solvers.python import Python

__all__ = [
    "C",
    "CompiledSolver",
    "Cuda",
    "Hip",
    "Launch",
    "LaunchedSolver",
    "OpenCL",
    "Python",
    "Skip",
    "Solver",
    "callers_folder",
    "defines_of",
]
