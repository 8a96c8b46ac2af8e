"""warptune: finds the fastest correct kernel for every problem size and device.

Names are imported on first use, so that `import warptune` costs nothing.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    # isort: off
    from warptune import kernels as kernels
    from warptune.database.comparing import DiffResult as DiffResult, diff as diff
    from warptune.database.merging import merge as merge
    from warptune.database.opening import Database as Database, open as open
    from warptune.database.publishing import GateError as GateError, PublishResult as PublishResult, publish as publish
    from warptune.dispatch import perf_dispatch as perf_dispatch
    from warptune.interception.serving import apply as apply
    from warptune.kernels import Kernel as Kernel
    from warptune.orchestrator.model.results import TuneResult as TuneResult, Unsolved as Unsolved, Winner as Winner
    from warptune.orchestrator.monitoring.progress import (
        GeometryProgress as GeometryProgress,
        Observer as Observer,
        Progress as Progress,
        RankProgress as RankProgress,
    )
    from warptune.orchestrator.search.protocol import (
        Candidate as Candidate,
        Hint as Hint,
        Search as Search,
        SearchProblem as SearchProblem,
        Strategy as Strategy,
    )
    from warptune.reporting.writing import Report as Report, report as report
    from warptune.storage.lookup.resolver import Answer as Answer
    from warptune.storage.merge import MergeResult as MergeResult
    from warptune.storage.queries.diff import Change as Change
    from warptune.table import Table as Table, TableWarning as TableWarning, load as load
    from warptune.tasks.core.devices import Device as Device
    from warptune.tasks.core.errors import (
        ClusterError as ClusterError,
        StorageWarning as StorageWarning,
        WarptuneError as WarptuneError,
    )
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
    from warptune.tasks.spec.space import Space as Space
    from warptune.tasks.triton.solver import Triton as Triton
    from warptune.tasks.triton.solver import TritonLaunch as TritonLaunch
    from warptune.triton_decorator import tuned as tuned
    from warptune.tuning import bench as bench, tune as tune

_EXPORTS = {
    "database.comparing": ["DiffResult", "diff"],
    "database.merging": ["merge"],
    "database.opening": ["Database", "open"],
    "database.publishing": ["GateError", "PublishResult", "publish"],
    "dispatch": ["perf_dispatch"],
    "interception.serving": ["apply"],
    "kernels": ["Kernel"],
    "orchestrator.model.results": ["TuneResult", "Unsolved", "Winner"],
    "orchestrator.monitoring.progress": ["GeometryProgress", "Observer", "Progress", "RankProgress"],
    "orchestrator.search.protocol": ["Candidate", "Hint", "Search", "SearchProblem", "Strategy"],
    "reporting.writing": ["Report", "report"],
    "storage.lookup.resolver": ["Answer"],
    "storage.merge": ["MergeResult"],
    "storage.queries.diff": ["Change"],
    "table": ["Table", "TableWarning", "load"],
    "tasks.core.devices": ["Device"],
    "tasks.core.errors": ["ClusterError", "StorageWarning", "WarptuneError"],
    "tasks.core.fields": ["Field"],
    "tasks.core.records": ["Entry"],
    "tasks.core.values": ["Values"],
    "tasks.recordings.operation": ["recorded"],
    "tasks.spec.array_files": ["read_array"],
    "tasks.spec.command": ["Command"],
    "tasks.spec.operation": ["Operation", "Out", "Work"],
    "tasks.spec.solvers": ["C", "Cuda", "Hip", "Launch", "OpenCL", "Python", "Skip"],
    "tasks.spec.space": ["Space"],
    "tasks.triton.solver": ["Triton", "TritonLaunch"],
    "triton_decorator": ["tuned"],
    "tuning": ["bench", "tune"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF.keys() - {"open"})  # `import *` must not replace the built-in


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("warptune")
    if name == "kernels":
        return importlib.import_module("warptune.kernels")
    if name not in _MODULE_OF:
        raise AttributeError(f"warptune has no {name!r}. It has: {', '.join(sorted(_MODULE_OF))}")
    value = globals()[name] = getattr(importlib.import_module(f"warptune.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_MODULE_OF, "__version__", "kernels"]
