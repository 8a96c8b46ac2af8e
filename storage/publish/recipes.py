"""Says how to build each published config, for the solvers whose trials recorded that."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.rules import Recipe, Rule, read_recipe
from warptune.tasks.core.records import Entry, OperationRecord
from warptune.tasks.core.values import Value, as_key


class Recipes:
    """The recipes of current builds. One that depends on the geometry is given only for a geometry that had it."""

    def __init__(self, db: PerfDb, operations: Mapping[tuple[str, str], OperationRecord]) -> None:
        self._texts: dict[tuple[str | None, ...], str] = {}
        for subject, record in operations.items():
            for trial in db.trials(*subject) if record.has_recipes else ():
                if trial.recipe and trial.build == record.builds.get(trial.solver):
                    geometry = None if json.loads(trial.recipe).get("any_geometry") else trial.geometry
                    self._texts[*subject, trial.solver, trial.config, geometry] = trial.recipe
        self.defaults = {
            subject: self._of(*subject, record.default_solver, record.default_config)
            for subject, record in operations.items()
        }

    def in_entry(self, entry: Entry) -> Entry:
        recipe = self._of(entry.operation, entry.device, entry.solver, entry.config, entry.geometry)
        return replace(entry, recipe=recipe) if recipe else entry

    def in_rule(self, rule: Rule) -> Rule:
        subject = rule.operation, rule.device
        return rule._replace(
            choices=[one._replace(recipe=self._of(*subject, one.solver, one.config)) for one in rule.choices]
        )

    def _of(
        self, operation: str, device: str, solver: str, config: Mapping[str, Value], geometry: Any = None
    ) -> Recipe | None:
        if not self._texts:
            return None
        key = operation, device, solver, as_key(config)
        text = self._texts.get((*key, None)) or (geometry is not None and self._texts.get((*key, as_key(geometry))))
        return read_recipe(text or "")
