"""One geometry's arguments and what must become of them, on the host."""

import copy
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from warptune.tasks.core.dtypes import is_number
from warptune.tasks.core.errors import SpecError, call_spec, describe_exception, suggest
from warptune.tasks.core.host import usable_memory_bytes
from warptune.tasks.core.values import Values
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.tolerance import Array, Tolerance, poison_for, tolerance_for

SEARCH_SEED, RECHECK_SEED = 0, 1  # finalists are checked again on inputs that they have never seen


@dataclass(frozen=True, slots=True)
class Dataset:
    arguments: Mapping[str, Any]  # contiguous arrays, NumPy scalars, and `Out`s with a tuple and a dtype
    expected: Mapping[str, Array] = field(default_factory=dict)  # empty while a GPU is still to compute it
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)

    @property
    def footprint(self) -> int:
        """Bytes on a rank: each array, a copy to restore it from, and the expected results."""
        sizes = {name: _size(value) for name, value in self.arguments.items()}
        written = self.expected or [name for name, value in self.arguments.items() if isinstance(value, Out)]
        return 2 * sum(sizes.values()) + sum(sizes[name] for name in written)

    def initial(self, name: str) -> Any:
        """What an argument holds when the kernel starts."""
        value = self.arguments[name]
        return poison_for(self.expected[name]) if isinstance(value, Out) else value


def make_dataset(
    operation: Operation, g: Values, seed: int, with_reference: bool = True, room: float = math.inf
) -> Dataset:
    """Raises MemoryError as soon as its footprint is known to pass `room`."""
    given = call_spec(f"{operation.name}: arguments", operation.arguments, g, np.random.default_rng(seed))
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise SpecError(
            f"{operation.name}: arguments must return a dict from names to values, in call order, "
            f"not a {type(given).__name__}."
        )
    dataset = Dataset({name: _argument(operation, name, value) for name, value in given.items()})
    _require_room(dataset, room)
    if not with_reference:
        return dataset
    copies = Dataset({name: copy.copy(value) for name, value in dataset.arguments.items()})  # it may work in place
    results = call_spec(f"{operation.name}: reference", operation.reference, g, reference_arguments(copies))
    del copies
    dataset = with_results(operation, g, dataset, results)
    _require_room(dataset, room)  # only now is it known which arguments are updated in place
    return dataset


def room_for_footprint() -> int:
    """A run needs up to 2.7 times a footprint: two datasets in Ray's object store, and their makers' copies."""
    return usable_memory_bytes() // 4


def _require_room(dataset: Dataset, room: float) -> None:
    if dataset.footprint > room:
        raise MemoryError(
            f"with the copies for checking it needs {dataset.footprint / 1e9:.3g} GB or more, "
            f"and one geometry may take {room / 1e9:.3g} GB of this machine's"
        )


def reference_arguments(dataset: Dataset) -> dict[str, Any]:
    """The arguments as a reference gets them, with zeros for the outputs."""
    return {
        name: np.zeros(value.shape, value.dtype) if isinstance(value, Out) else value
        for name, value in dataset.arguments.items()
    }


def with_results(operation: Operation, g: Values, dataset: Dataset, results: object) -> Dataset:
    """`dataset` with what a reference returned, or a SpecError if that does not fit the arguments."""
    where = f"{operation.name}: the reference for {g!r}"
    arrays = {name: value for name, value in dataset.arguments.items() if not isinstance(value, np.generic)}
    if not isinstance(results, Mapping) or not results:
        raise SpecError(f"{where} must return a dict from the names of the outputs to their values.")
    for name in results:
        if name not in arrays:
            raise SpecError(f"{where} returns {name!r}, which is no array argument. {suggest(str(name), arrays)}")
    for name, value in arrays.items():
        if isinstance(value, Out) and name not in results:
            raise SpecError(f"{where} does not return the output {name!r}. Add it, so that it can be checked.")
    expected = {name: _expected(where, name, results[name], arrays[name]) for name in results}
    in_place = {name: value for name, value in arrays.items() if not isinstance(value, Out)}
    tolerances = {
        name: tolerance_for(array, operation.rtol, operation.atol, in_place.get(name))
        for name, array in expected.items()
    }
    return replace(dataset, expected=expected, tolerances=tolerances)


def custom_verdict(operation: Operation, g: Values, after: Mapping[str, Any], expected: Mapping[str, Array]) -> str:
    """Why the operation's own `check` rejects a result; empty if it accepts it."""
    assert operation.check is not None
    try:
        verdict = operation.check(g, after, expected)
        if isinstance(verdict, str):
            return verdict and f"check failed: {verdict}"
        return "" if verdict is None or np.all(np.asarray(verdict)) else "check failed: it returned False"
    except (Exception, SystemExit) as error:  # poisoned outputs make honest checks raise
        return f"check failed: {describe_exception(error)}"


def require_working_check(operation: Operation, g: Values, dataset: Dataset) -> None:
    """A `check` must accept the reference's own results, and reject a kernel that does nothing."""
    if operation.check is None:
        return
    before = {name: dataset.initial(name) for name in dataset.arguments}
    if verdict := custom_verdict(operation, g, {**before, **dataset.expected}, dataset.expected):
        raise SpecError(
            f"{operation.name}: check(g, a, expected) rejects the reference's own results for {g!r} ({verdict})."
        )
    unchanged = all(before[name].tobytes() == array.tobytes() for name, array in dataset.expected.items())
    if not unchanged and not custom_verdict(operation, g, before, dataset.expected):
        raise SpecError(
            f"{operation.name}: check accepts a kernel that does nothing, for {g!r}. Make it return False or "
            "raise for a wrong result; unwritten floats are NaN."
        )


def _argument(operation: Operation, name: str, value: object) -> Any:
    where = f"{operation.name}: argument {name!r}"
    if isinstance(value, Out):
        try:
            value = Out(np.broadcast_shapes(value.shape), np.dtype(value.dtype))
        except (TypeError, ValueError) as error:
            raise SpecError(f"{where}: wt.Out takes a shape of whole numbers and a NumPy dtype ({error}).") from None
        if _size(value) > sys.maxsize:  # NumPy would raise a ValueError
            raise MemoryError(f"{name} alone takes {_size(value):.3g} bytes")
    elif isinstance(value, np.ndarray):
        value = np.asarray(value) if value.flags.forc else np.ascontiguousarray(value)
    elif not is_number(value):
        example = "np.float32(x)" if isinstance(value, float) else "np.int32(n)"
        raise SpecError(
            f"{where} is a Python {type(value).__name__}. Give a NumPy array, wt.Out(shape, dtype), "
            f"or a sized scalar such as {example}."
        )
    if value.dtype.hasobject or not value.dtype.isnative:
        raise SpecError(f"{where} has the dtype {value.dtype}, which no kernel can take. Convert it with astype.")
    return value


def _expected(where: str, name: str, result: object, argument: Any) -> Array:
    try:
        array = np.asarray(result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(f"{where} gives {name!r} a value that is no NumPy array ({error}).") from None
    shape = tuple(argument.shape)
    if array.shape != shape and not (array.size == 1 and np.prod(shape) == 1):
        raise SpecError(f"{where} gives {name!r} the shape {array.shape}, but the argument has the shape {shape}.")
    fortran = isinstance(argument, np.ndarray) and not argument.flags.c_contiguous
    whole = argument.dtype.kind in "biu"
    if array.dtype == argument.dtype or whole or np.can_cast(array.dtype, argument.dtype, "same_kind"):
        with np.errstate(all="ignore"):
            try:
                cast = array.reshape(shape).astype(argument.dtype, order="F" if fortran else "C")
            except (TypeError, ValueError):
                cast = None
        if cast is not None and (not whole or array.dtype == cast.dtype or np.array_equal(cast, array.reshape(shape))):
            return cast
    raise SpecError(f"{where} gives {name!r} {array.dtype} values that its dtype, {argument.dtype}, cannot hold.")


def _size(value: Any) -> int:
    return int(np.prod(value.shape, dtype=object) * value.dtype.itemsize)
