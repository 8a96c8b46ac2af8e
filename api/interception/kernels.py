"""A running program's kernel: its configs, its identity, and the geometry of each of its launches."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from warptune.tasks.builder import syntax
from warptune.tasks.core.values import Scalar, as_config, as_key, digest
from warptune.tasks.recordings.arrays import NotRecordable, dtype_name
from warptune.tasks.triton import compat, packing
from warptune.tasks.triton.kernel import layers_of

PLAIN = "jit-"  # how the id of a kernel with no autotuner starts
PLAIN_OPTIONS = {"num_warps": (4, 1, 2, 8, 16), "num_stages": (3, 1, 2, 4)}  # Triton's defaults first

_SEEDS = ("seed", "philox", "rng")  # an integer with such a word in its name differs in every launch, and is no size
_OWN_FIELDS = ("elements", "dtype", "variant")


class Kernel:
    """An autotuner, or with `tuner` None a plain jit function. `untuned` launches it as Triton would."""

    def __init__(self, decorated: Any, tuner: Any, untuned: Callable[..., Any]) -> None:
        self.decorated, self.tuner, self.untuned = decorated, tuner, untuned
        *self.layers, self.function = layers_of(tuner.fn if tuner else decorated)
        self.name: str = getattr(self.function, "__name__", type(self.function).__name__)
        self.names: list[str] = list(decorated.arg_names)
        self.innermost = self.layers[-1].fn if self.layers else tuner.fn if tuner else decorated
        self.is_interpreted = self.innermost is not self.function
        self.keys = set(tuner.keys if tuner else ())
        self.options = [] if tuner else [name for name in PLAIN_OPTIONS if name not in self.names]  # that are tuned

    @cached_property
    def code(self) -> str:
        if not compat.is_kernel(self.function) or compat.is_gluon(self.function):
            raise NotRecordable("it is no function under @triton.jit")
        try:
            return packing.pack(self.name, self.function)
        except packing.PackingError as error:
            raise NotRecordable(str(error).partition(". ")[0]) from None

    @cached_property
    def id(self) -> str:
        """A hash of its code, heuristics and hooks. Not of its list, which libraries fit to the GPU."""
        heuristics = [name + _text(one) for layer in self.layers for name, one in compat.heuristics_of(layer).items()]
        hooks = {_text(config.pre_hook) for config in self.tuner.configs if config.pre_hook} if self.tuner else ()
        return PLAIN * (not self.tuner) + digest(self.code, *heuristics, *sorted(hooks))

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function.fn).parameters
        return {name: one.default for name, one in parameters.items() if one.default is not one.empty}

    @cached_property
    def constants(self) -> set[str]:
        """The arguments whose values count, even if they are floats or seeds."""
        return self.keys | {one.name for one in compat.parameters_of(self.function) if one.is_constexpr}

    def ignores(self, name: str, kind: type) -> bool:
        """Whether an argument's value says nothing of the right config."""
        is_seed = kind is int and any(word in _SEEDS for word in name.lower().split("_"))
        return name in self.options or ((is_seed or issubclass(kind, float)) and name not in self.constants)

    def keywords(self, config: Any) -> dict[str, Any]:
        return dict(config.all_kwargs()) if self.tuner else {name: getattr(config, name) for name in self.options}

    def values(self, config: Any) -> dict[str, Any]:
        """A config as a spec has it. Raises ValueError if it cannot be stored."""
        return as_config(compat.values_of(config) if self.tuner else self.keywords(config))

    def key(self, config: Any) -> str:
        return as_key(self.values(config))

    def unlisted(self, values: Mapping[str, Any]) -> Any:
        """A config that is not in its list, with the hook of the first that is."""
        config = compat.make_config(values)
        config.pre_hook = self.tuner.configs[0].pre_hook if self.tuner else None
        return config


class Launch:
    """One launch of a kernel, before it has a config."""

    def __init__(self, kernel: Kernel, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.kernel, self.named, self.positional = kernel, named, dict(zip(kernel.names, arguments, strict=False))
        given = self.positional | named
        self.grid, self.is_warmup = given.pop("grid", None), given.pop("warmup", False)
        self.given = {name: value for name, value in given.items() if name not in kernel.options}

    @cached_property
    def allowed(self) -> list[Any]:
        """The configs that Triton would choose from. For a plain jit function, the program's own is the first."""
        if tuner := self.kernel.tuner:
            return self.pruned(tuner.configs) if len(tuner.configs) > 1 else list(tuner.configs)
        own = {name: self.named.get(name) or PLAIN_OPTIONS[name][0] for name in self.kernel.options}
        product: list[dict[str, Any]] = [{}]
        for name in own:
            product = [one | {name: value} for one in product for value in PLAIN_OPTIONS[name]]
        return [compat.make_config(one) for one in (own, *(one for one in product if one != own))]

    @property
    def grid_code(self) -> str:
        """A hash of its grid function's source. Empty if the grid is plain numbers, and so the same for all."""
        return digest(_text(self.grid)) if callable(self.grid) else ""

    def pruned(self, configs: Sequence[Any]) -> list[Any]:
        return compat.pruned(self.kernel.tuner, configs, self.positional, self.named)

    @cached_property
    def geometry(self) -> dict[str, Scalar]:
        """Its integers, its tensors' size and type, and a hash of their aliasing and all else that is compiled in."""
        kernel, given = self.kernel, self.kernel.defaults | self.given
        sizes: dict[str, Scalar] = {}
        tensors, others = [], []
        for name in sorted(given, key=lambda one: (kernel.names.index(one) if one in kernel.names else -1, one)):
            value = given[name]
            if kernel.ignores(name, type(value)):
                others.append(name)
            elif type(value) is int and abs(value) < 2**63:
                sizes[f"{name}_" if name in _OWN_FIELDS else name] = value
                others.append(f"{name} int")
            else:
                tensors += tensors_in(value)
                others.append(f"{name} {outline(value, with_sizes=False)}")
        addresses = [tensor.data_ptr() for tensor in tensors]
        dtypes = list(map(dtype_name, tensors))
        return sizes | {
            "elements": sum(int(np.prod(getattr(one, "shape", 0))) for one in tensors),
            "dtype": next((one for one in dtypes if "float" in one), dtypes[0] if dtypes else "none"),
            "variant": digest(*others, repr(list(map(addresses.index, addresses))), size=4),
        }


class Hooked(NamedTuple):
    """The config that a launch is about to use, once its hook has run."""

    config: Any
    read: set[str]  # the names that the hook has read


def is_tensor_like(value: Any) -> bool:
    return hasattr(value, "data_ptr")


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if is_tensor_like(value) else [value.base] if compat.is_descriptor(value) else []


def outline(value: Any, with_sizes: bool = True) -> Any:
    """What counts of an argument, in a form that can be hashed and is the same in every process."""
    if is_tensor_like(value):
        return dtype_name(value), value.data_ptr() % 16 == 0, tuple(getattr(value, "shape", ())) * with_sizes
    if isinstance(value, tuple | list):
        return tuple(outline(item, with_sizes) for item in value)
    if compat.is_descriptor(value):
        return outline(value.base, with_sizes), (*value.shape, *value.strides) * with_sizes, value.padding
    value = getattr(value, "value", value)  # of a constexpr or an enum
    if hasattr(value, "arg_names"):
        return value.__name__
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _text(function: Any) -> str:
    node = syntax.node_of(function.__code__) if inspect.isfunction(function) else None
    return syntax.function_text(node) if node else getattr(function, "__name__", type(function).__name__)
