"""One geometry's arguments and what must become of them, on the host."""

import contextlib
import copy
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.arrays.layouts import Bytes, Layout, into_buffers
from warptune.tasks.arrays.tensors import as_dtype, as_numpy, as_tensors, is_tensor, load_torch, seeded_torch
from warptune.tasks.core.dtypes import alignment_of, is_array, is_number, is_struct, limits_of, number_kind
from warptune.tasks.core.errors import SpecError, call_spec, describe_exception, suggest
from warptune.tasks.core.host import usable_memory_bytes
from warptune.tasks.core.values import Values
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.scales import chunks
from warptune.tasks.spec.tolerance import (
    Accuracy,
    Array,
    Tolerance,
    accuracy_of,
    as_bytes,
    as_reals,
    fields_of,
    is_float,
    poison_for,
    tolerance_for,
    worse,
    would_pass,
)

SEARCH_SEED, RECHECK_SEED = 0, 1  # finalists are checked again on inputs that they have never seen
_PERTURBATIONS = 3
_OVERLAP_WORK = 1_000_000  # for NumPy's exact test, which can take exponential time

Reference = Callable[["Dataset"], object]  # must leave the dataset as it is


class Witness(NamedTuple):
    """A compiled config, whose results help to decide the expected ones of an operation with no reference."""

    config: str  # as text
    blocks: str  # its values less the compiler's options, as a key
    binary: bytes
    launches: tuple[Any, ...]
    is_trusted: bool  # whether it is the operation's `trusted_config`
    filled: tuple[str, ...]  # the arguments that its hook fills
    traits: tuple[str, ...]  # which of "dot" and "atomic" its code has


@dataclass(frozen=True, slots=True)
class Dataset:
    """One geometry's arguments for one seed, with the expected results and their tolerances."""

    arguments: Mapping[str, Any]  # arrays, NumPy scalars, None, and `Out`s with a tuple and a dtype
    expected: Mapping[str, Array] = field(default_factory=dict)  # empty while a GPU is still to compute it
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    making_s: float = field(default=0.0, compare=False)  # that the arguments took
    reference_fault: str = ""  # why agreeing with `expected` proves nothing, if it does not
    weak_spots: tuple[str, ...] = ()  # useless kernels that would pass
    further: tuple["Dataset", ...] = ()  # from the operation's `check_arguments`, with the seed of the recheck only
    maker: str = ""  # of a further one: which of those made it
    buffers: tuple[Bytes, ...] = ()  # behind the arguments that keep their strides, with zeros for outputs
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # of those arguments. All others are dense
    copied: tuple[str, ...] = ()  # how views were changed, for lack of `keep_strides`
    witnesses: tuple[Witness, ...] = ()  # in place of a reference, until a rank has called them
    disputes: tuple[str, ...] = ()  # among those
    odd_one_out: str = ""  # the trusted config, if they outvoted it

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the views, which pickle would make dense copies of."""
        state = {one.name: getattr(self, one.name) for one in fields(self)}
        state["arguments"] = {name: None if self._is_view(name) else one for name, one in self.arguments.items()}
        return _unpickled, (state,)

    @property
    def arrays(self) -> list[str]:
        return [name for name, value in self.arguments.items() if is_array(value)]

    @property
    def written(self) -> list[str]:
        """The outputs, and once the reference has run, the in-place arguments."""
        return list(self.expected) or [name for name, value in self.arguments.items() if isinstance(value, Out)]

    @property
    def footprint(self) -> int:
        """Bytes on a rank: each array, a copy to restore it from, and the expected results."""
        dense = sum(_size(one) for name, one in self.arguments.items() if one is not None and name not in self.layouts)
        # A view that is written is compared as a dense copy, and the rest of its buffer with a third copy of that.
        results = sum(_size(self.arguments[name]) * (1 + (name in self.layouts)) for name in self.written)
        written_buffers = {self.layouts[name].buffer for name in self.written if name in self.layouts}
        shared = sum(len(one) * (2 + (number in written_buffers)) for number, one in enumerate(self.buffers))
        return 2 * dense + shared + results + sum(tolerance.nbytes for tolerance in self.tolerances.values())

    @property
    def notes(self) -> list[str]:
        """What the user should know of its check."""
        fault = self.reference_fault and (
            f"{self.reference_fault}, so its results are not marked as checked. Choose other inputs or a wider "
            "dtype, or give the operation allow_non_finite=True if this is meant."
        )
        return [
            *(f"{change}. To pass it as it is, give the operation keep_strides=True." for change in self.copied),
            *self.disputes,
            *filter(None, [fault]),
            *(f"{spot}. Choose other inputs, or tighten the tolerance." for spot in self.weak_spots),
        ]

    def accuracy(self, result_of: Callable[[str], Array], whole: bool) -> Accuracy:
        """The worst of the outputs, which `result_of` gives by name."""
        each = (accuracy_of(result_of(name), one, self.tolerances[name], whole) for name, one in self.expected.items())
        return reduce(worse, each)

    def initial(self, name: str) -> Any:
        """What an argument holds when the kernel starts."""
        value = self.arguments[name]
        if not isinstance(value, Out):
            return value
        if name in self.expected:
            return poison_for(self.expected[name])
        scratch = np.empty(value.shape, value.dtype)
        as_bytes(scratch).fill(0xFF)
        return scratch

    def initial_buffer(self, number: int) -> Bytes:
        """What a buffer holds when the kernel starts."""
        outputs = [name for name, one in self.layouts.items() if one.buffer == number and not self._is_view(name)]
        buffer = self.buffers[number].copy() if outputs else self.buffers[number]
        for name in outputs:
            raw = self.layouts[name].raw()
            raw.on(buffer)[...] = self.initial(name).view(raw.dtype)
        return buffer

    def with_buffers(self, buffers: tuple[Bytes, ...]) -> "Dataset":
        views = {name: one.on(buffers[one.buffer]) for name, one in self.layouts.items() if self._is_view(name)}
        return replace(self, arguments={**self.arguments, **views}, buffers=buffers)

    def copy(self) -> "Dataset":
        """The same with arguments of its own, which may be changed."""
        arguments = {name: one if name in self.layouts else copy.copy(one) for name, one in self.arguments.items()}
        return replace(self, arguments=arguments).with_buffers(tuple(one.copy() for one in self.buffers))

    def _is_view(self, name: str) -> bool:
        return name in self.layouts and not isinstance(self.arguments[name], Out)


def _unpickled(state: dict[str, Any]) -> Dataset:
    return Dataset(**state).with_buffers(state["buffers"])


def make_dataset(
    operation: Operation, g: Values, seed: int, with_reference: bool = True, room: float = math.inf
) -> Dataset:
    """Makes a geometry's dataset. Raises MemoryError as soon as its footprint is known to pass `room`."""
    dataset = _make(operation, g, "", operation.arguments, seed, with_reference, room)
    further = []
    for number, function in enumerate(operation.check_arguments if seed == RECHECK_SEED else ()):
        further.append(_make(operation, g, f"check_arguments[{number}]", function, seed, with_reference, room))
        _require_alike(operation, dataset, further[-1])
    return replace(dataset, further=tuple(further))


def _make(
    operation: Operation, g: Values, maker: str, function: Any, seed: int, with_reference: bool, room: float
) -> Dataset:
    where = f"{operation.name}: {maker or 'arguments'}"
    started = time.perf_counter()
    if operation.arrays == "torch":
        load_torch()
    with seeded_torch(seed):
        given = call_spec(where, function, g, np.random.default_rng(seed))
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise SpecError(
            f"{where} must return a dict from names to values, in call order, not a {type(given).__name__}."
        )
    for name, value in given.items():
        if is_tensor(tensor := value.shape if isinstance(value, Out) else value) and not tensor.is_cpu:
            raise SpecError(f"{where} makes {name!r} on {tensor.device}. Make it on the CPU: each rank gets a copy.")
    dataset = as_dataset(f"{operation.name}: argument", given, operation.keep_strides)
    del given
    for name, layout in dataset.layouts.items() if operation.arrays == "torch" else ():
        if any(stride < 0 or stride % layout.dtype.itemsize for stride in layout.strides):
            raise SpecError(f"{where} gives {name!r} strides of {layout.strides} bytes, which no tensor can have.")
    dataset = replace(dataset, maker=maker, making_s=time.perf_counter() - started)
    _require_room(dataset, room)
    return with_host_results(operation, g, dataset, room) if with_reference else dataset


def with_host_results(operation: Operation, g: Values, dataset: Dataset, room: float) -> Dataset:
    """`dataset` with what the operation's `reference` expects."""
    where = f"{operation.name}: reference{dataset.maker and f' on {dataset.maker}'}"
    dataset = with_results(operation, g, dataset, partial(_host_reference, where, operation, g))
    _require_room(dataset, room)  # only now is it known which arguments are updated in place
    return dataset


def _host_reference(where: str, operation: Operation, g: Values, dataset: Dataset) -> object:
    results = call_spec(where, operation.reference, g, as_given(operation, reference_arguments(dataset.copy())))
    return results_as_numpy(where, results)


def as_given(operation: Operation, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Arguments as the spec's functions get them."""
    return as_tensors(arguments) if operation.arrays == "torch" else arguments


def results_as_numpy(where: str, results: object) -> object:
    if not isinstance(results, Mapping):
        return results
    return {name: _from_tensor(f"{where}: {name!r}", value) for name, value in results.items()}


def _require_alike(operation: Operation, dataset: Dataset, other: Dataset) -> None:
    """Raises SpecError unless two datasets have the same shapes and dtypes: one binary and launch serve both."""

    def outline(one: Dataset) -> list[str]:
        return [
            f"{name}: {'output' if isinstance(value, Out) else 'input'} {getattr(value, 'dtype', None)}"
            + (str(list(value.shape)) if is_array(value) else "")
            + (f" with strides {view.strides} at byte {view.offset}" if (view := one.layouts.get(name)) else "")
            for name, value in one.arguments.items()
        ]

    for ours, theirs in itertools.zip_longest(outline(dataset), outline(other), fillvalue="nothing"):
        if ours != theirs:
            raise SpecError(
                f"{operation.name}: {other.maker} gives ({theirs}) where arguments gives ({ours}). "
                "Give the same names, order, dtypes and shapes, with other values."
            )


def with_pooled_scales(dataset: Dataset, fetch_other: Callable[[], Dataset]) -> Dataset:
    """`dataset`, with the other's default `atol` for outputs of one or two numbers, where that is larger.

    A single sum may cancel to almost nothing by chance, and then says little of the size of its rounding errors.
    """
    tolerances = dict(dataset.tolerances)
    tiny = [name for name, own in tolerances.items() if own.scale is not None and dataset.expected[name].size <= 2]
    others = fetch_other().tolerances if tiny else {}
    for name in tiny:
        own, other = tolerances[name], others.get(name)
        if other and own.shifts is None and other.atol > own.atol:
            tolerances[name] = replace(own, atol=other.atol, scale=other.scale)
    return replace(dataset, tolerances=tolerances)


def room_for_footprint() -> int:
    """The largest footprint that fits. A run needs 2.7 times one: two datasets in Ray, and their makers' copies."""
    return usable_memory_bytes() // 4


def _require_room(dataset: Dataset, room: float) -> None:
    if dataset.footprint > room:
        raise MemoryError(
            f"with the copies for checking it needs {dataset.footprint / 1e9:.3g} GB or more, "
            f"and one geometry may take {room / 1e9:.3g} GB of this machine's"
        )


def reference_arguments(dataset: Dataset) -> dict[str, Any]:
    """The arguments as a reference gets them, with zeros for the outputs."""
    views = {name: layout.on(dataset.buffers[layout.buffer]) for name, layout in dataset.layouts.items()}
    return {
        name: np.zeros(value.shape, value.dtype) if isinstance(value, Out) else value
        for name, value in {**dataset.arguments, **views}.items()
    }


def with_results(operation: Operation, g: Values, dataset: Dataset, reference: Reference) -> Dataset:
    """`dataset` with what `reference` returns, or a SpecError if that does not fit the arguments."""
    flags: list[str] = []
    with np.errstate(over="call", call=lambda flag, _: flags.append(flag)):
        results: Any = reference(dataset)
    expected = _all_expected(operation, g, dataset, results)
    doubts = (
        _non_finite(name, np.asarray(results[name]), array, bool(flags), dataset) for name, array in expected.items()
    )
    fault = "" if operation.allow_non_finite or dataset.maker else next(filter(None, doubts), "")
    del results
    perturbed = cache(partial(_perturbed_results, operation, g, dataset, expected, reference))
    has_floats = any(True for array in expected.values() for _ in _floats_in(array))

    def tolerance_of(name: str) -> Tolerance:
        before = None if isinstance(dataset.arguments[name], Out) else dataset.arguments[name]
        if not has_floats and expected[name].dtype.names is None:  # so `rtol` can be meant for nothing else
            return Tolerance(operation.rtol or 0.0, operation.atol or 0.0)
        return tolerance_for(
            expected[name], operation.rtol, operation.atol, before, lambda: [(one[name], by) for one, by in perturbed()]
        )

    tolerances = {name: Tolerance() if operation.check else tolerance_of(name) for name in expected}
    dataset = replace(dataset, expected=expected, tolerances=tolerances, reference_fault=fault)
    return dataset if dataset.maker else replace(dataset, weak_spots=tuple(_weak_spots(operation, g, dataset)))


def _perturbed_results(
    operation: Operation, g: Values, dataset: Dataset, expected: Mapping[str, Array], reference: Reference
) -> list[tuple[dict[str, Array], float]]:
    """The results for inputs that differ by a few roundings, each with the relative size of that difference."""
    inputs = [value for value in dataset.arguments.values() if isinstance(value, np.ndarray)]
    floats = [one for array in (*inputs, *expected.values()) for one in _floats_in(array)]
    step, rng = min(0.25, 8 * max(float(limits_of(one.dtype).eps) for one in floats)), np.random.default_rng(0)

    # Whole numbers may be flags or indices, which the reference tests for equality. They move only if nothing else can.
    parts = (part for array in inputs for one in _floats_in(array) for part in chunks(as_reals(one)))
    has_fractions = any((part != np.rint(part)).any() for part in parts)

    def perturbed() -> Dataset:
        own = dataset.copy()
        for reals in (
            part for one in own.arguments.values() if isinstance(one, np.ndarray) for part in _floats_in(one)
        ):
            wide = reals.astype(np.float32) if reals.itemsize < 4 else reals
            moved = (wide + wide * (step * (2 * rng.random(wide.shape, np.float32) - 1))).astype(reals.dtype)
            is_data = wide != np.rint(wide) if has_fractions else np.abs(wide) > 1
            np.copyto(reals, moved, where=is_data & np.isfinite(moved))
        return own

    try:
        with np.errstate(all="ignore"):
            found = [_all_expected(operation, g, dataset, reference(perturbed())) for _ in range(_PERTURBATIONS)]
    except SpecError:  # it may insist on inputs that are, say, exactly symmetric
        return []
    return [(one, step) for one in found if one.keys() == expected.keys()]


def _floats_in(array: Array) -> Iterator[Array]:
    """Views of its real floats: the array, or a struct's fields, with a last axis for a complex number's parts."""
    for _, one in fields_of(array):
        if number_kind(one.dtype) in "fc":
            yield one[..., None].view(limits_of(one.dtype).dtype)


def _count_finite(reals: Array) -> int:
    with np.errstate(invalid="ignore"):
        return sum(int(np.count_nonzero(np.isfinite(part))) for part in chunks(as_reals(reals)))


def _non_finite(name: str, result: Array, expected: Array, overflowed: bool, dataset: Dataset) -> str:
    """Why a reference's result cannot tell right from wrong; empty if it can. `overflowed`: NumPy saw it do so."""
    for (path, field_), (_, raw) in zip(fields_of(expected, name), fields_of(result), strict=False):
        if number_kind(field_.dtype) not in "fc" or not field_.size:
            continue
        reals, limits = as_reals(field_), limits_of(field_.dtype)
        finite, overflows = _count_finite(reals), f"the reference for {path} overflows {field_.dtype}"
        if finite < reals.size or reals.itemsize == 1:  # 4 and 6 bits saturate
            with np.errstate(all="ignore"):
                infinity, nan = np.array([np.inf, np.nan]).astype(reals.dtype)
                has_infinity, has_nan = np.isinf(infinity), np.isnan(nan)
                largest = np.longdouble(limits.max) * (1 if has_nan else 1 + float(limits.eps))
                sizes = (np.abs(part.astype(np.longdouble)) for part in chunks(as_reals(raw)))
                is_beyond = any(((size > largest) & (size < np.inf)).any() for size in sizes)
                if (is_beyond and (finite < reals.size or not has_nan)) or (overflowed and np.isinf(reals).any()):
                    return overflows
            if finite < reals.size and not np.isfinite(field_).any():
                return f"the reference for {path} has no finite value"
            inputs = (one for a in dataset.arguments.values() if isinstance(a, np.ndarray) for one in _floats_in(a))
            may_be_overflow = finite < reals.size and raw.dtype == field_.dtype and not has_infinity
            if may_be_overflow and all(_count_finite(one) == one.size for one in inputs):
                return overflows  # such a type overflows to NaN
    return ""


def _weak_spots(operation: Operation, g: Values, dataset: Dataset) -> Iterator[str]:
    def passes(name: str, got: Array) -> bool:
        if operation.check is None:
            return would_pass(got, dataset.expected[name], dataset.tolerances[name])
        with np.errstate(all="ignore"):
            return not custom_verdict(
                operation, g, {**dataset.arguments, **dataset.expected, name: got}, dataset.expected
            )

    for name, expected in dataset.expected.items():
        # A poison fails the comparison by design, unless it is an integer's and `atol` is large.
        may_pass = operation.check or not isinstance(dataset.arguments[name], Out) or not is_float(expected.dtype)
        if expected.size and may_pass and passes(name, dataset.initial(name)):
            yield f"a kernel that leaves {name} untouched would pass the check"
        elif expected.size and passes(
            name, np.zeros(expected.shape, expected.dtype, "F" if np.isfortran(expected) else "C")
        ):
            yield f"a kernel that fills {name} with zeros would pass the check"


def _all_expected(operation: Operation, g: Values, dataset: Dataset, results: object) -> dict[str, Array]:
    where = f"{operation.name}: the reference for {g!r}"
    arrays = {name: dataset.arguments[name] for name in dataset.arrays}
    if not isinstance(results, Mapping) or not results:
        raise SpecError(f"{where} must return a dict from the names of the outputs to their values.")
    for name in results:
        if name not in arrays:
            raise SpecError(f"{where} returns {name!r}, which is no array argument. {suggest(str(name), arrays)}")
    for name, value in arrays.items():
        if isinstance(value, Out) and name not in results:
            raise SpecError(f"{where} does not return the output {name!r}. Add it, so that it can be checked.")
    return {name: _expected(where, name, results[name], arrays[name]) for name in results}


def custom_verdict(operation: Operation, g: Values, after: Mapping[str, Any], expected: Mapping[str, Array]) -> str:
    """Why the operation's own `check` rejects a result; empty if it accepts it."""
    assert operation.check is not None
    try:
        verdict = as_numpy(operation.check(g, as_given(operation, after), as_given(operation, expected)))
        if isinstance(verdict, str):
            return verdict and f"check failed: {verdict}"
        return "" if verdict is None or np.all(np.asarray(verdict)) else "check failed: it returned False"
    except (Exception, SystemExit) as error:  # poisoned outputs make honest checks raise
        return f"check failed: {describe_exception(error)}"


def require_working_check(operation: Operation, g: Values, dataset: Dataset) -> None:
    """Raises SpecError unless `check` accepts the reference's own results, and rejects a kernel that does nothing."""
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


def as_dataset(where: str, given: Mapping[str, Any], keep_strides: bool) -> Dataset:
    """Checks what a spec gave as arguments, and brings it into a dataset's form. `where` precedes a faulty name."""
    arguments: dict[str, Any] = {}
    kept: dict[str, Array] = {}
    others: dict[str, Array] = {}
    for name, value in given.items():
        is_output = isinstance(value, Out) and value.dtype is ...
        source = value.shape if is_output else value
        array = _from_tensor(f"{where} {name!r}", source)
        if isinstance(array, np.ndarray):
            (kept if keep_strides or is_tensor(source) else others)[name] = np.asarray(array)
            array = Out(array.shape, array.dtype) if is_output else array
        arguments[name] = _argument(f"{where} {name!r}", array if is_tensor(source) or name in kept | others else value)
    # A dense wt.Out is in C order, so one in Fortran order counts as strided.
    outputs = {name: one for name, one in (kept | others).items() if isinstance(arguments[name], Out)}
    transposed = [name for name, one in outputs.items() if np.isfortran(one)]
    buffers, layouts = into_buffers(kept, transposed)
    for name, layout in layouts.items():
        if isinstance(arguments[name], Out):
            _require_own_elements(f"{where} {name!r}", name, kept)
            layout.raw().on(buffers[layout.buffer])[...] = np.zeros((), layout.raw().dtype)
    copied = []
    for number, (name, array) in enumerate(others.items()):
        if not array.flags.forc or name in transposed:
            arguments[name] = arguments[name] if isinstance(arguments[name], Out) else np.ascontiguousarray(array)
            copied.append(f"{name} is a strided view, and was repacked in C order")
        elif shared := [other for other in list(others)[:number] if _overlap(array, others[other])]:
            copied.append(f"{name} shares memory with {shared[0]}, and was given its own")
    return Dataset(arguments, layouts=layouts, copied=tuple(copied)).with_buffers(buffers)


def _from_tensor(where: str, value: object) -> Any:
    try:
        return as_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(
            f"{where} is a tensor that no kernel can take ({describe_exception(error)}). Give a dense one of numbers."
        ) from None


def _require_own_elements(where: str, name: str, arrays: Mapping[str, Array]) -> None:
    array = arrays[name]
    shared = [repr(other) for other in arrays if other != name and _overlap(array, arrays[other])]
    shared += ["itself" for size, stride in zip(array.shape, array.strides, strict=True) if size > 1 and not stride]
    if shared:
        raise SpecError(
            f"{where} is a wt.Out that overlaps {shared[0]}, so it cannot be poisoned. "
            "Give the view without wt.Out, as an argument that is updated in place."
        )


def _overlap(first: Array, second: Array) -> bool:
    with contextlib.suppress(np.exceptions.TooHardError):
        return bool(np.shares_memory(first, second, _OVERLAP_WORK))  # type: ignore[arg-type]
    return False


def _argument(where: str, value: object) -> Any:
    if value is None:
        return None
    if isinstance(value, Out):
        try:
            dtype = as_dtype(value.dtype)
            value = Out((*np.broadcast_shapes(value.shape), *dtype.shape), dtype.base)
        except (TypeError, ValueError) as error:
            raise SpecError(
                f"{where}: wt.Out takes a shape of whole numbers and a NumPy dtype, or one array ({error})."
            ) from None
        if _size(value) > sys.maxsize:  # NumPy would raise a ValueError
            raise MemoryError(f"{where} alone takes {_size(value):.3g} bytes")
    elif isinstance(value, np.ndarray):
        value = np.asarray(value)
    elif is_struct(value):
        _require_aligned(where, value.dtype)
        value = value.copy()  # it may be a view of an array
    elif not is_number(value):
        example = "np.float32(x)" if isinstance(value, float) else "np.int32(n)"
        raise SpecError(
            f"{where} is a Python {type(value).__name__}. Give a NumPy array, a tensor, wt.Out(shape, dtype), None, "
            f"one record of a structured dtype, or a sized scalar such as {example}."
        )
    if value.dtype.hasobject or not value.dtype.isnative:
        raise SpecError(f"{where} has the dtype {value.dtype}, which no kernel can take. Convert it with astype.")
    return value


def _require_aligned(where: str, dtype: np.dtype[Any]) -> None:
    """Raises SpecError if a compiler would put a struct's fields elsewhere than NumPy does."""
    for member, offset, *_ in (dtype.fields or {}).values():
        if offset % alignment_of(member) or dtype.itemsize % alignment_of(member):
            raise SpecError(f"{where} is a struct without C's padding. Make its dtype with np.dtype(..., align=True).")
        _require_aligned(where, member.base)


def _expected(where: str, name: str, result: object, argument: Any) -> Array:
    try:
        array = np.asarray(result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(f"{where} gives {name!r} a value that is no NumPy array ({error}).") from None
    shape = tuple(argument.shape)
    if array.shape != shape and not (array.size == 1 and np.prod(shape) == 1):
        raise SpecError(f"{where} gives {name!r} the shape {array.shape}, but the argument has the shape {shape}.")
    fortran = isinstance(argument, np.ndarray) and np.isfortran(argument)
    kinds = number_kind(array.dtype) + number_kind(argument.dtype)
    whole = kinds[1] in "bi"
    if (
        array.dtype == argument.dtype
        or whole
        or kinds in ("ff", "if", "cc")
        or np.can_cast(array.dtype, argument.dtype, "same_kind")
    ):
        with np.errstate(all="ignore"):
            try:
                cast = array.reshape(shape).astype(argument.dtype, order="F" if fortran else "C")
            except (TypeError, ValueError):
                cast = None
        if cast is not None and (not whole or array.dtype == cast.dtype or np.array_equal(cast, array.reshape(shape))):
            return cast
    raise SpecError(f"{where} gives {name!r} {array.dtype} values that its dtype, {argument.dtype}, cannot hold.")


def _size(value: Any) -> int:
    return int(math.prod(map(int, value.shape)) * value.dtype.itemsize)
