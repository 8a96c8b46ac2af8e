"""warptune: finds the fastest correct kernel for every problem size and device.

Names are imported on first use, so that `import warptune` costs nothing.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    # isort: off
    from warptune import kernels as kernels
    from warptune.dispatch import perf_dispatch as perf_dispatch
    from warptune.interception.serving import apply as apply
    from warptune.orchestrator.model.results import TuneResult as TuneResult
    from warptune.orchestrator.search.protocol import Candidate as Candidate
    from warptune.reporting.writing import Report as Report, report as report
    from warptune.storage.lookup.resolver import Answer as Answer
    from warptune.table import Table as Table, TableWarning as TableWarning, load as load
    from warptune.tasks.core.devices import Device as Device
    from warptune.tasks.core.errors import WarptuneError as WarptuneError
    from warptune.tasks.core.fields import Field as Field
    from warptune.tasks.core.records import Entry as Entry
    from warptune.tasks.core.values import Values as Values
    from warptune.tasks.recordings.operation import recorded as recorded
    from warptune.tasks.spec.array_files import read_array as read_array
    from warptune.tasks.spec.command import Command as Command
    from warptune.tasks.spec.operation import Operation as Operation, Out as Out, Work as Work
    from warptune.tasks.spec.solvers import (
        C as C,
        Cuda as Cuda,
        Hip as Hip,
        Launch as Launch,
        OpenCL as OpenCL,
        Python as Python,
        Skip as Skip,
    )
    from warptune.tasks.triton.solver import Triton as Triton
    from warptune.tasks.triton.solver import TritonLaunch as TritonLaunch
    from warptune.triton_decorator import tuned as tuned
    from warptune.tuning import bench as bench, tune as tune

_EXPORTS = {
    "dispatch": ["perf_dispatch"],
    "interception.serving": ["apply"],
    "orchestrator.model.results": ["TuneResult"],
    "orchestrator.search.protocol": ["Candidate"],
    "reporting.writing": ["Report", "report"],
    "storage.lookup.resolver": ["Answer"],
    "table": ["Table", "TableWarning", "load"],
    "tasks.core.devices": ["Device"],
    "tasks.core.errors": ["WarptuneError"],
    "tasks.core.fields": ["Field"],
    "tasks.core.records": ["Entry"],
    "tasks.core.values": ["Values"],
    "tasks.recordings.operation": ["recorded"],
    "tasks.spec.array_files": ["read_array"],
    "tasks.spec.command": ["Command"],
    "tasks.spec.operation": ["Operation", "Out", "Work"],
    "tasks.spec.solvers": ["C", "Cuda", "Hip", "Launch", "OpenCL", "Python", "Skip"],
    "tasks.triton.solver": ["Triton", "TritonLaunch"],
    "triton_decorator": ["tuned"],
    "tuning": ["bench", "tune"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("warptune")
    if name == "kernels":
        return importlib.import_module("warptune.kernels")
    if name not in _MODULE_OF:
        raise AttributeError(f"warptune has no {name!r}. It has: {', '.join(__all__)}")
    value = globals()[name] = getattr(importlib.import_module(f"warptune.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "kernels"]
