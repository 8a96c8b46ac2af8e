"""Trials as `show --trials` prints them: one at a time, since there may be millions."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import lru_cache
from typing import Any

from warptune.cli.terminal.layout import INDENT, styled
from warptune.cli.terminal.text import MISSING, choice, count, microjoules, microseconds, short_geometry
from warptune.storage.queries.selection import Operations, is_stale
from warptune.tasks.core.records import CacheMode, Trial
from warptune.tasks.core.values import from_key

_DETAIL_LINES = 5
_NAMES = [field.name for field in fields(Trial)]
_values = lru_cache(maxsize=4096)(from_key)


def to_json(trial: Trial, operations: Operations) -> dict[str, Any]:
    document = {name: getattr(trial, name) for name in _NAMES}
    document.update(geometry=_values(trial.geometry), config=_values(trial.config), stale=_is_stale(trial, operations))
    return document


def lines(trials: Iterable[Trial], operations: Operations) -> Iterator[str]:
    yield styled(f"{'status':13}  {'time':>8}  rank  operation, geometry, solver and config", "dim")
    device = None
    for trial in trials:
        if trial.device != device:
            device = trial.device
            yield styled(f"on {device}", "bold")
        yield _line(trial, operations)
        detail = trial.detail.expandtabs().splitlines()
        yield from (INDENT + line for line in detail[:_DETAIL_LINES])
        if len(detail) > _DETAIL_LINES:
            yield f"{INDENT}... and {count(len(detail) - _DETAIL_LINES, 'more line')}, which --json gives"


def _line(trial: Trial, operations: Operations) -> str:
    operation = operations.get((trial.operation, trial.device))
    geometry = short_geometry(_values(trial.geometry), operation.fields if operation else {})
    cache = "" if trial.cache == CacheMode.WARM else f"; {trial.cache}"
    energy = f"; {microjoules(trial.energy_uj)}" if trial.energy_uj else ""
    doubt = "; stale" if _is_stale(trial, operations) else "" if trial.checked else "; not checked by warptune"
    return (
        f"{trial.status:13}  {microseconds(trial.time_us):>8}  {MISSING if trial.rank is None else trial.rank:>4}  "
        f"{trial.operation} {geometry}  {choice(trial.solver, _values(trial.config))}{cache}{energy}"
        f"{_resources(trial)}{doubt}"
    )


def _resources(trial: Trial) -> str:
    if trial.registers is None:
        return ""
    return f"; {trial.registers} registers, {trial.spill_bytes or 0:,} B spilled, {trial.shared_bytes or 0:,} B shared"


def _is_stale(trial: Trial, operations: Operations) -> bool:
    return is_stale(operations, trial.operation, trial.device, trial.solver, trial.build, trial.checked)
