"""warptune: finds the fastest correct kernel for every problem size and device.

Names are imported on first use, so that `import warptune` costs nothing.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from warptune import kernels as kernels
    from warptune.dispatch import perf_dispatch as perf_dispatch
    from warptune.orchestrator.model.results import TuneResult as TuneResult
    from warptune.orchestrator.search.protocol import Candidate as Candidate
    from warptune.storage.lookup.resolver import Answer as Answer
    from warptune.table import Table as Table
    from warptune.table import TableWarning as TableWarning
    from warptune.table import load as load
    from warptune.tasks.core.devices import Device as Device
    from warptune.tasks.core.errors import WarptuneError as WarptuneError
    from warptune.tasks.core.fields import Field as Field
    from warptune.tasks.core.records import Entry as Entry
    from warptune.tasks.core.values import Values as Values
    from warptune.tasks.spec.array_files import read_array as read_array
    from warptune.tasks.spec.command import Command as Command
    from warptune.tasks.spec.operation import Operation as Operation
    from warptune.tasks.spec.operation import Out as Out
    from warptune.tasks.spec.operation import Work as Work
    from warptune.tasks.spec.solvers import C as C
    from warptune.tasks.spec.solvers import Cuda as Cuda
    from warptune.tasks.spec.solvers import Launch as Launch
    from warptune.tasks.spec.solvers import Python as Python
    from warptune.tasks.spec.solvers import Skip as Skip
    from warptune.tasks.triton.solver import Triton as Triton
    from warptune.triton_decorator import tuned as tuned
    from warptune.tuning import bench as bench
    from warptune.tuning import tune as tune

_HOMES = {
    "Answer": "storage.lookup.resolver",
    "C": "tasks.spec.solvers",
    "Candidate": "orchestrator.search.protocol",
    "Command": "tasks.spec.command",
    "Cuda": "tasks.spec.solvers",
    "Device": "tasks.core.devices",
    "Entry": "tasks.core.records",
    "Field": "tasks.core.fields",
    "Launch": "tasks.spec.solvers",
    "Operation": "tasks.spec.operation",
    "Out": "tasks.spec.operation",
    "Python": "tasks.spec.solvers",
    "Skip": "tasks.spec.solvers",
    "Table": "table",
    "TableWarning": "table",
    "Triton": "tasks.triton.solver",
    "TuneResult": "orchestrator.model.results",
    "Values": "tasks.core.values",
    "WarptuneError": "tasks.core.errors",
    "Work": "tasks.spec.operation",
    "load": "table",
    "bench": "tuning",
    "perf_dispatch": "dispatch",
    "read_array": "tasks.spec.array_files",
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
