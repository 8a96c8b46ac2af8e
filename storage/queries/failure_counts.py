"""How a perf-db's trials ended: counts by solver and status, and failures by cause. Holds few trials in memory."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

import pyarrow as pa

from warptune.storage.db.perfdb import UNTIMED, PerfDb
from warptune.storage.db.scanner import batches
from warptune.storage.db.schema import TRIALS, WRONG, to_values
from warptune.storage.queries.selection import Selection, Wanted, is_stale
from warptune.tasks.core.records import HOST_BOUND, Status, cause_of, without_numbers

NO_FAILURES = frozenset({Status.OK, Status.TOO_SLOW, UNTIMED})
_KEY = ("operation", "device", "geometry", "solver", "build", "status", "objective")
_TEXTS = (*_KEY, "config", "detail")
_MOST_CAUSES = 20_000


@dataclass(slots=True, kw_only=True)
class Cause:
    """A group of trials that failed with the same message, and the first of them."""

    operation: str
    solver: str
    status: str
    cause: str
    count: int = 0
    device: str
    geometry: str
    config: str
    detail: str


@dataclass(slots=True)
class Outcomes:
    """Counts of the trials of current builds. A failure that an edit has since mended counts only as stale."""

    statuses: defaultdict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By operation and solver."""
    tried: set[tuple[str, str, str]] = field(default_factory=set)
    """The operations, devices and geometries that have a trial for the selected objective."""
    causes: list[Cause] = field(default_factory=list)  # most common first. Past a limit, new ones are not kept
    host_bound: set[tuple[str, str]] = field(default_factory=set)
    """The operations and solvers of which some times include the host's."""
    stale: int = 0

    @property
    def trials(self) -> int:
        return sum(counts.total() for counts in self.statuses.values())

    def with_status(self, status: str) -> int:
        return sum(counts[status] for counts in self.statuses.values())

    @property
    def failed(self) -> int:
        return sum(map(failures_in, self.statuses.values()))


def failures_in(statuses: Counter[str]) -> int:
    return sum(count for status, count in statuses.items() if status not in NO_FAILURES)


def outcomes(db: PerfDb, selection: Selection, wanted: Wanted) -> Outcomes:
    found, causes = Outcomes(), dict[tuple[str, ...], Cause]()
    for stream in (WRONG, TRIALS):
        for _, table in batches(db.scan(stream, _TEXTS, _TEXTS)):
            keys = list(zip(*(to_values(table[name]) for name in _KEY), strict=True))
            failing = set()
            details = to_values(table["detail"])
            host_bound = {key for key, detail in zip(keys, details, strict=True) if detail == HOST_BOUND}
            for key, count in Counter(keys).items():
                operation, device, geometry, solver, build, status, objective = key
                if not wanted(operation, device, geometry):
                    continue
                if is_stale(selection.operations, operation, device, solver, build):
                    found.stale += count
                    continue
                found.statuses[operation, solver][status] += count
                if status != UNTIMED and objective == selection.objective(operation, device):
                    found.tried.add((operation, device, geometry))
                if key in host_bound:
                    found.host_bound.add((operation, solver))
                if status not in NO_FAILURES:
                    failing.add(key)
            if failing:
                _add_causes(causes, table, [key[:6] if key in failing else None for key in keys])
    db.report_lost((WRONG, TRIALS))
    found.causes = sorted(causes.values(), key=lambda one: (-one.count, one.operation, one.solver, one.cause))
    return found


def _add_causes(causes: dict[tuple[str, ...], Cause], table: pa.Table, keys: list[tuple[str, ...] | None]) -> None:
    for key, config, detail in zip(keys, to_values(table["config"]), to_values(table["detail"]), strict=True):
        if key is None:
            continue
        operation, device, geometry, solver, _, status = key
        group = (operation, solver, status, _kind(status, detail))
        if group not in causes:
            if len(causes) >= _MOST_CAUSES:
                continue
            causes[group] = Cause(
                operation=operation,
                solver=solver,
                status=status,
                cause=cause_of(status, detail),
                device=device,
                geometry=geometry,
                config=config,
                detail=detail,
            )
        causes[group].count += 1


@lru_cache(maxsize=4096)
def _kind(status: str, detail: str) -> str:
    return without_numbers(cause_of(status, detail))
