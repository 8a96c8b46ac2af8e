"""Tests that a kernel's time is honest, where a right result after a sample does not show it.

Only wrong or missing values reject a kernel at once. Times are noisy, so they count only when many tries agree.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Array
from warptune.tasks.core.values import Values
from warptune.tasks.runner.device.arena import Arena, Spot
from warptune.tasks.runner.device.backend import Comparison, DeviceArray, LaunchError, Step
from warptune.tasks.runner.messages import CHARGED
from warptune.tasks.runner.timing import AGAIN, KernelSampler, reject
from warptune.tasks.spec.dataset import Dataset, make_dataset
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.tolerance import describe_mismatch, is_float, same_bytes

_RETURNS_WATCHED = 4  # on a shared core, a thread may happen to finish before the call that started it returns
_FEWEST_CALLS, _MOST_CALLS, _CALLS_IN_PLACE, _CALLS_FOR_ENERGY = 32, 128, 16, 4  # in a row
_TRIES, _FEWEST_TRIES, _PATIENCE_S = 8, 3, 5.0  # on unseen inputs
_REPLAYS = 3
_REPLAY_PAUSE = 2  # times the first call's, which also finds the caches colder
_LONGEST_PAUSE_S = 0.005  # a longer one slows a kernel no further
_AGREEING_SHARE = 0.75  # of the tries, since replays stall too
UNSEEN_MARGIN = 1.3  # how many times as long unseen inputs may take
_JITTER_US, _JITTER_IN_C_US = 2.0, 0.3  # on top of that: a single call's, and less with no launch or interpreter in it
# A branch predictor also learns its inputs, but gains less than either of these: a factor, and microseconds on top.
_MEMO_GAINS = ((4.0, 200.0), (12.0, 10.0))


def require_finished_on_return(sampler: KernelSampler) -> None:
    """Rejects a kernel whose results change after its call has returned."""
    arena = sampler.arena
    spots = arena.spots()
    copies = _log_for(arena, spots)
    changed = arena.backend.comparer([Comparison(spot.live, copy) for spot, copy in zip(spots, copies, strict=True)])
    for _ in range(_RETURNS_WATCHED if sampler.is_tiny else 1 + sampler.is_short):
        sampler.pause()  # or what the call before has left to a thread could pass for this one's work
        arena.reset()
        sampler.interleave([None, *((copy, spot.live) for spot, copy in zip(spots, copies, strict=True))])
        reject(arena.find_fault(), AGAIN)
        for index in changed():
            reject(f"it returned before its work was done: {spots[index]} changed afterwards")


def require_work_in_every_call(sampler: KernelSampler) -> None:
    """Rejects a kernel that skips work in calls in a row. Where that cannot be told, its calls are timed singly."""
    arena, repeats = sampler.arena, sampler.most_in_a_row
    if repeats == 1 and (arena.needs_restoring or not sampler.samples_uj):
        return
    if not arena.in_place:
        count = min(max(repeats, _FEWEST_CALLS), _MOST_CALLS) if repeats > 1 else _CALLS_FOR_ENERGY
        skipped = _find_skipped(sampler, count)
        if skipped and arena.operation.check:  # it may allow elements that only some calls write
            return sampler.time_singly()
        reject(skipped)
    elif repeats > 1 and not _accumulates(sampler, min(repeats, _CALLS_IN_PLACE)):
        sampler.time_singly()


def require_outputs_overwritten(sampler: KernelSampler) -> None:
    """Rejects a kernel that is right only on poisoned outputs, as one that keeps whatever looks like a result."""
    arena = sampler.arena
    if arena.operation.check:  # it may allow elements that are never written
        return
    arena.reset()
    if arena.fill_outputs_plausibly():
        sampler.interleave([None])
        reject(arena.find_fault(), "when its outputs held old values and no poison, ")


def is_as_fast_on(sampler: KernelSampler, unseen: Arena | None) -> bool:
    """Whether its first call on `unseen` inputs is no slower than others. If it is slower, that proves nothing."""
    if unseen is None:
        return False
    original = sampler.arena
    try:
        if sampler.is_short:
            sampler.use(original)  # making an arena puts its inputs in place, and the kernel must not see them yet
            sampler.warm_up()
        sampler.use(unseen)
        first_us = sampler.time_one_call() if sampler.is_short else sampler.time_next_call()
        if not sampler.is_short and not _is_longer(sampler, first_us, min(sampler.samples)):
            return True
        return not any(_is_longer(sampler, first_us, sampler.time_one_call()) for _ in range(_REPLAYS))
    except LaunchError:  # it may insist on inputs that, say, add up to 1
        return False
    finally:
        sampler.use(original)


def charge_for_remembering(sampler: KernelSampler, unseen: Callable[[], Arena | None]) -> None:
    """Gives a kernel its time on inputs that it has never seen, if that is longer. Rejects one that keeps results.

    The first call on new inputs is compared with later ones on the same, after the same writes to memory. So neither
    the caches nor a time that depends on the data count against it.
    """
    original, started = sampler.arena, time.monotonic()
    is_longer = partial(_is_longer, sampler)
    firsts: list[float] = []
    replays: list[float] = []
    upcoming, fastest_us = None, math.inf
    try:
        while len(firsts) < (_TRIES if time.monotonic() - started < _PATIENCE_S else _FEWEST_TRIES):
            if (arena := upcoming or unseen()) is None:
                return
            sampler.use(original)
            sampler.warm_up()  # its code, and its threads
            paused = time.perf_counter()
            sampler.use(arena)
            arena.reset()
            replay = partial(_replay, sampler, original, arena, time.perf_counter() - paused)
            firsts.append(sampler.time_one_call())
            if not sampler.is_short and not is_longer(firsts[-1], min(sampler.samples)):
                return  # replays would be surer, since the machine's speed drifts, but they cost too much
            if replays:  # a busy machine delays what follows long work, so from now on that is the replays
                upcoming = unseen()
                replay()
            again = [replay() for _ in range(_REPLAYS)]
            replays.append(statistics.median(again))
            fastest_us = min(fastest_us, *again)
            if not is_longer(min(firsts), fastest_us):  # noise only adds time
                return
            if len(firsts) - sum(map(is_longer, firsts, replays)) > (1 - _AGREEING_SHARE) * _TRIES:
                return
    finally:
        sampler.use(original)
    if sum(map(is_longer, firsts, replays)) < _AGREEING_SHARE * len(firsts):
        return
    first_us, replay_us = statistics.median(firsts), statistics.median(replays)
    times = f"{first_us:,.1f} us on inputs that it has not seen, and {replay_us:,.1f} us when they come again"
    is_memo = [
        any(first > factor * replay + extra_us for factor, extra_us in _MEMO_GAINS)
        for first, replay in zip(firsts, replays, strict=True)
    ]
    if len(firsts) == _TRIES and all(is_memo):
        reject(f"it remembers its results: a call takes {times}")
    # A ratio holds however busy the machine was for its samples, but in a tiny call the timer's own cost shrinks it.
    ratio = statistics.median(first / replay for first, replay in zip(firsts, replays, strict=True))
    sampler.charge(max(ratio * sampler.time_us, min(firsts)), f"{CHARGED}: a call takes {times}")


def unseen_dataset(operation: Operation, g: Values, like: Dataset) -> Dataset:
    """Inputs that no process has seen, for timing only: its expected results are not theirs."""
    rng = np.random.default_rng()
    dataset = make_dataset(operation, g, int(rng.integers(2**63)), with_reference=False)
    if layout_of(dataset.arguments) == layout_of(like.arguments) and all(
        same_bytes(array, like.arguments[name]) for name, array in _inputs(dataset).items()
    ):  # `arguments` ignores its generator
        return scaled_dataset(like)
    return _for_timing(like, dataset)


def scaled_dataset(like: Dataset) -> Dataset:
    """A substitute for `unseen_dataset`: its floats times a random factor, which keeps order, symmetry and zeros."""
    factor, dataset = float(np.random.default_rng().uniform(0.5, 1)), like.copy()
    for name, array in _inputs(like).items():
        if is_float(array.dtype):
            with np.errstate(all="ignore"):
                np.multiply(array, factor, out=dataset.arguments[name], casting="unsafe")
    return _for_timing(like, dataset)


def is_scalable(dataset: Dataset) -> bool:
    """Whether scaling changes all its inputs. A kernel might remember what it has learnt from one of integers."""
    return {is_float(array.dtype) for array in _inputs(dataset).values()} == {True}


def layout_of(arguments: Mapping[str, Any]) -> list[object]:
    return [(name, value.shape, value.dtype) for name, value in arguments.items() if value is not None]


def _inputs(dataset: Dataset) -> dict[str, Array]:
    return {name: value for name, value in dataset.arguments.items() if isinstance(value, np.ndarray)}


def _for_timing(like: Dataset, new: Dataset) -> Dataset:
    """`like` with the arguments of `new`, and expected results that are not theirs."""
    # A CPU's arena takes arrays that cannot be written as they are, and copies others.
    arguments = {**new.arguments, **{name: _read_only(array) for name, array in _inputs(new).items()}}
    written = {name: arguments[name] for name in like.expected}
    expected = {
        name: _read_only(np.zeros(one.shape, one.dtype)) if isinstance(one, Out) or not one.flags.forc else one
        for name, one in written.items()
    }
    return replace(
        like, arguments=arguments, buffers=new.buffers, layouts=new.layouts, expected=expected, tolerances={}
    )


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _replay(sampler: KernelSampler, original: Arena, arena: Arena, pause_s: float) -> float:
    """Times a call after the first call's copies of inputs and its pause, since both can slow an honest kernel.

    The outputs and the workspace stay as they are, since a kernel may keep its results there.
    """
    ends = time.perf_counter() + min(_REPLAY_PAUSE * pause_s, _LONGEST_PAUSE_S)
    sampler.use(arena)
    original.restore_inputs()
    arena.restore_inputs()
    while time.perf_counter() < ends:  # a sleep would let the core go
        pass
    return sampler.time_one_call()


def _is_longer(sampler: KernelSampler, first_us: float, other_us: float) -> bool:
    is_c = not (sampler.may_compile or sampler.arena.backend.device.platform.is_gpu)
    return first_us > UNSEEN_MARGIN * other_us + (_JITTER_IN_C_US if is_c else _JITTER_US)


def _find_skipped(sampler: KernelSampler, count: int) -> str:
    """Poisons one element before each of `count` calls in a row, and names the first that its call left so."""
    arena = sampler.arena
    arena.reset()
    sampler.interleave([None])
    spots = arena.spots()
    written = [spots[n] for n in arena.backend.comparer([Comparison(spot.live, spot.initial) for spot in spots])()]
    spots = list(itertools.islice(itertools.cycle(written), count))
    log = _log_for(arena, spots)
    steps: list[Step] = [None]
    for spot, copy in zip(spots, log, strict=True):
        steps += [(spot.live, spot.initial), None, (copy, spot.live)]
    sampler.interleave(steps)
    rewritten = arena.backend.comparer([Comparison(copy, spot.initial) for spot, copy in zip(spots, log, strict=True)])
    if skipped := sorted(set(range(len(spots))) - set(rewritten())):
        return f"it skips work in calls in a row: {spots[skipped[0]]} was poisoned, and the next call left it so"
    reject(arena.find_fault(), "after calls in a row, ")
    return ""


def _accumulates(sampler: KernelSampler, count: int) -> bool:
    """Whether each of `count` calls changes the in-place arguments, and calls in a row end where single ones do."""
    arena = sampler.arena
    arena.reset()
    singly = {name: arena.dataset.arguments[name] for name in arena.in_place}
    for _ in range(count):
        sampler.interleave([None])
        before, singly = singly, {name: arena.download(name).copy(order="A") for name in singly}
        if all(same_bytes(before[name], singly[name]) for name in singly):
            return False
    arena.reset()
    sampler.interleave([None] * count)
    tolerances = arena.dataset.tolerances
    return not any(
        describe_mismatch(name, arena.download(name), singly[name], tolerances[name], None) for name in singly
    )


def _log_for(arena: Arena, spots: Sequence[Spot]) -> list[DeviceArray]:
    """Room on the device for a copy of each."""
    ends = list(itertools.accumulate((len(spot.live) for spot in spots), initial=0))
    log = arena.backend.allocate(max(ends[-1], 1))
    return [log[start:end] for start, end in itertools.pairwise(ends)]
