"""What a run tells whoever is watching, while it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True, slots=True, kw_only=True)
class RankProgress:
    """What one rank is doing."""

    rank: int
    host: str
    device: str
    activity: str  # "idle", "restarting", "released", "left: WHY", or the geometry, solver and config that it is on
    trials: int
    busy: float  # share of its time so far, from 0 to 1
    silent_s: float = 0.0  # since its latest report, while it has work
    left: bool = False  # for a fault, which `activity` gives


@dataclass(frozen=True, slots=True, kw_only=True)
class GeometryProgress:
    """How far one geometry's search has come."""

    operation: str
    device: str
    geometry: str  # as text, without the fields that have their default
    state: str  # "searching", "final", "done" or "failed"
    done: int
    planned: int
    best: str  # solver and config, as text; empty until one works
    best_us: float | None
    default_us: float | None
    points: float = 0.0  # of one call, if the operation's `work` gives them


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """A run at one moment."""

    phase: str  # "starting", "tuning", "compiling" (--compile-only) or "saving"
    elapsed_s: float
    left_s: float | None = None
    planned: int = 0  # trials, those reused included; with --compile-only, binaries
    done: int = 0
    measured: int = 0
    reused: int = 0
    compiled: int = 0
    cached: int = 0  # binaries found in the cache
    compilers: int = 0
    compiles_per_s: float = 0.0  # both rates are over the last few seconds
    trials_per_s: float = 0.0
    geometries_total: int = 0
    geometries_done: int = 0
    failures: Mapping[str, int] = field(default_factory=dict)  # by status
    nodes: int = 0  # of a joined cluster, that have what the run needs
    nodes_in_use: int = 0
    waiting_for: str = ""  # what the run lacks, while it queues
    ranks: tuple[RankProgress, ...] = ()
    geometries: tuple[GeometryProgress, ...] = ()  # the open ones, then the latest finished; not all of a large run


class Observer(Protocol):
    """Hears of a run's progress, on the thread that called `tune`."""

    def note(self, text: str) -> None:
        """Takes a `text` that the user should see, such as that a solver was skipped. Each comes once."""

    def progress(self, progress: Progress) -> None:
        """Takes a report of `progress`, up to four times a second."""
