"""A published table and its rules as source code with no dependency. docs/from-c.md describes both formats."""

import os
from typing import Any

from warptune.storage.db.locations import locate
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.resolver import matching_devices
from warptune.storage.publish.codegen.c_header import render_c_header
from warptune.storage.publish.codegen.model import MARK, caution, operation_tables
from warptune.storage.publish.codegen.python_module import render_python
from warptune.storage.publish.gate import Release, all_held_back, present_contents, require_not_wrong_since, selected
from warptune.storage.publish.heuristics.learning import Learnt, learn
from warptune.storage.publish.recipes import Recipes
from warptune.storage.queries.diff import diff
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.errors import OptionError, StorageError, suggest

RENDERERS = {"c-header": render_c_header, "python": render_python}


def prepare_code(
    db: PerfDb,
    path: str | os.PathLike[str],
    format: str,
    *,
    force: bool = False,
    max_configs: int | None = None,
    rule: str | None = None,
    operation: str | None = None,
    device: str | None = None,
) -> Release:
    """Prepares a release as C or Python source. Code holds no times, so the gate compares nothing."""
    if not force and (present := present_contents(locate(path))) and MARK.encode() not in present[:200]:
        raise StorageError(f"{path} was not replaced, since `publish` did not write it as code. --force replaces it.")
    selection = Selection(db)
    offered, held_back = selected(db, selection, path, force)
    # Learnt from everything, so that the rules are those of the JSON file.
    learnt = learn(db, selection, offered, max_configs, rule, held_back)
    wanted = _subjects(list(selection.operations), operation, device)
    parts: list[Any] = [learnt.entries, learnt.rules, learnt.reports, learnt.limits]
    kept: list[Any] = [[one for one in part if (one.operation, one.device) in wanted] for part in parts]
    learnt = Learnt._make([*kept, learnt.barred])
    held_back = [entry for entry in held_back if (entry.operation, entry.device) in wanted]
    if held_back and not learnt.entries:
        raise all_held_back(held_back, path)
    if not force:
        require_not_wrong_since(db, learnt.entries, path)
    records = {subject: selection.operations[subject] for subject in wanted}
    recipes = Recipes(db, records)
    entries, rules = list(map(recipes.in_entry, learnt.entries)), list(map(recipes.in_rule, learnt.rules))
    written = operation_tables(records.values(), entries, rules, recipes.defaults)
    return Release(
        path=locate(path),
        data=RENDERERS[format](written).encode(),
        entries=len(learnt.entries),
        diff=diff([], learnt.entries),
        objections=(),
        is_compared=False,
        held_back=held_back,
        warnings=[caution(table) for table in written if table.conditional],
        reports=learnt.reports,
        limits=learnt.limits,
    )


def _subjects(known: list[tuple[str, str]], operation: str | None, device: str | None) -> list[tuple[str, str]]:
    named = [one for one in known if operation in (None, one[0])]
    if not named:
        raise OptionError(f"--operation: there is no {operation!r}. {suggest(str(operation), dict(known))}")
    devices = matching_devices(device, {one[1] for one in named})
    wanted = [one for one in named if one[1] in devices]
    if not wanted:
        raise OptionError(f"--device: there is no {device!r}. {suggest(str(device), {one[1]: 0 for one in named})}")
    return wanted
