"""What the scheduler asks its shell to do. A bare `Trial` or `Final` among them is to be stored."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.scheduling.state import SearchPlan
from warptune.storage.queries.history import History
from warptune.tasks.builder.builds import Build, Macros
from warptune.tasks.core.records import Final, Section, Trial
from warptune.tasks.runner.messages import Batch


class Compile(NamedTuple):
    """Compile one config. Answered by `on_compiled`."""

    build: Build
    defines: Macros
    config: int


class Prepare(NamedTuple):
    """Make a problem's inputs and reference. Answered by `on_prepared` or `on_geometry_failed`."""

    problem: Problem
    seed: int


class Forget(NamedTuple):
    """Free a problem's datasets."""

    problem: Problem


class Dispatch(NamedTuple):
    """Send a batch to a rank. Answered by `on_report`, until one is the last, or by `on_rank_down`."""

    rank: int
    batch: Batch
    gang: tuple[int, ...] = ()  # for a trial that takes several devices: all of their ranks, `rank` first


class FitModel(NamedTuple):
    """Run a strategy's job, off the driver's loop. Answered by `on_model_fitted`."""

    plan: SearchPlan
    job: Callable[[], object]


class Retire(NamedTuple):
    """End a rank for good."""

    rank: int


class CopyTrial(NamedTuple):
    """Store an old trial again, with `changes`."""

    history: History
    row: int
    changes: Mapping[str, Any]


class ProgramTrial(NamedTuple):
    """Store a trial, and its sections under the id that it gets."""

    trial: Trial
    sections: tuple[Section, ...]


SchedulerCommand = Compile | Prepare | Forget | Dispatch | FitModel | Retire | CopyTrial | ProgramTrial | Trial | Final
