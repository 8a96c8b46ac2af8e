"""Calls a solver's `prepare`: on a rank, for a caller, and in the driver, which needs only the types."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import address_of
from warptune.tasks.arrays.tensors import as_tensor, is_tensor
from warptune.tasks.core.dtypes import is_array
from warptune.tasks.core.errors import SpecError, suggest
from warptune.tasks.core.values import Values
from warptune.tasks.spec.dataset import RECHECK_SEED, SEARCH_SEED, Dataset, make_dataset
from warptune.tasks.spec.dataset.arguments import as_dataset
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.shape_inference import ArraySpec, FakeGenerator, Specs, dataset_specs, infer_array_specs
from warptune.tasks.spec.solvers import Solver

_SMALL_BYTES = 1 << 20  # the driver keeps such arrays, which routing tables are made from, for many geometries


class Arguments(Mapping[str, Any]):
    """What `prepare` gets as `a`. A value is fetched when it is first read, since that may be a copy from a GPU."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Any], address: Callable[[str], int]) -> None:
        self._names, self._fetch, self._address = list(names), fetch, address
        self.fetched: dict[str, Any] = {}
        self.gave_address = False

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self.fetched:
            self.fetched[name] = self._fetch(name)
        return self.fetched[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def address(self, name: str) -> int:
        """Where an array starts in the device's memory."""
        if name not in self._names:
            raise SpecError(f"{name!r} is no argument. {suggest(name, self._names)}")
        address, self.gave_address = self._address(name), True
        return address


@dataclass(frozen=True, slots=True)
class Derived:
    """What `prepare` returned."""

    names: tuple[str, ...]
    aliases: Mapping[str, str]  # for those that are an array of the operation itself, its name
    values: Mapping[str, Any]  # of the others

    def as_dataset(self, operation: Operation, solver: Solver) -> Dataset:
        return as_dataset(f"solver {solver.name!r}: prepare's", self.values, operation.keep_strides)

    def merged(self, arguments: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """The kernel's arguments, given `own` in place of `values`. Replaced ones keep their positions."""
        new = {name: arguments[self.aliases[name]] if name in self.aliases else own[name] for name in self.names}
        return {**arguments, **new}


def derive(solver: Solver, g: Values, c: Values, a: Arguments, written: Collection[str]) -> Derived:
    """Calls `prepare`. `written` names arguments that the kernel is known to write."""
    given = solver.prepared(g, c, a)
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise solver.error(f"prepare must return a dict of the arguments to add or replace, not {given!r:.80}.")
    arrays = {name: value for name, value in a.fetched.items() if is_array(value)}
    names = {id(value): name for name, value in arrays.items()}
    aliases = {name: names[id(value)] for name, value in given.items() if id(value) in names}
    values = {name: value for name, value in given.items() if name not in aliases}
    for name, value in values.items():
        if name in written and name not in aliases.values():
            raise solver.error(
                f"prepare replaces {name!r}, which the kernel must write. Give the new one another name."
            )
        for other in written:
            if _shares_memory(value, arrays.get(other)):
                raise solver.error(
                    f"prepare's {name!r} is a view of {other!r}, which the kernel writes, and would become a copy. "
                    f"Give a[{other!r}] itself, and an offset."
                )
    return Derived(tuple(given), aliases, values)


def host_value(operation: Operation, value: Any) -> Any:
    """An argument of a dataset as `prepare` gets it on the host."""
    if not is_array(value):
        return value
    array = np.zeros(value.shape, value.dtype) if isinstance(value, Out) else value.view()
    array.flags.writeable = False
    return as_tensor(array) if operation.arrays == "torch" else array


@lru_cache(4096)
def argument_specs(operation: Operation, g: Values) -> list[Specs]:
    """The types of a geometry's arguments: one set if only arrays' values are random, else one for each dataset."""
    if (known := operation.known_specs(g)) is not None:
        return [known]
    if not operation.check_arguments and (inferred := infer_array_specs(operation, g)):
        return [inferred]
    return [specs for specs, _ in _outlines(operation, g)]


def prepared_specs(operation: Operation, solver: Solver, g: Values, c: Values) -> list[Specs]:
    """Like `argument_specs`, after `prepare`. Only what that reads is made."""
    variants = argument_specs(operation, g)
    if solver.prepare is None:
        return variants
    found: list[Specs] = []
    for number in range(2 + len(operation.check_arguments)):
        specs = variants[min(number, len(variants) - 1)]
        value = partial(_sample, operation, g, number, specs)
        a = _on_host(operation, specs, value)
        outputs = [name for name, one in specs.items() if isinstance(one, ArraySpec) and one.is_output]
        derived = derive(solver, g, c, a, outputs)
        found.append(derived.merged(specs, dataset_specs(derived.as_dataset(operation, solver))))
        if len(variants) == 1 and not any(map(is_array, a.fetched.values())):
            break
    return found


def try_on_host(operation: Operation, solver: Solver, g: Values, c: Values, dataset: Dataset) -> Dataset | None:
    """The arguments after `prepare`, for their types. None if it may have failed for lack of the device."""
    a = _on_host(operation, dataset.arguments, dataset.arguments.__getitem__)
    try:
        derived = derive(solver, g, c, a, dataset.written)
    except SpecError as error:
        if a.gave_address and error.__cause__:
            return None
        raise
    own = derived.as_dataset(operation, solver)
    kept = {name: layout for name, layout in dataset.layouts.items() if name not in own.arguments}
    return replace(own, arguments=derived.merged(dataset.arguments, own.arguments), layouts={**kept, **own.layouts})


def _on_host(operation: Operation, names: Iterable[str], value: Callable[[str], Any]) -> Arguments:
    held = {}  # so that an address stays valid

    def address(name: str) -> int:
        held[name] = host_value(operation, value(name))
        return int(held[name].data_ptr()) if is_tensor(held[name]) else address_of(held[name])

    return Arguments(names, lambda name: host_value(operation, value(name)), address)


def _sample(operation: Operation, g: Values, number: int, specs: Specs, name: str) -> Any:
    spec = specs[name]
    if not isinstance(spec, ArraySpec):
        return spec
    if spec.is_output:
        return Out(spec.shape, spec.dtype)
    if name in (undrawn := _undrawn(operation, g, number)):
        return undrawn[name]
    small = _outlines(operation, g)[number][1]
    return small[name] if name in small else _latest_datasets(operation, g)[number].arguments[name]


@lru_cache(256)
def _undrawn(operation: Operation, g: Values, number: int) -> dict[str, Any]:
    """The small arrays that `arguments` makes without `rng`. Each dataset has its own, in case of another generator."""
    if operation.check_arguments or not infer_array_specs(operation, g):
        return {}
    arrays = {name: one for name, one in operation.arguments(g, FakeGenerator()).items() if isinstance(one, np.ndarray)}
    return {name: one for name, one in arrays.items() if one.nbytes <= _SMALL_BYTES and one.flags.forc}


@lru_cache(256)
def _outlines(operation: Operation, g: Values) -> list[tuple[Specs, dict[str, Any]]]:
    """The specs and the small arrays of each dataset that a rank gets."""

    def small(dataset: Dataset) -> dict[str, Any]:
        arrays = {name: one for name, one in dataset.arguments.items() if isinstance(one, np.ndarray)}
        return {name: one.copy(order="K") for name, one in arrays.items() if one.nbytes <= _SMALL_BYTES}

    return [(dataset_specs(one), small(one)) for one in _datasets(operation, g)]


@lru_cache(1)
def _latest_datasets(operation: Operation, g: Values) -> list[Dataset]:
    return list(_datasets(operation, g))


def _datasets(operation: Operation, g: Values) -> Iterator[Dataset]:
    for seed in (SEARCH_SEED, RECHECK_SEED):
        dataset = make_dataset(operation, g, seed, with_reference=False)
        yield from (dataset, *dataset.further)


def _shares_memory(first: Any, second: Any) -> bool:
    if is_tensor(first) and is_tensor(second):
        return bool(first.numel() and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.may_share_memory(first, second)
