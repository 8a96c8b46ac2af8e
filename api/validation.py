"""Checks what a published file says against the spec as it is now."""

import copy
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from warptune.storage.lookup.resolver import Published, ReadOnly, choice_of, have_same_types
from warptune.storage.lookup.rules import Choice, Recipe, read_recipe
from warptune.tasks.builder.builds import Build, make_build
from warptune.tasks.core.devices import Device, Kind, local_devices, parse_device
from warptune.tasks.core.errors import OptionError, SetupError, SpecError, StorageError
from warptune.tasks.core.values import Scalar, Values
from warptune.tasks.spec.loading import load_spec, require_distinct_names
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import CompiledSolver, Solver
from warptune.tasks.spec.space import space_of
from warptune.tasks.triton.solver import Triton

SpecSource = str | os.PathLike[str] | Operation | Sequence[Operation]

_CONFIGS_TRIED = 10_000  # of each solver, for a geometry on which no default is valid
_FAULTS_LISTED = 5


def operations_of(source: SpecSource) -> list[Operation]:
    operations: list[Any]
    if isinstance(source, str | os.PathLike):
        operations = load_spec(source if isinstance(source, str) else Path(source))
    else:
        operations = list(source) if isinstance(source, Sequence) else [source]
    if not operations or not all(isinstance(operation, Operation) for operation in operations):
        raise OptionError(f"spec must be a file, a built-in's name, or one or more wt.Operations, not {source!r}.")
    require_distinct_names(operations, "spec")
    return operations


def current_specs(source: SpecSource, published: Published) -> dict[str, "CurrentSpec"]:
    operations = operations_of(source)
    if not any(operation.name in published.operations for operation in operations):
        raise OptionError(
            f"the spec defines {', '.join(operation.name for operation in operations)}, but {published.name} holds "
            f"{', '.join(published.operations)}. Give the spec that it was tuned with."
        )
    return {operation.name: CurrentSpec(operation) for operation in operations}


def local_device(name: str) -> Device:
    """This machine's device of that name, or else of that kind."""
    platform = parse_device(name).platform
    alike = local_devices([platform.kind])
    if not alike:
        lacking = platform.name if platform.kind else "platform for it"
        raise SetupError(
            f"the config is for {name}, and this machine has no {lacking}. Load the table without a device."
        )
    return next((device for device in alike if device.id == name), alike[0])


class CurrentSpec:
    """An operation as it is now, against which look-ups check entries: a `resolver.SpecCheck`."""

    def __init__(self, operation: Operation) -> None:
        self.operation, self.fields = operation, operation.fields
        self._solvers = {solver.name: solver for solver in operation.solvers}
        self._spaces = {solver.name: space_of(solver) for solver in operation.solvers}
        self._builds: dict[tuple[str, Kind, str], Build | None] = {}
        self._doubts: dict[str, str] = {}  # by solver: why its build is unknown

    def runs_on(self, device: str) -> bool:
        return any(solver.runs_on(parse_device(device).kind) for solver in self.operation.solvers)

    def fault(self, device: str, geometry: dict[str, Scalar], choice: Choice) -> str:
        solver, g = self._solvers.get(choice.solver), Values(geometry)
        if solver is None or not solver.runs_on(parse_device(device).kind):
            return f"is stale, since the spec has no solver {choice.solver!r} for this kind of device"
        if choice.build and (build := self._build(solver, parse_device(device))) and build.id != choice.build:
            return f"is stale, since the code, flags or compiler of {solver.name!r} have changed"
        if solver.refusal(parse_device(device), g):
            return f"is inapplicable, since `applies` of {solver.name!r} rejects the geometry"
        if self._spaces[solver.name].index(choice.config) is None:
            space = "configs" if solver.configs else "params"
            return f"is not valid, since its config is outside the {space} of {solver.name!r}"
        if solver.refusal(parse_device(device), g, Values(choice.config)):
            return f"is not valid, since `valid` of {solver.name!r} rejects it"
        build = self._build(solver, parse_device(device)) if isinstance(solver, Triton) and solver.pruning else None
        if build and build.constraint.is_pruned(g, Values(choice.config)):
            return f"is not valid, since the kernel of {solver.name!r} prunes it"
        return ""

    def defaults(self, device: str, geometry: dict[str, Scalar], preferred: str | None) -> Iterator[Choice]:
        """Each solver's default, and then other configs, in case `valid` rejects them all."""
        solvers = [solver for solver in self.operation.solvers if solver.runs_on(parse_device(device).kind)]
        solvers.sort(key=lambda solver: solver.name != preferred)
        for solver in solvers or self.operation.solvers[:1]:
            yield Choice(solver.name, "", ReadOnly(solver.default))
        for solver in solvers:
            if (solver.valid or solver.configs) and not solver.refusal(parse_device(device), Values(geometry)):
                space = self._spaces[solver.name]
                for index in islice(space.shuffled("default"), _CONFIGS_TRIED):
                    yield Choice(solver.name, "", ReadOnly(space.config(index)))

    def recipe(self, device: str, geometry: dict[str, Scalar], choice: Choice) -> Recipe | None:
        solver, target = self._solvers.get(choice.solver), parse_device(device)
        if not (isinstance(solver, CompiledSolver) and solver.has_recipes and solver.runs_on(target.kind)):
            return None
        build, index = self.build_on(solver.name, target), self._spaces[solver.name].index(choice.config)
        return read_recipe(build.recipe(Values(geometry), index)) if build and index is not None else None

    def build_on(self, solver: str, device: Device) -> Build | None:
        """The source against which answers are checked, whatever has since happened to its files."""
        if build := copy.copy(self._build(self._solvers[solver], device)):
            build.device = device
        return build

    def problems(self, published: Published, devices: Sequence[str]) -> list[str]:
        name = self.operation.name
        keys = [key for key in published.index if key[0] == name and key[1] in devices]
        faults = Counter(self._entry_fault(published, key) for key in keys)
        del faults[""]
        problems = [
            f"Entries of {solver!r} are used without knowing whether they are stale: {why}"
            for solver, why in self._doubts.items()
        ]
        if faults:
            listed = "; ".join(f"{fault} ({count})" for fault, count in faults.most_common(_FAULTS_LISTED))
            problems.append(
                f"{published.name}: {faults.total()} of {len(keys)} entries of {name} fall back to the default. "
                f"An entry {listed}. Tune and publish again."
            )
        return problems

    def _entry_fault(self, published: Published, key: tuple[str, ...]) -> str:
        if not have_same_types(self.fields, published.operations[key[0]].on(key[1]).fields):
            return "is stale, since the fields have changed"
        try:
            row = published.index[key]
            return self.fault(row["device"], row["geometry"], choice_of(row))
        except StorageError:
            return "is damaged"

    def _build(self, solver: Solver, device: Device) -> Build | None:
        """A solver's build for an architecture, or None on a machine that lacks its compiler or source."""
        if (key := (solver.name, device.kind, device.arch)) not in self._builds:
            try:
                self._builds[key] = make_build(self.operation, solver, device)
            except (SetupError, SpecError) as error:
                self._builds[key], self._doubts[solver.name] = None, str(error)
        return self._builds[key]
