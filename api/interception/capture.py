"""Turns one launch into plain data. Grids, heuristics, pruning and hooks are evaluated for every config."""

import copy
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from warptune.interception.kernels import Hooked, Launch, is_tensor_like, tensors_in
from warptune.tasks.core.errors import describe_exception
from warptune.tasks.core.values import as_key
from warptune.tasks.recordings import arrays, folder
from warptune.tasks.recordings.arrays import NotRecordable
from warptune.tasks.triton import compat, packing

_MOST_WIDER = 128
_STEPS = {"num_warps": (1, 2, 4, 8, 16), "num_stages": (1, 2, 3, 4, 5, 6)}
_LAYOUT = {"shape", "dtype", "device", "ndim", "dim", "size", "stride", "numel", "element_size", "is_contiguous"}


def capture(launch: Launch, hooked: Hooked | None) -> tuple[dict[str, Any], bytes] | None:
    """A launch's document, less the program's config, and its arrays; None if it is empty. Raises NotRecordable."""
    kernel = launch.kernel
    _require_supported(launch)
    given = kernel.defaults | launch.given
    tensors = {name: found[0] for name, value in given.items() if (found := tensors_in(value))}
    hooks = {config.pre_hook for config in launch.allowed}
    plans: dict[str, dict[str, Any]] = {}

    def add(solver: str, config: Any, with_hook: bool = True) -> None:
        plan = _plan(launch, config, with_hook)
        plans.setdefault(json.dumps(plan), plan).setdefault(solver, []).append(kernel.values(config))

    try:
        for config in launch.allowed:
            try:
                add(folder.OWN, config)
            except _OpaqueHook as error:
                # Work that is the same for all configs is in the arrays, which are saved after the hook has run.
                if len(hooks) > 1 or hooked is None or hooked.read & kernel.keywords(config).keys():
                    raise NotRecordable(
                        f"its pre_hook depends on the config, and does more than fill tensors ({error})"
                    ) from None
                add(folder.OWN, config, with_hook=False)
        for config in _wider(launch):
            with suppress(Exception):  # the library has never met this config
                add(folder.WIDER, config)
    finally:
        if hooked and hooked.config.pre_hook:  # what a hook keeps outside its arguments must be this config's again
            with suppress(Exception):
                _plan(launch, hooked.config, with_hook=True)
    if not any(all(plan["grid"]) for plan in plans.values()):
        return None
    places, values = arrays.save(tensors, kernel.is_interpreted)
    if "pointer_type" in kernel.code:
        numbers = [(name, one) for name, one in given.items() if type(one) is int]
        for name, value in (*numbers, *((name, one.max(initial=0)) for name, one in values.items())):
            if "float" not in places.get(name, {}).get("dtype", "") and 1 << 40 < int(value) < 1 << 57:
                raise NotRecordable(f"{name} holds addresses, which mean nothing in another process")
    tuned = {name for config in launch.allowed for name in kernel.keywords(config)}
    others = {name: _stored(name, one) for name, one in given.items() if name not in tensors and name not in tuned}
    document = {"geometry": launch.geometry, "arrays": places, "values": others, "plans": list(plans.values())}
    return document | {"grid_code": launch.grid_code}, arrays.as_archive(values)


class _OpaqueHook(Exception):
    """A hook does something that is no fill."""


class _Traced:
    """Stands for a tensor in a hook, and notes a fill in place of doing it."""

    def __init__(self, name: str, tensor: Any, fills: dict[str, float]) -> None:
        self._name, self._tensor, self._fills = name, tensor, fills

    def __getattr__(self, name: str) -> Any:
        if name not in _LAYOUT:
            raise TypeError(f"it uses {self._name}.{name}")
        return getattr(self._tensor, name)

    def __setitem__(self, where: object, value: float) -> None:
        if where is not ... and where != slice(None):
            raise TypeError(f"it writes a part of {self._name}")
        self.fill_(value)

    def zero_(self) -> "_Traced":
        return self.fill_(0)

    def fill_(self, value: float) -> "_Traced":
        if not isinstance(value, int | float):
            raise TypeError(f"it copies into {self._name}")
        self._fills[self._name] = value
        return self


def _require_supported(launch: Launch) -> None:
    kernel = launch.kernel
    _ = kernel.code
    for layer in kernel.layers:
        if not compat.heuristics_of(layer):
            raise NotRecordable(f"a {type(layer).__name__} stands between its autotuner and @triton.jit")
    if compat.is_variadic(kernel.function):
        raise NotRecordable("it takes *arguments")
    for name, value in launch.given.items():
        if isinstance(value, tuple | list) and (name not in kernel.constants or tensors_in(value)):
            raise NotRecordable(f"its argument {name} is a tuple, and no tl.constexpr")
    for config in launch.allowed:
        try:
            values = kernel.values(config)
        except ValueError as error:
            raise NotRecordable(f"in one of its configs, {error}".removesuffix(".")) from None
        if "ir_override" in values:
            raise NotRecordable("one of its configs has an ir_override")


def _plan(launch: Launch, config: Any, with_hook: bool) -> dict[str, Any]:
    """What a launch with this config takes besides the config, in Triton's order: the hook, heuristics, the grid."""
    kernel, fills = launch.kernel, dict[str, float]()
    own = {name: copy.copy(one) for name, one in launch.given.items() if compat.is_descriptor(one)}
    bases = {name: one.base for name, one in own.items()}
    for name, one in own.items():
        one.block_shape, one.base = list(one.block_shape), _Traced(name, one.base, fills)
    arguments = launch.positional | launch.named | own | kernel.keywords(config)
    if config.pre_hook and with_hook:
        traced = {name: _Traced(name, one, fills) for name, one in launch.given.items() if is_tensor_like(one)}
        try:
            config.pre_hook(arguments | traced)
        except Exception as error:
            raise _OpaqueHook(describe_exception(error)) from None
    values = {}
    for name, one in own.items():
        one.base = bases[name]
        members = {key: value for key, value in vars(one).items() if key != "base"}
        values[name] = {"descriptor": members | {key: list(members[key]) for key in ("shape", "strides")}}
    for layer in kernel.layers:
        for name, heuristic in compat.heuristics_of(layer).items():
            arguments[name] = heuristic(dict(arguments))
            values[name] = _stored(name, arguments[name])
    grid = launch.grid(kernel.defaults | arguments) if callable(launch.grid) else launch.grid
    return {"grid": list(map(int, grid)), "values": values, "fills": fills}


def _stored(name: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, int | float | str):
        return value
    try:
        return {"packed": packing.pack(name, tuple(value) if isinstance(value, tuple) else value)}
    except packing.PackingError as error:
        raise NotRecordable(str(error).partition(", which")[0]) from None


def _wider(launch: Launch) -> list[Any]:
    """The configs for --widen that the kernel's pruning allows."""
    kernel = launch.kernel
    if not kernel.tuner:
        return []
    listed = [kernel.values(config) for config in kernel.tuner.configs]
    known = set(map(as_key, listed))
    near = {key: one for one in itertools.islice(_neighbours(listed), 4096) if (key := as_key(one)) not in known}
    step = -(-len(near) // _MOST_WIDER) | 1
    configs = [kernel.unlisted(one) for one in list(near.values())[::step]]
    try:
        kept = launch.pruned(configs)
    except Exception:  # as when it keeps none
        return []
    return [config for config in kept if kernel.key(config) in near]


def _neighbours(listed: list[dict[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Each listed config with one value changed: to another in the list, or by one step."""
    for config in listed:
        for name, value in config.items():
            others = [one[name] for one in listed if name in one]
            if value in _STEPS.get(name, ()):
                place = _STEPS[name].index(value)
                others += _STEPS[name][max(0, place - 1) : place + 2]
            elif type(value) is int and value >= 8 and not value & (value - 1):
                others += [value // 2, value * 2]
            yield from (config | {name: other} for other in dict.fromkeys(others))
