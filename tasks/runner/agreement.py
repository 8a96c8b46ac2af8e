"""Expected results for an operation with no reference: those on which a few of its configs, the witnesses, agree."""

import contextlib
import copy
import fcntl
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Array, shaped
from warptune.tasks.core.dtypes import limits_of, number_kind
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.host import try_lock
from warptune.tasks.core.values import Values, as_key, digest
from warptune.tasks.runner.device.backend import Backend, Comparison, LaunchError
from warptune.tasks.runner.device.buffers import DeviceArguments, Pool
from warptune.tasks.runner.watchdog import Watchdog
from warptune.tasks.spec.dataset import Dataset, Witness
from warptune.tasks.spec.dataset.expected import with_results
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.tolerance import Tolerance, as_reals, is_float, tolerance_for, would_pass

BUG = "BUG IN THE KERNEL"

_ANY_VALUE = 4000  # as a tolerance's shift
_DOT_RTOL = 4e-3  # a GPU rounds a float32 dot's operands to 11 bits, and blocks decide what those operands are
_MOST_RTOL = 0.04
_EXACT_ELEMENTS = 1 << 16  # of a larger float array, a recording does not keep the program's own values

Results = dict[str, Array]  # the arrays that a call changed


def with_agreed_results(
    backend: Backend, watchdog: Watchdog, timeout_s: float, operation: Operation, g: Values, dataset: Dataset
) -> Dataset:
    """`dataset` with the results of its first witness, unless most of the others agree on different ones."""
    calls = _Calls(backend, watchdog, timeout_s, f"{operation.name}{as_key(g)}")
    witnesses, first = _first_that_works(calls, operation, dataset)
    with contextlib.suppress(LaunchError):
        dataset, first = _with_visible_writes(calls, dataset, witnesses[0], first)
    operation = copy.copy(operation)
    if operation.rtol is None:
        operation.rtol = _rtol(dataset, first, witnesses[0].traits)
    dataset, first, outputs = _with_marked_outputs(calls, operation, dataset, witnesses, first)

    def vote_of(witness: Witness) -> _Vote:
        return _Vote(witness, calls.run(witness, dataset), operation, dataset, outputs)

    votes = [_Vote(witnesses[0], first, operation, dataset, outputs)]
    for witness in witnesses[1:]:
        with contextlib.suppress(LaunchError):  # its own trial reports it
            votes.append(vote_of(witness))
    chosen, notes = _majority(votes)
    if not chosen.results:
        raise SpecError(
            f"{operation.name} changes none of its arrays at {g!r}, so its configs cannot be checked. "
            "Record it on other data, or delete its line from the spec."
        )
    if chosen is votes[0] and not all(map(chosen.is_part_of, votes)):
        with contextlib.suppress(LaunchError):
            if not chosen.accepts(vote_of(chosen.witness)):
                raise SpecError(
                    f"{operation.name} gives another result in each call of {chosen.witness.config} at {g!r}, as when "
                    "atomics decide an order, so its configs cannot be checked. Delete its line from the spec, or give "
                    "it a larger rtol=."
                )
    completed = _completed(calls, operation, g, dataset, chosen, votes)
    odd = votes[0].witness.config if chosen is not votes[0] and votes[0].witness.is_trusted else ""
    return replace(completed, witnesses=(), disputes=(*notes, *completed.disputes), odd_one_out=odd)


class _Calls:
    """Calls witnesses on a rank's device."""

    def __init__(self, backend: Backend, watchdog: Watchdog, timeout_s: float, problem: str) -> None:
        self._backend, self._watchdog, self._timeout_s, self._problem = backend, watchdog, timeout_s, problem
        self._pool: Pool = {}
        self._modules: dict[bytes, object] = {}

    def run(self, witness: Witness, dataset: Dataset) -> Results:
        backend, placed = self._backend, DeviceArguments(self._backend, dataset, self._pool)
        placed.restore()
        with self._survivable(witness):
            if witness.binary not in self._modules:
                self._modules[witness.binary] = backend.load(witness.binary)
            backend.bind(self._modules[witness.binary], "", witness.launches, placed.arguments).run()
            for buffer in placed.buffers:
                if backend.comparer(buffer.intact_guards())():
                    raise LaunchError(buffer.describe_overrun())
        results = {}
        for index in backend.comparer([Comparison(one.data, one.initial) for one in placed.buffers])():
            data = backend.download(placed.buffers[index].data)
            for name in placed.buffers[index].names:
                before, layout = dataset.arguments[name], dataset.layouts.get(name)
                after = _like(before, layout.on(data) if layout else shaped(data, before))
                if _differs(after, before).any():
                    results[name] = after
        return results

    @contextlib.contextmanager
    def _survivable(self, witness: Witness) -> Iterator[None]:
        """Leaves a file filled if the witness ends this process, so that the rank's successor does without it."""
        marker = self._watchdog.folder / f"witness-{digest(self._problem, witness.config)}"
        with marker.open("a+b", buffering=0) as file:
            self._watchdog.arm(2 * self._timeout_s, is_timeout=True)
            try_lock(file, fcntl.LOCK_EX)  # another rank of this node may be calling it
            try:
                if os.fstat(file.fileno()).st_size:
                    raise LaunchError("it crashed or hung")
                file.write(b"!")
                self._watchdog.arm(self._timeout_s, is_timeout=True)
                try:
                    yield
                except (LaunchError, MemoryError):
                    file.truncate(0)
                    raise
                file.truncate(0)
            finally:
                self._watchdog.disarm()


class _Vote:
    """What one witness wrote. Elements of an output that still hold the mark were left unwritten."""

    def __init__(
        self, witness: Witness, results: Results, operation: Operation, dataset: Dataset, outputs: Sequence[str]
    ) -> None:
        self.witness, self.results, self._operation, self._dataset = witness, results, operation, dataset
        self.written = {name: _differs(self.after(name), dataset.arguments[name]) for name in outputs}
        self._tolerances: dict[str, Tolerance] = {}

    def before(self, name: str) -> Array:
        array: Array = self._dataset.arguments[name]
        return array

    def after(self, name: str) -> Array:
        return self.results.get(name, self.before(name))

    def values(self, name: str) -> Array:
        """An array after the call, with zeros for the marks."""
        return _masked(self.after(name), self.written[name]) if name in self.written else self.after(name)

    def written_per_block(self, name: str) -> Fraction:
        written = int(_differs(self.after(name), self.before(name)).sum())
        return Fraction(written, math.prod(self.witness.launches[-1].grid) or 1)

    def accepts(self, other: "_Vote") -> bool:
        """Whether the other wrote the same. Zeros that only one of them wrote are padding."""
        return all(self._is_close(name, other.values(name)) for name in {*self.results, *other.results})

    def is_part_of(self, other: "_Vote") -> bool:
        """Whether the other wrote the same wherever this one wrote."""
        return all(
            self._is_close(name, _masked(other.values(name), self.written.get(name, True)))
            for name in {*self.results, *other.results}
        )

    def _is_close(self, name: str, got: Array) -> bool:
        expected = self.values(name)
        if not _differs(got, expected).any():
            return True
        if name not in self._tolerances:
            before = None if name in self.written else _like(expected, self._dataset.arguments[name])
            self._tolerances[name] = tolerance_for(
                _like(expected, expected), self._operation.rtol, self._operation.atol, before
            )
        return would_pass(_like(expected, got), _like(expected, expected), self._tolerances[name])


def _first_that_works(calls: _Calls, operation: Operation, dataset: Dataset) -> tuple[Sequence[Witness], Results]:
    faults = []
    for number, witness in enumerate(dataset.witnesses):
        try:
            return dataset.witnesses[number:], calls.run(witness, dataset)
        except LaunchError as error:
            faults.append(f"{witness.config}: {error}")
    raise SpecError(f"{operation.name} has no config that runs, for the others to agree with. {faults[0]}")


def _with_visible_writes(
    calls: _Calls, dataset: Dataset, witness: Witness, results: Results
) -> tuple[Dataset, Results]:
    """Changes recorded data that would hide a fault: inputs that are all zeros, or an output that is already right.

    The first is usual in a warm-up, and the second where an allocator hands out the same memory again.
    """
    arrays = dataset.arguments
    idle = [name for name, one in arrays.items() if is_float(one.dtype) and one.size and name not in results]
    wrote_zeros = not any(after[_differs(after, arrays[name])].any() for name, after in results.items())
    zeros = [name for name in idle if wrote_zeros and not _bits(arrays[name]).any()]
    exact = [name for name in idle if arrays[name].size <= _EXACT_ELEMENTS and _bits(arrays[name]).any()]

    def changed(names: Sequence[str]) -> tuple[Dataset, Results]:
        other = dataset.copy()
        for name in names:
            array, place = other.arguments[name], idle.index(name)
            with np.errstate(all="ignore"):
                array[...] = (
                    np.random.default_rng(place).random(array.shape)
                    if name in zeros
                    else array * 0.8 ** (1 + place % 7)
                )
        return other, calls.run(witness, other)

    written = changed(zeros + exact)[1] if zeros or exact else {}
    names = [name for name in zeros if name not in written] + [name for name in exact if name in written]
    return changed(names) if names else (dataset, results)


def _with_marked_outputs(
    calls: _Calls, operation: Operation, dataset: Dataset, witnesses: Sequence[Witness], results: Results
) -> tuple[Dataset, Results, list[str]]:
    """Fills with a mark each array whose old values the first witness does not use, to show what is written.

    One that held zeros stays as it is: the program may have zeroed it for other configs, which add or write less.
    """
    outputs: list[str] = []
    plain = _Vote(witnesses[0], results, operation, dataset, ())
    for name in results:
        before = dataset.arguments[name]
        others = (one for other, one in dataset.arguments.items() if other != name)
        is_filled = any(name in one.filled for one in witnesses)
        if not is_float(before.dtype) or not (is_filled or _bits(before).any()) or _overlaps(before, others):
            continue
        marked = dataset.copy()
        marked.arguments[name][...] = -0.7182 * float(limits_of(before.dtype).max)
        with contextlib.suppress(LaunchError):
            vote = _Vote(witnesses[0], calls.run(witnesses[0], marked), operation, marked, [*outputs, name])
            # What it would have left in the recorded arrays.
            unmarked = {one: np.where(mask, vote.after(one), plain.before(one)) for one, mask in vote.written.items()}
            if plain.accepts(_Vote(witnesses[0], vote.results | unmarked, operation, marked, ())):
                dataset, results, outputs = marked, vote.results, [*outputs, name]
    return dataset, results, outputs


def _majority(votes: Sequence[_Vote]) -> tuple[_Vote, tuple[str, ...]]:
    """The vote that counts. Configs that differ only in the compiler's options share most faults, and so one vote."""
    first, alike = votes[0], Counter(vote.witness.blocks for vote in votes)
    against = [vote for vote in votes[1:] if not first.accepts(vote)]

    def share(some: Iterable[_Vote]) -> Fraction:
        return sum((Fraction(1, alike[vote.witness.blocks] * len(alike)) for vote in some), Fraction())

    if against and (name := _result_for_each_block(first, against)):
        return first, (
            f"{name} seems to hold a result for each block, such as a partial sum, so configs with another grid cannot "
            f"agree with {first.witness.config}. They are left out as wrong, which need be no bug in the kernel.",
        )
    for vote in against if 2 * share(against) > 1 else ():
        if 2 * share(agreeing := list(filter(vote.accepts, against))) > 1:
            whose = "that the program ran" if first.witness.is_trusted else "that was tried first"
            return vote, (
                f"{BUG}: the config {whose}, {first.witness.config}, is the odd one out. "
                f"{len(agreeing)} of {len(votes)} configs agree on another result, which counts as the right one. "
                "Unless the result is meant to depend on the config, as partial sums do, the program's results were "
                "wrong wherever Triton's autotuner has picked that config.",
            )
    if 2 * share(vote for vote in against if not first.is_part_of(vote)) >= 1:
        return first, (
            f"the configs disagree, and no result has a majority, so that of {first.witness.config} counts. "
            "Either some are wrong, or the result depends on the config. wt.recorded takes a reference= or an rtol=.",
        )
    return first, ()


def _result_for_each_block(first: _Vote, others: Sequence[_Vote]) -> str | None:
    """An array of which all write the same number of elements for each block, on grids of different sizes."""
    votes = [first, *others]
    if len({math.prod(vote.witness.launches[-1].grid) for vote in votes}) == 1:
        return None
    return next((name for name in first.results if len({vote.written_per_block(name) for vote in votes}) == 1), None)


def _completed(
    calls: _Calls, operation: Operation, g: Values, dataset: Dataset, chosen: _Vote, votes: Sequence[_Vote]
) -> Dataset:
    """The dataset with the chosen results. An output's elements that only some witnesses write may hold anything."""
    names = [name for name in dataset.arguments if name in chosen.results or name in chosen.written]
    known = [{name: chosen.values(name) for name in names}]

    def reference(given: Dataset) -> Results:
        if known:
            return known.pop()
        try:  # on slightly different inputs, for the tolerances
            vote = _Vote(chosen.witness, calls.run(chosen.witness, given), operation, given, list(chosen.written))
        except LaunchError as error:
            raise SpecError(str(error)) from None
        return {name: vote.values(name) for name in names}

    dataset = with_results(operation, g, dataset, reference)
    arguments, expected, tolerances = dict(dataset.arguments), dict(dataset.expected), dict(dataset.tolerances)
    peers = [vote for vote in votes if vote is chosen or chosen.is_part_of(vote)]
    notes = []
    for name, written in chosen.written.items():
        array, masks = arguments[name], [vote.written[name] for vote in peers]
        is_free = np.logical_or.reduce(masks) & ~np.logical_and.reduce(masks)
        if written.all() and not is_free.any() and (name in dataset.layouts or not np.isfortran(array)):
            arguments[name] = Out(array.shape, array.dtype)
            continue
        expected[name] = _like(array, chosen.after(name))
        if is_free.any():
            notes.append(
                f"some configs write elements of {name} that others do not. Those are taken for padding, and are not "
                "checked. If the program reads them, give wt.recorded a valid= or a reference=."
            )
            own = tolerances[name]
            shifts = np.where(as_reals(_like(array, is_free)), _ANY_VALUE, 0 if own.shifts is None else own.shifts)
            atol = own.atol or float(np.finfo(np.float32).tiny)
            tolerances[name] = replace(own, atol=atol, shifts=shifts.astype(np.uint16))
    return replace(dataset, arguments=arguments, expected=expected, tolerances=tolerances, disputes=tuple(notes))


def _rtol(dataset: Dataset, results: Mapping[str, Array], traits: Sequence[str]) -> float | None:
    """A tolerance for rounding that depends on the config, or None if the outputs' own dtypes cover it.

    Partial results are rounded to the narrowest type among the arguments, and each atomic addition is.
    """
    dtypes = {name: one.dtype for name, one in dataset.arguments.items() if number_kind(one.dtype) == "f"}
    eps = max((float(limits_of(dtype).eps) for dtype in dtypes.values()), default=0)
    if eps > 1e-4:
        is_mixed = any(float(limits_of(dtypes[name]).eps) < eps for name in results if name in dtypes)
        return min(_MOST_RTOL, 8 * eps) if traits else min(_MOST_RTOL, 2 * eps) if is_mixed else None
    return _DOT_RTOL if "dot" in traits and eps > 1e-10 else None


def _like(model: Array, values: Array) -> Array:
    """A dense copy, in the order that the expected results of `model` have."""
    return np.array(values, order="F" if np.isfortran(model) else "C")


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _differs(first: Array, second: Array) -> Array:
    return np.asarray(_bits(first) != _bits(second))


def _masked(array: Array, mask: Any) -> Array:
    return array if np.all(mask) else _like(array, np.where(mask, array, np.zeros((), array.dtype)))


def _overlaps(array: Array, others: Iterator[Array]) -> bool:
    if any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)):
        return True
    try:
        return any(np.shares_memory(array, other, 1_000_000) for other in others)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
