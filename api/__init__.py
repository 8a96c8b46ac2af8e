"""warptune: finds the fastest correct kernel for every problem size and device.

Names are imported on first use, so that `import warptune` costs nothing.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from warptune import kernels as kernels
    from warptune.dispatch import perf_dispatch as perf_dispatch
    from warptune.orchestrator.results import TuneResult as TuneResult
    from warptune.orchestrator.search.protocol import Candidate as Candidate
    from warptune.storage.lookup import Answer as Answer
    from warptune.table import Table as Table
    from warptune.table import TableWarning as TableWarning
    from warptune.table import load as load
    from warptune.tasks.array_files import read_array as read_array
    from warptune.tasks.devices import Device as Device
    from warptune.tasks.errors import WarptuneError as WarptuneError
    from warptune.tasks.fields import Field as Field
    from warptune.tasks.programs.command import Command as Command
    from warptune.tasks.records import Entry as Entry
    from warptune.tasks.solvers import C as C
    from warptune.tasks.solvers import Cuda as Cuda
    from warptune.tasks.solvers import Launch as Launch
    from warptune.tasks.solvers import Python as Python
    from warptune.tasks.solvers import Skip as Skip
    from warptune.tasks.spec import Operation as Operation
    from warptune.tasks.spec import Out as Out
    from warptune.tasks.spec import Work as Work
    from warptune.tasks.triton.solver import Triton as Triton
    from warptune.tasks.values import Values as Values
    from warptune.triton_decorator import tuned as tuned
    from warptune.tuning import bench as bench
    from warptune.tuning import tune as tune

_HOMES = {
    "Answer": "storage.lookup",
    "C": "tasks.solvers",
    "Candidate": "orchestrator.search.protocol",
    "Command": "tasks.programs.command",
    "Cuda": "tasks.solvers",
    "Device": "tasks.devices",
    "Entry": "tasks.records",
    "Field": "tasks.fields",
    "Launch": "tasks.solvers",
    "Operation": "tasks.spec",
    "Out": "tasks.spec",
    "Python": "tasks.solvers",
    "Skip": "tasks.solvers",
    "Table": "table",
    "TableWarning": "table",
    "Triton": "tasks.triton.solver",
    "TuneResult": "orchestrator.results",
    "Values": "tasks.values",
    "WarptuneError": "tasks.errors",
    "Work": "tasks.spec",
    "load": "table",
    "bench": "tuning",
    "perf_dispatch": "dispatch",
    "read_array": "tasks.array_files",
    "tune": "tuning",
    "tuned": "triton_decorator",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("warptune")
    if name == "kernels":
        return importlib.import_module("warptune.kernels")
    if name not in _HOMES:
        raise AttributeError(f"warptune has no {name!r}. It has: {', '.join(_HOMES)}")
    value = globals()[name] = getattr(importlib.import_module(f"warptune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__", "kernels"]
